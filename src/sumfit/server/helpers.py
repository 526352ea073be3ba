"""Processes that do the server's work, and whose turn it is.

In a process of its own, no request can hold the server's interpreter lock or take its memory.
"""

import asyncio
import multiprocessing
import pickle
import sys
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import psutil

from sumfit.core.budget import format_size
from sumfit.errors import SumfitError
from sumfit.server import jobs
from sumfit.server.config import Config
from sumfit.server.encoders import Encoders
from sumfit.server.replies import HttpError

WATCH_SECONDS = 0.005
"""How often a working helper's memory is looked at."""

REMEMBERED_STREAMS = 4096

if "forkserver" in multiprocessing.get_all_start_methods():  # which shares the imported modules
    _context: Any = multiprocessing.get_context("forkserver")
    _context.set_forkserver_preload([jobs.__name__, "sumfit.data.frames"])
else:
    _context = multiprocessing.get_context("spawn")


class Helper:
    """Killing it at any moment loses nothing, since every write is atomic."""

    def __init__(self, config: Config, encoders: Encoders, yields: bool) -> None:
        self._config, self._encoders, self._yields = config, encoders, yields
        self._start()

    def run(self, allowed: int, *job: Any) -> tuple[int, Any]:
        """A function of ``jobs`` and its arguments, which may add the ``allowed`` bytes.

        Gives the kind of answer, and the answer.
        """
        if not self._process.is_alive():
            self._start()
        try:
            return self._watched(allowed, job)
        except (EOFError, OSError, psutil.Error):
            self.stop()
            raise HttpError(
                503, "The work was cut off. Retry, and a write with its idempotency key."
            ) from None

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def _start(self) -> None:
        self._pipe, theirs = _context.Pipe()
        how = theirs, self._config, self._encoders.offer, self._yields
        self._process = _context.Process(target=jobs.take_jobs, args=how)
        self._process.start()
        theirs.close()

    def _watched(self, allowed: int, job: Any) -> tuple[int, Any]:
        process = psutil.Process(self._process.pid)
        sent = pickle.dumps(job)
        most = process.memory_info().rss + allowed - len(sent)  # the server holds the body too
        self._pipe.send_bytes(sent)
        del sent
        while process.memory_info().rss <= most:
            if not self._pipe.poll(WATCH_SECONDS):
                continue
            kind, content = self._pipe.recv()
            if kind == jobs.SAVING:  # a write that may have counted must not be refused
                most = sys.maxsize
                self._pipe.send(None)
                continue
            if kind != jobs.ASK:
                if process.memory_info().rss > self._config.helper_bytes:
                    self.stop()  # to give back what it has gathered
                return kind, content
            try:
                found = jobs.lent(self._encoders.network(*content[:2]), *content[2:])
            except Exception as error:
                found = error if isinstance(error, SumfitError) else RuntimeError(type(error))
            self._pipe.send(found)
        self.stop()
        raise HttpError(
            413,
            f"The request needs over {format_size(allowed)} of memory. Send less at a time, or "
            'start a stream of many numbers to a row with "columns": "embeddings", or start the '
            "server with more --request-memory.",
        )


class Tenant(NamedTuple):
    key: str | None
    """None if the server has no other key, which then needs no helper kept free."""

    stream: Hashable


class Lane:
    """Helpers for one class of work. A stream has at most one of them, and a key all but one."""

    def __init__(self, size: int, config: Config, encoders: Encoders, yields: bool) -> None:
        self._helpers = [Helper(config, encoders, yields) for _ in range(size)]
        self._free, self._threads = list(self._helpers), ThreadPoolExecutor(size)
        self._waiting: dict[asyncio.Future[Helper], Tenant] = {}
        self._working: list[Tenant] = []
        self._latest = OrderedDict[Hashable, Helper]()
        """By stream, the helper that has its sums at hand."""

    async def run(self, tenant: Tenant, *job: Any) -> tuple[int, Any]:
        async with self._turn(tenant) as helper:
            return await asyncio.get_running_loop().run_in_executor(self._threads, helper.run, *job)

    def stop(self) -> None:
        for helper in self._helpers:
            helper.stop()

    @asynccontextmanager
    async def _turn(self, tenant: Tenant) -> AsyncIterator[Helper]:
        turn: asyncio.Future[Helper] = asyncio.get_running_loop().create_future()
        self._waiting[turn] = tenant
        self._hand_out()
        helper = await turn
        try:
            yield helper
        finally:
            self._working.remove(tenant)
            self._free.append(helper)
            self._hand_out()

    def _hand_out(self) -> None:
        for turn, tenant in list(self._waiting.items()) if self._free else []:
            keys = Counter(own.key for own in self._working)
            has_enough = tenant.key is not None and keys[tenant.key] >= len(self._helpers) - 1
            if (
                not self._free
                or has_enough
                or any(t.stream == tenant.stream for t in self._working)
            ):
                continue
            del self._waiting[turn]
            if turn.cancelled():
                continue
            helper = self._latest.pop(tenant.stream, None)
            self._latest[tenant.stream] = helper = helper if helper in self._free else self._free[0]
            if len(self._latest) > REMEMBERED_STREAMS:
                self._latest.popitem(last=False)
            self._free.remove(helper)
            self._working.append(tenant)
            turn.set_result(helper)
