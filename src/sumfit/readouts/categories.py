"""The evidence of categories that are kept as counts, which is added to a table's logits.

If ``n`` rows have a category, and ``n[k]`` of those are of a class that has the share ``p[k]``::

    evidence[k] = log((n[k] + a p[k]) / (n + a)) - log(p[k])

A column's ``a`` is the one under which each row's class is likeliest when that row is left out. So
a column of noise gets a large one, and says nothing.

Two columns that group the rows alike, such as a customer's number and code, cite the same rows as
evidence. A row's *mates* in a column are the other rows of its category. With ``m[i]`` mates to a
row in column i, and ``m[i, j]`` that are mates in column j too, their evidence has the correlation

    overlap[i, j] = m[i, j] / sqrt(m[i] m[j]).

A column's strength ``s`` is the root of the nats that it gains. Its evidence is multiplied by
``s[i] / sum overlap[i, j] s[j]``, over the columns j in which the row has a known category. That is
a half for each of two copies, and 1 beside a column that is independent or says nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np

from sumfit.linalg import Array, Matrix, dense, inner_by_row
from sumfit.readouts.base import CHANCE_NATS, Estimate, Readout, Scores
from sumfit.sums.cells import Indicators, column_of, find_keys
from sumfit.sums.table import TermSums

PRIOR_ROWS = np.geomspace(0.02, 1e6, 26)
"""The values that ``a`` may take."""


@dataclass(frozen=True, eq=False)
class WithCounts(Readout):
    """A readout of a table's terms, and the evidence of its other categories by key and class."""

    of_terms: Readout
    keys: Array
    evidence: Array
    owners: Array
    """For each key, the position of its column among those that are counted."""
    repeats: Array
    """By pair of those columns, ``overlap[i, j] s[j] / s[i]``."""
    nats: float
    """How much of the labels the categories explain, over all the rows."""

    @classmethod
    def of(
        cls, of_terms: Readout, sums: TermSums, novelties: Mapping[int, float], several: bool
    ) -> Self:
        """Weigh the counts as evidence. Each of ``several`` labels is set against its own absence.

        A column's evidence is scaled by its novelty, so that what the terms say counts only once.
        """
        keys, tally = sums.counted.keys, sums.counted.tally
        table, shares = tally.sums.T[:, None] / sums.copies, tally.counts[None] / tally.rows
        if several:
            table = np.stack([tally.total - tally.sums, tally.sums]).T / sums.copies
            shares = np.column_stack([1 - shares[0], shares[0]]).clip(1e-9)
        columns, starts, owners = np.unique(column_of(keys), return_index=True, return_inverse=True)
        parts, nats = zip(*(_evidence(p, shares) for p in np.split(table, starts[1:])), strict=True)
        evidence = np.concatenate(parts)
        evidence = evidence[..., 1] - evidence[..., 0] if several else evidence[:, 0]
        novelty = np.array([novelties.get(column, 1) for column in columns.tolist()])
        evidence *= novelty[owners, None]
        strengths = (novelty * np.sqrt(np.maximum(nats, 0))).clip(1e-9)
        repeats = _overlaps(sums, owners) * strengths / strengths[:, None]
        return cls(of_terms, keys, evidence.astype(np.float32), owners, repeats, float(sum(nats)))

    def read(self, x: Matrix, live: Array) -> Scores:
        scores, (rows, keys) = self.of_terms.read(x, live), Indicators.of(dense(x), False)
        places, is_known = find_keys(keys, self.keys)
        rows, places = rows[is_known], places[is_known]
        has_category = np.zeros((len(scores.logits), len(self.repeats)))
        has_category[rows, self.owners[places]] = 1
        times_told = inner_by_row(has_category, self.repeats)[rows, self.owners[places]]
        np.add.at(scores.logits, rows, self.evidence[places][:, live] / times_told[:, None])
        return scores

    def estimate(self, log_prior: Array) -> Estimate:
        found = self.of_terms.estimate(log_prior)
        return found._replace(like_chance=found.like_chance and self.nats < CHANCE_NATS)


def _evidence(counts: Array, shares: Array) -> tuple[Array, float]:
    """Return the evidence of counts by category, question and answer, and the nats it gains."""
    rows, seen = counts.sum(axis=-1, keepdims=True), counts > 0
    n, of_category, share = (np.broadcast_to(a, counts.shape)[seen] for a in (counts, rows, shares))
    others, all_others = (n - 1).clip(0), (of_category - 1).clip(0)
    gains = [n @ np.log((others / share + a) / (all_others + a)) for a in PRIOR_ROWS]
    best = PRIOR_ROWS[np.argmax(gains)] if max(gains) > CHANCE_NATS else PRIOR_ROWS[-1]
    return np.log((counts / shares + best) / (rows + best)), max(gains)


def _overlaps(sums: TermSums, owners: Array) -> Array:
    """Return the ``overlap`` of each two counted columns, or 0 if their products are not kept.

    A category that is larger than an average folded term is left out, with that term. Otherwise its
    pairs of rows would outnumber all others, and one shared "guest" would make two columns copies.
    """
    sizes = sums.counted.tally.total / sums.copies
    places, is_term = find_keys(sums.plan.apply(sums.counted.keys), sums.keys)
    usual_term = np.bincount(owners, sizes) / sums.plan.resolution.categories
    is_used = is_term & ~np.isin(places, places[sizes - 1 > usual_term[owners]])
    sizes = sizes * is_used
    mates = np.bincount(owners, sizes * (sizes - 1)) / np.bincount(owners, sizes).clip(1)
    overlaps = np.eye(len(mates))
    for i, j in combinations(np.flatnonzero(mates > 0), 2):
        first, second = (np.unique(places[is_used & (owners == column)]) for column in (i, j))
        if first[-1] < len(sums.products):
            shared = _shared_mates(sums.products[np.ix_(first, second)].astype(float) / sums.copies)
            overlaps[i, j] = overlaps[j, i] = np.clip(shared / (mates[i] * mates[j]) ** 0.5, 0, 1)
    return overlaps


def _shared_mates(table: Array) -> float:
    """Estimate ``m[i, j]`` from the rows that have each pair of two columns' folded terms.

    Folding joins categories at random, so this is a count sketch: rows that meet by chance cancel
    once the table is centred, and its squares count the pairs of rows that share both categories.
    """
    rows = max(table.sum(), 1)
    first, second = table.sum(axis=1) / rows, table.sum(axis=0) / rows
    each_with_itself = (1 - first @ first) * (1 - second @ second)
    return np.square(table - rows * np.outer(first, second)).sum() / rows - each_with_itself
