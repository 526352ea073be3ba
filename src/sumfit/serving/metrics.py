"""Prometheus metrics. None is labelled with a stream's name."""

import os

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"


class Metrics:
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
        """Summed over all worker processes."""
        if SHARED_FOLDER not in os.environ:
            return generate_latest(self._registry)
        shared = CollectorRegistry()
        MultiProcessCollector(shared)  # type: ignore[no-untyped-call]
        return generate_latest(shared)
