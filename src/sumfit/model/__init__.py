"""Models as immutable values, and what every kind shares: settings, encoder, saving and loading."""

import re
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from traceback import walk_stack
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from sumfit.data import Examples, Reading
from sumfit.data.columns import Asked, require_valid_columns
from sumfit.encoders.adapted import Adaptation
from sumfit.encoders.encoder import (
    BackboneSpec,
    Encoder,
    choice_notes,
    encoder_name,
    resolve_backbone,
)
from sumfit.encoders.kinds import ANY, Kind
from sumfit.errors import ModelFileError, SumfitError, expect, format_size, quoted
from sumfit.linalg import Array, Matrix
from sumfit.linalg.state import State
from sumfit.storage.format import decode, encode, reporting_damage

M = TypeVar("M", bound="BaseModel")


@dataclass(frozen=True, eq=False)
class Outcome(Generic[M]):
    """What an operation returns. Each front end shows the facts and notes in its own way."""

    model: M
    facts: dict[str, Any] = field(default_factory=dict)
    """What was done, ready for JSON."""
    notes: Sequence[str] = ()
    """What the user must be told: a warning in Python, a remark on the command line."""
    is_dry_run: bool = False
    """Whether the model is only what would come of it, and is not to be kept."""


def warn_of(outcome: Outcome[M]) -> Outcome[M]:
    """Give an outcome's notes as warnings, and return it. They may raise, so call this first."""
    warn(outcome.notes)
    return outcome


def warn(notes: Sequence[str]) -> None:
    """Give each note as a Python warning."""
    for note in notes:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
        ours = takewhile(lambda module: module.startswith("sumfit."), modules)
        warnings.warn(note, stacklevel=1 + len(list(ours)))  # so that it names the user's line


@dataclass(frozen=True, eq=False, kw_only=True)
class BaseModel(ABC):
    """What classifiers and Pareto models share. An operation that raises has changed nothing."""

    learner: ClassVar[str]
    """Its name in a model file."""
    wrong_learner: ClassVar[str]
    """The end of the message for a file that holds the other kind of model."""
    like_hint: ClassVar[str] = ""
    """How users start a shard that can be merged, to end a message with."""
    settings: Any
    """Its ``record()`` gives the values by name. Its ``adjusted(asked)`` takes over those of other
    settings that may change after learning."""
    encoder: Encoder | None = None
    backbone: BackboneSpec | None = None
    """The encoder that the user named, if any. Like the device, it is not saved."""
    device: str | None = None
    asked_columns: Asked = None
    """How the user wants rows read. What comes of it is saved, in the columns and the form."""

    @property
    @abstractmethod
    def blank(self) -> bool:
        """Whether it has yet to see the rows that settle its encoder and columns."""

    @property
    @abstractmethod
    def dim(self) -> int:
        """How many numbers an embedded row has."""

    @property
    @abstractmethod
    def columns(self) -> Mapping[str, Any]:
        """The names of the columns that it learned from, by role."""

    @abstractmethod
    def with_keys(self, keys: tuple[str, ...]) -> Self:
        """Return it with these hashes of the latest writes' idempotency keys, as its ``keys``."""

    @abstractmethod
    def merge_traits(self, other: Self) -> dict[str, Sequence[Any]]:
        """Return pairs, by their plural name, that must be equal for the two models to be added."""

    @abstractmethod
    def own_state(self) -> State:
        """Return all that a file holds besides the learner's name and the encoder."""

    @classmethod
    @abstractmethod
    def from_own_state(cls, state: State, **runtime: Any) -> Self:
        """Rebuild a model from ``own_state``, checking every value, with these further fields."""

    @property
    def reads(self) -> Kind | None:
        """The kind of input that the encoder takes, if there is one."""
        if self.encoder:
            return self.encoder.kind
        return ANY if callable(self.backbone) else None

    @property
    def reading(self) -> Reading:
        """What a front end must know to read inputs for this model."""
        return Reading(self.reads, self.columns, self.asked_columns, self.blank)

    @property
    def takes_cells(self) -> bool:
        """Whether its rows may hold gaps, categories and dates."""
        return True

    def embed(self, examples: Examples) -> Matrix:
        """Return the examples as rows of numbers, through the encoder if they need it."""
        dim = None if self.blank else self.dim
        return examples.embed(self.encoder, self.device, self.columns, dim, self.takes_cells)

    @property
    def adaptation(self) -> Adaptation | None:
        """The record of the encoder's training, if it was adapted."""
        return self.encoder.adaptation if self.encoder else None

    def exposure(self, x: Matrix) -> Array:
        """Return each embedded row's level among the ``EXPOSURES`` to an adapted encoder, or 0."""
        training = self.encoder and self.adaptation and self.encoder.network(self.device).training
        return training.exposure(x) if training else np.zeros(x.shape[0], np.int8)

    def adjusted(self, asked: Any) -> Self:
        """Take over those of the asked settings that may change, and ignore the others."""
        settings = self.settings.adjusted(asked)
        return self if settings is self.settings else replace(self, settings=settings)

    def with_settings(self, asked: Any) -> Self:
        """Take over the asked settings, or raise if one differs that cannot change."""
        model, wanted = self.adjusted(asked), asked.record()
        for name, present in model.settings.record().items():
            if present == wanted.get(name):
                continue
            if name == "budget":
                raise SumfitError(
                    f"The model's budget is {format_size(present)}, not "
                    f"{format_size(wanted[name])}. Leave the budget out, or lower it with shrink."
                )
            raise SumfitError(
                f"The model's {name} is {present}, not {wanted.get(name)}, and cannot change. "
                "Leave it as it is, or start a new model."
            )
        return model

    def with_backbone(self, backbone: BackboneSpec | None) -> Self:
        """Name the model's encoder, or raise if it already has another."""
        if backbone is self.backbone:
            return self
        if self.blank:
            return replace(self, backbone=backbone)
        encoder = resolve_backbone(self.encoder, backbone, self.device)
        return replace(self, encoder=encoder, backbone=backbone)

    def with_asked_columns(self, asked: Any) -> Self:
        """Say how the user wants columns to be read, or raise if that makes no sense."""
        asked = require_valid_columns(asked)
        return self if asked == self.asked_columns else replace(self, asked_columns=asked)

    def check_addable(self, other: Self, action: str) -> None:
        """Raise if two models' sums do not mean the same."""
        traits = {
            "encoders": (self.encoder, other.encoder),
            "numbers of columns": (self.dim, other.dim),
            **self.merge_traits(other),
        }
        for trait, (mine, theirs) in traits.items():
            if mine != theirs:
                shown = quoted(mine), quoted(theirs)
                if trait == "encoders":
                    shown = encoder_name(mine), encoder_name(theirs, mine)
                raise SumfitError(
                    f"Cannot {action} models with different {trait}: {' and '.join(shown)}. "
                    f"Learn every shard with the same settings{self.like_hint}."
                )

    def state(self) -> State:
        fields, arrays = self.own_state()
        shared = {"learner": self.learner, "encoder": self.encoder and self.encoder.record()}
        return State(fields | shared, arrays)

    def to_bytes(self) -> bytes:
        return encode(self.state())

    @classmethod
    def from_state(cls, state: State, name: str, device: str | None = None) -> Self:
        """Rebuild a model from a file's state, or raise an error that calls it ``name``."""
        with reporting_damage(name):
            if state.fields["learner"] != cls.learner:
                expect(state.fields["learner"] in ("classifier", "pareto"), "a kind of model")
                raise ModelFileError(f"{name} {cls.wrong_learner}")
            encoder = Encoder.from_record(state.fields["encoder"])
            model = cls.from_own_state(state, encoder=encoder, device=device)
            names = model.columns.get("features")
            expect(not names or len(names) == model.dim, "a name for each column")
            is_table = model.columns.keys() & {"kinds", "beside"}
            expect(model.takes_cells or not is_table, "a form for its kinds of column")
            return model

    @classmethod
    def from_bytes(cls, data: bytes, name: str, device: str | None = None) -> Self:
        return cls.from_state(decode(data, name), name, device)


def checked_keys(saved: Iterable[str]) -> tuple[str, ...]:
    """Return the hashes of idempotency keys that a file holds."""
    expect(all(re.fullmatch("[0-9a-f]{24}", key) for key in saved), "idempotency keys")
    return tuple(saved)


def still_in_encoder(model: BaseModel, is_sure: bool = True) -> str:
    """Return the note for removing rows that the encoder was trained on, or may have been."""
    name = quoted(model.encoder and model.encoder.name)
    if not is_sure:
        doubt = f"If the encoder {name} was adapted on these rows in any form"
        return f"{doubt}, its weights keep that."
    return (
        f"The encoder {name} was adapted on some of these rows, and its weights keep something of "
        "them. To be rid of that, adapt a new encoder without them, learn again, and delete this."
    )


def encoder_notes(before: BaseModel, after: BaseModel) -> list[str]:
    """Return what to tell the user of an encoder that was chosen for them."""
    return [] if before.backbone or before.encoder == after.encoder else choice_notes(after.encoder)
