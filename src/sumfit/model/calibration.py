"""Operations that tune a model's confidence and choose its prior. The sums are not touched."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from sumfit.core.arrays import Array, softmax
from sumfit.core.ledger import ENOUGH_SAMPLED, TRAINED
from sumfit.core.priors import PRIORS
from sumfit.core.readout import sharpened
from sumfit.core.tally import positions
from sumfit.data.examples import Examples, pieces_of
from sumfit.data.labels import as_labels, labelled
from sumfit.errors import SumfitError, listed, quoted
from sumfit.model.annex import Calibration, Quantiles
from sumfit.model.answers import PREDICT_ROWS, Predictor
from sumfit.model.model import Model
from sumfit.model.shell import Outcome

LEAST_ROWS = 20
MOST_SEEN = 1 / 4
"""Of a sample. Some rows are the same as learned ones by chance."""


def calibrate(model: Model, batches: Iterable[Examples]) -> Outcome[Model]:
    """Record how familiar in-scope inputs are and, if they have labels, how often answers hold."""
    model = model.tuned()
    predictor, answers, prints, truth, trained = Predictor.of(model), [], [], [], 0
    for piece in pieces_of(batches, PREDICT_ROWS):
        x = model.embed(piece)
        answers.append(predictor.answer_vectors(x))
        prints.append(model.summary.prepare(x)[1])
        trained += int(np.sum(model.exposure(x) == TRAINED))
        if piece.labels is not None and not model.multilabel:
            truth += _class_positions(model, piece)
    familiarity = np.concatenate([[], *(part.familiarity for part in answers)])
    if len(familiarity) < LEAST_ROWS:
        raise SumfitError(f"The sample has {len(familiarity)} rows. Give at least {LEAST_ROWS}.")
    notes = _check_not_learned(model, np.concatenate(prints))
    if trained > MOST_SEEN * len(familiarity):
        raise SumfitError(
            f"The encoder was adapted on {trained:,} of these {len(familiarity):,} rows, so they "
            "would make the model overconfident. Calibrate on rows that it has not seen."
        )
    if model.is_private:
        notes.append("The calibration is saved in the model, and no noise covers its sample.")
    quantiles, earlier = Quantiles.of(familiarity), model.annex.calibration
    calibration = Calibration(model.rows, len(model.classes), model.classes, frozenset(), quantiles)
    if truth:
        evidence, own = np.concatenate([part.evidence for part in answers]), np.array(truth)
        sharpening = _sharpening(evidence, predictor.log_prior, own)
        chances = softmax(sharpened(evidence, sharpening) + predictor.log_prior)
        truths = Quantiles.of(chances[np.arange(len(own)), own])
        calibration = replace(calibration, sharpening=sharpening, truths=truths)
    elif earlier and earlier.sharpening:  # what labels showed stays, and goes on ageing
        calibration = replace(earlier, familiarities=quantiles)
    annex = replace(model.annex, calibration=calibration)
    return model.commit({"calibrated": len(familiarity)}, notes, undoable=True, annex=annex)


def set_prior(model: Model, prior: Any) -> Outcome[Model]:
    """A name in ``PRIORS``, or weights by label."""
    prior = dict(prior.items()) if hasattr(prior, "items") else prior
    chosen: Any = None
    if isinstance(prior, Mapping) and prior:
        labels = as_labels(list(prior), model.labels, False, "the prior's entry {}".format)
        if unknown := set(labels) - set(model.classes):
            raise SumfitError(
                f"The prior names {listed(unknown)}, which the model lacks. Remove them."
            )
        if not all(isinstance(w, Real) and 1e-100 < float(w) < 1e100 for w in prior.values()):
            raise SumfitError(
                "A prior's weights must be positive and finite. To rule out a class, retire it."
            )
        chosen = dict(zip(labels, map(float, prior.values()), strict=True))
    elif isinstance(prior, str) and prior in PRIORS:
        chosen = prior
    else:
        raise SumfitError(
            f"The prior is {quoted(prior)}. Give {', '.join(PRIORS)}, or weights by label."
        )
    if chosen != "balanced" and model.multilabel:
        raise SumfitError("A multi-label model has no prior. Threshold its probabilities instead.")
    calibration, notes = model.annex.calibration, []
    if calibration and calibration.truths and chosen != model.prior:
        calibration = replace(calibration, truths=None)
        notes = ["Prediction sets depend on the prior, so calibrate again before using them."]
    annex = replace(
        model.annex,
        prior=None if chosen == model.default_prior else chosen,
        calibration=calibration,
    )
    return model.commit({"prior": chosen}, notes, undoable=True, annex=annex)


def _check_not_learned(model: Model, prints: Array) -> list[str]:
    """Refuse a sample of learned rows. If that cannot be told, return a note."""
    checkable = prints[model.ledger.covers(prints)]
    if len(checkable) < ENOUGH_SAMPLED:
        return [
            "The model cannot tell which rows it has learned. The sample must hold none of them."
        ]
    distinct, repeats = np.unique(checkable, return_counts=True)
    learned = repeats[
        list({row for row, _ in model.ledger.copies(distinct, model.multilabel)})
    ].sum()
    if learned > MOST_SEEN * len(checkable):
        raise SumfitError(
            f"The model has learned {learned * len(prints) // len(checkable):,} of these "
            f"{len(prints):,} rows, so they would make it overconfident. Calibrate on rows that it "
            "has not learned."
        )
    return []


def _class_positions(model: Model, examples: Examples) -> list[int]:
    labels = labelled(examples, model.labels).labels or []
    if unknown := set(labels) - set(model.classes):
        row = next(row for row, label in enumerate(labels) if label in unknown)
        raise SumfitError(
            f"The model has no class {quoted(labels[row])}, the label at {examples.where(row)}. "
            "Calibrate on in-scope rows only."
        )
    return positions(labels, model.classes).tolist()


def _sharpening(evidence: Array, prior: Array, own: Array) -> list[float]:
    """The powers under which confidence best predicts being right, by log loss.

    They are held near zero, so that a small or easy sample cannot send them off.
    """
    from scipy.optimize import minimize

    def loss(powers: Array) -> float:
        chances = softmax(sharpened(evidence, powers) + prior)
        sure, right = chances.max(axis=1), chances.argmax(axis=1) == own
        pull = np.square(powers).sum() + 4 * (powers[0] - powers[1]) ** 2
        return float(pull - np.log(np.where(right, sure, 1 - sure) + 1e-9).sum())

    found = minimize(
        loss,
        np.zeros(2),
        method="Nelder-Mead",
        options={"initial_simplex": np.eye(3, 2) / 4, "xatol": 1e-3},
    )
    return found.x.round(3).tolist()
