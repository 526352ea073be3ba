"""The accuracy to expect on given inputs that have no labels, or the reason for giving none.

The figure is the mean confidence on them. Most of the work is telling when that would mislead.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from sumfit.data.examples import Examples, pieces_of
from sumfit.model import solving
from sumfit.model.answers import Predictor
from sumfit.model.model import Model
from sumfit.operations.adjustments import MOST_SEEN
from sumfit.readouts.base import leads

LEAST_INPUTS = 100
"""The accuracy on fewer is too much a matter of chance."""
LOSE, MOST_LOST = 0.05, 0.2
"""Inputs are out of scope if abstaining at the first share would lose more than the second."""
# The rest were chosen on held-out training rows, learned at random and as chosen for labelling.
MOST_LEAD = 1.15
"""Inputs that lead by more than this times what the learned rows would are much easier."""
MOST_SINGLES = 0.05
"""By Good and Turing, the share of rows that are alone in their class is that of unseen classes."""
_CALIBRATE = "Calibrate on labelled rows drawn at random from these"


def estimate(model: Model, batches: Iterable[Examples]) -> dict[str, Any]:
    """Return, for JSON, the ``accuracy`` to expect on these inputs, or None and ``why_not``."""
    predictor, totals = Predictor.of(model), defaultdict[str, float](float)
    for piece in pieces_of(batches, predictor.piece_rows):
        x = model.embed(piece)
        answers, prints = predictor.answer_vectors(x, piece.where), model.sums.prepare(x)[1]
        is_lost = answers.trust() < 1
        if predictor.calibration or answers.typicality is not None:
            is_lost |= answers.out_of_scope(LOSE)
        totals["inputs"] += len(piece)
        totals["confidence"] += answers.confidence().sum()
        totals["lead"] += leads(answers.logits).sum()
        totals["lost"] += is_lost.sum()
        totals["checkable"] += model.ledger.covers(prints).sum()
        totals["learned"] += model.ledger.lists(prints, model.multilabel).sum()
    why_not = _reason_to_doubt(model, totals)
    accuracy = None if why_not else float(totals["confidence"] / totals["inputs"])
    return solving.estimate(model)._replace(accuracy=accuracy, why_not=why_not)._asdict()


def _reason_to_doubt(model: Model, totals: Mapping[str, float]) -> str | None:
    """Return why mean confidence may be far from the accuracy, given totals over the inputs."""
    inputs, learned = totals["inputs"], totals["learned"] / max(totals["checkable"], 1)
    calibration, predictor = model.metadata.calibration, Predictor.of(model)
    if model.multilabel:
        return "it needs one label a row"
    if inputs < LEAST_INPUTS:
        return f"it needs at least {LEAST_INPUTS} inputs"
    if learned > MOST_SEEN:
        return f"the model has learned {learned:.0%} of these inputs"
    if (lost := totals["lost"] / inputs) > MOST_LOST:
        return f"{lost:.0%} of these inputs are unlike those that the model knows"
    if calibration and calibration.sharpening:
        return None
    if (model.class_counts <= 1).sum() > MOST_SINGLES * model.rows:
        return "many classes have one row or none, so these inputs may well be of yet others"
    usual = predictor.readout.usual_lead()
    if usual is None or solving.estimate(model).why_not:
        return f"this model's sums cannot tell how well its confidence holds. {_CALIBRATE}"
    if totals["lead"] / inputs > MOST_LEAD * usual:
        return f"the learned rows seem much harder than these inputs. {_CALIBRATE}"
    return None
