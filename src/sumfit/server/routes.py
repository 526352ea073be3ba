"""The HTTP routes."""

import json
from contextlib import suppress
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST

from sumfit import __version__
from sumfit.errors import SumfitError
from sumfit.limits import MAX_REQUEST_CORRECTIONS
from sumfit.model import ageing, calibration, erasure, facts, monitoring, revisions
from sumfit.plaintext import printable
from sumfit.server import messages
from sumfit.server.gate import Gate
from sumfit.server.service import Config, Service, Write
from sumfit.store import KeyedRequest

Json = dict[str, Any]
_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


async def _reading(name: str, request: Request) -> str:
    request.scope["grant"].check(name, writes=False)
    return name


async def _writing(
    name: str,
    request: Request,
    idempotency_key: Annotated[
        str | None,
        Header(min_length=1, max_length=256, description="A retry with the same key counts once."),
    ] = None,
) -> Write:
    request.scope["grant"].check(name, writes=True)
    if idempotency_key is None:
        return Write(name, None)
    body = await request.body()
    with suppress(ValueError, RecursionError):  # a retry may order or space its JSON differently
        body = json.dumps(json.loads(body), sort_keys=True).encode()
    return Write(name, KeyedRequest(idempotency_key, request.scope["route"].name.encode() + body))


Name = Annotated[str, Depends(_reading)]
Writing = Annotated[Write, Depends(_writing)]


def create_app(config: Config) -> FastAPI:
    service = Service(config)
    # The gate checks keys. This is so that the docs page offers to send one.
    bearer = [Depends(HTTPBearer(auto_error=False))] if config.grants else []
    app = FastAPI(title="sumfit", version=__version__, redoc_url=None, dependencies=bearer)
    app.add_middleware(
        Gate, grants=config.grants, upload_bytes=service.budget, metrics=service.metrics
    )
    app.exception_handler(RequestValidationError)(_invalid)
    _add_reads(app, service)
    _add_writes(app, service)
    return app


def _add_reads(app: FastAPI, service: Service) -> None:
    store = service.store

    @app.post("/streams/{name}/predict", response_model=messages.Predictions)
    async def predict(name: Name, body: messages.Predict) -> Response:
        """Label inputs."""
        return JSONResponse(await service.predict(name, body))

    @app.post("/streams/{name}/evaluate")
    async def evaluate(name: Name, body: messages.Evaluate) -> Json:
        """Measure accuracy on labelled inputs, without learning them."""
        return await service.evaluate(name, body)

    @app.get("/streams")
    def streams(request: Request) -> Json:
        """The streams that this key may read."""
        return {"streams": list(filter(request.scope["grant"].covers, store))}

    @app.get("/streams/{name}")
    async def info(name: Name) -> Json:
        """Rows, classes, settings and digest."""
        return await service.in_turn("load", name, lambda: store.info(name))

    @app.get("/streams/{name}/labels")
    async def labels(name: Name) -> Json:
        """Each label's rows, and the labels that are retired."""
        return await service.in_turn("load", name, lambda: facts.outline(store.model(name)))

    @app.get("/streams/{name}/tasks")
    async def tasks(name: Name) -> Json:
        """Each task's rows, share of the weight and width, and how tasks fade and expire."""
        return await service.in_turn("load", name, lambda: facts.task_facts(store.model(name)))

    @app.get("/streams/{name}/history")
    async def history(name: Name) -> Json:
        """How each task's rows were answered before they were learned, and which classes moved."""
        found = await service.in_turn("load", name, lambda: monitoring.history(store.model(name)))
        return {"history": found}

    @app.get("/streams/{name}/model", response_class=Response, responses={200: {"content": _BYTES}})
    async def download(name: Name) -> Response:
        """The stream's model file."""
        data = await service.in_turn("load", name, lambda: store.read(name))
        return Response(data, media_type="application/octet-stream")

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    def metrics() -> Response:
        """For Prometheus."""
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)


def _add_writes(app: FastAPI, service: Service) -> None:
    @app.post("/streams/{name}/learn")
    async def learn(write: Writing, body: messages.Learn) -> Json:
        """Learn labelled inputs, creating the stream if it is new."""
        return await service.learn(write, body)

    @app.post("/streams/{name}/describe")
    async def describe(write: Writing, body: messages.Describe) -> Json:
        """Say in words what classes are, creating the stream if it is new."""
        return await service.describe(write, body)

    @app.post("/streams/{name}/forget")
    async def forget(write: Writing, body: messages.Forget) -> Json:
        """Unlearn inputs, as if they had never been seen."""
        return await service.change_rows(write, body, erasure.forget, force=body.force)

    @app.post("/streams/{name}/erase")
    async def erase(write: Writing, body: messages.Inputs) -> Json:
        """Remove every copy and correction of these inputs. `erased` says how many there were."""
        return await service.change_rows(write, body, erasure.erase)

    @app.post("/streams/{name}/correct")
    async def correct(write: Writing, body: messages.Correct) -> Json:
        """Make the stream give these labels for these inputs, or undo that."""
        if len(body.inputs) > MAX_REQUEST_CORRECTIONS:
            raise SumfitError(f"Send at most {MAX_REQUEST_CORRECTIONS} corrections at a time.")
        act = revisions.undo_correction if body.undo else revisions.correct
        return await service.change_rows(write, body, act)

    @app.post("/streams/{name}/calibrate")
    async def calibrate(write: Writing, body: messages.Calibrate) -> Json:
        """Tune confidence, sets and abstention on in-scope inputs that were not learned."""
        return await service.change_rows(write, body, calibration.calibrate)

    @app.post("/streams/{name}/labels/rename")
    async def rename_label(write: Writing, body: messages.Rename) -> Json:
        """Give a label another name."""
        return await service.change(write, lambda m: revisions.rename_label(m, body.old, body.new))

    @app.post("/streams/{name}/labels/merge")
    async def merge_labels(write: Writing, body: messages.MergeLabels) -> Json:
        """Make several labels one."""
        return await service.change(
            write, lambda m: revisions.merge_labels(m, body.labels, body.into)
        )

    @app.post("/streams/{name}/labels/retire")
    async def retire_labels(write: Writing, body: messages.Retire) -> Json:
        """Stop predicting labels. `erased` says whether their rows are gone too."""
        done = await service.change(write, lambda m: revisions.retire_labels(m, body.labels))
        kept = set(map(str, [*done["classes"], *done["retired"]]))  # a replay has no facts
        return {"erased": kept.isdisjoint(map(str, body.labels))} | done

    @app.post("/streams/{name}/labels/prior")
    async def set_prior(write: Writing, body: messages.Prior) -> Json:
        """Choose how likely each class is before the input is seen."""
        return await service.change(write, lambda m: calibration.set_prior(m, body.prior))

    @app.post("/streams/{name}/tasks/remove")
    async def remove_task(write: Writing, body: messages.RemoveTask) -> Json:
        """Roll a task back, as if it had never been learned."""
        return await service.change(write, lambda m: erasure.remove_task(m, body.task))

    @app.post("/streams/{name}/tasks/prefer")
    async def set_preferences(write: Writing, body: messages.Preferences) -> Json:
        """Weigh the tasks anew."""
        return await service.change(write, lambda m: ageing.set_preferences(m, body.preferences))

    @app.post("/streams/{name}/tasks/set")
    async def set_rules(write: Writing, body: messages.Rules) -> Json:
        """Say how tasks begin, fade and expire."""
        return await service.change(write, lambda m: ageing.set_rules(m, body.applied_to(m.rules)))

    @app.post("/streams/{name}/merge", openapi_extra={"requestBody": {"content": _BYTES}})
    async def merge(write: Writing, request: Request, force: bool = False) -> Json:
        """Add the model file in the body, creating the stream if it is new."""
        return await service.merge(write, await request.body(), force)

    @app.delete("/streams/{name}")
    async def delete(name: Name, request: Request) -> Json:
        """Remove the stream, leaving no copy. A second delete finds nothing, and gives 404."""
        request.scope["grant"].check(name, writes=True)
        await service.in_turn("write", name, lambda: service.store.delete(name))
        return {"deleted": name}


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    """Say where the body is wrong without repeating it."""
    faults = sorted(error.errors()[:100], key=lambda fault: -len(fault["loc"]))[:3]
    found = "; ".join(f"{'.'.join(map(str, f['loc']))[:120]}: {f['msg']}" for f in faults)
    detail = f"{found}. Send application/json, as /docs describes."
    return JSONResponse({"detail": printable(detail)}, 422)
