"""The steps of a transformer on a CPU: dense products by ONNX Runtime, and the rest by Numba.

The formulas at the top take numbers here, and whole tensors in ``gpu``. They stay in this file,
since Numba's cache does not notice a change in another.

A dense layer's result is passed on as ``y``, ``scales`` and ``bias``, which stand for
``y * scales[:, None] + bias``. The next pass finishes it, and so reads it only once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_jitable

from sumfit.hardware import onnx_session
from sumfit.linalg import Array
from sumfit.linalg.onnx_graph import Graph

ZERO, ONE = np.array([0, 1], np.float32)  # a plain number would widen a formula to float64

GELU_LIMIT = np.float32(2.75)
GELU_TERMS = (0.37598253, -0.04342559, 0.00234691)
"""Within that limit, the normal distribution function is 1/2 plus these times x, x^3 and x^5. They
are a least-squares fit, and leave GELU within 0.01, which is under the rounding that follows."""
GELU_UNIT = GELU_TERMS[-1]
_CONSTANT, _FIRST, _THIRD = np.divide([0.5, *GELU_TERMS[:2]], GELU_UNIT).astype(np.float32)
CLOSE_GELU_LIMIT = np.float32(4)
_CLOSE_TERMS: tuple[float, ...] = (
    0.397870391,
    -0.0645545663,
    0.0087637522,
    -0.000812198294,
    4.77648419e-5,
)
_CLOSE_TERMS += (-1.58886854e-6, 2.25889117e-8)
_CLOSE_FACTORS = tuple(np.divide(_CLOSE_TERMS[::-1], GELU_UNIT).astype(np.float32))
"""The same up to x^13, as a minimax fit that leaves GELU within 0.0002. A ViT needs that, since
most of its units lie far below zero, where the errors of the shorter series add up."""
SQUARINGS = 5
"""``exp(32 y)`` is taken as ``(1 + y + y^2 / 2)^32``."""
GRID_BITS, ODDS_BITS = 12, 14
"""A float32 holds 24 bits. So products of two numbers of 12 bits add up exactly while their sum is
in range."""
SIGNED_ZERO = 128
"""The byte that stands for zero among numbers of either sign."""
ROUNDER = 1.5 * 2**23
"""Beside this times a power of two, a float32 has no bits below that power."""
_ODDS_ROUNDER = np.float32(ROUNDER * 2.0 ** (2**SQUARINGS - ODDS_BITS))
_CHANCE_ROUNDER = np.float32(ROUNDER * 2.0**-GRID_BITS)
_BYTE_ROUNDER, _TOP_BYTE, _INFINITY = np.array([ROUNDER, 255, np.inf], np.float32)
LANES, ROWS = 16, 6
"""The sums of this many columns and rows fit the registers of AVX2, AVX-512 and NEON."""


def clip(x: Any, least: Any, most: Any) -> Any:
    return x.clip(least, most)


def root(x: Any) -> Any:
    return x.sqrt()


# Those two take tensors. In a kernel they take numbers, and stand for these.
overload(clip)(lambda x, least, most: lambda x, least, most: min(max(x, least), most))
overload(root)(lambda x: lambda x: np.sqrt(x))


@register_jitable
def rounded(x: Any, rounder: Any) -> Any:
    """Return the nearest multiple of the power of two that ``rounder`` is for."""
    return x + rounder - rounder


@register_jitable
def byte(x: Any, scale: Any, zero: Any) -> Any:
    """Return the byte that stands for ``x``, which is about ``(byte - zero) scale``."""
    return clip(rounded(x / scale, _BYTE_ROUNDER) + zero, ZERO, _TOP_BYTE)


@register_jitable
def gelu(x: Any) -> Any:
    """Return GELU in units of ``GELU_UNIT``. The next weights take that factor."""
    near = clip(x, -GELU_LIMIT, GELU_LIMIT)
    square = near * near
    return (((square + _THIRD) * square + _FIRST) * near + _CONSTANT) * x


@register_jitable
def close_gelu(x: Any) -> Any:
    """Return GELU in the same units, by the longer series."""
    near = clip(x, -CLOSE_GELU_LIMIT, CLOSE_GELU_LIMIT)
    square, series = near * near, ZERO * near
    for factor in _CLOSE_FACTORS:
        series = series * square + factor
    return (series * near + _CONSTANT) * x


@register_jitable
def odds(score: Any, greatest: Any) -> Any:
    """Return ``2^32 exp(32 y)`` in ``ODDS_BITS`` bits, where ``y = score - greatest``."""
    power = clip(score - (greatest - ONE), ZERO, _INFINITY)  # 1 + y
    power = power * power + ONE  # 2 (1 + y + y^2 / 2)
    for _ in range(SQUARINGS):
        power = power * power
    return rounded(power, _ODDS_ROUNDER)


@register_jitable
def chance(odds: Any, total: Any) -> Any:
    """Return a probability, in ``GRID_BITS`` bits."""
    return rounded(odds / total, _CHANCE_ROUNDER)


@register_jitable
def mean_and_factor(total: Any, squares: Any, count: Any, epsilon: float) -> tuple[Any, Any]:
    """Return what a layer norm takes from a row and multiplies it by, from the row's two sums."""
    mean = total / count
    return mean, 1 / root(squares / count - mean * mean + epsilon)


def _kernel(function: Callable[..., Any], fastmath: Any = False) -> Any:
    """Compile a function on first use, and keep the result wherever Numba can write."""
    compiled = partial(njit, function, nogil=True, error_model="numpy", fastmath=fastmath)
    try:
        return compiled(cache=True)
    except RuntimeError:  # neither the install nor the user's cache folder is writable
        return compiled()


def placed(array: Array, device: str) -> Array:
    """Return an array as the other steps take it."""
    return array


fetched = np.asarray


def integer_product(weights: Array, steps: Array, zero: int) -> Callable[[Array], Array]:
    """Return the function that gives ``(codes - zero) @ weights.T * steps``."""
    graph = Graph()
    operands = (weights.T, np.int8), (1, np.float32), (steps, np.float32), (zero, np.uint8)
    constants = (graph.constant(*operand) for operand in operands)
    codes = graph.input("codes", np.uint8)
    result = codes.op("com.microsoft.MatMulIntegerToFloat", *constants, gives=np.float32)
    session = onnx_session(graph.serialise([result]), threads=1, arena=False, optimise=False)
    outputs = [result.name]  # and not the graph, which holds the weights
    return lambda rows: session.run(outputs, {"codes": rows})[0]


@register_jitable
def _peak(x: Array, least: float, by_size: bool) -> np.float32:
    """Return the greatest entry or magnitude, or a positive ``least``.

    Positive floats are in the order of their bits, and Numba vectorises only integers' maximum.
    """
    peak = np.float32(least).view(np.int32)
    for j in range(len(x)):
        peak = max(peak, np.float32(abs(x[j]) if by_size else x[j]).view(np.int32))
    return np.int32(peak).view(np.float32)


@partial(_kernel, fastmath={"reassoc", "nsz"})
def _moments(x: Array) -> tuple[float, float]:
    """Return the sums of the entries and of their squares, in float64 and in any order."""
    total = squares = 0.0
    for j in range(len(x)):
        total += np.float64(x[j])
        squares += np.float64(x[j]) * np.float64(x[j])
    return total, squares


@_kernel
def quantise(x: Array, zero: int, levels: int, least_peak: float) -> tuple[Array, Array]:
    """Return rows as bytes, and their scales. A row's peak becomes ``zero + levels``.

    The peak is its greatest entry, or with ``SIGNED_ZERO`` its greatest magnitude.
    """
    codes, scales = np.empty(x.shape, np.uint8), np.empty(len(x), np.float32)
    for i in range(len(x)):
        peak = _peak(x[i], least_peak, zero == SIGNED_ZERO)
        scales[i] = scale = peak / np.float32(levels)
        for j in range(x.shape[1]):
            codes[i, j] = np.int32(byte(x[i, j], scale, np.float32(zero)))
    return codes, scales


@_kernel
def add(x: Array, y: Array, scales: Array, bias: Array) -> Array:
    """Return a dense layer's result plus ``x``, in the place of ``y``."""
    for i in range(len(y)):
        scale = scales[i]
        for j in range(y.shape[1]):
            y[i, j] = y[i, j] * scale + bias[j] + x[i, j]
    return y


@_kernel
def normalise(x: Array, gain: Array, bias: Array, epsilon: float) -> Array:
    """Return the layer norm of each row."""
    result, width = np.empty_like(x), x.shape[1]
    for i in range(len(x)):
        total, squares = _moments(x[i])
        mean, factor = mean_and_factor(total, squares, width, epsilon)
        for j in range(width):
            result[i, j] = (x[i, j] - np.float32(mean)) * np.float32(factor) * gain[j] + bias[j]
    return result


@_kernel
def activate(y: Array, scales: Array, bias: Array, is_close: bool) -> Array:
    """Return ``gelu`` or ``close_gelu`` of a dense layer's result, in the place of ``y``."""
    for i in range(len(y)):
        scale = scales[i]
        if is_close:  # a test inside the loop could keep it from being vectorised
            for j in range(y.shape[1]):
                y[i, j] = close_gelu(y[i, j] * scale + bias[j])
        else:
            for j in range(y.shape[1]):
                y[i, j] = gelu(y[i, j] * scale + bias[j])
    return y


def _multiply(_: Any, a: Any, b: Any, out: Any, corners: Any, rows: Any, depth: Any) -> Any:
    """Set ``out[:rows, :LANES] = a[:rows, :depth] @ b[:depth, :LANES]``, in float32.

    Each matrix is counted from its row and column in ``corners``. The rows of ``b`` and ``out``
    must be contiguous. No bound is checked, and the sums may be taken in any way.

    Attention is many products of about 16 by 32 numbers. Numba does not keep a loop's sums in
    registers, and a call to a BLAS costs more than such a product. So this is written in vector
    instructions, which LLVM fits to any CPU.
    """
    vector = ir.VectorType(ir.FloatType(), LANES)
    zeros, index = ir.Constant(vector, None), ir.IntType(64)
    first_lane = ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)

    def generate(context: Any, code: Any, signature: Any, values: Any) -> None:
        *arrays, starts, count, steps = values

        def at(which: int, row: Any, column: Any) -> Any:
            """Return the address of an entry of ``a``, ``b`` or ``out``, by their order."""
            kind, corner = signature.args[which], code.extract_value(starts, which)
            array = context.make_array(kind)(context, code, arrays[which])
            place = list(map(code.add, cgutils.unpack_tuple(code, corner), (row, column)))
            return cgutils.get_item_pointer(context, code, kind, array, place)

        def lanes_at(which: int, row: Any) -> Any:
            return code.bitcast(at(which, row, index(0)), vector.as_pointer())

        with cgutils.for_range_slice(code, index(0), count, index(ROWS)) as (top, _):
            below = (code.add(top, index(n)) for n in range(ROWS))
            # Rows past the end do the top one's work again.
            tile = [code.select(code.icmp_signed("<", row, count), row, top) for row in below]
            sums = [cgutils.alloca_once_value(code, zeros) for _ in tile]
            with cgutils.for_range(code, steps) as step:
                right = code.load(lanes_at(1, step.index), align=4)
                for row, total in zip(tile, sums, strict=True):
                    entry = code.insert_element(zeros, code.load(at(0, row, step.index)), index(0))
                    left = code.shuffle_vector(entry, zeros, first_lane)
                    term = code.fmul(left, right, flags=["contract"])
                    code.store(code.fadd(code.load(total), term, flags=["contract"]), total)
            for row, total in zip(tile, sums, strict=True):
                code.store(code.load(total), lanes_at(2, row), align=4)

    corners = types.UniTuple(types.UniTuple(types.int64, 2), 3)
    return types.void(a, b, out, corners, types.int64, types.int64), generate


multiply: Any = intrinsic(_multiply)


@_kernel
def attend(
    y: Array, scales: Array, bias: Array, rounders: Array, lengths: Array, heads: int
) -> Array:
    """Return self-attention within sequences of these lengths, which lie end to end.

    The dense layer gives ``[queries keys values]``, and its bias includes each column's rounder.
    It takes ``LANES`` queries at a time. ``scores`` has a row for each key, and ``LANES`` columns
    for each head. Arrays that ``multiply`` reads or writes by head have that many columns to spare.
    """
    width = y.shape[1] // 3
    size, result, start = width // heads, np.empty((len(y), width), np.float32), 0
    tokens = np.zeros((lengths.max(), 3 * width + LANES), np.float32)
    scores = np.empty((lengths.max(), heads * LANES), np.float32)
    queries = np.zeros((width, LANES), np.float32)
    mixed, by_query = np.empty((LANES, width + LANES), np.float32), scores.T
    for length in lengths:
        for i in range(length):
            scale = scales[start + i]
            for j in range(3 * width):
                tokens[i, j] = y[start + i, j] * scale + bias[j] - rounders[j]
        for first in range(0, length, LANES):
            count = min(LANES, length - first)
            for i in range(count):
                for j in range(width):
                    queries[j, i] = tokens[first + i, j]
            for head in range(heads):
                corners = (0, width + head * size), (head * size, 0), (0, head * LANES)
                multiply(tokens, queries, scores, corners, length, size)
            _softmax_of_columns(scores[:length])
            for head in range(heads):
                for j in range(head * size, (head + 1) * size, LANES):
                    corners = (head * LANES, 0), (0, 2 * width + j), (0, j)
                    multiply(by_query, tokens, mixed, corners, count, length)
            for i in range(count):
                for j in range(width):
                    result[start + first + i, j] = mixed[i, j]
        start += length
    return result


@_kernel
def _softmax_of_columns(scores: Array) -> None:
    """Turn each column of scores into the softmax of 32 times them."""
    rows, columns = scores.shape
    greatest, totals = scores[0].copy(), np.zeros(columns)
    for i in range(rows):
        for j in range(columns):
            greatest[j] = max(greatest[j], scores[i, j])
    for i in range(rows):
        for j in range(columns):
            scores[i, j] = odds(scores[i, j], greatest[j])
            totals[j] += scores[i, j]
    for i in range(rows):
        for j in range(columns):
            scores[i, j] = chance(scores[i, j], np.float32(totals[j]))


@_kernel
def sums_by_sequence(x: Array, lengths: Array) -> Array:
    """Return the sum of each sequence's rows, taken in their order and in float64."""
    sums, start = np.zeros((len(lengths), x.shape[1])), 0
    for sequence, length in enumerate(lengths):
        for i in range(length):
            for j in range(x.shape[1]):
                sums[sequence, j] += x[start + i, j]
        start += length
    return sums
