"""The API's description, made from the routes and their messages, and the page that shows it."""

from typing import Any

from pydantic.json_schema import models_json_schema

from sumfit import __version__
from sumfit.server import messages
from sumfit.server.replies import STATUSES
from sumfit.server.routes import ROUTES, Route

MOST_KEY_CHARS = 256

DOCS_PAGE = """<!doctype html>
<title>sumfit</title>
<link rel="stylesheet" href="https://cdn.jsdelivr.net/npm/swagger-ui-dist@5/swagger-ui.css">
<div id="api"></div>
<script src="https://cdn.jsdelivr.net/npm/swagger-ui-dist@5/swagger-ui-bundle.js"></script>
<script>SwaggerUIBundle({url: "openapi.json", dom_id: "#api"})</script>
"""

_OBJECT = {"application/json": {"schema": {"type": "object"}}}
_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


def description(has_keys: bool) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {
        "/streams": {"get": _operation("streams", "The streams that this key may read.", _OBJECT)},
        "/metrics": {"get": _operation("metrics", "For Prometheus.", {"text/plain": {}})},
        "/health": {"get": _operation("health", "Whether it runs.", _OBJECT) | {"security": []}},
    }
    for name, route in ROUTES.items():
        own = paths.setdefault(f"/streams/{{name}}{route.path}", {})
        own[route.method.lower()] = _stream_operation(name, route)
    bodies: list[Any] = [route.body for route in ROUTES.values() if route.body not in (None, bytes)]
    models = [*dict.fromkeys(bodies), messages.Predictions, messages.Changed, messages.Problem]
    schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )[1]["$defs"]
    return {
        "openapi": "3.1.0",
        "info": {"title": "sumfit", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}] if has_keys else [],
    }


def _stream_operation(name: str, route: Route) -> dict[str, Any]:
    results = {"predict": _json(messages.Predictions), "download": _BYTES}
    result = _json(messages.Changed) if route.changes else results.get(name, _OBJECT)
    text = {"type": "string", "minLength": 1}
    parameters: list[Any] = [{"name": "name", "in": "path", "required": True, "schema": text}]
    if route.changes:
        key = {
            "name": "Idempotency-Key",
            "in": "header",
            "schema": text | {"maxLength": MOST_KEY_CHARS},
        }
        parameters.append(key | {"description": "A retry with the same key counts once."})
    if name == "merge":
        parameters.append({"name": "force", "in": "query", "schema": {"type": "boolean"}})
    found = _operation(name, route.about, result) | {"parameters": parameters}
    if route.body:
        content = _BYTES if route.body is bytes else _json(route.body)
        found["requestBody"] = {"required": True, "content": content}
    return found


def _operation(name: str, about: str, result: dict[str, Any]) -> dict[str, Any]:
    errors = {
        str(status): {"description": meaning, "content": _json(messages.Problem)}
        for status, meaning in STATUSES.items()
    }
    responses = {"200": {"description": "Done.", "content": result}}
    return {"operationId": name, "summary": about, "responses": responses | errors}


def _json(model: type) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}}}
