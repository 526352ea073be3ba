"""Fingerprints of the rows learned, to tell which rows a model has and under which labels.

Subtracting a row that was never added corrupts the sums, and they alone rarely show it.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from sumfit.encoders.adapted import EXPOSURES, TRAINED
from sumfit.errors import expect, whole_number
from sumfit.linalg import Array
from sumfit.linalg.state import State
from sumfit.sums.base import Label, Tally, Targets

LONG_BYTES, SHORT_BYTES = 6, 4
LONG, SHORT = 256**LONG_BYTES, 256**SHORT_BYTES
"""The bounds under which every fingerprint lies, whole or cut to its low 32 bits."""
MOST_SHORT = 2**17
"""Among more short fingerprints than this, an input would too often match another row's."""
ENOUGH_SAMPLED = 8
"""Fewer sampled rows than this say too little about the batch that they come from."""
FEWEST_REPEATED = 3
"""Fewer rows than this may all have known inputs by chance."""
MOST_TWINS = 0.8
"""If more of the rows than this have a twin, finding a file's rows among them says nothing."""
_NONE = np.zeros(0, np.int64)


class Correction(NamedTuple):
    """A row that a correction added ``weight`` times. Its fingerprint may be a ``SHORT`` one.

    With no weight, it is a learned row that a correction took from its ``former`` label, and whose
    ID has this ``key``.
    """

    label: Label
    fingerprint: int
    weight: int
    task: Label
    former: Label | None = None
    key: int | None = None

    @property
    def is_replacement(self) -> bool:
        return not self.weight

    @property
    def subject(self) -> tuple[Label, int]:
        """The label and the input, which all the records of one correction share."""
        return self.label, self.fingerprint


@dataclass(frozen=True, eq=False)
class Ledger:
    """Each class's fingerprints, sorted so that the order of learning leaves no mark.

    Whenever they outgrow their share of the budget, ``bound`` falls. First they are all cut to be
    ``SHORT``. Then it halves, and only those below it are kept, which leaves a sample that is the
    same in any order. A sample cannot vouch for every row, but it still shows that a whole file or
    shard was learned before.
    """

    prints: Mapping[Label, Array] = field(default_factory=dict)
    bound: int = LONG
    exposed: Counter[tuple[Label, int]] = field(default_factory=Counter)
    """How many of each class's rows have each of the ``EXPOSURES``. It is never a sample."""

    @classmethod
    def of(cls, fingerprints: Array, targets: Targets, exposure: Array | None = None) -> Self:
        """List a batch's rows, with any exposure of each to an adapted encoder."""
        prints, exposed = {}, Counter[tuple[Label, int]]()
        for label, rows, marks in _marks_by_label(fingerprints, targets):
            prints[label] = marks
            if exposure is not None:
                levels = exposure[rows]
                exposed.update((label, level) for level in levels[levels > 0].tolist())
        return cls(prints, LONG, exposed)

    @classmethod
    def pooled(cls, ledgers: Sequence[Self]) -> Self:
        """Return one ledger of all these ledgers' rows, at the lowest of their bounds."""
        if len(ledgers) == 1:
            return ledgers[0]
        groups, exposed = defaultdict(list), Counter[tuple[Label, int]]()
        bound = min((ledger.bound for ledger in ledgers), default=LONG)
        for ledger in ledgers:
            exposed.update(ledger.exposed)
            for label, marks in ledger.below(bound).prints.items():
                groups[label].append(marks)
        # A stable sort merges sorted runs in linear time.
        prints = {
            label: np.sort(np.concatenate(runs), kind="stable") if len(runs) > 1 else runs[0]
            for label, runs in groups.items()
        }
        return cls(prints, bound, exposed)

    @property
    def complete(self) -> bool:
        """Whether it lists every row, and not a sample."""
        return self.bound >= SHORT

    @property
    def size(self) -> int:
        """The number of fingerprints that it lists."""
        return sum(map(len, self.prints.values()))

    @property
    def trained(self) -> int:
        """The number of its entries that are of rows which the encoder was trained on."""
        return sum(count for (_, level), count in self.exposed.items() if level == TRAINED)

    def plus(self, other: Self) -> Self:
        return self.pooled([self, other])

    def minus(self, other: Self) -> Self:
        """Remove one copy of each of the other's fingerprints."""
        mine = self.below(other.bound)
        prints = dict(mine.prints)
        for label, theirs in other.below(self.bound).prints.items():
            where, found = mine._match(label, theirs)
            prints[label] = np.delete(prints.get(label, _NONE), where[found])
        kept = {label: marks for label, marks in prints.items() if len(marks)}
        return type(self)(kept, mine.bound, self.exposed - other.exposed)

    def saved_bytes(self, classes: int) -> int:
        """Return its size in a file, for sums with this many classes."""
        each = LONG_BYTES if self.bound == LONG else SHORT_BYTES
        return each * (self.size + classes + 1) if self.bound else 0

    def as_kept(self, fingerprints: Array) -> Array:
        """Return the fingerprints cut short, if those here are."""
        return fingerprints if self.bound == LONG else fingerprints % SHORT

    def covers(self, fingerprints: Array) -> Array:
        """Return a mask of the fingerprints that it would list, if they were learned."""
        return self.as_kept(fingerprints) < self.bound

    def below(self, bound: int) -> Self:
        """Return it with at most this bound. Lowering that also cuts the fingerprints short."""
        if bound >= self.bound:
            return self
        short = {label: marks % SHORT for label, marks in self.prints.items()}
        kept = {label: np.sort(marks[marks < bound]) for label, marks in short.items()}
        kept = {label: marks for label, marks in kept.items() if len(marks)}
        return type(self)(kept, bound, self.exposed)

    def smaller(self) -> Self:
        """Return it one step smaller: with short fingerprints, or with half of its sample."""
        return self.below(min(self.bound // 2, SHORT))

    def thinned(self, share: int, classes: int) -> Self:
        """Return as much of it as takes at most ``share`` bytes in a file."""
        ledger = self
        while ledger.saved_bytes(classes) > max(share, 0):
            ledger = ledger.smaller()
        return ledger

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        renamed = self.without_classes(names)
        for label in self.prints.keys() & names.keys():
            renamed = renamed.plus(type(self)({names[label]: self.prints[label]}))
        for (label, level), count in self.exposed.items():
            if label in names:
                renamed.exposed[names[label], level] += count
        return renamed

    def without_classes(self, labels: Collection[Label]) -> Self:
        prints = {k: marks for k, marks in self.prints.items() if k not in labels}
        exposed = Counter({k: count for k, count in self.exposed.items() if k[0] not in labels})
        return type(self)(prints, self.bound, exposed)

    def missing_rows(self, fingerprints: Array, targets: Targets) -> Array:
        """Return a mask of the rows known not to be here under these labels, or not that often."""
        missing = np.zeros(len(fingerprints), bool)
        for label, rows, marks in _marks_by_label(self.as_kept(fingerprints), targets):
            missing[rows] |= ~self._match(label, marks)[1] & (marks < self.bound)
        return missing

    def overlap(self, other: Self) -> tuple[int, int]:
        """Return how many of the other's fingerprints are here, and how many could be checked."""
        mine, theirs = self.below(other.bound), other.below(self.bound)
        found = sum(int(mine._match(*entry)[1].sum()) for entry in theirs.prints.items())
        return found, theirs.size

    def repeated_share(self, other: Self) -> float:
        """Return the share of the other's rows that are already here, or 0 if unknown."""
        found, checked = self.overlap(other)
        enough = 1 if self.complete and other.complete else ENOUGH_SAMPLED
        return found / checked if checked >= enough else 0.0

    def shared_inputs(self, other: Self) -> float:
        """Return the share of the other's checkable inputs that are here, under whatever label."""
        alike = self.below(other.bound), other.below(self.bound)
        mine, theirs = (np.concatenate([_NONE, *ledger.prints.values()]) for ledger in alike)
        return float(np.isin(theirs, mine).mean()) if len(theirs) else 0.0

    def has_most_of(self, other: Self) -> bool:
        """Return whether most of the other's inputs are here, beyond what chance would give.

        In a narrow table many rows are alike. The share of a ledger's rows that have a twin in it
        is about the chance that a new row has one there (Good and Turing).
        """
        alike = self.below(other.bound), other.below(self.bound)
        if alike[1].size < (
            FEWEST_REPEATED if self.complete and other.complete else ENOUGH_SAMPLED
        ):
            return False
        chance = max(ledger._share_with_twins() for ledger in alike)
        return chance < MOST_TWINS and self.shared_inputs(other) > (1 + chance) / 2

    def _share_with_twins(self) -> float:
        """Return the share of its rows whose input is listed more than once under one label."""
        repeats = (np.unique(marks, return_counts=True)[1] for marks in self.prints.values())
        return sum(int(counts[counts > 1].sum()) for counts in repeats) / max(self.size, 1)

    def copies(self, fingerprints: Array, multilabel: bool) -> list[tuple[int, Label]]:
        """Return the position and the label or labels of each learned copy of distinct rows."""
        labels, fingerprints = list(self.prints), self.as_kept(fingerprints)
        marks = np.concatenate([_NONE, *self.prints.values()])
        owners = np.repeat(np.arange(len(labels)), list(map(len, self.prints.values())))
        found: dict[tuple[int, int], list[Label]] = defaultdict(list)
        # A mark differs from its fingerprint only in the low bits that hold a number of labels.
        shift = len(labels).bit_length() if multilabel else 0
        near: dict[int, list[int]] = defaultdict(list)
        for row, fingerprint in enumerate(fingerprints.tolist()):
            near[fingerprint >> shift].append(row)
        for at in np.flatnonzero(np.isin(marks >> shift, fingerprints >> shift)):
            for row in near[int(marks[at]) >> shift]:
                found[row, int(marks[at] ^ fingerprints[row] ^ 1)].append(labels[owners[at]])
        copies: list[tuple[int, Label]] = []
        for (row, size), under in found.items():
            if (None in under) != (size == 0) or len(under) % max(size, 1):
                continue  # another row's fingerprint, which only lies close
            # Which copy had which labels is not kept, and any way to deal them gives the same sums.
            count = len(under) // max(size, 1)
            dealt = [tuple(sorted(set(under[n::count]) - {None})) for n in range(count)]
            if all(len(group) == size for group in dealt):
                copies += [(row, group if multilabel else group[0]) for group in dealt]
        return copies

    def lists(self, fingerprints: Array, multilabel: bool) -> Array:
        """Return, for each of some rows, whether it lists a learned copy under any label."""
        distinct, places = np.unique(fingerprints, return_inverse=True)
        return np.isin(places, [row for row, _ in self.copies(distinct, multilabel)])

    def lists_any(self, corrections: Sequence[Correction]) -> bool:
        """Return whether it lists the input of any of these corrections."""
        inputs = np.unique(np.array([c.fingerprint for c in corrections], np.int64))
        return bool(corrections and self.below(SHORT).copies(inputs, False))

    def fits(self, tally: Tally, corrections: Sequence[Correction]) -> bool:
        """Return whether a tally has at least the rows that it and the corrections list."""
        listed = Counter({label: len(marks) for label, marks in self.prints.items()})
        for correction in corrections:
            listed[correction.label] += correction.weight
        for label, _ in self.exposed:
            listed[label] = max(listed[label], sum(self.exposed[label, n] for n in EXPOSURES))
        return listed <= Counter({**tally.by_label(), None: tally.rows})

    def state(self, labels: tuple[Label, ...]) -> State:
        """Return what a file holds of it, for sums with these labels."""
        state = State({}, {})
        if self.exposed:
            counts = [self.exposed[key] for key in _exposure_keys(labels)]
            state.arrays["exposed"] = np.array(counts)
        if not self.bound:
            return state
        groups = [self.prints.get(label, _NONE) for label in (*labels, None)]
        values = np.concatenate([[len(group) for group in groups], *groups], dtype="<i8")
        long = values[:, None].view(np.uint8)[:, :LONG_BYTES]
        state.arrays["ledger"] = long.copy() if self.bound == LONG else values.astype(np.uint32)
        return State({"ledger_bound": self.bound}, state.arrays)

    @classmethod
    def from_state(cls, state: State, labels: tuple[Label, ...]) -> Self:
        exposed = Counter[tuple[Label, int]]()
        if "exposed" in state.arrays:
            counts = state.array("exposed", int, 2 * len(labels) + 2).tolist()
            expect(min(counts) >= 0, "counts of rows")
            exposed += Counter(dict(zip(_exposure_keys(labels), counts, strict=True)))
        if "ledger" not in state.arrays:
            return cls({}, 0, exposed)
        bound = whole_number("bound", state.fields["ledger_bound"], 1, LONG)
        if bound > SHORT:
            digits = state.array("ledger", np.uint8, None, LONG_BYTES)
            values = np.pad(digits, [(0, 0), (0, 8 - LONG_BYTES)]).view("<i8").ravel()
        else:
            values = state.array("ledger", np.uint32, None).astype(np.int64)
        sizes, prints = np.split(values, [len(labels) + 1])
        expect(sizes.sum() == len(prints), "as many fingerprints as the ledger lists")
        expect(bound == LONG or SHORT % bound == 0, "a bound that a ledger can have")
        expect((prints < bound).all(), "fingerprints under their bound")
        groups = zip((*labels, None), np.split(prints, np.cumsum(sizes))[:-1], strict=True)
        ledger = cls({label: group for label, group in groups if len(group)}, bound, exposed)
        expect(all((p[1:] >= p[:-1]).all() for p in ledger.prints.values()), "sorted fingerprints")
        return ledger

    def _match(self, label: Label, wanted: Array) -> tuple[Array, Array]:
        """Return where each sorted fingerprint is, and whether it is. Copies pair off in turn."""
        mine = self.prints.get(label, _NONE)
        copy = np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
        where = np.searchsorted(mine, wanted) + copy
        return where, where < np.searchsorted(mine, wanted, side="right")


def _exposure_keys(labels: tuple[Label, ...]) -> list[tuple[Label, int]]:
    """Return each label, and None, with each level of exposure, in the order of a file."""
    return [(label, level) for label in (*labels, None) for level in EXPOSURES]


def _marks_by_label(fingerprints: Array, targets: Targets) -> Iterator[tuple[Label, Array, Array]]:
    """Yield each label, its rows and their marks, sorted by mark. Rows with none are under None.

    A mark is a fingerprint with the row's number of labels mixed in, so that a row cannot be
    forgotten under only some of them. With one label, it is the fingerprint itself.
    """
    sizes = np.diff(targets.member.indptr)
    marks = fingerprints ^ (sizes ^ 1)
    groups = targets.groups() | ({} if sizes.all() else {None: np.flatnonzero(sizes == 0)})
    for label, rows in groups.items():
        rows = rows[np.argsort(marks[rows], kind="stable")]
        yield label, rows, marks[rows]
