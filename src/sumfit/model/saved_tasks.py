"""A model's tasks as the fields and arrays of a file. docs/format.md describes them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from sumfit.core.arrays import Array, State
from sumfit.core.forms import Settings
from sumfit.core.ledger import EXPOSURES, UNNAMED, Ledger
from sumfit.core.tally import Label
from sumfit.core.timeline import Task, Timeline
from sumfit.data.labels import check_saved_labels
from sumfit.errors import expect
from sumfit.model.task_names import check_task_count, task_name
from sumfit.storage.format import from_json, to_json


def saved_state(timeline: Timeline) -> State:
    if timeline.is_plain:
        return _task_state(timeline.tasks[UNNAMED], with_ledger=True)
    return _joined({name: _task_state(task, True) for name, task in timeline.tasks.items()})


def learned_state(timeline: Timeline) -> State:
    """What the digest covers: no fingerprints, and not the order of the tasks."""
    if timeline.is_plain:
        return _task_state(timeline.tasks[UNNAMED], with_ledger=False)
    by_name = {str(name): task for name, task in timeline.tasks.items()}
    return _joined({name: _task_state(by_name[name], False) for name in sorted(by_name)})


def loaded_timeline(state: State, settings: Settings) -> Timeline:
    """The inverse of ``saved_state``, with every value checked."""
    form = settings.saved_form(state.fields["form"])
    tasks = {}
    for name, own in _parted(state) if "tasks" in state.fields else [(UNNAMED, state)]:
        labels = check_saved_labels(from_json(own.arrays["labels"]))
        summary = form.from_state(
            State(own.fields["summary"], own.arrays), labels, settings.options
        )
        ledger = Ledger.from_state(own, labels) if "ledger" in own.arrays else Ledger(bound=0)
        if "exposed" in own.arrays:
            counts = dict(
                zip(_exposures(labels), own.array("exposed", int, None).tolist(), strict=True)
            )
            expect(min(counts.values()) >= 0, "counts of rows")
            ledger = replace(ledger, exposed=+Counter(counts))
        tasks[name] = Task(summary, ledger)
    timeline = Timeline(tasks)
    if "tasks" in state.fields:
        expect(form.keeps_tasks and not timeline.is_plain, "named tasks")
        expect(len(timeline.rows) == len(state.fields["tasks"]), "rows in each task")
        expect(len({own.kind for own in timeline.summaries}) == 1, "tasks of one kind")
        check_saved_labels(list(timeline.tally.labels))
    return timeline


def _task_state(task: Task, with_ledger: bool) -> State:
    (fields, arrays), labels = task.summary.state(), task.summary.tally.labels
    state = State({"summary": fields}, arrays | {"labels": to_json(labels)})
    if with_ledger and task.ledger.bound:
        state.fields["ledger_bound"] = task.ledger.bound
        state.arrays["ledger"] = task.ledger.array(labels)
    if with_ledger and task.ledger.exposed:
        state.arrays["exposed"] = np.array([task.ledger.exposed[key] for key in _exposures(labels)])
    return state


def _exposures(labels: tuple[Label, ...]) -> list[tuple[Label, int]]:
    return [(label, level) for label in (*labels, None) for level in EXPOSURES]


def _joined(states: dict[Label, State]) -> State:
    arrays = {
        f"task.{number}.{name}": array
        for number, state in enumerate(states.values())
        for name, array in state.arrays.items()
    }
    fields = {"tasks": [state.fields for state in states.values()]}
    return State(fields, arrays | {"tasks": to_json(list(states))})


def _parted(state: State) -> Iterator[tuple[Label, State]]:
    names: list[Any] = from_json(state.arrays["tasks"])
    expect(type(names) is list and 0 < len(names) == len(set(map(str, names))), "names of tasks")
    check_task_count(len(names))
    arrays: dict[str, dict[str, Array]] = {}
    for key, array in state.arrays.items():
        if key.startswith("task."):
            _, number, own = key.split(".", 2)
            arrays.setdefault(number, {})[own] = array
    for place, (name, fields) in enumerate(zip(names, state.fields["tasks"], strict=True)):
        expect(type(task_name(name)) is type(name), "names of tasks")
        yield name, State(fields, arrays[str(place)])
