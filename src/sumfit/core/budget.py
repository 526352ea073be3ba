"""Sizes in bytes, and how a budget is shared among the parts of a model file."""

import re
from bisect import bisect_right
from collections.abc import Mapping
from decimal import Decimal
from numbers import Integral

from sumfit.core.arrays import Array
from sumfit.errors import BudgetError, SumfitError, quoted

DEFAULT_BUDGET = 16 * 2**20
HEADER_BYTES = 2560

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmg", 1)
    for suffix, base in [("b", 1000), ("ib", 1024), ("", 1024)]
}


def parse_size(size: object) -> int:
    """Bytes, from a number or from text such as ``"16MiB"`` or ``"500 kB"``."""
    written = re.fullmatch(r"\s*(\d{1,15}(?:\.\d{1,9})?)\s*([a-z]*)\s*", str(size).lower())
    if isinstance(size, str | Integral | float) and written and written[2] in _UNITS:
        return int(Decimal(written[1]) * _UNITS[written[2]])
    raise SumfitError(
        f"The budget {quoted(size)} is not a size. Give bytes, or a size like '512KiB' or '16MiB'."
    )


def format_size(size: float) -> str:
    for unit, name in [(2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")]:
        if size >= unit:
            return f"{size / unit:.4g} {name}"
    return f"{size:.0f} bytes"


def ledger_share(budget: int, ledger_bytes: float) -> int:
    """Bytes set aside for the fingerprints of learned rows: 1/32, and more as they need it.

    From the default budget up it stops at 3/8. A smaller budget needs its bytes for
    accuracy, so it gives up less, in proportion.
    """
    most = 3 * budget * min(budget, DEFAULT_BUDGET) // (8 * DEFAULT_BUDGET)
    return max(budget // 32, int(min(ledger_bytes, most)))


def annex_share(budget: int) -> int:
    """Bytes set aside for what depends on history, such as column names."""
    return max(2048, budget // 64)


def summary_room(budget: int, label_bytes: int, ledger_bytes: int = 0) -> int:
    """Bytes left for the summary's arrays."""
    shares = ledger_share(budget, ledger_bytes) + annex_share(budget)
    return budget - HEADER_BYTES - label_bytes - shares


def least_budget(room: int, label_bytes: int, ledger_bytes: int) -> int:
    """The fewest whole KiB, in bytes, that leave this much room."""
    return 1024 * bisect_right(
        range(2**32), room - 1, key=lambda kib: summary_room(kib * 1024, label_bytes, ledger_bytes)
    )


def task_width(own: int, most: int, ample: int, whole: int) -> int:
    """From the widths that a task's own room and all its room allow, and its ``whole`` width.

    It goes past its own room only to reach an ``ample`` width. It keeps to the steps 2, 3, 4, 6, 8,
    12 and so on, so that tasks of about one size have one width.
    """
    width = max(own, min(most, ample))
    unneeded = max(width.bit_length() - 2, 0)
    return whole if width >= whole else width >> unneeded << unneeded


def packed_bytes(count: int, span: int) -> int:
    """The size on disk of ``count`` integers, the largest ``span`` above the smallest."""
    return max(1, span.bit_length()) * -(-count // 8)


def is_packed(array: Array) -> bool:
    """Signed integers are bit-packed on disk. Other arrays are stored as they are."""
    return array.dtype.kind == "i" and array.size > 0


def stored_bytes(arrays: Mapping[str, Array]) -> int:
    return sum(
        packed_bytes(a.size, int(a.max()) - int(a.min())) if is_packed(a) else a.nbytes
        for a in arrays.values()
    )


def require_room(size: int, room: int | None) -> None:
    if room is not None and size > room:
        raise BudgetError(f"The summary needs {size:,} bytes", size)
