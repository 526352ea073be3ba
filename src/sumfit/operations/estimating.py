"""The accuracy to expect on given inputs that have no labels, or the reason for giving none.

The figure is the mean confidence on them. Most of the work is telling when that would mislead.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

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
    predictor, totals = Predictor.of(model), np.zeros(5)
    for piece in pieces_of(batches, predictor.piece_rows):
        x = model.embed(piece)
        answers = predictor.answer_vectors(x, piece.where)
        is_learned = model.ledger.lists(model.sums.prepare(x)[1], model.multilabel)
        can_abstain = answers.typicality is not None
        is_lost = answers.out_of_scope(LOSE) if can_abstain else np.zeros(len(piece))
        figures = answers.confidence(), leads(answers.logits), is_learned, is_lost
        totals += [len(piece), *map(np.sum, figures)]
    confidence, lead, learned, lost = (totals[1:] / max(totals[0], 1)).tolist()
    why_not = _reason_to_doubt(model, int(totals[0]), lead, learned, lost)
    accuracy = None if why_not else confidence
    return solving.estimate(model)._replace(accuracy=accuracy, why_not=why_not)._asdict()


def _reason_to_doubt(
    model: Model, inputs: int, lead: float, learned: float, lost: float
) -> str | None:
    """Return why mean confidence may be far from the accuracy, or None.

    The inputs' answers have this mean ``lead``, and these shares were ``learned`` or are ``lost``.
    """
    calibration, predictor = model.metadata.calibration, Predictor.of(model)
    if model.multilabel:
        return "it needs one label a row"
    if inputs < LEAST_INPUTS:
        return f"it needs at least {LEAST_INPUTS} inputs"
    if learned > MOST_SEEN:
        return f"the model has learned {learned:.0%} of these inputs"
    if lost > MOST_LOST:
        return f"{lost:.0%} of these inputs are unlike those that the model knows"
    if calibration and calibration.sharpening:
        return None
    if (model.class_counts <= 1).sum() > MOST_SINGLES * model.rows:
        return "many classes have one row or none, so these inputs may well be of yet others"
    usual = predictor.readout.usual_lead()
    if why_not := solving.estimate(model).why_not or (usual is None and "it cannot test itself"):
        return f"{why_not}. {_CALIBRATE}"
    if usual and lead > MOST_LEAD * usual:
        return f"the learned rows are much harder than these inputs. {_CALIBRATE}"
    return None
