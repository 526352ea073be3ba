"""Letting concurrent requests share the encoder's batches."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from sumfit.core.arrays import Array
from sumfit.inputs.encoder import Encoder, network
from sumfit.inputs.examples import Examples

QUEUED_ROWS = 64
BATCH_TOKENS = 512
CALL_TOKENS = 20
"""What one more call to the network costs, measured in tokens."""


class _Job(NamedTuple):
    item: Any
    where: str
    length: int
    exact: bool
    done: "asyncio.Future[Array]"


class Batcher:
    """Whenever a thread is free it takes the oldest input, with any of about its length.

    So nothing waits on a timer, and batches fill as the load rises.
    """

    def __init__(self, encoder: Encoder, device: str | None, count: Callable[[int], Any]) -> None:
        self._encoder, self._device, self._count = encoder, device, count
        self._network = network(encoder.name, device)
        self._waiting: list[_Job] = []
        self._workers: set[asyncio.Task[None]] = set()
        self._threads = ThreadPoolExecutor(self._network.callers)

    async def embed(self, examples: Examples, exact: bool) -> Array:
        """``exact`` gives the bits that each input would get alone, which learning needs.

        A long request goes a piece at a time, so that short ones pass between.
        """
        loop, vectors = asyncio.get_running_loop(), []
        for piece in examples.pieces(QUEUED_ROWS):
            jobs = [
                _Job(
                    item, piece.where(row), self._network.length(item), exact, loop.create_future()
                )
                for row, item in enumerate(piece.inputs)
            ]
            self._waiting += jobs
            self._workers = {worker for worker in self._workers if not worker.done()}
            while len(self._workers) < self._network.callers:
                self._workers.add(loop.create_task(self._work()))
            vectors += await asyncio.gather(*(job.done for job in jobs))
        return np.array(vectors)

    async def _work(self) -> None:
        while self._waiting:
            batch = _best_batch(self._waiting[:256])
            taken = set(map(id, batch))
            self._waiting = [job for job in self._waiting if id(job) not in taken]
            self._count(len(batch))
            await self._settle(batch)

    async def _settle(self, jobs: list[_Job]) -> None:
        def work() -> Array:
            items = [job.item for job in jobs]
            return self._encoder.embed(items, self._device, lambda n: jobs[n].where, jobs[0].exact)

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


def _best_batch(waiting: list[_Job]) -> list[_Job]:
    """The oldest job, with the others that waste the least on padding and on the call itself."""
    oldest = waiting[0]
    near = (job for job in waiting[1:] if job.exact == oldest.exact)
    batch, useful, longest = [oldest], oldest.length, oldest.length
    for job in sorted(near, key=lambda job: abs(job.length - oldest.length)):
        cost, widest = CALL_TOKENS + len(batch) * longest, max(longest, job.length)
        more = CALL_TOKENS + (len(batch) + 1) * widest
        if more > BATCH_TOKENS or (oldest.exact and job.length != longest):
            break
        if (useful + job.length) / more >= useful / cost:
            batch.append(job)
            useful, longest = useful + job.length, widest
    return batch
