"""``Scheduler.run(job)``: where each job is worked on, and with which others.

A small prediction from a cached readout is answered in the server's own process, in a batch with
any that wait beside it. All else goes to a worker, in the lane for short work or that for long.
"""

import asyncio
import os
from collections import OrderedDict, deque
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector, mark_process_dead

from sumfit.encoders.networks import take_networks_from
from sumfit.errors import BusyError, parse_size
from sumfit.hardware import cores, thread_pool
from sumfit.operations import ADDS, DELETES, READS, SLOW
from sumfit.server.config import Config, Encoders
from sumfit.server.jobs import Job, NotAnswered, ServedStore, answer, predict_small, write
from sumfit.server.messages import BODIES
from sumfit.server.workers import Lane, Tenant
from sumfit.storage.places import Quota
from sumfit.store.shared import AnyPredictor, SaveQueue, Ticket
from sumfit.web import Reply

SMALL_PREDICTION_BYTES = 2**15
"""A prediction with a longer body is not even parsed in the server's own process."""
BATCH_BYTES = 900
"""A batch takes small predictions until their bodies have about this much."""
SHORT_WORK_BYTES = 2**17
"""A longer body is long work."""
MAX_WRITES_A_SAVE = 32

PATIENCE_SECONDS = 120
"""How long a write waits for one that another process is making to its stream."""
SHARED_METRICS_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
"""The variable that names where several copies of the server add up their metrics."""
_BUSY = Reply.of_error(BusyError())


class Scheduler:
    """The server's workers, batches and cache."""

    def __init__(self, config: Config) -> None:
        encoders = Encoders(config.backbones, config.device)
        take_networks_from(encoders.network)
        self._config, self.metrics = config, Metrics()
        self._store = ServedStore(config, encoders.offered, parse_size(config.cache))
        self._batcher = _PredictionBatcher(self._store, self.metrics)
        self._short_lane = Lane(min(cores(), 8) + 1, config, encoders, low_priority=False)
        self._long_lane = Lane(min(max(cores() // 2, 2), 4), config, encoders, low_priority=True)
        self._save_queues = WeakValueDictionary[str, SaveQueue[Job]]()
        self._solve_locks = WeakValueDictionary[str, asyncio.Lock]()

    async def run(self, job: Job) -> Reply:
        """Do a job, and return its reply."""
        if READS not in job.access:
            reply = await self._write(job)
        elif job.route == "predict" and len(job.body) <= SMALL_PREDICTION_BYTES:
            reply = await self._predict(job)
        else:
            reply = await self._in_worker(job, answer, job)
        self.metrics.inputs.inc(reply.inputs)
        return reply

    def stop(self) -> None:
        """Kill all the workers."""
        self._short_lane.stop()
        self._long_lane.stop()

    async def _predict(self, job: Job) -> Reply:
        """Answer a prediction in this process if it proves small, and otherwise in a worker."""
        found = await self._batcher.predict(job)
        if found is NotAnswered.UNSOLVED:
            solved = await self._solve(job)
            if isinstance(solved, Reply):
                return solved
            found = await self._batcher.predict(job, solved)
        if isinstance(found, Reply):
            return found
        return await self._in_worker(job, answer, job)

    async def _solve(self, job: Job) -> AnyPredictor | Reply:
        """Have a worker solve the job's stream, and cache and return that, or an error's reply."""
        # Under a lock, so that requests which come together share one solve.
        async with self._solve_locks.setdefault(job.stream, asyncio.Lock()):
            if predictor := await asyncio.to_thread(self._store.cached, job.stream):
                return predictor
            self.metrics.solves.inc()
            solved = await self._in_worker(job, ServedStore.version_and_predictor, job.stream)
            if isinstance(solved, Reply):
                return solved
            self._store.cache.put(job.stream, *solved)
            self.metrics.cache_bytes.set(self._store.cache.nbytes)
            return solved[1]

    async def _write(self, job: Job) -> Reply:
        """Make a write or a delete, in its stream's order. Short writes that wait share a save."""
        queue = self._save_queues.setdefault(job.stream, SaveQueue(asyncio.Lock(), _can_share))
        with queue.joined(job) as ticket:
            async with queue.turn:
                for batch in queue.batches_up_to(ticket):
                    await self._save(batch)
        return ticket.result if isinstance(ticket.result, Reply) else Reply.of_error(ticket.result)

    async def _save(self, batch: list[Ticket[Job]]) -> None:
        """Make a batch of writes with one save, and set each ticket's reply."""
        try:
            result = await self._write_in_worker([ticket.write for ticket in batch])
        except Exception as error:
            result = Reply.of_error(error)
        # A quota or the memory refuses them all, though one may be the cause. So each tries alone.
        if isinstance(result, Reply) and result.status in (403, 413) and len(batch) > 1:
            for ticket in batch:
                await self._save([ticket])
            return
        for position, ticket in enumerate(batch):
            ticket.result = result if isinstance(result, Reply) else result[position]

    async def _write_in_worker(self, jobs: list[Job]) -> list[Reply] | Reply:
        """Send writes to a worker, with their quotas. Return a reply for each, or one for all."""
        first, quotas = jobs[0], []
        if DELETES in first.access:
            self._store.cache.drop(first.stream)
            self.metrics.cache_bytes.set(self._store.cache.nbytes)
            return await self._in_worker(first, answer, first)
        if ADDS in first.access:
            quotas = [first.grant.quota, Quota(["*"], self._config.max_streams)]
            exists = await asyncio.to_thread(self._store.__contains__, first.stream)
            if not (exists or _is_long(first)):
                # All the streams that one key creates take turns as one. No real name has a /.
                first = first._replace(stream=f"new/{first.grant.key_hash}")
        return await self._in_worker(first, write, jobs, quotas)

    async def _in_worker(self, job: Job, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return ``function(store, *arguments)`` from a worker, or the reply for its error.

        The job settles the lane, the turn and the memory. A small one that adds nothing gets twice
        the memory, so that whatever a stream could learn can also be predicted from and erased.
        """
        lane = self._long_lane if _is_long(job) else self._short_lane
        key = job.grant.key_hash
        tenant = Tenant(job.stream or f"list/{key}", key if len(self._config.grants) > 1 else None)
        memory = self._config.request_bytes
        if len(job.body) <= SHORT_WORK_BYTES and ADDS not in job.access:
            memory *= 2
        deadline = monotonic() + PATIENCE_SECONDS
        while (result := await lane.run(tenant, memory, function, *arguments)) == _BUSY:
            await asyncio.sleep(1)
            if monotonic() > deadline:
                break
        return result


def _is_long(job: Job) -> bool:
    """Return whether a job belongs in the lane for long work."""
    return SLOW in job.access or len(job.body) > SHORT_WORK_BYTES


def _can_share(batch: list[Ticket[Job]], ticket: Ticket[Job]) -> bool:
    """Return whether a write may join a save. All must be short JSON, and under the same quotas."""
    first, other = batch[0].write, ticket.write
    return (
        len(batch) < MAX_WRITES_A_SAVE
        and all(job.route in BODIES and not _is_long(job) for job in (first, other))
        and (first.grant, ADDS in first.access) == (other.grant, ADDS in other.access)
    )


class _WaitingPrediction(NamedTuple):
    """A job in line for a batch, with any predictor that has been solved for it."""

    job: Job
    predictor: AnyPredictor | None
    result: "asyncio.Future[Reply | NotAnswered]"


class _PredictionBatcher:
    """Threads that answer small predictions. Whenever one is free, it takes a batch of those.

    So nothing waits on a timer, and batches fill as the load rises.
    """

    def __init__(self, store: ServedStore, metrics: "Metrics") -> None:
        self._store, self._count_texts = store, metrics.batch_rows.observe
        self._waiting = OrderedDict[str, deque[_WaitingPrediction]]()
        self._threads, self._tasks = thread_pool(cores()), set[asyncio.Task[None]]()

    async def predict(self, job: Job, predictor: AnyPredictor | None = None) -> Reply | NotAnswered:
        """Answer a job in the next batch, by the given predictor or else by the cached one."""
        loop = asyncio.get_running_loop()
        waiting = _WaitingPrediction(job, predictor, loop.create_future())
        self._waiting.setdefault(job.stream, deque()).append(waiting)
        self._tasks = {task for task in self._tasks if not task.done()}
        if len(self._tasks) < cores():
            self._tasks.add(loop.create_task(self._answer_batches()))
        return await waiting.result

    async def _answer_batches(self) -> None:
        """Keep one thread answering batches, until no prediction waits."""
        while batch := self._take_batch():
            jobs = [(waiting.job, waiting.predictor) for waiting in batch]
            results = await asyncio.get_running_loop().run_in_executor(
                self._threads, predict_small, self._store, jobs, self._count_texts
            )
            for waiting, result in zip(batch, results, strict=True):
                if not waiting.result.cancelled():
                    waiting.result.set_result(result)

    def _take_batch(self) -> list[_WaitingPrediction]:
        """Take the next batch. A stream with predictions left over goes to the back of the line."""
        batch, size = [], 0
        while self._waiting and size < BATCH_BYTES:
            stream, line = self._waiting.popitem(last=False)
            while line and size < BATCH_BYTES:
                batch.append(line.popleft())
                size += len(batch[-1].job.body)
            if line:
                self._waiting[stream] = line
        return batch


class Metrics:
    """The server's figures for Prometheus. None is labelled with a stream's name."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.requests = Histogram(
            "sumfit_request_seconds", "Time to answer.", ["route", "status"], registry=registry
        )
        self.inputs = Counter("sumfit_inputs", "Inputs received.", registry=registry)
        self.solves = Counter(
            "sumfit_cold_predictions", "Predictions that had to solve.", registry=registry
        )
        self.batch_rows = Histogram(
            "sumfit_batch_rows",
            "Inputs in an encoder batch.",
            buckets=[1, 4, 16, 64, 256],
            registry=registry,
        )
        self.cache_bytes = Gauge(
            "sumfit_cache_bytes",
            "Size of the cached readouts.",
            multiprocess_mode="livesum",
            registry=registry,
        )

    def text(self) -> bytes:
        """Return the figures of all the server's copies. Dead ones count only in running totals."""
        if SHARED_METRICS_FOLDER not in os.environ:
            return generate_latest(self._registry)
        for path in Path(os.environ[SHARED_METRICS_FOLDER]).glob("gauge_live*.db"):
            if not psutil.pid_exists(pid := int(path.stem.rpartition("_")[2])):
                mark_process_dead(pid)  # type: ignore[no-untyped-call]
        shared = CollectorRegistry()
        MultiProcessCollector(shared)  # type: ignore[no-untyped-call]
        return generate_latest(shared)
