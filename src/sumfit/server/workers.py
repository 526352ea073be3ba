"""The processes that do the server's work, and whose turn it is to use one.

In a process of its own, no request can hold the server's interpreter lock or take its memory. Down
its pipe a worker gets a function and arguments, and sends back the result or an error's ``Reply``.
Before that it may send an ``_EncoderCall`` or ``_SAVING``, and wait for the server's answer.
"""

import asyncio
import multiprocessing
import os
import pickle
import signal
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import psutil
from threadpoolctl import threadpool_limits

from sumfit.encoders.adapted import TrainingRecord
from sumfit.encoders.kinds import TEXT, Kind, Where
from sumfit.encoders.networks import take_networks_from
from sumfit.encoders.origins import Origin
from sumfit.errors import SumfitError, format_size, parse_size
from sumfit.linalg import Array, blocks
from sumfit.server.config import Config, Encoders, OfferedEncoders
from sumfit.server.jobs import ServedStore
from sumfit.web import HttpError, Reply

WATCH_SECONDS = 0.005
"""How often a busy worker's memory is looked at."""
REMEMBERED_STREAMS = 4096
"""For how many streams a lane remembers the worker that last had each."""
TEXTS_A_CALL = 64
"""How many texts a worker asks the server to embed at a time."""
_SAVING = "saving"

if "forkserver" in multiprocessing.get_all_start_methods():  # which shares the imported modules
    _context: Any = multiprocessing.get_context("forkserver")
    _context.set_forkserver_preload([__name__, "sumfit.data.schema"])
else:
    _context = multiprocessing.get_context("spawn")


class Tenant(NamedTuple):
    """Whom some work is for, as far as fairness goes."""

    stream: str
    key: str | None
    """The hash of its API key, or None if there is no other key to keep a worker free for."""


class Lane:
    """Workers for one class of work. A stream has at most one of them, and a key all but one."""

    def __init__(self, size: int, config: Config, encoders: Encoders, low_priority: bool) -> None:
        self._workers = [Worker(config, encoders, low_priority) for _ in range(size)]
        self._free, self._threads = list(self._workers), ThreadPoolExecutor(size)
        self._waiting: dict[asyncio.Future[Worker], Tenant] = {}
        self._working: list[Tenant] = []
        self._last_worker = OrderedDict[str, Worker]()
        """The worker that last had each stream, and so has its sums at hand."""

    async def run(self, tenant: Tenant, memory: int, *call: Any) -> Any:
        """Wait for the tenant's turn, and then return what ``Worker.run`` does."""
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[Worker] = loop.create_future()
        self._waiting[turn] = tenant
        self._hand_out_workers()
        worker = await turn
        try:
            return await loop.run_in_executor(self._threads, worker.run, memory, *call)
        finally:
            self._working.remove(tenant)
            self._free.append(worker)
            self._hand_out_workers()

    def stop(self) -> None:
        """Kill all its workers."""
        for worker in self._workers:
            worker.stop()

    def _hand_out_workers(self) -> None:
        """Give the free workers to those who have waited longest, and may have one more."""
        for turn, tenant in list(self._waiting.items()) if self._free else []:
            if turn.cancelled():
                del self._waiting[turn]
            elif self._free and not self._has_its_share(tenant):
                self._working.append(self._waiting.pop(turn))
                turn.set_result(self._take_worker(tenant.stream))

    def _has_its_share(self, tenant: Tenant) -> bool:
        """Return whether the tenant's stream has a worker, or its key has all but one."""
        if any(other.stream == tenant.stream for other in self._working):
            return True
        of_its_key = sum(other.key == tenant.key for other in self._working)
        return tenant.key is not None and of_its_key >= len(self._workers) - 1

    def _take_worker(self, stream: str) -> "Worker":
        """Take a free worker for a stream: the one that had it last, if that is free."""
        last = self._last_worker.pop(stream, None)
        worker = self._last_worker[stream] = last if last in self._free else self._free[0]
        if len(self._last_worker) > REMEMBERED_STREAMS:
            self._last_worker.popitem(last=False)
        self._free.remove(worker)
        return worker


class Worker:
    """The server's side of one process. Killing that loses nothing, since every write is atomic."""

    def __init__(self, config: Config, encoders: Encoders, low_priority: bool) -> None:
        self._config, self._encoders, self._low_priority = config, encoders, low_priority
        self._start()

    def run(self, memory: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return ``function(store, *arguments)`` from the process, or the reply for its error.

        The process is killed if the call adds over ``memory`` bytes to it.
        """
        if not self._process.is_alive():
            self._start()
        try:
            return self._run_within(memory, (function, *arguments))
        except (EOFError, OSError, psutil.Error):
            self.stop()
            message = "The work was cut off. Retry, and a write with its idempotency key."
            return Reply.of_error(HttpError(503, message))

    def stop(self) -> None:
        """Kill the process. Any later ``run`` starts another."""
        self._process.kill()
        self._process.join()

    def _start(self) -> None:
        """Start a new process, with a pipe to it."""
        self._pipe, its_end = _context.Pipe()
        arguments = its_end, self._config, self._encoders.offered, self._low_priority
        self._process = _context.Process(target=_work_for_server, args=arguments)
        self._process.start()
        its_end.close()

    def _run_within(self, memory: int, call: tuple[Any, ...]) -> Any:
        """Send a call, and until its result comes, watch the memory and lend the encoders."""
        process, sent = psutil.Process(self._process.pid), pickle.dumps(call)
        limit = process.memory_info().rss + memory - len(sent)  # the server holds the body too
        self._pipe.send_bytes(sent)
        del sent
        while process.memory_info().rss <= limit:
            if not self._pipe.poll(WATCH_SECONDS):
                continue
            message = self._pipe.recv()
            if isinstance(message, _EncoderCall):
                self._pipe.send(message.answer(self._encoders))
            elif message == _SAVING:  # a write that may have counted must not be refused
                limit = sys.maxsize
                self._pipe.send(None)
            else:
                if process.memory_info().rss > self._config.worker_bytes:
                    self.stop()  # to give back what it has gathered
                return message
        self.stop()
        refusal = (
            f"The request needs over {format_size(memory)} of memory. Send less at a time, or "
            'start a stream of many numbers to a row with "columns": "embeddings", or start the '
            "server with more --request-memory."
        )
        return Reply.of_error(HttpError(413, refusal))


def _work_for_server(
    pipe: Connection, config: Config, offered: OfferedEncoders, low_priority: bool
) -> None:
    """Run the calls that come down the pipe, until the server goes. This is a worker's main."""
    for number in (signal.SIGINT, signal.SIGTERM):  # the server says when to stop
        signal.signal(number, signal.SIG_IGN)
    if low_priority and hasattr(os, "nice"):
        os.nice(15)
    threadpool_limits(1, "blas")  # requests are the parallel work here
    take_networks_from(lru_cache(64)(partial(_BorrowedNetwork, pipe)))
    config = replace(config, device=None)  # only the encoders use it, and those are borrowed
    store, cache = None, parse_size(config.cache) // 4
    with suppress(EOFError, ConnectionError):
        while True:
            function, *arguments = pipe.recv()
            try:
                if store is None:  # opened here, so that a database that is down fails one call
                    store = ServedStore(config, offered, cache, partial(_ask, pipe, _SAVING))
                pipe.send(function(store, *arguments))
            except Exception as error:
                pipe.send(Reply.of_error(error))
            del arguments


def _ask(pipe: Connection, message: Any) -> Any:
    """Send the server a message, and return its answer. Raise that if it is an error."""
    pipe.send(message)
    if isinstance(answer := pipe.recv(), Exception):
        raise answer
    return answer


class _EncoderCall(NamedTuple):
    """A worker's request for the ``attributes`` of a served encoder, or for one of its methods."""

    origin: Origin
    fingerprint: str | None
    name: str
    arguments: Sequence[Any]

    def answer(self, encoders: Encoders) -> Any:
        """Make the call in the server's process, and return its result or its error."""
        try:
            network = encoders.network(self.origin, self.fingerprint)
            if self.name in ("token_starts", "unknown_words"):
                return getattr(network, self.name)(*self.arguments)
            if self.name == "embed":
                kind, items, place = self.arguments
                return network.embed(kind, items, lambda _: place)
            names = [*_BorrowedNetwork.__annotations__, "fingerprint_with_hidden"]
            return {name: getattr(network, name) for name in names if hasattr(network, name)}
        except Exception as error:
            return error if isinstance(error, SumfitError) else RuntimeError(type(error))


class _BorrowedNetwork:
    """A worker's stand-in for an encoder that runs in the server, so that there is one copy."""

    origin: Origin
    kinds: tuple[Kind, ...]
    fingerprint: str
    window_tokens: int | None
    training: TrainingRecord | None

    def __init__(self, pipe: Connection, origin: Origin, fingerprint: str | None) -> None:
        self._pipe, self._identity = pipe, (origin, fingerprint)
        vars(self).update(self._call("attributes"))

    def token_starts(self, text: str) -> list[int]:
        return self._call("token_starts", text)

    def unknown_words(self, texts: Sequence[str]) -> list[str]:
        parts = (texts[some] for some in blocks(len(texts), TEXTS_A_CALL))
        return [words for part in parts for words in self._call("unknown_words", part)]

    def embed(self, kind: Kind, items: Sequence[Any], where: Where) -> Array:
        """Return the embeddings. Images go one at a time, so that a bad one's place is named."""
        if kind is TEXT:
            calls = ((items[some], "") for some in blocks(len(items), TEXTS_A_CALL))
        else:
            calls = (([item], where(row)) for row, item in enumerate(items))
        return np.concatenate([self._call("embed", kind, part, place) for part, place in calls])

    def _call(self, name: str, *arguments: Any) -> Any:
        """Return the server's answer to an ``_EncoderCall`` of this name."""
        return _ask(self._pipe, _EncoderCall(*self._identity, name, arguments))
