"""The operation that describes classes in words, so that they need no rows to be predicted."""

import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from typing import Any

from sumfit.data.arguments import as_rows
from sumfit.data.examples import Examples
from sumfit.data.labels import as_labels, check_class_count, check_spelling, lookalikes
from sumfit.encoders.kinds import ANY, TEXT
from sumfit.encoders.texts import Languages
from sumfit.errors import SumfitError, listed, quoted
from sumfit.limits import MAX_DESCRIPTION_CHARS
from sumfit.model.model import Model
from sumfit.model.revisions import check_not_retired
from sumfit.model.shell import Outcome, encoder_notes
from sumfit.model.starting import started


def describe(
    model: Model, given: Mapping[Any, str | None] | Iterable[str], *, as_typed: bool = False
) -> Outcome[Model]:
    """Set descriptions by label, or with None remove them. Labels alone describe themselves.

    Args:
        as_typed: Accept a label that differs from another only in case or spacing.
    """
    model.check_can_learn("take descriptions")
    pairs = list(given.items()) if hasattr(given, "items") else []
    # A pandas series has items too, and is a list of labels if its index is only row numbers.
    if not isinstance(given, Mapping) and not any(isinstance(key, str) for key, _ in pairs):
        names = list(given) if isinstance(given, Set) else as_rows(given, "The list of labels")
        pairs = [(label, in_words(label)) for label in names]
    if not pairs:
        raise SumfitError("There are no descriptions. Give at least one label.")
    labels = as_labels([k for k, _ in pairs], model.labels, False, "description {}".format)
    added = {k: text for k, (_, text) in zip(labels, pairs, strict=True) if text is not None}
    removed = set(labels) - added.keys()
    if absent := removed - model.annex.descriptions.keys():
        raise SumfitError(
            f"There is no description of {listed(absent)} to remove. Check the label."
        )
    new = added.keys() - set(model.labels)
    check_class_count(len(model.labels) + len(new))
    check_not_retired(model, labels)
    notes = check_spelling(lookalikes(model.labels, new), as_typed)
    ready = _ready_for(model, added) if added else model
    kept = {k: text for k, text in model.annex.descriptions.items() if k not in removed}
    return ready.commit(
        {"described": len(added), "removed": len(removed)},
        notes + encoder_notes(model, ready),
        undoable=True,
        annex=replace(model.annex, descriptions=kept | added),
    )


def in_words(label: Any) -> str:
    """``card_arrival`` and ``cardArrival`` read "card arrival"."""
    if not isinstance(label, str):
        raise SumfitError(f"The label {quoted(label)} is not a word. Give it a description.")
    return re.sub(r"[_/.-]+|(?<=[a-z])(?=[A-Z])", " ", label).strip() or label


def _ready_for(model: Model, texts: Mapping[Any, Any]) -> Model:
    """The model, with an encoder if it was blank. Refuses texts that it could not embed later."""
    examples = Examples(
        TEXT, [*texts.values()], source="the description of", numbers=[*map(quoted, texts)]
    )
    examples.check()
    TEXT.check_learnable(examples.inputs, examples.where)
    for row, text in enumerate(examples.inputs):
        if not isinstance(text, str) or len(text) > MAX_DESCRIPTION_CHARS:
            raise SumfitError(
                f"The input at {examples.where(row)} is not one text of at most "
                f"{MAX_DESCRIPTION_CHARS:,} characters. Shorten it."
            )
    if model.blank and not model.encoder:
        model = replace(model, encoder=examples.new_encoder(model.backbone, model.device))
    if model.reads not in (TEXT, ANY):
        raise SumfitError("Only a model that reads text takes descriptions. Give it rows instead.")
    examples.check_language(model.encoder, Languages())
    dim = model.embed(examples.take(slice(1))).shape[1]
    return started(model, dim) if model.blank else model
