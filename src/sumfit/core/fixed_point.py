"""Sums of products of floats with no rounding, as Python integers.

Float sums would depend on the order of the rows, and would let one huge value, learned and then
forgotten, wipe out the digits of its column.
"""

import numpy as np
from scipy import sparse

from sumfit.core.arrays import Array, Matrix, blocks, dense
from sumfit.errors import expect

DIGIT_BITS = 20
FRACTION_DIGITS = 8
UNIT = 1 << (DIGIT_BITS * FRACTION_DIGITS)
"""The integer that stands for 1. What lies below 1 / UNIT, about 1e-48, is dropped."""

BLOCK_ROWS = 1024
"""A float64 adds up 8,192 products of two digits exactly. With fewer, a narrow product stays in the
cache, and is too small for BLAS to start threads of its own beside ours."""

MOST_BITS = 720
"""No sum of products of values within the limits is longer."""


def digits_of(x: Array) -> dict[int, Array]:
    """``x UNIT`` as signed base-2^20 digits, by the number of bits that each is shifted by."""
    digits, largest = {}, np.abs(x).max(initial=0)
    for place in range(int(np.frexp(largest)[1]) // DIGIT_BITS + FRACTION_DIGITS, -1, -1):
        worth = 2.0 ** (DIGIT_BITS * (place - FRACTION_DIGITS))
        digit = np.trunc(x / worth)
        if digit.any():
            digits[DIGIT_BITS * place] = digit
            x = x - digit * worth
        elif not x.any():
            break
    return digits


def products_of(left: Matrix, right: Matrix) -> Array:
    """``left' right`` in 64-bit integers, for digits in float64. A sparse one holds only ones."""
    if sparse.issparse(left) or sparse.issparse(right):
        return dense(left.T @ right).astype(np.int64)
    total = np.zeros((left.shape[1], right.shape[1]), np.int64)
    for rows in blocks(left.shape[0], BLOCK_ROWS):
        total += (left[rows].T @ right[rows]).astype(np.int64)
    return total


def shifted(integers: Array, bits: int) -> Array:
    return integers.astype(np.int64).astype(object) << bits


def to_bytes(integers: Array) -> tuple[Array, Array, Array]:
    """For each integer the zero bits that it ends in and its length in bytes, then those bytes."""
    shifts = [max((n & -n).bit_length() - 1, 0) for n in integers]
    odd = [n >> shift for n, shift in zip(integers, shifts, strict=True)]
    parts = [n.to_bytes(n.bit_length() // 8 + 1, "little", signed=True) for n in odd]
    lengths = np.fromiter(map(len, parts), np.int64)
    return np.array(shifts, np.int64), lengths, np.frombuffer(b"".join(parts), np.uint8)


def from_bytes(shifts: Array, lengths: Array, data: Array) -> Array:
    within = (
        (shifts >= 0) & (lengths > 0) & (lengths < MOST_BITS) & (shifts <= MOST_BITS - 8 * lengths)
    )
    expect(within.all() and lengths.sum() == len(data), "sums within the limit")
    whole, ends = data.tobytes(), np.cumsum(lengths).tolist()
    parts = (whole[start:end] for start, end in zip([0, *ends], ends, strict=False))
    odd = np.array([int.from_bytes(part, "little", signed=True) for part in parts], object)
    return odd << shifts.astype(object)
