"""Many named classifiers, which any number of threads and processes may share."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

from sumfit.core.budget import parse_size
from sumfit.core.forms import Settings
from sumfit.data.columns import Asked, checked_request
from sumfit.encoders.encoder import BackboneSpec
from sumfit.errors import (
    ModelFileError,
    NoStreamError,
    SumfitError,
    UnavailableError,
    quoted,
)
from sumfit.estimators.methods import ClassifierMethods
from sumfit.estimators.remarks import warn_of
from sumfit.model import ageing, facts, learning
from sumfit.model.answers import Predictor
from sumfit.model.model import Model
from sumfit.model.rules import TaskRules
from sumfit.model.shell import Outcome
from sumfit.retries import KeyedRequest, content_hash
from sumfit.storage.addresses import place_at
from sumfit.storage.cache import VersionedCache
from sumfit.storage.format import version_of
from sumfit.storage.places import Folder, PathLike, Quota, file_name

Operation = Callable[[Model], Outcome[Model]]


class Change(NamedTuple):
    """One write to a stream."""

    operation: Operation
    create: Settings | None = None
    """The settings to start the stream with, if it may be new."""

    request: KeyedRequest | None = None
    """Makes a retry count once. It is saved in the model, so the two survive or fail together."""

    replaces: bool = False
    """Whether the operation has no use for the old model, which may then even be damaged."""

    replayed: Callable[[Model], dict[str, Any]] | None = None
    """Gives those of its facts that can still be told to a retry."""


class Store:
    """``store["acme"]`` is a classifier that is saved after every change.

    Args:
        path: A folder, in which each stream is an ordinary model file, or a database as
            ``"postgresql://..."``. The folder or the tables are created if need be.
        backbone, device: As in ``Classifier``.
        budget, memory, seed, columns, keep, half_life, period: As in ``Classifier``, for new
            streams.
        cache: The most memory that solved readouts may take. The sums of the streams that were
            last changed take half as much again. Other streams take none.
    """

    def __init__(
        self,
        path: PathLike,
        backbone: BackboneSpec | None = None,
        budget: int | str = "16MiB",
        memory: str = "exact",
        seed: int = 0,
        device: str | None = None,
        cache: int | str = "256MiB",
        columns: Asked = None,
        keep: int | None = None,
        half_life: float | None = None,
        period: str | None = None,
    ) -> None:
        self.rules = TaskRules.of(keep, half_life, period)
        self.columns = checked_request(columns)
        self.settings = Settings.of(memory, seed=seed, budget=budget)
        self.backbone, self.device = backbone, device
        self.cache = VersionedCache[Predictor](parse_size(cache))
        self._changed = VersionedCache[Model](parse_size(cache) // 2)
        self.place = place_at(path, self._waited)
        self._queues = WeakValueDictionary[str, _Queue]()
        self._lock = Lock()

    def __getitem__(self, name: str) -> "Stream":
        """The stream of this name. It comes to exist when it first learns."""
        file_name(name)
        return Stream(self, name)

    def __delitem__(self, name: str) -> None:
        self.delete(name)

    def __contains__(self, name: str) -> bool:
        try:
            file_name(name)
        except SumfitError:
            return False
        return self.place.version(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.place.names())

    def __len__(self) -> int:
        return len(self.place.names())

    @property
    def folder(self) -> Path:
        if not isinstance(self.place, Folder):
            raise SumfitError("A store in a database has no files. Save a stream to get one.")
        return self.place.root

    def path(self, name: str) -> Path:
        """The file of the stream of this ``name``."""
        return self.folder / file_name(name)

    def delete(self, name: str) -> None:
        """Remove the stream of this ``name``, and any draft of it that a crash left."""
        self._drop(name)
        if not self.place.delete(name):
            raise _no_stream(name)

    def read(self, name: str) -> bytes:
        """The model file of the stream of this ``name``."""
        data = self.place.read(name)
        if data is None:
            raise _no_stream(name)
        return data

    def model(self, name: str) -> Model:
        """The stream of this ``name`` as it is now."""
        return self.current(name)[1]

    def current(self, name: str) -> tuple[bytes, Model]:
        """The version of the stream of this ``name``, and its model."""
        version = self._version(name)
        model = self._changed.get(name, version)
        if model is None:
            data = self.read(name)
            version, model = version_of(data), Model.from_bytes(data, name, self.device)
            model = model.with_backbone(self.backbone) if model.encoder else model
        if not model.has_readout and (cached := self.cache.get(name, version)):
            model = model.with_readout(cached.readout)  # which saves a solve
        return version, model

    def cached(self, name: str) -> Predictor | None:
        """The predictor of the stream of this ``name``, if it is at hand and up to date."""
        return self.cache.get(name, self._version(name))

    def solved(self, name: str) -> tuple[bytes, Predictor]:
        """The version of the stream of this ``name``, and its predictor."""
        version = self._version(name)
        predictor = self.cache.get(name, version)
        if predictor is None:
            version, model = self.current(name)
            predictor = Predictor.of(model).without_cache()
            self.cache.put(name, version, predictor)
            if self._changed.get(name, version) is model:  # which has grown by being solved
                self._changed.put(name, version, model)
        return version, predictor

    def update(self, name: str, change: Change) -> Outcome[Model]:
        """Make a ``change`` to the stream of this ``name``. Threads that wait share one save."""
        with self._lock:
            queue = self._queues.setdefault(name, _Queue())
            queue.waiting.append((change, done := Future[Outcome[Model]]()))
        try:
            with queue.turn:
                if not done.done():
                    self._serve(name, queue)
        finally:
            done.cancel()  # if this thread was interrupted before any took its change up
        return done.result()

    def apply(
        self, name: str, changes: Sequence[Change], quotas: Sequence[Quota] = ()
    ) -> list[Outcome[Model] | Exception]:
        """Make ``changes`` to the stream of this ``name`` in turn, and save it within ``quotas``.

        Returns:
            For each its error, or its outcome with the fact ``replayed``.
        """
        results: list[Outcome[Model] | Exception] = []

        def edit() -> tuple[bytes | None, tuple[bytes, Model] | None]:
            latest = None
            for change in changes:
                try:
                    done = _applied(change, latest or self._to_change(name, change))
                    latest = latest if done.facts["replayed"] else done.model
                    results.append(done)
                except UnavailableError:
                    raise
                except Exception as error:
                    results.append(error)
            if latest is None:
                return None, None
            data = latest.to_bytes()
            self._before_saving()
            return data, (version_of(data), latest)

        if saved := self.place.edit(name, edit, quotas, any(own.replaces for own in changes)):
            self.cache.drop(name)
            as_loaded: dict[str, Any] = {
                "backbone": self.backbone,
                "device": self.device,
                "asked_columns": None,
            }
            self._changed.put(name, saved[0], replace(saved[1], **as_loaded))
        return results

    def _serve(self, name: str, queue: "_Queue") -> None:
        with self._lock:
            waiting, queue.waiting = queue.waiting, []
        waiting = [
            (change, done) for change, done in waiting if done.set_running_or_notify_cancel()
        ]
        cut_off = UnavailableError("The save was interrupted. Retry with an idempotency key.")
        results: Sequence[Any] = [cut_off] * len(waiting)
        try:
            results = self.apply(name, [change for change, _ in waiting])
        except Exception as error:
            results = [error] * len(waiting)
        finally:
            for (_, done), result in zip(waiting, results, strict=True):
                if isinstance(result, Exception):
                    done.set_exception(result)
                else:
                    done.set_result(result)

    def _to_change(self, name: str, change: Change) -> Model:
        try:
            return self.model(name)
        except (NoStreamError, ModelFileError) as error:
            if change.create is None or (isinstance(error, ModelFileError) and not change.replaces):
                raise
        model = Model(settings=change.create, backbone=self.backbone, device=self.device)
        return replace(model, rules=self.rules).with_asked_columns(self.columns)

    def _version(self, name: str) -> bytes:
        version = self.place.version(name)
        if version is None:
            self._drop(name)
            raise _no_stream(name)
        return version

    def _drop(self, name: str) -> None:
        self.cache.drop(name)
        self._changed.drop(name)

    def _before_saving(self) -> None:
        """Called at the last moment at which a write has surely not counted."""

    def _waited(self) -> None:
        """Called when another writer has kept a stream for a second. It goes on waiting."""


class _Queue:
    """The changes that wait for one stream. Whoever has the turn makes them all."""

    def __init__(self) -> None:
        self.waiting: list[tuple[Change, Future[Outcome[Model]]]] = []
        self.turn = Lock()


def _applied(change: Change, model: Model) -> Outcome[Model]:
    if change.request:
        if change.request.is_retry(model):
            known = change.replayed(model) if change.replayed else {}
            return Outcome(model, known | {"replayed": True})
        keys = (*model.annex.keys, change.request.digest())
        model = replace(model, annex=replace(model.annex, keys=keys))
    done = change.operation(model)
    return replace(done, facts=done.facts | {"replayed": False})


def _keyed(method: Callable[..., Any]) -> Callable[..., Any]:
    """The same method of a stream, taking ``idempotency_key=`` as well."""
    signature = inspect.signature(method)

    @wraps(method)
    def call(self: "Stream", *given: Any, idempotency_key: Any = None, **named: Any) -> Any:
        if idempotency_key is None:
            return method(self, *given, **named)
        bound = signature.bind(self, *given, **named)
        bound.apply_defaults()
        values = [list(v) if isinstance(v, Iterator) else v for v in bound.args[1:]]
        request = KeyedRequest(str(idempotency_key), content_hash([method.__name__, *values]))
        keyed = replace(self, request=request)
        result = method(keyed, *values)
        return self if result is keyed else result

    return call


@dataclass(frozen=True)
class Stream(ClassifierMethods):
    """A classifier in a store. Its methods are those of ``Classifier``, except ``fit``.

    One that changes it returns once the change is on disk, and takes ``idempotency_key=``: a retry
    with the same key and arguments counts once. Only ``release`` takes none, and always counts.
    """

    store: Store
    name: str
    request: KeyedRequest | None = None

    partial_fit = _keyed(ClassifierMethods.partial_fit)
    describe = _keyed(ClassifierMethods.describe)
    merge = _keyed(ClassifierMethods.merge)
    forget = _keyed(ClassifierMethods.forget)
    erase = _keyed(ClassifierMethods.erase)
    subtract = _keyed(ClassifierMethods.subtract)
    remove_task = _keyed(ClassifierMethods.remove_task)
    set_preferences = _keyed(ClassifierMethods.set_preferences)
    correct = _keyed(ClassifierMethods.correct)
    undo_correction = _keyed(ClassifierMethods.undo_correction)
    rename_label = _keyed(ClassifierMethods.rename_label)
    merge_labels = _keyed(ClassifierMethods.merge_labels)
    retire_label = _keyed(ClassifierMethods.retire_label)
    calibrate = _keyed(ClassifierMethods.calibrate)
    set_prior = _keyed(ClassifierMethods.set_prior)

    @_keyed
    def shrink(self, budget: int | str) -> Self:
        """Become the stream that had this smaller ``budget`` all along."""
        self._change(lambda model: learning.shrink(model, budget))
        return self

    def set_params(self, idempotency_key: Any = None, **rules: Any) -> Self:
        """Change the stream's ``keep``, ``half_life`` or ``period``. None removes one."""
        if unknown := rules.keys() - TaskRules().record().keys():
            raise SumfitError(
                f"A stream's {min(unknown)} cannot be set. Give keep, half_life or period."
            )
        request = KeyedRequest(str(idempotency_key), content_hash(["set_params", rules]))
        keyed = self if idempotency_key is None else replace(self, request=request)
        keyed._change(lambda m: ageing.set_rules(m, TaskRules.of(**m.rules.record() | rules)))
        return self

    @property
    def path(self) -> Path:
        return self.store.path(self.name)

    def info(self) -> dict[str, Any]:
        """Rows, classes, settings and digest, as ``sumfit info --json`` gives them."""
        return facts.info(self._model())

    def load(self) -> Any:
        """A copy in memory, as a ``Classifier`` whose changes are not saved."""
        from sumfit.estimators.classifiers import classifier_for  # the server needs no scikit-learn

        version, model = self.store.current(self.name)
        path = self.path if isinstance(self.store.place, Folder) else None
        return classifier_for(model.settings, model.rules)._adopt(model, path, version)

    def save(self, path: PathLike, force: bool = False) -> Self:
        """Write a copy of the stream to a file, as ``Classifier.save`` does."""
        self.load().save(path, force)
        return self

    def _model(self) -> Model:
        return self.store.model(self.name)

    def _handed_over(self, model: Model) -> Any:
        from sumfit.estimators.classifiers import classifier_for

        return classifier_for(model.settings)._adopt(model)

    def _predictor(self) -> Predictor:
        return self.store.solved(self.name)[1]

    def _change(self, operation: Operation, creates: bool = False) -> dict[str, Any]:
        create = self.store.settings if creates else None
        change = Change(lambda model: warn_of(operation(model)), create, self.request)
        return self.store.update(self.name, change).facts


def _no_stream(name: str) -> NoStreamError:
    return NoStreamError(f"There is no stream {quoted(name)}. It is created by learning.")
