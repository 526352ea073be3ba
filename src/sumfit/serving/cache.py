"""The most recently used predictors, up to a number of bytes."""

from collections import OrderedDict
from dataclasses import is_dataclass
from sys import getsizeof
from threading import Lock
from typing import Any

import numpy as np

from sumfit.learners.answers import Predictor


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
