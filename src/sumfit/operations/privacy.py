"""The operation that makes a differentially private model from another.

The release is built afresh, from noisy sums and from settings. Nothing else that depends on the
rows may decide what it holds: not the model's width, nor which labels it has.

A row of length at most ``B`` moves its class's count by 1, its sum by ``B``, and the Gram by
``B sqrt((B^2 + PEAK^2) / 2)``. Each gets Gaussian noise in proportion, drawn by OpenDP. Costs are
in zero-concentrated differential privacy, where they add. docs/how/privacy.md has the proof.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from importlib import import_module
from math import sqrt
from typing import Any

import numpy as np
from scipy.linalg import eigvalsh

from sumfit.data.columns import INPUT_ROLES
from sumfit.data.labels import as_labels, as_rows, check_class_count
from sumfit.errors import BudgetError, SumfitError, listed, require_extra, whole_number
from sumfit.limits import MAX_CLASSES
from sumfit.linalg import Array, inner
from sumfit.model import Outcome
from sumfit.model.budget import USUAL_SLOTS
from sumfit.model.ledger import Ledger
from sumfit.model.metadata import ColumnRecord, Metadata
from sumfit.model.model import Model
from sumfit.model.records import Spend, total_privacy
from sumfit.model.tasks import UNNAMED, Task, Timeline
from sumfit.sums import PRIVATE, Settings
from sumfit.sums.base import Label, Sums, Tally, union
from sumfit.sums.exact import ClassSums, upper_mask
from sumfit.sums.expansion import LINEAR_SLOPE, PEAK, ROW_DEVIATION, WEIGHT_DEVIATION, Expansion
from sumfit.sums.private import Noisy, PrivateMeans
from sumfit.sums.wide import WideSums

# Shares of the privacy, chosen on held-out training rows.
COUNTS_SHARE, LABELS_SHARE, LEAST_GRAM_SHARE, MOST_GRAM_SHARE = 0.02, 0.1, 0.1, 0.5
HALVING_NOISE, RUINOUS_NOISE = 0.1, 2.0
"""Noise in a class's mean: the first halves the Gram's share, and the second leaves little."""
LEAST_WIDTH, MOST_PRODUCTS = 24, 2**20
"""Fewer rows of the Gram are not worth their noise, and more products take too long to draw."""
PLANNED_ROWS = 2**17
LABELS_DELTA = 0.05
"""The share of delta that is the chance of showing a label which only one person has."""
SLACK = 1 - 1e-9
"""So that rounding cannot make the parts add up to more than the whole."""


def release(
    model: Model, epsilon: Any, delta: Any, classes: Any, rows_per_person: Any, width: Any
) -> tuple[Outcome[Model], Model]:
    """Return the model with the cost on record, and the release. Save one before showing the other.

    Args:
        classes: The labels, which are public. With None they are selected privately.
        width: How many rows of the Gram to release. None goes by the settings and the noise.
    """
    spend = Spend.of(epsilon, delta, rows_per_person)
    expansion = _check_releasable(model)
    width = width if width is None else whole_number("width", width, 0, expansion.width)
    noise, notes = Noise(spend, selects_labels=classes is None), list[str]()
    live = {label: count for label, count in model.counts.items() if label not in model.retired}
    if classes is None:
        with_rows = {label: count for label, count in live.items() if count}
        labels, counts, threshold = noise.selected(with_rows, LABELS_SHARE)
        why = f"Left out, as too small to keep (a class needs about {threshold:,} rows)"
        if not labels:
            raise SumfitError(
                f"No class is large enough to name privately: that takes about {threshold:,} "
                "rows. Give the labels as a public list (classes=, --classes), or raise epsilon."
            )
    else:
        labels, why = _public_labels(model, classes), "Left out, as not listed"
        counts = noise.added(np.array([live.get(label, 0) for label in labels]), 1.0, COUNTS_SHARE)
        if empty := [label for label in labels if not live.get(label)]:
            notes.append(f"The model has no rows of {listed(empty)}, so those are noise alone.")
    if left_out := sorted(live.keys() - set(labels)):
        notes.append(f"{why}: {listed(left_out)}.")

    length = greatest_length(model.sums, expansion)
    blur = _noise_in_a_mean(noise, expansion, length, counts)
    share = MOST_GRAM_SHARE / (1 + blur / HALVING_NOISE)  # the Gram gets what the means can spare
    if width is None:
        planned = range(MAX_CLASSES) if classes is None else labels
        is_worth_a_gram = share >= LEAST_GRAM_SHARE
        width = _planned_width(model, planned, counts.values.sum()) if is_worth_a_gram else 0
    sums, gram = _exact_sums(model, labels, expansion.width, width)
    products = _noisy_gram(noise, gram, length, max(share, LEAST_GRAM_SHARE))
    noisy_sums = noise.added(sums, length, 1.0)
    private = PrivateMeans.of(expansion, labels, counts, noisy_sums, products)
    public_roles = "label", *INPUT_ROLES
    columns = {role: model.columns[role] for role in public_roles if role in model.columns}
    released = Model(
        settings=Settings.of(PRIVATE, seed=expansion.seed),
        encoder=model.encoder,
        device=model.device,
        timeline=Timeline({UNNAMED: Task(private, Ledger(bound=0))}),
        metadata=Metadata(ColumnRecord(columns).for_shard(), spends=(spend,)),
    )
    metadata = replace(model.metadata, spends=(*model.metadata.spends, spend))
    facts = {"kept": labels, "left_out": left_out, "privacy": total_privacy(metadata.spends)}
    notes += _remarks(model, spend, blur)
    outcome = model.commit(facts, notes, undoable=True, metadata=metadata)
    return outcome, released


def _check_releasable(model: Model) -> Expansion:
    """Return the model's linear features, or raise if a row may count twice or outside the sums."""
    expansion = _whole_linear_features(model.sums)
    if model.multilabel:
        why = "a row is in the sums of all its labels. Learn a model with one label to a row"
    elif model.settings.is_private:
        why = "it is already private. Share it as it is"
    elif model.takes_cells:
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
    elif model.metadata.corrections:
        why = "a correction counts its row many times. Undo them all, and learn those rows instead"
    elif model.metadata.lost_corrections or not model.ledger.bound:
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
    """Check a user's public list of classes, and return it sorted."""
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
    """Return the noise in a class's mean, relative to a row's length, if all privacy went there."""
    rows = max(float(counts.values.mean()), 1)
    on_a_sum = noise.scale(length, 1.0) * expansion.width**0.5
    return on_a_sum / expansion.usual_length / rows


def _planned_width(model: Model, labels: Sequence[Label], noisy_rows: float) -> int:
    """Return the width that the settings would keep for many more rows, or 0 if too narrow."""
    rows = max(PLANNED_ROWS, 2 ** int(max(noisy_rows, 1)).bit_length() * 4)
    tally = replace(Tally.of_counts(dict.fromkeys(labels, -(-rows // len(labels)))), rows=rows)
    names = [UNNAMED] if model.learned.is_plain else range(model.rules.keep or USUAL_SLOTS)
    plan, name = replace(model.budget_plan(names), retired=frozenset()), next(iter(names))
    with suppress(BudgetError):
        empty = plan.within_room(name, tally, partial(model.sums.emptied, model.settings.options))
        planned = plan.reserve(name, empty, tally)
        if features := _whole_linear_features(planned):
            width = min(planned.width, features.width, MOST_PRODUCTS // features.width)
            return width if width >= min(LEAST_WIDTH, features.width) else 0
    return 0


def _whole_linear_features(sums: Sums) -> Expansion | None:
    """Return the linear features of embeddings, if these sums have exact sums of them all."""
    if not (isinstance(sums, ClassSums | WideSums) and isinstance(sums.expansion, Expansion)):
        return None
    linear = sums.expansion.linear
    return replace(sums.expansion, width=linear) if sums.expansion.width >= linear else None


def greatest_length(sums: Sums, features: Expansion) -> float:
    """Return ``B``, a bound on the L2 norm of a row's linear features. See docs/how/privacy.md."""
    root = sqrt(features.linear)
    stretch = _largest_singular_value(features) / (WEIGHT_DEVIATION * root)
    quantised = (ROW_DEVIATION + 0.5) / ROW_DEVIATION
    worst = (LINEAR_SLOPE * stretch * quantised + 0.5) * root * (1 + 1e-5)
    return min(features.length_cap, worst) if isinstance(sums, ClassSums) else worst


@lru_cache(maxsize=4)
def _largest_singular_value(features: Expansion) -> float:
    basis = features.weights.astype(float)
    return sqrt(eigvalsh(inner(basis, basis))[-1])


def _exact_sums(
    model: Model, labels: list[Label], features: int, width: int
) -> tuple[Array, Array]:
    """Return each label's sum, and the Gram's first rows. Raise if the model is too narrow."""
    if any(sums.width < width for sums in model.learned.sums):
        raise SumfitError(
            f"The release needs a width of {width:,}, and the model is narrower: it has other "
            "labels than those listed, or has had more rows or tasks, or a smaller budget. Learn "
            "the listed classes afresh. Or pass width=0 (--width 0), if it does no harm that the "
            "release then shows this much of the model."
        )
    class_sums, gram = (np.zeros((rows, features), np.int64) for rows in (len(labels), width))
    live = {label: place for place, label in enumerate(labels) if label not in model.retired}
    for sums in model.learned.sums:
        if isinstance(sums, WideSums):  # whose Gram also has the rows of any classes left out
            gram += sums.gram().leading(features).lower().T[:width].astype(np.int64)
            for label, row in zip(sums.tally.labels, sums.tally.sums, strict=True):
                if label in live:
                    class_sums[live[label]] += row[:features]
        elif isinstance(sums, ClassSums):
            for label in live.keys() & sums.classes.keys():
                record = sums.classes[label].holding(width)
                class_sums[live[label]] += record.sums
                gram[upper_mask(width, features)] += record.products
    return class_sums, gram


def greatest_products(length: float) -> float:
    """Return the L2 sensitivity of a Gram's triangle to one row of this norm, within ±PEAK."""
    return length * sqrt((length**2 + PEAK**2) / 2)


def _noisy_gram(noise: "Noise", gram: Array, length: float, share: float) -> Noisy:
    """Return a Gram's first rows with noise. Each product is released once, and mirrored."""
    noisy, width = np.zeros(gram.shape), len(gram)
    if not width:
        return Noisy(noisy, 0)
    upper = np.triu_indices(width, 0, gram.shape[1])
    noisy[upper], deviation = noise.added(gram[upper], greatest_products(length), share)
    noisy[:, :width] += np.triu(noisy[:, :width], 1).T
    return Noisy(noisy, deviation)


def _remarks(model: Model, spend: Spend, blur: float) -> Iterator[str]:
    """Yield notes on what the release is worth, and on what its guarantee does not cover."""
    if blur > RUINOUS_NOISE:
        yield (
            "The classes have so few rows that the release is mostly noise. It takes more rows, a "
            "larger epsilon, or a merge with the releases of other sites."
        )
    repeats = (np.unique(p, return_counts=True)[1].max() for p in model.ledger.prints.values())
    if (copies := max(repeats, default=0)) > spend.rows_per_person:
        yield (
            f"Some row was learned {copies:,} times. If those are one person's, they are protected "
            "less than epsilon says, unless rows_per_person (--rows-per-person) covers them."
        )
    if model.metadata.descriptions or isinstance(model.metadata.prior, dict):
        yield "Descriptions and a given prior are not released."
    if model.adaptation:
        yield "The guarantee does not cover the rows that the encoder was adapted or tested on."


class Noise:
    """The noise of one release. Each draw takes a ``share`` of the privacy that is left."""

    def __init__(self, spend: Spend, selects_labels: bool) -> None:
        self._rows, self._labels_delta = spend.rows_per_person, 0.0
        if selects_labels:
            self._labels_delta = spend.delta * LABELS_DELTA
        self.left = _cost_allowed(spend.epsilon, (spend.delta - self._labels_delta) * SLACK)

    def scale(self, sensitivity: float, share: float) -> float:
        """Return the deviation of the noise on a vector that a row moves by this length."""
        return _least_scale(sensitivity * self._rows, self.left * share * SLACK)

    def added(self, values: Array, sensitivity: float, share: float) -> Noisy:
        """Return integers, each with a discrete Gaussian added."""
        mechanism = _gaussian(scale := self.scale(sensitivity, share))
        self.left -= mechanism.map(sensitivity * self._rows)
        noisy = mechanism(np.ascontiguousarray(values, np.int64).ravel())
        return Noisy(np.reshape(noisy, values.shape).astype(float), scale)

    def selected(self, counts: Mapping[Label, int], share: float) -> tuple[list[Label], Noisy, int]:
        """Return the labels whose noisy counts pass a threshold, the counts, and the threshold.

        Raises if delta is too small for any threshold.
        """
        dp, scale, labels = _opendp(), self.scale(1.0, share), sorted(counts)
        domain = dp.map_domain(dp.atom_domain(T=str), dp.atom_domain(T="i64"))
        metric = dp.l02inf_distance(dp.absolute_distance(T=float))
        mechanism = partial(dp.m.make_gaussian_threshold, domain, metric, scale)
        # A person's rows may each have another label, or all have one.
        person = self._rows, float(self._rows), float(self._rows)
        bounds = self._rows, self._rows + 2 + int(20 * scale)
        if mechanism(bounds[1]).map(person)[1] > self._labels_delta:
            raise SumfitError(
                "Labels cannot be chosen privately at so small a delta, for so many rows to a "
                "person. Give them as a public list (classes=, --classes)."
            )
        # OpenDP gives the chance of passing a threshold, and keeps counts that merely reach it.
        threshold = 1 + dp.binary_search(
            lambda least: mechanism(least).map(person)[1] <= self._labels_delta, bounds
        )
        self.left -= mechanism(threshold).map(person)[0]
        self._labels_delta = 0.0
        passed = mechanism(threshold)({str(n): counts[label] for n, label in enumerate(labels)})
        places = sorted(map(int, passed))
        noisy = Noisy(np.array([passed[str(n)] for n in places], float), scale)
        return [labels[n] for n in places], noisy, threshold


@lru_cache(maxsize=16)
def _cost_allowed(epsilon: float, delta: float) -> float:
    """Return the zero-concentrated cost that converts to this epsilon and delta."""
    dp = _opendp()

    def converted(scale: float) -> Any:
        return dp.c.make_fix_delta(dp.c.make_zCDP_to_approxDP(_gaussian(scale)), delta)

    return _gaussian(dp.binary_search_param(converted, 1.0, (epsilon, delta), T=float)).map(1.0)


@lru_cache(maxsize=16)
def _least_scale(sensitivity: float, cost: float) -> float:
    """Return the least deviation of noise that costs no more than this."""
    return _opendp().binary_search_param(_gaussian, sensitivity, cost, T=float)


def _gaussian(scale: float) -> Any:
    """Return OpenDP's mechanism that adds discrete Gaussian noise to a vector of integers."""
    dp = _opendp()
    integers = dp.vector_domain(dp.atom_domain(T="i64"))
    return dp.m.make_gaussian(integers, dp.l2_distance(T=float), scale)


def _opendp() -> Any:
    """Import OpenDP, which is an extra, and slow to load."""
    require_extra("privacy", "A private release", "opendp")
    dp = import_module("opendp.prelude")
    dp.enable_features("contrib")
    return dp
