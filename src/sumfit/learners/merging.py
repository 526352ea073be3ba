"""Adding one model to another, and taking it out again."""

from collections import Counter
from dataclasses import replace
from typing import Any

from sumfit.backbones.encoder import BackboneSpec
from sumfit.errors import SumfitError, listed
from sumfit.learners.embedding import require_same
from sumfit.learners.labels import (
    checked,
    variants,
)
from sumfit.learners.learning import require_ledgers, with_backbone
from sumfit.learners.model import Model
from sumfit.learners.settings import METHODS


def merge(model: Model, other: Model) -> Model:
    """The model of both models' rows, at the narrower of their widths."""
    other = _alike(model, other, "merge")
    columns = other.annex.columns | model.annex.columns
    return model.changed(
        summary=model.learned.add(other.learned),
        ledger=model.ledger and other.ledger and model.ledger.plus(other.ledger),
        retired=(model.retired | other.retired).difference(model.classes, other.classes),
        annex=replace(
            model.annex,
            columns=columns,
            corrections=model.annex.corrections + other.annex.corrections,
        ),
    )


def subtract(model: Model, other: Model, force: bool = False) -> Model:
    """Unlearn all the rows of another model."""
    other = _alike(model, other, "subtract")
    require_ledgers(force, model, other)
    ledger = None
    if model.ledger and other.ledger:
        if absent := model.ledger.lacks(other.ledger):
            raise SumfitError(
                f"Cannot subtract: the other model has rows labelled {listed(absent)} that this "
                "one never learned, or has already forgotten. Subtract only a merged shard, once."
            )
        ledger = model.ledger.minus(other.ledger)
    mine, theirs = Counter(model.annex.corrections), Counter(other.annex.corrections)
    if theirs - mine:
        raise SumfitError(
            "Cannot subtract: the other model has corrections that this one lacks. Undo them."
        )
    annex = replace(model.annex, corrections=tuple((mine - theirs).elements()))
    return model.changed(summary=model.learned.add(other.learned, -1), ledger=ledger, annex=annex)


def emptied(blank: Model, like: Model, backbone: BackboneSpec | None) -> Model:
    """A model with its own settings and no rows, ready to have ``like`` merged into it."""
    blank = with_backbone(
        replace(
            blank,
            encoder=like.encoder,
            multilabel=like.multilabel,
            annex=replace(like.annex, corrections=(), keys=()),
        ),
        backbone,
    )
    with blank.room(like.labels) as room:
        return replace(blank, summary=blank.settings.start(like.learned.dim, room))


def check_harmless(model: Model, other: Model) -> None:
    """Refuse a merge that is sound, but more likely a slip than meant."""
    other = _alike(model, other, "merge")
    if model.ledger and other.ledger and other.labels and not model.ledger.lacks(other.ledger):
        raise SumfitError(
            "The model already has every row of this shard, so they would count twice. "
            "If that is meant, merge with force."
        )
    if twins := variants({*model.labels, *other.labels}, set(other.labels) - set(model.labels)):
        raise SumfitError(
            f"The labels {listed(twins)} differ only in case or spacing. Rename one, or merge with "
            "force if they are two classes."
        )
    if other.learned.width < model.learned.width and other.settings != model.settings:
        raise SumfitError(
            f"Merging would narrow the model for good, from width {model.learned.width:,} to "
            f"{other.learned.width:,}. Learn the shard with the same budget, or merge with force."
        )


def _alike(model: Model, other: Model, action: str) -> Model:
    """The other model with labels of this one's type, if their sums can be added at all."""
    features = [m.annex.columns.get("features") for m in (model, other)]
    narrows = "budget" in METHODS[model.settings.method]
    traits: dict[str, Any] = {
        "methods": (model.settings.method, other.settings.method),
        "numbers of labels to a row": [
            "several" if m.multilabel else "one" for m in (model, other)
        ],
        "forms": (model.learned.form, other.learned.form) if model.dim == other.dim else (0, 0),
        "seeds": (model.settings.seed, other.settings.seed),
        "gammas": (model.settings.gamma, other.settings.gamma),
        "widths": (None, None) if narrows else (model.settings.width, other.settings.width),
        "encoders": (model.encoder, other.encoder),
        "numbers of columns": (model.learned.dim, other.learned.dim),
        "columns": features if all(features) else (None, None),
    }
    require_same(action, traits)
    labels = checked(other.labels, model.labels, False, lambda n: f"the other model's class {n}")
    names = {old: new for old, new in zip(other.labels, labels, strict=True) if old is not new}
    if not names:
        return other
    return other.relabelled(names)
