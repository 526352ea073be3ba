"""Where each request is worked on: in the server's own process if it is a small prediction, and
otherwise by a helper in the lane for short work or in that for long work."""

import asyncio
from dataclasses import dataclass, field
from time import monotonic
from typing import Any
from weakref import WeakValueDictionary

from sumfit.encoders.networks import take_networks_from
from sumfit.hardware import cores
from sumfit.model.answers import Predictor
from sumfit.server import jobs
from sumfit.server.access import Grant
from sumfit.server.config import Config
from sumfit.server.encoders import Encoders
from sumfit.server.handlers import Call, ServedStore
from sumfit.server.helpers import Lane, Tenant
from sumfit.server.metrics import Metrics
from sumfit.server.quick import Detour, QuickPredictions
from sumfit.server.replies import HttpError, Reply
from sumfit.server.routes import ROUTES
from sumfit.storage.places import Quota

SHORT_BYTES = 2**17
"""A longer body is long work."""

MOST_SHARED = 32
"""How many writes may share a save."""

PATIENCE_SECONDS = 120
"""How long a write waits for one that another process is making to its stream."""


@dataclass
class _Write:
    route: str
    call: Call
    grant: Grant
    is_long: bool
    reply: Reply | None = None


@dataclass
class _Stream:
    """What is under way for one stream."""

    writing: asyncio.Lock = field(default_factory=asyncio.Lock)
    solving: asyncio.Lock = field(default_factory=asyncio.Lock)
    writes: list[_Write] = field(default_factory=list)


class Service:
    def __init__(self, config: Config) -> None:
        encoders = Encoders(config.backbones, config.device)
        take_networks_from(encoders.network)
        self.config, self.metrics = config, Metrics()
        self._store = ServedStore(config, encoders.offer)
        self._quick = QuickPredictions(self._store, self.metrics)
        self._short = Lane(min(cores(), 8) + 1, config, encoders, yields=False)
        self._long = Lane(min(max(cores() // 2, 2), 4), config, encoders, yields=True)
        self._streams = WeakValueDictionary[str, _Stream]()

    def stop(self) -> None:
        self._short.stop()
        self._long.stop()

    async def answer(self, route: str, call: Call, grant: Grant) -> Reply:
        is_large = len(call.body) > SHORT_BYTES
        is_long = ROUTES[route].is_slow or is_large
        if ROUTES[route].writes:
            reply = await self._write(_Write(route, call, grant, is_long))
        elif route == "predict":
            reply = await self._predict(call, grant)
        else:
            reply = await self._run(
                is_long, grant, call.name, jobs.answer, route, call, roomy=not is_large
            )
        self.metrics.inputs.inc(reply.inputs)
        return reply

    async def streams(self, grant: Grant) -> Reply:
        return await self._run(False, grant, (grant.key_hash, "list"), jobs.streams, grant)

    async def _predict(self, call: Call, grant: Grant) -> Reply:
        found = await self._quick.answer(call)
        if found is Detour.UNSOLVED:
            stream = self._streams.setdefault(call.name, _Stream())
            async with stream.solving:  # so that requests which come together share a solve
                predictor = await asyncio.to_thread(self._store.cached, call.name)
                solved = predictor or await self._solved(call.name, grant)
            found = solved if isinstance(solved, Reply) else await self._quick.answer(call, solved)
        if isinstance(found, Reply):
            return found
        is_long = len(call.body) > SHORT_BYTES
        return await self._run(
            is_long, grant, call.name, jobs.answer, "predict", call, roomy=not is_long
        )

    async def _solved(self, name: str, grant: Grant) -> Predictor | Reply:
        self.metrics.loads.inc()
        found = await self._run(False, grant, name, jobs.solve, name, roomy=True)
        if isinstance(found, Reply):
            return found
        self._store.cache.put(name, *found)
        self.metrics.cache_bytes.set(self._store.cache.nbytes)
        return found[1]

    async def _write(self, write: _Write) -> Reply:
        """A stream's writes keep their order. Short ones that wait together share a save."""
        stream = self._streams.setdefault(write.call.name, _Stream())
        stream.writes.append(write)
        async with stream.writing:
            if write.reply is None:
                group = [stream.writes.pop(0)]
                while (
                    stream.writes and len(group) < MOST_SHARED and _share(write, stream.writes[0])
                ):
                    group.append(stream.writes.pop(0))
                await self._settle(group)
        assert write.reply is not None
        return write.reply

    async def _settle(self, group: list[_Write]) -> None:
        try:
            found = await self._apply(group)
        except Exception as error:
            found = Reply.of_error(error)
        # A quota or the memory refuses them all, though one may be the cause.
        is_unfair = isinstance(found, Reply) and found.status in (403, 413) and len(group) > 1
        for place, own in enumerate(group):
            if is_unfair:
                await self._settle([own])
            else:
                own.reply = found if isinstance(found, Reply) else found[place]

    async def _apply(self, group: list[_Write]) -> Any:
        first, quotas = group[0], []
        name, route = first.call.name, ROUTES[first.route]
        if not route.changes:
            self._store.cache.drop(name)
            self.metrics.cache_bytes.set(self._store.cache.nbytes)
            return await self._run(False, first.grant, name, jobs.answer, first.route, first.call)
        is_new = False
        if route.adds:
            quotas = [first.grant.quota, Quota(["*"], self.config.max_streams)]
            is_new = not await asyncio.to_thread(self._store.__contains__, name)
        # All the streams that one key creates take turns as if they were one.
        stream = (first.grant.key_hash, "new") if is_new and not first.is_long else name
        roomy = not (route.adds or first.is_long)
        calls = [(own.route, own.call) for own in group]
        return await self._run(
            first.is_long, first.grant, stream, jobs.write, calls, quotas, roomy=roomy
        )

    async def _run(
        self, is_long: bool, grant: Grant, stream: Any, *job: Any, roomy: bool = False
    ) -> Any:
        """The job's result, or the ``Reply`` for its error.

        A small request that adds nothing is ``roomy``: it gets twice the memory, so that whatever a
        stream could learn can also be predicted from and erased.
        """
        allowed = self.config.request_bytes * (1 + roomy)
        tenant = Tenant(grant.key_hash if len(self.config.grants) > 1 else None, stream)
        deadline = monotonic() + PATIENCE_SECONDS
        while monotonic() < deadline:
            kind, result = await (self._long if is_long else self._short).run(tenant, allowed, *job)
            if kind != jobs.BUSY:
                return result
            await asyncio.sleep(1)
        raise HttpError(503, "Another process is writing to this stream. Retry later.")


def _share(first: _Write, other: _Write) -> bool:
    routes = ROUTES[first.route], ROUTES[other.route]
    are_alike = first.grant == other.grant and routes[0].adds == routes[1].adds
    are_plain = all(route.changes and route.body is not bytes for route in routes)
    return are_alike and are_plain and not (first.is_long or other.is_long)
