"""Letting concurrent requests share the encoder's batches."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sumfit.backbones.encoder import Encoder
from sumfit.core.arrays import Array
from sumfit.learners.examples import Examples

PIECE_ROWS = 64
BATCH_ROWS = 256


class _Job(NamedTuple):
    examples: Examples
    done: "asyncio.Future[Array]"


class Batcher:
    """What arrives while the encoder is busy makes up its next batch, so nothing waits idle.

    ``exact`` embeddings have the bits that each input would get alone, which learning needs.
    """

    def __init__(
        self, encoder: Encoder, device: str | None, exact: bool, count: Callable[[int], Any]
    ) -> None:
        self._encoder, self._device, self._exact, self._count = encoder, device, exact, count
        self._waiting: deque[_Job] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1)

    async def embed(self, examples: Examples) -> Array:
        """A long request goes a piece at a time, so that short ones pass between."""
        parts = []
        for piece in examples.pieces(PIECE_ROWS):
            job = _Job(piece, asyncio.get_running_loop().create_future())
            self._waiting.append(job)
            if self._worker is None or self._worker.done():
                self._worker = asyncio.create_task(self._work())
            parts.append(await job.done)
        return np.concatenate(parts)

    async def _work(self) -> None:
        while self._waiting:
            jobs, rows = [], 0
            while self._waiting and rows < BATCH_ROWS:
                jobs.append(self._waiting.popleft())
                rows += len(jobs[-1].examples)
            self._count(rows)
            await self._settle(jobs)

    async def _settle(self, jobs: list[_Job]) -> None:
        items = [item for job in jobs for item in job.examples.inputs]
        place = jobs[0].examples.place if len(jobs) == 1 else str
        work = partial(self._encoder.embed, items, self._device, place, self._exact)
        try:
            vectors = await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except Exception as error:
            if len(jobs) > 1:  # so that one request's bad image fails only that request
                for job in jobs:
                    await self._settle([job])
            elif not jobs[0].done.cancelled():
                jobs[0].done.set_exception(error)
            return
        parts = np.split(vectors, np.cumsum([len(job.examples) for job in jobs]))
        for job, part in zip(jobs, parts, strict=False):
            if not job.done.cancelled():
                job.done.set_result(part)
