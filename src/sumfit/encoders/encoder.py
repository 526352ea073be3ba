"""The record of which encoder a model reads its input through, and the way to run it."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple, Self, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from sumfit.encoders import MULTILINGUAL, fingerprint
from sumfit.encoders.adapted import Adaptation
from sumfit.encoders.kinds import ANY, COLUMN_KINDS, TEXT, VECTOR, Kind, Where
from sumfit.encoders.networks import Network, find_network, fingerprints
from sumfit.encoders.origins import Origin
from sumfit.encoders.service import are_listed
from sumfit.encoders.texts import embed_texts
from sumfit.errors import ServiceError, SumfitError, expect, quoted
from sumfit.linalg import Array, random_uniform

MAX_FINGERPRINT_CHARS = 60

PROBE_TEXTS = ("Where is my order? It was due on 3 May.", "the quick brown fox", "Grüße, 你好!")
PROBE_NUMBERS = 16
PROBE_TOLERANCE = 0.02
"""This allows for the rounding of half precision, as when the same weights run on a GPU."""
SERVICE_TOLERANCE = 0.1
"""A service's rounding may differ from call to call. This is a cosine of 0.995."""
BackboneSpec: TypeAlias = str | os.PathLike[str] | Callable[[Any], Any]


class Probe(NamedTuple):
    """A few projections of a function's or service's output, which stand in for its weights."""

    shape: list[int]
    """The shape of each input, if they are arrays. If it is empty, they are texts."""
    output: list[float]

    @classmethod
    def of(cls, function: Callable[[Any], Any], shape: list[int]) -> "Probe | None":
        """Return a function's probe, or None if it rejects the inputs or answers at random."""

        def run() -> Probe:
            arrays = random_uniform(0, "probe", 3, prod(shape)).reshape(3, *shape)
            return cls.of_output(function(arrays if shape else list(PROBE_TEXTS)), shape)

        with suppress(Exception):  # a user's function may fail in any way on made-up inputs
            probe = run()
            return probe if any(probe.output) and probe.matches(run()) else None
        return None

    @classmethod
    def of_output(cls, output: Any, shape: list[int]) -> Self:
        """Return the probe of what was given for fixed inputs of this shape."""
        flat = np.asarray(output, float).ravel()
        projected = (random_uniform(0, "probed", PROBE_NUMBERS, len(flat)) - 0.5) @ flat
        return cls(shape, [float(f"{value:.4g}") for value in projected])

    def matches(self, other: "Probe", tolerance: float = PROBE_TOLERANCE) -> bool:
        """Return whether the two outputs are finite, and equal but for rounding."""
        gap = np.linalg.norm(np.subtract(self.output, other.output))
        return bool(gap <= tolerance * np.linalg.norm(self.output) < np.inf)


@dataclass(frozen=True, eq=False)
class Encoder:
    """A named network, a user's function or the name of what made vectors, as a model records it.

    Two are equal if they read the same kind of input with the same weights and settings.
    A function's weights cannot be seen. Its name serves as its fingerprint, and functions of one
    name are told apart by their probes, or failing those by the objects that they hold.
    A service too is known by its model's name and its probe.
    """

    origin: Origin
    kind: Kind
    fingerprint: str
    function: Callable[[Any], Any] | None = None
    probe: Probe | None = None
    english_only: bool = False
    """Whether nobody named it, and it was taken because the first texts were English."""
    adaptation: Adaptation | None = None
    is_given: bool = False
    """Whether the user named it, and not only a file. It is not saved."""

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
        network = find_network(Origin.of(os.fspath(spec), like), device)
        kind = kind if kind and kind in network.kinds else network.kinds[0]
        adaptation = network.training.adaptation if network.training else None
        probe = None
        if network.origin.addresses:
            probe = Probe.of_output(network.embed(TEXT, PROBE_TEXTS[:1], str), [])
        found = cls(network.origin, kind, network.fingerprint, probe=probe, adaptation=adaptation)
        return replace(found, is_given=True)

    @classmethod
    def of_vectors(cls, name: str) -> Self:
        """Return the encoder that a user says made some vectors. It is only a name."""
        return cls(Origin(name), VECTOR, fingerprint([], name))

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

    @cached_property
    def is_service(self) -> bool:
        """Whether a service makes any of its numbers, which are then not the same each time."""
        return self.kind is TEXT and bool(self.origin.addresses)

    @property
    def spec(self) -> BackboneSpec | None:
        """What a user would pass as the backbone, or None for a default or what cannot be run."""
        # Passing an address counts as consent, wherever in a file's name for an encoder it stands.
        is_allowed = self.is_given or (
            self.is_service and are_listed(re.findall(r"\w+://[^+]*", self.name))
        )
        if self.english_only or self.kind is VECTOR or ("://" in self.name and not is_allowed):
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
            tolerance = SERVICE_TOLERANCE if self.is_service else PROBE_TOLERANCE
            return self.probe.matches(other.probe, tolerance)
        return not at_hand or _have_same_contents(self.function, other.function)

    def suits(self, known: "Encoder | None") -> bool:
        """Return whether its vectors may go into a model of that encoder, as far as is known."""
        if known is None:
            return self.kind is VECTOR
        return self.name == known.name if VECTOR in (self.kind, known.kind) else self == known

    def record(self) -> dict[str, Any]:
        """Return what a file keeps of the encoder, ready for JSON."""
        record: dict[str, Any] = {
            "name": self.name,
            "kind": self.kind.name,
            "fingerprint": self.fingerprint,
        }
        if self.kind.default_encoder:
            record |= self.origin.record()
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
        origin, fingerprint = Origin.from_record(record["name"], record), record["fingerprint"]
        is_short = type(fingerprint) is str and len(fingerprint) <= MAX_FINGERPRINT_CHARS
        expect(is_short, "an encoder's fingerprint")
        kind = {**COLUMN_KINDS, ANY.name: ANY, VECTOR.name: VECTOR}[record["kind"]]
        probe = adaptation = None
        if "probe" in record:
            shape, output = record["probe"]
            expect(all(type(n) is int and n > 0 for n in shape) and prod(shape) <= 2**24, "a shape")
            expect(list(map(type, output)) == [float] * PROBE_NUMBERS, "a probe's output")
            probe = Probe(list(shape), output)
        if "adaptation" in record:
            adaptation = Adaptation.from_record(record["adaptation"])
            expect(kind.default_encoder, "no adapted function")
        expect(not (kind is TEXT and origin.addresses) or probe, "a service's probe")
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
        is_whole = self.origin.plain or self.origin.halves or self.is_service or self.adaptation
        if width == 2 * dim and not is_whole:
            return self.of(self.name, TEXT, device, self.origin._replace(plain=True, is_fine=False))
        raise SumfitError(
            f"A row has {dim:,} numbers, and the encoder {quoted(self.name)} gives {width:,}. Name "
            "the one that made them, or leave the backbone out."
        )

    def network(self, device: str | None) -> Network:
        """Return the loaded network. Raise if its files are not those that the model knew."""
        network = self._networks.get(device)
        if network is None:
            network = find_network(self.origin, device, self.fingerprint, self.is_given)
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
        embed: Callable[..., Array] = partial(network.embed, self.kind, where=where)
        if self.is_service:
            embed = partial(self._embed_and_probe, embed)
        if self.kind is TEXT:
            return embed_texts(items, network, embed, is_adapted=self.adaptation is not None)
        return embed(items)

    def _embed_and_probe(self, embed: Callable[..., Array], windows: list[str]) -> Array:
        """Return a service's embeddings. Raise if one more, of a fixed text, is not as it was."""
        vectors = embed([*windows, PROBE_TEXTS[0]])
        if replace(self, probe=Probe.of_output(vectors[-1], [])) != self:
            raise ServiceError(
                f"The service {quoted(self.name)} now gives other embeddings than those that this "
                "model learned. Restore its model, or learn a new one. Nothing was changed."
            )
        return vectors[:-1]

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
    if known and known.is_service and backbone == known.name:
        return replace(known, is_given=True)
    if callable(backbone):
        sample: object = None
        if known and known.probe:
            sample = np.zeros(known.probe.shape) if known.probe.shape else ""
        named = Encoder.of_function(backbone, sample)
    elif known and known.kind is VECTOR:
        named = replace(Encoder.of_vectors(str(backbone)), is_given=True)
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
