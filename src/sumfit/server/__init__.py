"""The HTTP server: starting it, and the way of a request through it.

``App`` receives a request within the limits of ``transport.py``, finds its route, and makes it a
``Job`` without parsing its body. ``Scheduler.run`` then has ``reads`` or ``writes`` reply to it.
"""

import asyncio
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from urllib.parse import parse_qs, quote

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import TypeAdapter, ValidationError
from threadpoolctl import threadpool_limits

from sumfit.display import note
from sumfit.errors import SumfitError, parse_size
from sumfit.limits import MAX_REQUEST_BYTES
from sumfit.operations import OPERATIONS, READS, WRITES, Data
from sumfit.server import transport
from sumfit.server.config import Config, Encoders, Grant
from sumfit.server.jobs import Job
from sumfit.server.messages import BODIES, DOCS_PAGE, MAX_KEY_CHARS, ROUTES, openapi_description
from sumfit.server.scheduler import SHARED_METRICS_FOLDER, Scheduler
from sumfit.server.transport import Request
from sumfit.storage import is_database, notes_on_strays, place_at
from sumfit.storage.places import check_stream_name
from sumfit.sums import Settings
from sumfit.web import HttpError, Reply, is_loopback

_CONFIG_VARIABLE = "SUMFIT_SERVER_CONFIG"
_BOOLEAN = TypeAdapter(bool)
_UPLOADS = {name for name, operation in OPERATIONS.items() if operation.data is Data.MODEL}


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
    Encoders(config.backbones, config.device)
    if not (is_database(config.store) or Path(config.store).exists()):
        note(f"There is no folder {config.store}, so it is made, as an empty store.")
    for remark in notes_on_strays(place_at(config.store)):
        note(remark)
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
            http=transport.TimedProtocol,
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
        self._load = transport.Load(config)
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
        grant = transport.check_key(self._config.grants, request.headers)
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
