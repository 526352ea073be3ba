"""Many named models, which any number of threads and processes may share, as Python objects."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import wraps
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from sumfit.errors import SumfitError, quoted
from sumfit.estimators.methods import ClassifierMethods
from sumfit.estimators.pareto_methods import ParetoClassMethods, ParetoMethods
from sumfit.model import M, Outcome, warn_of
from sumfit.model.answers import Predictor
from sumfit.model.ids import content_hash
from sumfit.model.model import Model
from sumfit.operations import OPERATIONS, WRITES, AnyModel, reports
from sumfit.pareto import answers as pareto_answers
from sumfit.pareto.answers import ParetoPredictor
from sumfit.pareto.model import ParetoModel, ParetoSettings
from sumfit.storage.places import Folder, PathLike, check_stream_name
from sumfit.store.shared import Change, KeyedRequest, SharedModels
from sumfit.sums import Settings

T = TypeVar("T")


@dataclass(frozen=True)
class _Stream(Generic[M]):
    """What streams of both kinds share."""

    _model_type: ClassVar[Any]
    store: SharedModels
    name: str
    request: KeyedRequest | None = None  # only on the copy that makes a call with a key

    @property
    def path(self) -> Path:
        """Return the path of the stream's file, if its store is a folder."""
        return self.store.path(self.name)

    def load(self) -> Any:
        """Return a copy in memory, as an estimator whose changes are not saved."""
        from sumfit.estimators.loading import estimator_for  # the server needs no scikit-learn

        version, model = self.store.version_and_model(self.name)
        path = self.path if isinstance(self.store.place, Folder) else None
        return estimator_for(model)._adopt(model, path, version)

    def save(self, path: PathLike, force: bool = False) -> Self:
        """Write a copy of the stream to a file, as an estimator's ``save`` does."""
        self.load().save(path, force)
        return self

    def _model(self) -> M:
        """Return the model as the store now has it."""
        return self._checked(self.store.version_and_model(self.name)[1], self._model_type)

    def _save_change(
        self, operation: Callable[[M], Outcome[M]], create: Settings | ParetoSettings | None
    ) -> dict[str, Any]:
        """Save an operation's model and return its facts. A new stream starts from ``create``."""

        def checked_operation(model: AnyModel) -> Outcome[M]:
            return warn_of(operation(self._checked(model, self._model_type)))

        return self.store.update(self.name, Change(checked_operation, create, self.request)).facts

    def _checked(self, found: Any, kind: type[T]) -> T:
        """Return the stream's model or predictor, or raise if it is the other learner's."""
        if not isinstance(found, kind):
            is_classifier = isinstance(found, Model | Predictor)
            how = "store[name]" if is_classifier else "store.regressor or store.pareto_classifier"
            raise SumfitError(
                f"The stream {quoted(self.name)} is {'not ' if is_classifier else ''}a Pareto "
                f"model. Open it with {how}."
            )
        return found


@dataclass(frozen=True)
class Stream(_Stream[Model], ClassifierMethods):
    """A classifier in a store. Its methods are those of ``Classifier``, except ``fit``.

    One that changes it returns once the change is on disk, and takes ``idempotency_key=``: a retry
    with the same key and arguments counts once. Only ``release`` takes none, and always counts.
    """

    _model_type = Model

    def shrink(self, budget: int | str) -> Self:
        """Become the stream that had this smaller ``budget`` all along."""
        self._write("shrink", budget=budget)
        return self

    def set_params(self, **rules: Any) -> Self:
        """Change the stream's ``keep``, ``half_life`` or ``period``. None removes one."""
        if unknown := rules.keys() - OPERATIONS["set_rules"].arguments.keys():
            raise SumfitError(
                f"A stream's {min(unknown)} cannot be set. Give keep, half_life or period."
            )
        self._write("set_rules", **rules)
        return self

    def info(self) -> dict[str, Any]:
        """Return rows, classes, settings and digest, as ``sumfit info --json`` gives them."""
        return reports.info(self._model())

    def _model_or_blank(self) -> Model:
        """Return the model or, if the stream does not exist yet, the one it would start from."""
        exists = self.name in self.store
        return self._model() if exists else self.store.blank_model(self.store.settings)

    def _estimator_for_release(self, model: Model) -> Any:
        """Return a new ``Classifier`` that holds ``model``, a private release of this stream."""
        from sumfit.estimators.classifiers import classifier_for

        return classifier_for(model.settings)._adopt(model)

    def _predictor(self) -> Predictor:
        """Return the solved model, from the store's cache if it is there."""
        return self._checked(self.store.version_and_predictor(self.name)[1], Predictor)

    def _change(
        self, operation: Callable[[Model], Outcome[Model]], creates: bool = False
    ) -> dict[str, Any]:
        return self._save_change(operation, self.store.settings if creates else None)


@dataclass(frozen=True)
class ParetoStream(_Stream[ParetoModel], ParetoClassMethods):
    """A Pareto model in a store, with the estimators' methods but for ``fit`` and ``client_step``.

    One that changes it returns once the change is on disk, and takes ``idempotency_key=``.
    """

    _model_type = ParetoModel
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def set_params(self, **parameters: Any) -> Self:
        """Change the stream's ``ridge``, ``decay`` or ``anchor``."""
        self._change(lambda model: Outcome(model.with_parameters(**parameters)))
        return self

    def info(self) -> dict[str, Any]:
        """Return the tasks' figures and the fit, as ``sumfit pareto info --json`` gives them."""
        return pareto_answers.info(self._model())

    def _predictor(self) -> ParetoPredictor:
        """Return the solved model, from the store's cache if it is there."""
        predictor = self._checked(self.store.version_and_predictor(self.name)[1], ParetoPredictor)
        predictor.model.check_predicts(self.parameters["classifies"])
        return predictor

    def _change(
        self, operation: Callable[[ParetoModel], Outcome[ParetoModel]], creates: bool = False
    ) -> dict[str, Any]:
        if not creates:
            return self._save_change(operation, None)
        return self._save_change(
            lambda model: operation(model.with_parameters(**self.parameters)),
            ParetoSettings.of(**self.parameters),
        )


def _with_idempotency_key(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return a stream's method that also takes ``idempotency_key=``.

    A retry is known by the method's name and by its arguments, in the order of its signature. A
    keyword-only one counts only if it is set, so a method can gain one and still know its retries.
    """
    signature = inspect.signature(method)
    flags = [name for name, p in signature.parameters.items() if p.kind is p.KEYWORD_ONLY]

    @wraps(method)
    def call(self: _Stream[Any], *given: Any, idempotency_key: Any = None, **named: Any) -> Any:
        if idempotency_key is None:
            return method(self, *given, **named)
        bound = signature.bind(self, *given, **named)
        bound.apply_defaults()
        for name, value in bound.arguments.items():  # hashing must not use an iterator up
            bound.arguments[name] = list(value) if isinstance(value, Iterator) else value
        _, *arguments = bound.arguments.items()
        values = (
            _identity_of(value)
            for name, value in arguments
            if name not in flags or not (value is None or value is False)
        )
        request = KeyedRequest(str(idempotency_key), content_hash([method.__name__, *values]))
        keyed = replace(self, request=request)
        result = method(keyed, *bound.args[1:], **bound.kwargs)
        return self if result is keyed else result

    return call


def _identity_of(argument: Any) -> Any:
    """Return what stands for an argument in a retry's hash: for a model, what it has learned."""
    if isinstance(argument, ParetoMethods):
        return argument._model().to_bytes()
    return argument.digest() if isinstance(argument, ClassifierMethods) else argument


for _kind, (_name, _operation) in product([Stream, ParetoStream], OPERATIONS.items()):
    if WRITES in _operation.access and hasattr(_kind, _method := _operation.method or _name):
        setattr(_kind, _method, _with_idempotency_key(getattr(_kind, _method)))


class Store(SharedModels):
    """``store["acme"]`` is a classifier that is saved after every change.

    ``store.regressor(name)`` and ``store.pareto_classifier(name)`` are Pareto models.

    Args:
        path: A folder, in which each stream is an ordinary model file, or a database as
            ``"postgresql://..."``. The folder or the tables are created if need be.
        backbone, device: As in ``Classifier``.
        budget, memory, seed, columns, keep, half_life, period: As in ``Classifier``, for new
            streams. The budget is also the most that a Pareto model may grow to.
        cache: The most memory that solved readouts may take. The sums of the streams that were
            last changed take half as much again. Other streams take none.
    """

    def __getitem__(self, name: str) -> "Stream":
        """Return the stream of this name. It comes to exist when it first learns."""
        return Stream(self, check_stream_name(name))

    def regressor(self, name: str, **parameters: Any) -> ParetoStream:
        """Return the stream of this ``name`` that predicts numbers, like a ``ParetoRegressor``.

        The ``parameters`` are its ``basis`` and ``loss`` by name, ``ridge``, ``decay`` and
        ``anchor``. They take effect when it learns, and those left out stay as they are.
        """
        return self._pareto_stream(name, parameters | {"classifies": False})

    def pareto_classifier(self, name: str, **parameters: Any) -> ParetoStream:
        """Return a stream like a ``ParetoClassifier``. The arguments are those of ``regressor``."""
        return self._pareto_stream(name, parameters | {"classifies": True})

    def _pareto_stream(self, name: str, parameters: dict[str, Any]) -> ParetoStream:
        settings = ParetoSettings.of(**parameters)
        if not all(
            isinstance(given, str | None) for given in (settings.given_basis, settings.given_loss)
        ):
            raise SumfitError("A store holds no code, so give the basis and the loss by name.")
        return ParetoStream(self, check_stream_name(name), parameters=parameters)
