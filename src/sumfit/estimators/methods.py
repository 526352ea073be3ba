"""The methods of a classifier, whether it is in memory or in a store. Each calls one operation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from sumfit.data.arguments import examples_of
from sumfit.data.labels import label_array, labelled, labels_of
from sumfit.errors import SumfitError
from sumfit.linalg import Array
from sumfit.model import Outcome, warn
from sumfit.model.answers import Answers, Predictor, estimate
from sumfit.model.ids import ids_of
from sumfit.model.model import Model
from sumfit.model.tasks import sole_task, tasks_of
from sumfit.operations import (
    CREATES,
    OPERATIONS,
    Data,
    labelling,
    monitoring,
    privacy,
    reports,
    syncing,
)
from sumfit.operations.differences import COUNTS
from sumfit.storage.places import PathLike
from sumfit.sums.base import Label


class ClassifierMethods:
    """The methods that ``Classifier`` and a store's ``Stream`` share.

    ``X`` is always texts, images or a table, and ``y`` a label or a list for each row. A method
    that changes the model returns the classifier, unless it says otherwise. If it raises, nothing
    has changed.
    """

    def _model(self) -> Model:
        """Return the model as it is now."""
        raise NotImplementedError

    def _model_or_blank(self) -> Model:
        """Return the model or, if nothing has been learned, a blank one."""
        raise NotImplementedError

    def _change(
        self, operation: Callable[[Model], Outcome[Model]], creates: bool = False
    ) -> dict[str, Any]:
        """Keep an operation's model and return its facts. One that ``creates`` may be the first."""
        raise NotImplementedError

    def _estimator_for_release(self, model: Model) -> Any:
        """Return a new estimator that holds ``model``, a private release of this one."""
        raise NotImplementedError

    def _predictor(self) -> Predictor:
        """Return the solved model, which answers inputs."""
        return Predictor.of(self._model())

    def _write(self, name: str, *data: Any, **arguments: Any) -> dict[str, Any]:
        """Change the model by the operation of this name in the table, and return its facts."""
        operation = OPERATIONS[name]

        def apply(model: Model) -> Outcome[Model]:
            are_rows = operation.data not in (Data.NONE, Data.DESCRIPTIONS, Data.MODEL)
            given = [_rows(model, operation.data, *data)] if are_rows else data
            return operation.function(model, *given, **arguments)

        return self._change(apply, creates=CREATES in operation.access)

    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, task: Any = None, *, ids: Any = None
    ) -> Self:
        """Learn more rows, of old classes or new ones.

        Args:
            X: The inputs.
            y: Their labels.
            classes: Ignored, since new classes may come at any call.
            task: The name of their task, or a list with one for each row. A time stands for its
                ``period``. Rows with none are one task or, given a ``period``, in the present one.
            ids: A text or a whole number for each row. A row replaces the one that has its ID, and
                can be erased by it. The model then keeps a coarse copy of each row.
        """
        self._write("learn" if ids is None else "sync", X, y, task, ids, as_typed=True)
        return self

    def sync(
        self,
        X: Any,
        y: Any,
        ids: Any,
        task: Any = None,
        *,
        mirror: bool = False,
        force: bool = False,
        dry_run: bool = False,
    ) -> dict[str, int]:
        """Learn rows by their IDs, as ``partial_fit`` does, and count what changed.

        Args:
            X, y, ids, task: As in ``partial_fit``. With no task, a known row stays in its own.
            mirror: Also remove the rows whose IDs are not among these. If ``task`` is one name,
                only that task's.
            force: Let that remove most of them, or add rows that the model seems to have already.
            dry_run: Only count, and change nothing.

        Returns:
            How many rows were ``added``, ``edited``, ``relabelled``, ``moved`` to another task,
            ``unchanged``, ``too_old`` for ``keep``, and ``removed``. Empty for a retry in a store.

        >>> from sumfit import Classifier
        >>> clf = Classifier().fit([[1.0], [2.0], [9.0]], ["low", "high", "high"], ids=[1, 2, 3])
        >>> counts = clf.sync([[1.0], [2.0]], ["low", "low"], ids=[1, 2], mirror=True)
        >>> counts["unchanged"], counts["relabelled"], counts["removed"]
        (1, 1, 1)
        """
        chosen = {"mirror": mirror, "force": force, "dry_run": dry_run}
        facts = self._write(
            "sync", X, y, task, ids_of(ids), as_typed=True, task=sole_task(task), **chosen
        )
        return {name: facts[name] for name in COUNTS if name in facts}

    def drop_ids(self) -> Self:
        """Remove the rows' receipts, and become the model that learned them without IDs."""
        self._write("drop_ids")
        return self

    def describe(self, classes: Mapping[Label, str | None] | Iterable[str]) -> Self:
        """Say in words what classes are, so that they can be predicted before they have rows.

        A description weighs as much as one row, so it gives way as rows come. It is not counted.

        Args:
            classes: A description by label, which replaces any earlier one, or None to remove
                that. Or a list of labels, whose names then describe them.
        """
        self._write("describe", classes, as_typed=True)
        return self

    def merge(self, other: "ClassifierMethods", force: bool = False) -> Self:
        """Add all that another model has learned, as if this one had learned it too.

        Args:
            other: A model with the same settings and encoder. It is not changed.
            force: Accept one whose rows this model already has, one that would narrow it or
                cost it its fingerprints, or one whose labels differ from its own only in case or
                spacing.
        """
        self._write("merge", _model_of(other), force=force)
        return self

    def forget(self, X: Any, y: Any, force: bool = False, task: Any = None) -> Self:
        """Unlearn rows and their corrections, as if they had never been seen.

        Rows that were not learned are refused. If other copies of an input remain, it warns.

        Args:
            X: The inputs, exactly as they were learned.
            y: The labels that they were learned with.
            force: Go on although the model has too many rows to check them all. A row that was
                not learned with its label, but only corrected to it or not at all, corrupts it.
            task: The task to take them from, as in ``partial_fit``. By default that is the latest
                one that has each.
        """
        self._write("forget", X, y, task, force=force)
        return self

    def erase(self, X: Any = None, *, ids: Any = None, force: bool = False) -> int | None:
        """Remove every copy and correction of these inputs, under whatever label.

        Args:
            X: The inputs, exactly as they were learned. It warns of any that it does not find.
            ids: In their place, the IDs of the rows to remove. It warns of any that it lacks.
            force: Go on if more of a table's rows match than are given, as other people's may.

        Returns:
            How many copies and corrections there were. None for a retry in a store.

        >>> from sumfit import Classifier
        >>> clf = Classifier().fit([[1.0], [1.0], [2.0], [9.0]], ["low", "high", "low", "high"])
        >>> clf.erase([[1.0]], force=True), clf.class_count_.tolist()
        (2, [1, 1])
        """
        ids = None if ids is None else ids_of(ids, any_order=True)
        return self._write("erase", X, ids=ids, force=force).get("erased")

    def subtract(self, other: "ClassifierMethods", force: bool = False) -> Self:
        """Unlearn all the rows of another model, which undoes ``merge``.

        Args:
            other: A model whose rows this one has learned.
            force: As in ``forget``. Also accept a model that would narrow this one, or cost it its
                fingerprints.
        """
        self._write("subtract", _model_of(other), force=force)
        return self

    def remove_task(self, task: Label) -> Self:
        """Become the model that never learned the ``task`` of this name. It needs no rows.

        >>> from sumfit import Classifier
        >>> clf = Classifier().fit([[1.0], [9.0]], ["low", "high"], task="march")
        >>> clf.partial_fit([[5.0]], ["oops"], task="import").tasks_
        {'march': 2, 'import': 1}
        >>> clf.remove_task("import").classes_.tolist()
        ['high', 'low']
        """
        self._write("remove_task", task=task)
        return self

    def set_preferences(self, preferences: Mapping[Label, float] | None) -> Self:
        """Weigh the tasks anew. The sums are not touched, so this can be changed at any time.

        Args:
            preferences: Weights by task, where those left out get zero. None restores the
                default, which is each task's share of the rows.
        """
        self._write("set_preferences", preferences=preferences)
        return self

    def correct(self, X: Any, y: Any, task: Any = None) -> Self:
        """Make the model give these labels for these inputs, and lean to them for similar ones.

        A row that it has learned under another label is replaced, and weighed up only if need be.

        Args:
            X: The inputs, which need not have been learned.
            y: Their right labels, one each.
            task: The task that the corrections join, as in ``partial_fit``. By default that is the
                one that learned each input, or else the latest.
        """
        self._write("correct", X, y, task, as_typed=True)
        return self

    def undo_correction(self, X: Any, y: Any) -> Self:
        """Take corrections back. Learned copies of the inputs stay, with their former labels.

        Args:
            X: The inputs that were corrected.
            y: The labels that they were corrected to.
        """
        self._write("undo_correction", X, y)
        return self

    def rename_label(self, old: Label, new: Label) -> Self:
        """Give a class another name.

        Args:
            old: Its present label.
            new: A label that the model does not have yet.
        """
        self._write("rename_label", old=old, new=new, as_typed=True)
        return self

    def merge_labels(self, labels: Sequence[Label], into: Label) -> Self:
        """Make several classes one, as if they had been learned so.

        Args:
            labels: The classes to join.
            into: Their label from now on: a new one, or one that exists.
        """
        self._write("merge_labels", labels=labels, into=into, as_typed=True)
        return self

    def retire_label(self, label: Label) -> Self:
        """Stop predicting a class. Exact and compact memory also erase it. Others warn.

        Args:
            label: The class.
        """
        self._write("retire_labels", labels=[label])
        return self

    def calibrate(self, X: Any, y: Any = None) -> Self:
        """Refine abstention and, given labels, tune confidence and prepare sets and precision.

        Args:
            X: At least 20 in-scope inputs that the model has not learned.
            y: Their labels, if they are known.
        """
        self._write("calibrate", X, y)
        return self

    def set_prior(self, prior: str | Mapping[Label, float]) -> Self:
        """Choose how likely each class is before the input is seen.

        Args:
            prior: ``"tempered"`` (the default), ``"balanced"``, ``"observed"`` (the default for
                tables), or positive weights by label. Weights that name only some classes multiply
                what those weigh by default.
        """
        self._write("set_prior", prior=prior)
        return self

    def release(
        self,
        epsilon: float,
        delta: float = 1e-5,
        classes: Iterable[Label] | None = None,
        rows_per_person: int = 1,
        width: int | None = None,
    ) -> Any:
        """Make a model that is differentially private, and record in this one what that spent.

        A stream saves that record itself. Save any other model afterwards, or it is lost.

        Args:
            epsilon: How much one person may change the odds of any outcome: by ``exp(epsilon)``.
            delta: The slack in that promise. Keep it under one over the number of people.
            classes: The labels, if those are public: do not take them from the rows. With None,
                they are chosen privately, and it warns of any that are too small to keep.
            rows_per_person: The most rows that one person has. It is taken on your word.
            width: How many rows of the covariance to release. None goes by the settings.

        Returns:
            A new ``Classifier``. It predicts, and merges with other releases, but cannot learn.
        """

        def operation(model: Model) -> Outcome[Model]:
            done, made = privacy.release(model, epsilon, delta, classes, rows_per_person, width)
            return replace(done, facts={"release": made})

        return self._estimator_for_release(self._change(operation)["release"])

    def predict(
        self, X: Any, abstain: float | None = None, precision: float | None = None
    ) -> Array:
        """Label inputs.

        Args:
            X: The inputs.
            abstain: Give None for inputs that seem out of scope, at the cost of about this share
                of those in scope. After ``calibrate``, that share is exact on average.
            precision: Give None wherever that is needed for this share of the answers to be right.
                It needs ``calibrate`` with labels, and holds for 9 of 10 such samples.

        Returns:
            Each input's likeliest label or, in a multi-label model, its list of labels.
        """
        answers = self._answers(X, precision)
        if abstain is None and precision is None:
            return answers.best()
        return np.where(answers.withheld(abstain, precision), np.array(None), answers.best())

    def predict_proba(self, X: Any) -> Array:
        """Return probabilities: a row for each input of ``X``, and a column for each class."""
        return self._answers(X).probabilities()

    def decision_function(self, X: Any) -> Array:
        """Return logits for the inputs ``X``. Two classes share one, as scikit-learn expects.

        With several labels to a row, each is measured from the threshold that it is given at.
        """
        return self._answers(X).decisions()

    def top_k(self, X: Any, k: int = 3) -> list[list[tuple[Label, float]]]:
        """Return the ``k`` likeliest ``(label, probability)`` for each of ``X``, best first."""
        return self._answers(X).top(k)

    def predict_sets(self, X: Any, coverage: float = 0.95) -> list[list[Label]]:
        """Return for each input some labels that are likely to include the true one, best first.

        Args:
            X: The inputs.
            coverage: How often a set should hold the true label. It needs ``calibrate``.
        """
        return self._answers(X).sets(coverage)

    def explain(self, text: str | Mapping[str, str] | Sequence[Any]) -> Any:
        """Find the words that carried the answer for a text against the runner-up.

        Args:
            text: One text or one row of fields, or a list of those.

        Returns:
            ``label``, ``runner_up`` and ``words``, or for a list a list of these. Each word has its
            ``word``, ``field``, ``start``, ``end`` and ``weight``, which is the lead in logits that
            is lost without it. The weightiest comes first.
        """
        predictor, single = self._predictor(), isinstance(text, str | Mapping)
        examples = examples_of([text] if single else text, predictor.reading)
        found = reports.explain(predictor, examples)
        return found[0] if single else found

    def out_of_scope(self, X: Any) -> Array:
        """Return for each input of ``X`` a score that is higher the less it is like any class."""
        return -self._answers(X).familiarity

    def worth_labelling(self, X: Any, count: int = 10) -> Array:
        """Choose varied inputs that the model is unsure of. With nothing learned, typical ones.

        Args:
            X: The inputs to choose from. Leave in those it has learned, whose like it then avoids.
            count: The most to give. None is a copy of another, or of a learned row.

        Returns:
            Their positions in ``X``, the most useful first.
        """
        model = self._model_or_blank()
        found = labelling.worth_labelling(model, _rows(model, Data.INPUTS, X), count)
        return np.array(found["rows"], int)

    def discover(self, X: Any, count: int = 10) -> list[dict[str, Any]]:
        """Group the inputs that fit no class. With nothing learned, that is all of them.

        Args:
            X: The inputs.
            count: The most groups to give. The largest and tightest come first.

        Returns:
            For each group, its distinct ``rows`` in ``X`` with the most typical first, the first
            few as ``examples``, its ``tightness`` up to 1, and the label it is now ``taken_for``.
        """
        model = self._model_or_blank()
        return labelling.discover(model, _rows(model, Data.INPUTS, X), count)["groups"]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy or, in a multi-label model, micro-F1.

        Args:
            X: The inputs.
            y: Their true labels.
            sample_weight: How much each row counts.
        """
        predictor = self._predictor()
        examples = replace(examples_of(X, predictor.reading), labels=labels_of(y))
        truths = labelled(examples, predictor.classes.tolist(), predictor.multilabel).labels or []
        if not truths:
            raise SumfitError("X has no rows. Give at least one labelled row.")
        warn(predictor.notes_on(examples))
        pairs = list(zip(truths, predictor.answers(examples).best().tolist(), strict=True))
        if not predictor.multilabel:
            return float(np.average([truth == given for truth, given in pairs], 0, sample_weight))
        right = np.average([len({*truth} & {*given}) for truth, given in pairs], 0, sample_weight)
        both = np.average([len({*truth}) + len(given) for truth, given in pairs], 0, sample_weight)
        return float(2 * right / both) if both else 1.0

    def suspects(self, X: Any, y: Any, count: int = 20) -> list[dict[str, Any]]:
        """Return the rows whose labels the model doubts most, whether or not it has learned them.

        Args:
            X: The inputs.
            y: The labels to check.
            count: The most rows to give.

        Returns:
            For each, its ``row`` in ``X``, its ``label`` with that label's ``probability``, and the
            ``predicted`` label with its ``confidence``. The least probable comes first.
        """
        model = self._model()
        return reports.suspects(model, _rows(model, Data.LABELLED, X, y), count)

    def history(self) -> list[dict[str, Any]]:
        """Return how each task's rows were answered before they were learned, oldest first.

        Returns:
            For each ``task``: its ``rows`` and their ``weight``; how many were ``tested``, with
            their ``accuracy``, their mean ``confidence``, and the shares that were ``unfamiliar``
            or had ``new_labels``; and the classes that ``moved``, each with its ``label``, its
            ``distance``, and any class that it went ``towards``.
        """
        return monitoring.history(self._model())

    def estimate(self, X: Any = None) -> dict[str, Any]:
        """Return the accuracy to expect, with no labels to test on.

        Args:
            X: The inputs that it is for. Without them, it is for new rows like those learned,
                which are harder than most if ``worth_labelling`` chose them.

        Returns:
            ``accuracy``, or None and ``why_not``; and ``like_chance``, which is true if the inputs
            seem to say nothing of the labels.
        """
        model = self._model()
        if X is None:
            return estimate(model)._asdict()
        return reports.estimate_on(model, _rows(model, Data.INPUTS, X))

    def export(self, path: PathLike) -> Self:
        """Write a predict-only graph from embeddings to probabilities to ``path``, an ``.onnx``."""
        self._predictor().export(path)
        return self

    def digest(self) -> str:
        """Return a hash of what was learned: sums, labels, tasks, features and encoder."""
        return self._model().digest()

    @property
    def classes_(self) -> Array:
        """Return the labels that may be predicted, sorted."""
        return label_array(self._model().classes)

    @property
    def class_count_(self) -> Array:
        """Return how many rows each of ``classes_`` has."""
        return self._model().class_counts

    @property
    def tasks_(self) -> dict[Label, int]:
        """Return how many rows each task has, oldest first."""
        return self._model().tasks

    @property
    def preferences_(self) -> dict[Label, float]:
        """Return each task's share of the weight, with any ``half_life``. They add up to one."""
        return self._model().preferences

    @property
    def width_(self) -> int:
        """Return the ``width`` that the budget has left the model, or its narrowest task."""
        return self._model().sums.width

    def _answers(self, X: Any, precision: float | None = None) -> Answers:
        """Return the model's answers for the inputs, and warn of anything odd about them."""
        predictor = self._predictor()
        examples = examples_of(X, predictor.reading)
        warn(predictor.notes_on(examples, precision))
        return predictor.answers(examples)


def _rows(
    model: Model, kind: Data, X: Any, y: Any = None, task: Any = None, ids: Any = None
) -> Any:
    """Read rows as this model does, as a list of one batch. Their labels go by their kind."""
    if X is None and kind is Data.INPUTS_OR_NONE:
        return None
    needs_labels = kind in (Data.LABELLED, Data.LABELLED_IN_TASKS)
    labels = labels_of(y) if needs_labels or y is not None else None
    examples, ids = examples_of(X, model.reading), None if ids is None else ids_of(ids)
    return [replace(examples, labels=labels, tasks=tasks_of(task, len(examples)), ids=ids)]


def learn_rows(model: Model, X: Any, y: Any, task: Any = None, ids: Any = None) -> Outcome[Model]:
    """Return the outcome of learning rows that are given as to ``partial_fit``."""
    return syncing.learn(
        model, _rows(model, Data.LABELLED_IN_TASKS, X, y, task, ids), as_typed=True
    )


def _model_of(other: Any) -> Model:
    """Return the model of another classifier or stream. Raise if it is neither."""
    if not isinstance(other, ClassifierMethods):
        raise SumfitError(
            f"Expected another classifier, not a {type(other).__name__}. Open a file with "
            "sumfit.load first."
        )
    return other._model()
