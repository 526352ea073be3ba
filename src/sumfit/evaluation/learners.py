"""The methods of a study: making each one's learner within a budget, calling it, and sizing it.

The references SGD, replay and the joint fit are linear in ``z = (x - origin) / divisor``, which has
unit length on average. With n rows of d numbers and k classes or targets, x and z are (n, d), and
the weights W are (d + 1, k). A classifier gives ``p = softmax([z, 1] W)``, and a regression
``p = [z, 1] W``. A step of SGD on b rows, whose one-hot labels or targets are y, is
``W -= rate / b * [z, 1]' (p - y)``.
"""

import inspect
import pickle
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from io import BytesIO
from math import ceil
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.linear_model import LogisticRegression, RidgeCV

from sumfit import sums
from sumfit.data.columns import are_embeddings
from sumfit.display import counted
from sumfit.errors import (
    BudgetError,
    SumfitError,
    format_size,
    listed,
    non_negative,
    parse_size,
    quoted,
    whole_number,
)
from sumfit.estimators.base import ModelEstimator
from sumfit.estimators.classifiers import IncrementalClassifier, classifier_for
from sumfit.estimators.pareto import ParetoClassifier, ParetoRegressor
from sumfit.limits import MAX_WIDTH
from sumfit.linalg import Array, softmax
from sumfit.linalg.state import State
from sumfit.storage.format import encode
from sumfit.sums.base import positions


def _is_regression(y: Array) -> bool:
    """Return whether these are targets, which come as columns, and not labels."""
    return y.ndim == 2


class SequentialSGD:
    """The lower reference, trained on each task in turn with nothing to stop it forgetting."""

    BATCH_ROWS = 32
    SOFTMAX_RATE, SQUARED_RATE = 2.0, 0.5
    """The second is over the rows' mean squared length, which keeps least squares stable.
    The option ``rate`` multiplies either."""

    def __init__(self, seed: int, epochs: int = 10, rate: float = 1.0) -> None:
        self._random, self._rate = np.random.default_rng(seed), non_negative("rate", rate)
        self._epochs = whole_number("number of epochs", epochs, 1, 10_000)
        self._weights, self.classes_ = np.zeros((0, 0), np.float32), list[Any]()

    @property
    def nbytes(self) -> int:
        """The size of the weights."""
        return self._weights.nbytes

    def partial_fit(self, x: Array, y: Array) -> Self:
        """Add weights for any new classes, and train on these rows alone."""
        if not self._weights.size:
            self._origin, self._divisor = _origin_and_divisor(x)
            self._weights = np.zeros((x.shape[1] + 1, 0), np.float32)
        rows = self._features(x)
        if _is_regression(y):
            targets, rate = y, self.SQUARED_RATE / np.square(rows).sum(axis=1).mean()
        else:
            self.classes_ += sorted(set(y.tolist()) - set(self.classes_))
            places = positions(y.tolist(), self.classes_)
            targets, rate = places[:, None] == np.arange(len(self.classes_)), self.SOFTMAX_RATE
        new_columns = targets.shape[1] - self._weights.shape[1]
        self._weights = np.pad(self._weights, [(0, 0), (0, new_columns)])
        batches = ceil(len(y) / self.BATCH_ROWS)
        for _ in range(self._epochs):
            for batch in np.array_split(self._random.permutation(len(y)), batches):
                scores = rows[batch] @ self._weights
                errors = (softmax(scores) if self.classes_ else scores) - targets[batch]
                self._weights -= self._rate * rate / len(batch) * rows[batch].T @ errors
        return self

    def predict(self, x: Array) -> Array:
        """Return each row's likeliest label, or its targets."""
        scores = self._features(x) @ self._weights
        return np.array(self.classes_, object)[scores.argmax(axis=1)] if self.classes_ else scores

    def predict_proba(self, x: Array) -> Array:
        return softmax(self._features(x) @ self._weights)

    def _features(self, x: Array) -> Array:
        """Return the rows standardised as the first task's were, with a column of ones."""
        standardised = (x - self._origin) / self._divisor
        return np.column_stack([standardised, np.ones(len(x))]).astype(np.float32)


class Replay(SequentialSGD):
    """SGD that keeps a uniform sample of earlier rows, as large as a budget has room for.

    It trains on each task with as many rows again from the sample, which may repeat.
    """

    def __init__(self, seed: int, budget: int = 2**20, epochs: int = 10, rate: float = 1.0) -> None:
        super().__init__(seed, epochs, rate)
        self._budget, self._seen = budget, 0
        self._kept: list[Array] = []
        """The sample's rows and their answers."""

    @property
    def nbytes(self) -> int:
        """The size of the weights and the sample's rows, with four bytes for each answer."""
        x, y = self._kept
        return super().nbytes + x.nbytes + 4 * y.size

    def partial_fit(self, x: Array, y: Array) -> Self:
        x = x.astype(np.float32)
        old_x, old_y = self._kept or (x[:0], y[:0])
        again = np.resize(self._random.permutation(len(old_y)), min(self._seen, len(y)))
        super().partial_fit(np.concatenate([old_x[again], x]), np.concatenate([old_y[again], y]))
        room = (self._budget - super().nbytes) // (x[0].nbytes + 4 * np.size(y[0]))
        if room < 1:
            raise BudgetError(f"{format_size(self._budget)} has no room for a row. Give more.")
        size = min(room, self._seen + len(y))
        of_old = min(self._random.hypergeometric(self._seen, len(y), size), len(old_y))
        old = self._random.permutation(len(old_y))[:of_old]
        new = self._random.permutation(len(y))[: size - of_old]
        self._kept = [np.concatenate([a[old], b[new]]) for a, b in [(old_x, x), (old_y, y)]]
        self._seen += len(y)
        return self


class JointFit:
    """The upper reference: logistic or ridge regression that keeps every row, and is refitted."""

    def __init__(self) -> None:
        self._xs: list[Array] = []
        self._ys: list[Array] = []

    @property
    def nbytes(self) -> int:
        """The size of the rows that are kept."""
        return sum(x.nbytes for x in self._xs)

    def partial_fit(self, x: Array, y: Array) -> Self:
        """Keep these rows, and fit afresh on all the rows so far."""
        self._xs.append(x)
        self._ys.append(y)
        x, y = np.concatenate(self._xs), np.concatenate(self._ys)
        self._origin, self._divisor = _origin_and_divisor(x)
        if _is_regression(y):
            self.classes_ = np.zeros(0)
            self._model = RidgeCV(np.logspace(-6, 4, 11)).fit(self._standardised(x), y)
            return self
        self.classes_, places = np.unique(y, return_inverse=True)
        if len(self.classes_) > 1:
            self._model = LogisticRegression(C=10, max_iter=1000, tol=1e-5)
            self._model.fit(self._standardised(x), places)
        return self

    def predict(self, x: Array) -> Array:
        """Return each row's likeliest label, or its targets."""
        if not len(self.classes_):
            return self._model.predict(self._standardised(x))
        return self.classes_[self.predict_proba(x).argmax(axis=1)]

    def predict_proba(self, x: Array) -> Array:
        if len(self.classes_) == 1:
            return np.ones((len(x), 1))
        return self._model.predict_proba(self._standardised(x))

    def _standardised(self, x: Array) -> Array:
        return (x - self._origin) / self._divisor


def _origin_and_divisor(x: Array) -> tuple[Array, Array]:
    """Return what centres rows and gives them unit length on average. Raw columns scale apart."""
    variance = x.var(axis=0).mean(keepdims=True) if are_embeddings(x[:1000]) else x.var(axis=0)
    return x.mean(axis=0), np.sqrt(np.where(variance > 0, variance, 1) * x.shape[1])


_SEEDS = ("seed", "random_state")
PROBE_WIDTHS = (32, 128, 256)
"""A head's size is measured at these widths, to find the width that fills a budget."""
WIDTH_MARGIN = 1.005
"""Those sizes are not quite quadratic, since a file's header and a pickle vary by some bytes."""


def _pareto(classes: Array | None, **parameters: Any) -> Any:
    return (ParetoRegressor if classes is None else ParetoClassifier)(**parameters)


_OTHER_METHODS: dict[str, Callable[..., Any]] = {
    "pareto": _pareto,
    "sgd": SequentialSGD,
    "replay": Replay,
    "joint": JointFit,
}


@dataclass(frozen=True)
class Method:
    """One way to learn. ``make`` returns a new head, given those of its ``options`` that apply."""

    make: Callable[..., Any]
    options: Collection[str]
    """The keywords that ``make`` takes, among ``_SEEDS``, ``classes``, ``budget`` and ``width``."""
    prior: Any = None
    """The prior that a classifier of ours had been given."""
    budget: int | None = None

    @classmethod
    def of(cls, given: Any) -> Self:
        """Return the method for a name, an object that learns, or a factory of such objects."""
        if isinstance(given, str):
            return cls._named(given)
        if isinstance(given, type) or (callable(given) and not hasattr(given, "partial_fit")):
            return cls(given, _open_parameters(given))
        options = {name for name in _SEEDS if getattr(given, name, 0) is None}
        prior, is_estimator = None, isinstance(given, BaseEstimator)
        if is_estimator and not getattr(given, "ablation", None):  # which has no use for a width
            defaults = inspect.signature(type(given)).parameters
            sizes = defaults.keys() & {"budget", "width"}
            if all(getattr(given, name) == defaults[name].default for name in sizes):
                options |= sizes
        if isinstance(given, IncrementalClassifier) and hasattr(given, "model_"):
            prior = given.model_.metadata.prior

        def make(**chosen: Any) -> Any:
            head = clone(given) if is_estimator else deepcopy(given)
            for name, value in chosen.items():
                setattr(head, name, value)
            return head

        return cls(make, options, prior)

    @classmethod
    def _named(cls, text: str) -> Self:
        """Return the method for a name, with options after colons. Those are never overridden."""
        name, *pairs = re.split(r":(?=\w+=)", text)
        given = {k: sums.number_or_text(v) for k, _, v in (pair.partition("=") for pair in pairs)}
        if name in _OTHER_METHODS:
            given |= {"budget": parse_size(given["budget"])} if "budget" in given else {}
            known = _open_parameters(ParetoRegressor if name == "pareto" else _OTHER_METHODS[name])
            if unknown := given.keys() - known:
                raise SumfitError(f"The method {name!r} has no {min(unknown)}. Leave that out.")
            make = partial(_OTHER_METHODS[name], **given)
            return cls(make, _open_parameters(make))
        if name not in sums.methods():
            raise SumfitError(
                f"There is no method {quoted(text)}. Use one of "
                f"{listed([*sums.methods(), *_OTHER_METHODS], 20)}, with any options after colons, "
                "as in exact:budget=1MiB or ranpac:width=2000."
            )
        settings = sums.Settings.of(text)
        fixed = {*given, *(["budget", "width"] if given.keys() & {"budget", "width"} else [])}
        options = settings.options.keys() - fixed
        return cls(lambda **chosen: classifier_for(settings.overridden(**chosen)), options)

    @property
    def has_size(self) -> bool:
        """Whether a budget can set how much it keeps."""
        return "budget" in self.options or "width" in self.options

    def start(self, seed: int, classes: Array | None, sample: tuple[Array, Array]) -> "Learner":
        """Return a new learner. ``sample`` has a row of each class, to measure a head's size."""
        chosen: dict[str, Any] = dict.fromkeys(_SEEDS, seed) | {"classes": classes}
        chosen = {name: value for name, value in chosen.items() if name in self.options}
        if self.budget and "budget" in self.options:
            chosen["budget"] = self.budget
        elif self.budget and "width" in self.options:
            chosen["width"] = self._widest(
                self.budget, partial(self.make, **chosen), classes, sample
            )
        return Learner(partial(self.make, **chosen), classes, self.prior)

    @staticmethod
    def _widest(
        budget: int, make: Callable[..., Any], classes: Array | None, sample: tuple[Array, Array]
    ) -> int:
        """Return the greatest width within a budget, if a head's size is quadratic in its width."""
        probes = [Learner(partial(make, width=width), classes) for width in PROBE_WIDTHS]
        for probe in probes:
            probe.learn(*map(np.copy, sample))
        sizes = [probe.state_bytes(sample) or budget for probe in probes]
        curve = WIDTH_MARGIN * np.polyfit(PROBE_WIDTHS, sizes, 2)
        expected = np.polyval(curve, np.arange(1, MAX_WIDTH + 1))
        if expected[0] > budget:
            raise BudgetError(f"No width fits {format_size(budget)}. Give a larger budget.")
        return int(np.argmax(np.append(expected > budget, True)))


def _open_parameters(factory: Callable[..., Any]) -> set[str]:
    """Return the names of a factory's parameters, less those that ``partial`` has fixed."""
    fixed = factory.keywords if isinstance(factory, partial) else {}
    return inspect.signature(factory).parameters.keys() - fixed.keys()


def methods_of(
    given: Sequence[str] | Mapping[str, Any], budgets: Iterable[object] = ()
) -> dict[str, Method]:
    """Return the methods by title. One whose size can be set comes once for each budget."""
    if isinstance(given, str) or not isinstance(given, Mapping | Sequence):
        given = [given]
    pairs = list(given.items() if isinstance(given, Mapping) else zip(given, given, strict=True))
    if not pairs or not all(isinstance(title, str) for title, _ in pairs):
        raise SumfitError("Give the methods as a list of names, or a dict of titles to learners.")
    sizes, found = sorted(set(map(parse_size, budgets))), dict[str, Method]()
    for title, each in pairs:
        method = Method.of(each)
        if method.has_size and len(sizes) > 1:
            found |= {f"{title} in {format_size(n)}": replace(method, budget=n) for n in sizes}
        else:
            found[title] = replace(method, budget=max(sizes, default=None))
    return found


class Learner:
    """Any head with ``partial_fit`` and ``predict``, whose answers are checked.

    Args:
        classes: All the study's classes, or None in a regression.
    """

    def __init__(self, make: Callable[[], Any], classes: Array | None, prior: Any = None) -> None:
        self._make, self._classes, self._prior = make, classes, prior
        try:
            self._head = make()
        except TypeError as error:
            raise SumfitError(
                f"Cannot make the learner: {error}. A factory may take seed, classes, and budget "
                "or width, by those names. Give any other parameter a default."
            ) from error
        if not (hasattr(self._head, "partial_fit") and hasattr(self._head, "predict")):
            raise SumfitError(
                f"A {type(self._head).__name__} cannot learn a stream. Give an object with "
                "partial_fit(X, y) and predict(X), or a factory of those."
            )
        if classes is None and isinstance(self._head, IncrementalClassifier):
            raise SumfitError("It predicts labels. For a regression, use pareto.")
        self._learned, self._outputs = set[Any](), 1

    def learn(self, x: Array, y: Array) -> None:
        """Teach it one task. A head that takes ``classes`` is given them all."""
        head, told = self._head, {}
        if self._classes is not None:
            self._learned.update(y.tolist())
            if "classes" in inspect.signature(head.partial_fit).parameters:
                told["classes"] = self._classes
        else:
            self._outputs = y.shape[1]
            is_reference = isinstance(head, SequentialSGD | JointFit)
            y = y if is_reference or self._outputs > 1 else y[:, 0]
        with warnings.catch_warnings():
            if isinstance(head, ModelEstimator):  # whose remarks are for someone who keeps a model
                warnings.simplefilter("ignore", UserWarning)
            head.partial_fit(x, y, **told)
        if isinstance(self._prior, Mapping):
            known = set(head.classes_.tolist())
            head.set_prior({label: self._prior.get(label, 1.0) for label in known})
        elif self._prior:
            head.set_prior(self._prior)

    def predict(self, x: Array) -> Array:
        """Return a label for each row, or its targets as columns. Raise if they are neither."""
        found = np.asarray(self._head.predict(x))
        if found.shape[:1] != (len(x),) or found.size != len(x) * self._outputs:
            raise SumfitError(
                f"For {len(x):,} rows, predict gave the shape {found.shape}. Give each row "
                f"{counted(self._outputs, 'answer')}."
            )
        if self._classes is None:
            if not np.isfinite(found).all():
                raise SumfitError("It predicted a number that is not finite. Check its training.")
            return found.reshape(len(x), -1)
        # A head that was told of all the classes may now and then guess one that is yet to come.
        strange = [label for label in found.ravel().tolist() if label not in self._learned]
        is_mostly_strange = len(strange) > max(len(x) / 2, 1)
        if is_mostly_strange or set(strange) - set(self._classes.tolist()):
            raise SumfitError(
                f"It predicted {listed(set(strange))}, and has learned only "
                f"{listed(self._learned)}. Each run needs a new head, whose predict returns the "
                "labels and not their positions."
            )
        return found.ravel()

    def solve(self, x: Array) -> None:
        """Have it answer a row, since a head may put its solving off until then."""
        self._head.predict(x[[0]])

    def chances_of(self, x: Array, y: Array) -> Array:
        """Return the probability that it gives each row's label."""
        if not (hasattr(self._head, "predict_proba") and hasattr(self._head, "classes_")):
            raise SumfitError("The log loss needs predict_proba and classes_. Measure accuracy.")
        is_label = y[:, None] == np.asarray(self._head.classes_)
        return (self._head.predict_proba(x) * is_label).sum(axis=1)

    def state_bytes(self, sample: tuple[Array, Array]) -> int | None:
        """Return the size of what it must keep to go on learning, or None if that is unknown.

        For ours, that is the file, less the rows' fingerprints. Another head may give its
        ``nbytes``. If not, its pickle is counted as our files are: a symmetric matrix by its
        triangle, and not at all an array that follows from the seed, which a twin of the head that
        learned other rows has too.
        """
        if isinstance(self._head, ModelEstimator):
            fields, arrays = self._head.model_.state()
            kept = {name: array for name, array in arrays.items() if not name.endswith("ledger")}
            return len(encode(State(fields, kept)))
        if hasattr(self._head, "nbytes"):
            return int(self._head.nbytes)
        seeded, (x, y) = list[tuple[bytes, int]](), sample
        with suppress(Exception):  # a head may refuse so few rows, and is then counted in full
            twin = Learner(self._make, self._classes)
            twin.learn(x * np.linspace(0.5, 0.9, x.shape[1], dtype=x.dtype), y.copy())
            seeded = _arrays_in(twin._head)[0]
        with suppress(TypeError, AttributeError, ValueError, pickle.PicklingError):
            arrays, rest = _arrays_in(self._head)
            return rest + sum(size for content, size in arrays if (content, size) not in seeded)
        return None


def _arrays_in(head: Any) -> tuple[list[tuple[bytes, int]], int]:
    """Return a hash and the size of each array in an object, and the size of its other data."""
    arrays, file, closures = dict[int, Array](), BytesIO(), set[Any]()

    class Sizer(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if type(part).__name__ in ("Tensor", "Parameter") and hasattr(part, "detach"):
                part = part.detach().cpu().numpy()
            if isinstance(part, np.ndarray) and part.dtype != object:
                arrays[id(part)] = part
                return "array"
            if inspect.isfunction(part) and part.__closure__ and part not in closures:
                closures.add(part)
                return [cell.cell_contents for cell in part.__closure__]
            return "code" if inspect.isroutine(part) or inspect.isclass(part) else None

    Sizer(file).dump(head)
    return [(sha256(a.tobytes()).digest(), _packed_size(a)) for a in arrays.values()], file.tell()


def _packed_size(array: Array) -> int:
    """Return an array's bytes, or those of its triangle if it is symmetric but for rounding."""
    is_square = array.ndim == 2 and array.shape == array.T.shape and array.dtype.kind == "f"
    if is_square and np.allclose(array, array.T, 0, 1e-5 * abs(array).max(initial=0)):
        return array.itemsize * len(array) * (len(array) + 1) // 2
    return array.nbytes
