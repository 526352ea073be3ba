"""A state as a versioned, checksummed safetensors file. docs/format.md describes it."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf, isfinite
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from sumfit.core.arrays import Array, State, blocks
from sumfit.core.budget import is_packed
from sumfit.core.packing import Packing, pack, unpack
from sumfit.errors import ModelFileError, expect

FORMAT = 2
"""The format version that is written. Every earlier one is read too."""

VERSION_BYTES = 128
"""A file's first bytes hold its checksum, so they differ whenever its content does."""

_MAGIC = b'{"__metadata__":{"sumfit":'


def canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def to_json(value: Any) -> Array:
    """JSON as an array of UTF-8 bytes, for what may be too long for the header."""
    return np.frombuffer(canonical(value).encode(), np.uint8)


def from_json(array: Array) -> Any:
    return parse_json(array.tobytes())


def parse_json(text: str | bytes) -> Any:
    """Only JSON that ``canonical`` could write: finite numbers and valid Unicode."""

    def finite(written: str) -> float:
        expect(isfinite(float(written)), "finite numbers")
        return float(written)

    value = json.loads(text, parse_float=finite, parse_constant=finite)
    canonical(value).encode()
    return value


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
    header = {"version": FORMAT, "fields": state.fields, "packed": packed}
    header["checksum"] = digest(State(header, tensors))
    # One metadata key, because the order of several is not stable.
    return safetensors.numpy.save(tensors, {"sumfit": canonical(header)})


def version_of(data: bytes) -> bytes:
    return data[:VERSION_BYTES]


def is_model(opening: bytes) -> bool:
    return opening[8 : 8 + len(_MAGIC)] == _MAGIC


def _check_opening(opening: bytes, name: str) -> None:
    if not is_model(opening):
        if len(opening) < 8 + len(_MAGIC) and _MAGIC.startswith(opening[8:]):
            raise _damaged(name, "it is empty or truncated")
        raise ModelFileError(
            f"{name} is not a sumfit model. Name a file that sumfit saved; in a command, the "
            "model comes before the data."
        )


def header_of(data: bytes, name: str) -> Any:
    """It has not been checked against the checksum."""
    _check_opening(data[:VERSION_BYTES], name)
    with reporting_damage(name):
        end = 8 + int.from_bytes(data[:8], "little")
        if end > len(data):
            raise _damaged(name, "it is truncated")
        header = parse_json(json.loads(data[8:end])["__metadata__"]["sumfit"])
        if header["version"] > FORMAT:
            raise ModelFileError(
                f"{name} has format version {header['version']}, which is newer than the "
                f"version {FORMAT} that this sumfit reads. Upgrade sumfit to open it."
            )
        return header


def decode(data: bytes, name: str, most_values: float = inf) -> State:
    """``name`` is what to call the file. One that unpacks to over ``most_values`` is refused."""
    header = header_of(data, name)
    with reporting_damage(name):
        try:
            tensors = safetensors.numpy.load(data)
        except SafetensorError as error:
            raise _damaged(name, "it is truncated or has bytes added") from error
        if header.pop("checksum") != digest(State(header, tensors)):
            raise _damaged(name, "its checksum does not match")
        packed = header["packed"]
        if sum(8 * tensors[key].size / how[2] for key, how in packed.items()) > most_values:
            raise ModelFileError(f"{name} unpacks to more than the budget allows. Shrink it.")
        expect(type(header["fields"]) is dict and header["version"] >= 1, "a header")
        return State(
            _from_format_1(header["fields"]) if header["version"] == 1 else header["fields"],
            tensors | {key: unpack(Packing(*how), tensors[key]) for key, how in packed.items()},
        )


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 calls wide memory "exact"."""
    settings = fields["settings"]
    if settings.get("method") == "exact" and (fields["form"] == "exact" or fields["multilabel"]):
        return fields | {"settings": settings | {"method": "wide"}}
    return fields


@contextmanager
def reporting_damage(name: str) -> Iterator[None]:
    """Report any failure to make sense of a file's content as damage to that file."""
    try:
        yield
    except (ModelFileError, MemoryError):
        raise
    except Exception as error:  # a value of the wrong type or shape can fail in any way
        raise _damaged(name, "its parts do not fit together") from error


def _damaged(name: str, how: str) -> ModelFileError:
    return ModelFileError(f"{name} is damaged: {how}. Copy it again, or restore it from a backup.")
