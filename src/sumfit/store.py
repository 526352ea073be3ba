"""Many named classifiers, which any number of threads and processes may share."""

import inspect
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, is_dataclass, replace
from datetime import date
from functools import wraps
from hashlib import sha256
from pathlib import Path, PurePath
from sys import getsizeof
from threading import Lock
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from sumfit.core.budget import parse_size
from sumfit.core.forms import Settings
from sumfit.errors import KeyReusedError, NoStreamError, SumfitError, quoted
from sumfit.estimators.methods import ClassifierMethods, warn_of
from sumfit.inputs.arguments import column_names
from sumfit.inputs.columns import Asked, checked_request
from sumfit.inputs.encoder import BackboneSpec, Encoder
from sumfit.inputs.kinds import IMAGE
from sumfit.model import ageing, facts, learning
from sumfit.model.answers import Predictor
from sumfit.model.model import Model
from sumfit.model.rules import TaskRules
from sumfit.model.shell import Outcome
from sumfit.storage.format import header_of, reporting_damage, version_of
from sumfit.storage.places import Folder, PathLike, Place, file_name

Operation = Callable[[Model], Outcome[Model]]


class KeyedRequest(NamedTuple):
    """A write's idempotency key, and bytes that are the same for any retry of it."""

    key: str
    content: bytes

    def digest(self) -> str:
        """64 bits of the key, and 32 that tell a retry from another request under the same key."""
        salt = self.key.encode(errors="surrogatepass")
        return sha256(salt).hexdigest()[:16] + sha256(salt + self.content).hexdigest()[:8]

    def is_retry(self, model: Model) -> bool:
        """Refuses a key that the model has seen with another request."""
        digest = self.digest()
        if digest not in model.annex.keys and any(digest[:16] == k[:16] for k in model.annex.keys):
            raise KeyReusedError(
                f"The idempotency key {quoted(self.key)} was used for another request. "
                "Retry with the same request, and give each new write a new key."
            )
        return digest in model.annex.keys


class Store:
    """``store["acme"]`` is a classifier that is saved after every change.

    Args:
        path: The folder, which is created if need be. Each stream is an ordinary model file in it.
        backbone, device: As in ``Classifier``.
        budget, memory, seed, columns, keep, half_life, period: As in ``Classifier``, for new
            streams.
        cache: The most memory that solved readouts may take. Other streams take none.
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
        self.cache = PredictorCache(parse_size(cache))
        folder = Folder(path)
        self.folder = folder.root
        self._place: Place = folder

    def __getitem__(self, name: str) -> "Stream":
        """The stream of this name. It comes to exist when it first learns."""
        file_name(name)
        return Stream(self, name)

    def __delitem__(self, name: str) -> None:
        self.delete(name)

    def __contains__(self, name: str) -> bool:
        try:
            return self._place.version(name) is not None
        except SumfitError:
            return False

    def __iter__(self) -> Iterator[str]:
        return iter(self._place.names())

    def __len__(self) -> int:
        return len(self._place.names())

    def path(self, name: str) -> Path:
        """The file of the stream of this ``name``."""
        return self.folder / file_name(name)

    def delete(self, name: str) -> None:
        """Remove the stream of this ``name``, and any draft of it that a crash left."""
        self.cache.drop(name)
        if not self._place.delete(name):
            raise _no_stream(name)

    def read(self, name: str) -> bytes:
        """The model file of the stream of this ``name``."""
        data = self._place.read(name)
        if data is None:
            raise _no_stream(name)
        return data

    def model(self, name: str, data: bytes | None = None) -> Model:
        """The stream of this ``name`` as it is now, or as ``data`` that was just read has it."""
        data = self.read(name) if data is None else data
        model = Model.from_bytes(data, name, self.device)
        if cached := self.cache.get(name, version_of(data)):  # which saves a solve
            model = model.with_readout(cached.readout)
        return model.with_backbone(self.backbone) if model.encoder else model

    def encoder(self, name: str) -> Encoder | None:
        """The encoder of the stream of this ``name``, without the cost of opening its sums."""
        with reporting_damage(name):
            return Encoder.from_record(header_of(self.read(name), name)["fields"]["encoder"])

    def cached(self, name: str) -> Predictor | None:
        """The predictor of the stream of this ``name``, if it is at hand and up to date."""
        version = self._place.version(name)
        if version is None:
            self.cache.drop(name)
            raise _no_stream(name)
        return self.cache.get(name, version)

    def predictor(self, name: str) -> Predictor:
        """The predictor of the stream of this ``name``, solved now unless it is cached."""
        predictor = self.cached(name)
        if predictor is None:
            data = self.read(name)
            predictor = Predictor.of(self.model(name, data)).without_cache()
            self.cache.put(name, version_of(data), predictor)
        return predictor

    def info(self, name: str) -> dict[str, Any]:
        """The facts of the stream of this ``name``."""
        return facts.info(self.model(name))

    def update(
        self, name: str, operation: Operation, create: Settings | None, request: KeyedRequest | None
    ) -> Outcome[Model]:
        """Apply an operation to a stream and save it, with other writers kept out meanwhile.

        Args:
            name: The stream.
            operation: The change.
            create: The settings to start the stream with, if it may be new.
            request: Makes a retry count once. It is saved in the same file as the change, so the
                two survive or fail together.

        Returns:
            The outcome, with the fact ``replayed``. That is a retry's only fact.
        """

        def change() -> tuple[bytes | None, Outcome[Model]]:
            if create and name not in self:
                model = Model(settings=create, backbone=self.backbone, device=self.device)
                model = replace(model, rules=self.rules).with_asked_columns(self.columns)
            else:
                model = self.model(name)
            if request and request.is_retry(model):
                return None, Outcome(model, {"replayed": True})
            if request:
                keys = (*model.annex.keys, request.digest())
                model = replace(model, annex=replace(model.annex, keys=keys))
            done = operation(model)
            self.cache.drop(name)
            return done.model.to_bytes(), replace(done, facts=done.facts | {"replayed": False})

        return self._place.edit(name, change)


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
        request = KeyedRequest(str(idempotency_key), _content([method.__name__, *values]))
        keyed = replace(self, request=request)
        result = method(keyed, *values)
        return self if result is keyed else result

    return call


@dataclass(frozen=True)
class Stream(ClassifierMethods):
    """A classifier in a store. Its methods are those of ``Classifier``, except ``fit``.

    One that changes it returns once the change is on disk, and takes ``idempotency_key=``: a retry
    with the same key and arguments counts once.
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

    def set_params(self, **rules: Any) -> Self:
        """Change the stream's ``keep``, ``half_life`` or ``period``. None removes one."""
        if unknown := rules.keys() - TaskRules().record().keys():
            raise SumfitError(
                f"A stream's {min(unknown)} cannot be set. Give keep, half_life or period."
            )
        self._change(lambda m: ageing.set_rules(m, TaskRules.of(**m.rules.record() | rules)))
        return self

    @property
    def path(self) -> Path:
        return self.store.path(self.name)

    def info(self) -> dict[str, Any]:
        """Rows, classes, settings and digest, as ``sumfit info --json`` gives them."""
        return self.store.info(self.name)

    def load(self) -> Any:
        """A copy in memory, as a ``Classifier`` whose changes are not saved."""
        from sumfit.estimators.classifiers import classifier_for  # the server needs no scikit-learn

        data = self.store.read(self.name)
        model = self.store.model(self.name, data)
        return classifier_for(model.settings, model.rules)._adopt(model, self.path, data)

    def save(self, path: PathLike, force: bool = False) -> Self:
        """Write a copy of the stream to a file, as ``Classifier.save`` does."""
        self.load().save(path, force)
        return self

    def _model(self) -> Model:
        return self.store.model(self.name)

    def _predictor(self) -> Predictor:
        return self.store.predictor(self.name)

    def _change(self, operation: Operation, creates: bool = False) -> dict[str, Any]:
        create = self.store.settings if creates else None
        return self.store.update(
            self.name, lambda m: warn_of(operation(m)), create, self.request
        ).facts


class PredictorCache:
    """Each is kept with the version of its file, and is a miss for any other."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self.nbytes = most_bytes, 0
        self._entries: OrderedDict[str, tuple[bytes, Predictor, int]] = OrderedDict()
        self._lock = Lock()

    def get(self, name: str, version: bytes) -> Predictor | None:
        with self._lock:
            if name not in self._entries or self._entries[name][0] != version:
                return None
            self._entries.move_to_end(name)
            return self._entries[name][1]

    def put(self, name: str, version: bytes, predictor: Predictor) -> None:
        size = _bytes_in(predictor) + len(version)
        with self._lock:
            self._pop(name)
            if size <= self.most_bytes:
                self._entries[name] = version, predictor, size
                self.nbytes += size
            while self.nbytes > self.most_bytes:
                self._pop(next(iter(self._entries)))

    def drop(self, name: str) -> None:
        with self._lock:
            self._pop(name)

    def _pop(self, name: str) -> None:
        if name in self._entries:
            self.nbytes -= self._entries.pop(name)[2]


def _bytes_in(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    value = vars(value) if is_dataclass(value) else value
    parts = value.values() if isinstance(value, dict) else value
    return getsizeof(value) + (
        sum(map(_bytes_in, parts)) if isinstance(value, dict | list | tuple) else 0
    )


def _no_stream(name: str) -> NoStreamError:
    return NoStreamError(f"There is no stream {quoted(name)}. It is created by learning.")


def _content(value: Any) -> bytes:
    """A hash of an argument that is the same in any process, and for a list or an array of it."""
    if isinstance(value, ClassifierMethods):
        value = value.digest()
    elif sparse.issparse(value):
        entries = sparse.coo_array(value)
        value = [entries.row, entries.col, entries.data]
    elif IMAGE.is_decoded(value):
        value = [value.mode, value.getpalette(), np.asarray(value)]
    elif isinstance(value, Mapping | Set):
        value = sorted(value.items() if isinstance(value, Mapping) else value, key=str)
    elif hasattr(value, "__array__"):
        array, names = np.asarray(value), column_names(value)
        value = list(array) if array.ndim > 2 else array.tolist()
        value = [names, value] if names else value
    if isinstance(value, list | tuple):
        if all(isinstance(item, int | float | np.number) for item in value):
            return sha256(np.array(value, float).data).digest()
        return sha256(b"".join(map(_content, value))).digest()
    if isinstance(value, str | bytes | int | float | PurePath | date | None):
        return sha256(ascii(str(value)).encode()).digest()
    return sha256(pickle.dumps(value)).digest()  # whatever a user's own backbone takes
