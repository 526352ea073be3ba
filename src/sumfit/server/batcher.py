"""Letting concurrent requests share an encoder's batches."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from sumfit.core.arrays import Array
from sumfit.inputs.encoder import Encoder
from sumfit.inputs.examples import Examples

QUEUED_ROWS = 64
BATCH_CHARS, BATCH_ROWS = 600, 32


class _Job(NamedTuple):
    item: Any
    where: str
    chars: int
    done: "asyncio.Future[Array]"


class Batcher:
    """Whenever a thread is free it takes the oldest inputs.

    So nothing waits on a timer, and batches fill as the load rises.
    """

    def __init__(self, encoder: Encoder, device: str | None, count: Callable[[int], Any]) -> None:
        self._encoder, self._device, self._count = encoder, device, count
        self._callers = encoder.network(device).callers
        self._waiting: list[_Job] = []
        self._workers: set[asyncio.Task[None]] = set()
        self._threads = ThreadPoolExecutor(self._callers)

    async def embed(self, examples: Examples) -> Array:
        """A long request goes a piece at a time, so that short ones pass between."""
        loop, vectors = asyncio.get_running_loop(), []
        for piece in examples.pieces(QUEUED_ROWS):
            jobs = [
                _Job(item, piece.where(row), piece.kind.chars(item), loop.create_future())
                for row, item in enumerate(piece.inputs)
            ]
            self._waiting += jobs
            self._workers = {worker for worker in self._workers if not worker.done()}
            while len(self._workers) < self._callers:
                self._workers.add(loop.create_task(self._work()))
            vectors += await asyncio.gather(*(job.done for job in jobs))
        return np.array(vectors)

    async def _work(self) -> None:
        while self._waiting:
            totals = accumulate(job.chars for job in self._waiting[:BATCH_ROWS])
            count = max(sum(total <= BATCH_CHARS for total in totals), 1)
            batch, self._waiting = self._waiting[:count], self._waiting[count:]
            self._count(count)
            await self._settle(batch)

    async def _settle(self, jobs: list[_Job]) -> None:
        def work() -> Array:
            items = [job.item for job in jobs]
            return self._encoder.embed(items, self._device, lambda n: jobs[n].where)

        try:
            vectors = await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except Exception as error:
            if len(jobs) > 1:  # so that one request's bad image fails only that request
                for job in jobs:
                    await self._settle([job])
            elif not jobs[0].done.cancelled():
                jobs[0].done.set_exception(error)
            return
        for job, vector in zip(jobs, vectors, strict=True):
            if not job.done.cancelled():
                job.done.set_result(vector)
