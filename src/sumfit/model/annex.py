"""What depends on a model's history. It is saved with the sums, and left out of the digest."""

import bz2
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.budget import format_size
from sumfit.core.ledger import LONG, UNNAMED, Correction
from sumfit.core.priors import PRIORS
from sumfit.core.tally import Label
from sumfit.core.timeline import Timeline
from sumfit.data.columns import check_saved_columns
from sumfit.data.labels import check_saved_labels
from sumfit.errors import SumfitError, expect, whole_number
from sumfit.limits import MAX_CLASSES, MAX_DESCRIPTION_CHARS, MAX_ROWS
from sumfit.model.scorecard import Scorecard
from sumfit.model.spending import Spend
from sumfit.storage.format import canonical, parse_json

# How far a model may move from the one that was calibrated. `benchmarks/trust.py` measures these.
MOST_CLASS_CHANGE = 0.2
"""The share of its classes that may come or go."""

ROW_RANGE = (0.75, 4.0)
"""Its rows, as a multiple of those that it had."""

CORRECTION_BYTES, KEY_BYTES = 32, 40
"""The room that is allowed for each correction, and for each idempotency key."""

_MOST_TEXT = 2**25


class Quantiles(NamedTuple):
    """Some of a sample's order statistics: the value at each rank, counting from 1."""

    size: int
    ranks: list[int]
    values: list[float]

    @classmethod
    def of(cls, sample: Array) -> Self:
        ranks = np.unique(np.geomspace(1, len(sample), 96).astype(int))
        values = np.sort(sample)[ranks - 1]
        # Short in JSON, and rounded down so that no promise is broken by it.
        short = [float(f"{value - 1e-4 * abs(value):.5g}") for value in values]
        return cls(len(sample), ranks.tolist(), short)

    def below(self, share: float) -> float:
        """A value that at most this share of fresh draws fall below, on average."""
        usable = np.searchsorted(self.ranks, share * (self.size + 1) + 1e-9, side="right")
        return self.values[usable - 1] if usable else -np.inf

    @classmethod
    def from_saved(cls, saved: Any) -> Self:
        size, ranks, values = saved
        ranks = [whole_number("rank", n, 1, whole_number("size", size, 1, MAX_ROWS)) for n in ranks]
        expect(len(ranks) == len(values) > 0 and ranks == sorted(ranks), "quantiles")
        expect(all(type(value) is float for value in values), "quantiles")
        return cls(size, ranks, values)


@dataclass(frozen=True)
class Calibration:
    """What a sample of in-scope rows showed, and what the model was like at the time."""

    rows: int
    class_count: int
    classes: tuple[Label, ...]
    """The model's classes now."""

    newer: frozenset[Label]
    """Those of them that came after the calibration."""

    familiarities: Quantiles
    sharpening: list[float] | None = None
    """The logarithm of the factor on the logits, for a close call and for a clear one."""

    truths: Quantiles | None = None
    """Of the probability given to the true label."""

    untuned: bool = False
    """It was made in format 1, and holds only for the readout of that time, which it keeps on."""

    def after_change(self, classes: Sequence[Label], rows: int) -> Self | None:
        """For a model that now has these classes and rows. None if it no longer holds there."""
        newer = frozenset(classes) - (set(self.classes) - self.newer)
        gone = self.class_count - (len(classes) - len(newer))
        if len(newer) + gone > MOST_CLASS_CHANGE * max(len(classes), self.class_count):
            return None
        fewest, most = (share * self.rows for share in ROW_RANGE)
        return (
            replace(self, classes=tuple(classes), newer=newer) if fewest <= rows <= most else None
        )

    @property
    def newer_positions(self) -> list[int]:
        return [n for n, label in enumerate(self.classes) if label in self.newer]


@dataclass(frozen=True)
class Annex:
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Column names by role, as in ``Examples``."""

    prior: str | Mapping[Label, float] | None = None
    """A name in ``PRIORS``, or weights by label. None stands for the model's default."""

    calibration: Calibration | None = None
    corrections: tuple[Correction, ...] = ()
    """Oldest first."""

    keys: tuple[str, ...] = ()
    """Hashes of the latest writes' idempotency keys, and of their requests."""

    descriptions: Mapping[Label, str] = field(default_factory=dict)
    """Each is embedded when the readout is solved, and counts there as one row of its class."""

    preferences: Mapping[Label, float] = field(default_factory=dict)
    """By task, as they were chosen."""

    scorecards: Mapping[Label, Scorecard] = field(default_factory=dict)
    """By task, oldest first: how its rows were answered before they were learned."""

    lost_corrections: bool = False
    """Whether the sums have corrections that are no longer listed."""

    spends: tuple[Spend, ...] = ()
    """The private releases that were made from the model, or that it is made of."""

    def corrections_in(self, task: Label) -> list[Correction]:
        return [correction for correction in self.corrections if correction.task == task]

    def only_of(self, tasks: Sequence[Label]) -> Self:
        """With nothing of any other task."""
        known, chosen, cards = set(tasks), self.preferences, self.scorecards
        chosen = {name: chosen[name] for name in tasks if name in chosen}
        return replace(
            self,
            corrections=tuple(c for c in self.corrections if c.task in known),
            preferences=chosen if any(chosen.values()) or len(chosen) < len(known) else {},
            scorecards={name: cards[name] for name in tasks if name in cards},
        )

    @property
    def untuned(self) -> bool:
        return bool(self.calibration and self.calibration.untuned)

    def after_change(self, classes: Sequence[Label], rows: int) -> Self:
        """With nothing left of classes that have gone, nor a calibration that no longer holds."""
        prior = self.prior
        if isinstance(prior, Mapping):
            prior = {label: prior[label] for label in classes if label in prior} or None
        calibration = self.calibration and self.calibration.after_change(classes, rows)
        return replace(self, prior=prior, calibration=calibration)

    def relabel(self, names: Mapping[Label, Label], classes: Sequence[Label]) -> Self:
        """Rename some of ``classes``. Those given one name become one."""
        prior, calibration = self.prior, self.calibration
        if isinstance(prior, Mapping):
            weights: dict[Label, float] = defaultdict(float)
            for label in filter(prior.__contains__, classes):
                weights[names.get(label, label)] += prior[label]
            prior = dict(weights)
        if calibration:
            now = tuple(sorted({names.get(label, label) for label in classes}))
            newer = frozenset(names.get(label, label) for label in calibration.newer)
            calibration = replace(calibration, classes=now, newer=newer)
        corrections = tuple(c._replace(label=names.get(c.label, c.label)) for c in self.corrections)
        # Of classes that become one, the one that keeps its name keeps its description.
        described = sorted(self.descriptions, key=lambda k: (names.get(k, k) == k, k))
        descriptions = {names.get(k, k): self.descriptions[k] for k in described}
        return replace(
            self,
            prior=prior,
            calibration=calibration,
            corrections=corrections,
            descriptions=descriptions,
        )

    def within(self, share: int, spare: int) -> Self:
        """Fit a share of the budget, by dropping the oldest keys, scorecards and corrections.

        Corrections may also use the ``spare`` bytes that the fingerprints leave of their share.
        """
        corrections = self.corrections[-((share + spare) // CORRECTION_BYTES) :]
        annex = replace(self._keeping(corrections), keys=self.keys[-(share // KEY_BYTES) :])
        while annex.array.nbytes > share + (spare if annex.corrections else 0):
            if cards := list(annex.scorecards.items()):
                annex = replace(annex, scorecards=dict(cards[len(cards) // 4 + 1 :]))
                continue
            if not annex.corrections:
                raise SumfitError(
                    "The column names, descriptions, prior, preferences and releases take "
                    f"{format_size(annex.array.nbytes)}, and this budget keeps "
                    f"{format_size(share)} for them. Shorten or drop them, or raise the budget."
                )
            annex = annex._keeping(annex.corrections[len(annex.corrections) // 4 + 1 :])
        return annex

    def _keeping(self, corrections: tuple[Correction, ...]) -> Self:
        is_lost = self.lost_corrections or len(corrections) < len(self.corrections)
        return replace(self, corrections=corrections, lost_corrections=is_lost)

    @cached_property
    def array(self) -> Array:
        prior = sorted(self.prior.items()) if isinstance(self.prior, Mapping) else self.prior
        saved: dict[str, Any] = {"columns": self.columns, "prior": prior or "default"}
        saved["corrections"] = [c[:3] if c.task == UNNAMED else c for c in self.corrections]
        saved |= {"keys": self.keys, "preferences": list(self.preferences.items())}
        saved["scorecards"] = [[name, *card.record()] for name, card in self.scorecards.items()]
        saved["descriptions"] = sorted(self.descriptions.items())
        saved |= {"lost_corrections": self.lost_corrections, "spends": self.spends}
        if own := self.calibration:
            saved |= {
                name: getattr(own, name)
                for name in ("familiarities", "sharpening", "truths", "untuned")
            }
            saved["calibrated"] = [own.rows, own.class_count, own.newer_positions]
        text = canonical({name: value for name, value in saved.items() if value})
        return np.frombuffer(bz2.compress(text.encode(), 1), np.uint8)

    @classmethod
    def from_array(cls, array: Array, timeline: Timeline, retired: Collection[Label]) -> Self:
        tally = timeline.tally
        saved = parse_json(bz2.BZ2Decompressor().decompress(array.tobytes(), _MOST_TEXT))
        keys = tuple(saved.get("keys", ()))
        expect(all(re.fullmatch("[0-9a-f]{24}", key) for key in keys), "idempotency keys")
        descriptions = _descriptions(saved.get("descriptions", []), retired)
        classes = check_saved_labels(sorted({*tally.labels, *descriptions}.difference(retired)))
        calibration = None
        if "familiarities" in saved:
            # Format 1 does not say what the model was like, so it is taken to be unchanged.
            rows, count, new = saved.get("calibrated", [tally.rows, len(classes), ()])
            powers, truths = saved.get("sharpening"), saved.get("truths")
            expect(powers is None or [abs(p) < 50 for p in powers] == [True] * 2, "two powers")
            calibration = Calibration(
                whole_number("number of rows", rows, 0, MAX_ROWS),
                whole_number("number of classes", count, 0, MAX_CLASSES),
                tuple(classes),
                frozenset(classes[whole_number("class", n, 0, MAX_CLASSES)] for n in new),
                Quantiles.from_saved(saved["familiarities"]),
                powers,
                None if truths is None else Quantiles.from_saved(truths),
                "untuned" in saved or "calibrated" not in saved,
            )
        columns = check_saved_columns(saved.get("columns", {}))
        prior = _prior(saved.get("prior", "balanced"))  # which format 1 leaves unsaid
        corrections = _corrections(saved.get("corrections", ()), timeline)
        chosen = dict(saved.get("preferences", ()))
        cards = {name: Scorecard.from_record(*own) for name, *own in saved.get("scorecards", ())}
        expect(chosen.keys() | cards.keys() <= timeline.rows.keys(), "its own tasks")
        expect(all(type(w) is float and 0 <= w <= 1 for w in chosen.values()), "preferences")
        expect(not chosen or any(chosen.get(name, 1) for name in timeline.rows), "a preferred task")
        # Format 1 does not say so, but then its whole ledger falls short of the rows.
        listed = timeline.ledger.size + sum(own.weight for own in corrections)
        is_lost = "lost_corrections" in saved or (timeline.ledger.complete and listed < tally.rows)
        spends = tuple(map(Spend.from_record, saved.get("spends", ())))
        annex = cls(columns, prior, calibration, corrections, keys, descriptions, chosen, cards)
        return replace(annex, lost_corrections=is_lost, spends=spends)


def _prior(saved: Any) -> str | dict[Label, float] | None:
    if isinstance(saved, str):
        expect(saved in (*PRIORS, "default"), "a prior")
        return None if saved == "default" else saved
    check_saved_labels([label for label, _ in saved])
    expect(saved and all(type(w) is float and 1e-101 < w < 1e110 for _, w in saved), "a prior")
    return dict(saved)


def _descriptions(saved: Any, retired: Collection[Label]) -> dict[Label, str]:
    expect(not set(check_saved_labels([label for label, _ in saved])) & set(retired), "classes")
    expect(
        all(type(t) is str and len(t) <= MAX_DESCRIPTION_CHARS for _, t in saved), "descriptions"
    )
    return dict(saved)


def _corrections(saved: Any, timeline: Timeline) -> tuple[Correction, ...]:
    corrections = tuple(Correction(*entry) for entry in saved)
    for label, fingerprint, weight, task in corrections:
        expect(type(label) is type(timeline.tally.labels[0]), "a correction's label")
        expect(task in timeline.tasks, "a correction's task")
        whole_number("fingerprint", fingerprint, 0, LONG - 1)
        whole_number("weight", weight, 1, MAX_ROWS)
    return corrections
