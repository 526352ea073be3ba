"""The record of which encoder a model reads its input through, and the way to run it."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from sumfit.encoders.adapted import Adaptation
from sumfit.encoders.kinds import ANY, COLUMN_KINDS, TEXT, Kind, Where
from sumfit.encoders.networks import E5_PROMPT, Network, Origin, find_network, fingerprints
from sumfit.encoders.texts import MULTILINGUAL, embed_texts
from sumfit.errors import SumfitError, expect, quoted
from sumfit.linalg import Array, random_uniform

MAX_NAME_BYTES, MAX_FINGERPRINT_CHARS = 400, 60

PROBE_TEXTS = ("Where is my order? It was due on 3 May.", "the quick brown fox", "Grüße, 你好!")
PROBE_NUMBERS = 16
PROBE_TOLERANCE = 0.02
"""This allows for the rounding of half precision, as when the same weights run on a GPU."""
BackboneSpec: TypeAlias = str | os.PathLike[str] | Callable[[Any], Any]


class Probe(NamedTuple):
    """A few projections of a function's output on fixed inputs. They stand in for its weights."""

    shape: list[int]
    """The shape of each input, if they are arrays. If it is empty, they are texts."""
    output: list[float]

    @classmethod
    def of(cls, function: Callable[[Any], Any], shape: list[int]) -> "Probe | None":
        """Return a function's probe, or None if it rejects the inputs or answers at random."""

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
        """Return whether the two outputs are finite, and equal but for rounding."""
        gap = np.linalg.norm(np.subtract(self.output, other.output))
        return bool(gap <= PROBE_TOLERANCE * np.linalg.norm(self.output) < np.inf)


@dataclass(frozen=True, eq=False)
class Encoder:
    """A named network or a user's function, as a model records it.

    Two are equal if they read the same kind of input with the same weights and settings.
    A function's weights cannot be seen. Its name serves as its fingerprint, and functions of one
    name are told apart by their probes, or failing those by the objects that they hold.
    """

    origin: Origin
    kind: Kind
    fingerprint: str
    function: Callable[[Any], Any] | None = None
    probe: Probe | None = None
    english_only: bool = False
    """Whether nobody named it, and it was taken because the first texts were English."""
    adaptation: Adaptation | None = None

    @classmethod
    def of(
        cls, spec: object, kind: Kind | None, device: str | None, like: Origin | None = None
    ) -> Self:
        """Load the network that a user named, for input of this kind if that is known.

        If it is to take the place of a model's network, it is run ``like`` that one.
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
        origin = like or Origin.of(name)
        if origin.name != name:
            origin = origin._replace(name=name, revision=Origin.of(name).revision)
        network = find_network(origin, device)
        kind = kind if kind and kind in network.kinds else network.kinds[0]
        adaptation = network.training.adaptation if network.training else None
        return cls(origin, kind, network.fingerprint, adaptation=adaptation)

    @classmethod
    def of_function(cls, function: Callable[[Any], Any], sample: object) -> Self:
        """Return the encoder for a user's function, probed with inputs like the ``sample``."""
        name = str(getattr(function, "__name__", type(function).__name__))[:MAX_FINGERPRINT_CHARS]
        probe = None
        if isinstance(sample, str):
            probe = Probe.of(function, [])
        elif isinstance(sample, np.ndarray | list | tuple):
            with suppress(ValueError):  # a ragged list has no shape
                array = np.asarray(sample)
                probe = Probe.of(function, list(array.shape)) if array.dtype.kind in "fiu" else None
        return cls(Origin(name), ANY, name, function, probe)

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def spec(self) -> BackboneSpec | None:
        """What a user would pass as the backbone: None for a default, or a function not at hand."""
        if self.english_only:
            return None
        return self.function if self.kind is ANY else self.name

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
        return not at_hand or _have_same_contents(self.function, other.function)

    def record(self) -> dict[str, Any]:
        """Return what a file keeps of the encoder, ready for JSON."""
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
        if self.probe:
            record["probe"] = self.probe
        if self.english_only:
            record["english_only"] = True
        return record

    @classmethod
    def from_record(cls, record: Any) -> Self | None:
        """Return the encoder that a file records, if any, and check each value. Nothing loads."""
        if record is None:
            return None
        name, fingerprint, revision = record["name"], record["fingerprint"], record.get("revision")
        expect(type(name) is str and len(name.encode()) <= MAX_NAME_BYTES, "an encoder's name")
        is_short = type(fingerprint) is str and len(fingerprint) <= MAX_FINGERPRINT_CHARS
        expect(is_short, "an encoder's fingerprint")
        expect(revision is None or re.fullmatch("[0-9a-f]{40}", revision), "a revision")
        origin = Origin(name, revision, record.get("prompt", ""), plain="prompt" not in record)
        expect(origin.prompt in ("", E5_PROMPT), "a prompt")
        kind = {**COLUMN_KINDS, ANY.name: ANY}[record["kind"]]
        probe = adaptation = None
        if "probe" in record:
            shape, output = record["probe"]
            expect(all(type(n) is int and n > 0 for n in shape) and prod(shape) <= 2**24, "a shape")
            expect(list(map(type, output)) == [float] * PROBE_NUMBERS, "a probe's output")
            probe = Probe(list(shape), output)
        if "adaptation" in record:
            adaptation = Adaptation.from_record(record["adaptation"])
            expect(kind is not ANY, "no adapted function")
        english_only = kind is TEXT and "english_only" in record
        return cls(origin, kind, fingerprint, None, probe, english_only, adaptation)

    def for_vectors(self, dim: int, device: str | None) -> "Encoder":
        """Return this encoder in the form that gives ``dim`` numbers, or raise if none does.

        Vectors from another program are the model's own output, without our middle layer.
        """
        if self.kind is not TEXT:
            return self
        width = self.embed(PROBE_TEXTS[:1], device, str).shape[1]
        if width == dim:
            return self
        if width == 2 * dim and not (self.origin.plain or self.adaptation):
            return self.of(self.name, TEXT, device, self.origin._replace(plain=True))
        raise SumfitError(
            f"A row has {dim:,} numbers, and the encoder {quoted(self.name)} gives {width:,}. Name "
            "the one that made them, or leave the backbone out."
        )

    def network(self, device: str | None) -> Network:
        """Return the loaded network. Raise if its files are not those that the model knew."""
        network = self._networks.get(device)
        if network is None:
            network = find_network(self.origin, device, self.fingerprint)
            if self.fingerprint not in fingerprints(network):
                raise SumfitError(
                    f"The weights or settings of the encoder {quoted(self.name)} have changed "
                    "since this model was learned. Restore them, or give a folder that holds them "
                    "as the backbone."
                )
            self._networks[device] = network
        return network

    @cached_property
    def _networks(self) -> WeakValueDictionary[str | None, Network]:
        """The checked network on each device, for as long as the process's cache keeps it."""
        return WeakValueDictionary()

    def __getstate__(self) -> dict[str, Any]:
        """Leave loaded networks out of a pickle or a copy."""
        return {name: value for name, value in vars(self).items() if name != "_networks"}

    def embed(self, items: Any, device: str | None, where: Where) -> Array:
        """Return a row of numbers for each input. ``where`` names one that cannot be read."""
        if self.kind is ANY:
            return self._call_function(items)
        network = self.network(device)
        embed = partial(network.embed, self.kind, where=where)
        if self.kind is TEXT:
            return embed_texts(items, network, embed, is_adapted=self.adaptation is not None)
        return embed(items)

    def _call_function(self, items: Any) -> Array:
        """Return what the user's function gives, or raise unless that is a row for each input."""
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


def resolve_backbone(
    known: Encoder | None, backbone: BackboneSpec | None, device: str | None
) -> Encoder | None:
    """Return a model's ``known`` encoder as reached through a moved folder, or its function.

    Raise if the backbone is any other encoder.
    """
    if backbone is None or (known and backbone == known.spec):
        return known
    if callable(backbone):
        sample: object = None
        if known and known.probe:
            sample = np.zeros(known.probe.shape) if known.probe.shape else ""
        named = Encoder.of_function(backbone, sample)
    elif known:
        named = Encoder.of(backbone, known.kind, device, like=known.origin)
    else:
        named = Encoder.of(backbone, None, device)
    if known is None or named != known or (known.probe and not named.probe):
        raise SumfitError(
            f"The model's encoder is {encoder_name(known)}, not {encoder_name(named, known)}, and "
            "cannot change. Leave the backbone out, or start a new model."
        )
    return replace(named, probe=known.probe)


def choice_notes(chosen: Encoder | None) -> list[str]:
    """Return what to tell a user who named no encoder, and for whom this one was chosen."""
    if chosen is None or chosen.name != MULTILINGUAL:
        return []
    return [f"The texts are not all English, so they get a multilingual encoder, {MULTILINGUAL}."]


def encoder_name(encoder: Encoder | None, beside: Encoder | None = None) -> str:
    """Return an encoder's name for a message, with "another" if the one ``beside`` it shares it."""
    if encoder is None:
        return "none (plain vectors)"
    text = encoder.name if encoder.kind is ANY else f"{encoder.name} ({encoder.kind.name})"
    return f"another {text}" if beside and encoder_name(beside) == text else text


def _have_same_contents(*functions: Any) -> bool:
    """Return whether functions have the same code, bound objects, closures and defaults."""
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
