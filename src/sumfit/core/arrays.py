"""Array types, and the few operations that every form of memory needs."""

import hashlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse

from sumfit.core.native import call

Array: TypeAlias = NDArray[Any]
Matrix: TypeAlias = Any
"""Rows of numbers: a two-dimensional NumPy array or a SciPy CSR array."""


def dense(x: Matrix, dtype: DTypeLike = np.float64) -> Array:
    return np.asarray(x.toarray() if sparse.issparse(x) else x, dtype)


def blocks(count: int, size: int) -> Iterator[slice]:
    """Cut ``range(count)`` into slices of near-equal length, none longer than ``size``."""
    pieces = -(-count // size)
    for piece in range(pieces):
        yield slice(count * piece // pieces, count * (piece + 1) // pieces)


def inner(a: Array, b: Array) -> Array:
    """``a @ b.T`` on SciPy's BLAS.

    NumPy's wheels carry a second BLAS, whose idle threads spin against SciPy's when calls
    alternate between the two, so hot paths keep to one.
    """
    if a.shape[1] != b.shape[1]:
        raise ValueError(f"cannot multiply rows of {a.shape[1]} and {b.shape[1]} numbers")
    dtype = np.result_type(a, b, np.float32)
    if not (a.size and b.size):
        return np.zeros((len(a), len(b)), dtype)
    # BLAS reads by columns, so it sees a C-ordered array as its transpose.
    left, right = (np.ascontiguousarray(m.T if m.flags.f_contiguous else m, dtype) for m in (b, a))
    flip = b"N" if b.flags.f_contiguous else b"T", b"T" if a.flags.f_contiguous else b"N"
    product = np.empty((len(a), len(b)), dtype)
    if len(a) == 1:  # GEMM would first copy all of b
        call(
            "gemv",
            dtype,
            flip[0],
            *left.shape[::-1],
            1.0,
            left,
            left.shape[1],
            right,
            1,
            0.0,
            product,
            1,
        )
    else:
        operands = left, left.shape[1], right, right.shape[1]
        call("gemm", dtype, *flip, len(b), len(a), a.shape[1], 1.0, *operands, 0.0, product, len(b))
    return product


def random_words(seed: int, purpose: str, count: int) -> Array:
    """Random 64-bit words that no library version can change. Asking for more extends them."""
    stream = hashlib.shake_256(f"sumfit/{purpose}/{seed}".encode())
    return np.frombuffer(stream.digest(8 * count), "<u8")


def random_uniform(seed: int, purpose: str, rows: int, columns: int) -> Array:
    """Numbers strictly between 0 and 1, from the same stream."""
    words = random_words(seed, purpose, rows * columns).reshape(rows, columns)
    return ((words >> np.uint64(12)) + 0.5) / 2**52


def hash_rows(words: Array) -> Array:
    """A 32-bit multiply-shift hash of each row of integers that fit 32 bits."""
    keys = random_words(0, "fingerprint", words.shape[1])
    return (words.astype(np.int64).view(np.uint64) @ keys >> np.uint64(32)).astype(np.uint32)


def unit_rows(x: Matrix) -> Array:
    """Rows scaled to length one. A zero row stays zero."""
    x = dense(x)
    x = x / np.maximum(np.abs(x).max(axis=1, keepdims=True), 1e-300)  # so squares cannot overflow
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-300)


def softmax(logits: Array) -> Array:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)
