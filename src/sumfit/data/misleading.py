"""Columns that would give a wrong model: one that gives the label away, and one that is drowned.

A column that is filled in only once the label is known scores well on the rows at hand, and fails
on new ones. A measurement that happens to part the classes is honest, so of a number only its
being there is judged. Beside a far-off value, all a column's others are as good as equal.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from sumfit.data import Examples
from sumfit.data.columns import cell_kinds, numbered_names
from sumfit.errors import SumfitError, quoted
from sumfit.linalg import Array, even_sample
from sumfit.sums.cells import values_in

MOST_ERRORS = 0.02
"""A column all but decides something if it leaves this share of the errors of a blind guess. The
odour of a mushroom, which is famously strong and honest, leaves 0.03."""
MOST_GAP_ERRORS = 0.15
"""The same for whether it has a gap, since a few rows of a class are often left unfilled."""
FEWEST_ROWS, FEWEST_ON_A_SIDE, LEAST_SHARE = 50, 10, 0.1
"""In fewer rows a match may be chance, and a smaller class may well have a mark of its own."""
MOST_VALUES_A_CLASS = 20
"""A column with more values is a lookup that is worth learning, as of products' departments."""
NEAR, FAR = 10, 100
"""In a column's usual distances from its median. Values are far-off if they lie past the second and
none lies between the two, as some do in a heavy tail."""
DROWNING, LEAST_TOLD = 30, 0.1
"""Far-off values drown a column if they have this many times its others' variance. That matters if
the classes explain this share of the others' variance."""
SAMPLED_ROWS = 200


def gives_label_away(cells: Array, labels: Array) -> bool:
    """Return whether a column, or its being filled in, all but decides a label or class."""
    classes = np.unique(labels, return_inverse=True)[1]
    if len(classes) < FEWEST_ROWS or not classes.any():
        return False
    sizes, codes = np.bincount(classes), np.unique(cells, return_inverse=True)[1]
    is_number = np.isfinite(values_in(cells)).any()
    # Where a column does not apply it has a gap, or else one value such as 0, -1 or "none".
    is_blank = np.isnan(cells) | (codes == np.bincount(codes).argmax())
    if _decides(classes, 1 * np.isnan(cells), MOST_GAP_ERRORS) or _decides(classes, 1 * is_blank):
        return True
    if codes.max() >= len(sizes) * (1 if is_number else MOST_VALUES_A_CLASS):
        return False
    if len(np.unique(codes * len(sizes) + classes)) == codes.max() + 1 == len(sizes):
        return True  # it is the label under other names
    large = np.flatnonzero(sizes >= LEAST_SHARE * len(classes))
    return any(
        _decides(codes, target) for target in [classes, *(1 * (classes == k) for k in large)]
    )


def _decides(clues: Array, targets: Array, most_errors: float = MOST_ERRORS) -> bool:
    """Return whether nearly all rows get their target from the other rows with the same clue."""
    blind_errors = len(targets) - np.bincount(targets).max()
    if blind_errors < FEWEST_ON_A_SIDE:
        return False
    counts = sparse.coo_array((np.ones(len(clues)), (clues, targets))).tocsr()
    best = counts.max(axis=1).toarray()
    right = best[best > 1].sum()  # held out, a row that is alone has nothing to go by
    return bool(len(targets) - right <= most_errors * blind_errors)


def check_not_drowned(
    batch: Examples, cells: Array, columns: Mapping[str, Any], answers: Array, spared_columns: int
) -> None:
    """Raise if far-off values drown a column that tells the answers, unless its kind was given.

    ``cells`` are the batch's, in the order of a model's ``columns``, and ``answers`` has a class
    for each row. In each of the first ``spared_columns``, the model sets one far-off value aside.
    """
    if len(cells) < FEWEST_ROWS:
        return
    values, names = values_in(cells), list(cell_kinds(columns))
    names, is_far = names + numbered_names(cells.shape[1])[len(names) :], far_off(values)
    for place in np.flatnonzero(is_far.any(axis=0)).tolist():
        column, far = values[:, place], is_far[:, place]
        is_spared = place < spared_columns and np.ptp(column[far]) == 0
        rest = ~far & ~np.isnan(column)
        if is_spared or names[place] in batch.declared:
            continue
        if _explained_share(column[rest], answers[rest]) > LEAST_TOLD:
            raise SumfitError(
                f"The value of {quoted(names[place])} at {batch.where(int(far.argmax()))} is so "
                f"far from the others that they would count as equal. It is one of {far.sum():,}. "
                "Correct those or leave them blank, or to learn them as they are, give the "
                "column's kind (--number, --date; columns=)."
            )


def far_off(values: Array) -> Array:
    """Return a mask of the values that drown the others of their column."""
    sample = values[even_sample(len(values), SAMPLED_ROWS)]
    middle = _quantiles(sample, 0.5)
    distances, usual = np.abs(values - middle), _quantiles(np.abs(sample - middle), 0.8)
    is_far = (distances > NEAR * usual) & (usual > 0)
    for place in np.flatnonzero(is_far.any(axis=0)):
        far, near = (distances[is_far[:, place] == side, place] for side in (True, False))
        is_apart = far.min() > FAR * usual[place]
        is_far[:, place] &= is_apart and far @ far > DROWNING * np.nansum(near**2)
    return is_far


def _quantiles(values: Array, share: float) -> Array:
    """Return a quantile of each column, less its gaps. NumPy's own loops over the columns."""
    places = (share * np.isfinite(values).sum(axis=0)).astype(int)
    return np.sort(values, axis=0)[places, np.arange(values.shape[1])]


def _explained_share(values: Array, labels: Array) -> float:
    """Return the share of the values' variance that their classes explain, beyond chance."""
    classes, offsets = np.unique(labels, return_inverse=True)[1], values - values.mean()
    between = np.square(np.bincount(classes, offsets)) / np.bincount(classes)
    return float(between.sum() / (offsets @ offsets + 1e-300) - 2 * len(between) / len(values))
