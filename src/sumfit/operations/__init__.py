"""Every operation on a classifier, and the table that wires both learners' to the front ends.

A row gives an operation its HTTP route, with a checked body and a place in the API's description,
and makes the Python method of its name take ``idempotency_key=`` on a stream. The names of rows and
of methods are hashed into the idempotency keys that models save, so they must never change.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, Flag, auto
from typing import Any, Literal, NamedTuple, TypeAlias

from sumfit.data import Examples
from sumfit.errors import SumfitError
from sumfit.limits import MAX_REQUEST_INPUTS
from sumfit.linalg.state import State
from sumfit.model import Outcome
from sumfit.model.model import Model
from sumfit.model.tasks import TaskRules
from sumfit.operations import (
    adjustments,
    erasure,
    labelling,
    learning,
    merging,
    monitoring,
    reports,
    revisions,
    syncing,
)
from sumfit.pareto import answers as pareto_answers
from sumfit.pareto import tasks as pareto_tasks
from sumfit.pareto.model import ParetoModel

AnyModel: TypeAlias = Model | ParetoModel


def any_model_from(state: State, name: str, device: str | None) -> AnyModel:
    """Rebuild whichever kind of model a file's state holds."""
    kind = ParetoModel if state.fields.get("learner") == ParetoModel.learner else Model
    return kind.from_state(state, name, device)


class Access(Flag):
    """What an operation does to its stream, and what that costs."""

    READS = auto()
    WRITES = auto()
    DELETES = auto()
    CREATES = auto()  # the stream, if that is new
    ADDS = auto()  # to the sums, so quotas apply
    SLOW = auto()  # even a small request may take many solves
    NEEDS_NO_STREAM = auto()  # it reads a blank model in place of one that does not exist


READS, WRITES, DELETES, CREATES, ADDS, SLOW, NEEDS_NO_STREAM = Access


class Data(Enum):
    """What an operation's function takes after the model. Rows come as a list of ``Examples``."""

    NONE = auto()
    INPUTS = auto()
    INPUTS_OR_NONE = auto()
    SAMPLE = auto()  # inputs that may have labels
    LABELLED = auto()
    LABELLED_IN_TASKS = auto()
    DESCRIPTIONS = auto()
    MODEL = auto()


class Argument(NamedTuple):
    """A keyword argument of an operation, as JSON gives it.

    One with no default is required. The default is only shown: it must be the function's own.
    """

    type: Any
    default: Any = ...
    about: str | None = None
    limits: Mapping[str, Any] = {}
    """Further checks, as keywords of pydantic's ``Field``."""


class Operation(NamedTuple):
    """One row of the table."""

    function: Any
    """It takes a model, the ``data`` and the ``arguments``. It returns an ``Outcome`` if it writes,
    and otherwise facts for JSON. None if the server's handler does the whole of the work."""
    access: Access
    route: str | None = None
    """The HTTP method, and the path after ``/streams/{name}``. None if it is not served."""
    about: str = ""
    data: Data = Data.NONE
    arguments: Mapping[str, Argument] = {}
    method: str | None = None
    """The name of its Python method, if that is not the name of the row."""
    facts_on_retry: Callable[..., dict[str, Any]] | None = None
    """Gives those facts of a write that the model still shows, from the model and arguments."""
    pareto: Any = None
    """The same as ``function``, for a Pareto model. None if that has no such operation."""

    def function_for(self, model: AnyModel) -> Any:
        """Return the function for this kind of model, or raise if it has none."""
        if isinstance(model, Model):
            return self.function
        if self.pareto is None:
            raise SumfitError(
                "A Pareto model cannot do this. It can learn, predict, evaluate and merge, and "
                "its tasks can be weighed or removed."
            )
        return self.pareto


def _evaluate(model: Model, rows: Sequence[Examples], suspects: int = 0) -> dict[str, Any]:
    """Return the model's accuracy on the rows, with this many of their most doubtful labels."""
    found = reports.evaluate(model, rows)
    if suspects:
        found["suspects"] = reports.suspects(model, rows, suspects)
    return found


def _set_rules(model: Model, **rules: Any) -> Outcome[Model]:
    """Change the rules for tasks that are given, and leave the others as they are."""
    return adjustments.set_rules(model, TaskRules.of(**model.rules.record() | rules))


def _whether_erased(model: Model, labels: Sequence[Any]) -> dict[str, Any]:
    """Return the fact ``erased``: whether these retired labels are gone from the sums too."""
    return {"erased": set(map(str, model.labels)).isdisjoint(map(str, labels))}


JsonLabel = str | int | bool
LIST_LIMITS: dict[str, Any] = {
    "min_length": 1,
    "max_length": MAX_REQUEST_INPUTS,
    "fail_fast": True,  # or else each of a million wrong items would get an error of its own
}
_LABELS = Argument(list[JsonLabel], limits=LIST_LIMITS)
_FORCE = Argument(bool, False, "Go on although it has too many rows to check them.")
_SUSPECTS = Argument(int, 0, "How many of the most doubted labels to list.", {"ge": 0})
_COUNT = Argument(int, 10, "The most to give.", {"ge": 1})
_PRIOR = Argument(Literal["tempered", "balanced", "observed"] | dict[str, float])
_PREFERENCES = Argument(
    dict[str, float] | None,
    about="Weights by task, where those left out get zero. Null restores the default.",
)
_RULES = {
    "keep": Argument(int | None, None, "How many of the latest tasks to hold."),
    "half_life": Argument(float | None, None, "After this many more, a task weighs half."),
    "period": Argument(
        Literal["day", "week", "month"] | None,
        None,
        "What times, or else the clock, are cut into, to name tasks.",
    ),
}

OPERATIONS = {
    "predict": Operation(None, READS, "POST /predict", "Label inputs.", Data.INPUTS),
    "evaluate": Operation(
        _evaluate,
        READS | SLOW,
        "POST /evaluate",
        "Measure the accuracy or the error on inputs with known answers, without learning them.",
        Data.LABELLED,
        {"suspects": _SUSPECTS},
        pareto=pareto_answers.evaluate,
    ),
    "estimate": Operation(
        reports.estimate_on,
        READS,
        "POST /estimate",
        "The accuracy to expect on these inputs, which have no labels.",
        Data.INPUTS,
    ),
    "worth_labelling": Operation(
        labelling.worth_labelling,
        READS | SLOW | NEEDS_NO_STREAM,
        "POST /worth-labelling",
        "The positions of varied inputs that the stream is unsure of. It need not exist yet.",
        Data.INPUTS,
        {"count": _COUNT},
    ),
    "discover": Operation(
        labelling.discover,
        READS | SLOW | NEEDS_NO_STREAM,
        "POST /discover",
        "Groups of inputs that fit no class. The stream need not exist yet.",
        Data.INPUTS,
        {"count": _COUNT},
    ),
    "info": Operation(
        reports.info,
        READS,
        "GET",
        "Rows, classes, settings, digest, and the accuracy to expect on rows like those learned.",
        pareto=pareto_answers.info,
    ),
    "labels": Operation(
        reports.outline, READS, "GET /labels", "Each label's rows, and the retired labels."
    ),
    "tasks": Operation(
        reports.task_facts,
        READS,
        "GET /tasks",
        "Each task's rows and weight, and its width or its loss.",
        pareto=pareto_answers.task_facts,
    ),
    "history": Operation(
        lambda model: {"history": monitoring.history(model)},
        READS,
        "GET /history",
        "How each task's rows were answered, and which classes moved.",
    ),
    "download": Operation(None, READS, "GET /model", "The stream's model file."),
    "delete": Operation(None, DELETES, "DELETE", "Remove the stream, leaving no copy."),
    "restore": Operation(
        None,
        WRITES | CREATES | ADDS,
        "PUT /model",
        "Replace or create the stream, from the model file in the body.",
        Data.MODEL,
    ),
    "learn": Operation(
        learning.learn,
        WRITES | CREATES | ADDS,
        "POST /learn",
        "Learn inputs with labels or targets, creating the stream if it is new.",
        Data.LABELLED_IN_TASKS,
        method="partial_fit",
        pareto=pareto_tasks.learn,
    ),
    "sync": Operation(syncing.learn, WRITES | CREATES | ADDS, data=Data.LABELLED_IN_TASKS),
    "describe": Operation(
        revisions.describe,
        WRITES | CREATES | ADDS,
        "POST /describe",
        "Say in words what classes are, creating the stream if it is new.",
        Data.DESCRIPTIONS,
    ),
    "merge": Operation(
        merging.merge,
        WRITES | CREATES | ADDS,
        "POST /merge",
        "Add the model file in the body, creating the stream if it is new.",
        Data.MODEL,
        pareto=pareto_tasks.merge,
    ),
    "server_step": Operation(None, WRITES | CREATES | ADDS, pareto=pareto_tasks.receive),
    "subtract": Operation(erasure.subtract, WRITES, data=Data.MODEL),
    "shrink": Operation(adjustments.shrink, WRITES),
    "forget": Operation(
        erasure.forget,
        WRITES,
        "POST /forget",
        "Unlearn inputs.",
        Data.LABELLED_IN_TASKS,
        {"force": _FORCE},
    ),
    "erase": Operation(
        erasure.erase,
        WRITES,
        "POST /erase",
        "Remove every copy and correction of these inputs, or the rows that have these IDs.",
        Data.INPUTS_OR_NONE,
        {
            "ids": Argument(
                list[str | int | float] | None, None, "In place of inputs.", LIST_LIMITS
            ),
            "force": Argument(bool, False, "Go on if more of a table's rows match than are given."),
        },
    ),
    "drop_ids": Operation(
        erasure.drop_ids, WRITES, "POST /drop-ids", "Remove the receipts, and keep the rows."
    ),
    "correct": Operation(
        revisions.correct,
        WRITES | ADDS | SLOW,
        "POST /correct",
        "Make the stream give these labels for these inputs, or undo that.",
        Data.LABELLED_IN_TASKS,
    ),
    "undo_correction": Operation(revisions.undo_correction, WRITES, data=Data.LABELLED),
    "calibrate": Operation(
        adjustments.calibrate,
        WRITES,
        "POST /calibrate",
        "Tune confidence, precision, sets and abstention on inputs that were not learned.",
        Data.SAMPLE,
    ),
    "rename_label": Operation(
        revisions.rename_label,
        WRITES,
        "POST /labels/rename",
        "Give a label another name.",
        arguments={"old": Argument(JsonLabel), "new": Argument(JsonLabel)},
    ),
    "merge_labels": Operation(
        revisions.merge_labels,
        WRITES,
        "POST /labels/merge",
        "Make several labels one.",
        arguments={"labels": _LABELS, "into": Argument(JsonLabel)},
    ),
    "retire_labels": Operation(
        revisions.retire_labels,
        WRITES,
        "POST /labels/retire",
        "Stop predicting labels. `erased` says whether their rows are gone too.",
        arguments={"labels": _LABELS},
        method="retire_label",
        facts_on_retry=_whether_erased,
    ),
    "set_prior": Operation(
        adjustments.set_prior,
        WRITES,
        "POST /labels/prior",
        "Choose how likely each class is before the input is seen.",
        arguments={"prior": _PRIOR},
    ),
    "remove_task": Operation(
        erasure.remove_task,
        WRITES,
        "POST /tasks/remove",
        "Roll a task back, as if it had never been learned.",
        arguments={"task": Argument(str | int)},
        pareto=pareto_tasks.remove_task,
    ),
    "set_preferences": Operation(
        adjustments.set_preferences,
        WRITES,
        "POST /tasks/prefer",
        "Weigh the tasks anew.",
        arguments={"preferences": _PREFERENCES},
        pareto=pareto_tasks.set_preferences,
    ),
    "set_rules": Operation(
        _set_rules,
        WRITES,
        "POST /tasks/set",
        "Say how tasks begin, fade and expire.",
        arguments=_RULES,
        method="set_params",
    ),
}
