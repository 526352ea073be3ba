"""Writing an ONNX graph as arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sumfit.core.onnx_file import End, Node, element_type, onnx_bytes


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, End] = field(default_factory=dict)

    def input(self, name: str, dtype: Any, *shape: int | str) -> "Value":
        self.inputs[name] = End(name, dtype, shape)
        return Value(self, name, dtype)

    def constant(self, value: Any, dtype: Any) -> "Value":
        name = f"constant{len(self.constants)}"
        self.constants[name] = np.asarray(value, dtype)
        return Value(self, name, dtype)

    def serialise(self, outputs: Sequence["Value | End"], **about: str) -> bytes:
        ends = [End(o.name, o.dtype) if isinstance(o, Value) else o for o in outputs]
        return onnx_bytes(self.nodes, self.constants, self.inputs.values(), ends, about)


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
        self.graph.nodes.append(Node(kind, [i.name for i in inputs], names, attributes))
        return Value(self.graph, names[-1], gives or self.dtype)

    def output(self, name: str, *shape: int | str) -> End:
        self.graph.nodes.append(Node("Identity", [self.name], [name], {}))
        return End(name, self.dtype, shape)

    def like(self, value: Any) -> "Value":
        return self.graph.constant(value, self.dtype)

    def integers(self, *values: int) -> "Value":
        return self.graph.constant(values, np.int64)

    def cast(self, dtype: Any) -> "Value":
        return self.op("Cast", gives=dtype, to=element_type(dtype))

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

    def columns(self, places: Any) -> "Value":
        return self.op("Gather", self.graph.constant(places, np.int64), axis=1)

    def equals(self, other: Any) -> "Value":
        """1 where it does, and 0 elsewhere."""
        return self.op("Equal", other, gives=np.bool_).cast(self.dtype)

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
