"""What an object saves: JSON fields, named arrays packed into bits, and codes for single rows."""

import bz2
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import ceil, floor, isfinite, log2, prod, sqrt
from typing import Any, NamedTuple

import numpy as np

from sumfit.errors import ModelFileError, expect
from sumfit.linalg import Array, Matrix, blocks, dense

MOST_JSON_BYTES = 2**25
"""Compressed JSON is refused if it expands past this."""
_BLOCK = 2**16  # values packed at a time, to stay in the cache


class State(NamedTuple):
    """Anything savable, as JSON-ready fields and named arrays."""

    fields: dict[str, Any]
    arrays: dict[str, Array]

    def array(self, name: str, dtype: type, *shape: int | None) -> Array:
        """Return a loaded array, or raise unless it is finite and of this type and shape.

        ``int`` stands for any signed integers, and None for any length.
        """
        array = self.arrays[name]
        expect(array.dtype.kind == "i" if dtype is int else array.dtype == dtype, f"{name}'s type")
        sizes = zip(shape, array.shape, strict=True)
        expect(all(wanted in (None, size) for wanted, size in sizes), f"{name} of shape {shape}")
        expect(array.dtype.kind != "f" or np.isfinite(array).all(), f"finite {name}")
        return array

    def stored_bytes(self) -> int:
        """Return the bytes that the arrays take in a file."""
        return sum(
            packed_bytes(a.size, int(a.max()) - int(a.min())) if is_packed(a) else a.nbytes
            for a in self.arrays.values()
        )


def canonical_json(value: Any) -> str:
    """Return compact JSON with sorted keys, so that equal values give equal text."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def parse_json(text: str | bytes) -> Any:
    """Parse JSON, and raise unless its numbers are finite and its text is valid Unicode."""

    def finite(written: str) -> float:
        expect(isfinite(float(written)), "finite numbers")
        return float(written)

    value = json.loads(text, parse_float=finite, parse_constant=finite)
    canonical_json(value).encode()
    return value


def to_json(value: Any, compressed: bool = False) -> Array:
    """Return a value's JSON as an array of bytes, for what may be too long for a file's header."""
    data = canonical_json(value).encode()
    return np.frombuffer(bz2.compress(data, 1) if compressed else data, np.uint8)


def from_json(array: Array, compressed: bool = False) -> Any:
    """Return the value that ``to_json`` made this array from."""
    data = array.tobytes()
    text = bz2.BZ2Decompressor().decompress(data, MOST_JSON_BYTES) if compressed else data
    return parse_json(text)


def is_packed(array: Array) -> bool:
    """Return whether a file packs this array into bits, as it does all signed integers."""
    return array.dtype.kind == "i" and array.size > 0


def packed_bytes(count: int, span: int) -> int:
    """Return the packed size of ``count`` integers, the largest ``span`` above the smallest."""
    return max(1, span.bit_length()) * -(-count // 8)


class Packing(NamedTuple):
    """How an array of integers is stored in the fewest bits that hold their range.

    Values less ``least`` are padded to a multiple of eight: first one plane for each whole byte,
    then one for each remaining bit, least significant first.
    """

    shape: tuple[int, ...]
    least: int
    bits: int

    @property
    def nbytes(self) -> int:
        return self.bits * -(-prod(self.shape) // 8)


def pack(values: Array) -> tuple[Packing, Array]:
    """Pack integers into bytes, and return how they are packed beside those bytes."""
    flat = values.ravel()
    least, most = (int(flat.min()), int(flat.max())) if flat.size else (0, 0)
    packing = Packing(values.shape, least, max(1, (most - least).bit_length()))
    data = np.zeros(packing.nbytes, np.uint8)
    byte_planes, bit_planes = _planes(data, packing.bits)
    for start in range(0, flat.size, _BLOCK):
        block = (flat[start : start + _BLOCK].astype(np.int64) - least).astype("<u8")
        digits = block.view(np.uint8).reshape(-1, 8)
        for place, plane in enumerate(byte_planes):
            plane[start : start + len(block)] = digits[:, place]
        top = digits[:, min(len(byte_planes), 7)].copy()
        for place, plane in enumerate(bit_planes):
            packed = np.packbits(top & (1 << place), bitorder="little")
            plane[start // 8 : start // 8 + len(packed)] = packed
    return packing, data


def unpack(packing: Packing, data: Array) -> Array:
    """Return the integers that ``pack`` made these bytes from."""
    count = prod(packing.shape)
    expect(1 <= packing.bits <= 62 and abs(packing.least) < 2**62, "integers that fit 64 bits")
    expect(data.dtype == np.uint8 and data.shape == (packing.nbytes,), "all values")
    small = abs(packing.least) + 2**packing.bits < 2**31
    values = np.zeros(-(-count // 8) * 8, "<i4" if small else "<i8")
    byte_planes, bit_planes = _planes(data, packing.bits)
    for start in range(0, count, _BLOCK):
        block = values[start : start + _BLOCK]
        digits = block.view(np.uint8).reshape(len(block), -1)
        for place, plane in enumerate(byte_planes):
            digits[:, place] = plane[start : start + _BLOCK]
        top = np.zeros(len(block), np.uint8)
        for place, plane in enumerate(bit_planes):
            bits = np.unpackbits(plane[start // 8 : (start + _BLOCK) // 8], bitorder="little")
            top |= bits * np.uint8(1 << place)
        digits[:, len(byte_planes)] = top
        block += packing.least
    return values[:count].reshape(packing.shape)


def _planes(data: Array, bits: int) -> tuple[Array, Array]:
    """Split packed bytes into views of their byte planes and of their bit planes."""
    octets = len(data) // bits
    whole = bits // 8 * 8 * octets
    return data[:whole].reshape(bits // 8, 8 * octets), data[whole:].reshape(bits % 8, octets)


BLOCK_ROWS = 256


@dataclass(frozen=True)
class RowCode(ABC):
    """A way to write each row of ``columns`` numbers as so many 64-bit ``words``."""

    columns: int

    @property
    @abstractmethod
    def words(self) -> int: ...

    @abstractmethod
    def encode(self, rows: Matrix) -> Array:
        """Return integers of the shape (rows, words)."""

    @abstractmethod
    def decode(self, words: Array) -> Array:
        """Return the rows that ``encode`` made these from. Raise if no rows give them."""


class FloatCode(RowCode):
    """Each number as its own 64 bits."""

    @property
    def words(self) -> int:
        return self.columns

    def encode(self, rows: Matrix) -> Array:
        return (dense(rows) + 0.0).view(np.int64)  # -0.0 becomes 0.0

    def decode(self, words: Array) -> Array:
        rows = np.ascontiguousarray(words).view(np.float64)
        _require_whole(not np.isinf(rows).any())
        return rows


@dataclass(frozen=True)
class RiceCode(RowCode):
    """Integers whose row has a Euclidean ``length`` of at most this, in a Rice code.

    The integers 0, -1, 1, -2 become z = 0, 1, 2, 3. Each has its ``low_bits`` written out, and the
    rest in unary. Since ``sum z <= 2 sqrt(columns) length``, the unary part has a bounded size.
    """

    length: float

    @property
    def low_bits(self) -> int:
        return floor(log2(2 * self.length / sqrt(self.columns)))

    @property
    def words(self) -> int:
        unary = self.columns + 2 * sqrt(self.columns) * self.length / 2**self.low_bits
        return ceil((self.low_bits * self.columns + unary) / 64)

    def encode(self, rows: Matrix) -> Array:
        words, start = np.empty((len(rows), self.words), np.int64), self.low_bits * self.columns
        for block in blocks(len(rows), BLOCK_ROWS):
            values = rows[block].astype(np.int16)
            z = values << 1 ^ values >> 15
            bits = np.zeros((len(z), 64 * self.words), np.uint8)
            bits[:, :start] = np.hstack([z >> place & 1 for place in range(self.low_bits)])
            ones = np.cumsum((z >> self.low_bits) + 1, axis=1) + (start - 1)
            np.put_along_axis(bits, ones, 1, axis=1)
            words[block] = np.packbits(bits, axis=1).view("<i8")
        return words

    def decode(self, words: Array) -> Array:
        rows, start = np.empty((len(words), self.columns), np.int16), self.low_bits * self.columns
        for block in blocks(len(words), BLOCK_ROWS):
            bits = np.unpackbits(words[block].astype("<i8").view(np.uint8), axis=1)
            _require_whole((bits[:, start:].sum(axis=1) == self.columns).all())
            ones = bits[:, start:].nonzero()[1].reshape(-1, self.columns)
            z = np.diff(ones, prepend=-1) - 1 << self.low_bits
            for place, plane in enumerate(np.hsplit(bits[:, :start], self.low_bits)):
                z += plane << place
            rows[block] = z >> 1 ^ -(z & 1)
        return rows


@dataclass(frozen=True)
class JoinedCode(RowCode):
    """One code for a row's first columns, and another for the rest."""

    first: RowCode
    rest: RowCode

    @property
    def words(self) -> int:
        return self.first.words + self.rest.words

    def encode(self, rows: Matrix) -> Array:
        first, rest = np.hsplit(rows, [self.first.columns])
        return np.hstack([self.first.encode(first), self.rest.encode(rest)])

    def decode(self, words: Array) -> Array:
        first, rest = np.hsplit(words, [self.first.words])
        return np.hstack([self.first.decode(first), self.rest.decode(rest)])


def _require_whole(is_whole: object) -> None:
    if not is_whole:
        raise ModelFileError("The model's receipts are damaged. Restore it from a backup.")
