"""What every request passes through: the key, the size limit, errors and timing."""

import errno
import logging
import traceback
from collections.abc import Sequence
from time import perf_counter

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sumfit.core.budget import format_size
from sumfit.errors import KeyReusedError, NoStreamError, SumfitError
from sumfit.limits import MAX_REQUEST_BYTES
from sumfit.plaintext import printable
from sumfit.server.access import Grant, HttpError, grant_for
from sumfit.server.service import Metrics

OPEN_PATHS = {"/health", "/docs", "/openapi.json"}
log = logging.getLogger("uvicorn.error")


class Gate:
    """The key is checked before any of the body is read."""

    def __init__(
        self, app: ASGIApp, grants: Sequence[Grant], upload_bytes: int, metrics: Metrics
    ) -> None:
        self.app, self.grants, self.upload_bytes, self.metrics = app, grants, upload_bytes, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start, status = perf_counter(), 0

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            headers = Headers(scope=scope)
            if scope["path"] not in OPEN_PATHS:
                scope["grant"] = grant_for(self.grants, headers)
                receive = await self._buffered(scope, headers, receive)
            await self.app(scope, receive, watched)
        except Exception as error:
            failure = _as_http(error)
            if not status:
                extra = {"WWW-Authenticate": "Bearer"} if failure.status == 401 else None
                reply = JSONResponse({"detail": printable(failure)}, failure.status, extra)
                await reply(scope, receive, watched)
        route = getattr(scope.get("route"), "name", "none")
        self.metrics.requests.labels(route, status).observe(perf_counter() - start)
        return None

    async def _buffered(self, scope: Scope, headers: Headers, receive: Receive) -> Receive:
        uploads = scope["path"].split("/")[3:] == ["merge"]
        limit = self.upload_bytes if uploads else MAX_REQUEST_BYTES
        too_large = HttpError(
            413, f"The request is over {format_size(limit)}. Send less at a time."
        )
        if int(headers.get("content-length", 0)) > limit:
            raise too_large
        body, more = bytearray(), True
        while more:
            message = await receive()
            if message["type"] != "http.request":
                raise HttpError(400, "The request was cut short. Send it again.")
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > limit:
                raise too_large
        pending = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return pending.pop() if pending else await receive()

        return replay


def _as_http(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, SumfitError):
        return HttpError(
            {NoStreamError: 404, KeyReusedError: 409}.get(type(error), 422), str(error)
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        log.error("A write failed: the disk is full.")
        return HttpError(
            507, "The server's disk is full, and the stream is unchanged. Retry later."
        )
    # The type and the frames only, since an exception's message may quote an input.
    log.error("%s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return HttpError(500, "The server failed. Its log says where.")
