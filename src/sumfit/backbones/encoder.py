"""The record of which encoder a model reads its input through, and the way to run it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any, Protocol, Self, TypeAlias

import numpy as np

from sumfit.core.arrays import Array
from sumfit.devices import uses_torch
from sumfit.errors import SumfitError, quoted, require_extra

DEFAULTS = {"text": "Xenova/all-MiniLM-L6-v2", "image": "facebook/dinov2-small"}
DEFAULT_TEXT_ON_TORCH = "sentence-transformers/all-MiniLM-L6-v2"
"""The weights that the default was converted from. On a device they stand in for it."""

MAX_NAME_BYTES = 400

BackboneSpec: TypeAlias = str | os.PathLike[str] | Callable[[Any], Any]


class Backbone(Protocol):
    kinds: tuple[str, ...]
    fingerprint: str
    callers: int
    """How many threads may call it at once."""

    def length(self, item: Any) -> int:
        """What an input costs, in tokens."""

    def embed(
        self, kind: str, items: Sequence[Any], place: Callable[[int], str], exact: bool = True
    ) -> Array: ...


_loading = Lock()


def backbone(name: str, device: str | None) -> Backbone:
    """The loaded network. All models of a process share it."""
    with _loading:
        return _load(name, str(device) if uses_torch(device) else "cpu")


@lru_cache(maxsize=4)
def _load(name: str, device: str) -> Backbone:
    if name == DEFAULTS["text"] and device == "cpu":
        from sumfit.backbones.minilm import MiniLM

        return MiniLM(name)
    require_extra("torch", f"The encoder {quoted(name)}", "torch", "sentence_transformers")
    from sumfit.backbones import hub, pretrained

    if name != DEFAULTS["text"]:
        return pretrained.load(name, device)
    twin = pretrained.load(DEFAULT_TEXT_ON_TORCH, device)
    twin.fingerprint = hub.fingerprint([hub.hub_file(name, "onnx/model.onnx")])
    return twin


@dataclass(frozen=True, eq=False)
class Encoder:
    """Two are equal if they read the same ``kind`` of input with the same weights.

    The kind is ``"text"``, ``"image"``, or ``"any"`` for a function. A function's weights cannot
    be seen, so its name stands in for them, with its code while both are at hand.
    """

    name: str
    kind: str
    fingerprint: str
    function: Callable[[Any], Any] | None = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Encoder):
            return False
        codes = {getattr(e.function, "__code__", None) for e in (self, other)} - {None}
        same_code = len({(c.co_code, c.co_consts, c.co_names) for c in codes if c}) < 2
        return same_code and (self.kind, self.fingerprint) == (other.kind, other.fingerprint)

    @classmethod
    def of(cls, spec: BackboneSpec, kind: str | None, device: str | None) -> Self:
        """The encoder that a user named, for input of this kind if that is known."""
        if callable(spec):
            name = str(getattr(spec, "__name__", type(spec).__name__))[:60]
            return cls(name, "any", name, spec)
        if not isinstance(spec, str | os.PathLike):
            raise SumfitError(
                f"The backbone {quoted(spec)} is not a model's name, a folder or a function."
            )
        name = str(Path(spec).resolve()) if Path(spec).is_dir() else os.fspath(spec)
        if len(name.encode()) > MAX_NAME_BYTES:
            raise SumfitError(
                f"The backbone's name {quoted(name)} is over {MAX_NAME_BYTES} bytes long. "
                "Move its folder to a shorter path."
            )
        loaded = backbone(name, device)
        return cls(name, kind if kind in loaded.kinds else loaded.kinds[0], loaded.fingerprint)

    def record(self) -> dict[str, str]:
        return {"name": self.name, "kind": self.kind, "fingerprint": self.fingerprint}

    @classmethod
    def from_record(cls, record: dict[str, str]) -> Self:
        return cls(str(record["name"]), str(record["kind"]), str(record["fingerprint"]))

    def embed(
        self, items: Any, device: str | None, place: Callable[[int], str], exact: bool = True
    ) -> Array:
        """Unless ``exact``, an input's last bits may depend on the others in its batch."""
        if self.kind == "any":
            return self._call(items)
        loaded = backbone(self.name, device)
        if loaded.fingerprint != self.fingerprint:
            raise SumfitError(
                f"The weights of the encoder {quoted(self.name)} have changed since this model "
                "was learned. Restore them, or name a folder that holds them as the backbone."
            )
        return loaded.embed(self.kind, items, place, exact)

    def _call(self, items: Any) -> Array:
        if self.function is None:
            raise SumfitError(
                f"This model reads its input through the function {quoted(self.name)}, which a "
                "file cannot hold. Open it with sumfit.load(path, backbone=that_function)."
            )
        vectors, count = np.asarray(self.function(items)), len(items)
        if vectors.ndim != 2 or len(vectors) != count or vectors.dtype.kind not in "biuf":
            raise SumfitError(
                f"The backbone {quoted(self.name)} returned {vectors.dtype} values of shape "
                f"{vectors.shape} for {count} inputs. It must return one row of numbers for each."
            )
        return vectors


def describe(encoder: Encoder | None) -> str:
    if encoder is None:
        return "none (plain vectors)"
    return encoder.name if encoder.kind == "any" else f"{encoder.name} ({encoder.kind})"
