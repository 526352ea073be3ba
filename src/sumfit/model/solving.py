"""Solving a model: its readout, its prior, and the accuracy that it expects of itself."""

from typing import Any

import numpy as np

from sumfit.data.examples import Examples
from sumfit.encoders.adapted import ALIKE_BY_CHANCE, ALIKE_SHARE
from sumfit.encoders.kinds import TEXT
from sumfit.errors import SumfitError
from sumfit.linalg import Array
from sumfit.model.model import Described, Model, Solved
from sumfit.readouts import solve
from sumfit.readouts.base import NO_ESTIMATE, Estimate, Readout, log_prior
from sumfit.storage.migrations import FORMER_SOLVERS
from sumfit.sums.base import Sums, sum_by_label


def readout_of(model: Model) -> Readout:
    """Return the readout, which is solved once and kept. Raise if the model has no classes."""
    if not model.classes:
        raise SumfitError("This model has no classes to predict. Give it labelled rows first.")
    if model.has_readout and model.solved:
        return model.solved.readout
    sums = {name: task.sums for name, task in model.learned.tasks.items()}
    if model.metadata.descriptions:
        name = model.heaviest_task
        sums[name] = _with_descriptions(model, sums[name])
    # By name, so that not even rounding depends on the order in which the tasks came.
    names, order = list(sums), np.argsort(list(map(str, sums)))
    weights = model.weights.for_solving() if model.weights else np.ones(len(order))
    calibration = model.metadata.calibration
    earlier = model.solved.readout if model.solved else None
    solver: Any = FORMER_SOLVERS.get((calibration and calibration.former_solver) or "", solve)
    try:
        tasks = [sums[names[n]] for n in order]
        readout = solver(tasks, weights[order], model.multilabel, model.kernel_device, earlier)
    except np.linalg.LinAlgError:
        raise SumfitError(
            "The model's sums cannot be solved, as happens when rows that were never learned "
            "are forgotten by force. Learn those rows back, or restore the model."
        ) from None
    object.__setattr__(model, "solved", Solved(model.readout_source, readout))
    return readout


def _with_descriptions(model: Model, sums: Sums) -> Sums:
    """Return the sums with each description as one more row. The model keeps what saves work."""
    labels, texts = zip(*sorted(model.metadata.descriptions.items()), strict=True)
    known = model.described
    if known is None or known.source != (labels, texts, model.encoder, sums.form):
        x = model.embed(Examples(TEXT, list(texts), source="description"))
        known = Described((labels, texts, model.encoder, sums.form), x, {})
        object.__setattr__(model, "described", known)
    return sums.with_extra_rows(known.embeddings, labels, model.kernel_device, known.cache)


def class_log_prior(model: Model) -> Array:
    """Return what the prior, and the weights of the tasks, add to each class's logit."""
    sizes, logits = class_sizes(model)
    return log_prior(model.prior, model.classes, sizes) + logits


def class_sizes(model: Model) -> tuple[Array, Array]:
    """Return each class's rows as a prior counts them, and what its tasks add to its logit."""
    counts, weights = model.class_counts.clip(1), model.weights
    if weights is None:
        return counts, np.zeros(len(counts))
    gains, logits = (
        sum_by_label(values, model.tally.labels, model.labels)[model.live]
        for values in weights.class_effects(model.learned.counts_by_task())
    )
    return counts * gains.clip(1), logits


def estimate(model: Model) -> Estimate:
    """Return the accuracy to expect on new rows like those learned, from the sums alone."""
    if not model.classes:
        return Estimate(None, "it has no classes")
    if model.settings.is_private:
        return Estimate(None, "a private model keeps too little of how rows vary")
    if model.multilabel or not model.settings.takes_tables:  # which spares a paper's head a solve
        return Estimate(None, NO_ESTIMATE)
    prior = np.full(len(model.labels), -np.inf)  # so that a retired label is never the answer
    prior[model.live] = class_log_prior(model)
    found = readout_of(on_present_readout(model)).estimate(prior)
    if found.accuracy is None or not model.adaptation:
        return found
    flattery = max(found.accuracy - model.adaptation.accuracy, 0) * exposed_share(model)
    return found._replace(accuracy=found.accuracy - flattery)


def on_present_readout(model: Model) -> Model:
    """Return the model without any calibration that ties it to a former readout."""
    calibration = model.metadata.calibration
    is_tied = calibration and calibration.former_solver
    return model.with_metadata(calibration=None) if is_tied else model


def exposed_share(model: Model) -> float:
    """Return the share of the rows like those the encoder was adapted on. For a release, 1."""
    if model.settings.is_private:  # a release does not know, and assumes the worst
        return 1.0
    tasks, weights = model.learned.tasks.values(), np.array([*model.row_weights.values()])
    entries = weights @ [max(task.sums.tally.counts.sum(), task.rows) for task in tasks]
    counts = [(task.ledger.trained, task.ledger.exposed.total()) for task in tasks]
    trained, exposed = weights @ counts / max(entries, 1e-300)
    alike = (exposed - ALIKE_BY_CHANCE) / (ALIKE_SHARE - ALIKE_BY_CHANCE)
    return float(min(max(trained, alike), 1))
