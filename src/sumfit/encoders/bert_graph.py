"""A BERT network as an ONNX graph with 8-bit products, whose bits are the same on any machine.

Rounding to 8 bits magnifies a difference in a float's last bit until it shows in the embedding, and
a row could then be forgotten only on the kind of CPU that learned it. So the graph has no fused
softmax, GELU or layer norm, whose kernels differ between CPUs and releases. Each step is one
correctly rounded operation, a sum that is exact in any order, or a sum in float64.

The tokens of a batch lie end to end, and each is scaled by itself, so no text affects another.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.graph import Graph, Value

WEIGHT_PEAK = 64
"""CPUs without VNNI add two products in 16 bits, and 2 * 255 * 64 is the most that fits."""

SIGNED_ZERO, GELU_ZERO = 128, 15
"""The byte that stands for zero. GELU is never below -0.17, so it leaves more for the rest."""

GELU_LIMIT = 2.75
GELU_TERMS = (0.37598253, -0.04342559, 0.00234691)
"""Within that limit, the normal distribution function is 1/2 plus these times x, x^3 and x^5. They
are a least-squares fit, and leave GELU within 0.01, which is under the rounding that follows."""

SQUARINGS = 5
"""``exp(32 y)`` is taken as ``(1 + y + y^2 / 2)^32``."""


@dataclass(frozen=True)
class BertGraph:
    """``weight`` gives a tensor by its name in transformers' ``BertModel``."""

    weight: Callable[[str], Array]
    heads: int
    epsilon: float

    def build(self, layers: list[int]) -> tuple[Graph, list[Value]]:
        """A graph from the inputs of ``feed`` to the states after each of these layers."""
        graph, norm, states = Graph(), "embeddings.LayerNorm", []
        x = self._normalised(graph.input("tokens", np.float32), norm)
        for layer in range(max(layers)):
            at = f"encoder.layer.{layer}."
            mixed = self._dense(self._attention(x, at, norm), f"{at}attention.output.dense")
            x = self._normalised(mixed + x, f"{at}attention.output.LayerNorm")
            norm = f"{at}output.LayerNorm"
            x = self._normalised(self._feed_forward(x, at) + x, norm)
            states.append(x)
        return graph, [states[layer - 1] for layer in layers]

    def feed(self, tokens: Array, lengths: Array) -> dict[str, Array]:
        """For the embeddings of all the tokens, and each text's number of them."""
        present = np.arange(lengths.max()) < lengths[:, None]
        places = (np.cumsum(present).reshape(present.shape) - 1)[:, None]
        queries = places * 3 * self.heads + np.arange(self.heads)[:, None]
        return {
            "tokens": tokens,
            "queries": queries,
            "keys": queries + self.heads,
            "values": queries + 2 * self.heads,
            "mask": np.where(present, 0, -1e30).astype(np.float32)[:, None, None],
            "unpadded": np.arange(queries.size).reshape(queries.shape).swapaxes(1, 2)[present],
            **{f"zeros{z}": np.full(len(tokens), z, np.uint8) for z in (SIGNED_ZERO, GELU_ZERO)},
        }

    def _normalised(self, x: Value, name: str) -> Value:
        gain, wide = self.weight(f"{name}.weight"), x.cast(np.float64)
        mean, squares = wide.sum() / len(gain), wide.op("ReduceSumSquare", wide.integers(-1))
        deviation = (squares / len(gain) - mean * mean + self.epsilon).op("Sqrt")
        scaled = (x - mean.cast(np.float32)) * (wide.like(1) / deviation).cast(np.float32)
        return scaled * gain + self.weight(f"{name}.bias")

    def _dense(self, x: Value, name: str) -> Value:
        return _product(x, self.weight(f"{name}.weight")) + self.weight(f"{name}.bias")

    def _feed_forward(self, x: Value, at: str) -> Value:
        first, third, fifth = GELU_TERMS
        h = self._dense(x, f"{at}intermediate.dense")
        near = h.clip(-GELU_LIMIT, GELU_LIMIT)
        square = near * near
        gelu = (((square + third / fifth) * square + first / fifth) * near + 0.5 / fifth) * h
        weights = self.weight(f"{at}output.dense.weight") * np.float32(fifth)
        least = 0.18 / fifth * (255 - GELU_ZERO) / GELU_ZERO
        found = _product(gelu, weights, gelu.max().op("Max", least), GELU_ZERO)
        return found + self.weight(f"{at}output.dense.bias")

    def _attention(self, x: Value, at: str, norm: str) -> Value:
        """Queries, keys, values and chances lie on grids, so that their products add up exactly."""
        parts = [f"{at}attention.self.{part}" for part in ("query", "key", "value")]
        weights, bias = (
            np.array([self.weight(p + end) for p in parts]) for end in (".weight", ".bias")
        )
        width = weights.shape[-1]
        size = width // self.heads
        for scaled in (weights, bias):
            scaled[0] /= np.float32(size**0.5 * 2**SQUARINGS)
        # A normalised row's length is the root of its width, which bounds every entry.
        gain, offset = (self.weight(f"{norm}.{part}") for part in ("weight", "bias"))
        most = np.sqrt(np.square(weights * gain).sum(axis=2, dtype=float) * width)
        most += np.abs((weights * offset).sum(axis=2, dtype=float) + bias)
        lengths = np.sqrt(np.square(most[:2]).reshape(-1, size).sum(axis=1))
        steps = np.ldexp(1.0, np.frexp(np.append(lengths.repeat(size), 2 * most[2]))[1] - 12)
        rows = _on_grid(_product(x, weights.reshape(-1, width)), steps, bias.ravel()).reshape(
            -1, size
        )
        queries, keys, values = (
            rows.op("Gather", x.graph.input(name, np.int64))
            for name in ("queries", "keys", "values")
        )
        scores = queries.op("com.microsoft.FusedMatMul", keys, transB=1)
        mixed = _softmax(scores + x.graph.input("mask", np.float32)) @ values
        return (
            mixed.reshape(-1, size)
            .op("Gather", x.graph.input("unpadded", np.int64))
            .reshape(-1, width)
        )


def _product(
    x: Value, weights: Array, peaks: Value | None = None, zero: int = SIGNED_ZERO
) -> Value:
    """``x @ weights.T`` in 8 bits, with a scale for each token and each output."""
    steps = np.maximum(np.abs(weights).max(axis=1), np.float32(1e-20)) / WEIGHT_PEAK
    codes = x.graph.constant(np.rint(weights / steps[:, None]).T, np.int8)
    scales = (peaks or abs(x).max().op("Max", 1e-20)) / (255 - zero)
    zeros = x.graph.input(f"zeros{zero}", np.uint8)
    rounded = x.op("QuantizeLinear", scales.reshape(-1), zeros, axis=0, gives=np.uint8)
    operands = codes, x.like(1), x.like(steps), zero
    return rounded.op("com.microsoft.MatMulIntegerToFloat", *operands, gives=np.float32) * scales


def _softmax(scores: Value) -> Value:
    """Of ``32 scores``, in multiples of 2^-12."""
    odds = (scores - (scores.max() - 1)).op("Relu")
    odds = odds * odds + 1
    for _ in range(SQUARINGS):
        odds = odds * odds
    odds = _on_grid(odds, 2.0 ** (2**SQUARINGS - 14))
    return _on_grid(odds / odds.sum(), 2.0**-12)


def _on_grid(x: Value, step: Any, plus: Any = 0) -> Value:
    """``x + plus`` as a multiple of a power of two. Beside a large number, lesser bits fall off."""
    large = 1.5 * 2**23 * step
    return x + (plus + large) - large
