"""The JSON bodies of the HTTP API."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from sumfit.errors import SumfitError
from sumfit.inputs.examples import Examples
from sumfit.inputs.kinds import IMAGE, TEXT, VECTOR, Kind
from sumfit.limits import MAX_REQUEST_COLUMNS, MAX_REQUEST_INPUTS

Label = str | int | bool


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Image(Message):
    image: str = Field(description="An image file's bytes, in base64.")


Vector = Annotated[list[float], Field(min_length=1, max_length=MAX_REQUEST_COLUMNS)]


class Inputs(Message):
    inputs: list[str] | list[Vector] | list[Image] = Field(
        min_length=1, max_length=MAX_REQUEST_INPUTS, description="All texts, vectors or images."
    )

    def examples(self) -> Examples:
        """A string is only ever a text: never a path or an address."""
        items: Any = self.inputs
        if isinstance(items[0], str):
            kind: Kind = TEXT
        elif isinstance(items[0], Image):
            kind, items = IMAGE, [_decoded(item, row) for row, item in enumerate(items)]
        elif len(set(map(len, items))) > 1:
            raise SumfitError("The vectors differ in length. Give them all the same.")
        else:
            kind, items = VECTOR, np.array(items)
        return Examples(kind, items, getattr(self, "labels", None), typed=False, source="input")


class Predict(Inputs):
    top: int = Field(1, ge=1, le=100, description="How many labels to list for each input.")
    abstain: float | None = Field(None, description="The share of in-scope input to lose.")
    coverage: float | None = Field(None, description="How often a set should hold the label.")


class Labelled(Inputs):
    labels: list[Label | list[Label]]


class Learn(Labelled):
    budget: int | str | None = Field(None, description="For a new stream, up to the server's.")
    memory: str | None = Field(None, description="For a new stream, such as exact or compact.")
    labels_as_typed: bool = Field(False, description="Accept labels that differ only in case.")


class Forget(Labelled):
    force: bool = Field(False, description="Go on although it has too many rows to check them.")


class Correct(Labelled):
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


class Choice(BaseModel):
    label: Label
    confidence: float


class Prediction(BaseModel):
    label: Label | None = Field(None, description="Null if the input is abstained on.")
    confidence: float | None = None
    labels: list[Label] | None = Field(None, description="In place of label, if multi-label.")
    top: list[Choice]
    out_of_scope: float
    set: list[Label] | None = None


class Predictions(BaseModel):
    predictions: list[Prediction]


def _decoded(item: Image, row: int) -> bytes:
    try:
        return base64.b64decode("".join(item.image.split()), validate=True)
    except ValueError:
        raise SumfitError(
            f"The image at input {row} is not base64. Encode the file's bytes as that."
        ) from None
