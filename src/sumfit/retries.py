"""Telling a retry of a write from another write, by its idempotency key and its content."""

import pickle
from collections.abc import Mapping, Set
from datetime import date
from hashlib import sha256
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from sumfit.data.arguments import column_names
from sumfit.encoders.kinds import IMAGE
from sumfit.errors import (
    KeyReusedError,
    quoted,
)
from sumfit.estimators.methods import ClassifierMethods
from sumfit.model.model import Model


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


def content_hash(value: Any) -> bytes:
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
        return sha256(b"".join(map(content_hash, value))).digest()
    if isinstance(value, str | bytes | int | float | PurePath | date | None):
        return sha256(ascii(str(value)).encode()).digest()
    return sha256(pickle.dumps(value)).digest()  # whatever a user's own backbone takes
