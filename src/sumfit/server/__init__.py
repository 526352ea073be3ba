"""The HTTP server: starting it, and the way of a request through it.

``App`` receives a request within the limits of its ``Load``, finds its route, and makes it a
``Job`` without parsing its body. ``Scheduler.run`` then has a function of ``jobs`` reply to it.
"""

import asyncio
import hmac
import json
import os
import sys
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from urllib.parse import parse_qs, quote

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import TypeAdapter, ValidationError
from threadpoolctl import threadpool_limits
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sumfit.display import note
from sumfit.errors import SumfitError, format_size, parse_size
from sumfit.limits import MAX_REQUEST_BYTES
from sumfit.operations import OPERATIONS, READS, WRITES, Data
from sumfit.server.config import Config, Encoders, Grant, hash_of_key
from sumfit.server.jobs import Job
from sumfit.server.messages import BODIES, DOCS_PAGE, MAX_KEY_CHARS, ROUTES, openapi_description
from sumfit.server.scheduler import SHARED_METRICS_FOLDER, Scheduler
from sumfit.storage import is_database, notes_on_strays, place_at
from sumfit.storage.places import check_stream_name
from sumfit.sums import Settings
from sumfit.web import HttpError, Reply, check_local_request, is_loopback

MAX_REQUESTS = {"stream": 256, "key": 1024, "server": 2048}
"""How many requests may be under way at once."""
MAX_BODIES = {"stream": 2, "key": 4, "server": 6}
"""How many bytes their bodies and replies may hold, as a multiple of the largest body allowed."""
SMALL_BYTES = 2**15
"""A request may always hold this much, so that large ones never keep a small one out."""
PIECE_BYTES = 2**18
"""A longer reply is sent in pieces, and counts as load until its client has taken it."""
MIN_BYTES_A_SECOND = 2**15
"""Each of this many bytes that a client sends earns it one more second to send the rest."""

_CONFIG_VARIABLE = "SUMFIT_SERVER_CONFIG"
_BOOLEAN = TypeAdapter(bool)
_UPLOADS = {name for name, operation in OPERATIONS.items() if operation.data is Data.MODEL}


def check_key(grants: Sequence[Grant], headers: Mapping[str, str]) -> Grant:
    """Return what a request's API key allows, or raise. A server with no keys allows all."""
    if not grants:
        check_local_request(headers)
        return Grant("")
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
    given_hash = hash_of_key(given)
    for grant in grants:
        if hmac.compare_digest(grant.key_hash, given_hash):
            return grant
    raise HttpError(401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")


class Load:
    """The requests under way and the bytes that they hold, for each stream, each key and in all."""

    def __init__(self, config: Config) -> None:
        self.largest_body = max(MAX_REQUEST_BYTES, config.budget_bytes)
        self.has_several_keys = len(config.grants) > 1
        self.requests, self.bytes = Counter[Hashable](), Counter[Hashable]()


class Request:
    """One request, which counts in the server's load from ``admit`` until ``release``."""

    def __init__(self, scope: dict[str, Any], receive: Any, send: Any, load: Load) -> None:
        self.method, self.path = scope["method"], scope["path"]
        self.query = scope["query_string"].decode("latin-1")
        self.headers = {  # reversed, so that the first of two with one name counts
            name.decode("latin-1"): value.decode("latin-1")
            for name, value in reversed(scope["headers"])
        }
        self.route = "none"
        self._receive, self._send, self._load = receive, send, load
        self._accounts: dict[str, Hashable] = {}
        self._held_bytes = 0

    def admit(self, grant: Grant, stream: str) -> None:
        """Count it for its stream, its key and the server. Raise if any has too many under way."""
        # A stream's load is counted by key, so that no key can use up another's.
        self._accounts["stream"] = grant.key_hash, stream or self.path
        if self._load.has_several_keys:
            self._accounts["key"] = grant.key_hash
        self._accounts["server"] = None
        self._load.requests.update(self._accounts.values())
        self._check_load(0)

    def choose_route(self, routes: Mapping[str, str]) -> str:
        """Set and return the ``route`` for its HTTP method. Raise if its path has none for that."""
        if not routes:
            raise HttpError(404, "Not Found. /docs lists the routes.")
        if (route := routes.get("GET" if self.method == "HEAD" else self.method)) is None:
            allowed = ", ".join([*routes, "HEAD"] if "GET" in routes else routes)
            raise HttpError(405, "Method Not Allowed. /docs lists the routes.", allow=allowed)
        self.route = route
        return route

    async def read_body(self, limit: int) -> bytes:
        """Receive the body. Raise as soon as it passes ``limit`` bytes, or there is no room."""
        if int(self.headers.get("content-length", 0)) > limit:
            raise _too_large(limit)
        body, more = BytesIO(), True
        while more:
            message = await self._receive()
            if message["type"] != "http.request":
                raise HttpError(408, "The request was cut short. Send it again.")
            size, more = body.write(message.get("body", b"")), message.get("more_body", False)
            if body.tell() > limit:
                raise _too_large(limit)
            if body.tell() > SMALL_BYTES:
                self._check_load(size)
            self._hold(size)
        return body.getvalue()

    def check_room_for(self, reply: Reply) -> None:
        """Raise if a reply is long, and too many other bytes are waiting to be read."""
        if len(reply.body) > PIECE_BYTES:
            self._check_load(SMALL_BYTES)

    async def send(self, reply: Reply) -> None:
        """Send the reply, no faster than the client reads it."""
        size = len(reply.body)
        headers = {**reply.headers, "content-length": str(size), "content-type": reply.media_type}
        encoded = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
        if size > PIECE_BYTES:
            self._hold(size)
        head = {"type": "http.response.start", "status": reply.status, "headers": encoded}
        await self._send(head)
        for start in range(0, max(size, 1), PIECE_BYTES):
            piece, more = reply.body[start : start + PIECE_BYTES], start + PIECE_BYTES < size
            await self._send({"type": "http.response.body", "body": piece, "more_body": more})

    def release(self) -> None:
        """Take it and all its bytes out of the server's load."""
        for account in self._accounts.values():
            self._load.requests[account] -= 1
            self._load.bytes[account] -= self._held_bytes
            if not self._load.requests[account]:
                del self._load.requests[account], self._load.bytes[account]

    def _hold(self, size: int) -> None:
        """Add bytes that it keeps in memory to the server's load."""
        self._held_bytes += size
        for account in self._accounts.values():
            self._load.bytes[account] += size

    def _check_load(self, size: int) -> None:
        """Raise if its stream, key or server has too many requests, or no room for more bytes."""
        for level, account in self._accounts.items():
            room = MAX_BODIES[level] * self._load.largest_body - self._load.bytes[account]
            is_alone = self._load.bytes[account] == self._held_bytes  # as a model with receipts is
            lacks_room = size and size > room and not is_alone
            if lacks_room or self._load.requests[account] > MAX_REQUESTS[level]:
                raise HttpError(
                    503 if level == "server" else 429,
                    f"This {level} has too much under way. Retry later, with less at once.",
                )


def _too_large(limit: int) -> HttpError:
    """Return the error for a body of more than ``limit`` bytes."""
    return HttpError(413, f"The request is over {format_size(limit)}. Send less at a time.")


class TimedProtocol(HttpToolsProtocol):
    """A connection that cuts off a client which sends or reads too slowly, as Uvicorn's does not.

    A client may stall for as long as Uvicorn's ``timeout_graceful_shutdown``.
    """

    _read_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None
    _deadline: float | None = None
    """When the request that is being received must be complete, if there is one."""

    @property
    def _patience(self) -> float:
        """Return how many seconds a client may stall."""
        return self.config.timeout_graceful_shutdown or 0

    def connection_made(self, transport: Any) -> None:
        """Start the clock, so that a client which sends nothing is cut off too."""
        super().connection_made(transport)
        self._start_clock()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._read_timer, self._write_timer)):
            timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: Any) -> None:
        """Start the clock for a new request, or move the deadline by what these bytes earn."""
        if self._deadline is None:
            self._start_clock()
        else:
            latest = self.loop.time() + self._patience
            self._deadline = min(self._deadline + len(data) / MIN_BYTES_A_SECOND, latest)
        super().data_received(data)

    def on_message_complete(self) -> None:
        """Stop the clock, since the whole request has come."""
        self._deadline = None
        super().on_message_complete()

    def pause_writing(self) -> None:
        """Set a timer to cut off a client that has stopped reading its reply."""
        self._write_timer = self.loop.call_later(self._patience, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        """Cancel the timer of ``pause_writing``, since the client is reading again."""
        if self._write_timer:
            self._write_timer.cancel()
        super().resume_writing()

    def _start_clock(self) -> None:
        """Set the deadline for a request, and a timer to check it if none is running."""
        self._deadline = self.loop.time() + self._patience
        if not self._read_timer:
            self._read_timer = self.loop.call_later(self._patience, self._check_deadline)

    def _check_deadline(self) -> None:
        """Cut the client off if its deadline has passed. If that has moved, check again then."""
        self._read_timer = None
        if self._deadline is None:
            return
        if (left := self._deadline - self.loop.time()) > 0:
            self._read_timer = self.loop.call_later(left + 0.01, self._check_deadline)
            return
        if self.cycle and not self.cycle.response_started:
            body = Reply.of({"detail": "The request was sent too slowly. Send it again."}).body
            head = b"HTTP/1.1 408 Request Timeout\r\nContent-Type: application/json\r\n"
            self.transport.write(b"%sContent-Length: %d\r\n\r\n%s" % (head, len(body), body))
        self.transport.abort()


def serve(config: Config, host: str, port: int, workers: int) -> None:
    """Run ``workers`` copies of the server until a signal. Raise if it would be open to all."""
    if not config.grants and not is_loopback(host):
        raise SumfitError(
            f"Listening on {host or 'every address'} needs an API key, since other machines could "
            "connect. Set SUMFIT_API_KEY or give --keys, or leave --host out."
        )
    # A mistake is reported once, before any copy starts.
    Settings.of(config.memory, budget=config.budget)
    for size in (config.cache, config.request_bytes):
        parse_size(size)
    if not (is_database(config.store) or Path(config.store).exists()):
        note(f"There is no folder {config.store}, so it is made, as an empty store.")
    for remark in notes_on_strays(place_at(config.store)):
        note(remark)
    Encoders(config.backbones, config.device)
    os.environ[_CONFIG_VARIABLE] = json.dumps(asdict(config))
    with TemporaryDirectory(prefix="sumfit-metrics-") as folder:
        if workers > 1:
            os.environ[SHARED_METRICS_FOLDER] = folder
        uvicorn.run(
            f"{__name__}:start_app",
            factory=True,
            host=host,
            port=port,
            workers=workers,
            access_log=False,  # it would hold stream names, and whatever a client put in a query
            http=TimedProtocol,
            ws="none",
            timeout_graceful_shutdown=config.timeout,
        )


def start_app() -> "App":
    """Start one copy of the server, with the settings that ``serve`` left in the environment."""
    # Requests are the parallel work here, and idle BLAS threads would spin against the encoder.
    threadpool_limits(1, "blas")
    sys.setswitchinterval(0.001)  # so that no thread keeps the event loop waiting for long
    saved = json.loads(os.environ[_CONFIG_VARIABLE])
    return App(Config(**saved | {"grants": [Grant(**grant) for grant in saved["grants"]]}))


class App:
    """The ASGI application."""

    def __init__(self, config: Config) -> None:
        self._config, self._scheduler = config, Scheduler(config)
        self._load = Load(config)
        self._open_pages = {
            "health": Reply.of({"status": "ok"}),
            "docs": Reply(DOCS_PAGE, media_type="text/html; charset=utf-8"),
            "openapi": Reply.of(openapi_description(bool(config.grants))),
        }

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        """Answer one request, and record how long that took."""
        if scope["type"] == "lifespan":
            await self._run_until_shutdown(receive, send)
            return
        start, request = perf_counter(), Request(scope, receive, send, self._load)
        try:
            try:
                reply = await self._answer(request)
            except Exception as error:
                reply = Reply.of_error(error)
            await request.send(reply)
        finally:
            request.release()
        timings = self._scheduler.metrics.requests.labels(request.route, reply.status)
        timings.observe(perf_counter() - start)

    async def _answer(self, request: Request) -> Reply:
        """Return the reply to a request. Its key is checked before any of its body is read."""
        stream, routes = _routes_at(request.path)
        if routes.get("GET") in self._open_pages:
            return self._open_pages[request.choose_route(routes)]
        grant = check_key(self._config.grants, request.headers)
        request.admit(grant, stream)
        is_upload = not _UPLOADS.isdisjoint(routes.values())
        limit = self._config.upload_bytes if is_upload else MAX_REQUEST_BYTES
        body = await request.read_body(limit)
        if not routes and _routes_at(path := request.path.rstrip("/"))[1]:
            location = f"{quote(path)}?{request.query}".removesuffix("?")
            return Reply(b"", 307, headers={"location": location})
        route = request.choose_route(routes)
        if route == "metrics":
            text = await asyncio.to_thread(self._scheduler.metrics.text)
            return Reply(text, media_type=CONTENT_TYPE_LATEST)
        if route == "streams":
            return await self._scheduler.run(Job(route, READS, grant))
        job = _checked_job(request, grant, stream, body)
        reply = await self._scheduler.run(job)
        if READS in job.access:  # a write has counted by now, so its reply is never refused
            request.check_room_for(reply)
        return reply

    async def _run_until_shutdown(self, receive: Any, send: Any) -> None:
        """Follow ASGI's lifespan protocol, and stop the worker processes at its end."""
        try:
            await receive()
            await send({"type": "lifespan.startup.complete"})
            await receive()
        finally:
            self._scheduler.stop()
        await send({"type": "lifespan.shutdown.complete"})


def _routes_at(path: str) -> tuple[str, dict[str, str]]:
    """Return the stream that a path names, or "", and the path's routes by HTTP method."""
    stream, slash, rest = path.removeprefix("/streams/").partition("/")
    if stream and path.startswith("/streams/"):
        return stream, ROUTES.get(f"/streams/{{name}}{slash}{rest}", {})
    return "", ROUTES.get(path, {})


def _checked_job(request: Request, grant: Grant, stream: str, body: bytes) -> Job:
    """Return the job for a request about a stream. Raise if it is forbidden or badly framed."""
    access, key = OPERATIONS[request.route].access, request.headers.get("idempotency-key")
    if not grant.covers(stream):
        raise HttpError(403, "This key is not for that stream. Use one that is.")
    if grant.read_only and READS not in access:
        raise HttpError(403, "This key may only read. Use one that may write.")
    if request.route == "download" and not grant.download:
        raise HttpError(403, "This key may not download models. Use one with download = true.")
    check_stream_name(stream)
    if WRITES in access and key is not None and not 0 < len(key) <= MAX_KEY_CHARS:
        raise SumfitError(f"Give an idempotency key of 1 to {MAX_KEY_CHARS} characters.")
    media_type = request.headers.get("content-type", "json").partition(";")[0]
    if request.route in BODIES and not media_type.strip().lower().endswith("json"):
        raise SumfitError("The body is not marked as JSON. Send it as application/json.")
    given = parse_qs(request.query, keep_blank_values=True).get("force", [False])
    try:
        forces = [_BOOLEAN.validate_python(value) for value in given]
    except ValidationError:
        raise SumfitError("Give force as true or false.") from None
    return Job(request.route, access, grant, stream, body, key, all(forces))
