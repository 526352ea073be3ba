"""Telling English texts from others, so that a model has an encoder that can read them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from sumfit.core.arrays import random_words
from sumfit.inputs.texts import Text, fields_of

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

SAMPLED_TEXTS, SAMPLED_CHARS = 256, 1000
SURE_BYTES = 60
"""In less text than this, a name or a job title can pass for another language."""


@dataclass
class Languages:
    """Counts over a sample of each batch. A text that is too short to tell has none."""

    texts: int = 0
    english: int = 0
    others: Counter[str] = field(default_factory=Counter)
    other_bytes: int = 0

    def add(self, items: Sequence[Text]) -> Self:
        import pycld2

        # At random, since a stride could keep step with a file whose languages take turns.
        for row in np.argsort(random_words(0, "languages", len(items)))[:SAMPLED_TEXTS].tolist():
            text = " ".join(own[:SAMPLED_CHARS] for own in fields_of(items[row]))
            text = "".join(char if char.isprintable() else " " for char in text)
            sure, _, ranked = pycld2.detect(text, isPlainText=True, bestEffort=not text.isascii())
            name, code = ranked[0][:2]
            self.texts, self.english = self.texts + 1, self.english + (code == "en")
            if sure and code not in ("en", "un") and not code.startswith(("xx", "zz")):
                self.others[name.title()] += 1
                self.other_bytes += len(text.encode())
        return self

    @property
    def need_multilingual(self) -> bool:
        """English loses a little with a multilingual encoder, and the others much without one."""
        count = self.others.total()
        return 5 * count >= self.texts and (count > self.english or self.other_bytes >= SURE_BYTES)

    @property
    def complaint(self) -> str | None:
        """What to tell the user of an English model, if the texts are mostly in other languages."""
        count = self.others.total()
        if 3 * count <= self.texts or count <= self.english or self.other_bytes < SURE_BYTES:
            return None
        return (
            f"The texts are mostly not English (many are {self.others.most_common(1)[0][0]}), "
            "which is all that this model's encoder reads well. Learn a new model with the "
            f"backbone {MULTILINGUAL}."
        )
