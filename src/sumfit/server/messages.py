"""The JSON bodies of the HTTP API."""

import base64
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from sumfit.errors import SumfitError
from sumfit.inputs.arguments import records_of
from sumfit.inputs.examples import Examples, Reading
from sumfit.inputs.kinds import IMAGE, TEXT, VECTOR
from sumfit.inputs.task_names import tasks_of
from sumfit.limits import (
    MAX_REQUEST_CELLS,
    MAX_REQUEST_COLUMNS,
    MAX_REQUEST_FIELDS,
    MAX_REQUEST_INPUTS,
)
from sumfit.model.rules import TaskRules

Label = str | int | bool
TaskName = str | int


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


Vector = Annotated[list[float | None], Field(min_length=1, max_length=MAX_REQUEST_COLUMNS)]

Fields = Annotated[
    dict[str, str | bool | int | float | None], Field(min_length=1, max_length=MAX_REQUEST_COLUMNS)
]


class Inputs(Message):
    inputs: list[str] | list[Vector] | list[Fields] = Field(
        min_length=1,
        max_length=MAX_REQUEST_INPUTS,
        description='All texts, vectors, records of named values, or images as {"image": BASE64}.',
    )

    @property
    def are_records(self) -> bool:
        return isinstance(self.inputs[0], dict) and IMAGE.name not in self.inputs[0]

    def examples(self, reading: Reading) -> Examples:
        """A string is only ever a text: never a path or an address."""
        labels = getattr(self, "labels", None)
        tasks = tasks_of(getattr(self, "task", None), len(self.inputs))
        examples = _examples(self.inputs, reading)
        return replace(examples, labels=labels, tasks=tasks, typed=False, source="input")


class Predict(Inputs):
    top: int = Field(1, ge=1, le=100, description="How many labels to list for each input.")
    abstain: float | None = Field(None, description="The share of in-scope input to lose.")
    coverage: float | None = Field(None, description="How often a set should hold the label.")
    explain: bool = Field(False, description="Give the words that carried each answer.")


class Labelled(Inputs):
    labels: list[Label | list[Label]]


class InTask(Labelled):
    task: TaskName | list[TaskName] | None = Field(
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


class Learn(InTask, Rules):
    budget: int | str | None = Field(None, description="For a new stream, up to the server's.")
    memory: str | None = Field(None, description="For a new stream, such as exact or compact.")
    columns: dict[str, str] | Literal["raw", "embeddings"] | None = Field(
        None, description="For a new stream: what some fields hold, or what vectors are."
    )
    labels_as_typed: bool = Field(False, description="Accept labels that differ only in case.")


class Describe(Message):
    descriptions: dict[str, str | None] | list[str] = Field(
        description="A text by label, or null to remove it. Or labels, to be described by name."
    )
    labels_as_typed: bool = Field(False, description="Accept labels that differ only in case.")


class Forget(InTask):
    force: bool = Field(False, description="Go on although it has too many rows to check them.")


class Correct(InTask):
    undo: bool = False


class Calibrate(Inputs):
    labels: list[Label] | None = None


class Rename(Message):
    old: Label
    new: Label


class Retire(Message):
    labels: list[Label] = Field(min_length=1)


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
        return base64.b64decode(
            "".join(image.split()) if isinstance(image, str) else "?", validate=True
        )
    except ValueError:
        raise SumfitError(
            f"The image at input {row} is not base64. Encode the file's bytes as that."
        ) from None
