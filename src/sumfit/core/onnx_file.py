"""The few messages of ONNX's protobuf that a graph needs.

The onnx package would write them too, but importing it takes longer than a whole prediction.
"""

from collections.abc import Iterable, Mapping, Sequence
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


def element_type(dtype: Any) -> int:
    return ELEMENT_TYPES[np.dtype(dtype).name]


def onnx_bytes(
    nodes: Sequence[Node],
    constants: Mapping[str, Any],
    inputs: Iterable[End],
    outputs: Iterable[End],
    about: Mapping[str, str],
) -> bytes:
    domains = {node.kind.rpartition(".")[0] for node in nodes}
    graph = _message(
        *((1, _node(node)) for node in nodes),
        (2, "sumfit"),
        *((5, _tensor(*entry)) for entry in constants.items()),
        *((11, _end(end)) for end in inputs),
        *((12, _end(end)) for end in outputs),
    )
    opsets = ((8, _message((1, domain), (2, OPSETS[domain]))) for domain in sorted(domains))
    properties = ((14, _message((1, key), (2, value))) for key, value in about.items())
    return _message((1, 8), (7, graph), *opsets, *properties)


def _node(node: Node) -> bytes:
    domain, _, kind = node.kind.rpartition(".")
    ends = [*((1, name) for name in node.inputs), *((2, name) for name in node.outputs)]
    attributes = ((5, _attribute(*entry)) for entry in node.attributes.items())
    return _message(*ends, (4, kind), *attributes, (7, domain))


def _attribute(name: str, value: int | str | list[int]) -> bytes:
    if isinstance(value, list):
        return _message((1, name), *((8, item) for item in value), (20, 7))
    place, kind = (4, 3) if isinstance(value, str) else (3, 2)
    return _message((1, name), (place, value), (20, kind))


def _tensor(name: str, array: Any) -> bytes:
    sizes = ((1, size) for size in array.shape)
    return _message(*sizes, (2, element_type(array.dtype)), (8, name), (9, array.tobytes()))


def _end(end: End) -> bytes:
    sizes = ((1, _message((2 if isinstance(size, str) else 1, size))) for size in end.shape)
    shape = [(2, _message(*sizes))] if end.shape else []
    return _message(
        (1, end.name), (2, _message((1, _message((1, element_type(end.dtype)), *shape))))
    )


def _message(*fields: tuple[int, int | str | bytes]) -> bytes:
    """From each field's number and its value."""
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
