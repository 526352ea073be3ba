"""Fixed feature maps, each a name and a few arrays, so that a file can hold them."""

from collections.abc import Callable
from itertools import combinations_with_replacement
from math import sqrt
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from sumfit.core.arrays import Array, random_uniform


def _affine(x: Array, shift: Array, scale: Array) -> Array:
    return (x - shift) / scale


def _powers(x: Array, exponents: Array) -> Array:
    return np.column_stack([np.prod(x[:, row > 0] ** row[row > 0], axis=1) for row in exponents])


def _cosines(x: Array, frequencies: Array, phases: Array) -> Array:
    return np.cos(x @ frequencies + phases) * sqrt(2 / len(phases))


def _bumps(x: Array, centres: Array, sharpness: Array) -> Array:
    squares = np.square(x).sum(axis=1)[:, None] - 2 * x @ centres.T + np.square(centres).sum(axis=1)
    return np.exp(-sharpness * squares)


_MAPS: dict[str, Callable[[Array, Array, Array], Array]] = {
    "affine": _affine,
    "powers": lambda x, exponents, _: _powers(x, exponents),
    "cosines": _cosines,
    "bumps": _bumps,
}


class Stage(NamedTuple):
    kind: str
    first: Array
    second: Array

    def __call__(self, x: Array) -> Array:
        return _MAPS[self.kind](x, self.first, self.second)


def standardising(x: Array) -> Stage:
    spread = x.std(axis=0)
    return Stage("affine", x.mean(axis=0), np.where(np.ptp(x, axis=0) > 0, spread, 1))


def monomials(exponents: Array) -> Stage:
    return Stage("powers", exponents.astype(np.float64), np.zeros(0))


def polynomial(dim: int, degree: int) -> Stage:
    """Every monomial of degree 1 to ``degree``, in scikit-learn's order."""
    terms = (t for n in range(1, degree + 1) for t in combinations_with_replacement(range(dim), n))
    return monomials(np.array([np.bincount(term, minlength=dim) for term in terms]))


def fourier(dim: int, count: int, length: float) -> Stage:
    """Random features of a Gaussian kernel of this length scale."""
    draws = random_uniform(0, "fourier", count, dim + 1)
    return Stage("cosines", ndtri(draws[:, 1:]).T / length, 2 * np.pi * draws[:, 0])


def radial(dim: int, count: int, length: float) -> Stage:
    """Gaussian bumps. The centres are random, since rows as centres would keep examples."""
    return Stage(
        "bumps", ndtri(random_uniform(0, "radial", count, dim)), np.array([0.5 / length**2])
    )
