"""The exact sums of some rows' terms, and of their products, taken a digit of each at a time."""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from sumfit.core.arrays import Array, Matrix, dense
from sumfit.core.cells import Term, find, term_of
from sumfit.core.fixed_point import digits_of, products_of, shifted
from sumfit.core.tally import Targets
from sumfit.core.terms import Plan, Terms


class _Part(NamedTuple):
    """One digit of some terms, for each row."""

    places: Array
    digits: Matrix
    bits: int

    def only(self, chosen: Array) -> Self:
        if chosen.all():
            return self
        return self._replace(places=self.places[chosen], digits=self.digits[:, chosen])


def exact_sums(
    terms: Terms, plan: Plan, keys: Array, targets: Targets
) -> tuple[Array, Array, Array]:
    """Over these ``keys``: ``targets.sums``, the products that the plan keeps, and the squares."""
    parts, paired = _parts(terms, plan, keys), plan.paired(keys)
    members = sparse.hstack([targets.member, np.ones((targets.rows, 1))], "csr", np.float64)
    sums, products = (np.zeros((rows, len(keys)), object) for rows in (members.shape[1], paired))
    squares = np.zeros(len(keys), object)
    for number, left in enumerate(parts):
        sums[:, left.places] += shifted(products_of(members, left.digits), left.bits)
        rows = left.only(left.places < paired)
        # Where all products are kept, those one way round give the other too.
        is_square = paired == len(keys)
        for right in parts[number if is_square else 0 :]:
            block = shifted(products_of(rows.digits, right.digits), left.bits + right.bits)
            products[np.ix_(rows.places, right.places)] += block
            if is_square and right is not left:
                products[np.ix_(right.places, rows.places)] += block.T
            if len(both := np.intersect1d(left.places[left.places >= paired], right.places)):
                squares[both] += _squares(left, right, both)
    squares[:paired] = products.diagonal()
    return sums, products, squares


def _parts(terms: Terms, plan: Plan, keys: Array) -> list[_Part]:
    """The indicators, the logarithms, and each digit of the values."""
    own = np.flatnonzero(term_of(keys) >= Term.GAP)
    columns, kept = find(plan.apply(terms.indicators.keys), keys[own])
    entries = np.ones(kept.sum()), (terms.indicators.rows[kept], columns[kept])
    marks = sparse.csr_array(entries, shape=(len(terms.measures), len(own)))
    is_crowded = 20 * marks.nnz > np.prod(marks.shape)
    places, kept = find(terms.measure_keys, keys)
    is_value = term_of(terms.measure_keys) == Term.VALUE
    parts = [_Part(own, dense(marks) if is_crowded else marks, 0)]
    parts.append(_Part(places, terms.measures, 0).only(kept & ~is_value))
    for bits, digits in digits_of(terms.measures[:, is_value]).items():
        used = np.einsum("ij,ij->j", digits, digits) > 0
        parts.append(_Part(places[is_value], digits, bits).only(used))
    return parts


def _squares(left: _Part, right: _Part, places: Array) -> Array:
    a, b = (part.digits[:, np.isin(part.places, places)] for part in (left, right))
    return shifted(products_of(np.ones((a.shape[0], 1)), a * b)[0], left.bits + right.bits)
