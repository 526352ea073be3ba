"""From examples to rows of numbers, through the encoder that a model has settled on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sumfit.backbones.encoder import DEFAULTS, BackboneSpec, Encoder, describe
from sumfit.core.arrays import Matrix
from sumfit.errors import SumfitError, quoted
from sumfit.learners.examples import Examples, arranged, check_texts, check_vectors


def encoder_for(
    first: Examples, backbone: BackboneSpec | None, device: str | None
) -> Encoder | None:
    """A new model's encoder: the one named, the one that made the vectors, or the default."""
    spec = DEFAULTS.get(first.kind) if backbone is None else backbone
    if spec is None:
        return first.encoder
    return Encoder.of(spec, first.encoder.kind if first.encoder else first.kind, device)


def same_encoder(
    own: Encoder | None, backbone: BackboneSpec | None, device: str | None
) -> Encoder | None:
    """A model's encoder, by another route if one is named: a moved folder, or a function."""
    if backbone is None or (own and backbone == own.name):
        return own
    named = Encoder.of(backbone, own.kind if own else None, device)
    if named != own:
        raise SumfitError(
            f"The model's encoder is {describe(own)}, not {describe(named)}, and cannot change. "
            "Leave the backbone out, or start a new model."
        )
    return named


def embed(
    examples: Examples,
    encoder: Encoder | None,
    device: str | None,
    features: Sequence[str] | None,
    dim: int | None,
) -> Matrix:
    """Finite rows, with ``dim`` columns in the order of ``features``, where those are known."""
    if examples.kind == "vector":
        if examples.encoder not in (None, encoder):
            raise SumfitError(
                f"The embeddings at {examples.place(0)} are by {describe(examples.encoder)}, but "
                f"the model's encoder is {describe(encoder)}. Embed with that one."
            )
        check_vectors(examples.inputs, examples)
        x = arranged(examples.inputs, examples.columns.get("features"), features)
    elif encoder is None or encoder.kind not in (examples.kind, "any"):
        raise SumfitError(
            f"The input at {examples.place(0)} is {examples.kind}, but this model reads "
            f"{encoder.kind if encoder else 'rows of numbers'}. Give it that kind of input."
        )
    else:
        if examples.kind == "text":
            check_texts(examples)
        x = encoder.embed(examples.inputs, device, examples.place)
        check_vectors(x, replace(examples, columns={}))
    if dim is not None and x.shape[1] != dim:
        raise SumfitError(
            f"X has {x.shape[1]} features, but sumfit is expecting {dim} features as input "
            f"(at {examples.place(0)}). Give rows like the earlier ones."
        )
    return x


@dataclass
class Embedder:
    """Embeds parts with no model. The first that it meets settles the encoder and the columns."""

    backbone: BackboneSpec | None
    device: str | None
    _first: Examples | None = None

    def __call__(self, part: Examples) -> Examples:
        first = self._first or replace(part, encoder=encoder_for(part, self.backbone, self.device))
        dim = first.inputs.shape[1] if self._first else None
        x = embed(part, first.encoder, self.device, first.columns.get("features"), dim)
        done = replace(part, kind="vector", inputs=x, encoder=first.encoder, columns=first.columns)
        self._first = self._first or done
        return done


def require_same(action: str, traits: Mapping[str, Any]) -> None:
    """Refuse to combine two models unless each pair of traits is equal."""
    for trait, (mine, theirs) in traits.items():
        if mine != theirs:
            show = describe if trait == "encoders" else quoted
            raise SumfitError(
                f"Cannot {action} models with different {trait}: {show(mine)} and {show(theirs)}. "
                "Learn every shard with the same settings."
            )
