"""One stream of a store, with the calls of a ``Classifier``."""

from functools import partial
from pathlib import Path
from typing import Any, Self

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
        self, call: str, *given: Any, idempotency_key: str | None = None, **named: Any
    ) -> Self:
        store = self.store
        given = tuple(value.load() if isinstance(value, Stream) else value for value in given)

        def change(model: Model) -> Model:
            if model.summary:
                estimator = estimator_of(model)
            else:
                estimator = estimator_for(model.settings)
                estimator.set_params(backbone=store.backbone, device=store.device)
            return getattr(estimator, call)(*given, **named).model_

        create = store.settings if call in _CREATING else None
        store.update(self.name, change, create, idempotency_key, call.encode())
        return self
