"""A model's basis: built in, copied from a scikit-learn transformer, or left with its owner."""

import re
from copy import deepcopy
from dataclasses import dataclass, field, replace
from math import comb, sqrt
from typing import Any, Self

import numpy as np

from sumfit.core.arrays import Array, dense
from sumfit.core.pareto import bases
from sumfit.core.pareto.bases import Stage
from sumfit.core.summary import State
from sumfit.errors import SumfitError, quoted
from sumfit.limits import MAX_PARETO_FEATURES


@dataclass(frozen=True, eq=False)
class Basis:
    """Stages that a file can hold, or else a ``transformer``, known by its output on a probe."""

    name: str | None = None
    stages: tuple[Stage, ...] = ()
    probe: Stage | None = None
    transformer: Any = field(default=None, repr=False)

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
        if stages := _copied(transformer):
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

    def given(self, spec: Any) -> Self:
        """Put back the transformer that a file left out."""
        spec = spec.transformer if isinstance(spec, Basis) else spec
        if self.probe is None or self.transformer is not None or spec is None:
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
    def from_state(cls, state: State) -> Self:
        stages = tuple(
            Stage(kind, state.arrays[f"basis.{n}.1"], state.arrays[f"basis.{n}.2"])
            for n, kind in enumerate(state.fields["stages"])
        )
        if stages and stages[0].kind == "probe":
            return cls(state.fields["name"], probe=stages[0])
        return cls(state.fields["name"], stages)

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
        return (bases.polynomial(dim, size),)
    check_feature_count(size)
    make = bases.fourier if written[1] == "fourier" else bases.radial
    return bases.standardising(x), make(dim, size, float(written[3] or sqrt(dim)))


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


def _copied(transformer: Any) -> tuple[Stage, ...] | None:
    """The common transformers as stages, which outlive any version of scikit-learn."""
    from sklearn.kernel_approximation import RBFSampler
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import PolynomialFeatures, StandardScaler

    kind = type(transformer)
    if kind is Pipeline:
        steps = [_copied(step) for _, step in transformer.steps]
        return sum((step or () for step in steps), ()) if all(steps) else None
    if kind is PolynomialFeatures:
        return (bases.monomials(transformer.powers_),)
    if kind is RBFSampler:
        return (
            Stage("cosines", dense(transformer.random_weights_), dense(transformer.random_offset_)),
        )
    if kind is StandardScaler and transformer.with_mean and transformer.with_std:
        return (Stage("affine", transformer.mean_, transformer.scale_),)
    return None
