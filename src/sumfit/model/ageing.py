"""Operations that weigh a classifier's tasks, and say how they fade and expire."""

from dataclasses import replace
from typing import Any

from sumfit.model.model import Model
from sumfit.model.rules import TaskRules
from sumfit.model.shell import Outcome
from sumfit.model.task_names import checked_preferences


def set_preferences(model: Model, preferences: Any) -> Outcome[Model]:
    """Tasks left out get none. None goes back to shares of the rows."""
    chosen = {} if preferences is None else checked_preferences(preferences, model.tasks)
    chosen = {name: weight / max(chosen.values()) for name, weight in chosen.items()}
    return _reweighed(model, replace(model, annex=replace(model.annex, preferences=chosen)))


def set_rules(model: Model, rules: TaskRules) -> Outcome[Model]:
    """A lower ``keep`` lets tasks expire at once, and a higher one narrows them to make room."""
    if model.blank or rules == model.rules:
        return Outcome(model if rules == model.rules else replace(model, rules=rules))
    return _reweighed(model, replace(model, rules=rules))


def _reweighed(model: Model, changed: Model) -> Outcome[Model]:
    """A calibration holds only for the weights that it was made under."""
    before, after = (m.weights and m.weights.of_a_row.tolist() for m in (model, changed))
    annex = changed.annex if before == after else replace(changed.annex, calibration=None)
    undoable = changed.rules.keep == model.rules.keep
    return model.commit(undoable=undoable, rules=changed.rules, annex=annex)
