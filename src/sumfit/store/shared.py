"""Reading and changing a store's models: a cache for readers, and a queue for writers.

A write is a ``Change``. It waits in its stream's ``SaveQueue``, and ``apply`` then makes it, with
any that waited beside it, under the lock of the place where the stream's bytes are kept.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from sys import getsizeof
from threading import Lock
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from sumfit import errors
from sumfit.data.columns import Asked, require_valid_columns
from sumfit.encoders.encoder import BackboneSpec
from sumfit.errors import (
    BudgetError,
    NoStreamError,
    SumfitError,
    UnavailableError,
    format_size,
    parse_size,
    quoted,
)
from sumfit.model import Outcome
from sumfit.model.answers import Predictor
from sumfit.model.model import Model
from sumfit.model.tasks import TaskRules
from sumfit.operations import AnyModel, any_model_from
from sumfit.pareto.answers import ParetoPredictor
from sumfit.pareto.model import ParetoModel, ParetoSettings
from sumfit.storage import place_at
from sumfit.storage.format import decode, version_of
from sumfit.storage.places import Folder, PathLike, Quota, check_stream_name
from sumfit.sums import Settings

T = TypeVar("T")

AnyPredictor: TypeAlias = Predictor | ParetoPredictor


class VersionedCache(Generic[T]):
    """The most recently used values, by name. Each is a miss for any version but its own.

    The latest one that is larger than the whole cache is kept beside it, and pushes no other out.
    """

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self.nbytes = most_bytes, 0
        self._entries: OrderedDict[str, tuple[bytes, T, int]] = OrderedDict()
        self._oversized: dict[str, tuple[bytes, T, int]] = {}
        self._lock = Lock()

    def get(self, name: str, version: bytes) -> T | None:
        """Return the value that is kept for this name and version, or None."""
        with self._lock:
            if name in self._entries:
                self._entries.move_to_end(name)
            found = self._entries.get(name) or self._oversized.get(name)
            return found[1] if found and found[0] == version else None

    def put(self, name: str, version: bytes, value: T) -> None:
        """Keep a value in place of any of this name, and drop the oldest until all fit."""
        size = _bytes_in(value) + len(version)
        with self._lock:
            self._pop(name)
            if size > self.most_bytes:
                self._oversized = {name: (version, value, size)} if self.most_bytes else {}
                return
            self._entries[name] = version, value, size
            self.nbytes += size
            while self.nbytes > self.most_bytes:
                self._pop(next(iter(self._entries)))

    def drop(self, name: str) -> None:
        """Remove any value of this name."""
        with self._lock:
            self._pop(name)

    def _pop(self, name: str) -> None:
        """Remove any value of this name, for a caller that holds the lock."""
        self._oversized.pop(name, None)
        if name in self._entries:
            self.nbytes -= self._entries.pop(name)[2]


def _bytes_in(value: Any) -> int:
    """Return roughly the memory that a value takes, with the arrays and containers inside it."""
    total, seen, waiting = 0, set[int](), [value]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, np.ndarray):
            total += value.nbytes * (6 if value.dtype == object else 1)  # with Python's integers
            continue
        value = vars(value) if hasattr(value, "__dataclass_fields__") else value
        total += getsizeof(value)
        if isinstance(value, dict | list | tuple):
            waiting += value.values() if isinstance(value, dict) else value
    return total


class Ticket(Generic[T]):
    """A write in a ``SaveQueue``. Whoever saves it, unless interrupted, sets its ``result``."""

    def __init__(self, write: T) -> None:
        self.write = write
        self.result: Any = UnavailableError(
            "The save was interrupted. Retry with an idempotency key."
        )


class SaveQueue(Generic[T]):
    """The writes that wait for one stream, in order. Those that wait together share a save.

    A writer joins the queue, waits for the ``turn``, and then saves the batches up to its own
    write. There are none if an earlier holder of the turn has saved that already.

    Args:
        turn: A lock of the writers' kind: for threads in a ``Store``, and for tasks in a server.
        can_share: Says whether a batch of tickets can take one more.
    """

    def __init__(
        self, turn: Any, can_share: Callable[[list[Ticket[T]], Ticket[T]], bool] = lambda *_: True
    ) -> None:
        self.turn, self._can_share = turn, can_share
        self._waiting: list[Ticket[T]] = []
        self._lock = Lock()

    @contextmanager
    def joined(self, write: T) -> Iterator[Ticket[T]]:
        """Queue a write and give its ticket. Withdraw it if its writer leaves while it waits."""
        with self._lock:
            self._waiting.append(ticket := Ticket(write))
        try:
            yield ticket
        finally:
            with self._lock:
                if ticket in self._waiting:
                    self._waiting.remove(ticket)

    def batches_up_to(self, ticket: Ticket[T]) -> Iterator[list[Ticket[T]]]:
        """Take batches from the front of the queue, one for each save, until this ticket is out."""
        while ticket in self._waiting:
            with self._lock:
                batch = [self._waiting.pop(0)]
                while self._waiting and self._can_share(batch, self._waiting[0]):
                    batch.append(self._waiting.pop(0))
            yield batch


class KeyedRequest(NamedTuple):
    """A write's idempotency key, and bytes that are the same for any retry of it."""

    key: str
    content: bytes

    def digest(self) -> str:
        """Return what a model saves: 64 bits for the key, and 32 for the request under it."""
        salt = self.key.encode(errors="surrogatepass")
        return sha256(salt).hexdigest()[:16] + sha256(salt + self.content).hexdigest()[:8]

    def check_is_retry(self, model: AnyModel) -> bool:
        """Return whether the model has had this request. Raise if its key came with another."""
        digest = self.digest()
        is_key_used = any(digest[:16] == saved[:16] for saved in model.keys)
        if is_key_used and digest not in model.keys:
            raise errors.KeyReusedError(
                f"The idempotency key {quoted(self.key)} was used for another request. "
                "Retry with the same request, and give each new write a new key."
            )
        return digest in model.keys


class Change(NamedTuple):
    """One write to a stream."""

    operation: Callable[[Any], Outcome[Any]]
    create: Settings | ParetoSettings | None = None
    """The settings to start the stream with, if it may be new."""
    request: KeyedRequest | None = None
    """Makes a retry count once. It is saved in the model, so the two survive or fail together."""
    replaces: bool = False
    """Whether the operation has no use for the old model, which may then even be damaged."""

    def applied_to(self, model: AnyModel) -> Outcome[Any]:
        """Return the operation's outcome, with the fact ``replayed``. A retry changes nothing."""
        if self.request:
            if self.request.check_is_retry(model):
                return Outcome(model, {"replayed": True})
            model = model.with_keys((*model.keys, self.request.digest()))
        done = self.operation(model)
        return replace(done, facts=done.facts | {"replayed": False})


class SharedModels:
    """The models in one place, with caches of those in use. ``Store`` has the arguments."""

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
        self.cache = VersionedCache[AnyPredictor](parse_size(cache))
        self._last_saved = VersionedCache[AnyModel](parse_size(cache) // 2)
        self.place = place_at(path, self._on_long_wait)
        self._queues = WeakValueDictionary[str, SaveQueue[Change]]()
        self._queues_lock = Lock()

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

    def version_and_model(self, name: str) -> tuple[bytes, AnyModel]:
        """Return a stream's present version and model, with its readout if that is cached."""
        version = self._require_version(name)
        model = self._last_saved.get(name, version)
        if model is None:
            data = self.read(name)
            version, model = version_of(data), any_model_from(decode(data, name), name, self.device)
            model = model.with_backbone(self.backbone) if model.encoder else model
        # With an adapted encoder, a predictor has a corrected readout and not the model's own.
        if isinstance(model, Model) and not (model.has_readout or model.adaptation):
            found = self.cache.get(name, version)
            model = model.with_readout(found.readout) if isinstance(found, Predictor) else model
        return version, model

    def cached(self, name: str) -> AnyPredictor | None:
        """Return a stream's predictor if it is cached and up to date, without ever solving."""
        return self.cache.get(name, self._require_version(name))

    def version_and_predictor(self, name: str) -> tuple[bytes, AnyPredictor]:
        """Return a stream's present version and predictor. Solve and cache that if need be."""
        version = self._require_version(name)
        predictor = self.cache.get(name, version)
        if predictor is None:
            version, model = self.version_and_model(name)
            if isinstance(model, Model):
                predictor = Predictor.of(model).without_cache()
            else:
                predictor = ParetoPredictor.of(model)
            self.cache.put(name, version, predictor)
            if self._last_saved.get(name, version) is model:
                self._last_saved.put(name, version, model)  # to count the bytes of its readout
        return version, predictor

    def update(self, name: str, change: Change) -> Outcome[Any]:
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
    ) -> list[Outcome[Any] | Exception]:
        """Make changes to a stream in turn, and save it once, if that is within the quotas.

        Returns:
            For each change, its outcome or its error. One that fails does not stop the others.
        """
        results: list[Outcome[Any] | Exception] = []

        def edit() -> tuple[bytes | None, tuple[bytes, AnyModel] | None]:
            latest: AnyModel | None = None
            for change in changes:
                try:
                    before = latest or self._model_to_change(name, change)
                    done = change.applied_to(before)
                    self._check_growth(before, done.model)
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

    def _model_to_change(self, name: str, change: Change) -> AnyModel:
        """Return the stream's model, or a blank one if the change may create or replace it."""
        try:
            return self.version_and_model(name)[1]
        except (NoStreamError, errors.ModelFileError) as error:
            if change.create is None or (
                isinstance(error, errors.ModelFileError) and not change.replaces
            ):
                raise
        return self.blank_model(change.create)

    def blank_model(self, settings: Settings | ParetoSettings) -> Any:
        """Return the model that a new stream with these settings starts from."""
        runtime: dict[str, Any] = {"backbone": self.backbone, "device": self.device}
        if isinstance(settings, ParetoSettings):
            return ParetoModel(settings=settings, **runtime).with_asked_columns(self.columns)
        model = Model(settings=settings, rules=self.rules, **runtime)
        return model.with_asked_columns(self.columns)

    def _check_growth(self, before: AnyModel, after: AnyModel) -> None:
        """Raise if a Pareto model, which has no budget of its own, has grown past the store's."""
        if isinstance(after, ParetoModel) and (budget := self.settings.budget):
            former = before.nbytes if isinstance(before, ParetoModel) else 0
            if after.nbytes > max(budget, former):
                raise BudgetError(
                    f"The stream would take {format_size(after.nbytes)}, and the budget is "
                    f"{format_size(budget)}. Remove a task, learn rows with no task, which share "
                    "one summary, or use fewer features or a larger budget."
                )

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


def _no_stream(name: str) -> NoStreamError:
    """Return the error for a stream that does not exist."""
    return NoStreamError(f"There is no stream {quoted(name)}. It is created by learning.")
