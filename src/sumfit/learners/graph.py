"""Just enough to write an ONNX graph as arithmetic."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

OPSET = 18


@dataclass
class Graph:
    nodes: list[Any] = field(default_factory=list)
    constants: list[Any] = field(default_factory=list)

    def constant(self, value: Any, dtype: Any) -> "Value":
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return Value(self, name, dtype)

    def model(self, source: "Value", columns: int, result: "Value", classes: int) -> ModelProto:
        self.nodes.append(helper.make_node("Identity", [result.name], ["probabilities"]))
        ends = [(source.name, columns), ("probabilities", classes)]
        first, last = (
            helper.make_tensor_value_info(n, TensorProto.FLOAT, ["rows", size]) for n, size in ends
        )
        graph = helper.make_graph(self.nodes, "sumfit", [first], [last], self.constants)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8
        )


@dataclass(frozen=True)
class Value:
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
        self.graph.nodes.append(
            helper.make_node(kind, [i.name for i in inputs], names, **attributes)
        )
        return Value(self.graph, names[-1], gives or self.dtype)

    def like(self, value: Any) -> "Value":
        return self.graph.constant(value, self.dtype)

    def whole(self, *values: int) -> "Value":
        return self.graph.constant(values, np.int64)

    def cast(self, dtype: Any) -> "Value":
        return self.op("Cast", gives=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def sum(self, axis: int = -1, keep: bool = True) -> "Value":
        return self.op("ReduceSum", self.whole(axis), keepdims=int(keep))

    def max(self) -> "Value":
        return self.op("ReduceMax", self.whole(-1))

    def reshape(self, *shape: int) -> "Value":
        """A size of 0 keeps the size that is there."""
        return self.op("Reshape", self.whole(*shape))

    def best(self, count: int) -> "Value":
        """The columns of each row's largest entries."""
        return self.op("TopK", self.whole(count), gives=np.int64, outputs=2)

    def pick(self, table: Any) -> "Value":
        """The rows of a table at these indices."""
        return self.graph.constant(table, np.float32).op("Gather", self)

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
