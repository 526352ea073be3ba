"""The work that callers in one process share: a cache for readers, and a queue for writers."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from sys import getsizeof
from threading import Lock
from typing import Any, Generic, TypeVar

import numpy as np

from sumfit.errors import UnavailableError

T = TypeVar("T")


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
