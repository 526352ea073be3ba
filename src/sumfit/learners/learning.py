"""Adding rows to a model, taking them out again, and changing its budget."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy import sparse

from sumfit.backbones.encoder import BackboneSpec
from sumfit.core.arrays import Array, Matrix
from sumfit.core.budget import format_size, parse_size
from sumfit.core.classes import Label, Targets
from sumfit.core.ledger import Ledger
from sumfit.errors import SumfitError, listed, quoted
from sumfit.learners.embedding import encoder_for, same_encoder
from sumfit.learners.examples import Examples
from sumfit.learners.labels import (
    checked,
    checked_sets,
    flattened,
    is_several,
    variants,
    warn_of_variants,
)
from sumfit.learners.model import Model, check_class_count
from sumfit.learners.settings import METHODS, Settings

PIECE_ROWS = 8192


def learn(
    model: Model,
    parts: Iterable[Examples],
    backbone: BackboneSpec | None = None,
    coming: Counter[Label] | None = None,
) -> Model:
    """Learn every part. A model with no rows yet takes its encoder and columns from the first.

    ``coming`` counts the labels of all the parts, if that is known, so that a budget too small
    for them is refused at the start.
    """
    counts = Counter(model.counts()) + (coming or Counter())
    xs: list[Matrix] = []
    ys: list[Label] = []
    for part in parts:
        if model.summary is None:
            encoder = model.encoder or encoder_for(part, backbone, model.device)
            several = model.multilabel or any(map(is_several, part.labels or []))
            model = replace(model, encoder=encoder, multilabel=several)
        part = labelled(part, tuple(counts), model.multilabel)
        fresh = Counter(flattened(part.labels or []))
        if part.typed and not fresh.keys() <= counts.keys():
            warn_of_variants(counts.keys() | fresh.keys(), fresh.keys() - counts.keys())
        counts.update(fresh if coming is None else [])
        model = replace(model, retired=model.retired.difference(fresh))
        check_class_count(len(counts))
        check_not_blank(part)
        for piece in part.pieces(PIECE_ROWS):
            xs.append(model.embed(piece))
            ys += piece.labels or []
            model = _ready_for(model, xs[-1].shape[1], counts)
            if len(ys) >= model.learned.batch_rows:
                model, xs, ys = _add_rows(model, xs, ys), [], []
        columns = {**part.columns, **model.annex.columns}
        model = replace(model, annex=replace(model.annex, columns=columns))
    return _add_rows(model, xs, ys) if ys else model.changed()


def forget(model: Model, parts: Iterable[Examples], force: bool = False) -> Model:
    """Unlearn rows, and corrections made with them, after checking that each was learned."""
    require_ledgers(force, model)
    for part in parts:
        for piece in labelled(part, model.labels, model.multilabel).pieces(PIECE_ROWS):
            x, labels = model.embed(piece), piece.labels or []
            model, undone = uncorrected(model, x, labels)
            fingerprints, ledger = model.learned.fingerprints(x), model.ledger
            # A row that was only ever a correction is now gone.
            prints = ledger.prints if ledger else {}
            rows = [
                r
                for r, was in enumerate(undone)
                if not was or fingerprints[r] in prints.get(labels[r], ())
            ]
            if not rows:
                continue
            targets = Targets.of([labels[row] for row in rows])
            if ledger:
                leaving = Ledger.of(fingerprints[rows], targets)
                if absent := ledger.lacks(leaving):
                    raise _not_learned(piece, fingerprints, rows, absent, ledger)
                ledger = ledger.minus(leaving)
            model = model.changed(
                lazily=True, summary=model.learned.update(x[rows], targets, -1), ledger=ledger
            )
    return model


def uncorrected(model: Model, x: Matrix, labels: list[Label]) -> tuple[Model, list[bool]]:
    """The model without any correction made with these rows, and which rows had one."""
    summary, kept, undone = model.learned, model.annex.corrections, [False] * len(labels)
    made = {correction[:2] for correction in kept}
    keys = zip(labels, summary.fingerprints(x).tolist(), strict=True) if made else []
    for row, key in enumerate(keys):
        undone[row] = key in made
        if undone[row] and (weight := sum(c.weight for c in kept if c[:2] == key)):
            summary = summary.update(x[[row]], Targets.of([labels[row]]), -weight)
            kept = tuple(c for c in kept if c[:2] != key)
    if any(undone):
        annex = replace(model.annex, corrections=kept)
        model = model.changed(lazily=True, summary=summary, annex=annex)
    return model, undone


def check_spelling(before: Model, after: Model) -> Model:
    """Refuse a change that brought a label differing from another only in case or spacing."""
    if twins := variants(after.labels, set(after.labels) - set(before.labels)):
        raise SumfitError(
            f"The labels {listed(twins)} differ only in case or spacing. Spell them one way. If "
            "they are two classes, learn them with the option for labels as typed."
        )
    return after


def check_vouched(name: str, first: Examples, model: Model, backbone: BackboneSpec | None) -> None:
    """Embeddings from another encoder of the same size would corrupt the sums unnoticed."""
    if model.encoder and backbone is None and first.kind == "vector" and first.encoder is None:
        raise SumfitError(
            f"{name} does not say which encoder made it, and the model's is {model.encoder.name}. "
            "If that is the one, say so with --backbone."
        )


def shrink(model: Model, budget: object) -> Model:
    size, present = parse_size(budget), model.settings.budget
    if "budget" not in METHODS[model.settings.method]:
        raise SumfitError(f"The method {model.settings.method} has no budget, so it cannot shrink.")
    if present is not None and size > present:
        raise SumfitError(
            f"Cannot shrink from {format_size(present)} to {format_size(size)}: features that were "
            "never summed cannot be added. Give a smaller budget, or learn the rows again."
        )
    return model.changed(
        settings=Settings.of(model.settings.method, model.settings.seed, budget=size)
    )


def continued(model: Model, settings: Settings, backbone: BackboneSpec | None) -> Model:
    """Check that what a user now asks for is what the model has. Only the budget may rise."""
    for name, mine in vars(model.settings).items():
        asked = getattr(settings, name)
        if asked == mine or (name == "budget" and (not mine or not asked or asked > mine)):
            continue
        if name == "budget":
            raise SumfitError(
                f"The model's budget is {format_size(mine)}, not {format_size(asked)}. "
                "Leave the budget out, or lower it with shrink."
            )
        mine = "set by its budget" if mine is None else quoted(mine)
        raise SumfitError(
            f"The model's {name} is {mine}, not {quoted(asked)}, and cannot change. "
            f"Leave the {name} as it is, or start a new model."
        )
    return replace(with_backbone(model, backbone), settings=settings)


def with_backbone(model: Model, backbone: BackboneSpec | None) -> Model:
    return replace(model, encoder=same_encoder(model.encoder, backbone, model.device))


def labelled(examples: Examples, known: tuple[Label, ...], multilabel: bool = False) -> Examples:
    """The examples with their labels checked, and in the type of the known ones."""
    check = checked_sets if multilabel else checked
    return replace(
        examples, labels=check(examples.labels or [], known, examples.typed, examples.place)
    )


def check_not_blank(examples: Examples) -> None:
    for row, text in enumerate(examples.inputs if examples.kind == "text" else []):
        if isinstance(text, str) and not text.strip():
            raise SumfitError(
                f"The text at {examples.place(row)} is blank. Fill it in or remove the row."
            )


def _ready_for(model: Model, dim: int, counts: Counter[Label]) -> Model:
    """With a summary that can grow to these counts within the budget."""
    sizes = np.array(list(counts.values()))
    least_rows = int(sizes.max(initial=0)) if model.multilabel else counts.total()
    with model.room(list(counts)) as room:
        summary = model.summary or model.settings.start(dim, room)
        if model.multilabel and not summary.multilabel:
            raise SumfitError("Only exact memory takes several labels to a row. Use it instead.")
        return replace(model, summary=summary.expecting(least_rows, sizes, room))


def _add_rows(model: Model, xs: list[Matrix], ys: list[Label]) -> Model:
    if any(sparse.issparse(x) for x in xs):
        x = sparse.vstack([sparse.csr_array(x.astype(np.float64)) for x in xs], format="csr")
    else:
        x = xs[0] if len(xs) == 1 else np.concatenate(xs)
    targets, summary = Targets.of(ys), model.learned
    ledger = model.ledger and model.ledger.plus(Ledger.of(summary.fingerprints(x), targets))
    return model.changed(summary=summary.update(x, targets), ledger=ledger)


def require_unlearning(model: Model, action: str) -> None:
    if not model.learned.unlearns:
        raise SumfitError(
            f"A compact model cannot {action}: it keeps too little of each row to take it out. "
            "Erase the label by retiring it, and learn its other rows again."
        )


def require_ledgers(force: bool, *models: Model) -> None:
    require_unlearning(models[0], "forget rows")
    if not force and any(model.ledger is None for model in models):
        raise SumfitError(
            "Cannot check that these rows were learned: there have been more rows than the budget "
            "keeps fingerprints for. Forgetting a row that was never learned corrupts the model. "
            "If you are sure of them, pass force=True (--force)."
        )


def _not_learned(
    examples: Examples,
    fingerprints: Array,
    rows: list[int],
    absent: dict[Label, Array],
    ledger: Ledger,
) -> SumfitError:
    labels = examples.labels or []

    def is_absent(row: int) -> bool:
        own = Ledger.of(fingerprints[[row]], Targets.of([labels[row]])).prints
        return any(prints[0] in absent.get(label, ()) for label, prints in own.items())

    row = next(filter(is_absent, rows))
    holders = [label for label, prints in ledger.prints.items() if fingerprints[row] in prints]
    if labels[row] in holders:
        why = "it is listed more times than it was learned"
    elif holders:
        why = f"it was learned as {listed(holders)}, not as {quoted(labels[row])}"
    else:
        why = "it was never learned, or is already forgotten"
    return SumfitError(
        f"Cannot forget {examples.place(row)}: {why}. Give the rows and labels exactly as they "
        "were learned. Nothing was forgotten."
    )
