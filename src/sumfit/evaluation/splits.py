"""A study's training and test rows: read and embedded once for all its methods."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from sumfit.data.examples import Embedder, Examples
from sumfit.data.labels import label_array, labelled
from sumfit.encoders.encoder import Encoder
from sumfit.errors import SumfitError
from sumfit.linalg import Array, dense
from sumfit.pareto.basis import Basis
from sumfit.pareto.model import check_size


class Splits:
    """The training rows and the test rows, each as one batch, and the ``embeddings`` of both.

    They are embedded at once, unless the encoder is to ``adapt``. Then it sees the training rows of
    each run's first task and no others, and all the rows are embedded again for that run. A
    ``basis`` is likewise fitted on the first task, and then applied to all the embeddings.
    """

    def __init__(
        self,
        splits: Iterable[Iterable[Examples]],
        embedder: Embedder,
        adapt: bool = False,
        basis: Any = None,
    ) -> None:
        self._backbone, self._device = embedder.backbone, embedder.device
        self._adapts, self._basis, self._adapted_on = adapt, basis, np.zeros(0, int)
        self.basis_name = Basis.name_of(basis)
        self.adaptations: list[dict[str, Any]] = []
        self.train, self.test = joined_splits(splits, _check_adaptable if adapt else embedder)
        self.encoder, self._embeddings = self.train.encoder, list[Array]()
        for x in () if adapt else (self.train.inputs, self.test.inputs):
            self._embeddings.append(dense(x, np.result_type(x.dtype, np.float32)))

    @property
    def answers(self) -> list[Array]:
        """The labels of each split or, in a regression, its targets as columns."""
        if self.train.labels is None:
            return [_targets_of(self.train), _targets_of(self.test)]
        return [label_array(rows.labels or []) for rows in (self.train, self.test)]

    def features(self, first_task: Array) -> list[Array]:
        """Return each split's features, for a run that starts with the rows at these positions."""
        if self._adapts and not np.array_equal(first_task, self._adapted_on):
            self._adapt(first_task)
        if self._basis is None:
            return self._embeddings
        basis = Basis.of(self._basis, self._embeddings[0][first_task].astype(float), None)
        return [basis(x.astype(float)) for x in self._embeddings]

    def _adapt(self, first_task: Array) -> None:
        """Train the encoder on the rows at these positions, and embed all the rows again."""
        from sumfit.adapting import adapt_encoder, embed_with_progress

        with TemporaryDirectory() as folder:
            how: dict[str, Any] = {"backbone": self._backbone, "device": self._device}
            first = self.train.take(first_task)
            try:
                report, _ = adapt_encoder([first], Path(folder), stops_early=False, **how)
            except SumfitError as error:
                raise SumfitError(
                    f"Cannot adapt on the first task, whose classes base= (--base) sets. {error}"
                ) from None
            self.adaptations.append(report)
            self.encoder = encoder = Encoder.of(folder, first.kind, self._device)
            both = self.train, self.test
            self._embeddings = [embed_with_progress(encoder, rows, self._device) for rows in both]
        self._adapted_on = first_task


def joined_splits(
    splits: Iterable[Iterable[Examples]], prepare: Callable[[Examples], Examples]
) -> Iterator[Examples]:
    """Yield each split as one batch after ``prepare``, with labels of the first label's type."""
    first_label: list[Any] = []
    for batches in splits:
        parts = []
        for batch in filter(len, batches):
            is_regression = batch.labels is None and batch.values is not None
            parts.append(prepare(batch if is_regression else labelled(batch, first_label)))
            first_label = first_label or (parts[-1].labels or [])[:1]
        if not parts:
            raise SumfitError("The training or test data has no rows. Give some.")
        yield Examples.joined(parts)


def _targets_of(rows: Examples) -> Array:
    """Return a regression's targets as columns. Raise unless each row has its finite numbers."""
    if np.shape(rows.values)[:1] != (len(rows),):
        raise SumfitError(f"There are {len(rows):,} inputs. Give as many rows of targets.")
    targets = np.reshape(rows.values, (len(rows), -1)).astype(float)
    check_size(targets, rows, "target")
    return targets


def _check_adaptable(batch: Examples) -> Examples:
    """Return the batch, or raise unless it is texts or images with no other columns."""
    from sumfit.adapting import check_adaptable

    batch.check_no_cells()
    return check_adaptable(batch)
