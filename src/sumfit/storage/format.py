"""A state as a versioned, checksummed safetensors file. docs/reference/format.md describes it."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from sumfit.errors import ModelFileError, expect
from sumfit.linalg import Array, blocks
from sumfit.linalg.state import Packing, State, canonical_json, is_packed, pack, parse_json, unpack
from sumfit.storage.migrations import upgrade

FORMAT = 3
"""The format version that is written. Every earlier one is read too."""
VERSION_BYTES = 128
"""A file's first bytes hold its checksum, so they differ whenever its content does."""
_MAGIC = b'{"__metadata__":{"sumfit":'


def digest(state: State) -> str:
    """Return the SHA-256 of the fields and the arrays' values, whatever integer type holds them."""
    shapes = {name: array.shape for name, array in state.arrays.items()}
    sha = hashlib.sha256(canonical_json([state.fields, shapes]).encode())
    for _, array in sorted(state.arrays.items()):
        dtype = "<i8" if array.dtype.kind == "i" else array.dtype.newbyteorder("<")
        flat = array.ravel()
        for block in blocks(len(flat), 2**18):
            sha.update(flat[block].astype(dtype, copy=False).data)
    return sha.hexdigest()


def encode(state: State) -> bytes:
    """Return the bytes of the file that holds a state."""
    tensors: dict[str, Array] = {}
    packed: dict[str, Packing] = {}
    for name, array in state.arrays.items():
        if is_packed(array):
            packed[name], tensors[name] = pack(array)
        else:
            dtype = "<i8" if array.dtype.kind == "i" else array.dtype.newbyteorder("<")
            tensors[name] = np.ascontiguousarray(array, dtype)
    header = {"version": FORMAT, "fields": state.fields, "packed": packed}
    header["checksum"] = digest(State(header, tensors))
    return _safetensors_file(tensors, {"sumfit": canonical_json(header)})


def _safetensors_file(tensors: dict[str, Array], metadata: dict[str, str]) -> bytes:
    """Return what ``safetensors.numpy.save`` would, without its second copy of the whole file."""
    entries: dict[str, Any] = {"__metadata__": metadata}
    names, start = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)), 0  # aligned
    for name in names:
        array, end = tensors[name], start + tensors[name].nbytes
        dtype = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        entries[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, end]}
        start = end
    head = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    head += b" " * (-len(head) % 8)
    return b"".join([len(head).to_bytes(8, "little"), head, *(tensors[n].data for n in names)])


def version_of(data: bytes) -> bytes:
    """Return a model file's first bytes, which hold its checksum."""
    return data[:VERSION_BYTES]


def is_model(opening: bytes) -> bool:
    """Return whether these first bytes are those of a model file."""
    return opening[8 : 8 + len(_MAGIC)] == _MAGIC


def header_of(data: bytes, name: str) -> Any:
    """Return a file's header, which has not been checked against the checksum."""
    if not is_model(data):
        if len(data) < 8 + len(_MAGIC) and _MAGIC.startswith(data[8:]):
            raise _damaged(name, "it is empty or truncated")
        raise ModelFileError(
            f"{name} is not a sumfit model. Name a file that sumfit saved; in a command, the "
            "model comes before the data."
        )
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
    """Return a file's state in the present format, or raise an error that calls it by ``name``.

    A file that unpacks to over ``most_values`` numbers is refused.
    """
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
        arrays = tensors | {key: unpack(Packing(*how), tensors[key]) for key, how in packed.items()}
        return upgrade(State(header["fields"], arrays), header["version"])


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
