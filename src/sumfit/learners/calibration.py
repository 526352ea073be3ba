"""Tuning a model's confidence to a sample, and choosing its prior. The sums are not touched."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from sumfit.core.arrays import Array, softmax
from sumfit.core.classes import places
from sumfit.core.confidence import sharpened
from sumfit.errors import SumfitError, listed, quoted
from sumfit.learners.annex import Quantiles
from sumfit.learners.answers import PIECE_ROWS, Answers, log_prior
from sumfit.learners.examples import Examples
from sumfit.learners.labels import checked
from sumfit.learners.learning import labelled
from sumfit.learners.model import Model

LEAST_ROWS = 20


def calibrate(model: Model, parts: Iterable[Examples]) -> Model:
    """Record how familiar in-scope inputs are and, if they have labels, how often answers hold."""
    prints = np.concatenate([[], *(model.ledger.prints.values() if model.ledger else [])])
    answers, truth, learned = [], [], 0
    for piece in (piece for part in parts for piece in part.pieces(PIECE_ROWS)):
        x = model.embed(piece)
        learned += int(np.isin(model.learned.fingerprints(x), prints).sum())
        answers.append(Answers.of(model, Examples("vector", x)))
        if piece.labels is not None and not model.multilabel:
            truth += _places(model, piece)
    familiarity = np.concatenate([[], *(part.familiarity for part in answers)])
    if len(familiarity) < LEAST_ROWS:
        raise SumfitError(f"The sample has {len(familiarity)} rows. Give at least {LEAST_ROWS}.")
    if learned > len(familiarity) / 4:
        raise SumfitError(
            f"The model has learned {learned:,} of these {len(familiarity):,} rows, so they would "
            "make it overconfident. Calibrate on rows that it has not learned."
        )
    annex = replace(model.annex, familiarities=Quantiles.of(familiarity))
    if truth:
        evidence, own = np.concatenate([part.evidence for part in answers]), np.array(truth)
        sharpening = _sharpening(evidence, log_prior(model), own)
        chances = softmax(sharpened(evidence, sharpening) + log_prior(model))[
            np.arange(len(own)), own
        ]
        annex = replace(annex, sharpening=sharpening, truths=Quantiles.of(chances))
    return model.changed(lazily=True, annex=annex)


def with_prior(model: Model, prior: Any) -> Model:
    """``"balanced"``, ``"observed"``, or weights by label."""
    prior = dict(prior.items()) if hasattr(prior, "items") else prior
    chosen: Any = None
    if isinstance(prior, Mapping) and prior:
        labels = checked(list(prior), model.labels, False, "the prior's entry {}".format)
        if unknown := set(labels) - set(model.classes):
            raise SumfitError(
                f"The prior names {listed(unknown)}, which the model lacks. Remove them."
            )
        if not all(isinstance(w, Real) and 1e-100 < float(w) < 1e100 for w in prior.values()):
            raise SumfitError(
                "A prior's weights must be positive and finite. To rule out a class, retire it."
            )
        chosen = sorted(zip(labels, map(float, prior.values()), strict=True))
    elif isinstance(prior, str) and prior in ("balanced", "observed"):
        chosen = None if prior == "balanced" else prior
    else:
        raise SumfitError(
            f"The prior is {quoted(prior)}. Give balanced, observed, or weights by label."
        )
    if chosen and model.multilabel:
        raise SumfitError("A multi-label model has no prior. Threshold its probabilities instead.")
    # The quantiles were of probabilities under the old prior.
    truths = model.annex.truths if chosen == model.annex.prior else None
    return model.changed(lazily=True, annex=replace(model.annex, prior=chosen, truths=truths))


def _places(model: Model, examples: Examples) -> list[int]:
    labels = labelled(examples, model.labels, False).labels or []
    if unknown := set(labels) - set(model.classes):
        row = next(row for row, label in enumerate(labels) if label in unknown)
        raise SumfitError(
            f"The model has no class {quoted(labels[row])}, the label at {examples.place(row)}. "
            "Calibrate on in-scope rows only."
        )
    return places(labels, model.classes).tolist()


def _sharpening(evidence: Array, prior: Array | float, own: Array) -> list[float]:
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
