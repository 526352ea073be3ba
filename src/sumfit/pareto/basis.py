"""A model's basis: built in, copied from a scikit-learn transformer, or left with its owner."""

import re
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement
from math import comb, sqrt
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from sumfit.core.arrays import Array, State, dense, random_uniform
from sumfit.errors import SumfitError, expect, quoted
from sumfit.limits import MAX_PARETO_FEATURES
from sumfit.pareto.dummies import Dummies

MANY_FEATURES = 100


class Stage(NamedTuple):
    """A fixed feature map as a name and two arrays, so that a file can hold it."""

    kind: str
    first: Array
    second: Array

    def __call__(self, x: Array) -> Array:
        match self:
            case ("affine", shift, scale):
                return (x - shift) / scale
            case ("powers", exponents, _):
                return np.column_stack(
                    [np.prod(x[:, e > 0] ** e[e > 0], axis=1) for e in exponents]
                )
            case ("cosines", frequencies, phases):
                return np.cos(x @ frequencies + phases) * sqrt(2 / len(phases))
            case ("bumps", centres, sharpness):
                squares = np.square(x).sum(axis=1)[:, None] - 2 * x @ centres.T
                return np.exp(-sharpness * (squares + np.square(centres).sum(axis=1)))
        raise ValueError(f"no stage {self.kind!r}")


@dataclass(frozen=True, eq=False)
class Basis:
    """Stages that a file can hold, or else a ``transformer``, known by its output on a probe."""

    name: str | None = None
    stages: tuple[Stage, ...] = ()
    probe: Stage | None = None
    transformer: Any = field(default=None, repr=False)
    dummies: Dummies | None = None
    """How a table's columns became its input, for a model that is to share it."""

    @classmethod
    def of(cls, spec: Any, x: Array, names: list[str] | None) -> "Basis":
        """Fix a basis. One that needs fitting is fitted on the first rows, and never again."""
        if spec is None or isinstance(spec, Basis):
            return spec or cls()
        if isinstance(spec, str):
            return cls(spec, _built_in(spec, x))
        transformer, name = _fitted(spec, x), cls.name_of(spec)
        if names and list(getattr(transformer, "feature_names_in_", names)) != names:
            raise SumfitError("The basis was fitted on other columns. Give them in its order.")
        if stages := _as_stages(transformer):
            return cls(name, stages)
        # Values that each column really has, so that any transformer takes them, from many rows.
        middle = np.sort(x, axis=0)[len(x) // 2]
        return cls(
            name,
            probe=Stage("probe", middle, _apply(transformer, middle[None])[0]),
            transformer=transformer,
        )

    @staticmethod
    def name_of(spec: Any) -> str | None:
        if spec is None or isinstance(spec, str):
            return spec
        return spec.name if isinstance(spec, Basis) else type(spec).__name__

    def needs_ridge(self, features: int) -> bool:
        """Random features, or very many, are nearly collinear. Least squares on them swings widely
        between the rows and beyond them, however many rows there are."""
        is_random = any(stage.kind in ("cosines", "bumps") for stage in self.stages)
        return is_random or (self.name is not None and features > MANY_FEATURES)

    def __call__(self, x: Array) -> Array:
        if self.probe and self.transformer is None:
            raise SumfitError(
                f"This model's basis is a {self.name}, which a file cannot hold. Open it with "
                "sumfit.load(path, basis=that_transformer)."
            )
        with np.errstate(over="ignore", invalid="ignore"):  # the caller refuses what is not finite
            for stage in self.stages:
                x = stage(x)
        return _apply(self.transformer, x) if self.probe else x

    def with_transformer(self, spec: Any) -> Self:
        """Put back the transformer that a file left out."""
        spec = spec.transformer if isinstance(spec, Basis) else spec
        if self.probe is None or self.transformer is not None or isinstance(spec, str | None):
            return self
        whole = replace(self, transformer=_fitted(spec, self.probe.first[None]))
        if not whole.matches(self):
            raise SumfitError(
                f"That basis does not give the features of the model's {self.name}. Pass the same "
                "transformer, fitted as it was."
            )
        return whole

    def matches(self, other: "Basis") -> bool:
        if self.probe and other.probe:
            known, probe = (self, other.probe) if self.transformer else (other, self.probe)
            if known.transformer is None:
                return _alike([self.probe], [other.probe])
            return _alike([probe], [probe._replace(second=known(probe.first[None])[0])])
        return not (self.probe or other.probe) and _alike(self.stages, other.stages)

    def state(self) -> State:
        stages = [self.probe] if self.probe else self.stages
        arrays = {f"basis.{n}.{i}": stage[i] for n, stage in enumerate(stages) for i in (1, 2)}
        return State({"name": self.name, "stages": [stage.kind for stage in stages]}, arrays)  # type: ignore[arg-type]

    @classmethod
    def from_state(cls, state: State, dim: int) -> tuple[Self, int]:
        """The basis in a file, and how many features it makes of ``dim`` columns."""
        name, stages = state.fields["name"], []
        for n, kind in enumerate(state.fields["stages"]):
            first, second = (state.arrays[f"basis.{n}.{i}"] for i in (1, 2))
            count = len(second if kind in ("cosines", "probe") else first)
            shapes = {
                "affine": [(dim,), (dim,)],
                "powers": [(count, dim), (0,)],
                "cosines": [(dim, count), (count,)],
                "bumps": [(count, dim), (1,)],
                "probe": [(dim,), (count,)],
            }
            expect([first.shape, second.shape] == shapes[kind] and count, "stages that connect")
            expect(first.dtype.kind == second.dtype.kind == "f", "a stage of numbers")
            stages.append(Stage(kind, first, second))
            dim = count
        expect(type(name) is str and name if stages else name is None, "a name for the basis")
        if any(stage.kind == "probe" for stage in stages):
            (probe,) = stages
            return cls(name, probe=probe), dim
        return cls(name, tuple(stages)), dim

    def __repr__(self) -> str:
        return f"Basis({self.name!r})"


def check_feature_count(count: int) -> None:
    if count > MAX_PARETO_FEATURES:
        raise SumfitError(
            f"That makes {count:,} features, and a Pareto model takes {MAX_PARETO_FEATURES:,}. "
            "Use fewer columns or a smaller basis."
        )


def _alike(mine: Any, theirs: Any) -> bool:
    return len(mine) == len(theirs) and all(
        a.kind == b.kind
        and all(
            p.shape == q.shape and np.allclose(p, q, 1e-12, 0)
            for p, q in zip(a[1:], b[1:], strict=True)
        )
        for a, b in zip(mine, theirs, strict=True)
    )


def _built_in(spec: str, x: Array) -> tuple[Stage, ...]:
    written = re.fullmatch(r"(poly|fourier|radial):([1-9]\d{0,5})(?::(\d*\.?\d+))?", spec)
    if not written or (written[3] and (written[1] == "poly" or not float(written[3]))):
        raise SumfitError(
            f"There is no basis {quoted(spec)}. Use poly:DEGREE, fourier:COUNT or radial:COUNT, "
            "the last two with an optional :LENGTH, or in Python a scikit-learn transformer."
        )
    dim, size = x.shape[1], int(written[2])
    if written[1] == "poly":
        check_feature_count(comb(dim + size, dim) - 1)
        powers = range(1, size + 1)  # the terms come in scikit-learn's order
        terms = (term for n in powers for term in combinations_with_replacement(range(dim), n))
        return (_monomials(np.array([np.bincount(term, minlength=dim) for term in terms])),)
    check_feature_count(size)
    length = float(written[3] or sqrt(dim))
    standard = Stage("affine", x.mean(axis=0), np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), 1))
    if written[1] == "fourier":  # random features of a Gaussian kernel of this length scale
        draws = random_uniform(0, "fourier", size, dim + 1)
        return standard, Stage("cosines", ndtri(draws[:, 1:]).T / length, 2 * np.pi * draws[:, 0])
    centres = ndtri(random_uniform(0, "radial", size, dim))  # rows as centres would keep examples
    return standard, Stage("bumps", centres, np.array([0.5 / length**2]))


def _monomials(exponents: Array) -> Stage:
    return Stage("powers", exponents.astype(np.float64), np.zeros(0))


def _fitted(transformer: Any, x: Array) -> Any:
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    if not (hasattr(transformer, "transform") and hasattr(transformer, "fit")):
        raise SumfitError(f"The basis {quoted(transformer)} is not a name or a transformer.")
    transformer = deepcopy(transformer)  # so that refitting the original cannot move the basis
    try:
        check_is_fitted(transformer)
    except NotFittedError:
        transformer.fit(x)
    return transformer


def _apply(transformer: Any, x: Array) -> Array:
    if hasattr(transformer, "feature_names_in_"):
        import pandas  # it was fitted on a data frame, and may pick columns by name

        return dense(
            transformer.transform(pandas.DataFrame(x, columns=transformer.feature_names_in_))
        )
    return dense(transformer.transform(x))


def _as_stages(transformer: Any) -> tuple[Stage, ...] | None:
    """The common transformers as stages, which outlive any version of scikit-learn."""
    from sklearn.kernel_approximation import RBFSampler
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import PolynomialFeatures, StandardScaler

    kind = type(transformer)
    if kind is Pipeline:
        steps = [_as_stages(step) for _, step in transformer.steps]
        return sum((step or () for step in steps), ()) if all(steps) else None
    if kind is PolynomialFeatures:
        return (_monomials(transformer.powers_),)
    if kind is RBFSampler:
        return (
            Stage("cosines", dense(transformer.random_weights_), dense(transformer.random_offset_)),
        )
    if kind is StandardScaler and transformer.with_mean and transformer.with_std:
        return (Stage("affine", transformer.mean_, transformer.scale_),)
    return None
