"""Many named classifiers, which any number of threads and processes may share.

A write is a ``Change``. It waits in its stream's ``SaveQueue``, and ``Store.apply`` then makes it,
with any that waited beside it, under the lock of the place where the stream's bytes are kept.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from hashlib import sha256
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

from sumfit import errors
from sumfit.data.columns import Asked, require_valid_columns
from sumfit.encoders.encoder import BackboneSpec
from sumfit.errors import NoStreamError, SumfitError, parse_size, quoted
from sumfit.estimators.methods import ClassifierMethods
from sumfit.model import Outcome, warn_of
from sumfit.model.answers import Predictor
from sumfit.model.ids import content_hash
from sumfit.model.model import Model
from sumfit.model.tasks import TaskRules
from sumfit.operations import OPERATIONS, WRITES, reports
from sumfit.storage import place_at
from sumfit.storage.format import version_of
from sumfit.storage.places import Folder, PathLike, Quota, check_stream_name
from sumfit.storage.sharing import SaveQueue, VersionedCache
from sumfit.sums import Settings


class KeyedRequest(NamedTuple):
    """A write's idempotency key, and bytes that are the same for any retry of it."""

    key: str
    content: bytes

    def digest(self) -> str:
        """Return what a model saves: 64 bits for the key, and 32 for the request under it."""
        salt = self.key.encode(errors="surrogatepass")
        return sha256(salt).hexdigest()[:16] + sha256(salt + self.content).hexdigest()[:8]

    def check_is_retry(self, model: Model) -> bool:
        """Return whether the model has had this request. Raise if its key came with another."""
        digest = self.digest()
        is_key_used = any(digest[:16] == saved[:16] for saved in model.metadata.keys)
        if is_key_used and digest not in model.metadata.keys:
            raise errors.KeyReusedError(
                f"The idempotency key {quoted(self.key)} was used for another request. "
                "Retry with the same request, and give each new write a new key."
            )
        return digest in model.metadata.keys


class Change(NamedTuple):
    """One write to a stream."""

    operation: Callable[[Model], Outcome[Model]]
    create: Settings | None = None
    """The settings to start the stream with, if it may be new."""
    request: KeyedRequest | None = None
    """Makes a retry count once. It is saved in the model, so the two survive or fail together."""
    replaces: bool = False
    """Whether the operation has no use for the old model, which may then even be damaged."""

    def applied_to(self, model: Model) -> Outcome[Model]:
        """Return the operation's outcome, with the fact ``replayed``. A retry changes nothing."""
        if self.request:
            if self.request.check_is_retry(model):
                return Outcome(model, {"replayed": True})
            keys = (*model.metadata.keys, self.request.digest())
            model = model.with_metadata(keys=keys)
        done = self.operation(model)
        return replace(done, facts=done.facts | {"replayed": False})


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
        self.columns = require_valid_columns(columns)
        self.settings = Settings.of(memory, seed=seed, budget=budget)
        self.backbone, self.device = backbone, device
        self.cache = VersionedCache[Predictor](parse_size(cache))
        self._last_saved = VersionedCache[Model](parse_size(cache) // 2)
        self.place = place_at(path, self._on_long_wait)
        self._queues = WeakValueDictionary[str, SaveQueue[Change]]()
        self._queues_lock = Lock()

    def __getitem__(self, name: str) -> "Stream":
        """Return the stream of this name. It comes to exist when it first learns."""
        return Stream(self, check_stream_name(name))

    def __delitem__(self, name: str) -> None:
        self.delete(name)

    def __contains__(self, name: str) -> bool:
        try:
            check_stream_name(name)
        except SumfitError:
            return False
        return self.place.version(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.place.names())

    def __len__(self) -> int:
        return len(self.place.names())

    def path(self, name: str) -> Path:
        """Return the path of a stream's file. Raise if the store is a database."""
        if not isinstance(self.place, Folder):
            raise SumfitError("A store in a database has no files. Save a stream to get one.")
        return self.place.path(name)

    def delete(self, name: str) -> None:
        """Remove a stream, and any draft of it that a crash left. Raise if there is none."""
        self._uncache(name)
        if not self.place.delete(name):
            raise _no_stream(name)

    def read(self, name: str) -> bytes:
        """Return the bytes of a stream's model file. Raise if there is none."""
        data = self.place.read(name)
        if data is None:
            raise _no_stream(name)
        return data

    def version_and_model(self, name: str) -> tuple[bytes, Model]:
        """Return a stream's present version and model, with its readout if that is cached."""
        version = self._require_version(name)
        model = self._last_saved.get(name, version)
        if model is None:
            data = self.read(name)
            version, model = version_of(data), Model.from_bytes(data, name, self.device)
            model = model.with_backbone(self.backbone) if model.encoder else model
        # With an adapted encoder, a predictor has a corrected readout and not the model's own.
        if not (model.has_readout or model.adaptation) and (found := self.cache.get(name, version)):
            model = model.with_readout(found.readout)
        return version, model

    def cached(self, name: str) -> Predictor | None:
        """Return a stream's predictor if it is cached and up to date, without ever solving."""
        return self.cache.get(name, self._require_version(name))

    def version_and_predictor(self, name: str) -> tuple[bytes, Predictor]:
        """Return a stream's present version and predictor. Solve and cache that if need be."""
        version = self._require_version(name)
        predictor = self.cache.get(name, version)
        if predictor is None:
            version, model = self.version_and_model(name)
            predictor = Predictor.of(model).without_cache()
            self.cache.put(name, version, predictor)
            if self._last_saved.get(name, version) is model:
                self._last_saved.put(name, version, model)  # to count the bytes of its readout
        return version, predictor

    def update(self, name: str, change: Change) -> Outcome[Model]:
        """Make one change to a stream and save it. Threads that wait share one save."""
        with self._queues_lock:
            queue = self._queues.setdefault(name, SaveQueue(Lock()))
        with queue.joined(change) as ticket, queue.turn:
            for batch in queue.batches_up_to(ticket):
                try:
                    results = self.apply(name, [waiting.write for waiting in batch])
                except Exception as error:
                    results = [error] * len(batch)
                for waiting, result in zip(batch, results, strict=True):
                    waiting.result = result
        if isinstance(ticket.result, Exception):
            raise ticket.result
        return ticket.result

    def apply(
        self, name: str, changes: Sequence[Change], quotas: Sequence[Quota] = ()
    ) -> list[Outcome[Model] | Exception]:
        """Make changes to a stream in turn, and save it once, if that is within the quotas.

        Returns:
            For each change, its outcome or its error. One that fails does not stop the others.
        """
        results: list[Outcome[Model] | Exception] = []

        def edit() -> tuple[bytes | None, tuple[bytes, Model] | None]:
            latest = None
            for change in changes:
                try:
                    done = change.applied_to(latest or self._model_to_change(name, change))
                    latest = latest if done.facts["replayed"] or done.is_dry_run else done.model
                    results.append(done)
                except errors.UnavailableError:
                    raise
                except Exception as error:
                    results.append(error)
            if latest is None:
                return None, None
            data = latest.to_bytes()
            self._before_saving()
            return data, (version_of(data), latest)

        if saved := self.place.edit(name, edit, quotas, any(c.replaces for c in changes)):
            version, model = saved
            loaded = replace(model, backbone=self.backbone, device=self.device, asked_columns=None)
            self.cache.drop(name)
            self._last_saved.put(name, version, loaded)  # just as its file would load
        return results

    def _model_to_change(self, name: str, change: Change) -> Model:
        """Return the stream's model, or a blank one if the change may create or replace it."""
        try:
            return self.version_and_model(name)[1]
        except (NoStreamError, errors.ModelFileError) as error:
            if change.create is None or (
                isinstance(error, errors.ModelFileError) and not change.replaces
            ):
                raise
        return self.blank_model(change.create)

    def blank_model(self, settings: Settings) -> Model:
        """Return the model that a new stream with these settings starts from."""
        model = Model(settings=settings, backbone=self.backbone, device=self.device)
        return replace(model, rules=self.rules).with_asked_columns(self.columns)

    def _require_version(self, name: str) -> bytes:
        """Return a stream's present version. If it does not exist, uncache it and raise."""
        version = self.place.version(name)
        if version is None:
            self._uncache(name)
            raise _no_stream(name)
        return version

    def _uncache(self, name: str) -> None:
        """Drop a stream's predictor and model from memory."""
        self.cache.drop(name)
        self._last_saved.drop(name)

    def _before_saving(self) -> None:
        """Let a subclass act just before a write is committed."""

    def _on_long_wait(self) -> None:
        """Let a subclass give up, by raising, when another writer has kept a stream a second."""


@dataclass(frozen=True)
class Stream(ClassifierMethods):
    """A classifier in a store. Its methods are those of ``Classifier``, except ``fit``.

    One that changes it returns once the change is on disk, and takes ``idempotency_key=``: a retry
    with the same key and arguments counts once. Only ``release`` takes none, and always counts.
    """

    store: Store
    name: str
    request: KeyedRequest | None = None
    """Set only on the copy of a stream through which a call with an idempotency key is made."""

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

    @property
    def path(self) -> Path:
        """Return the path of the stream's file, if its store is a folder."""
        return self.store.path(self.name)

    def info(self) -> dict[str, Any]:
        """Return rows, classes, settings and digest, as ``sumfit info --json`` gives them."""
        return reports.info(self._model())

    def load(self) -> Any:
        """Return a copy in memory, as a ``Classifier`` whose changes are not saved."""
        from sumfit.estimators.classifiers import classifier_for  # the server needs no scikit-learn

        version, model = self.store.version_and_model(self.name)
        path = self.path if isinstance(self.store.place, Folder) else None
        return classifier_for(model.settings, model.rules)._adopt(model, path, version)

    def save(self, path: PathLike, force: bool = False) -> Self:
        """Write a copy of the stream to a file, as ``Classifier.save`` does."""
        self.load().save(path, force)
        return self

    def _model(self) -> Model:
        """Return the model as the store now has it."""
        return self.store.version_and_model(self.name)[1]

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
        return self.store.version_and_predictor(self.name)[1]

    def _change(
        self, operation: Callable[[Model], Outcome[Model]], creates: bool = False
    ) -> dict[str, Any]:
        """Save an operation's model and return its facts. One that ``creates`` may be the first."""
        create = self.store.settings if creates else None
        change = Change(lambda model: warn_of(operation(model)), create, self.request)
        return self.store.update(self.name, change).facts


def _with_idempotency_key(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return a stream's method that also takes ``idempotency_key=``.

    A retry is known by the method's name and by its arguments, in the order of its signature. A
    keyword-only one counts only if it is set, so a method can gain one and still know its retries.
    """
    signature = inspect.signature(method)
    flags = [name for name, p in signature.parameters.items() if p.kind is p.KEYWORD_ONLY]

    @wraps(method)
    def call(self: Stream, *given: Any, idempotency_key: Any = None, **named: Any) -> Any:
        if idempotency_key is None:
            return method(self, *given, **named)
        bound = signature.bind(self, *given, **named)
        bound.apply_defaults()
        for name, value in bound.arguments.items():  # hashing must not use an iterator up
            bound.arguments[name] = list(value) if isinstance(value, Iterator) else value
        _, *arguments = bound.arguments.items()
        values = (
            value.digest() if isinstance(value, ClassifierMethods) else value
            for name, value in arguments
            if name not in flags or not (value is None or value is False)
        )
        request = KeyedRequest(str(idempotency_key), content_hash([method.__name__, *values]))
        keyed = replace(self, request=request)
        result = method(keyed, *bound.args[1:], **bound.kwargs)
        return self if result is keyed else result

    return call


for _name, _operation in OPERATIONS.items():
    if WRITES in _operation.access and hasattr(Stream, _method := _operation.method or _name):
        setattr(Stream, _method, _with_idempotency_key(getattr(Stream, _method)))


def _no_stream(name: str) -> NoStreamError:
    """Return the error for a stream that does not exist."""
    return NoStreamError(f"There is no stream {quoted(name)}. It is created by learning.")
