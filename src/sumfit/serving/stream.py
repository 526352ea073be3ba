"""One stream of a store, with the calls of a ``Classifier``."""

from collections.abc import Iterator
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy import sparse

from sumfit.learners.answering import Answering
from sumfit.learners.answers import Answers
from sumfit.learners.estimator import StreamEstimator
from sumfit.learners.facts import facts
from sumfit.learners.inputs import examples_of
from sumfit.learners.loading import estimator_for, estimator_of
from sumfit.learners.model import Model
from sumfit.serving.store import Store

_CREATING = {"partial_fit", "merge"}
_CHANGING = _CREATING | {
    *("forget", "subtract", "shrink", "correct", "undo_correction", "calibrate", "set_prior"),
    *("rename_label", "merge_labels", "retire_label"),
}
_READING = {"classes_", "class_count_", "width_", "digest", "score", "save", "export"}


class Stream(Answering):
    """A call that changes it returns once the change is on disk, and takes ``idempotency_key=``."""

    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name

    @property
    def path(self) -> Path:
        return self.store.path(self.name)

    def load(self) -> StreamEstimator:
        """A copy in memory, whose changes are not saved."""
        return estimator_of(self.store.model(self.name))

    def info(self) -> dict[str, Any]:
        return facts(self.store.model(self.name))

    def __getattr__(self, call: str) -> Any:
        if call in _CHANGING:
            return partial(self._change, call)
        if call in _READING:
            return getattr(self.load(), call)
        raise AttributeError(f"A stream has no {call!r}. Its load() gives a whole Classifier.")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_CHANGING, *_READING]

    def _answers(self, X: Any) -> Answers:
        predictor = self.store.predictor(self.name)
        return predictor.answers(examples_of(X, predictor.reads))

    def _change(
        self, call: str, *given: Any, idempotency_key: str | int | None = None, **named: Any
    ) -> Self:
        store = self.store
        given = tuple(map(_settled, given))

        def change(model: Model) -> Model:
            if model.summary:
                estimator = estimator_of(model)
            else:
                estimator = estimator_for(model.settings)
                estimator.set_params(backbone=store.backbone, device=store.device)
            return getattr(estimator, call)(*given, **named).model_

        create = store.settings if call in _CREATING else None
        key = None if idempotency_key is None else str(idempotency_key)
        request = b"" if key is None else _content([call, given, sorted(named.items())])
        store.update(self.name, change, create, key, request)
        return self


def _settled(argument: Any) -> Any:
    if isinstance(argument, Stream):
        return argument.load()
    return list(argument) if isinstance(argument, Iterator) else argument


def _content(value: Any) -> bytes:
    """A hash of an argument that is the same in any process, and for a list or an array of it."""
    if isinstance(value, StreamEstimator):
        value = value.digest()
    if sparse.issparse(value):
        entries = sparse.coo_array(value)
        value = [entries.row, entries.col, entries.data]
    elif hasattr(value, "__array__") and not isinstance(value, np.generic):
        value = np.asarray(value).tolist()
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple):
        return sha256(b"".join(map(_content, value))).digest()
    return sha256(ascii(str(value)).encode()).digest()
