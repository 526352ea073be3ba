"""What the two forms for tables have in common. Their rows are cells, as in ``core.cells``."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from sumfit.core.arrays import Array, Matrix, dense
from sumfit.core.cells import Sample
from sumfit.core.summary import Summary
from sumfit.errors import whole_number
from sumfit.limits import MAX_TABLE_COLUMNS


class TableForm(Summary):
    method: ClassVar[str | None] = None
    default_prior = "observed"
    can_multilabel = tests_itself = takes_cells = keeps_tasks = True

    @classmethod
    @abstractmethod
    def for_table(cls, sample: Sample, options: Mapping[str, Any], room: int | None) -> Self:
        """A summary of no rows, for a table with rows like those of the ``sample``."""

    @classmethod
    def empty(cls, dim: int, options: Mapping[str, Any], room: int | None) -> Self:
        return cls.for_table(Sample(np.zeros((1, dim)), np.zeros(1, int)), options, room)

    @staticmethod
    def saved_dim(fields: Mapping[str, Any]) -> int:
        return whole_number("number of columns", fields["dim"], 1, MAX_TABLE_COLUMNS)

    def prepare(self, x: Matrix) -> tuple[Matrix, Array]:
        cells = dense(x)
        return Summary.prepare(self, np.where(np.isnan(cells), np.nan, cells))  # one NaN for all
