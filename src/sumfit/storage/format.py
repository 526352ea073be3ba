"""A state as a versioned, checksummed safetensors file. docs/format.md describes it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import inf
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from sumfit.core.arrays import Array, blocks
from sumfit.core.budget import is_packed
from sumfit.core.summary import State
from sumfit.errors import ModelFileError
from sumfit.storage.packing import Packing, pack, unpack

VERSION = 1
OPENING_BYTES = 64
CHECKSUM_END = 128  # the keys are sorted, so the checksum comes first
_MARK = b'{"__metadata__":{"sumfit":'


def canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def to_json(value: Any) -> Array:
    """JSON as an array of UTF-8 bytes, for what may be too long for the header."""
    return np.frombuffer(canonical(value).encode(), np.uint8)


def from_json(array: Array) -> Any:
    return json.loads(array.tobytes())


def digest(state: State) -> str:
    """SHA-256 of the fields and the arrays' values, whatever integer type holds them."""
    shapes = {name: array.shape for name, array in state.arrays.items()}
    sha = hashlib.sha256(canonical([state.fields, shapes]).encode())
    for _, array in sorted(state.arrays.items()):
        dtype = "<i8" if array.dtype.kind == "i" else array.dtype.newbyteorder("<")
        flat = array.ravel()
        for block in blocks(len(flat), 2**18):
            sha.update(flat[block].astype(dtype, copy=False).data)
    return sha.hexdigest()


def encode(state: State) -> bytes:
    tensors: dict[str, Array] = {}
    packed: dict[str, Packing] = {}
    for name, array in state.arrays.items():
        if is_packed(array):
            packed[name], tensors[name] = pack(array)
        else:
            # safetensors writes an array's buffer without looking at its strides.
            tensors[name] = np.ascontiguousarray(
                array, np.int64 if array.dtype.kind == "i" else None
            )
    header = {"version": VERSION, "fields": state.fields, "packed": packed}
    header["checksum"] = digest(State(header, tensors))
    # One metadata key, because the order of several is not stable.
    return safetensors.numpy.save(tensors, {"sumfit": canonical(header)})


def is_model(opening: bytes) -> bool:
    return opening[8 : 8 + len(_MARK)] == _MARK


def check_opening(opening: bytes, name: str) -> None:
    """Refuse a foreign file from its first bytes, without reading the rest."""
    if not is_model(opening):
        if len(opening) < 8 + len(_MARK) and _MARK.startswith(opening[8:]):
            raise _damaged(name, "it is empty or truncated")
        raise ModelFileError(
            f"{name} is not a sumfit model. Name a file that sumfit saved; in a command, the "
            "model comes before the data."
        )


def decode(data: bytes, name: str, most_values: float = inf) -> State:
    check_opening(data[:OPENING_BYTES], name)
    with reading(name):
        end = 8 + int.from_bytes(data[:8], "little")
        if end > len(data):
            raise _damaged(name, "it is truncated")
        header = json.loads(json.loads(data[8:end])["__metadata__"]["sumfit"])
        if header["version"] > VERSION:
            raise ModelFileError(
                f"{name} has format version {header['version']}, which is newer than the "
                f"version {VERSION} that this sumfit reads. Upgrade sumfit to open it."
            )
        try:
            tensors = safetensors.numpy.load(data)
        except SafetensorError as error:
            raise _damaged(name, "it is truncated or has bytes added") from error
        if header.pop("checksum") != digest(State(header, tensors)):
            raise _damaged(name, "its checksum does not match")
        packed: Mapping[str, Any] = header["packed"]
        if sum(8 * tensors[key].size / how[2] for key, how in packed.items()) > most_values:
            raise ModelFileError(f"{name} unpacks to more than the budget allows. Shrink it.")
        return State(
            header["fields"],
            tensors | {key: unpack(Packing(*how), tensors[key]) for key, how in packed.items()},
        )


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Report content that does not fit together as a damaged file."""
    try:
        yield
    except ModelFileError:
        raise
    except (ArithmeticError, AttributeError, LookupError, OSError, TypeError, ValueError) as error:
        raise _damaged(name, "its parts do not fit together") from error


def _damaged(name: str, how: str) -> ModelFileError:
    return ModelFileError(f"{name} is damaged: {how}. Copy it again, or restore it from a backup.")
