"""A model's tasks as the fields and arrays of a file. See docs/reference/format.md."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sumfit.data.labels import check_saved_labels
from sumfit.errors import expect
from sumfit.linalg import Array
from sumfit.linalg.state import State, from_json, to_json
from sumfit.model.ids import Receipts
from sumfit.model.ledger import Ledger
from sumfit.model.tasks import UNNAMED, Task, Timeline, check_task_count, task_name
from sumfit.sums import TABLE_FORMS, Settings, column_encoder_hash, in_full, parts_of
from sumfit.sums.base import Label


def timeline_state(timeline: Timeline, for_digest: bool = False) -> State:
    """Return the tasks as a file holds them. A digest takes only their names and sums."""
    states = {}
    for name, task in timeline.tasks.items():
        sums, labels = in_full(task.sums) if for_digest else task.sums, task.sums.tally.labels
        fields, arrays = sums.state()
        ledger = State({}, {}) if for_digest else task.ledger.state(labels)
        arrays |= {"labels": to_json(labels)} | ledger.arrays
        arrays |= {} if for_digest else task.receipts.arrays()
        states[name] = State({"summary": fields} | ledger.fields, arrays)
    if timeline.is_plain:
        return states[UNNAMED]
    if for_digest:
        states = {str(name): states[name] for name in sorted(states, key=str)}
    arrays = {
        f"task.{number}.{name}": array
        for number, state in enumerate(states.values())
        for name, array in state.arrays.items()
    }
    fields = {"tasks": [state.fields for state in states.values()]}
    return State(fields, arrays | {"tasks": to_json(list(states))})


def timeline_from_state(state: State, settings: Settings) -> Timeline:
    """Rebuild the tasks from a file's state, checking every value."""
    forms = (settings.form, *TABLE_FORMS) if settings.takes_tables else (settings.form,)
    form, tasks = {form.form: form for form in forms}[state.fields["form"]], {}
    for name, part in _task_states(state) if "tasks" in state.fields else [(UNNAMED, state)]:
        labels = check_saved_labels(from_json(part.arrays["labels"]))
        sums = form.from_state(State(part.fields["summary"], part.arrays), labels, settings.options)
        receipts = Receipts.from_state(part, sums, state.fields["multilabel"])
        tasks[name] = Task(sums, Ledger.from_state(part, labels), receipts)
    timeline = Timeline(tasks)
    expect(np.diff(np.sort(timeline.keys)).all(), "one row for each ID")
    if "tasks" in state.fields:
        shapes = {
            (*((type(p), p.dim) for p in parts_of(s)), column_encoder_hash(s))
            for s in timeline.sums
        }
        expect(len(shapes) == 1, "tasks of one kind")
        expect(not timeline.is_plain, "named tasks")
        expect(len(timeline.rows) == len(state.fields["tasks"]), "rows in each task")
        check_saved_labels(list(timeline.tally.labels))
    return timeline


def _task_states(state: State) -> Iterator[tuple[Label, State]]:
    """Yield the name and the state of each task of a file that has named ones."""
    names: list[Any] = from_json(state.arrays["tasks"])
    expect(type(names) is list and 0 < len(names) == len(set(map(str, names))), "names of tasks")
    check_task_count(len(names))
    arrays: dict[str, dict[str, Array]] = {}
    for key, array in state.arrays.items():
        if key.startswith("task."):
            _, number, name_in_task = key.split(".", 2)
            arrays.setdefault(number, {})[name_in_task] = array
    for place, (name, fields) in enumerate(zip(names, state.fields["tasks"], strict=True)):
        expect(type(task_name(name)) is type(name), "names of tasks")
        yield name, State(fields, arrays[str(place)])
