"""A Pareto model as an immutable value: its settings, its tasks, and the fit that they give."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import hypot
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg import norm

from sumfit.data import Examples, Reading
from sumfit.data.columns import DATE, EMPTY, NUMBER, cell_kinds, check_saved_columns
from sumfit.data.labels import as_label, check_saved_labels
from sumfit.encoders.kinds import check_no_gaps
from sumfit.errors import SumfitError, expect, non_negative, quoted, whole_number
from sumfit.limits import MAX_CLASSES, MAX_PARETO_FEATURES, MAX_ROWS
from sumfit.linalg import Array, dense
from sumfit.linalg.state import State, from_json, to_json
from sumfit.model import BaseModel, checked_keys
from sumfit.model.tasks import shares_of
from sumfit.pareto import Fit, Penalties, Problem, Quadratic, default_ridges
from sumfit.pareto.basis import Basis, Dummies, check_feature_count
from sumfit.pareto.bounds import Batch, LabelSums, Loss, built_in_loss, loss_name
from sumfit.sums.base import Label

LARGEST = 1e150
"""Every feature, target and weight is below this, so that its square is finite."""
MOST_KEYS = 1024
"""How many of the latest idempotency keys a model keeps."""
LEAST_ROWS_A_FEATURE = 2
"""However unequal their weights, rows count as at least this many for each feature, if there are so
many. It was chosen on made-up rows with seven patterns of weights, and little or much noise."""


@dataclass(frozen=True)
class ParetoSettings:
    """A Pareto estimator's parameters, checked, with its loss and its basis by name."""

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
        """Return the settings for what a user gave, or raise if any is wrong."""
        if anchor not in ("joint", "own"):
            raise SumfitError(f"There is no anchor {quoted(anchor)}. Use 'joint' or 'own'.")
        if not (isinstance(decay, Real) and 0 < float(decay) <= 1):
            raise SumfitError(f"The decay is {quoted(decay)}. Give a number above 0, up to 1.")
        name = loss_name(("logistic" if classifies else "squared") if loss is None else loss)
        if name == "logistic" and not classifies:
            raise SumfitError("The logistic loss is for classes. Use ParetoClassifier.")
        ridge = None if ridge is None else non_negative("ridge", ridge)
        return cls(classifies, name, Basis.name_of(basis), ridge, float(decay), anchor, loss, basis)

    @property
    def exact(self) -> bool:
        """Whether the quadratics are the losses themselves, and not bounds on them."""
        return self.loss == "squared"

    @property
    def loss_function(self) -> Loss:
        """The loss itself. It raises for a user's own loss that a file left out."""
        loss = self.given_loss if isinstance(self.given_loss, Loss) else built_in_loss(self.loss)
        if loss is None:
            raise SumfitError(
                f"This model's loss is {self.loss!r}, which a file cannot hold. To learn more, "
                "open it with sumfit.load(path, loss=that_loss)."
            )
        return loss

    def record(self) -> dict[str, Any]:
        """Return the settings by name, without the user's own objects."""
        return {name: value for name, value in vars(self).items() if not name.startswith("given")}

    def overridden(self, **given: Any) -> Self:
        """Return these settings with the ones that a user now names. None leaves one as it is."""
        return self.of(**self.record() | {k: v for k, v in given.items() if v is not None})

    def adjusted(self, asked: Self) -> Self:
        """Return these with the asked values of all that did not shape the quadratics."""
        names = ["ridge", "decay", "anchor"]
        names += ["given_loss"] if asked.loss == self.loss else []
        names += ["given_basis"] if asked.basis == self.basis else []
        changes = {n: getattr(asked, n) for n in names if getattr(asked, n) != getattr(self, n)}
        return replace(self, **changes) if changes else self


@dataclass(frozen=True, eq=False)
class Space:
    """How rows become features, and what the outputs mean. The first rows settle it."""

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
        """How many numbers an embedded row has."""
        return len(self.dummies.fills)

    @property
    def is_coded(self) -> bool:
        """Whether some column is not a number, so that rows may hold categories and dates."""
        return "kinds" in self.columns


class Notation(NamedTuple):
    """How some rows were written. Each task keeps its own, so that this goes when the task does."""

    kinds: dict[str, str]
    """The kind of each column that did not hold numbers. One with only gaps is ``EMPTY``."""
    has_decimal_comma: bool

    @classmethod
    def of(cls, kinds: Mapping[str, str], columns: Mapping[str, Any]) -> Self:
        """Return the notation of rows with these kinds, and the decimal mark of these columns."""
        return cls({n: kind for n, kind in kinds.items() if kind != NUMBER}, "decimal" in columns)

    def then(self, later: Self) -> Self:
        """Return the notation of these rows and later ones. The kind that says more stays."""
        ranks, kinds = {EMPTY: 0, NUMBER: 1, DATE: 2}, {}  # a date with a format says more still
        for name in self.kinds | later.kinds:
            both = self.kinds.get(name, NUMBER), later.kinds.get(name, NUMBER)
            kinds[name] = max(both, key=lambda kind: ranks.get(kind, len(ranks)))
        return self._replace(kinds={n: kind for n, kind in kinds.items() if kind != NUMBER})


@dataclass(frozen=True, eq=False)
class Task:
    """All that a model keeps of a task's rows."""

    bound: Quadratic
    """A quadratic that is never below the rows' summed loss. For the squared loss, it is that.
    A task that ``is_by_class`` has what such a quadratic is made from."""
    mass: float
    """The rows' total weight."""
    weight_norm: float
    """The root of the sum of their squared weights, for ``effective_rows``."""
    weighted_rows: int
    """How many rows have a weight. Whole weights count as copies, as they do in scikit-learn, but
    for no more than all the rows."""
    rows: int
    floor: float
    """A number that the summed loss is never below."""
    notation: Notation
    is_by_class: bool = False
    """Whether ``bound`` is least squares to the labels, of which ``LabelSums`` makes a bound.
    That is so of all a model's tasks, or of none."""

    @classmethod
    def of(cls, batch: Batch, notation: Notation) -> Self:
        """Return the task of least squares to a batch's targets."""
        weights, rows = batch.weights, len(batch.x)
        weighted = np.count_nonzero(weights) if (weights % 1).any() else min(batch.mass, rows)
        return cls(
            batch.least_squares(),
            batch.mass,
            weight_norm=float(norm(weights)),
            weighted_rows=int(weighted),
            rows=rows,
            floor=0.0,
            notation=notation,
        )

    def plus(self, later: Self) -> Self:
        """Return the task that has the rows of both."""
        return type(self)(
            Quadratic.sum([self.bound, later.bound]),
            self.mass + later.mass,
            hypot(self.weight_norm, later.weight_norm),
            self.weighted_rows + later.weighted_rows,
            self.rows + later.rows,
            self.floor + later.floor,
            self.notation.then(later.notation),
            self.is_by_class,
        )

    def scaled(self, factor: float) -> Self:
        """Return the task with every row's weight multiplied by a factor."""
        return replace(
            self,
            bound=self.bound.scaled(factor),
            mass=self.mass * factor,
            weight_norm=self.weight_norm * factor,
            floor=self.floor * factor,
        )

    def repeats(self, other: Self, exact: bool) -> bool:
        """Return whether both look made of the same rows: as many, with equal means and deviations.

        Only an ``exact`` quadratic shows its targets, since a bound's depend on its anchor.
        """
        mine, theirs = (
            np.append(bound.origin if exact else bound.origin[: bound.dim], bound.deviations)
            for bound in (self.bound, other.bound)
        )
        return self.rows == other.rows and np.allclose(mine, theirs, 1e-9, 1e-12 * abs(mine).max())


@dataclass(frozen=True, eq=False, kw_only=True)
class ParetoModel(BaseModel):
    """A quadratic for each task, and the preferences that weigh them into one linear fit."""

    learner = "pareto"
    wrong_learner = "is not a Pareto model. Leave `pareto` out of the command."

    settings: ParetoSettings
    settled: Space | None = None
    tasks: Mapping[Label, Task] = field(default_factory=dict)
    chosen: Mapping[Label, float] | None = None
    """The preferences that the user set, for the tasks there were then."""
    keys: tuple[str, ...] = ()

    def with_keys(self, keys: tuple[str, ...]) -> Self:
        return replace(self, keys=keys[-MOST_KEYS:])

    @property
    def blank(self) -> bool:
        return self.settled is None

    @property
    def space(self) -> Space:
        """The features and outputs that the first rows settled. It raises if there were none."""
        if self.settled is None:
            raise SumfitError("This model has learned nothing yet. Give it rows first.")
        return self.settled

    @property
    def dim(self) -> int:
        return self.space.dim

    @property
    def columns(self) -> Mapping[str, Any]:
        return self.settled.columns if self.settled else {}

    @property
    def is_by_class(self) -> bool:
        """Whether its tasks' bounds are anchored class by class."""
        return any(task.is_by_class for task in self.tasks.values())

    @property
    def rows(self) -> int:
        return sum(task.rows for task in self.tasks.values())

    @property
    def nbytes(self) -> int:
        """The size of its tasks and its basis, which is nearly all of its file."""
        basis = [] if self.blank else self.space.basis.state().arrays.values()
        return sum(a.nbytes for a in [*basis, *(task.bound.root for task in self.tasks.values())])

    @property
    def reading(self) -> Reading:
        return super().reading._replace(counts_rows=self.settings.classifies)

    def with_settings(self, asked: Any) -> Self:
        """Return the model under the asked settings, with any transformer that a file left out."""
        model = super().with_settings(asked)
        if model.blank:
            return model
        basis = model.space.basis.with_transformer(asked.given_basis)
        if basis is model.space.basis:
            return model
        return replace(model, settled=replace(model.space, basis=basis))

    def with_parameters(self, **given: Any) -> Self:
        """Return it with the settings that a user now names, or raise if one cannot change."""
        self.check_predicts(given.get("classifies", self.settings.classifies))
        return self.with_settings(self.settings.overridden(**given))

    def check_predicts(self, labels: bool) -> None:
        """Raise unless it is a classifier or, if these are no ``labels``, a regression."""
        if labels != self.settings.classifies:
            mine, other = ("numbers", "labels") if labels else ("labels", "numbers")
            raise SumfitError(f"This model predicts {mine}. For {other}, start another model.")

    def in_space(self, space: Space, matrix: Array | None = None) -> Self:
        """Return the same tasks in a space with other indicators or fills.

        ``matrix`` turns the present features into the new ones, if their columns are reordered.
        """
        if not self.tasks or space.basis.name or space.dummies is self.space.dummies:
            return replace(self, settled=space)
        matrix = self.space.dummies.matrix_into(space.dummies) if matrix is None else matrix
        tasks = {name: replace(t, bound=t.bound.mapped(matrix)) for name, t in self.tasks.items()}
        return replace(self, settled=space, tasks=tasks)

    def usual_values(self) -> Array:
        """Return what stands for a gap in each column that has no fill: its mean over the tasks."""
        if self.space.basis.name:  # whose tasks keep no means of the columns
            return np.full(self.dim, np.nan)
        return mean_features(self.tasks.values(), self.dim)

    def features(self, examples: Examples, usual: Array, x: Array | None = None) -> Array:
        """Return the features, given the ``usual_values``, and any embedding ``x`` made ahead."""
        space = self.space
        x = dense(self.embed(examples)) if x is None else x
        if space.is_coded or len(space.dummies.keys) or np.isnan(x).any():
            x = space.dummies.features(x, space.is_coded, usual)
            check_no_gaps(x, examples.where)
        features = space.basis(x)
        check_feature_count(features.shape[1])
        check_size(features, examples, "feature")
        return features

    def preferences(self) -> dict[Label, float]:
        """Return each task's weight in the fit. They add up to one."""
        masses = {name: task.mass for name, task in self.tasks.items()}
        return shares_of(masses, self.chosen or {})

    def penalties(self, tasks: Collection[Task], pooled: Quadratic) -> list[Penalties]:
        """Return the ridges to add to some tasks' ``pooled`` loss.

        A classifier has a unit ridge on standardised columns, or a separable task would send its
        weights to infinity. That fades as rows arrive, and the user's ridge does not. Where
        there is none, the features get one if they need it.
        """
        settings, outputs, shared = self.settings, self.space.outputs, []
        if settings.ridge:
            mass = sum(task.mass for task in tasks)
            shared.append(np.append(0, np.full(pooled.dim, settings.ridge * mass / outputs)) ** 0.5)
        if settings.classifies and not settings.exact and settings.anchor == "joint":
            shared.append(np.append(1, pooled.deviations) / 2**0.5)
        by_ridge = defaultdict[tuple[float, ...], list[int]](list)
        for group, ridge in self._default_ridges(tasks, pooled):
            by_ridge[() if ridge is None else (0, *ridge)] += group
        penalty = partial(Quadratic.penalty, pooled.origin[: pooled.dim], outputs=outputs)
        return [
            Penalties(by_ridge[ridge], [penalty(np.array(r)) for r in (ridge, *shared) if len(r)])
            for ridge in by_ridge
        ]

    def _default_ridges(
        self, tasks: Collection[Task], pooled: Quadratic
    ) -> Iterable[tuple[list[int], Array | None]]:
        """Return outputs with their ridge: each target's alone, unless the loss may join them.

        There is none if no task would need one by itself. Pooled, their conflict passes for noise.
        """
        settings, space, outputs = self.settings, self.space, list(range(self.space.outputs))
        is_plain_classifier = settings.classifies and not (space.basis.name or space.is_coded)
        if settings.ridge is not None or (is_plain_classifier and not self.is_by_class):
            return [(outputs, None)]
        are_joined = settings.classifies or settings.loss.startswith("custom:")
        groups = [outputs] if are_joined else [[output] for output in outputs]
        always = space.basis.needs_ridge(pooled.dim)
        ridges = default_ridges(pooled, effective_rows(tasks), always, groups)
        are_large = len(tasks) > 1 and all(effective_rows([t]) > pooled.dim for t in tasks)
        if are_large and not (always or self.is_by_class):
            unneeded = {n for n, ridge in enumerate(ridges) if ridge is not None}
            for task in tasks:
                if not unneeded:
                    break
                alone = default_ridges(task.bound, effective_rows([task]), False, groups)
                unneeded &= {n for n, ridge in enumerate(alone) if ridge is None}
            ridges = [None if n in unneeded else ridge for n, ridge in enumerate(ridges)]
        return zip(groups, ridges, strict=True)

    @cached_property
    def problem(self) -> Problem:
        """The tasks' mean losses and the penalties, which any preferences can be solved for."""
        if not self.tasks:
            raise SumfitError("This model has no tasks. Give it rows to learn first.")
        tasks, exact = list(self.tasks.values()), self.settings.exact
        mass, bounds = sum(task.mass for task in tasks), [task.bound for task in tasks]
        penalties = self.penalties(tasks, pooled := Quadratic.sum(bounds))
        if self.is_by_class:
            rows = effective_rows(tasks)
            anchors = LabelSums(pooled).discriminant_anchors(penalties[0].terms, rows)
            bounds = [LabelSums(squares).bound(anchors) for squares in bounds]
        losses = [q.scaled(1 / t.mass).minimal() for q, t in zip(bounds, tasks, strict=True)]
        floors = [q.rest if exact else t.floor / t.mass for q, t in zip(losses, tasks, strict=True)]
        penalties = [p._replace(terms=[q.scaled(1 / mass) for q in p.terms]) for p in penalties]
        return Problem(losses, np.array(floors), penalties)

    @cached_property
    def fit(self) -> Fit:
        """The linear model that is best under the present preferences."""
        return self.problem.solve(np.array([*self.preferences().values()]))

    def merge_traits(self, other: Self) -> dict[str, Sequence[Any]]:
        mine, theirs = self.space, other.space
        features = [list(cell_kinds(space.columns)) for space in (mine, theirs)]
        targets = [space.columns.get("values") for space in (mine, theirs)]
        if not mine.basis.name and not theirs.basis.name:  # plain columns can be reordered
            features = [names and sorted(names) for names in features]
        return {
            "losses": (self.settings.loss, other.settings.loss),
            "classes": (mine.classes, theirs.classes),
            "numbers of outputs": (mine.outputs, theirs.outputs),
            "columns": features if all(features) else (None, None),
            "targets": targets if all(targets) else (None, None),
            "thresholds": [space.columns.get("at_least") for space in (mine, theirs)],
        }

    def own_state(self) -> State:
        space, (basis, arrays) = self.space, self.space.basis.state()
        arrays |= space.dummies.arrays()
        for number, task in enumerate(self.tasks.values()):
            figures = [task.bound.rest, task.mass, task.rows, task.floor]
            arrays[f"task.{number}.root"] = task.bound.root
            arrays[f"task.{number}.figures"] = np.append(figures, task.bound.origin)
            misfits = task.bound.misfits + np.zeros(space.outputs)
            arrays[f"task.{number}.spreads"] = np.r_[task.weight_norm, task.weighted_rows, misfits]
        names: dict[str, Any] = {"tasks": list(self.tasks), "classes": space.classes}
        names["columns"] = space.columns
        names["chosen"] = self.chosen and list(self.chosen.items())
        notations = [task.notation for task in self.tasks.values()]
        usual = Notation.of(cell_kinds(space.columns), space.columns)
        if any(notation != usual for notation in notations):
            names["notations"] = notations
        names |= {"by_class": True} if self.is_by_class else {}
        names |= {"keys": self.keys} if self.keys else {}
        arrays["names"] = to_json(names)
        shape = {"dim": space.dim, "outputs": space.outputs, "flat": space.flat}
        settings = {k: value for k, value in self.settings.record().items() if k != "basis"}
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
        may_be_flat = outputs == 1 and not classes
        expect(flat is False or (flat is True and may_be_flat), "a shape of output")
        columns = check_saved_columns(names["columns"])
        expect(classes or len(columns.get("values", range(outputs))) == outputs, "targets' names")
        usual = [Notation.of(cell_kinds(columns), columns)] * len(names["tasks"])
        notations = [Notation(*saved) for saved in names.get("notations", usual)]
        tasks = {
            as_label(name, "a task"): _saved_task(state, number, count, outputs, notation)
            for number, (name, notation) in enumerate(zip(names["tasks"], notations, strict=True))
        }
        expect(len(set(map(str, tasks))) == len(names["tasks"]), "distinct tasks")
        if "by_class" in names:
            expect(settings.loss == "logistic", "a loss that may be bounded by class")
            tasks = {name: replace(task, is_by_class=True) for name, task in tasks.items()}
        weights = names["chosen"] or ()
        chosen = {as_label(name, "a task"): non_negative("preference", w) for name, w in weights}
        space = Space(dummies, basis, outputs, classes, flat, columns)
        runtime["keys"] = checked_keys(names.get("keys", ()))
        return cls(settings=settings, settled=space, tasks=tasks, chosen=chosen or None, **runtime)


def class_outputs(classes: Sequence[Label]) -> int:
    """Return how many scores a classifier has: one for each class, but one in all for two."""
    return len(classes) if len(classes) > 2 else 1


def effective_rows(tasks: Collection[Task]) -> int:
    """Return how many rows of equal weight would tell about as much as these tasks' rows.

    That is Kish's ``(sum of weights)^2 / sum of weights^2``. But light rows still settle what the
    heavy ones leave open, so they count up to ``LEAST_ROWS_A_FEATURE``.
    """
    kish = (sum(task.mass for task in tasks) / hypot(*(task.weight_norm for task in tasks))) ** 2
    least = LEAST_ROWS_A_FEATURE * (1 + next(iter(tasks)).bound.dim)
    return min(max(round(kish), least), sum(task.weighted_rows for task in tasks))


def mean_features(tasks: Iterable[Task], count: int) -> Array:
    """Return the means of the first ``count`` features over some tasks' rows, or zeros for none."""
    tasks = list(tasks)
    if not tasks:
        return np.zeros(count)
    means = [task.bound.origin[:count] for task in tasks]
    return np.average(means, axis=0, weights=[task.mass for task in tasks])


def check_size(values: Array, examples: Examples, noun: str) -> None:
    """Raise if any of the examples' values, which a message calls a ``noun``, is NaN or huge."""
    wrong = ~(np.abs(values) < LARGEST)
    if wrong.any():
        row, column = np.argwhere(wrong)[0]
        shown = "NaN" if np.isnan(values[row, column]) else values[row, column]
        raise SumfitError(
            f"The {noun} at {examples.where(row)}, column {column}, is {shown}. It must be a "
            f"number below {LARGEST:g} in size: correct it or remove the row."
        )


def _saved_task(state: State, number: int, features: int, outputs: int, notation: Notation) -> Task:
    """Return the task of this number in a file, with every value checked."""
    figures = state.array(f"task.{number}.figures", np.float64, 4 + features + outputs)
    root = state.array(f"task.{number}.root", np.float64, None, 1 + features + outputs)
    (rest, mass, rows, floor), origin = figures[:4].tolist(), figures[4:]
    expect(mass > 0 and 1 <= rows <= MAX_ROWS and 0 < len(root) <= 1 + features, "a task with rows")
    expect(root[0, 0] != 0 and not root[1:, 0].any(), "a triangular factor")
    expect(type(notation.has_decimal_comma) is bool, "a task's decimal mark")
    check_saved_columns({"features": [*notation.kinds], "kinds": [*notation.kinds.values()]})
    spreads = state.array(f"task.{number}.spreads", np.float64, 2 + outputs)
    (weight_norm, weighted), misfits = spreads[:2].tolist(), spreads[2:]
    expect(0.5 < mass / weight_norm < 2 * rows**0.5 and 1 <= weighted <= rows, "a task's weights")
    expect(misfits.min() >= 0, "a task's misfits")
    bound = Quadratic(features, origin, root, rest, misfits)
    return Task(bound, mass, weight_norm, int(weighted), int(rows), floor, notation)
