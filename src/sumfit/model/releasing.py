"""The operation that makes a differentially private model from another.

The release is built afresh, from noisy sums and from settings. Nothing else that depends on the
rows may decide what it holds: not the model's width, nor which labels it has.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import sqrt
from typing import TYPE_CHECKING, Any

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.expansion import PEAK, Expansion
from sumfit.core.forms import Noisy, PrivateMeans, Settings
from sumfit.core.ledger import UNNAMED, Ledger
from sumfit.core.tally import Label, union
from sumfit.core.timeline import Task, Timeline
from sumfit.data.arguments import as_rows
from sumfit.data.columns import INPUT_ROLES
from sumfit.data.labels import as_labels, check_class_count
from sumfit.errors import BudgetError, SumfitError, listed, require_extra, whole_number
from sumfit.limits import MAX_CLASSES
from sumfit.model.allotment import USUAL_SLOTS
from sumfit.model.annex import Annex
from sumfit.model.model import Model
from sumfit.model.shell import Outcome
from sumfit.model.spending import Spend, spent

if TYPE_CHECKING:
    from sumfit.model.noise import Noise

# Shares of the privacy, chosen on held-out training rows.
COUNTS_SHARE, LABELS_SHARE, LEAST_GRAM_SHARE, MOST_GRAM_SHARE = 0.02, 0.1, 0.1, 0.5
HALVING_NOISE, RUINOUS_NOISE = 0.1, 2.0
"""In a class's mean. The first halves the Gram's share, and past the second little is left."""

LEAST_WIDTH, MOST_PRODUCTS = 24, 2**20
"""Fewer rows of the Gram are not worth their noise, and more products take too long to draw."""

PLANNED_ROWS = 2**17


def release(
    model: Model, epsilon: Any, delta: Any, classes: Any, rows_per_person: Any, width: Any
) -> tuple[Outcome[Model], Model]:
    """The model with the cost on record, and the release. Save the first before showing the other.

    Args:
        classes: The labels, which are public. With None they are selected privately.
        width: How many rows of the Gram to release. None goes by the settings and the noise.
    """
    spend = Spend.of(epsilon, delta, rows_per_person)
    expansion = _check_releasable(model)
    width = width if width is None else whole_number("width", width, 0, expansion.width)
    require_extra("privacy", "A private release", "opendp")
    from sumfit.model.noise import Noise

    noise, notes = Noise(spend, selects_labels=classes is None), list[str]()
    own = {label: count for label, count in model.counts.items() if label not in model.retired}
    if classes is None:
        labels, counts, threshold = noise.selected(
            {k: n for k, n in own.items() if n}, LABELS_SHARE
        )
        why = f"Left out, as too small to keep (a class needs about {threshold:,} rows)"
        if not labels:
            raise SumfitError(
                f"No class is large enough to name privately: that takes about {threshold:,} "
                "rows. Give the labels as a public list (classes=, --classes), or raise epsilon."
            )
    else:
        labels, why = _public_labels(model, classes), "Left out, as not listed"
        counts = noise.added(np.array([own.get(label, 0) for label in labels]), 1.0, COUNTS_SHARE)
        if empty := [label for label in labels if not own.get(label)]:
            notes.append(f"The model has no rows of {listed(empty)}, so those are noise alone.")
    if left_out := sorted(own.keys() - set(labels)):
        notes.append(f"{why}: {listed(left_out)}.")

    length = model.summary.greatest_length
    blur = _noise_in_a_mean(noise, expansion, length, counts)
    share = MOST_GRAM_SHARE / (1 + blur / HALVING_NOISE)  # the Gram gets what the means can spare
    if width is None:
        planned = range(MAX_CLASSES) if classes is None else labels
        width = _sure_width(model, planned, counts.values.sum()) if share >= LEAST_GRAM_SHARE else 0
    sums, gram = _exact_sums(model, labels, width)
    products = _noisy_gram(noise, gram, length, max(share, LEAST_GRAM_SHARE))
    noisy_sums = noise.added(sums, length, 1.0)
    summary = PrivateMeans.of(expansion, labels, counts, noisy_sums, products)
    columns = {
        role: model.columns[role] for role in ("label", *INPUT_ROLES) if role in model.columns
    }
    released = Model(
        settings=Settings.of(PrivateMeans.method, seed=expansion.seed),
        encoder=model.encoder,
        device=model.device,
        timeline=Timeline({UNNAMED: Task(summary, Ledger(bound=0))}),
        annex=Annex(columns, spends=(spend,)),
    )
    annex = replace(model.annex, spends=(*model.annex.spends, spend))
    facts = {"kept": labels, "left_out": left_out, "privacy": spent(annex.spends)}
    outcome = model.commit(
        facts, [*notes, *_remarks(model, spend, blur)], undoable=True, annex=annex
    )
    return outcome, released


def _check_releasable(model: Model) -> Expansion:
    """Refuse a model in which a row may count more than once, or outside the sums."""
    summary, expansion = model.summary, model.summary.linear_features
    if model.multilabel:
        why = "a row is in the sums of all its labels. Learn a model with one label to a row"
    elif model.is_private:
        why = "it is already private. Share it as it is"
    elif summary.takes_cells or summary.method is None:
        why = (
            "a table's cells have no bounds, and its categories and columns come from the rows. "
            "Scale the numbers by public ranges, and learn them with columns='embeddings' "
            "(--embeddings), or learn the text alone"
        )
    elif expansion is None:
        why = (
            "it lacks exact sums of whole embeddings, on which one row's effect is bounded. Learn "
            "the rows in exact memory, with a budget that is not very small"
        )
    elif model.annex.corrections:
        why = "a correction counts its row many times. Undo them all, and learn those rows instead"
    elif model.annex.lost_corrections or not model.ledger.bound:
        why = "it may hold corrections that are too old to undo. Learn the rows again"
    elif model.weights:
        why = (
            "its tasks' weights depend on the rows. Remove the half-life and the preferences, and "
            "any tasks that should not count"
        )
    elif model.ledger.trained:
        why = (
            "its encoder was adapted on some of its rows, and no noise covers those weights. "
            "Learn the rows with an encoder that has not seen them"
        )
    else:
        return expansion
    raise SumfitError(f"This model cannot be released privately: {why}.")


def _public_labels(model: Model, classes: Any) -> list[Label]:
    given = list(classes) if isinstance(classes, set | frozenset) else as_rows(classes, "classes")
    labels = union(as_labels(list(given), model.labels, False, "class {}".format))
    check_class_count(len(labels))
    if not labels:
        raise SumfitError("The list of classes is empty. List them, or leave it out.")
    if model.classes and set(labels).isdisjoint(model.classes):
        raise SumfitError(
            f"The model has none of the classes {listed(labels)}. Spell them as its own: "
            f"{listed(model.classes)}."
        )
    return list(labels)


def _noise_in_a_mean(noise: "Noise", expansion: Expansion, length: float, counts: Noisy) -> float:
    """Beside a row's length, if the sums had all the privacy that is left."""
    rows = max(float(counts.values.mean()), 1)
    on_a_sum = noise.scale(length, 1.0) * expansion.width**0.5
    return on_a_sum / expansion.usual_length / rows


def _sure_width(model: Model, labels: Sequence[Label], noisy_rows: float) -> int:
    """The rows of the Gram that the settings would keep for these labels and many more rows."""
    rows = max(PLANNED_ROWS, 2 ** int(max(noisy_rows, 1)).bit_length() * 4)
    counts = np.full(len(labels), -(-rows // len(labels)))
    names = [UNNAMED] if model.learned.is_plain else range(model.rules.keep or USUAL_SLOTS)
    shares, name = replace(model.allotment(names), retired=frozenset()), next(iter(names))
    with suppress(BudgetError), shares.rooms(name, None, labels, counts, rows) as (_, room):
        empty = model.summary.emptied(model.settings.options, room)
        planned = shares.reserved(name, empty, labels, counts, rows)
        if features := planned.linear_features:
            width = min(planned.width, features.width, MOST_PRODUCTS // features.width)
            return width if width >= min(LEAST_WIDTH, features.width) else 0
    return 0


def _exact_sums(model: Model, labels: list[Label], width: int) -> tuple[Array, Array]:
    if any(summary.width < width for summary in model.learned.summaries):
        raise SumfitError(
            f"The release needs a width of {width:,}, and the model is narrower: it has other "
            "labels than those listed, or has had more rows or tasks, or a smaller budget. Learn "
            "the listed classes afresh. Or pass width=0 (--width 0), if it does no harm that the "
            "release then shows this much of the model."
        )
    live = [None if label in model.retired else label for label in labels]
    sums, grams = zip(
        *(own.linear_sums(live, width) for own in model.learned.summaries), strict=True
    )
    return np.sum(sums, axis=0), np.sum(grams, axis=0)


def greatest_products(length: float) -> float:
    """The most that a row of this length adds to a Gram, with each pair of features taken once."""
    return length * sqrt((length**2 + PEAK**2) / 2)


def _noisy_gram(noise: "Noise", gram: Array, length: float, share: float) -> Noisy:
    """Each product is released once, and mirrored."""
    noisy, width = np.zeros(gram.shape), len(gram)
    if not width:
        return Noisy(noisy, 0)
    upper = np.triu_indices(width, 0, gram.shape[1])
    noisy[upper], deviation = noise.added(gram[upper], greatest_products(length), share)
    noisy[:, :width] += np.triu(noisy[:, :width], 1).T
    return Noisy(noisy, deviation)


def _remarks(model: Model, spend: Spend, blur: float) -> Iterator[str]:
    if blur > RUINOUS_NOISE:
        yield (
            "The classes have so few rows that the release is mostly noise. It takes more rows, a "
            "larger epsilon, or a merge with the releases of other sites."
        )
    repeats = (np.unique(own, return_counts=True)[1].max() for own in model.ledger.prints.values())
    if (copies := max(repeats, default=0)) > spend.rows_per_person:
        yield (
            f"Some row was learned {copies:,} times. If those are one person's, they are protected "
            "less than epsilon says, unless rows_per_person (--rows-per-person) covers them."
        )
    if model.annex.descriptions or isinstance(model.annex.prior, dict):
        yield "Descriptions and a given prior are not released."
    if model.adaptation:
        yield "The guarantee does not cover the rows that the encoder was adapted or tested on."
