"""The evidence of categories that are kept as counts, which is added to a table's logits.

If ``n`` rows have a category, and ``n[k]`` of those are of a class that has the share ``p[k]``::

    evidence[k] = log((n[k] + a p[k]) / (n + a)) - log(p[k])

A column's ``a`` is the one under which each row's class is likeliest when that row is left out. So
a column of noise gets a large one, and says nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from sumfit.linalg import Array, Matrix, dense
from sumfit.readouts.base import CHANCE_NATS, Estimate, Readout, Scores
from sumfit.sums.categories import CategoryCounts
from sumfit.sums.cells import Indicators, column_of, find_keys

PRIOR_ROWS = np.geomspace(0.02, 1e6, 26)
"""The values that ``a`` may take."""


@dataclass(frozen=True, eq=False)
class WithCounts(Readout):
    """A readout of a table's terms, and the evidence of its other categories by key and class."""

    of_terms: Readout
    keys: Array
    evidence: Array
    nats: float
    """How much of the labels the categories explain, over all the rows."""

    @classmethod
    def of(
        cls,
        of_terms: Readout,
        counts: CategoryCounts,
        copies: float,
        novelties: Mapping[int, float],
        several: bool,
    ) -> Self:
        """Weigh the counts as evidence. Each of ``several`` labels is set against its own absence.

        A column's evidence is scaled by its novelty, so that what the terms say counts only once.
        """
        tally = counts.tally
        table, shares = tally.sums.T[:, None] / copies, tally.counts[None] / tally.rows
        if several:
            table = np.stack([tally.total - tally.sums, tally.sums]).T / copies
            shares = np.column_stack([1 - shares[0], shares[0]]).clip(1e-9)
        columns = np.unique(column_of(counts.keys), return_index=True)[1]
        parts, nats = zip(
            *(_evidence(p, shares) for p in np.split(table, columns[1:])), strict=True
        )
        evidence = np.concatenate(parts)
        evidence = evidence[..., 1] - evidence[..., 0] if several else evidence[:, 0]
        evidence *= [[novelties.get(column, 1)] for column in column_of(counts.keys).tolist()]
        return cls(of_terms, counts.keys, evidence.astype(np.float32), float(sum(nats)))

    def read(self, x: Matrix, live: Array) -> Scores:
        scores, (rows, keys) = self.of_terms.read(x, live), Indicators.of(dense(x), False)
        places, is_known = find_keys(keys, self.keys)
        np.add.at(scores.logits, rows[is_known], self.evidence[places[is_known]][:, live])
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
