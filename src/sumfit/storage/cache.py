"""What has been worked out from models' files, kept while each file stays the same."""

from collections import OrderedDict
from sys import getsizeof
from threading import Lock
from typing import Any, Generic, TypeVar

import numpy as np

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
        with self._lock:
            if name in self._entries:
                self._entries.move_to_end(name)
            found = self._entries.get(name) or self._oversized.get(name)
            return found[1] if found and found[0] == version else None

    def put(self, name: str, version: bytes, value: T) -> None:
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
        with self._lock:
            self._pop(name)

    def _pop(self, name: str) -> None:
        self._oversized.pop(name, None)
        if name in self._entries:
            self.nbytes -= self._entries.pop(name)[2]


def _bytes_in(value: Any) -> int:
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
