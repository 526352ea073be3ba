"""Running the graph of a BERT network on a torch device, to the same bits as ONNX Runtime."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from sumfit.core.arrays import Array
from sumfit.core.graph import Graph, Value
from sumfit.core.kernels import torch_inner
from sumfit.core.onnx_file import ELEMENT_TYPES


def _quantised(x: Any, scales: Any, zeros: Any, axis: int) -> Any:
    return ((x / scales[:, None]).round() + zeros[:, None]).clip(0, 255)


def _integer_product(x: Any, weights: Any, one: Any, steps: Any, zero: Any) -> Any:
    shift = (128 - zero.int()) * weights.sum(0, dtype=torch.int32)
    return (torch_inner(x - 128, weights.T) + shift).float() * steps


def _exact_product(a: Any, b: Any, transB: int = 0) -> Any:
    """In float64, since a GPU may round the operands of a float32 product."""
    return (a.double() @ (b.mT if transB else b).double()).float()


_TYPES = {code: getattr(torch, name) for name, code in ELEMENT_TYPES.items()}
OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name.lower())
        for name in ["Abs", "Add", "Clip", "Div", "Mul", "Relu", "Sqrt", "Sub"]
    },
    "Cast": lambda x, to: x.to(_TYPES[to]),
    "Gather": lambda x, places: x[places],
    "MatMul": _exact_product,
    "Max": torch.maximum,
    "QuantizeLinear": _quantised,
    "ReduceMax": lambda x, last: x.amax(-1, keepdim=True),
    "ReduceSum": lambda x, last, keepdims: x.sum(-1, keepdim=True),
    "ReduceSumSquare": lambda x, last: x.square().sum(-1, keepdim=True),
    "Reshape": lambda x, shape: x.reshape(shape.tolist()),
    "com.microsoft.FusedMatMul": _exact_product,
    "com.microsoft.MatMulIntegerToFloat": _integer_product,
}


class TorchSession:
    """Takes the place of ONNX Runtime's session."""

    def __init__(self, graph: Graph, outputs: Sequence[Value], device: str) -> None:
        self._nodes, self._outputs, self._device = graph.nodes, [o.name for o in outputs], device
        self._constants = {
            name: torch.tensor(value, device="cpu" if value.dtype == "int64" else device)
            for name, value in graph.constants.items()  # shapes stay where Python reads them
        }
        self._last_uses = {name: node for node in graph.nodes for name in node.inputs}

    def run(self, names: None, feed: Mapping[str, Array]) -> list[Array]:
        values = self._constants | {
            k: torch.tensor(v, device=self._device) for k, v in feed.items()
        }
        for node in self._nodes:
            operands = map(values.get, node.inputs)
            values[node.outputs[0]] = OPERATORS[node.kind](*operands, **node.attributes)
            for name in set(node.inputs).difference(self._outputs):
                if self._last_uses[name] is node:
                    del values[name]
        return [values[name].cpu().numpy() for name in self._outputs]
