"""Two encoders side by side. With ``unit(v) = v / |v|``, and ``a`` and ``b`` their own outputs::

    half(a)   = unit(unit(a) - offset)
    embedding = [half(a), half(b)] / sqrt(2)

Some text encoders, such as E5, put all their vectors close to one point, and beside another they
would then count for little. So such an encoder's offset is the mean of ``unit(a)`` over some fixed
sentences. That of any other is zero.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from sumfit.encoders.hub import fingerprint
from sumfit.encoders.kinds import TEXT, Kind, Where
from sumfit.linalg import Array, unit_rows

CROWDED = 0.5
"""Vectors lie close to one point if the mean cosine between them is over this."""


class Pair:
    """A ``Network`` of two others. The one with the shorter windows cuts texts for both."""

    def __init__(self, halves: Sequence[Any]) -> None:
        self._halves, (first, second) = halves, halves
        self.kinds = tuple(kind for kind in first.kinds if kind in second.kinds)
        if not self.kinds:
            raise ValueError("one of its halves reads texts, and the other images")
        if first.training or second.training:
            raise ValueError("one of its halves is adapted, and only a whole pair may be")
        self.fingerprint = fingerprint([], [first.fingerprint, second.fingerprint])
        cutter = min(halves, key=lambda half: half.window_tokens or np.inf)
        self.window_tokens = cutter.window_tokens
        if self.window_tokens:
            self.token_starts, self.unknown_words = cutter.token_starts, cutter.unknown_words

    def embed(self, kind: Kind, items: Sequence[Any], where: Where) -> Array:
        """Return the embedding of each window or image."""
        offsets = self.offsets if kind is TEXT else (0, 0)
        parts = (own_output(half, kind, items, where) for half in self._halves)
        halves = [unit_rows(part - offset) for part, offset in zip(parts, offsets, strict=True)]
        return (np.hstack(halves) * 0.5**0.5).astype(np.float32)

    @cached_property
    def offsets(self) -> list[Array]:
        """What is taken from each half's unit vectors of texts."""
        means = [own_output(h, TEXT, TEXT.samples(), str).mean(axis=0) for h in self._halves]
        return [mean * (np.square(mean).sum() > CROWDED) for mean in means]


def own_output(network: Any, kind: Kind, items: Sequence[Any], where: Where) -> Array:
    """Return a network's embeddings at unit length, without any middle layer that it adds."""
    return unit_rows(network.embed(kind, items, where)[:, : getattr(network, "own_width", None)])
