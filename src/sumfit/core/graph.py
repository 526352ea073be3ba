"""Writing an ONNX graph as arithmetic. The onnx package is needed only to serialise it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

OPSET = 18


@dataclass
class Graph:
    nodes: list[tuple[str, list[str], list[str], dict[str, Any]]] = field(default_factory=list)
    constants: dict[str, Any] = field(default_factory=dict)

    def constant(self, value: Any, dtype: Any) -> "Value":
        name = f"constant{len(self.constants)}"
        self.constants[name] = np.asarray(value, dtype)
        return Value(self, name, dtype)

    def serialise(
        self, columns: int, result: "Value", classes: int, about: Mapping[str, str]
    ) -> bytes:
        """A model from the input ``embeddings`` to ``result``, which it calls ``probabilities``."""
        from onnx import TensorProto, helper, numpy_helper

        steps = [*self.nodes, ("Identity", [result.name], ["probabilities"], {})]
        nodes = [helper.make_node(kind, inputs, out, **more) for kind, inputs, out, more in steps]
        first, last = (
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", size])
            for name, size in [("embeddings", columns), ("probabilities", classes)]
        )
        constants = [numpy_helper.from_array(value, name) for name, value in self.constants.items()]
        graph = helper.make_graph(nodes, "sumfit", [first], [last], constants)
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8
        )
        helper.set_model_props(model, dict(about))
        return model.SerializeToString()


@dataclass(frozen=True)
class Value:
    """A tensor of a graph, with the operators and some of the methods of a NumPy array."""

    graph: Graph
    name: str
    dtype: Any

    __array_ufunc__ = None  # so that NumPy leaves `array * value` to this class

    def op(
        self, kind: str, *others: Any, gives: Any = None, outputs: int = 1, **attributes: Any
    ) -> "Value":
        """Apply an operator, and give its last output. Plain operands take this value's type."""
        inputs = [self, *(o if isinstance(o, Value) else self.like(o) for o in others)]
        names = [f"value{len(self.graph.nodes)}_{n}" for n in range(outputs)]
        self.graph.nodes.append((kind, [i.name for i in inputs], names, attributes))
        return Value(self.graph, names[-1], gives or self.dtype)

    def like(self, value: Any) -> "Value":
        return self.graph.constant(value, self.dtype)

    def integers(self, *values: int) -> "Value":
        return self.graph.constant(values, np.int64)

    def cast(self, dtype: Any) -> "Value":
        return self.op("Cast", gives=dtype, to={np.float32: 1, np.float64: 11}[dtype])

    def round(self) -> "Value":
        return self.op("Round")

    def clip(self, least: float, most: float) -> "Value":
        return self.op("Clip", least, most)

    def unit_rows(self) -> "Value":
        return self / (self * self).sum().op("Sqrt").op("Max", 1e-30)

    def sum(self, axis: int = -1, keep: bool = True) -> "Value":
        return self.op("ReduceSum", self.integers(axis), keepdims=int(keep))

    def max(self) -> "Value":
        return self.op("ReduceMax", self.integers(-1))

    def reshape(self, *shape: int) -> "Value":
        """A size of 0 keeps the size that is there."""
        return self.op("Reshape", self.integers(*shape))

    def best(self, count: int) -> "Value":
        """The columns of each row's largest entries."""
        return self.op("TopK", self.integers(count), gives=np.int64, outputs=2)

    def pick(self, table: Any) -> "Value":
        """The rows of a table at these indices."""
        return self.graph.constant(table, np.float32).op("Gather", self)

    def __getitem__(self, where: tuple[slice, slice]) -> "Value":
        """A run of columns, as in ``value[:, start:stop]``."""
        ends = where[1].start or 0, where[1].stop, 1
        return self.op("Slice", *map(self.integers, ends))

    def __abs__(self) -> "Value":
        return self.op("Abs")

    def __add__(self, other: Any) -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.op("Div", other)

    def __matmul__(self, other: Any) -> "Value":
        return self.op("MatMul", other)
