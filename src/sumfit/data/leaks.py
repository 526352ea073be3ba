"""Columns that give the label away, as one does that is filled in only once the label is known.

A model of such a column scores well on the rows at hand, and fails on new ones. A measurement that
happens to part the classes is honest, so of a number only its being there is judged.
"""

import numpy as np
from scipy import sparse

from sumfit.linalg import Array
from sumfit.sums.cells import values_in

MOST_ERRORS = 0.02
"""A column all but decides something if it leaves this share of the errors of a blind guess. The
odour of a mushroom, which is famously strong and honest, leaves 0.03."""
FEWEST_ROWS, FEWEST_ON_A_SIDE, LEAST_SHARE = 50, 10, 0.1
"""In fewer rows a match may be chance, and a smaller class may well have a mark of its own."""
MOST_VALUES_A_CLASS = 20
"""A column with more values is a lookup that is worth learning, as of products' departments."""


def gives_label_away(cells: Array, labels: Array) -> bool:
    """Return whether a column, or its being filled in, all but decides a label or class."""
    classes = np.unique(labels, return_inverse=True)[1]
    if len(classes) < FEWEST_ROWS or not classes.any():
        return False
    sizes, codes = np.bincount(classes), np.unique(cells, return_inverse=True)[1]
    is_number = np.isfinite(values_in(cells)).any()
    # Where a column does not apply it has a gap, or else one value such as 0, -1 or "none".
    blanks = np.isnan(cells), np.isnan(cells) | (codes == np.bincount(codes).argmax())
    if any(_decides(classes, 1 * blank) for blank in blanks):
        return True
    if codes.max() >= len(sizes) * (1 if is_number else MOST_VALUES_A_CLASS):
        return False
    if len(np.unique(codes * len(sizes) + classes)) == codes.max() + 1 == len(sizes):
        return True  # it is the label under other names
    large = np.flatnonzero(sizes >= LEAST_SHARE * len(classes))
    return any(
        _decides(codes, target) for target in [classes, *(1 * (classes == k) for k in large)]
    )


def _decides(clues: Array, targets: Array) -> bool:
    """Return whether nearly all rows get their target from the other rows with the same clue."""
    blind_errors = len(targets) - np.bincount(targets).max()
    if blind_errors < FEWEST_ON_A_SIDE:
        return False
    counts = sparse.coo_array((np.ones(len(clues)), (clues, targets))).tocsr()
    best = counts.max(axis=1).toarray()
    right = best[best > 1].sum()  # held out, a row that is alone has nothing to go by
    return bool(len(targets) - right <= MOST_ERRORS * blind_errors)
