"""A Pareto model as an immutable value: its settings, its tasks, and the fit that they give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np

from sumfit.core.arrays import Array, State, dense
from sumfit.core.tally import Label
from sumfit.core.weighing import shares_of
from sumfit.data.columns import cell_kinds, check_saved_columns
from sumfit.data.examples import Examples, Reading
from sumfit.data.labels import as_label, check_saved_labels
from sumfit.encoders.kinds import check_no_gaps
from sumfit.errors import SumfitError, expect, non_negative, quoted, whole_number
from sumfit.limits import MAX_CLASSES, MAX_PARETO_FEATURES, MAX_ROWS
from sumfit.model.shell import BaseModel
from sumfit.model.task_names import own_name
from sumfit.pareto.basis import Basis, check_feature_count
from sumfit.pareto.bounds import Huber, Logistic, Loss, Squared, Task
from sumfit.pareto.dummies import Dummies
from sumfit.pareto.quadratic import Fit, Quadratic
from sumfit.pareto.tradeoffs import Problem
from sumfit.storage.format import from_json, to_json

"""The task that batches without a name fold into."""


LARGEST = 1e150


@dataclass(frozen=True)
class ParetoSettings:
    classifies: bool
    loss: str
    basis: str | None
    ridge: float | None
    decay: float
    anchor: str
    given_loss: Any = field(default=None, compare=False)
    given_basis: Any = field(default=None, compare=False)
    """What the user passed for those two names. A file cannot hold their own objects."""

    @classmethod
    def of(
        cls,
        classifies: bool,
        loss: Any = None,
        basis: Any = None,
        ridge: Any = None,
        decay: Any = 1.0,
        anchor: Any = "joint",
    ) -> Self:
        if anchor not in ("joint", "own"):
            raise SumfitError(f"There is no anchor {quoted(anchor)}. Use 'joint' or 'own'.")
        if not (isinstance(decay, Real) and 0 < float(decay) <= 1):
            raise SumfitError(f"The decay is {quoted(decay)}. Give a number above 0, up to 1.")
        name = _loss_name(("logistic" if classifies else "squared") if loss is None else loss)
        if name == "logistic" and not classifies:
            raise SumfitError("The logistic loss is for classes. Use ParetoClassifier.")
        numbers = None if ridge is None else non_negative("ridge", ridge), float(decay)
        return cls(classifies, name, Basis.name_of(basis), *numbers, anchor, loss, basis)

    @property
    def exact(self) -> bool:
        """Whether the quadratics are the losses themselves, and not bounds on them."""
        return self.loss == "squared"

    @property
    def loss_function(self) -> Loss:
        loss = self.given_loss if isinstance(self.given_loss, Loss) else _built_in_loss(self.loss)
        if loss is None:
            raise SumfitError(
                f"This model's loss is {self.loss!r}, which a file cannot hold. To learn more, "
                "open it with sumfit.load(path, loss=that_loss)."
            )
        return loss

    def record(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("given")}

    def overridden(self, **given: Any) -> Self:
        """These settings with the ones that a user now names. None leaves one as it is."""
        return self.of(**self.record() | {k: v for k, v in given.items() if v is not None})

    def adjusted(self, asked: Self) -> Self:
        """With what may change once there are rows: all that did not shape the quadratics."""
        names = ["ridge", "decay", "anchor"]
        names += ["given_loss"] if asked.loss == self.loss else []
        names += ["given_basis"] if asked.basis == self.basis else []
        changes = {n: getattr(asked, n) for n in names if getattr(asked, n) != getattr(self, n)}
        return replace(self, **changes) if changes else self


@dataclass(frozen=True, eq=False)
class Space:
    """How embeddings become features, and what the outputs mean. The first rows settle it."""

    dummies: Dummies
    """Under a basis they are fixed with it. Otherwise they grow as categories and gaps come."""

    basis: Basis
    outputs: int
    classes: tuple[Label, ...]
    flat: bool
    """Whether a regressor's targets came as a vector, and not as one column."""

    columns: Mapping[str, Any]

    @property
    def dim(self) -> int:
        return len(self.dummies.fills)

    @property
    def is_coded(self) -> bool:
        return "kinds" in self.columns


@dataclass(frozen=True, eq=False, kw_only=True)
class ParetoModel(BaseModel):
    learner = "pareto"
    wrong_learner = "is not a Pareto model. Leave `pareto` out of the command."

    settings: ParetoSettings
    settled: Space | None = None
    tasks: Mapping[Label, Task] = field(default_factory=dict)
    chosen: Mapping[Label, float] | None = None
    """The preferences that the user set, for the tasks there were then."""

    @property
    def blank(self) -> bool:
        return self.settled is None

    @property
    def space(self) -> Space:
        if self.settled is None:
            raise SumfitError("This model has learned nothing yet. Give it rows first.")
        return self.settled

    @property
    def dim(self) -> int:
        return self.space.dim

    @property
    def columns(self) -> Mapping[str, Any]:
        return self.settled.columns if self.settled else {}

    def with_settings(self, asked: Any) -> Self:
        """Also puts back a transformer that a file left out."""
        model = super().with_settings(asked)
        if model.blank:
            return model
        space, basis = model.space, model.space.basis.with_transformer(asked.given_basis)
        return (
            model if basis is space.basis else replace(model, settled=replace(space, basis=basis))
        )

    @property
    def reading(self) -> Reading:
        return super().reading._replace(counts_rows=self.settings.classifies)

    @property
    def usual(self) -> Array:
        """What a gap is taken for in a column that has had none: the mean, where that is kept."""
        if self.space.basis.name or not self.tasks:
            return np.full(self.dim, np.nan if self.space.basis.name else 0.0)
        means = [task.bound.origin[: self.dim] for task in self.tasks.values()]
        return np.average(means, 0, [task.mass for task in self.tasks.values()])

    def features(self, examples: Examples, x: Array | None = None) -> Array:
        """``x`` is the examples embedded, if that has been done."""
        space, x = self.space, dense(self.embed(examples)) if x is None else x
        if space.is_coded or len(space.dummies.keys) or np.isnan(x).any():
            x = space.dummies(x, space.is_coded, self.usual)
            check_no_gaps(x, examples.where)
        features = space.basis(x)
        check_feature_count(features.shape[1])
        check_size(features, examples, "feature")
        return features

    def scores(self, examples: Examples) -> Array:
        fit = self.fit
        parts = [fit(self.features(piece)) for piece in examples.pieces(4096)]
        return np.concatenate([np.zeros((0, self.space.outputs)), *parts])

    def logits(self, examples: Examples) -> Array:
        """One for each class. Two classes share one score, which is the second's."""
        scores = self.scores(examples)
        return np.hstack([np.zeros_like(scores), scores]) if scores.shape[1] == 1 else scores

    def preferences(self) -> dict[Label, float]:
        masses = {name: task.mass for name, task in self.tasks.items()}
        return shares_of(masses, self.chosen or {})

    def own_name(self, name: Label) -> Label:
        return own_name(name, self.tasks)

    def penalties(self, pooled: Quadratic, mass: float, rows: int) -> list[Quadratic]:
        """What is added to the summed loss of this many rows with this total weight.

        A classifier has a unit ridge on standardised columns, or a separable task would send its
        weights to infinity. That fades as rows arrive, and the user's ridge does not. Where
        there is none, features that the user did not give one by one get a ridge if they need it.
        """
        origin, outputs, settings, roots = (
            pooled.origin[: pooled.dim],
            self.space.outputs,
            self.settings,
            [],
        )
        if settings.ridge:
            roots.append(np.append(0, np.full(pooled.dim, settings.ridge * mass / outputs)) ** 0.5)
        chooses = settings.ridge is None and (self.space.basis.name or self.space.is_coded)
        if chooses and (
            chosen := pooled.best_ridge(rows, self.space.basis.needs_ridge(pooled.dim))
        ):
            roots.append(np.append(0, pooled.spreads) * chosen**0.5)
        if settings.classifies and not settings.exact and settings.anchor == "joint":
            roots.append(np.append(1, pooled.spreads) / 2**0.5)
        return [Quadratic.penalty(origin, own, outputs) for own in roots]

    @cached_property
    def problem(self) -> Problem:
        if not self.tasks:
            raise SumfitError("This model has no tasks. Give it rows to learn first.")
        tasks, exact = list(self.tasks.values()), self.settings.exact
        losses = [task.bound.scaled(1 / task.mass).minimal() for task in tasks]
        floors = [q.rest if exact else t.floor / t.mass for q, t in zip(losses, tasks, strict=True)]
        mass = sum(task.mass for task in tasks)
        penalties = self.penalties(
            Quadratic.sum(t.bound for t in tasks), mass, sum(t.rows for t in tasks)
        )
        return Problem(losses, np.array(floors), [p.scaled(1 / mass) for p in penalties])

    @cached_property
    def fit(self) -> Fit:
        return self.problem.solve(np.array([*self.preferences().values()]))

    def merge_traits(self, other: Self) -> dict[str, Sequence[Any]]:
        mine, theirs = self.space, other.space
        features = [list(cell_kinds(space.columns)) for space in (mine, theirs)]
        targets, thresholds = (
            [space.columns.get(role) for space in (mine, theirs)] for role in ("values", "at_least")
        )
        if not mine.basis.name and not theirs.basis.name:  # plain columns can be reordered
            features = [names and sorted(names) for names in features]
        return {
            "losses": (self.settings.loss, other.settings.loss),
            "classes": (mine.classes, theirs.classes),
            "numbers of outputs": (mine.outputs, theirs.outputs),
            "columns": features if all(features) else (None, None),
            "targets": targets if all(targets) else (None, None),
            "thresholds": thresholds,
        }

    def own_state(self) -> State:
        space, (basis, arrays) = self.space, self.space.basis.state()
        arrays |= space.dummies.arrays()
        for number, task in enumerate(self.tasks.values()):
            figures = [task.bound.rest, task.mass, task.rows, task.floor]
            arrays[f"task.{number}.root"] = task.bound.root
            arrays[f"task.{number}.figures"] = np.append(figures, task.bound.origin)
        names = {"tasks": list(self.tasks), "classes": space.classes, "columns": space.columns}
        arrays["names"] = to_json(names | {"chosen": self.chosen and list(self.chosen.items())})
        shape = {"dim": space.dim, "outputs": space.outputs, "flat": space.flat}
        settings = {
            name: value for name, value in self.settings.record().items() if name != "basis"
        }
        return State({"settings": settings, "basis": basis, "shape": shape}, arrays)

    @classmethod
    def from_own_state(cls, state: State, **runtime: Any) -> Self:
        names, shape = from_json(state.arrays["names"]), state.fields["shape"]
        dim = whole_number("number of columns", shape["dim"], 1, MAX_PARETO_FEATURES)
        outputs = whole_number("number of outputs", shape["outputs"], 1, 10 * MAX_CLASSES)
        dummies = Dummies.from_state(state, dim)
        basis, count = Basis.from_state(State(state.fields["basis"], state.arrays), dummies.size)
        settings = ParetoSettings.of(**state.fields["settings"], basis=basis.name)
        classes, flat = check_saved_labels(names["classes"]), shape["flat"]
        expect(settings.classifies is (len(classes) > 1), "classes for a classifier alone")
        expect(not classes or outputs == class_outputs(classes), "an output for each class")
        expect(
            flat is False or (flat is True and outputs == 1 and not classes), "a shape of output"
        )
        columns = check_saved_columns(names["columns"])
        expect(classes or len(columns.get("values", range(outputs))) == outputs, "targets' names")
        tasks = {
            as_label(name, "a task"): _saved_task(state, number, count, outputs)
            for number, name in enumerate(names["tasks"])
        }
        expect(len(set(map(str, tasks))) == len(names["tasks"]), "distinct tasks")
        chosen = {
            as_label(k, "a task"): non_negative("preference", v) for k, v in names["chosen"] or ()
        }
        space = Space(dummies, basis, outputs, classes, flat, columns)
        return cls(settings=settings, settled=space, tasks=tasks, chosen=chosen or None, **runtime)


def class_outputs(classes: Sequence[Label]) -> int:
    return len(classes) if len(classes) > 2 else 1


def check_size(values: Array, examples: Examples, noun: str) -> None:
    wrong = ~(np.abs(values) < LARGEST)
    if wrong.any():
        row, column = np.argwhere(wrong)[0]
        shown = "NaN" if np.isnan(values[row, column]) else values[row, column]
        raise SumfitError(
            f"The {noun} at {examples.where(row)}, column {column}, is {shown}. It must be a "
            f"number below {LARGEST:g} in size: correct it or remove the row."
        )


def _saved_task(state: State, number: int, features: int, outputs: int) -> Task:
    figures = state.array(f"task.{number}.figures", np.float64, 4 + features + outputs)
    root = state.array(f"task.{number}.root", np.float64, None, 1 + features + outputs)
    (rest, mass, rows, floor), origin = figures[:4].tolist(), figures[4:]
    expect(mass > 0 and 1 <= rows <= MAX_ROWS and 0 < len(root) <= 1 + features, "a task with rows")
    expect(root[0, 0] != 0 and not root[1:, 0].any(), "a triangular factor")
    return Task(Quadratic(features, origin, root, rest), mass, int(rows), floor)


def _built_in_loss(name: str) -> Loss | None:
    kind, colon, delta = name.partition(":")
    if kind == "huber":
        try:
            return Huber(float(delta) if colon else 1.0)
        except ValueError:
            return None
    return Squared() if name == "squared" else Logistic() if name == "logistic" else None


def _loss_name(loss: Any) -> str:
    if isinstance(loss, str) and loss.startswith("custom:"):
        return loss
    found = _built_in_loss(loss) if isinstance(loss, str) else loss
    if not isinstance(found, Loss):
        raise SumfitError(
            f"There is no loss {quoted(loss)}. Use squared, logistic, huber:DELTA with a positive "
            "delta, or in Python an object with value, gradient and curvature methods."
        )
    if type(found) is Huber:
        return f"huber:{float(found.delta)!r}"
    name = type(found).__name__
    return name.lower() if type(found) in (Squared, Logistic) else f"custom:{name}"
