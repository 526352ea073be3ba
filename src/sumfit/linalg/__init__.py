"""Array types and the array operations that the package shares, with no knowledge of models."""

import ctypes
import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse
from scipy.linalg import cython_blas, cython_lapack

Array: TypeAlias = NDArray[Any]
Matrix: TypeAlias = Any
"""Rows of numbers: a two-dimensional NumPy array or a SciPy CSR array."""


def dense(x: Matrix, dtype: DTypeLike = np.float64) -> Array:
    return np.asarray(x.toarray() if sparse.issparse(x) else x, dtype)


def stack_rows(parts: Sequence[Matrix]) -> Matrix:
    """Concatenate matrices by rows. The result is sparse if any of them is."""
    if any(map(sparse.issparse, parts)):
        return sparse.vstack([sparse.csr_array(x.astype(np.float64)) for x in parts], format="csr")
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def blocks(count: int, size: int) -> Iterator[slice]:
    """Cut ``range(count)`` into slices of near-equal length, none longer than ``size``."""
    pieces = -(-count // size)
    for piece in range(pieces):
        yield slice(count * piece // pieces, count * (piece + 1) // pieces)


def sampling_keys(positions: Array) -> Array:
    """Return a key in [0, 1) for each row position, such that the lowest keys are an even sample.

    Multiples of the golden ratio fall in step with no pattern in the rows, as a stride could.
    """
    return positions * ((5**0.5 - 1) / 2) % 1


def even_sample(count: int, most: int) -> Array:
    """Return about ``most`` positions from all over ``range(count)``, or all if there are fewer."""
    return np.flatnonzero(sampling_keys(np.arange(count)) * count < most)


def random_words(seed: int, purpose: str, count: int) -> Array:
    """Return the first words of a random 64-bit stream that no library version can change."""
    stream = hashlib.shake_256(f"sumfit/{purpose}/{seed}".encode())
    return np.frombuffer(stream.digest(8 * count), "<u8")


def random_uniform(seed: int, purpose: str, rows: int, columns: int) -> Array:
    """Return a matrix of numbers strictly between 0 and 1, made from ``random_words``."""
    words = random_words(seed, purpose, rows * columns).reshape(rows, columns)
    return ((words >> np.uint64(12)) + 0.5) / 2**52


def hash_rows(words: Array) -> Array:
    """Return a 48-bit hash of each row of integers that fit 32 bits, or are hashes themselves.

    It joins two multiply-shift hashes, so that its low 32 bits are a good hash by themselves.
    """
    unsigned = words.astype(np.int64).view(np.uint64)
    low = unsigned @ random_words(0, "fingerprint", words.shape[1]) >> 32
    high = unsigned @ random_words(0, "long fingerprint", words.shape[1]) >> 48
    return (high << 32 | low).astype(np.int64)


def unit_rows(x: Matrix) -> Array:
    """Return the rows scaled to length one. A zero row stays zero."""
    x = dense(x)
    x = x / np.maximum(np.abs(x).max(axis=1, keepdims=True), 1e-300)  # so squares cannot overflow
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-300)


def squared_norm(matrix: Array) -> float:
    """Return the sum of a matrix's squared entries."""
    return float(np.einsum("ij,ij->i", matrix, matrix).sum(dtype=float))


def softmax(logits: Array) -> Array:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def inner(a: Array, b: Array) -> Array:
    """Return ``a @ b.T``, computed on SciPy's BLAS.

    NumPy's wheels carry a second BLAS, whose idle threads spin against SciPy's when calls
    alternate between the two. On two threads, ``@`` here made solving three times as slow.
    """
    if a.shape[1] != b.shape[1]:
        raise ValueError(f"cannot multiply rows of {a.shape[1]} and {b.shape[1]} numbers")
    dtype = np.result_type(a, b, np.float32)
    if not (a.size and b.size):
        return np.zeros((len(a), len(b)), dtype)
    # BLAS reads by columns, so it sees a C-ordered array as its transpose.
    left, right = (np.ascontiguousarray(m.T if m.flags.f_contiguous else m, dtype) for m in (b, a))
    flip = b"N" if b.flags.f_contiguous else b"T", b"T" if a.flags.f_contiguous else b"N"
    product, operands = np.empty((len(a), len(b)), dtype), (1.0, left, left.shape[1], right)
    if len(a) == 1:  # GEMM would first copy all of b
        call_blas("gemv", dtype, flip[0], *left.shape[::-1], *operands, 1, 0.0, product, 1)
    else:
        sizes = len(b), len(a), a.shape[1]
        call_blas("gemm", dtype, *flip, *sizes, *operands, right.shape[1], 0.0, product, len(b))
    return product


def inner_by_row(a: Array, b: Array) -> Array:
    """Return ``a @ b.T`` a row at a time, so that no row's rounding depends on the others."""
    return (a[:, None] @ b.T)[:, 0]


def call_blas(name: str, dtype: DTypeLike, *arguments: Any) -> None:
    """Call a BLAS or LAPACK routine with its Fortran arguments, without the interpreter lock.

    SciPy's Python wrappers keep that lock, so one thread's solve would stall every other. The same
    routines are exported for Cython, and ctypes releases the lock while it calls them.
    """
    dtype = np.dtype(dtype)
    prefix, real = {"f": ("s", ctypes.c_float), "d": ("d", ctypes.c_double)}[dtype.char]

    def pointer(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype not in (dtype, np.intc) or not value.flags.c_contiguous:
                raise TypeError(f"{name} needs contiguous {dtype} arrays")
            return value.ctypes.data
        if isinstance(value, bytes):
            return value
        return ctypes.byref(real(value) if isinstance(value, float) else ctypes.c_int(value))

    _blas_routine(prefix + name, len(arguments))(*map(pointer, arguments))


@cache
def _blas_routine(name: str, arity: int) -> Callable[..., None]:
    """Return the C function of this name from SciPy's Cython exports."""
    capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[name]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arity)(address)
