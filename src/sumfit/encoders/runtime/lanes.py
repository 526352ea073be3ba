"""A product of small matrices for Numba's kernels, written in the CPU's vector instructions.

Attention is many products of about 16 by 32 numbers. Numba does not keep a loop's sums in
registers, and a call to a BLAS costs more than such a product. LLVM fits this to any CPU.
After a change here, delete the ``.nbi`` files in ``__pycache__``, which Numba would go on using.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES, ROWS = 16, 6
"""The sums of this many columns and rows fit the registers of AVX2, AVX-512 and NEON."""


def _multiply(_: Any, a: Any, b: Any, out: Any, corners: Any, rows: Any, depth: Any) -> Any:
    """Set ``out[:rows, :LANES] = a[:rows, :depth] @ b[:depth, :LANES]``, in float32.

    Each matrix is counted from its row and column in ``corners``. The rows of ``b`` and ``out``
    must be contiguous. No bound is checked, and the sums may be taken in any way.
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
