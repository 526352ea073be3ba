"""The server's figures for Prometheus."""

import os
from pathlib import Path

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector, mark_process_dead

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"


class Metrics:
    """For Prometheus. None is labelled with a stream's name."""

    def __init__(self) -> None:
        self._registry = own = CollectorRegistry()
        self.requests = Histogram(
            "sumfit_request_seconds", "Time to answer.", ["route", "status"], registry=own
        )
        self.inputs = Counter("sumfit_inputs", "Inputs received.", registry=own)
        self.loads = Counter(
            "sumfit_cold_predictions", "Predictions that had to solve.", registry=own
        )
        self.batch_rows = Histogram(
            "sumfit_batch_rows",
            "Inputs in an encoder batch.",
            buckets=[1, 4, 16, 64, 256],
            registry=own,
        )
        self.cache_bytes = Gauge(
            "sumfit_cache_bytes",
            "Size of the cached readouts.",
            multiprocess_mode="livesum",
            registry=own,
        )

    def text(self) -> bytes:
        """Summed over all its processes. Those that have died stay only in the running totals."""
        if SHARED_FOLDER not in os.environ:
            return generate_latest(self._registry)
        for path in Path(os.environ[SHARED_FOLDER]).glob("gauge_live*.db"):
            if not psutil.pid_exists(pid := int(path.stem.rpartition("_")[2])):
                mark_process_dead(pid)  # type: ignore[no-untyped-call]
        shared = CollectorRegistry()
        MultiProcessCollector(shared)  # type: ignore[no-untyped-call]
        return generate_latest(shared)
