"""The HTTP API, made from the table of operations: its routes, their bodies, and its description.

The docstring of a pydantic model would show in the description, so most here have none.
"""

import base64
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import models_json_schema

from sumfit import __version__, limits
from sumfit.data import Examples, Reading
from sumfit.data.arguments import records_of
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import IMAGE, TEXT, VECTOR, is_unicode
from sumfit.encoders.origins import MAX_NAME_BYTES
from sumfit.errors import SumfitError
from sumfit.limits import MAX_REQUEST_CELLS, MAX_REQUEST_COLUMNS, MAX_REQUEST_PIXELS
from sumfit.model.tasks import tasks_of
from sumfit.operations import LIST_LIMITS, OPERATIONS, WRITES, AnyModel, Data
from sumfit.operations import JsonLabel as Label
from sumfit.pareto.model import ParetoModel

MAX_KEY_CHARS = 256
"""The length of the longest idempotency key."""

ROUTES = {
    "/streams": {"GET": "streams"},
    "/metrics": {"GET": "metrics"},
    "/health": {"GET": "health"},
    "/docs": {"GET": "docs"},
    "/openapi.json": {"GET": "openapi"},
}
"""The name of each route, by path and then by HTTP method. The table of operations adds its own."""

for _name, _operation in OPERATIONS.items():
    if _operation.route:
        _method, _, _path = _operation.route.partition(" ")
        ROUTES.setdefault(f"/streams/{{name}}{_path}", {})[_method] = _name


# Requests


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Return the message in a body. A refusal says where that is wrong, without quoting it."""
        try:
            given = json.loads(body)
        except (ValueError, RecursionError) as error:
            place = f" at character {error.pos:,}" if hasattr(error, "pos") else ""
            raise SumfitError(f"The body is not valid JSON{place}. Correct it.") from None
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            faults = error.errors(include_url=False, include_context=False, include_input=False)
        # Of the ways to read a field, the one that got furthest is likely the one that was meant.
        fault = max(faults, key=lambda found: (len(found["loc"]), found["type"] != "list_type"))
        steps = [step for step in fault["loc"] if not _is_type_name(step)]
        place = ".".join(map(str, ["body", *steps]))[:120]
        rule = _ITEM_RULES.get(str(steps[0])) if len(steps) > 1 else None
        raise SumfitError(f"{place}: {rule or fault['msg']}. /docs describes every body.")

    def values_given(self, names: Iterable[str]) -> dict[str, Any]:
        """Return the values of those named fields that the request did not leave out."""
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}


_ITEM_RULES = {
    "labels": "A label is a text, a whole number or a Boolean, and is never null",
    "inputs": f"Inputs are all texts, all lists of 1 to {MAX_REQUEST_COLUMNS:,} numbers, or all "
    "records whose values are texts, numbers, Booleans or null",
}


def _is_type_name(step: str | int) -> bool:
    """Return whether a step of a fault's place only names a member of a union, and no field."""
    return step in ("str", "int", "bool", "float") or "[" in str(step)


T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
Rows = Annotated[list[T], Field(**LIST_LIMITS)]
Vector = Annotated[Items[float | None], Field(min_length=1, max_length=MAX_REQUEST_COLUMNS)]
Fields = Annotated[
    dict[str, str | bool | int | float | None], Field(min_length=1, max_length=MAX_REQUEST_COLUMNS)
]


class Inputs(Message):
    inputs: Rows[str] | Rows[Vector] | Rows[Fields] = Field(
        description='All texts, vectors, records of named values, or images as {"image": BASE64}.',
    )
    encoder: str | None = Field(
        None,
        min_length=1,
        max_length=MAX_NAME_BYTES // 4,
        description="For vectors, what made them. A new stream records it, and refuses any other.",
    )

    def examples(self, reading: Reading) -> Examples:
        """Return the rows, with any labels and tasks. A string is never a path or an address."""
        labels, ids = getattr(self, "labels", None), getattr(self, "ids", None)
        tasks = tasks_of(getattr(self, "task", None), len(self.inputs))
        examples = _examples_of(self.inputs, reading)
        examples = replace(examples, labels=labels, tasks=tasks, typed=False)
        examples = examples if labels is None else replace(examples, ids=ids)
        if (targets := getattr(self, "targets", None)) is not None:
            if len(targets) != len(examples) or len({np.shape(row) for row in targets}) > 1:
                raise SumfitError("body.targets: Give each input one number, or each as many.")
            examples = replace(examples, values=np.array(targets, float))
        if self.encoder is not None:
            if examples.kind is not VECTOR or not is_unicode(self.encoder):
                raise SumfitError("body.encoder: Only vectors name an encoder, in valid Unicode.")
            examples = replace(examples, encoder=Encoder.of_vectors(self.encoder))
        examples.check()
        return examples


class OptionalInputs(Inputs):
    inputs: Rows[str] | Rows[Vector] | Rows[Fields] | None = None  # type: ignore[assignment]


class Sample(Inputs):
    labels: Rows[Label] | None = None


class Labelled(Inputs):
    labels: Rows[Label | Items[Label]]


class Tasks(Message):
    task: str | int | Rows[str | int] | None = Field(
        None, description="One for all the inputs, or one each. An ISO time stands for its period."
    )


class InTask(Labelled, Tasks):
    pass


class Answered(Inputs):
    labels: Rows[Label | Items[Label]] | None = None
    targets: Rows[float] | Rows[Rows[float]] | None = Field(
        None, description="In place of labels, the numbers that a regression is to predict."
    )

    def check_answers(self, model: AnyModel) -> None:
        """Raise unless the body has either labels or targets, whichever the model predicts."""
        is_regression = isinstance(model, ParetoModel) and not model.settings.classifies
        wanted, other = ("targets", "labels") if is_regression else ("labels", "targets")
        if getattr(self, other) is not None:
            raise SumfitError(f"body.{other}: This stream takes {wanted}. Give those alone.")
        if getattr(self, wanted) is None:
            raise SumfitError(f"body.{wanted}: Field required. /docs describes every body.")


_BASES = {
    Data.NONE: Message,
    Data.INPUTS: Inputs,
    Data.INPUTS_OR_NONE: OptionalInputs,
    Data.SAMPLE: Sample,
    Data.LABELLED: Labelled,
    Data.LABELLED_IN_TASKS: InTask,
}


def _body_from_table(name: str, base: type[Message] | None = None) -> Any:
    """Return the message that holds the data and the arguments of the operation of this name."""
    fields: dict[str, Any] = {
        key: (argument.type, Field(argument.default, description=argument.about, **argument.limits))
        for key, argument in OPERATIONS[name].arguments.items()
    }
    title = name.title().replace("_", "")
    return create_model(title, __base__=base or _BASES[OPERATIONS[name].data], **fields)


_RuleFields = _body_from_table("set_rules")


class Rules(_RuleFields):  # type: ignore[misc, valid-type]
    """One that is left out stays as it is, and null removes one."""


class Predict(Inputs):
    top: int = Field(1, ge=1, le=100, description="How many labels to list for each input.")
    abstain: float | None = Field(None, description="The share of in-scope input to lose.")
    coverage: float | None = Field(None, description="How often a set should hold the label.")
    precision: float | None = Field(None, description="The share of answers that must be right.")
    explain: bool = Field(False, description="Give the words that carried each answer.")


class Starting(Message):
    """A write that may create its stream."""

    backbone: str | None = Field(None, description="For a new stream, one of the server's.")
    labels_as_typed: bool = Field(False, description="Accept labels that differ only in case.")


class Pareto(Message):
    """A Pareto model's parameters. Those left out stay as they are."""

    basis: str | None = Field(
        default=None, description="poly:DEGREE, fourier:COUNT or radial:COUNT."
    )
    loss: str | None = Field(default=None, description="squared, logistic or huber:DELTA.")
    ridge: float | None = None
    decay: float | None = None
    anchor: Literal["joint", "own"] | None = None
    classes: Rows[Label] | None = Field(default=None, description="All that it will ever have.")


class Learn(Answered, Tasks, Rules, Starting):
    pareto: Pareto | None = Field(
        None, description="Makes a new stream a Pareto model, as targets do."
    )
    ids: Rows[str | int | float] | None = Field(
        None, description="A row replaces the one with its ID."
    )
    mirror: bool = Field(False, description="Also remove the rows whose IDs are not among these.")
    force: bool = Field(False, description="Remove most rows, or add some that seem to be there.")
    dry_run: bool = Field(False, description="Only count, and change nothing.")
    budget: int | str | None = Field(None, description="For a new stream, up to the server's.")
    memory: str | None = Field(None, description="For a new stream, such as exact or compact.")
    columns: dict[str, str] | Literal["raw", "embeddings"] | None = Field(
        None, description="For a new stream: what some fields hold, or what vectors are."
    )


class Describe(Starting):
    descriptions: dict[str, str | None] | Items[str] = Field(
        description="A text by label, or null to remove it. Or labels, to be described by name."
    )


class Correct(InTask):
    undo: bool = False


_WRITTEN_OUT = {
    "predict": Predict,
    "learn": Learn,
    "evaluate": _body_from_table("evaluate", Answered),
    "describe": Describe,
    "correct": Correct,
    "set_rules": Rules,
}
"""The bodies that say more than their rows of the table do."""

BODIES: dict[str, Any] = {
    name: _WRITTEN_OUT.get(name) or _body_from_table(name)
    for name, operation in OPERATIONS.items()
    if operation.route and (operation.data not in (Data.NONE, Data.MODEL) or operation.arguments)
}
"""The message of each route that takes JSON."""


def _examples_of(items: Any, reading: Reading) -> Examples:
    """Return a body's inputs as a batch. Raise if they are of mixed shapes, or past a limit."""
    if isinstance(items[0], str):
        return Examples(TEXT, items)
    if isinstance(items[0], list):
        if len(set(map(len, items))) > 1:
            raise SumfitError("The vectors differ in length. Give them all the same.")
        return Examples(VECTOR, np.array(items, float))
    names = {name for item in items for name in item}
    if names == {IMAGE.name}:
        return Examples(IMAGE, [_image(item[IMAGE.name], n) for n, item in enumerate(items)])
    if IMAGE.name in names:
        raise SumfitError("Give every input as an image alone, or as a record of other fields.")
    if len(names) > MAX_REQUEST_COLUMNS or len(names) * len(items) > MAX_REQUEST_CELLS:
        raise SumfitError(
            f"The records have {len(names):,} fields among them. Send at most "
            f"{MAX_REQUEST_COLUMNS:,}, and {MAX_REQUEST_CELLS:,} for records times fields."
        )
    examples = records_of(items, reading)
    if len(examples.fields) > limits.MAX_REQUEST_FIELDS:
        raise SumfitError(f"Give a record at most {limits.MAX_REQUEST_FIELDS} fields of text.")
    return examples


def _image(image: object, row: int) -> bytes:
    """Return the bytes of an image in base64. Raise if it is none, or has too many pixels."""
    text = "".join(image.split()) if isinstance(image, str) else "?"  # which is not base64
    try:
        data = base64.b64decode(text, validate=True)
    except ValueError:
        raise SumfitError(
            f"The image at row {row} is not base64. Encode the file's bytes as that."
        ) from None
    with IMAGE.opened(data, f"row {row}") as header:
        if header.width * header.height > MAX_REQUEST_PIXELS:
            raise SumfitError(
                f"The image at row {row} has over {MAX_REQUEST_PIXELS:,} pixels. Scale it down."
            )
    return data


# The description

DOCS_PAGE = b"""<!doctype html>
<title>sumfit</title>
<link rel="stylesheet" href="https://cdn.jsdelivr.net/npm/swagger-ui-dist@5/swagger-ui.css">
<div id="api"></div>
<script src="https://cdn.jsdelivr.net/npm/swagger-ui-dist@5/swagger-ui-bundle.js"></script>
<script>SwaggerUIBundle({url: "openapi.json", dom_id: "#api"})</script>
"""

_ERRORS = {
    401: "The API key is missing or wrong.",
    403: "The key may not do this, or its quota is used up.",
    404: "There is no such stream.",
    408: "The request was sent too slowly.",
    413: "The request is too large, or would take too much memory.",
    422: "The input is refused, or an idempotency key was used for another request.",
    429: "Too many requests wait for this key or stream. See Retry-After.",
    502: "An embedding service failed or has changed, and the stream is unchanged.",
    503: "The server is overloaded, or cannot reach its store. See Retry-After.",
    507: "The disk is full, and the stream is unchanged.",
}

_OBJECT = {"application/json": {"schema": {"type": "object"}}}
_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


# The shapes of replies, which serve only the description.


class Choice(BaseModel):
    label: Label
    confidence: float


class Word(BaseModel):
    word: str
    weight: float = Field(description="The lead in logits that is lost without it.")
    field: str | int = Field(description="Its name or, if it has none, its position.")
    start: int
    end: int


class Explanation(BaseModel):
    label: Label
    runner_up: Label | None
    words: list[Word]


class Prediction(BaseModel):
    label: Label | None = Field(None, description="Null if the answer is withheld.")
    confidence: float | None = None
    labels: list[Label] | None = Field(None, description="In place of label, if multi-label.")
    value: float | list[float] | None = Field(None, description="A regression gives only this.")
    top: list[Choice] | None = None
    out_of_scope: float | None = Field(None, description="A Pareto model has none.")
    set: list[Label] | None = None
    explanation: Explanation | None = None


class Predictions(BaseModel):
    predictions: list[Prediction]
    notes: list[str] | None = None


class Changed(BaseModel):
    """The stream after a write, with that write's own counts.

    A Pareto model has ``preferences`` in place of classes, retired labels and a width.
    """

    model_config = ConfigDict(extra="allow")

    rows: int
    tasks: dict[str, int]
    classes: dict[str, int] | None = None
    retired: list[Label] | None = None
    width: int | None = None
    preferences: dict[str, float] | None = None
    replayed: bool = Field(description="It is a retry, and has no counts of its own.")
    notes: list[str]


class Problem(BaseModel):
    detail: str


def openapi_description(has_keys: bool) -> dict[str, Any]:
    """Return the OpenAPI document of a server that has API keys, or has none."""
    paths: dict[str, dict[str, Any]] = {
        "/streams": {"get": _route("streams", "The streams that this key may read.", _OBJECT)},
        "/metrics": {"get": _route("metrics", "For Prometheus.", {"text/plain": {}})},
        "/health": {"get": _route("health", "Whether it runs.", _OBJECT) | {"security": []}},
    }
    for path, routes in ROUTES.items():
        if path.startswith("/streams/"):
            paths[path] = {method.lower(): _stream_route(name) for method, name in routes.items()}
    models = [*BODIES.values(), Predictions, Changed, Problem]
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


def _stream_route(name: str) -> dict[str, Any]:
    """Return the description of the route that serves the operation of this name."""
    operation, text = OPERATIONS[name], {"type": "string", "minLength": 1}
    result = {"predict": _json(Predictions), "download": _BYTES}.get(name, _OBJECT)
    parameters: list[Any] = [{"name": "name", "in": "path", "required": True, "schema": text}]
    if WRITES in operation.access:
        result, schema = _json(Changed), text | {"maxLength": MAX_KEY_CHARS}
        key = {"name": "Idempotency-Key", "in": "header", "schema": schema}
        parameters.append(key | {"description": "A retry with the same key counts once."})
    if name == "merge":
        parameters.append({"name": "force", "in": "query", "schema": {"type": "boolean"}})
    found = _route(name, operation.about, result) | {"parameters": parameters}
    if name in BODIES or operation.data is Data.MODEL:
        content = _json(BODIES[name]) if name in BODIES else _BYTES
        found["requestBody"] = {"required": True, "content": content}
    return found


def _route(name: str, about: str, result: dict[str, Any]) -> dict[str, Any]:
    """Return the description of a route with this summary and result, and with every error."""
    errors = {
        str(status): {"description": meaning, "content": _json(Problem)}
        for status, meaning in _ERRORS.items()
    }
    responses = {"200": {"description": "Done.", "content": result}}
    return {"operationId": name, "summary": about, "responses": responses | errors}


def _json(model: type) -> dict[str, Any]:
    """Return the description of JSON content that has the shape of this model."""
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}}}
