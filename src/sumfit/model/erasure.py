"""Operations that take rows out of a model.

An input can be in the sums in two ways: as copies that were learned, which the ledger lists, and
as corrections, which the annex lists. None of these operations reports an input as gone while
either remains: it removes them, refuses, or says what is left.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sumfit.core.arrays import Array, Matrix, blocks
from sumfit.core.ledger import Correction, Ledger
from sumfit.core.tally import Label, Targets
from sumfit.errors import SumfitError, listed, quoted
from sumfit.inputs.examples import Examples, pieces_of
from sumfit.inputs.labels import labelled
from sumfit.model.learning import EMBED_ROWS, check_not_narrowed, comparable
from sumfit.model.model import Model
from sumfit.model.shell import Outcome


class Removal:
    """The parts of a model that change while rows are taken out of it."""

    def __init__(self, model: Model) -> None:
        self.model, self.summary = model, model.learned
        self.ledger, self.corrections = model.ledger, model.annex.corrections

    def remove_corrections(
        self, rows: Matrix, prints: Array, labels: list[Label] | None = None
    ) -> set[tuple[Label, int]]:
        """Take back the corrections of these inputs: those to ``labels``, if given, or else all.

        Returns the label and fingerprint of each.
        """
        row_of = {fingerprint: row for row, fingerprint in enumerate(prints.tolist())}
        chosen = set(zip(labels, prints.tolist(), strict=True)) if labels else None
        weights = Counter[tuple[Label, int]]()
        for label, fingerprint, weight in self.corrections:
            if fingerprint in row_of and (chosen is None or (label, fingerprint) in chosen):
                weights[label, fingerprint] += weight
        by_weight = defaultdict(list)
        for entry, weight in weights.items():
            by_weight[weight].append(entry)
        for weight, entries in by_weight.items():
            own = rows[[row_of[fingerprint] for _, fingerprint in entries]]
            self._subtract(own, Targets.of([label for label, _ in entries]), weight)
        self.corrections = tuple(c for c in self.corrections if c[:2] not in weights)
        return set(weights)

    def remove_rows(
        self, rows: Matrix, prints: Array, entries: Sequence[tuple[int, Label]]
    ) -> None:
        """Take out one learned copy for each entry: a position among the rows, and its label."""
        for block in blocks(len(entries), EMBED_ROWS):
            chosen = [row for row, _ in entries[block]]
            targets = Targets.of([label for _, label in entries[block]])
            self._subtract(rows[chosen], targets, 1)
            self.ledger = self.ledger.minus(Ledger.of(prints[chosen], targets))

    def remove_all_copies(self, rows: Matrix, prints: Array) -> list[int]:
        """Take out every learned copy of these inputs. Returns the fingerprint of each."""
        distinct, first = np.unique(prints, return_index=True)
        copies = self.ledger.copies(distinct, self.model.multilabel)
        self.remove_rows(rows, prints, [(first[row], label) for row, label in copies])
        return [int(distinct[row]) for row, _ in copies]

    def commit(self, facts: dict[str, Any], notes: Sequence[str] = ()) -> Outcome[Model]:
        annex = replace(self.model.annex, corrections=self.corrections)
        changes = {"summary": self.summary, "ledger": self.ledger, "annex": annex}
        return self.model.commit(facts, notes, undoable=True, **changes)

    def _subtract(self, rows: Matrix, targets: Targets, weight: int) -> None:
        self.summary = self.summary.update(rows, targets, -weight, self.model.kernel)


def forget(model: Model, batches: Iterable[Examples], *, force: bool = False) -> Outcome[Model]:
    """Unlearn one copy of each labelled row, and every correction of its input.

    A row may also be given under the label that it was corrected to. Whatever that correction
    overrode then goes with it.

    Args:
        force: Go on if the model lacks some fingerprints, trusting that each row was learned with
            the label given.
    """
    _require_fingerprints(force, model)
    removal, count, notes = Removal(model), 0, []
    corrected = {correction[:2] for correction in model.annex.corrections}
    seen: set[int] = set()
    overridden: list[tuple[Matrix, Array]] = []
    for piece in pieces_of(batches, EMBED_ROWS):
        labels = labelled(piece, model.labels, model.multilabel).labels or []
        x = model.embed(piece)
        rows, prints = model.learned.prepare(x)
        removal.remove_corrections(rows, prints)
        missing = removal.ledger.missing_rows(prints, Targets.of(labels))
        for row, entry in enumerate(zip(labels, prints.tolist(), strict=True)):
            if missing[row]:
                if entry not in corrected:
                    raise _not_learned(removal, piece.where(row), labels[row], prints[row])
                corrected.remove(entry)
                overridden.append((rows[[row]], prints[[row]]))
            elif entry in corrected and entry[1] >= removal.ledger.bound:
                notes += _check_label_is_as_learned(
                    removal, x[[row]], labels[row], piece.where(row)
                )
        removal.remove_rows(
            rows, prints, [(r, labels[r]) for r in range(len(piece)) if not missing[r]]
        )
        seen.update(prints[prints < removal.ledger.bound].tolist())
        count += len(piece)
    for rows, prints in overridden:  # last, since later rows may name these copies themselves
        removal.remove_all_copies(rows, prints)
    copies = removal.ledger.copies(np.array(list(seen), np.uint32), model.multilabel)
    left = len(copies) if removal.ledger.complete else None
    return removal.commit(
        {"forgotten": count, "copies_left": left},
        [*notes, *_what_remains(model, removal.ledger, bool(copies))],
    )


def erase(model: Model, batches: Iterable[Examples]) -> Outcome[Model]:
    """Remove every copy and correction of these inputs, under whatever label."""
    require_forgetting(model, "erase inputs")
    if not model.ledger.complete:
        raise SumfitError(
            "Cannot find these inputs: there have been more rows than the budget keeps "
            "fingerprints for. Give each copy, with the label that it was learned with, to forget "
            "with force=True (--force)."
        )
    removal, copies, corrections, absent = Removal(model), 0, 0, 0
    found: set[int] = set()
    for piece in pieces_of(batches, EMBED_ROWS):
        rows, prints = model.learned.prepare(model.embed(piece))
        undone = [fingerprint for _, fingerprint in removal.remove_corrections(rows, prints)]
        removed = removal.remove_all_copies(rows, prints)
        found.update(undone, removed)
        copies, corrections = copies + len(removed), corrections + len(undone)
        absent += sum(fingerprint not in found for fingerprint in prints.tolist())
    notes = [*_what_remains(model, removal.ledger, False)]
    if absent:
        notes.append(
            f"The model has no trace of {absent:,} of the inputs. Check that they are given "
            "as they were learned"
            + (f", with {listed(model.columns['beside'])}." if "beside" in model.columns else ".")
        )
    if "ignored" in model.columns and model.takes_cells and copies > len(found):
        notes.append(
            f"Rows that differ only in {listed(model.columns['ignored'])} are copies to this "
            "model, and all are erased. To remove one row for each that is given, use forget."
        )
    facts = {"copies": copies, "corrections": corrections, "not_found": absent}
    return removal.commit({"erased": copies + corrections, **facts}, notes)


def subtract(model: Model, other: Model, *, force: bool = False) -> Outcome[Model]:
    """Unlearn all the rows of another model.

    Args:
        force: Go on if either model lacks some fingerprints, or if the other would narrow this.
    """
    other = comparable(model, other, "subtract")
    _require_fingerprints(force, model, other)
    mine, theirs = Counter(model.annex.corrections), Counter(other.annex.corrections)
    found, checked = model.ledger.overlap(other.ledger)
    if found < checked or theirs - mine:
        raise SumfitError(
            "Cannot subtract: the other model has rows or corrections that this one never learned, "
            "or has already forgotten. Subtract only a shard that was merged, and only once."
        )
    kept: tuple[Correction, ...] = tuple((mine - theirs).elements())
    if other.ledger.copies(np.unique([c.fingerprint for c in kept]).astype(np.uint32), False):
        raise SumfitError(
            "Cannot subtract: some of the other model's rows have been corrected in this one, and "
            "a correction cannot be removed without its input. Undo those corrections first, or "
            "give the rows themselves to forget."
        )
    if not force:
        check_not_narrowed(model, other)
    ledger = model.ledger.minus(other.ledger)
    return model.commit(
        notes=[*_what_remains(model, ledger, ledger.shared_inputs(other.ledger) > 0)],
        summary=model.learned.add(other.learned, -1),
        ledger=ledger,
        annex=replace(model.annex, corrections=kept),
    )


def require_forgetting(model: Model, action: str) -> None:
    if not model.learned.can_forget:
        raise SumfitError(
            f"A {model.settings.method} model cannot {action}: it keeps too little of each row to "
            "take it out. To be rid of a row, retire its label, which erases the class, and learn "
            "the other rows again."
        )


def _require_fingerprints(force: bool, *models: Model) -> None:
    require_forgetting(models[0], "forget rows")
    if not force and not all(model.ledger.complete for model in models):
        raise SumfitError(
            "Cannot check that these rows were learned: there have been more rows than the budget "
            "keeps fingerprints for. Forgetting a row that was never learned corrupts the model. "
            "If you are sure of them, pass force=True (--force)."
        )


def _check_label_is_as_learned(removal: Removal, x: Matrix, label: Label, where: str) -> list[str]:
    """For a row that has no fingerprint, and is given under the label that it was corrected to.

    If the correction changed the answer, the row was likely learned with another label or not at
    all, and subtracting it under this one would corrupt the sums.
    """
    plain = replace(removal.model, summary=removal.summary, retired=frozenset())
    if label in plain.labels:
        best = plain.readout().read(x, plain.live).logits.argmax()
        if plain.labels[best] == label:
            return [
                f"The input at {where} was corrected to {quoted(label)}, and is taken to have been "
                "learned with that label too. If it was not, learn it now with that label, which "
                "puts back what was wrongly subtracted."
            ]
    raise SumfitError(
        f"Cannot forget {where}: it was corrected to {quoted(label)}, and without its fingerprint "
        "the model cannot tell whether it was also learned, or with which label. Undo the "
        "correction. Then, if the row was learned, forget it with the label that it had then."
    )


def _what_remains(model: Model, ledger: Ledger, copies: bool) -> Iterator[str]:
    """Notes on a removal from ``model`` that leaves this ledger, and perhaps other ``copies``."""
    if copies:
        yield (
            "Some of these inputs are still in the model, as further copies or under other "
            "labels. To remove every one, use erase."
        )
    if model.learned.frozen:
        yield (
            "The column encoder stays as it is, with some values from the model's first rows. To "
            "be rid of those too, start a new model."
        )
    on_record = model.ledger.size + sum(c.weight for c in model.annex.corrections)
    if not ledger.complete:
        yield (
            "Without all its fingerprints, the model cannot tell whether other copies of these "
            "rows remain, or corrections of them that are too old to undo."
        )
    elif not model.multilabel and on_record < model.rows:  # only in a file of format 1
        yield "Corrections that are too old to undo remain, and any of these inputs may be one."


def _not_learned(removal: Removal, where: str, label: Label, fingerprint: Array) -> SumfitError:
    model = removal.model
    learned = {own for _, own in model.ledger.copies(fingerprint[None], model.multilabel)}
    if label in learned:
        why = "it is listed more times than it was learned"
    elif learned:
        why = f"it was learned as {listed(sorted(learned))}, not as {quoted(label)}"
    else:
        why = "it was never learned, or is already forgotten"
    return SumfitError(
        f"Cannot forget {where}: {why}. Give the rows and labels exactly as they were learned, or "
        "use erase, which needs no labels. Nothing was forgotten."
    )
