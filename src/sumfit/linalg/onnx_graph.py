"""Writing an ONNX graph as arithmetic on its values, and serialising it.

The onnx package would write the protobuf too, but importing it takes longer than a prediction.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

OPSETS = {"": 18, "com.microsoft": 1}
ELEMENT_TYPES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float64": 11,
}


class Node(NamedTuple):
    kind: str
    """An operator's name, after its domain and a dot if it has one."""
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]


class End(NamedTuple):
    """An input or output of a graph. A size in its shape may be a name."""

    name: str
    dtype: Any
    shape: Sequence[int | str] = ()


@dataclass
class Graph:
    """An ONNX graph that grows as its values are combined."""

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
        """Return the bytes of an ONNX file with these outputs, and ``about`` as its metadata."""
        ends = [End(o.name, o.dtype) if isinstance(o, Value) else o for o in outputs]
        graph = _message(
            *((1, _node(node)) for node in self.nodes),
            (2, "sumfit"),
            *((5, _tensor(*entry)) for entry in self.constants.items()),
            *((11, _end(end)) for end in self.inputs.values()),
            *((12, _end(end)) for end in ends),
        )
        domains = {node.kind.rpartition(".")[0] for node in self.nodes}
        opsets = ((8, _message((1, domain), (2, OPSETS[domain]))) for domain in sorted(domains))
        properties = ((14, _message((1, key), (2, value))) for key, value in about.items())
        return _message((1, 8), (7, graph), *opsets, *properties)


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
        """Declare this value an output of the graph, under this name."""
        self.graph.nodes.append(Node("Identity", [self.name], [name], {}))
        return End(name, self.dtype, shape)

    def like(self, value: Any) -> "Value":
        """Return a constant of this value's type."""
        return self.graph.constant(value, self.dtype)

    def integers(self, *values: int) -> "Value":
        """Return a constant of 64-bit integers, as operators take for axes and shapes."""
        return self.graph.constant(values, np.int64)

    def cast(self, dtype: Any) -> "Value":
        return self.op("Cast", gives=dtype, to=ELEMENT_TYPES[np.dtype(dtype).name])

    def round(self) -> "Value":
        return self.op("Round")

    def clip(self, least: float, most: float) -> "Value":
        return self.op("Clip", least, most)

    def unit_rows(self) -> "Value":
        return self / (self * self).sum().op("Sqrt").op("Max", 1e-30)

    def sum(self, keep: bool = True) -> "Value":
        return self.op("ReduceSum", self.integers(-1), keepdims=int(keep))

    def max(self) -> "Value":
        """Return each row's largest entry, as a column."""
        return self.op("ReduceMax", self.integers(-1))

    def reshape(self, *shape: int) -> "Value":
        """Reshape the tensor. A size of 0 keeps the size that is there."""
        return self.op("Reshape", self.integers(*shape))

    def best(self, count: int) -> "Value":
        """Return the columns of each row's largest entries."""
        return self.op("TopK", self.integers(count), gives=np.int64, outputs=2)

    def pick(self, table: Any) -> "Value":
        """Return the rows of a table at these indices."""
        return self.graph.constant(table, np.float32).op("Gather", self)

    def columns(self, places: Any) -> "Value":
        return self.op("Gather", self.graph.constant(places, np.int64), axis=1)

    def equals(self, other: Any) -> "Value":
        """Return 1 where it equals the other, and 0 elsewhere."""
        return self.op("Equal", other, gives=np.bool_).cast(self.dtype)

    def __getitem__(self, where: tuple[slice, slice]) -> "Value":
        """Return a run of columns, as in ``value[:, start:stop]``."""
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


def _node(node: Node) -> bytes:
    """Encode ONNX's NodeProto."""
    domain, _, kind = node.kind.rpartition(".")
    ends = [*((1, name) for name in node.inputs), *((2, name) for name in node.outputs)]
    attributes = ((5, _attribute(*entry)) for entry in node.attributes.items())
    return _message(*ends, (4, kind), *attributes, (7, domain))


def _attribute(name: str, value: int | str | list[int]) -> bytes:
    """Encode ONNX's AttributeProto."""
    if isinstance(value, list):
        return _message((1, name), *((8, item) for item in value), (20, 7))
    place, kind = (4, 3) if isinstance(value, str) else (3, 2)
    return _message((1, name), (place, value), (20, kind))


def _tensor(name: str, array: Any) -> bytes:
    """Encode ONNX's TensorProto."""
    sizes = ((1, size) for size in array.shape)
    return _message(*sizes, (2, ELEMENT_TYPES[array.dtype.name]), (8, name), (9, array.tobytes()))


def _end(end: End) -> bytes:
    """Encode ONNX's ValueInfoProto."""
    sizes = ((1, _message((2 if isinstance(size, str) else 1, size))) for size in end.shape)
    shape = [(2, _message(*sizes))] if end.shape else []
    tensor_type = _message((1, ELEMENT_TYPES[np.dtype(end.dtype).name]), *shape)
    return _message((1, end.name), (2, _message((1, tensor_type))))


def _message(*fields: tuple[int, int | str | bytes]) -> bytes:
    """Encode a protobuf message from each field's number and value, as onnx.proto numbers them."""
    parts = []
    for number, value in fields:
        if isinstance(value, int):
            parts += [_varint(number << 3), _varint(value)]
        else:
            data = value.encode() if isinstance(value, str) else value
            parts += [_varint(number << 3 | 2), _varint(len(data)), data]
    return b"".join(parts)


def _varint(value: int) -> bytes:
    value, digits = value % 2**64, []
    while value > 127:
        digits.append(value & 127 | 128)
        value >>= 7
    return bytes([*digits, value])
