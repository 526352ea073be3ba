"""Every route about a stream: its handler, its body, and what it costs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sumfit.model import ageing, calibration, erasure, facts, monitoring, revisions
from sumfit.model.model import Model
from sumfit.server import handlers, messages
from sumfit.server.handlers import Call, ServedStore, on_rows
from sumfit.server.messages import Message
from sumfit.server.replies import Reply
from sumfit.store import Change


class Route(NamedTuple):
    method: str
    path: str
    """After ``/streams/{name}``."""

    about: str
    handler: Callable[[ServedStore, Call], Any]
    """It gives a ``Reply`` or, if the route ``changes`` the stream, a ``Change``."""

    body: type[Message] | type[bytes] | None = None
    changes: bool = False
    adds: bool = False
    """Whether it adds to the sums, so that quotas apply."""

    is_slow: bool = False
    """Whether even a small request may take many solves."""

    @property
    def writes(self) -> bool:
        return self.changes or self.method == "DELETE"


def _report(path: str, about: str, tell: Callable[[Model], Any]) -> Route:
    return Route("GET", path, about, lambda store, call: Reply.of(tell(store.model(call.name))))


def _write(path: str, about: str, body: Any, handler: handlers.Writer, **traits: bool) -> Route:
    return Route("POST", path, about, handler, body, changes=True, **traits)


def _operation(
    path: str, about: str, body: type[Message], act: Callable[[Model, Any], Any]
) -> Route:
    def handler(store: ServedStore, call: Call) -> Change:
        given = body.parsed(call.body)
        return Change(lambda model: act(model, given))

    return _write(path, about, body, handler)


ROUTES = {
    "predict": Route("POST", "/predict", "Label inputs.", handlers.predict, messages.Predict),
    "evaluate": Route(
        "POST",
        "/evaluate",
        "Measure accuracy on labelled inputs, without learning them.",
        handlers.evaluate,
        messages.Evaluate,
        is_slow=True,
    ),
    "info": _report("", "Rows, classes, settings and digest.", facts.info),
    "labels": _report("/labels", "Each label's rows, and the retired labels.", facts.outline),
    "tasks": _report("/tasks", "Each task's rows, weight and width.", facts.task_facts),
    "history": _report(
        "/history",
        "How each task's rows were answered, and which classes moved.",
        lambda model: {"history": monitoring.history(model)},
    ),
    "download": Route("GET", "/model", "The stream's model file.", handlers.download),
    "delete": Route("DELETE", "", "Remove the stream, leaving no copy.", handlers.delete),
    "restore": Route(
        "PUT",
        "/model",
        "Replace or create the stream, from the model file in the body.",
        handlers.restore,
        bytes,
        changes=True,
        adds=True,
    ),
    "learn": _write(
        "/learn",
        "Learn labelled inputs, creating the stream if it is new.",
        messages.Learn,
        handlers.learn,
        adds=True,
    ),
    "describe": _write(
        "/describe",
        "Say in words what classes are, creating the stream if it is new.",
        messages.Describe,
        handlers.set_descriptions,
        adds=True,
    ),
    "merge": _write(
        "/merge",
        "Add the model file in the body, creating the stream if it is new.",
        bytes,
        handlers.merge,
        adds=True,
    ),
    "forget": _write("/forget", "Unlearn inputs.", messages.Forget, handlers.forget),
    "erase": _write(
        "/erase",
        "Remove every copy and correction of these inputs.",
        messages.Inputs,
        lambda _, call: on_rows(messages.Inputs.parsed(call.body), erasure.erase),
    ),
    "correct": _write(
        "/correct",
        "Make the stream give these labels for these inputs, or undo that.",
        messages.Correct,
        handlers.correct,
        adds=True,
        is_slow=True,
    ),
    "calibrate": _write(
        "/calibrate",
        "Tune confidence, sets and abstention on inputs that were not learned.",
        messages.Calibrate,
        lambda _, call: on_rows(messages.Calibrate.parsed(call.body), calibration.calibrate),
    ),
    "rename_label": _operation(
        "/labels/rename",
        "Give a label another name.",
        messages.Rename,
        lambda model, body: revisions.rename_label(model, body.old, body.new),
    ),
    "merge_labels": _operation(
        "/labels/merge",
        "Make several labels one.",
        messages.MergeLabels,
        lambda model, body: revisions.merge_labels(model, body.labels, body.into),
    ),
    "retire_labels": _write(
        "/labels/retire",
        "Stop predicting labels. `erased` says whether their rows are gone too.",
        messages.Retire,
        handlers.retire,
    ),
    "set_prior": _operation(
        "/labels/prior",
        "Choose how likely each class is before the input is seen.",
        messages.Prior,
        lambda model, body: calibration.set_prior(model, body.prior),
    ),
    "remove_task": _operation(
        "/tasks/remove",
        "Roll a task back, as if it had never been learned.",
        messages.RemoveTask,
        lambda model, body: erasure.remove_task(model, body.task),
    ),
    "set_preferences": _operation(
        "/tasks/prefer",
        "Weigh the tasks anew.",
        messages.Preferences,
        lambda model, body: ageing.set_preferences(model, body.preferences),
    ),
    "set_rules": _operation(
        "/tasks/set",
        "Say how tasks begin, fade and expire.",
        messages.Rules,
        lambda model, body: ageing.set_rules(model, body.applied_to(model.rules)),
    ),
}
"""By name, which is part of what an idempotency key stands for."""
