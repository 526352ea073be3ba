"""How a Pareto model makes features of rows: dummy variables first, and then any basis.

``Dummies`` turn rows of ``dim`` cells into ``x``, of shape (rows, dim + keys)::

    x = [each cell's value, which is 0 for a category and the column's fill for a gap,
         an indicator for each key: a column's gap, a category, or a date's month, weekday or hour]

A ``Basis`` then applies its stages in turn. Each has two arrays, and makes ``count`` features of
``d`` columns::

    affine    (x - shift) / scale                              shift (d,), scale (d,)
    powers    the product over columns of x ^ exponents        exponents (count, d)
    cosines   sqrt(2 / count) cos(x frequencies + phases)      frequencies (d, count), phases
    bumps     exp(-sharpness |x - centres|^2)                  centres (count, d), sharpness (1,)

A transformer that is none of those stays with its owner. A file then holds a ``probe``: one row,
and the transformer's output for it.
"""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement
from math import comb, sqrt
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from sumfit.errors import SumfitError, expect, quoted
from sumfit.limits import MAX_PARETO_FEATURES
from sumfit.linalg import Array, dense, random_uniform
from sumfit.linalg.state import State
from sumfit.sums import cells
from sumfit.sums.cells import Indicators, Term, check_saved_keys, column_of, find_keys, term_keys

MANY_FEATURES = 100
"""A basis of more features than this always gets a ridge."""


@dataclass(frozen=True, eq=False)
class Dummies:
    """The indicators and fills that turn gaps, categories and dates into numbers.

    With its indicator beside it, what a gap is filled with makes no difference to least squares.
    """

    keys: Array
    """The sorted keys of the indicators, as ``term_keys`` makes them."""
    fills: Array
    """For each column, what a gap is taken for, or NaN if that is not yet settled."""

    @classmethod
    def none(cls, dim: int) -> Self:
        """Return dummies with no indicators and no fills, for rows of this many cells."""
        return cls(np.zeros(0, np.int64), np.full(dim, np.nan))

    @property
    def size(self) -> int:
        """How many features they make."""
        return len(self.fills) + len(self.keys)

    @property
    def gap_features(self) -> dict[int, int]:
        """For each column that has an indicator of gaps, that indicator's place in the features."""
        dim = len(self.fills)
        places, has_gaps = find_keys(term_keys(np.arange(dim), Term.GAP), self.keys)
        return {int(column): dim + int(places[column]) for column in np.flatnonzero(has_gaps)}

    def features(self, x: Array, is_coded: bool, usual: Array) -> Array:
        """Return the rows' values and indicators. A gap with no fill takes the ``usual`` value."""
        values, indicators = _values_and_indicators(x, is_coded)
        fills = np.where(np.isnan(self.fills), usual, self.fills)
        values = np.where(np.isnan(x), fills, np.nan_to_num(values))
        return np.hstack([values, indicators.matrix(len(x), self.keys)])

    def covering(self, x: Array, is_coded: bool, usual: Array, every_column: bool = False) -> Self:
        """Return these with an indicator for all that the rows hold, and a fill for each new gap.

        The fill is the column's mean here, or its ``usual`` value if it has only gaps here.
        """
        values, indicators = _values_and_indicators(x, is_coded)
        keys, counts = np.union1d(self.keys, indicators.keys), (~np.isnan(values)).sum(axis=0)
        means = np.where(counts > 0, np.nansum(values, 0) / counts.clip(1), usual)
        needed = np.isnan(self.fills) & (every_column | np.isnan(x).any(axis=0))
        if len(keys) == len(self.keys) and not needed.any():
            return self
        return type(self)(keys, np.where(needed, means, self.fills))

    def joined(self, other: Self) -> Self:
        """Return the indicators of both. Where both have a fill, this one's stays."""
        fills = np.where(np.isnan(self.fills), other.fills, self.fills)
        return type(self)(np.union1d(self.keys, other.keys), fills)

    def matches(self, other: Self) -> bool:
        """Return whether the two make the same features of all the rows that either has covered."""
        gaps = list(self.gap_features)
        same_fills = np.array_equal(self.fills[gaps], other.fills[gaps])
        return np.array_equal(self.keys, other.keys) and same_fills

    def matrix_into(self, other: Self) -> Array:
        """Return the matrix that turns these features into another's, with its keys and fills."""
        dim, matrix = len(self.fills), np.zeros((self.size, other.size))
        places, is_kept = find_keys(self.keys, other.keys)
        matrix[np.arange(dim), np.arange(dim)] = 1
        matrix[dim + np.flatnonzero(is_kept), dim + places[is_kept]] = 1
        for column, feature in self.gap_features.items():
            if is_kept[feature - dim]:
                matrix[feature, column] = other.fills[column] - self.fills[column]
        return matrix

    def reordered(self, places: Array) -> tuple[Self, Array]:
        """Return these with column n moved to ``places[n]``, and the matrix that moves features."""
        columns = column_of(self.keys)
        keys = self.keys - term_keys(columns, Term.GAP) + term_keys(places[columns], Term.GAP)
        moved = type(self)(np.sort(keys), self.fills[np.argsort(places)])
        features = np.append(places, len(places) + find_keys(keys, moved.keys)[0])
        return moved, np.eye(self.size)[features]

    def arrays(self) -> dict[str, Array]:
        """Return what a file keeps of them."""
        settled = np.flatnonzero(~np.isnan(self.fills))
        arrays = {"dummies": self.keys, "filled": settled, "fills": self.fills[settled]}
        return {name: array for name, array in arrays.items() if len(array)}

    @classmethod
    def from_state(cls, state: State, dim: int) -> Self:
        """Return the dummies in a file, for rows of ``dim`` cells, with every value checked."""
        dummies = cls.none(dim)
        if "filled" in state.arrays:
            settled = state.array("filled", int, None)
            dummies.fills[settled] = state.array("fills", np.float64, len(settled))
        if "dummies" in state.arrays:
            dummies = replace(dummies, keys=state.array("dummies", int, None).astype(np.int64))
        check_saved_keys(dummies.keys, dim)
        expect(not np.isnan(dummies.fills[list(dummies.gap_features)]).any(), "a fill for each gap")
        return dummies


def _values_and_indicators(x: Array, is_coded: bool) -> tuple[Array, Indicators]:
    """Split rows of cells. Unless they are coded, a number of any size is only a number."""
    if is_coded:
        return cells.values_in(x), Indicators.of(x, False)
    return x, Indicators.of(0 * x, False)


class Stage(NamedTuple):
    """A fixed feature map, as a name and two arrays that a file can hold. Calling it applies it."""

    kind: str
    first: Array
    second: Array

    def __call__(self, x: Array) -> Array:
        match self:
            case ("affine", shift, scale):
                return (x - shift) / scale
            case ("powers", exponents, _):
                terms = [np.prod(x[:, e > 0] ** e[e > 0], axis=1) for e in exponents]
                return np.column_stack(terms)
            case ("cosines", frequencies, phases):
                return np.cos(x @ frequencies + phases) * sqrt(2 / len(phases))
            case ("bumps", centres, sharpness):
                squares = np.square(x).sum(axis=1)[:, None] - 2 * x @ centres.T
                return np.exp(-sharpness * (squares + np.square(centres).sum(axis=1)))
        raise ValueError(f"no stage {self.kind!r}")


@dataclass(frozen=True, eq=False)
class Basis:
    """Stages, or else a transformer that is known by its probe. With no name it changes nothing."""

    name: str | None = None
    stages: tuple[Stage, ...] = ()
    probe: Stage | None = None
    transformer: Any = field(default=None, repr=False)
    dummies: Dummies | None = None
    """How a table's columns became its input, for a model that is to share it."""

    @classmethod
    def of(cls, spec: Any, x: Array, names: list[str] | None) -> "Basis":
        """Return the basis that a user gave. One that needs fitting is fitted on the rows ``x``."""
        if isinstance(spec, Basis):
            return spec
        if isinstance(spec, str):
            return cls(spec, _built_in_stages(spec, x))
        transformer, name = _fitted_copy(spec, x), cls.name_of(spec)
        if names and list(getattr(transformer, "feature_names_in_", names)) != names:
            raise SumfitError("The basis was fitted on other columns. Give them in its order.")
        if stages := _as_stages(transformer):
            return cls(name, stages)
        # Values that each column really has, so that any transformer takes them, from many rows.
        middle = np.sort(x, axis=0)[len(x) // 2]
        probe = Stage("probe", middle, _transform(transformer, middle[None])[0])
        return cls(name, probe=probe, transformer=transformer)

    @staticmethod
    def name_of(spec: Any) -> str | None:
        """Return the name that a file records for the basis that a user gave."""
        if spec is None or isinstance(spec, str):
            return spec
        return spec.name if isinstance(spec, Basis) else type(spec).__name__

    def needs_ridge(self, features: int) -> bool:
        """Return whether the features are random or very many, and so nearly collinear.

        Least squares on those swings widely between the rows and beyond, however many there are.
        """
        is_random = any(stage.kind in ("cosines", "bumps") for stage in self.stages)
        return is_random or (self.name is not None and features > MANY_FEATURES)

    def __call__(self, x: Array) -> Array:
        """Return the features of some rows."""
        if self.probe and self.transformer is None:
            raise SumfitError(
                f"This model's basis is a {self.name}, which a file cannot hold. Open it with "
                "sumfit.load(path, basis=that_transformer)."
            )
        with np.errstate(over="ignore", invalid="ignore"):  # the caller refuses what is not finite
            for stage in self.stages:
                x = stage(x)
        return _transform(self.transformer, x) if self.probe else x

    def with_transformer(self, spec: Any) -> Self:
        """Return this with the transformer that a file left out. Raise if it is another one."""
        spec = spec.transformer if isinstance(spec, Basis) else spec
        if self.probe is None or self.transformer is not None or isinstance(spec, str | None):
            return self
        whole = replace(self, transformer=_fitted_copy(spec, self.probe.first[None]))
        if not whole.matches(self):
            raise SumfitError(
                f"That basis does not give the features of the model's {self.name}. Pass the same "
                "transformer, fitted as it was."
            )
        return whole

    def matches(self, other: "Basis") -> bool:
        """Return whether the two make the same features, as far as stages or probes show."""
        if self.probe and other.probe:
            known, probe = (self, other.probe) if self.transformer else (other, self.probe)
            if known.transformer is None:
                return _stages_match([self.probe], [other.probe])
            return _stages_match([probe], [probe._replace(second=known(probe.first[None])[0])])
        return not (self.probe or other.probe) and _stages_match(self.stages, other.stages)

    def state(self) -> State:
        """Return what a file keeps of the basis."""
        stages, arrays = [self.probe] if self.probe else self.stages, dict[str, Array]()
        for n, stage in enumerate(stages):
            arrays |= {f"basis.{n}.1": stage.first, f"basis.{n}.2": stage.second}
        return State({"name": self.name, "stages": [stage.kind for stage in stages]}, arrays)

    @classmethod
    def from_state(cls, state: State, dim: int) -> tuple[Self, int]:
        """Return the basis in a file, and how many features it makes of ``dim`` columns."""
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
    """Raise if that is more features than a Pareto model takes."""
    if count > MAX_PARETO_FEATURES:
        raise SumfitError(
            f"That makes {count:,} features, and a Pareto model takes {MAX_PARETO_FEATURES:,}. "
            "Use fewer columns or a smaller basis."
        )


def _stages_match(mine: Sequence[Stage], theirs: Sequence[Stage]) -> bool:
    """Return whether two runs of stages are equal but for rounding."""

    def are_close(a: Array, b: Array) -> bool:
        return a.shape == b.shape and np.allclose(a, b, rtol=1e-12, atol=0)

    return len(mine) == len(theirs) and all(
        a.kind == b.kind and are_close(a.first, b.first) and are_close(a.second, b.second)
        for a, b in zip(mine, theirs, strict=True)
    )


def _built_in_stages(spec: str, x: Array) -> tuple[Stage, ...]:
    """Return the stages that a name such as ``fourier:500`` stands for, fitted on ``x``."""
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
    """Return the stage that has a feature for each row of exponents."""
    return Stage("powers", exponents.astype(np.float64), np.zeros(0))


def _fitted_copy(transformer: Any, x: Array) -> Any:
    """Return a copy of a scikit-learn transformer, fitted on ``x`` unless it already was."""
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


def _transform(transformer: Any, x: Array) -> Array:
    """Return a scikit-learn transformer's output for some rows, as a dense array."""
    if hasattr(transformer, "feature_names_in_"):
        import pandas  # it was fitted on a data frame, and may pick columns by name

        x = pandas.DataFrame(x, columns=transformer.feature_names_in_)
    return dense(transformer.transform(x))


def _as_stages(transformer: Any) -> tuple[Stage, ...] | None:
    """Return a common transformer as stages, which outlive any scikit-learn, or else None."""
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
        frequencies, phases = dense(transformer.random_weights_), dense(transformer.random_offset_)
        return (Stage("cosines", frequencies, phases),)
    if kind is StandardScaler and transformer.with_mean and transformer.with_std:
        return (Stage("affine", transformer.mean_, transformer.scale_),)
    return None
