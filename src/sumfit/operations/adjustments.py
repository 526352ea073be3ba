"""Operations that learn and forget no row: calibrating, and setting the prior, rules and budget."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from sumfit.data import Examples, pieces_of
from sumfit.data.labels import as_labels, labelled
from sumfit.encoders.adapted import TRAINED
from sumfit.errors import SumfitError, format_size, listed, parse_size, quoted
from sumfit.linalg import Array
from sumfit.model import Outcome
from sumfit.model.answers import PREDICT_ROWS, Predictor, class_sizes, on_present_readout
from sumfit.model.ledger import ENOUGH_SAMPLED
from sumfit.model.model import Model
from sumfit.model.records import Calibration, ErrorCounts, Quantiles
from sumfit.model.tasks import TaskRules, checked_preferences
from sumfit.readouts.base import PRIORS, Scores, fit_sharpening, log_prior
from sumfit.sums.base import positions

LEAST_ROWS = 20
MOST_SEEN = 1 / 4
"""The share of a sample that may be learned rows, since some are the same by chance."""


def calibrate(model: Model, batches: Iterable[Examples]) -> Outcome[Model]:
    """Record how familiar in-scope inputs are and, if they have labels, how often answers hold.

    Raises if the sample is too small, or if the model or its encoder has learned much of it.
    """
    earlier = on_present_readout(model).metadata.calibration
    # Solved afresh, since an updated readout differs in its last digits, and those would be saved.
    plain = replace(model.with_metadata(calibration=None), solved=None)
    predictor = replace(Predictor.of(plain), typicality_scale=(0, 1))
    scores, prints, labels, trained = [], [], [], 0
    for piece in pieces_of(batches, PREDICT_ROWS):
        x = model.embed(piece)
        scores.append(predictor.scores(x))
        prints.append(model.sums.prepare(x)[1])
        trained += int(np.sum(model.exposure(x) == TRAINED))
        labels += [] if piece.labels is None else _checked_labels(model, piece)
    rows = sum(map(len, prints))
    if rows < LEAST_ROWS:
        raise SumfitError(f"The sample has {rows} rows. Give at least {LEAST_ROWS}.")
    notes = _check_sample_is_new(model, np.concatenate(prints))
    if trained > MOST_SEEN * rows:
        raise SumfitError(
            f"The encoder was adapted on {trained:,} of these {rows:,} rows, so they would make "
            "the model overconfident. Calibrate on rows that it has not seen."
        )
    if model.settings.is_private:
        notes.append("The calibration is saved in the model, and no noise covers its sample.")
    answers = predictor.answers_from(scores)
    quantiles, usual = Quantiles.of(answers.familiarity), None
    if answers.typicality is not None:  # no narrower than the sums say, or strays would count more
        usual = np.round([answers.typicality.mean(), max(answers.typicality.std(), 1)], 3).tolist()
    calibration = Calibration(
        model.rows, len(model.classes), model.classes, frozenset(), quantiles, typicality=usual
    )
    if labels:
        calibration = _with_labels(calibration, predictor, scores, labels)
    elif earlier and (earlier.sharpening or earlier.errors):  # what labels showed goes on ageing
        calibration = replace(earlier, familiarities=quantiles, typicality=usual)
    metadata = replace(model.metadata, calibration=calibration)
    return plain.commit({"calibrated": rows}, notes, undoable=True, metadata=metadata)


def _with_labels(
    calibration: Calibration, predictor: Predictor, scores: list[Scores], labels: list[Any]
) -> Calibration:
    """Add what a sample's labels show: the temperature, and how often the answers then hold."""
    if not predictor.multilabel:
        evidence, prior = np.concatenate([part.logits for part in scores]), predictor.log_prior
        places = positions(labels, calibration.classes)
        true = np.arange(len(places)), places
        powers = fit_sharpening(evidence.T - evidence[true], prior[:, None] - prior[places])
        calibration = replace(calibration, sharpening=np.round(powers, 3).tolist())
    predictor = replace(predictor, calibration=calibration, typicality_scale=calibration.typicality)
    answers = predictor.answers_from(scores)
    errors = ErrorCounts.of(answers.confidence(), answers.are_right(labels))
    truths = None if predictor.multilabel else Quantiles.of(answers.probabilities()[true])
    return replace(calibration, truths=truths, errors=errors)


def set_prior(model: Model, prior: Any) -> Outcome[Model]:
    """Set the prior to one of ``PRIORS`` or to weights by label. A multi-label model refuses.

    Weights that name only some classes multiply what those classes weigh by default.
    """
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
        if len(chosen) < len(model.classes):
            logs = log_prior(model.default_prior, model.classes, class_sizes(model)[0])
            usual = zip(model.classes, np.exp(logs).tolist(), strict=True)
            chosen = {label: weight * chosen.get(label, 1) for label, weight in usual}
    elif isinstance(prior, str) and prior in PRIORS:
        chosen = prior
    else:
        raise SumfitError(
            f"The prior is {quoted(prior)}. Give {', '.join(PRIORS)}, or weights by label."
        )
    if chosen != "balanced" and model.multilabel:
        raise SumfitError("A multi-label model has no prior. Threshold its probabilities instead.")
    calibration, notes = model.metadata.calibration, []
    if calibration and calibration.truths and chosen != model.prior:
        calibration = replace(calibration, truths=None, errors=None)
        notes = ["Prediction sets and precision depend on the prior, so calibrate again for them."]
    prior = None if chosen == model.default_prior else chosen
    metadata = replace(model.metadata, prior=prior, calibration=calibration)
    return model.commit({"prior": chosen}, notes, undoable=True, metadata=metadata)


def set_preferences(model: Model, preferences: Any) -> Outcome[Model]:
    """Weigh the tasks. Those left out get nothing, and None goes back to shares of the rows."""
    chosen = {} if preferences is None else checked_preferences(preferences, model.tasks)
    chosen = {name: weight / max(chosen.values()) for name, weight in chosen.items()}
    return _commit_weights(model, model.with_metadata(preferences=chosen))


def set_rules(model: Model, rules: TaskRules) -> Outcome[Model]:
    """Set the tasks' rules. A lower ``keep`` expires tasks at once, and a higher narrows them."""
    if model.blank or rules == model.rules:
        return Outcome(model if rules == model.rules else replace(model, rules=rules))
    return _commit_weights(model, replace(model, rules=rules))


def _commit_weights(model: Model, changed: Model) -> Outcome[Model]:
    """Commit new rules or preferences, and drop a calibration if the tasks' weights changed."""
    before, after = (m.weights and m.row_weights for m in (model, changed))
    changed = changed if before == after else changed.with_metadata(calibration=None)
    undoable = changed.rules.keep == model.rules.keep
    return model.commit(undoable=undoable, rules=changed.rules, metadata=changed.metadata)


def shrink(model: Model, budget: object) -> Outcome[Model]:
    """Return the model that had this budget all along. Raise if it has none, or a lower one."""
    size, present = parse_size(budget), model.settings.budget
    if "budget" not in model.settings.options:
        raise SumfitError(f"The method {model.settings.method} has no budget, so it cannot shrink.")
    if present is not None and size > present:
        raise SumfitError(
            f"Cannot shrink from {format_size(present)} to {format_size(size)}: features that were "
            "never summed cannot be added. Give a smaller budget, or learn the rows again."
        )
    facts = {"former_width": model.sums.width}
    return model.commit(facts, settings=model.settings.overridden(budget=size))


def _check_sample_is_new(model: Model, prints: Array) -> list[str]:
    """Refuse a sample of learned rows. If that cannot be told, return a note."""
    checkable = prints[model.ledger.covers(prints)]
    if len(checkable) < ENOUGH_SAMPLED:
        return [
            "The model cannot tell which rows it has learned. The sample must hold none of them."
        ]
    learned = int(model.ledger.lists(checkable, model.multilabel).sum())
    if learned > MOST_SEEN * len(checkable):
        raise SumfitError(
            f"The model has learned {learned * len(prints) // len(checkable):,} of these "
            f"{len(prints):,} rows, so they would make it overconfident. Calibrate on rows that it "
            "has not learned."
        )
    return []


def _checked_labels(model: Model, examples: Examples) -> list[Any]:
    """Return the rows' labels. With one to a row, raise if the model has no such class."""
    labels = labelled(examples, model.labels, model.multilabel).labels or []
    if not model.multilabel and (unknown := set(labels) - set(model.classes)):
        row = next(row for row, label in enumerate(labels) if label in unknown)
        raise SumfitError(
            f"The model has no class {quoted(labels[row])}, the label at {examples.where(row)}. "
            "Calibrate on in-scope rows only."
        )
    return labels
