"""Adapting an encoder: train it on some labelled rows, test it on the others, write its folder."""

import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from time import perf_counter
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.optimize import minimize_scalar

from sumfit.data import Examples, Reading
from sumfit.data.arguments import examples_of
from sumfit.data.columns import EMBEDDINGS
from sumfit.data.labels import LabelCounter, any_several, labels_of
from sumfit.display import counted, progress_bar, tracked
from sumfit.encoders.adapted import Adaptation, TrainingRecord
from sumfit.encoders.encoder import BackboneSpec, Encoder, choice_notes
from sumfit.encoders.kinds import VECTOR
from sumfit.encoders.networks import forget_loaded
from sumfit.encoders.origins import Preprocessing
from sumfit.errors import SumfitError, quoted, require_extra, whole_number
from sumfit.hardware import fastest_device
from sumfit.linalg import Array, even_sample, sampling_keys, unit_rows
from sumfit.model import warn
from sumfit.model.answers import Predictor, readout_of
from sumfit.model.model import Model
from sumfit.operations import learning
from sumfit.readouts.base import Softened
from sumfit.storage.places import PathLike
from sumfit.sums import Settings
from sumfit.sums.base import Label, Targets, label_set

MOST_ROWS = 50_000
"""If there are more rows than this, an even sample is taken."""
SHOWN_ROWS = 256
"""How many rows are embedded between two steps of the progress bar."""
LEAST_HELD, MOST_HELD = 200, 500
"""A tenth of the inputs are held out, within these bounds, but never more than a fifth."""
FEWEST_HELD = 10
SOFTEST = 0.01
"""The least factor on a readout's logits that is tried for honest confidence."""
DRAFT = ".adapting"
"""The hidden folder, inside the encoder's, that holds its files until they are whole."""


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
    report, notes = adapt_encoder(
        [rows], Path(folder), backbone=backbone, epochs=epochs, seed=seed, device=device
    )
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
    """Do the work of ``adapt``. Return its report, and the notes that the user must be shown.

    Unless it ``stops_early``, an interrupt abandons it, as one does outside the training.
    """
    require_extra("torch", "Adapting an encoder", "torch", "sentence_transformers", "peft")
    epochs = epochs if epochs is None else whole_number("number of epochs", epochs, 1, 1000)
    seed, start = whole_number("seed", seed, 0, 2**63 - 1), perf_counter()
    with _reserve(folder):
        rows, notes = _gather_rows(batches)
        from sumfit.encoders import training

        trains_on = device or fastest_device()
        # Texts are embedded quickly on the CPU, in the arithmetic that models will use.
        embeds_on = trains_on if rows.kind.is_slow else device
        original, labels = _starting_encoder(rows, backbone, embeds_on), rows.labels or []
        load = partial(training.load_trainee, original.origin, rows.kind, rows.inputs, rows.where)
        trainee, frozen = load(trains_on, seed), embed_with_progress(original, rows, embeds_on)
        split = Split.of(frozen, labels, seed)
        before = HeldOutTest.of(frozen, labels, split).score()
        epochs = epochs or training.usual_epochs(len(split.trained))
        order = training.shuffled_batches(split.trained, epochs, seed)
        steps = training.train(trainee, frozen, Targets.of(labels), order)
        done = _run_steps(steps, len(order), stops_early)
        with _draft_in(folder) as draft:
            trainee.save(draft)
            untested = Adaptation(len(split.trained), accuracy=0.0, lead=1.0)
            adapted = replace(Encoder.of(draft, rows.kind, embeds_on), adaptation=untested)
            x = embed_with_progress(adapted, rows, embeds_on, "Testing")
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
                _training_record(rows, x, split, test).save(draft, report)
            else:
                forget_loaded()  # which lets go of the files
                shutil.rmtree(draft)
                load("cpu", seed).save(draft)
                notes.append(
                    f"Training did not raise the {report['measure']} on held-out rows, so {folder} "
                    f"holds a copy of {original.name} as it was. You may as well go on with that."
                )
    if not backbone:
        notes += choice_notes(original)
    if done < 1:
        notes.append(f"Interrupted after {done:.0%} of the training.")
    return report | {"seconds": round(perf_counter() - start, 1)}, notes


def check_adaptable(batch: Examples) -> Examples:
    """Return the batch, or raise unless it holds texts or images that can be embedded."""
    if batch.kind.default_encoder is None:
        raise SumfitError(
            f"The input at {batch.where(0)} is not a text or an image, and only a named encoder "
            "of those can be adapted. Give them, or name their column."
        )
    batch.check()
    return batch


def embed_with_progress(
    encoder: Encoder, rows: Examples, device: str | None, doing: str = "Embedding"
) -> Array:
    """Return the rows' embeddings, under a progress bar with the caption ``doing``."""
    pieces = tracked(rows.pieces(SHOWN_ROWS), doing, len(rows), logs=True)
    return np.concatenate([piece.embed(encoder, device, {}) for piece in pieces])


def _gather_rows(batches: Iterable[Examples]) -> tuple[Examples, list[str]]:
    """Return the rows as one batch of inputs alone, and notes. Raise if they have one class."""
    parts, notes = list[Examples](), list[str]()
    counter = LabelCounter(Counter(), as_typed=True)
    for batch in filter(len, batches):
        is_multilabel = any_several((parts or [batch])[0].labels or [])
        parts.append(counter.add(check_adaptable(batch), is_multilabel))
        notes += batch.notes if batch.beside is None else []
    if len(counter.counts) < 2:
        raise SumfitError("An encoder is adapted to tell classes apart. Give two or more classes.")
    rows = replace(Examples.joined(parts), beside=None)
    rows = rows.take(np.flatnonzero(~rows.are_blank()))  # beside other columns, a text may be blank
    if len(rows) > MOST_ROWS:
        notes.append(f"An even sample of {MOST_ROWS:,} was taken from the {len(rows):,} rows.")
    return rows.take(even_sample(len(rows), MOST_ROWS)), [*counter.notes, *notes]


def _starting_encoder(rows: Examples, backbone: Any, device: str | None) -> Encoder:
    """Return the encoder that the user named or the default, or raise if it cannot be trained."""
    encoder = None if callable(backbone) else rows.new_encoder(backbone, device)
    parts = encoder.origin.halves or [encoder.origin] if encoder else []
    if encoder is None or encoder.is_service or any(part.plain for part in parts):
        raise SumfitError(
            f"The backbone {quoted(backbone)} has no weights that can be trained. Name a model in "
            "safetensors, or leave it out."
        )
    if any(part.preprocessing != Preprocessing.in_folder(part.folder()) for part in parts):
        raise SumfitError(
            "An encoder is adapted with its own settings for images. Leave yours out."
        )
    if encoder.adaptation:
        raise SumfitError(
            f"The encoder {quoted(encoder.name)} is already adapted. Start from the one that it "
            "was made of, and give the earlier rows together with these."
        )
    return encoder


def _run_steps(steps: Iterator[None], count: int, stops_early: bool) -> float:
    """Run the training until it ends or is interrupted, and return the share that was done."""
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


class Split(NamedTuple):
    """The positions of the rows to train on, and of those held out. Equal rows count once."""

    trained: Array
    held: Array

    @classmethod
    def of(cls, x: Array, labels: Sequence[Label], seed: int) -> Self:
        """Split embedded rows. Each class gives its share but keeps a row. No input is in both."""
        inputs = np.unique(x.astype(np.float16), axis=0, return_inverse=True)[1].ravel()
        classes = np.unique(list(map(str, labels)), return_inverse=True)[1]
        rows = np.unique(np.column_stack([inputs, classes]), axis=0, return_index=True)[1]
        rows = np.random.default_rng(seed).permutation(rows)
        rows = rows[np.argsort(classes[rows], kind="stable")]
        spare = rows[1:][np.diff(classes[rows]) == 0]  # all but each class's first
        count = min(int(np.clip(len(rows) // 10, LEAST_HELD, MOST_HELD)), len(rows) // 5)
        chosen = spare[np.argsort(sampling_keys(np.arange(len(spare))))[:count]]
        if len(chosen) < FEWEST_HELD:
            raise SumfitError(
                f"Of {counted(len(rows), 'distinct row')} in {counted(classes.max() + 1, 'class')}"
                ", too few can be held out to test an adapted encoder. That takes "
                f"{5 * FEWEST_HELD} rows, and several to a class. Give more, or do not adapt."
            )
        is_held = np.isin(inputs[rows], inputs[chosen])
        return cls(np.sort(rows[~is_held]), np.sort(rows[is_held]))


@dataclass(frozen=True, eq=False)
class HeldOutTest:
    """A default model of the trained rows' embeddings, and the held-out rows to put to it."""

    model: Model
    x: Array
    truths: list[set[Label]]

    @classmethod
    def of(cls, x: Array, labels: Sequence[Label], split: Split) -> Self:
        """Learn the model of the split's trained rows, from the embeddings ``x`` of all rows."""
        rows = Examples(VECTOR, x[split.trained], [labels[row] for row in split.trained])
        blank = Model(settings=Settings.of(), asked_columns=EMBEDDINGS)
        model = learning.learn(blank, [rows], as_typed=True).model
        return cls(model, x[split.held], [label_set(labels[row]) for row in split.held])

    def score(self) -> float:
        """Return the accuracy on the held-out rows or, with several labels to a row, micro-F1."""
        pairs = list(zip(self.truths, self._answers(1)[0], strict=True))
        shared = sum(len(truth & answer) for truth, answer in pairs)
        return 2 * shared / max(sum(len(truth) + len(answer) for truth, answer in pairs), 1)

    def calibrated_lead(self) -> float:
        """Return the ``Readout.lead`` at which confidence has the least held-out log loss."""

        def loss(log_factor: float) -> float:
            answers, sure = self._answers(np.exp(log_factor))
            right = np.array([a == b for a, b in zip(answers, self.truths, strict=True)])
            # One more row that is half wrong keeps a flawless few from vouching for certainty.
            right = (right * len(sure) + 0.5) / (len(sure) + 1)
            return -(right * np.log(sure + 1e-9) + (1 - right) * np.log(1 - sure + 1e-9)).sum()

        best = minimize_scalar(loss, bounds=(np.log(SOFTEST), 0), options={"xatol": 0.02})
        return float(np.exp(best.x) * readout_of(self.model).lead)

    def _answers(self, factor: float) -> tuple[list[set[Label]], Array]:
        """Return each held-out row's labels and confidence, with the logits times ``factor``."""
        readout = Softened(readout_of(self.model), factor)
        predictor = replace(Predictor.of(self.model), readout=readout, typicality_scale=None)
        answers = predictor.answer_vectors(self.x)
        return answers.label_sets(), answers.confidence()


def _training_record(rows: Examples, x: Array, split: Split, test: HeldOutTest) -> TrainingRecord:
    """Return what the folder keeps of the training. ``x`` has the rows' adapted embeddings."""
    accuracy, lead = (float(f"{figure:.4g}") for figure in (test.score(), test.calibrated_lead()))
    trained, adaptation = x[split.trained], Adaptation(len(split.trained), accuracy, lead)
    sums = Targets.of(rows.take(split.trained).labels or []).sums(unit_rows(trained))[:-1]
    return TrainingRecord.of(adaptation, trained, sums, x[split.held])


@contextmanager
def _reserve(folder: Path) -> Iterator[None]:
    """Make an empty, writable folder ahead of the work. A new one goes if it stays empty."""
    _check_is_free(folder)
    is_new = not folder.exists()
    folder.mkdir(exist_ok=True)
    try:
        TemporaryFile(dir=folder).close()
        yield
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _check_is_free(folder: Path) -> None:
    """Raise unless the folder is empty or does not exist."""
    if (folder / DRAFT).exists():
        raise SumfitError(
            f"{folder / DRAFT} is from another run. If that was cut off, remove it, and try again."
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SumfitError(
            f"{folder} exists, and models may depend on what it holds. Name a new folder."
        )


@contextmanager
def _draft_in(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder, whose files move into this one if all goes well."""
    _check_is_free(folder)
    (draft := folder / DRAFT).mkdir()
    try:
        yield draft
        forget_loaded()
        weights = list(draft.rglob("*.safetensors"))
        for path in weights:  # which safetensors lets only their owner read
            path.chmod(draft.stat().st_mode & 0o666)
        last = {draft / path.relative_to(draft).parts[0] for path in weights}
        for path in sorted(draft.iterdir(), key=last.__contains__):  # it loads only when whole
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
