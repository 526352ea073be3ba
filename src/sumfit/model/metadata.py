"""What depends on a model's history: its columns, prior, calibration, corrections and so on.

It is saved beside the sums, as the tensor ``annex``, and the digest leaves it out.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, Self

from sumfit.data.columns import (
    DATE,
    EMPTY,
    INPUT_ROLES,
    cell_kinds,
    check_saved_columns,
    joined_columns,
)
from sumfit.data.labels import as_label, check_saved_labels
from sumfit.errors import SumfitError, expect, format_size, whole_number
from sumfit.limits import MAX_DESCRIPTION_CHARS, MAX_ROWS
from sumfit.linalg import Array
from sumfit.linalg.state import from_json, to_json
from sumfit.model import checked_keys
from sumfit.model.ledger import LONG, Correction
from sumfit.model.records import Calibration, Scorecard, Spend
from sumfit.model.tasks import UNNAMED, Timeline
from sumfit.readouts.base import PRIORS
from sumfit.sums.base import Label

CORRECTION_BYTES, KEY_BYTES = 32, 40
"""The room that is allowed for each correction, and for each idempotency key."""
LASTING_ROLES = ("label", "separator", "task", "time", *INPUT_ROLES)
"""The roles whose names stay for good, if a model's first rows or rows with no task gave them."""
_FORMAT_OF = "format of "


@dataclass(frozen=True)
class ColumnRecord:
    """A model's columns, and which tasks showed how they are written.

    A *notation* is the part of the roles that files may differ in: the ``LASTING_ROLES``, a
    decimal comma, and each date's format. It goes with the last task that had it.
    """

    roles: Mapping[str, Any] = field(default_factory=dict)
    """Column names by role, as in ``data.columns``."""
    declared: frozenset[str] = frozenset()
    """The columns whose kind a user gave with the first rows, so that no row decided it."""
    lasting: Mapping[str, Any] = field(default_factory=dict)
    """The notation that belongs to no task."""
    by_task: Mapping[Label, Mapping[str, Any]] = field(default_factory=dict)

    def with_roles(self, roles: Mapping[str, Any], declared: Collection[str]) -> Self:
        """Return it with a batch's columns and ``declared`` kinds. Raise if a kind differs."""
        joined = joined_columns(self.roles, roles)
        return replace(self, roles=joined, declared=self.declared.union(declared))

    def with_notation(
        self, notation: Mapping[str, Any], tasks: Iterable[Label], has_rows: bool
    ) -> Self:
        """Record that these tasks were written so, in a model that already ``has_rows`` or not."""
        by_task, lasting = dict(self.by_task), self.lasting
        # Inputs are named as the model names them, whatever their order in the batch.
        notation = {**notation, **{k: self.roles[k] for k in INPUT_ROLES if k in notation}}
        for task in tasks:
            if task == UNNAMED or not has_rows:
                given = {role: notation[role] for role in LASTING_ROLES if role in notation}
                lasting = joined_columns(lasting, given)
            rest = {role: value for role, value in notation.items() if lasting.get(role) != value}
            by_task[task] = joined_columns(by_task.get(task, {}), rest)
        return replace(self, lasting=lasting, by_task=by_task)

    def plus(self, other: Self, has_rows: bool) -> Self:
        """Add the record of a merged shard."""
        total = self.with_roles(other.roles, () if has_rows else other.declared)
        for task, notation in other.by_task.items():
            total = total.with_notation(joined_columns(other.lasting, notation), [task], has_rows)
        return total

    def for_shard(self) -> Self:
        """Return the record for a model with no rows that reads them as this one does."""
        return replace(self._implied_by(self.roles, ()), declared=self.declared)

    def only_of(self, tasks: Sequence[Label]) -> Self:
        """Drop the notation that only other tasks had."""
        by_task = {task: self.by_task.get(task, {}) for task in tasks}
        if self.by_task.keys() <= by_task.keys():
            return replace(self, by_task=by_task)
        left = reduce(joined_columns, by_task.values(), self.lasting)
        shown = notation_of(self.roles)
        roles = {role: value for role, value in self.roles.items() if role not in shown}
        roles |= {role: value for role, value in left.items() if not role.startswith(_FORMAT_OF)}
        lost = shown.keys() - left.keys()
        if "features" in lost:  # and with their names, their kinds
            roles.pop("kinds", None)
        elif "kinds" in roles:
            kinds = cell_kinds(roles).items()
            roles["kinds"] = [DATE if _FORMAT_OF + name in lost else kind for name, kind in kinds]
        return replace(self, roles=roles, by_task=by_task)

    def without_kinds(self, places: Collection[int]) -> Self:
        """Let later rows settle the kinds of the columns at these positions anew."""
        kinds = cell_kinds(self.roles)
        undecided = {name for place, name in enumerate(kinds) if place in places} - self.declared
        listed = [EMPTY if name in undecided else kind for name, kind in kinds.items()]
        return replace(self, roles={**self.roles, "kinds": listed}) if undecided else self

    def record(self) -> dict[str, Any]:
        """Return its part of a file's JSON. A notation is left out if the roles alone imply it."""
        usual = self._implied_by(self.roles, self.by_task)
        unusual = [pair for pair in self.by_task.items() if pair not in usual.by_task.items()]
        lasting = [(None, self.lasting)] if self.lasting != usual.lasting else []
        notations = [*lasting, *unusual]
        return {"columns": self.roles, "declared": sorted(self.declared), "notations": notations}

    @classmethod
    def from_record(cls, saved: Mapping[str, Any], tasks: Collection[Label]) -> Self:
        """Rebuild it from a file's JSON, for a model with these tasks."""
        usual = cls._implied_by(check_saved_columns(saved.get("columns", {})), tasks)
        notations = {task: check_saved_columns(found) for task, found in saved.get("notations", ())}
        declared = frozenset(saved.get("declared", ()))
        expect(all(type(name) is str for name in declared), "names of columns")
        keys = {key for found in notations.values() for key in found} - {*LASTING_ROLES, "decimal"}
        expect(all(key.startswith(_FORMAT_OF) for key in keys), "notations")
        by_task = {task: notations.get(task, found) for task, found in usual.by_task.items()}
        return cls(usual.roles, declared, notations.get(None, usual.lasting), by_task)

    @classmethod
    def _implied_by(cls, roles: Mapping[str, Any], tasks: Iterable[Label]) -> Self:
        """Return the record of a model all of whose tasks were written as the roles say."""
        notation = notation_of(roles)
        lasting = {role: notation.pop(role) for role in LASTING_ROLES if role in notation}
        return cls(roles, frozenset(), lasting, dict.fromkeys(tasks, notation))


def notation_of(roles: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a batch's roles that says how its file was written."""
    kinds = cell_kinds(roles) if "kinds" in roles else {}
    formats = {_FORMAT_OF + name: kind for name, kind in kinds.items() if f"{DATE}:" in kind}
    return formats | {role: roles[role] for role in (*LASTING_ROLES, "decimal") if role in roles}


@dataclass(frozen=True)
class Metadata:
    """Everything that a classifier saves besides its settings, sums and fingerprints."""

    columns: ColumnRecord = field(default_factory=ColumnRecord)
    prior: str | Mapping[Label, float] | None = None
    """A name in ``PRIORS``, or weights by label. None stands for the model's default."""
    calibration: Calibration | None = None
    corrections: tuple[Correction, ...] = ()
    """The corrections that can be undone, oldest first."""
    lost_corrections: bool = False
    """Whether the sums have corrections that are no longer listed."""
    keys: tuple[str, ...] = ()
    """Hashes of the latest writes' idempotency keys, and of their requests."""
    given_descriptions: Mapping[Label, str] = field(default_factory=dict)
    merged_descriptions: Counter[tuple[Label, str]] = field(default_factory=Counter)
    """For labels that were given none, how many merged shards have each description."""
    preferences: Mapping[Label, float] = field(default_factory=dict)
    """The weights of tasks, as they were chosen."""
    scorecards: Mapping[Label, Scorecard] = field(default_factory=dict)
    """By task, oldest first: how its rows were answered before they were learned."""
    spends: tuple[Spend, ...] = ()
    """The private releases that were made from the model, or that it is made of."""
    revived: Mapping[Label, Sequence[int]] = field(default_factory=dict)
    """For each retired label that rows brought back, the ``Timeline.checksum`` of its old rows."""

    @cached_property
    def descriptions(self) -> dict[Label, str]:
        """Each label's description, which counts as one row of its class when solving."""
        first_merged = dict(reversed(list(self.merged_descriptions)))
        return first_merged | dict(self.given_descriptions)

    def corrections_in(self, task: Label) -> list[Correction]:
        return [correction for correction in self.corrections if correction.task == task]

    def with_descriptions(self, texts: Mapping[Label, str | None]) -> Self:
        """Set these labels' descriptions, or with None remove them."""
        given = {**self.given_descriptions, **texts}
        kept = {label: text for label, text in given.items() if text is not None}
        merged = {pair: n for pair, n in self.merged_descriptions.items() if pair[0] not in texts}
        return replace(self, given_descriptions=kept, merged_descriptions=Counter(merged))

    def plus(self, other: Self, has_rows: bool) -> Self:
        """Add what a merged shard brings, to that of a model which ``has_rows`` or not."""
        cards = dict(self.scorecards)
        for name, card in other.scorecards.items():
            cards[name] = cards.get(name, Scorecard()).plus(card)
        theirs = other.description_counts().items()
        new = Counter({entry: n for entry, n in theirs if entry[0] not in self.given_descriptions})
        return replace(
            self,
            columns=self.columns.plus(other.columns, has_rows),
            corrections=self.corrections + other.corrections,
            lost_corrections=self.lost_corrections or other.lost_corrections,
            merged_descriptions=self.merged_descriptions + new,
            scorecards=cards,
            spends=tuple(sorted({*self.spends, *other.spends})),
        )

    def minus(self, other: Self) -> Self:
        """Take out what ``plus`` added of a shard. Privacy that was spent stays spent."""
        cards = {
            name: card.minus(other.scorecards.get(name, Scorecard()))
            for name, card in self.scorecards.items()
        }
        return replace(
            self,
            corrections=tuple((Counter(self.corrections) - Counter(other.corrections)).elements()),
            merged_descriptions=self.merged_descriptions - other.description_counts(),
            scorecards={name: card for name, card in cards.items() if card.rows},
        )

    def description_counts(self) -> Counter[tuple[Label, str]]:
        """Return how many times each label has each description, whether given or merged."""
        return Counter(self.given_descriptions.items()) + self.merged_descriptions

    def only_of(self, tasks: Sequence[Label]) -> Self:
        """Drop all that belongs to any task but these."""
        known, cards = set(tasks), self.scorecards
        chosen = {name: self.preferences[name] for name in tasks if name in self.preferences}
        return replace(
            self,
            columns=self.columns.only_of(tasks),
            corrections=tuple(c for c in self.corrections if c.task in known),
            preferences=chosen if any(chosen.values()) or len(chosen) < len(known) else {},
            scorecards={name: cards[name] for name in tasks if name in cards},
        )

    def after_change(self, classes: Sequence[Label], rows: int) -> Self:
        """Drop the prior's weights of classes that have gone, and a lapsed calibration."""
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
        # Of classes that become one, the one that keeps its name keeps its description.
        described = sorted(self.descriptions, key=lambda k: (names.get(k, k) == k, k))
        kept = {names.get(label, label): label for label in described}.values()
        rest = self.with_descriptions(dict.fromkeys(self.descriptions.keys() - kept))
        sizes = Counter(names.get(label, label) for label in classes)
        joined = {label for label in classes if sizes[names.get(label, label)] > 1}
        given, merged = rest.given_descriptions.items(), rest.merged_descriptions.items()
        return replace(
            self,
            prior=prior,
            calibration=calibration,
            revived={names.get(k, k): old for k, old in self.revived.items() if k not in joined},
            corrections=tuple(
                c._replace(label=names.get(c.label, c.label), former=names.get(c.former, c.former))
                for c in self.corrections
            ),
            given_descriptions={names.get(k, k): text for k, text in given},
            merged_descriptions=Counter({(names.get(k, k), text): n for (k, text), n in merged}),
        )

    def within(self, share: int, spare: int) -> Self:
        """Drop the oldest keys, scorecards and corrections to fit ``share`` bytes, or else raise.

        Corrections may also use the ``spare`` bytes that the fingerprints leave of their share.
        """
        fitted = self._with_latest_corrections((share + spare) // CORRECTION_BYTES)
        fitted = replace(fitted, keys=self.keys[-(share // KEY_BYTES) :])
        while fitted.array.nbytes > share + (spare if fitted.corrections else 0):
            if cards := list(fitted.scorecards.items()):
                fitted = replace(fitted, scorecards=dict(cards[len(cards) // 4 + 1 :]))
            elif count := len(fitted.corrections):
                fitted = fitted._with_latest_corrections(count - count // 4 - 1)
            else:
                raise SumfitError(
                    "The column names, descriptions, prior, preferences and releases take "
                    f"{format_size(fitted.array.nbytes)}, and this budget keeps "
                    f"{format_size(share)} for them. Shorten or drop them, or raise the budget."
                )
        return fitted

    def _with_latest_corrections(self, count: int) -> Self:
        """Keep at most this many corrections on record, and note if any are lost."""
        lost = max(len(self.corrections) - count, 0)
        is_lost = self.lost_corrections or any(c.weight for c in self.corrections[:lost])
        return replace(self, corrections=self.corrections[lost:], lost_corrections=is_lost)

    @cached_property
    def array(self) -> Array:
        """The compressed JSON that a file holds."""
        prior = sorted(self.prior.items()) if isinstance(self.prior, Mapping) else self.prior
        merged = sorted(self.merged_descriptions.items(), key=lambda item: item[0][0])
        saved = {
            **self.columns.record(),
            **(self.calibration.record() if self.calibration else {}),
            "prior": prior or "default",
            "corrections": list(map(_correction_record, self.corrections)),
            "lost_corrections": self.lost_corrections,
            "keys": self.keys,
            "descriptions": sorted(self.given_descriptions.items()),
            "merged_descriptions": [[*entry, count] for entry, count in merged],
            "preferences": list(self.preferences.items()),
            "scorecards": [[name, *card.record()] for name, card in self.scorecards.items()],
            "spends": self.spends,
            "revived": sorted(self.revived.items()),
        }
        return to_json({name: value for name, value in saved.items() if value}, compressed=True)

    @classmethod
    def from_array(cls, array: Array, timeline: Timeline, retired: Collection[Label]) -> Self:
        """Rebuild it from a file, checking every value against the model's tasks."""
        saved = from_json(array, compressed=True)
        merged = {
            (label, text): whole_number("number of shards", count, 1, MAX_ROWS)
            for label, text, count in saved.get("merged_descriptions", ())
        }
        loaded = cls(
            columns=ColumnRecord.from_record(saved, timeline.rows),
            prior=_saved_prior(saved["prior"]),
            corrections=tuple(
                _saved_correction(timeline, *c) for c in saved.get("corrections", ())
            ),
            lost_corrections="lost_corrections" in saved,
            keys=checked_keys(saved.get("keys", ())),
            given_descriptions=dict(saved.get("descriptions", ())),
            merged_descriptions=Counter(merged),
            preferences=dict(saved.get("preferences", ())),
            scorecards={
                k: Scorecard.from_record(*card) for k, *card in saved.get("scorecards", ())
            },
            spends=tuple(map(Spend.from_record, saved.get("spends", ()))),
            revived={k: (int(rows), int(total)) for k, (rows, total) in saved.get("revived", ())},
        )
        described, chosen = loaded.description_counts(), loaded.preferences
        labels = {*timeline.tally.labels, *check_saved_labels(sorted(loaded.descriptions))}
        classes = check_saved_labels(sorted(labels.difference(retired)))
        expect({*loaded.descriptions, *loaded.revived} <= set(classes), "records of its classes")
        texts = [text for _, text in described]
        expect(all(type(t) is str and len(t) <= MAX_DESCRIPTION_CHARS for t in texts), "texts")
        expect(chosen.keys() | loaded.scorecards.keys() <= timeline.rows.keys(), "its own tasks")
        expect(all(type(w) is float and 0 <= w <= 1 for w in chosen.values()), "preferences")
        expect(not chosen or any(chosen.get(name, 1) for name in timeline.rows), "a preferred task")
        if "familiarities" not in saved:
            return loaded
        return replace(loaded, calibration=Calibration.from_record(saved, classes))


def _saved_prior(saved: Any) -> str | dict[Label, float] | None:
    """Check the prior that a file holds, and return it as ``Metadata`` does."""
    if isinstance(saved, str):
        expect(saved in (*PRIORS, "default"), "a prior")
        return None if saved == "default" else saved
    check_saved_labels([label for label, _ in saved])
    expect(saved and all(type(w) is float and 1e-101 < w < 1e110 for _, w in saved), "a prior")
    return dict(saved)


def _correction_record(correction: Correction) -> Sequence[Any]:
    """Return a correction as a file holds it, without its last fields if they are the usual."""
    if correction.is_replacement:
        return correction
    return correction[:3] if correction.task == UNNAMED else correction[:4]


def _saved_correction(
    timeline: Timeline,
    label: Any,
    fingerprint: Any,
    weight: Any,
    task: Any = UNNAMED,
    former: Any = None,
    key: Any = None,
) -> Correction:
    """Check one correction that a file holds, and return it."""
    labels = [label] if former is None else [label, as_label(former, "")]
    expect(all(type(k) is type(timeline.tally.labels[0]) for k in labels), "a correction's label")
    expect(task in timeline.tasks, "a correction's task")
    expect(key is None or whole_number("key", key, 0, 2**63 - 1) == key, "a key")
    fingerprint = whole_number("fingerprint", fingerprint, 0, LONG - 1)
    weight = whole_number("weight", weight, *((1, MAX_ROWS) if former is None else (0, 0)))
    return Correction(label, fingerprint, weight, task, former, key)
