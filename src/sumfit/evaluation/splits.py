"""A study's training and test rows, through one encoder or one adapted on each first task."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from sumfit.adaptation.adapting import adapt_encoder, check_adaptable, embedded
from sumfit.core.arrays import Array, dense
from sumfit.data.examples import Embedder, Examples
from sumfit.data.labels import labelled
from sumfit.encoders.encoder import BackboneSpec, Encoder
from sumfit.errors import SumfitError


@dataclass(frozen=True, eq=False)
class Rows:
    """Embedded and labelled rows, held in memory."""

    x: Array
    y: list[Any]
    tasks: list[Any] | None


class Splits:
    """The training rows and the test rows, embedded once."""

    def __init__(
        self, *splits: Iterable[Examples], backbone: BackboneSpec | None, device: str | None
    ) -> None:
        embed = Embedder(backbone, device)
        self.rows = [_rows(parts, _stacked(parts)) for parts in _labelled(splits, embed)]
        self.adaptations: list[dict[str, Any]] = []

    def after_first_task(self, rows: Array) -> list[Rows]:
        """For a run that begins with the training rows at these positions."""
        return self.rows


class AdaptedSplits(Splits):
    """The encoder sees the first task's training rows, and no others."""

    def __init__(
        self, *splits: Iterable[Examples], backbone: BackboneSpec | None, device: str | None
    ) -> None:
        def checked(batch: Examples) -> Examples:
            batch.check_no_cells()
            return check_adaptable(batch)

        self._inputs = [Examples.joined(parts) for parts in _labelled(splits, checked)]
        self.rows = [_rows([own], np.zeros((len(own), 0))) for own in self._inputs]
        self.adaptations = []
        self._backbone, self._device, self._first = backbone, device, np.zeros(0, int)

    def after_first_task(self, rows: Array) -> list[Rows]:
        if np.array_equal(rows, self._first):
            return self.rows
        with TemporaryDirectory() as folder:
            how: dict[str, Any] = {"backbone": self._backbone, "device": self._device}
            first = [self._inputs[0].picked(rows)]
            try:
                report, _ = adapt_encoder(first, Path(folder), stops_early=False, **how)
            except SumfitError as error:
                raise SumfitError(
                    f"Cannot adapt on the first task, whose classes base= (--base) sets. {error}"
                ) from None
            self.adaptations.append(report)
            encoder = Encoder.of(folder, first[0].kind, self._device)
            self.rows = [_rows([own], embedded(encoder, own, self._device)) for own in self._inputs]
        self._first = rows
        return self.rows


def _labelled(
    splits: Sequence[Iterable[Examples]], prepare: Callable[[Examples], Examples]
) -> Iterator[list[Examples]]:
    """Each split's batches, all with one type of label."""
    known: tuple[Any, ...] = ()
    for parts in splits:
        done = []
        for part in filter(len, parts):
            done.append(prepare(labelled(part, known)))
            known = known or tuple((done[-1].labels or [])[:1])
        if not done:
            raise SumfitError("The training or test data has no rows. Give some.")
        yield done


def _stacked(parts: list[Examples]) -> Array:
    return np.concatenate([dense(p.inputs, np.result_type(p.inputs.dtype, "f4")) for p in parts])


def _rows(parts: list[Examples], x: Array) -> Rows:
    tasks = [task for part in parts for task in part.tasks or []]
    return Rows(x, [label for part in parts for label in part.labels or []], tasks or None)
