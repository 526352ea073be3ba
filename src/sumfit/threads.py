"""How many threads to use."""

import os


def cores() -> int:
    """``OMP_NUM_THREADS``, which BLAS and torch obey too, or else the cores on offer."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
