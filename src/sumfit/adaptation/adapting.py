"""From labelled texts or images to the folder of an encoder that suits them better."""

import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from sumfit.adaptation.drafts import filling, reserved
from sumfit.adaptation.holdout import HeldOutTest, Split
from sumfit.core.arrays import Array, scattered, unit_rows
from sumfit.core.tally import Targets
from sumfit.data.arguments import examples_of
from sumfit.data.examples import Examples, Reading
from sumfit.data.labels import LabelCounter, any_several, labels_of
from sumfit.display import progress_bar
from sumfit.encoders.adapted import Adaptation, TrainingRecord
from sumfit.encoders.encoder import BackboneSpec, Encoder, choice_notes
from sumfit.encoders.kinds import IMAGE, TEXT
from sumfit.encoders.networks import forget_loaded
from sumfit.encoders.texts import fields_of
from sumfit.errors import SumfitError, quoted, require_extra, whole_number
from sumfit.estimators.remarks import warn
from sumfit.hardware import fastest_device
from sumfit.storage.places import PathLike

MOST_ROWS = 50_000
"""Of more than this, an even sample is taken."""

SHOWN_ROWS = 256
"""How many are embedded between two steps of the progress bar."""


def adapt(
    X: Any,
    y: Any,
    folder: PathLike,
    *,
    backbone: BackboneSpec | None = None,
    epochs: int | None = None,
    seed: int = 0,
    device: str | None = None,
) -> dict[str, Any]:
    """Train an encoder on labelled rows, and write it to a folder that ``backbone=`` takes.

    Some rows are held out. Unless they are answered better afterwards, the folder gets the encoder
    as it was, with a warning. Ctrl-C ends the training early, and keeps what it has gained.

    Args:
        X: Texts or images. Their traces stay in the weights, out of reach of ``forget``.
        y: A label for each, or a list of labels for each.
        folder: Where to write the encoder. It must be new or empty.
        backbone: The encoder to start from, by name or folder. None picks the default.
        epochs: How many passes to make over the rows. None picks 3, or more for few rows.
        seed: Picks the rows that are held out, and the order of the others.
        device: Where torch trains. None picks a GPU if there is one.

    Returns:
        The accuracy (or micro-F1) ``before`` and ``after`` on ``held_out`` rows, whether the
        encoder was ``adapted``, and the ``rows``, ``epochs`` and ``seconds`` of its training.
    """
    rows = replace(examples_of(X, Reading()), labels=labels_of(y))
    how: dict[str, Any] = {"backbone": backbone, "epochs": epochs, "seed": seed, "device": device}
    report, notes = adapt_encoder([rows], Path(folder), **how)
    warn(notes)
    return report


def adapt_encoder(
    batches: Iterable[Examples],
    folder: Path,
    *,
    backbone: Any,
    epochs: Any = None,
    seed: Any = 0,
    device: Any = None,
    stops_early: bool = True,
) -> tuple[dict[str, Any], list[str]]:
    """The report that ``adapt`` gives, and what the user must be told.

    Unless it ``stops_early``, an interrupt abandons it, as one does outside the training.
    """
    require_extra("torch", "Adapting an encoder", "torch", "sentence_transformers", "peft")
    epochs = epochs if epochs is None else whole_number("number of epochs", epochs, 1, 1000)
    seed, start = whole_number("seed", seed, 0, 2**63 - 1), perf_counter()
    with reserved(folder):
        rows, notes = _gathered(batches)
        from sumfit.adaptation import trainees, training

        trains_on = device or fastest_device()
        # Texts are embedded quickly on the CPU, in the arithmetic that models will use.
        embeds_on = trains_on if rows.kind is IMAGE else device
        original, labels = _starting_encoder(rows, backbone, embeds_on), rows.labels or []
        trainee = trainees.trainee_for(original.origin, rows, trains_on, seed)
        frozen = embedded(original, rows, embeds_on)
        split = Split.of(frozen, labels, seed)
        before = HeldOutTest.of(frozen, labels, split).score()
        epochs = epochs or training.usual_epochs(len(split.trained))
        order = training.batches_of(split.trained, epochs, seed)
        steps = training.train(trainee, frozen, Targets.of(labels), order)
        done = _share_done(steps, len(order), stops_early)
        with filling(folder) as draft:
            trainee.save(draft)
            untested = Adaptation(len(split.trained), accuracy=0.0, lead=1.0)
            adapted = replace(Encoder.of(draft, rows.kind, embeds_on), adaptation=untested)
            x = embedded(adapted, rows, embeds_on, "Testing")
            test = HeldOutTest.of(x, labels, split)
            report = {
                "adapted": (after := test.score()) > before,
                "before": before,
                "after": after,
                "measure": "micro-F1" if test.model.multilabel else "accuracy",
                "held_out": len(split.held),
                "rows": len(split.trained),
                "epochs": round(epochs * done, 2),
                "start": original.name,
            }
            if report["adapted"]:
                _record(rows, x, split, test).save(draft, report)
            else:
                forget_loaded()  # which lets go of the files
                shutil.rmtree(draft)
                trainees.trainee_for(original.origin, rows, "cpu", seed).save(draft)
                notes.append(
                    f"Training did not raise the {report['measure']} on held-out rows, so {folder} "
                    f"holds a copy of {original.name} as it was. You may as well go on with that."
                )
    notes += [] if backbone else choice_notes(original)
    notes += [f"Interrupted after {done:.0%} of the training."] * (done < 1)
    return report | {"seconds": round(perf_counter() - start, 1)}, notes


def check_adaptable(batch: Examples) -> Examples:
    if batch.kind not in (TEXT, IMAGE):
        raise SumfitError(
            f"The input at {batch.where(0)} is not a text or an image, and only a named encoder "
            "of those can be adapted. Give them, or name their column."
        )
    batch.check()
    return batch


def embedded(
    encoder: Encoder, rows: Examples, device: str | None, doing: str = "Embedding"
) -> Array:
    parts = []
    with progress_bar(len(rows), doing, logs=True) as advance:
        for piece in rows.pieces(SHOWN_ROWS):
            parts.append(piece.embed(encoder, device, {}))
            advance(len(piece))
    return np.concatenate(parts)


def _gathered(batches: Iterable[Examples]) -> tuple[Examples, list[str]]:
    """The rows as one batch with no other columns, and notes on how they were read."""
    parts, counter, notes = list[Examples](), LabelCounter(Counter(), as_typed=True), list[str]()
    for batch in filter(len, batches):
        is_multilabel = any_several((parts or [batch])[0].labels or [])
        parts.append(counter.add(check_adaptable(batch), is_multilabel))
        notes += batch.notes if batch.beside is None else []
    if len(counter.counts) < 2:
        raise SumfitError("An encoder is adapted to tell classes apart. Give two or more classes.")
    rows = Examples.joined(parts)
    if rows.kind is TEXT:  # beside other columns, a text may be blank
        rows = rows.picked([n for n, item in enumerate(rows.inputs) if fields_of(item)[0].strip()])
    if len(rows) > MOST_ROWS:
        notes.append(f"An even sample of {MOST_ROWS:,} was taken from the {len(rows):,} rows.")
    return rows.picked(scattered(len(rows), MOST_ROWS)), [*counter.notes, *notes]


def _starting_encoder(rows: Examples, backbone: Any, device: str | None) -> Encoder:
    encoder = None if callable(backbone) else rows.new_encoder(backbone, device)
    if encoder is None or encoder.origin.plain:
        raise SumfitError(
            f"The backbone {quoted(backbone)} has no weights that can be trained. Name a model in "
            "safetensors, or leave it out."
        )
    if encoder.adaptation:
        raise SumfitError(
            f"The encoder {quoted(encoder.name)} is already adapted. Start from the one that it "
            "was made of, and give the earlier rows together with these."
        )
    return encoder


def _share_done(steps: Iterator[None], count: int, stops_early: bool) -> float:
    """Run the training until it ends or is interrupted."""
    done = 0
    try:
        with progress_bar(count, "Training", logs=True) as advance:
            for _ in steps:
                done += 1
                advance(1)
    except KeyboardInterrupt:
        if not stops_early:
            raise
        print("Stopped. Testing what was gained; Ctrl-C again discards it.", file=sys.stderr)
    return done / count


def _record(rows: Examples, x: Array, split: Split, test: HeldOutTest) -> TrainingRecord:
    figures = (float(f"{figure:.4g}") for figure in (test.score(), test.honest_lead()))
    trained, adaptation = x[split.trained], Adaptation(len(split.trained), *figures)
    sums = Targets.of(rows.picked(split.trained).labels or []).sums(unit_rows(trained))[:-1]
    return TrainingRecord.of(adaptation, trained, sums, x[split.held])
