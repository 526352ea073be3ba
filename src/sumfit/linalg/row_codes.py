"""Lossless codes of a fixed size for prepared rows, in which a receipt holds its row."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import ceil, floor, log2, sqrt

import numpy as np

from sumfit.errors import ModelFileError
from sumfit.linalg import Array, Matrix, blocks, dense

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
