"""Exact sums through the CPU's 8-bit dot products, which ONNX Runtime reaches and BLAS does not."""

import os
from functools import cache
from typing import Any

import numpy as np

from sumfit.core.arrays import Array, Matrix, blocks
from sumfit.core.classes import Tally, Targets
from sumfit.core.exact import BLOCK_ROWS, ExactSums, holder
from sumfit.core.expansion import PEAK
from sumfit.core.gram import Gram
from sumfit.threads import cores

LEAST_WIDTH = 4096
"""Below this, the gain in time is small beside ONNX Runtime's buffers, about 50 MiB."""

SPAN_ROWS = 8192
PANEL = 500  # not a power of two, whose strides collide in the cache


class IntegerSums(ExactSums):
    """The same sums as the reference's, bit for bit."""

    def summed(self, x: Matrix, targets: Targets, weight: int) -> tuple[Tally, Gram]:
        if weight != 1 or self.width < LEAST_WIDTH:
            return super().summed(x, targets, weight)
        sums = np.zeros((len(targets.labels) + 1, self.width), np.int64)
        gram = Gram(self.width, self.gram().entries.astype(holder(self.tally.rows + targets.rows)))
        for span in blocks(targets.rows, SPAN_ROWS):
            h = np.empty((span.stop - span.start, self.width), np.int8)
            for block in blocks(len(h), BLOCK_ROWS):
                rows = slice(span.start + block.start, span.start + block.stop)
                h[block] = features = self.expansion(x[rows])
                sums += targets.sums(features, rows).astype(np.int64)
            _accumulate(gram, h)
        return Tally.of(targets, sums), gram


def _accumulate(gram: Gram, h: Array) -> None:
    """Add ``h'h`` in place, a panel of the layout at a time.

    With ``k`` half the order, row j of the layout holds row ``k + j`` of the lower triangle and
    then row j of the first ``k`` columns' upper triangle.
    """
    half = gram.order // 2
    layout = gram.entries.reshape(gram.order - half, -1)
    for panel in blocks(len(layout), PANEL):
        start, stop = panel.start, panel.stop
        lower = _product(h[:, half + start : half + stop], h[:, : half + stop])
        lower[:, half + start :] = np.tril(lower[:, half + start :])
        np.add(
            layout[panel, : half + stop],
            lower,
            out=layout[panel, : half + stop],
            dtype=layout.dtype,
        )
        if start < half:
            upper = _product(h[:, start : min(stop, half)], h[:, start:half])
            upper[:, : len(upper)] = np.triu(upper[:, : len(upper)])
            target = layout[start : start + len(upper), half + 1 + start :]
            np.add(target, upper, out=target, dtype=layout.dtype)


def _product(left: Array, right: Array) -> Array:
    """``left' right``. The fast kernels take one side unsigned, so it is shifted by ``PEAK``."""
    shifted = np.ascontiguousarray((left + PEAK).T).view(np.uint8)
    feed = {"a": shifted, "b": np.ascontiguousarray(right), "z": np.array(PEAK, np.uint8)}
    return _session(os.getpid()).run(None, feed)[0]


@cache
def _session(process: int) -> Any:
    """One for each process, since its threads do not survive a fork."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = cores(), False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    onnxruntime.disable_telemetry_events()
    return onnxruntime.InferenceSession(_graph(), options, ["CPUExecutionProvider"])


def _graph() -> bytes:
    """``y = MatMulInteger(a, b, z)`` as ONNX's protobuf, so that the onnx package is not needed."""

    def field(number: int, value: int | bytes) -> bytes:
        if isinstance(value, int):
            return bytes([number << 3, value])
        return bytes([number << 3 | 2, len(value)]) + value

    def tensor(number: int, name: bytes, element_type: int) -> bytes:
        return field(number, field(1, name) + field(2, field(1, field(1, element_type))))

    node = (
        field(1, b"a")
        + field(1, b"b")
        + field(1, b"z")
        + field(2, b"y")
        + field(4, b"MatMulInteger")
    )
    uint8, int8, int32 = 2, 3, 6
    ends = (
        tensor(11, b"a", uint8)
        + tensor(11, b"b", int8)
        + tensor(11, b"z", uint8)
        + tensor(12, b"y", int32)
    )
    return (
        field(1, 8) + field(7, field(1, node) + field(2, b"gram") + ends) + field(8, field(2, 13))
    )
