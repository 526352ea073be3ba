"""The JSON bodies of the HTTP API."""

import base64
import json
from dataclasses import replace
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sumfit.data.arguments import records_of
from sumfit.data.examples import Examples, Reading
from sumfit.encoders.images import opened
from sumfit.encoders.kinds import IMAGE, TEXT, VECTOR
from sumfit.errors import SumfitError
from sumfit.limits import (
    MAX_REQUEST_CELLS,
    MAX_REQUEST_COLUMNS,
    MAX_REQUEST_FIELDS,
    MAX_REQUEST_INPUTS,
    MAX_REQUEST_PIXELS,
)
from sumfit.model.rules import TaskRules
from sumfit.model.task_names import tasks_of

Label = str | int | bool
TaskName = str | int


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @classmethod
    def parsed(cls, body: bytes) -> Self:
        """A refusal says where the body is wrong, without repeating it."""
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
        fault = max(faults, key=lambda own: (len(own["loc"]), own["type"] != "list_type"))
        steps = [step for step in fault["loc"] if not _is_type_name(step)]
        place = ".".join(map(str, ["body", *steps]))[:120]
        wrong = fault["msg"] if len(steps) < 2 else _ITEMS.get(str(steps[0]), fault["msg"])
        raise SumfitError(f"{place}: {wrong}. /docs describes every body.")


_ITEMS = {
    "labels": "A label is a text, a whole number or a Boolean, and is never null",
    "inputs": f"Inputs are all texts, all lists of 1 to {MAX_REQUEST_COLUMNS:,} numbers, or all "
    "records whose values are texts, numbers, Booleans or null",
}


def _is_type_name(step: str | int) -> bool:
    """Pydantic names each member of a union that it tried."""
    return step in ("str", "int", "bool", "float") or "[" in str(step)


T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
"""The first wrong item ends the check. Otherwise each of millions would get an error."""


Rows = Annotated[list[T], Field(fail_fast=True, min_length=1, max_length=MAX_REQUEST_INPUTS)]

Vector = Annotated[Items[float | None], Field(min_length=1, max_length=MAX_REQUEST_COLUMNS)]

Fields = Annotated[
    dict[str, str | bool | int | float | None], Field(min_length=1, max_length=MAX_REQUEST_COLUMNS)
]


class Inputs(Message):
    inputs: Rows[str] | Rows[Vector] | Rows[Fields] = Field(
        description='All texts, vectors, records of named values, or images as {"image": BASE64}.',
    )

    def examples(self, reading: Reading) -> Examples:
        """A string is only ever a text: never a path or an address."""
        labels = getattr(self, "labels", None)
        tasks = tasks_of(getattr(self, "task", None), len(self.inputs))
        examples = _examples(self.inputs, reading)
        examples = replace(examples, labels=labels, tasks=tasks, typed=False, source="input")
        examples.check()
        return examples


class Predict(Inputs):
    top: int = Field(1, ge=1, le=100, description="How many labels to list for each input.")
    abstain: float | None = Field(None, description="The share of in-scope input to lose.")
    coverage: float | None = Field(None, description="How often a set should hold the label.")
    explain: bool = Field(False, description="Give the words that carried each answer.")


class Labelled(Inputs):
    labels: Rows[Label | Items[Label]]


class InTask(Labelled):
    task: TaskName | Rows[TaskName] | None = Field(
        None, description="One for all the inputs, or one each. An ISO time stands for its period."
    )


class Rules(Message):
    """One that is left out stays as it is, and null removes one."""

    keep: int | None = Field(None, description="How many of the latest tasks to hold.")
    half_life: float | None = Field(None, description="After this many more, a task weighs half.")
    period: Literal["day", "week", "month"] | None = Field(
        None, description="What times, or else the clock, are cut into, to name tasks."
    )

    def applied_to(self, rules: TaskRules) -> TaskRules:
        given = self.model_dump(include=set(rules.record()), exclude_unset=True)
        return TaskRules.of(**rules.record() | given)


class Starting(Message):
    """A write that may create its stream."""

    backbone: str | None = Field(None, description="For a new stream, one of the server's.")
    labels_as_typed: bool = Field(False, description="Accept labels that differ only in case.")


class Learn(InTask, Rules, Starting):
    budget: int | str | None = Field(None, description="For a new stream, up to the server's.")
    memory: str | None = Field(None, description="For a new stream, such as exact or compact.")
    columns: dict[str, str] | Literal["raw", "embeddings"] | None = Field(
        None, description="For a new stream: what some fields hold, or what vectors are."
    )


class Describe(Starting):
    descriptions: dict[str, str | None] | Items[str] = Field(
        description="A text by label, or null to remove it. Or labels, to be described by name."
    )


class Forget(InTask):
    force: bool = Field(False, description="Go on although it has too many rows to check them.")


class Correct(InTask):
    undo: bool = False


class Calibrate(Inputs):
    labels: Rows[Label] | None = None


class Rename(Message):
    old: Label
    new: Label


class Retire(Message):
    labels: Rows[Label]


class MergeLabels(Retire):
    into: Label


class Prior(Message):
    prior: Literal["tempered", "balanced", "observed"] | dict[str, float]


class Evaluate(Labelled):
    suspects: int = Field(0, ge=0, description="How many of the most doubted labels to list.")


class RemoveTask(Message):
    task: TaskName


class Preferences(Message):
    preferences: dict[str, float] | None = Field(
        description="Weights by task, where those left out get zero. Null restores the default."
    )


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
    label: Label | None = Field(None, description="Null if the input is abstained on.")
    confidence: float | None = None
    labels: list[Label] | None = Field(None, description="In place of label, if multi-label.")
    top: list[Choice]
    out_of_scope: float
    set: list[Label] | None = None
    explanation: Explanation | None = None


class Predictions(BaseModel):
    predictions: list[Prediction]
    notes: list[str] | None = None


class Changed(BaseModel):
    """The stream after a write, with that write's own counts."""

    model_config = ConfigDict(extra="allow")

    rows: int
    classes: dict[str, int]
    retired: list[Label]
    tasks: dict[str, int]
    width: int
    replayed: bool = Field(description="It is a retry, and has no counts of its own.")
    notes: list[str]


class Problem(BaseModel):
    detail: str


def _examples(items: Any, reading: Reading) -> Examples:
    if isinstance(items[0], str):
        return Examples(TEXT, items)
    if isinstance(items[0], list):
        if len(set(map(len, items))) > 1:
            raise SumfitError("The vectors differ in length. Give them all the same.")
        return Examples(VECTOR, np.array(items, float))
    names = {name for item in items for name in item}
    if names == {IMAGE.name}:
        return Examples(IMAGE, [_decoded(item[IMAGE.name], n) for n, item in enumerate(items)])
    if IMAGE.name in names:
        raise SumfitError("Give every input as an image alone, or as a record of other fields.")
    if len(names) > MAX_REQUEST_COLUMNS or len(names) * len(items) > MAX_REQUEST_CELLS:
        raise SumfitError(
            f"The records have {len(names):,} fields among them. Send at most "
            f"{MAX_REQUEST_COLUMNS:,}, and {MAX_REQUEST_CELLS:,} for records times fields."
        )
    examples = records_of(items, reading)
    if len(examples.fields) > MAX_REQUEST_FIELDS:
        raise SumfitError(f"Give a record at most {MAX_REQUEST_FIELDS} fields of text.")
    return examples


def _decoded(image: object, row: int) -> bytes:
    try:
        data = base64.b64decode(
            "".join(image.split()) if isinstance(image, str) else "?", validate=True
        )
    except ValueError:
        raise SumfitError(
            f"The image at input {row} is not base64. Encode the file's bytes as that."
        ) from None
    with opened(data, f"input {row}") as header:
        if header.width * header.height > MAX_REQUEST_PIXELS:
            raise SumfitError(
                f"The image at input {row} has over {MAX_REQUEST_PIXELS:,} pixels. Scale it down."
            )
    return data
