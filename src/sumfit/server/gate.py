"""What every request passes through: the key, the limits on size and load, errors and timing."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from io import BytesIO
from time import perf_counter

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sumfit.core.budget import format_size
from sumfit.limits import MAX_REQUEST_BYTES
from sumfit.server.access import grant_for
from sumfit.server.config import Config
from sumfit.server.metrics import Metrics
from sumfit.server.replies import HttpError, Reply

OPEN_PATHS = {"/health", "/docs", "/openapi.json"}

MOST_REQUESTS = {"stream": 256, "key": 1024, "server": 2048}
"""That are under way at once."""

MOST_BODIES = {"stream": 2, "key": 4, "server": 6}
"""The bytes of their bodies and replies, as a multiple of the largest that one may have."""

SMALL_BYTES = 2**15
"""A request may always hold this much, so that large ones never keep a small one out."""

SENT_BYTES = 2**18


class Load:
    """What the requests under way hold, by stream, by key and in all."""

    def __init__(self, largest: int) -> None:
        self._largest = largest
        self._requests, self._bytes = Counter[Hashable](), Counter[Hashable]()

    def check(self, owners: dict[str, Hashable], size: int) -> None:
        """Refuse a request that would hold this many more bytes."""
        for level, owner in owners.items():
            is_full = size and self._bytes[owner] + size > MOST_BODIES[level] * self._largest
            if is_full or self._requests[owner] > MOST_REQUESTS[level]:
                raise HttpError(
                    503 if level == "server" else 429,
                    f"This {level} has too much under way. Retry later, with less at once.",
                )

    def add(self, owners: dict[str, Hashable], requests: int, size: int) -> None:
        for counter, amount in [(self._requests, requests), (self._bytes, size)]:
            for owner in owners.values():
                counter[owner] += amount
                if not counter[owner]:
                    del counter[owner]


class Gate:
    """The key is checked before any of the body is read. The routes find it in ``scope``,
    with the body and a function that refuses a long reply when others wait to be read."""

    def __init__(self, app: ASGIApp, config: Config, metrics: Metrics) -> None:
        self.app, self.config, self.metrics = app, config, metrics
        self.load = Load(max(MAX_REQUEST_BYTES, config.budget_bytes))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start, status, held = perf_counter(), 0, 0
        owners: dict[str, Hashable] = {}

        def hold(size: int) -> None:
            nonlocal held
            self.load.add(owners, 0, size)
            held += size

        async def watched(message: Message) -> None:
            """A long reply goes in pieces, and counts as load until its client has taken it."""
            nonlocal status
            status, body = message.get("status", status), message.get("body", b"")
            if len(body) <= SENT_BYTES:
                return await send(message)
            hold(len(body))
            for at in range(0, len(body), SENT_BYTES):
                more = at + SENT_BYTES < len(body)
                await send({**message, "body": body[at : at + SENT_BYTES], "more_body": more})
            return None

        try:
            if scope["path"] not in OPEN_PATHS:
                headers = Headers(scope=scope)
                scope["grant"] = grant_for(self.config.grants, headers)
                owners = self._owners(scope)
                self.load.add(owners, 1, 0)
                self.load.check(owners, 0)
                scope["check_room"] = partial(self.load.check, owners, SMALL_BYTES)
                scope["body"] = await self._body(scope, headers, receive, owners, hold)
            await self.app(scope, receive, watched)
        except Exception as error:
            reply = Reply.of_error(error)
            if not status:
                await response(reply)(scope, receive, watched)
        finally:
            scope.pop("body", None)
            self.load.add(owners, -1, -held)
        route = scope.get("route_name") or getattr(scope.get("route"), "name", "none")
        self.metrics.requests.labels(route, status).observe(perf_counter() - start)
        return None

    async def _body(
        self,
        scope: Scope,
        headers: Headers,
        receive: Receive,
        owners: dict[str, Hashable],
        hold: Callable[[int], None],
    ) -> bytes:
        uploads = scope["path"].split("/")[3:] in (["merge"], ["model"])
        limit = self.config.budget_bytes if uploads else MAX_REQUEST_BYTES
        too_large = f"The request is over {format_size(limit)}. Send less at a time."
        if int(headers.get("content-length", 0)) > limit:
            raise HttpError(413, too_large)
        body, more = BytesIO(), True
        while more:
            message = await receive()
            if message["type"] != "http.request":
                raise HttpError(408, "The request was cut short. Send it again.")
            size, more = body.write(message.get("body", b"")), message.get("more_body", False)
            if body.tell() > limit:
                raise HttpError(413, too_large)
            if body.tell() > SMALL_BYTES:
                self.load.check(owners, size)
            hold(size)
        return body.getvalue()

    def _owners(self, scope: Scope) -> dict[str, Hashable]:
        """A stream's load is counted by key, so that no key can use up another's."""
        key, stream = scope["grant"].key_hash, tuple(scope["path"].split("/")[1:3])
        shared: dict[str, Hashable] = {"key": key} if len(self.config.grants) > 1 else {}
        return {"stream": (key, stream), **shared, "server": None}


def response(reply: Reply) -> Response:
    return Response(reply.body, reply.status, reply.headers, reply.media_type)
