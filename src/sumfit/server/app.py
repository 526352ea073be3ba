"""The web application: from a request to a call of the service. It never parses a body."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import TypeAdapter, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from sumfit.errors import SumfitError
from sumfit.server.config import Config
from sumfit.server.gate import SENT_BYTES, Gate, response
from sumfit.server.handlers import Call
from sumfit.server.openapi import DOCS_PAGE, MOST_KEY_CHARS, description
from sumfit.server.routes import ROUTES
from sumfit.server.service import Service
from sumfit.storage.places import file_name

_BOOLEAN = TypeAdapter(bool)


def create_app(config: Config) -> Starlette:
    service, described = Service(config), description(bool(config.grants))

    def endpoint(names: dict[str, str]) -> Callable[[Request], Awaitable[Response]]:
        """For one path, given the route of each method."""

        async def answer(request: Request) -> Response:
            name = request.scope["route_name"] = names[request.method.replace("HEAD", "GET")]
            reply = await service.answer(name, _call(name, request), request.scope["grant"])
            if len(reply.body) > SENT_BYTES and not ROUTES[name].writes:
                request.scope["check_room"]()
            return response(reply)

        return answer

    async def streams(request: Request) -> Response:
        return response(await service.streams(request.scope["grant"]))

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    def metrics(request: Request) -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        try:
            yield
        finally:
            service.stop()

    by_path: dict[str, dict[str, str]] = {}
    for name, route in ROUTES.items():
        by_path.setdefault(f"/streams/{{name}}{route.path}", {})[route.method] = name
    routes = [Route(path, endpoint(own), methods=list(own)) for path, own in by_path.items()]
    routes += [
        Route("/streams", streams),
        Route("/health", health),
        Route("/metrics", metrics),
        Route("/docs", lambda _: HTMLResponse(DOCS_PAGE), name="docs"),
        Route("/openapi.json", lambda _: JSONResponse(described), name="openapi"),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(Gate, config, service.metrics)],
        exception_handlers={HTTPException: _no_such_route},
        lifespan=lifespan,
    )


def _call(route: str, request: Request) -> Call:
    name, key = request.path_params["name"], request.headers.get("idempotency-key")
    request.scope["grant"].check(name, ROUTES[route].writes)
    file_name(name)
    if ROUTES[route].changes and key is not None and not 0 < len(key) <= MOST_KEY_CHARS:
        raise SumfitError(f"Give an idempotency key of 1 to {MOST_KEY_CHARS} characters.")
    media_type = request.headers.get("content-type", "json").partition(";")[0]
    if ROUTES[route].body not in (None, bytes) and not media_type.strip().lower().endswith("json"):
        raise SumfitError("The body is not marked as JSON. Send it as application/json.")
    try:
        force = all(
            [*map(_BOOLEAN.validate_python, request.query_params.getlist("force") or ["no"])]
        )
    except ValidationError:
        raise SumfitError("Give force as true or false.") from None
    return Call(name, request.scope["body"], key, force)


async def _no_such_route(request: Request, error: Any) -> Response:
    return JSONResponse(
        {"detail": f"{error.detail}. /docs lists the routes."}, error.status_code, error.headers
    )
