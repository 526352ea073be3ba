"""What depends on a model's history. It is saved with the sums, and left out of the digest."""

import bz2
import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.budget import format_size
from sumfit.errors import SumfitError
from sumfit.storage.format import canonical

_MOST_TEXT = 2**26


@dataclass(frozen=True)
class Annex:
    columns: dict[str, Any] = field(default_factory=dict)
    """Column names by role, as in ``Examples``."""

    def array(self) -> Array:
        present = {name: value for name, value in asdict(self).items() if value}
        return np.frombuffer(bz2.compress(canonical(present).encode(), 1), np.uint8)

    @classmethod
    def from_array(cls, array: Array) -> Self:
        return cls(**json.loads(bz2.BZ2Decompressor().decompress(array.tobytes(), _MOST_TEXT)))

    def within(self, share: int) -> Self:
        size = self.array().nbytes
        if size > share:
            raise SumfitError(
                f"The column names take {format_size(size)}, and this budget keeps "
                f"{format_size(share)} for them. Shorten or drop the names, or raise the budget."
            )
        return self
