"""A BERT network as an ONNX graph with 8-bit products, whose bits are the same on any machine.

``x`` has a row of ``width`` numbers for each token. It starts as ``norm(tokens)``, and each of the
layers, with ``heads`` heads of ``size = width / heads`` numbers, computes::

    q, k, v = dense(x), dense(x), dense(x)                         each split into heads
    x = norm(x + dense(softmax(q k' / sqrt(size) + mask) v))       within each text
    x = norm(x + dense(gelu(dense(x))))

    dense(x) = x W' + b        norm(x) = gain (x - mean) / sqrt(variance + epsilon) + bias

Rounding to 8 bits magnifies a difference in a float's last bit until it shows in the embedding, and
a row could then be forgotten only on the kind of CPU that learned it. So the graph has no fused
softmax, GELU or layer norm, whose kernels differ between CPUs and releases. Each step is one
correctly rounded operation, a sum that is exact in any order, or a sum in float64.

The ``n`` tokens of a batch lie end to end, and each is scaled by itself, so no text affects
another. Only attention pads the texts, to the ``longest``. The graph's inputs are::

    tokens                 (n, width)                 word and position embeddings, added
    queries, keys, values  (texts, heads, longest)    rows of [q k v], seen as (3 n heads, size)
    mask                   (texts, 1, 1, longest)     0 for a token, and very negative for padding
    unpadded               (n, heads)                 the rows of attention's result that are tokens
    zeros128, zeros15      (n,)                       the byte that stands for zero, for each token
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sumfit.linalg import Array
from sumfit.linalg.gram import torch_inner
from sumfit.linalg.onnx_graph import ELEMENT_TYPES, Graph, Value

WEIGHT_PEAK = 64
"""CPUs without VNNI add two products in 16 bits, and 2 * 255 * 64 is the most that fits."""
SIGNED_ZERO, GELU_ZERO = 128, 15
"""The byte that stands for zero. GELU is never below -0.17, so it leaves more for the rest."""
GELU_DIP = 0.18
"""The bytes under ``GELU_ZERO`` reach at least this far below zero."""
GELU_LIMIT = 2.75
GELU_TERMS = (0.37598253, -0.04342559, 0.00234691)
"""Within that limit, the normal distribution function is 1/2 plus these times x, x^3 and x^5. They
are a least-squares fit, and leave GELU within 0.01, which is under the rounding that follows."""
SQUARINGS = 5
"""``exp(32 y)`` is taken as ``(1 + y + y^2 / 2)^32``."""
GRID_BITS, ODDS_BITS = 12, 14
"""A float32 holds 24 bits. So products of two numbers of 12 bits add up exactly while their sum is
in range, and so do 512 odds of 14 bits."""


@dataclass(frozen=True)
class BertGraph:
    """Builds the graph. ``weight`` returns a tensor by its name in transformers' ``BertModel``."""

    weight: Callable[[str], Array]
    heads: int
    epsilon: float

    def build(self, layers: list[int]) -> tuple[Graph, list[Value]]:
        """Return the graph, and its values of ``x`` after each of these layers, counted from 1."""
        graph, last_norm, states = Graph(), "embeddings.LayerNorm", []
        x = self._layer_norm(graph.input("tokens", np.float32), last_norm)
        for layer in range(max(layers)):
            at = f"encoder.layer.{layer}."
            mixed = self._dense(self._attention(x, at, last_norm), f"{at}attention.output.dense")
            x = self._layer_norm(mixed + x, f"{at}attention.output.LayerNorm")
            last_norm = f"{at}output.LayerNorm"
            x = self._layer_norm(self._feed_forward(x, at) + x, last_norm)
            states.append(x)
        return graph, [states[layer - 1] for layer in layers]

    def _layer_norm(self, x: Value, name: str) -> Value:
        """Return ``norm(x)`` with the weights of this name. Its sums are in float64."""
        gain, wide = self.weight(f"{name}.weight"), x.cast(np.float64)
        mean, squares = wide.sum() / len(gain), wide.op("ReduceSumSquare", wide.integers(-1))
        deviation = (squares / len(gain) - mean * mean + self.epsilon).op("Sqrt")
        scaled = (x - mean.cast(np.float32)) * (wide.like(1) / deviation).cast(np.float32)
        return scaled * gain + self.weight(f"{name}.bias")

    def _dense(self, x: Value, name: str) -> Value:
        """Return ``x W' + b`` with the weights of this name."""
        return _product(x, self.weight(f"{name}.weight")) + self.weight(f"{name}.bias")

    def _feed_forward(self, x: Value, at: str) -> Value:
        """Return ``dense(gelu(dense(x)))`` for the layer whose weights' names begin with ``at``."""
        first, third, fifth = GELU_TERMS
        h = self._dense(x, f"{at}intermediate.dense")
        near = h.clip(-GELU_LIMIT, GELU_LIMIT)
        square = near * near
        # This is GELU over `fifth`. The next weights take that factor, which saves a pass.
        gelu = (((square + third / fifth) * square + first / fifth) * near + 0.5 / fifth) * h
        weights = self.weight(f"{at}output.dense.weight") * np.float32(fifth)
        least_peak = GELU_DIP / fifth * (255 - GELU_ZERO) / GELU_ZERO
        found = _product(gelu, weights, gelu.max().op("Max", least_peak), GELU_ZERO)
        return found + self.weight(f"{at}output.dense.bias")

    def _attention(self, x: Value, at: str, last_norm: str) -> Value:
        """Return a layer's self-attention over ``x``, which is the output of ``last_norm``.

        Queries, keys, values and probabilities lie on grids, so their products add up exactly.
        """
        names = [f"{at}attention.self.{part}" for part in ("query", "key", "value")]
        weights = np.array([self.weight(f"{name}.weight") for name in names])
        bias = np.array([self.weight(f"{name}.bias") for name in names])
        width = weights.shape[-1]
        size = width // self.heads
        for scaled in (weights, bias):  # the queries take the scores' whole scale
            scaled[0] /= np.float32(size**0.5 * 2**SQUARINGS)
        # A normalised row's length is the root of its width, which bounds every entry.
        gain, offset = self.weight(f"{last_norm}.weight"), self.weight(f"{last_norm}.bias")
        most = np.sqrt(np.square(weights * gain).sum(axis=2, dtype=float) * width)
        most += np.abs((weights * offset).sum(axis=2, dtype=float) + bias)
        head_lengths = np.sqrt(np.square(most[:2]).reshape(-1, size).sum(axis=1))
        ranges = np.append(head_lengths.repeat(size), 2 * most[2])
        steps = np.ldexp(1.0, np.frexp(ranges)[1] - GRID_BITS)
        joined = _on_grid(_product(x, weights.reshape(-1, width)), steps, bias.ravel())
        by_head = joined.reshape(-1, size)
        queries, keys, values = (_gather(by_head, name) for name in ("queries", "keys", "values"))
        scores = queries.op("com.microsoft.FusedMatMul", keys, transB=1)
        mixed = _softmax(scores + x.graph.input("mask", np.float32)) @ values
        return _gather(mixed.reshape(-1, size), "unpadded").reshape(-1, width)


def _gather(x: Value, name: str) -> Value:
    """Return the rows of ``x`` that the graph's input of this name lists."""
    return x.op("Gather", x.graph.input(name, np.int64))


def _product(
    x: Value, weights: Array, peaks: Value | None = None, zero: int = SIGNED_ZERO
) -> Value:
    """Return ``x @ weights.T`` in 8 bits, with a scale for each token and each output.

    A token's peak, by default its largest magnitude, becomes the byte 255, and 0 becomes ``zero``.
    """
    steps = np.maximum(np.abs(weights).max(axis=1), np.float32(1e-20)) / WEIGHT_PEAK
    codes = x.graph.constant(np.rint(weights / steps[:, None]).T, np.int8)
    scales = (peaks or abs(x).max().op("Max", 1e-20)) / (255 - zero)
    zeros = x.graph.input(f"zeros{zero}", np.uint8)
    rounded = x.op("QuantizeLinear", scales.reshape(-1), zeros, axis=0, gives=np.uint8)
    operands = codes, x.like(1), x.like(steps), zero
    return rounded.op("com.microsoft.MatMulIntegerToFloat", *operands, gives=np.float32) * scales


def _softmax(scores: Value) -> Value:
    """Return the softmax of ``32 scores``, in multiples of 2^-12."""
    odds = (scores - (scores.max() - 1)).op("Relu")  # 1 + y, where y is a score less the greatest
    odds = odds * odds + 1  # 2 (1 + y + y^2 / 2)
    for _ in range(SQUARINGS):
        odds = odds * odds
    odds = _on_grid(odds, 2.0 ** (2**SQUARINGS - ODDS_BITS))
    return _on_grid(odds / odds.sum(), 2.0**-GRID_BITS)


def _on_grid(x: Value, step: Any, plus: Any = 0) -> Value:
    """Return ``x + plus`` rounded to a multiple of ``step``, which is a power of two."""
    large = 1.5 * 2**23 * step  # beside this, a float32 has no bits below the step
    return x + (plus + large) - large


class TorchSession:
    """Runs the graph on a torch device in place of ONNX Runtime's session, to the same bits."""

    def __init__(self, graph: Graph, outputs: Sequence[Value], device: str) -> None:
        import torch

        self._nodes, self._outputs, self._device = graph.nodes, [o.name for o in outputs], device
        self._operators = _torch_operators()
        self._constants = {
            name: torch.tensor(value, device="cpu" if value.dtype == "int64" else device)
            for name, value in graph.constants.items()  # shapes stay where Python reads them
        }
        self._last_uses = {name: node for node in graph.nodes for name in node.inputs}

    def run(self, names: None, inputs: Mapping[str, Array]) -> list[Array]:
        """Return all the graph's outputs. Each other value is freed after its last use."""
        import torch

        given = {name: torch.tensor(array, device=self._device) for name, array in inputs.items()}
        values = self._constants | given
        for node in self._nodes:
            operands = map(values.get, node.inputs)
            values[node.outputs[0]] = self._operators[node.kind](*operands, **node.attributes)
            for name in set(node.inputs).difference(self._outputs):
                if self._last_uses[name] is node:
                    del values[name]
        return [values[name].cpu().numpy() for name in self._outputs]


def _torch_operators() -> dict[str, Callable[..., Any]]:
    """Return torch's equivalent of each ONNX operator in the graph, by the operator's name."""
    import torch

    def quantise(x: Any, scales: Any, zeros: Any, axis: int) -> Any:
        return ((x / scales[:, None]).round() + zeros[:, None]).clip(0, 255)

    def integer_product(x: Any, weights: Any, one: Any, steps: Any, zero: Any) -> Any:
        """Return ``(x - zero) @ weights * steps``, through torch's product of signed bytes."""
        shift = (128 - zero.int()) * weights.sum(0, dtype=torch.int32)
        return (torch_inner(x - 128, weights.T) + shift).float() * steps

    def exact_product(a: Any, b: Any, transB: int = 0) -> Any:
        """Multiply in float64, since a GPU may round the operands of a float32 product."""
        return (a.double() @ (b.mT if transB else b).double()).float()

    types = {code: getattr(torch, name) for name, code in ELEMENT_TYPES.items()}
    same_names = ["Abs", "Add", "Clip", "Div", "Mul", "Relu", "Sqrt", "Sub"]
    return {name: getattr(torch, name.lower()) for name in same_names} | {
        "Cast": lambda x, to: x.to(types[to]),
        "Gather": lambda x, places: x[places],
        "MatMul": exact_product,
        "Max": torch.maximum,
        "QuantizeLinear": quantise,
        "ReduceMax": lambda x, last: x.amax(-1, keepdim=True),
        "ReduceSum": lambda x, last, keepdims: x.sum(-1, keepdim=True),
        "ReduceSumSquare": lambda x, last: x.square().sum(-1, keepdim=True),
        "Reshape": lambda x, shape: x.reshape(shape.tolist()),
        "com.microsoft.FusedMatMul": exact_product,
        "com.microsoft.MatMulIntegerToFloat": integer_product,
    }
