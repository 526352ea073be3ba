"""The methods of a study: making each one's learner within a budget, calling it, and sizing it."""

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
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, clone

from sumfit import sums
from sumfit.display import counted
from sumfit.errors import BudgetError, SumfitError, format_size, listed, parse_size, quoted
from sumfit.estimators.base import ModelEstimator
from sumfit.estimators.classifiers import IncrementalClassifier, classifier_for
from sumfit.estimators.pareto import ParetoClassifier, ParetoRegressor
from sumfit.evaluation.references import JointFit, Replay, SequentialSGD
from sumfit.limits import MAX_WIDTH
from sumfit.linalg import Array
from sumfit.linalg.state import State
from sumfit.storage.format import encode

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
