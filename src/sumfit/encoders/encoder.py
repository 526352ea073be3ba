"""The record of which encoder a model reads its input through, and the way to run it."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from sumfit.core.arrays import Array, random_uniform
from sumfit.encoders.adapted import Adaptation
from sumfit.encoders.kinds import ANY, COLUMN_KINDS, TEXT, Kind, Where
from sumfit.encoders.networks import E5_PROMPT, Network, Origin, fingerprints, network
from sumfit.encoders.texts import MULTILINGUAL, embed_texts
from sumfit.errors import SumfitError, expect, quoted

MAX_NAME_BYTES = 400

PROBE_TEXTS = ("Where is my order? It was due on 3 May.", "the quick brown fox", "Grüße, 你好!")
PROBE_NUMBERS = 16
PROBE_TOLERANCE = 0.02
"""Wide enough for the rounding of half precision, as when the same weights run on a GPU."""

BackboneSpec: TypeAlias = str | os.PathLike[str] | Callable[[Any], Any]


class Probe(NamedTuple):
    """A few projections of a function's output on fixed inputs. They stand in for its weights."""

    shape: list[int]
    """That of each input, if they are arrays. If it is empty, they are texts."""

    output: list[float]

    @classmethod
    def of(cls, function: Callable[[Any], Any], shape: list[int]) -> "Probe | None":
        """None if the function rejects the inputs, or does not give the same answer twice."""

        def run() -> Probe:
            arrays = random_uniform(0, "probe", 3, prod(shape)).reshape(3, *shape)
            flat = np.asarray(function(arrays if shape else list(PROBE_TEXTS)), float).ravel()
            output = (random_uniform(0, "probed", PROBE_NUMBERS, len(flat)) - 0.5) @ flat
            return cls(shape, [float(f"{value:.4g}") for value in output])

        with suppress(Exception):  # a user's function may fail in any way on made-up inputs
            probe = run()
            return probe if any(probe.output) and probe.matches(run()) else None
        return None

    def matches(self, other: "Probe") -> bool:
        gap = np.linalg.norm(np.subtract(self.output, other.output))
        return bool(gap <= PROBE_TOLERANCE * np.linalg.norm(self.output) < np.inf)


@dataclass(frozen=True, eq=False)
class Encoder:
    """Two are equal if they read the same kind of input with the same weights and settings.

    A function's weights cannot be seen. Its name serves as its fingerprint, and functions of one
    name are told apart by their probes, or failing those by the objects that they hold.
    """

    origin: Origin
    kind: Kind
    fingerprint: str
    function: Callable[[Any], Any] | None = None
    probe: Probe | None = None
    english_only: bool = False
    """It is the default, taken because the first texts were English, and not one that was named."""

    adaptation: Adaptation | None = None

    @property
    def name(self) -> str:
        return self.origin.name

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Encoder):
            return False
        if (self.kind, self.fingerprint) != (other.kind, other.fingerprint):
            return False
        at_hand = self.function is not None and other.function is not None
        if at_hand and self.function == other.function:
            return True
        if self.probe and other.probe and self.probe.shape == other.probe.shape:
            return self.probe.matches(other.probe)
        return not at_hand or _same_contents(self.function, other.function)

    @classmethod
    def of(
        cls, spec: object, kind: Kind | None, device: str | None, like: Origin | None = None
    ) -> Self:
        """The network that a user named, for input of this kind if that is known.

        It is run ``like`` the one that a model has, if it is to take that one's place.
        """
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
        if like is None or like.name != name:
            found = Origin.of(name)
            like = like._replace(name=name, revision=found.revision) if like else found
        loaded = network(like, device)
        kind = kind if kind and kind in loaded.kinds else loaded.kinds[0]
        adaptation = loaded.training.adaptation if loaded.training else None
        return cls(like, kind, loaded.fingerprint, adaptation=adaptation)

    @classmethod
    def of_function(cls, function: Callable[[Any], Any], sample: object) -> Self:
        """``sample`` is an input that it takes. Only its type and shape are used."""
        name, probe = str(getattr(function, "__name__", type(function).__name__))[:60], None
        if isinstance(sample, str):
            probe = Probe.of(function, [])
        elif isinstance(sample, np.ndarray | list | tuple):
            with suppress(ValueError):  # a ragged list has no shape
                array = np.asarray(sample)
                probe = Probe.of(function, list(array.shape)) if array.dtype.kind in "fiu" else None
        return cls(Origin(name), ANY, name, function, probe)

    @property
    def spec(self) -> BackboneSpec | None:
        """What a user would pass as the backbone. None for a default, or a function not at hand."""
        if self.english_only:
            return None
        return self.function if self.kind is ANY else self.name

    def record(self) -> dict[str, Any]:
        record: dict[str, Any] = {
            "name": self.name,
            "kind": self.kind.name,
            "fingerprint": self.fingerprint,
        }
        if self.origin.revision:
            record["revision"] = self.origin.revision
        if self.kind is not ANY and not self.origin.plain:
            record["prompt"] = self.origin.prompt
        if self.adaptation:
            record["adaptation"] = self.adaptation._asdict()
        return record | {
            key: getattr(self, key) for key in ("probe", "english_only") if getattr(self, key)
        }

    @classmethod
    def from_record(cls, record: Any) -> Self | None:
        if record is None:
            return None
        name, fingerprint, probe = record["name"], record["fingerprint"], None
        expect(type(name) is str and len(name.encode()) <= MAX_NAME_BYTES, "an encoder's name")
        expect(type(fingerprint) is str and len(fingerprint) <= 60, "an encoder's fingerprint")
        if "probe" in record:
            shape, output = record["probe"]
            expect(all(type(n) is int and n > 0 for n in shape) and prod(shape) <= 2**24, "a shape")
            expect(list(map(type, output)) == [float] * PROBE_NUMBERS, "a probe's output")
            probe = Probe(list(shape), output)
        kind = {**COLUMN_KINDS, ANY.name: ANY}[record["kind"]]
        origin = Origin(
            name, record.get("revision"), record.get("prompt", ""), "prompt" not in record
        )
        expect(
            origin.revision is None or re.fullmatch("[0-9a-f]{40}", origin.revision), "a revision"
        )
        expect(origin.prompt in ("", E5_PROMPT), "a prompt")
        english_only = kind is TEXT and "english_only" in record
        adaptation = (
            Adaptation.from_record(record["adaptation"]) if "adaptation" in record else None
        )
        expect(not (adaptation and kind is ANY), "no adapted function")
        return cls(origin, kind, fingerprint, None, probe, english_only, adaptation)

    def for_vectors(self, dim: int, device: str | None) -> "Encoder":
        """As it must run to match vectors that a user says it made, perhaps in another program."""
        if self.kind is not TEXT:
            return self
        own = self.embed(PROBE_TEXTS[:1], device, str).shape[1]
        if own == dim:
            return self
        if own == 2 * dim and not (self.origin.plain or self.adaptation):
            return self.of(self.name, TEXT, device, self.origin._replace(plain=True))
        raise SumfitError(
            f"A row has {dim:,} numbers, and the encoder {quoted(self.name)} gives {own:,}. Name "
            "the one that made them, or leave the backbone out."
        )

    def network(self, device: str | None) -> Network:
        """Refuses files that are not those that the model learned with."""
        loaded = network(self.origin, device, self.fingerprint)
        if self.fingerprint not in fingerprints(loaded):
            raise SumfitError(
                f"The weights or settings of the encoder {quoted(self.name)} have changed since "
                "this model was learned. Restore them, or give a folder that holds them as the "
                "backbone."
            )
        return loaded

    def embed(self, items: Any, device: str | None, where: Where) -> Array:
        if self.kind is ANY:
            return self._call(items)
        loaded = self.network(device)
        if self.kind is TEXT:
            run = partial(loaded.embed, TEXT, where=where)
            return embed_texts(items, loaded, run, self.adaptation is not None)
        return loaded.embed(self.kind, items, where)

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


def check_backbone(
    own: Encoder | None, backbone: BackboneSpec | None, device: str | None
) -> Encoder | None:
    """A model's encoder as reached through ``backbone``: a moved folder, or its function.

    Refuses a backbone that is any other encoder.
    """
    if backbone is None or (own and backbone == own.spec):
        return own
    if not callable(backbone):
        named = Encoder.of(backbone, own.kind if own else None, device, own.origin if own else None)
    elif own and own.probe:
        named = Encoder.of_function(backbone, np.zeros(own.probe.shape) if own.probe.shape else "")
    else:
        named = Encoder.of_function(backbone, None)
    if own is None or named != own or (own.probe and not named.probe):
        raise SumfitError(
            f"The model's encoder is {shown_name(own)}, not {shown_name(named, own)}, and cannot "
            "change. Leave the backbone out, or start a new model."
        )
    return replace(named, probe=own.probe)


def choice_notes(chosen: Encoder | None) -> list[str]:
    """What to tell a user who named no encoder."""
    if chosen is None or chosen.name != MULTILINGUAL:
        return []
    return [f"The texts are not all English, so they get a multilingual encoder, {MULTILINGUAL}."]


def shown_name(encoder: Encoder | None, beside: Encoder | None = None) -> str:
    """For a message. If that would read the same as the one ``beside`` it, it says "another"."""
    if encoder is None:
        return "none (plain vectors)"
    text = encoder.name if encoder.kind is ANY else f"{encoder.name} ({encoder.kind.name})"
    return f"another {text}" if beside and shown_name(beside) == text else text


def _same_contents(*functions: Any) -> bool:
    """Whether they have the same code, and equal bound objects, closures and defaults."""
    import joblib

    def contents(function: Any) -> Any:
        code = getattr(function, "__code__", None)
        if code is None:
            return function
        held = [cell.cell_contents for cell in function.__closure__ or ()]
        constants = [getattr(value, "co_code", value) for value in code.co_consts]
        bound = getattr(function, "__self__", None), function.__defaults__, function.__kwdefaults__
        return code.co_code, code.co_names, constants, held, bound

    with suppress(Exception):  # what cannot be pickled cannot be shown to be the same
        return len({joblib.hash(contents(function)) for function in functions}) == 1
    return False
