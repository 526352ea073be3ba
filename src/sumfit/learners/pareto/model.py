"""A Pareto model as an immutable value: its tasks, their preferences, and the fit they give."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from sumfit.backbones.encoder import Encoder
from sumfit.core.arrays import Array, dense
from sumfit.core.classes import Label
from sumfit.core.pareto.bounds import Task
from sumfit.core.pareto.quadratic import Fit, Quadratic
from sumfit.core.pareto.tradeoffs import Problem
from sumfit.core.summary import State
from sumfit.errors import ModelFileError, SumfitError, listed, quoted
from sumfit.learners.embedding import embed
from sumfit.learners.examples import Examples
from sumfit.learners.pareto.basis import Basis, check_feature_count
from sumfit.learners.pareto.settings import ParetoSettings, non_negative
from sumfit.storage import files
from sumfit.storage.format import from_json, reading, to_json

UNNAMED = "(unnamed)"
"""The task that batches without a name fold into."""

LARGEST = 1e150


@dataclass(frozen=True, eq=False)
class Space:
    """How inputs become features and what the outputs mean. Quadratics add only within one."""

    encoder: Encoder | None
    dim: int
    basis: Basis
    outputs: int
    classes: tuple[Label, ...]
    flat: bool
    """Whether a regressor's targets came as a vector, and not as one column."""

    columns: Mapping[str, Any]

    def features(self, examples: Examples, device: str | None) -> Array:
        x = embed(examples, self.encoder, device, self.columns.get("features"), self.dim)
        features = self.basis(dense(x))
        check_feature_count(features.shape[1])
        check_size(features, examples, "feature")
        return features


@dataclass(frozen=True, eq=False)
class ParetoModel:
    settings: ParetoSettings
    space: Space
    tasks: Mapping[Label, Task] = field(default_factory=dict)
    chosen: Mapping[Label, float] | None = None
    """The preferences that the user set, for the tasks there were then."""

    device: str | None = None
    _solved: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def dim(self) -> int:
        return self.space.dim

    @property
    def columns(self) -> Mapping[str, Any]:
        return self.space.columns

    @property
    def reads(self) -> str | None:
        return self.space.encoder.kind if self.space.encoder else None

    def preferences(self) -> dict[Label, float]:
        """A task with none chosen gets its share of the rows, and the chosen split the rest."""
        total = sum(task.mass for task in self.tasks.values())
        shares = {name: task.mass / total for name, task in self.tasks.items()}
        chosen = {name: value for name, value in (self.chosen or {}).items() if name in shares}
        if not any(chosen.values()):
            return shares
        scale = sum(shares[name] for name in chosen) / sum(chosen.values())
        return shares | {name: value * scale for name, value in chosen.items()}

    def preferring(self, preferences: Mapping[Label, Any] | None) -> Self:
        """Tasks left out get none. None goes back to shares of the rows."""
        if preferences is None:
            return replace(self, chosen=None)
        if not isinstance(preferences, Mapping):
            raise SumfitError("Give the preferences as a dict from tasks to numbers.")
        chosen = dict.fromkeys(self.tasks, 0.0)
        for name, value in preferences.items():
            chosen[self.task_named(name)] = non_negative(f"preference for {quoted(name)}", value)
        if not any(chosen.values()):
            raise SumfitError("Every preference is zero. Give at least one task a positive one.")
        return replace(self, chosen=chosen)

    def without(self, name: Label) -> Self:
        name = self.task_named(name)
        chosen = self.chosen and {key: value for key, value in self.chosen.items() if key != name}
        tasks = {key: task for key, task in self.tasks.items() if key != name}
        return replace(self, tasks=tasks, chosen=chosen)

    def task_named(self, name: Label) -> Label:
        """The task 1 and the task "1" are the same."""
        for own in self.tasks:
            if str(own) == str(name):
                return own
        raise SumfitError(
            f"There is no task {quoted(name)}. The tasks are {listed(self.tasks) or 'none'}."
        )

    def penalties(self, pooled: Quadratic, mass: float) -> list[Quadratic]:
        """What is added to the summed loss of rows with this total weight.

        A classifier has a unit ridge on standardised columns, or a separable task would send its
        weights to infinity. That fades as rows arrive, and the user's ridge does not.
        """
        origin, outputs, penalties = pooled.origin[: pooled.dim], self.space.outputs, []
        if self.settings.ridge:
            roots = np.append(0, np.full(pooled.dim, self.settings.ridge * mass / outputs)) ** 0.5
            penalties.append(Quadratic.penalty(origin, roots, outputs))
        if self.settings.classifies and not self.settings.exact and self.settings.anchor == "joint":
            penalties.append(
                Quadratic.penalty(origin, np.append(1, pooled.spreads) / 2**0.5, outputs)
            )
        return penalties

    def problem(self) -> Problem:
        if not self.tasks:
            raise SumfitError("This model has no tasks. Give it rows to learn first.")
        if "problem" not in self._solved:
            tasks = list(self.tasks.values())
            losses = [task.bound.scaled(1 / task.mass).minimal() for task in tasks]
            floors = [
                q.rest if self.settings.exact else t.floor / t.mass
                for q, t in zip(losses, tasks, strict=True)
            ]
            mass = sum(task.mass for task in tasks)
            penalties = self.penalties(Quadratic.sum(task.bound for task in tasks), mass)
            self._solved["problem"] = Problem(
                losses, np.array(floors), [p.scaled(1 / mass) for p in penalties]
            )
        return self._solved["problem"]

    def fit(self) -> Fit:
        if "fit" not in self._solved:
            self._solved["fit"] = self.problem().solve(np.array([*self.preferences().values()]))
        return self._solved["fit"]

    def scores(self, examples: Examples) -> Array:
        fit = self.fit()
        parts = [fit(self.space.features(piece, self.device)) for piece in examples.pieces(4096)]
        return np.concatenate([np.zeros((0, self.space.outputs)), *parts])

    def state(self) -> State:
        space, (basis, arrays) = self.space, self.space.basis.state()
        for number, task in enumerate(self.tasks.values()):
            figures = [task.bound.rest, task.mass, task.rows, task.floor]
            arrays[f"task.{number}.root"] = task.bound.root
            arrays[f"task.{number}.figures"] = np.append(figures, task.bound.origin)
        names = {"tasks": list(self.tasks), "classes": space.classes, "columns": space.columns}
        arrays["names"] = to_json(names | {"chosen": self.chosen and list(self.chosen.items())})
        fields = {
            "learner": "pareto",
            "settings": self.settings.record(),
            "encoder": space.encoder and space.encoder.record(),
            "basis": basis,
            "shape": {"dim": space.dim, "outputs": space.outputs, "flat": space.flat},
        }
        return State(fields, arrays)

    @classmethod
    def from_state(cls, state: State, name: str) -> Self:
        fields, arrays = state
        with reading(name):
            if fields["learner"] != "pareto":
                raise ModelFileError(
                    f"{name} is not a Pareto model. Leave `pareto` out of the command."
                )
            names = from_json(arrays["names"])
            space = Space(
                encoder=fields["encoder"] and Encoder.from_record(fields["encoder"]),
                basis=Basis.from_state(State(fields["basis"], arrays)),
                classes=tuple(names["classes"]),
                columns=names["columns"],
                **fields["shape"],
            )
            tasks = {}
            for number, task in enumerate(names["tasks"]):
                (rest, mass, rows, floor), origin = np.split(arrays[f"task.{number}.figures"], [4])
                root = arrays[f"task.{number}.root"].reshape(-1, len(origin) + 1)
                if not (np.isfinite(root).all() and np.isfinite(origin).all() and mass > 0):
                    raise ValueError("a task that no rows could give")
                bound = Quadratic(len(origin) - space.outputs, origin, root, float(rest))
                tasks[task] = Task(bound, float(mass), int(rows), float(floor))
            chosen = names["chosen"] and dict(names["chosen"])
            return cls(ParetoSettings.of(**fields["settings"]), space, tasks, chosen)

    def save(self, path: files.PathLike) -> None:
        files.write(path, self.state())


def check_size(values: Array, examples: Examples, noun: str) -> None:
    wrong = ~(np.abs(values) < LARGEST)
    if wrong.any():
        row, column = np.argwhere(wrong)[0]
        shown = "NaN" if np.isnan(values[row, column]) else values[row, column]
        raise SumfitError(
            f"The {noun} at {examples.place(row)}, column {column}, is {shown}. It must be a "
            f"number below {LARGEST:g} in size: correct it or remove the row."
        )


def logits_of(scores: Array) -> Array:
    """A logit for each class. Two classes share one score, which is the second's."""
    return np.hstack([np.zeros_like(scores), scores]) if scores.shape[1] == 1 else scores
