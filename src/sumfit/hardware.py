"""The processors that work runs on: the CPU's cores, ONNX Runtime, and torch devices."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from threading import current_thread
from typing import Any, TypeVar

from sumfit.errors import SumfitError, quoted, require_extra

# ONNX Runtime writes a device ID and queues an event as it is imported, which other libraries may
# do before we need it. Its own switch, `disable_telemetry_events`, comes too late for that.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Apple's GPUs lack some operations of image models. With this, torch runs those on the CPU.
os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")

T = TypeVar("T")
POOL_NAME = "sumfit-cores"


def cores() -> int:
    """Return ``OMP_NUM_THREADS``, which BLAS and torch obey too, or else the cores on offer."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    return _cores_on_offer()


@cache
def _cores_on_offer() -> int:
    """Return the cores that this process may use, within a container's quota too."""
    import joblib

    return int(joblib.cpu_count())


def thread_pool(threads: int) -> ThreadPoolExecutor:
    """Return threads that share out the cores, so that ``in_threads`` starts no more from them."""
    return ThreadPoolExecutor(threads, POOL_NAME)


def in_threads(work: Callable[[Any], T], jobs: Sequence[Any], threads: int) -> list[T]:
    """Do the work on each job, in up to this many threads, and return the results in order."""
    if min(len(jobs), threads) < 2 or current_thread().name.startswith(POOL_NAME):
        return list(map(work, jobs))
    with thread_pool(threads) as pool:
        return list(pool.map(work, jobs))


def onnx_session(
    graph: Path | bytes, threads: int, arena: bool = True, optimise: bool = True
) -> Any:
    """Open an ONNX Runtime session on the CPU. With ``arena``, it keeps its buffers."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = threads, arena
    options.enable_mem_pattern = False  # batches differ in shape, so a plan would not be used again
    if not optimise:  # which would fuse operations, and round them differently
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def uses_torch(device: str | None) -> bool:
    """Return whether a device asks for torch. ``"cpu"`` does not, and ``"cpu:0"`` does."""
    return device is not None and str(device) != "cpu"


def fastest_device() -> str:
    """Return the name of a GPU if torch has one, and otherwise that of the CPU."""
    import torch

    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def exact_device(device: str) -> str:
    """Return the device if it has 8-bit products and float64, as MPS has not, or else the CPU."""
    return device if device.partition(":")[0] in ("cpu", "cuda") else "cpu"


@cache
def check_device(device: str) -> None:
    """Raise unless torch is installed and can use this device."""
    require_extra("torch", f"The device {quoted(device)}", "torch")
    import torch

    try:
        torch.zeros(1, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise SumfitError(
            f"The device {quoted(device)} cannot be used: {reason}. Leave it out to use the CPU."
        ) from None
