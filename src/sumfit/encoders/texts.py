"""From a row of text, however long and in however many fields, to one embedding."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import NamedTuple, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sumfit.core.arrays import Array, random_uniform, random_words, unit_rows
from sumfit.display import counted
from sumfit.limits import MAX_TEXT_TOKENS

Text: TypeAlias = str | tuple[str, ...]
"""One text, or a row's several fields."""

WINDOW_TOKENS = 128
CHARS_A_TOKEN = 16
"""A generous allowance, which spares tokenising what would be cut anyway."""

PLAIN_CHARS = 100_000
"""How much is given to a network that takes no windows."""

UNREAD_LENGTH = 0.02
"""How far an embedding is moved by the part of its text that could not be read."""

_PARAGRAPH_END = re.compile(r"\n(?:\s*\n|(?<=[^\n]{200}\n))")
"""A blank line, or the end of a line too long to have been wrapped."""


class Token(NamedTuple):
    start: int
    end: int
    is_known: bool


class Reader(Protocol):
    window_tokens: int | None
    """How much of a text it is given at a time. With None it gets all, and reads the start."""

    def tokens(self, text: str) -> list[Token]: ...


class Windows(NamedTuple):
    passages: list[list[str]]
    """Each is one window of whole paragraphs, or the several windows of one long paragraph."""

    is_cut: bool


def all_fields(item: Text) -> tuple[str, ...]:
    return item if isinstance(item, tuple) else (item,)


def fields_of(item: Text) -> list[str]:
    """Those that are not blank."""
    return [item] if isinstance(item, str) else [field for field in item if field.strip()] or [""]


def windows_of(text: str, reader: Reader) -> Windows:
    """A text past the limit gives its start, and last its very end."""
    size, most_chars = reader.window_tokens, CHARS_A_TOKEN * MAX_TEXT_TOKENS
    if size is None or len(text) <= size:
        return Windows([[text[:PLAIN_CHARS]]], False)
    text = text.replace("\r\n", "\n")
    starts = [token.start for token in reader.tokens(text[:most_chars])]
    if len(starts) <= MAX_TEXT_TOKENS and len(text) <= most_chars:
        return Windows(_split(text, starts, size), False)
    kept, tail = MAX_TEXT_TOKENS - size, text.rstrip()[-CHARS_A_TOKEN * size :]
    head = text[: starts[kept] if kept < len(starts) else most_chars]
    ending = tail[min((token.start for token in reader.tokens(tail)[-size:]), default=0) :]
    return Windows([*_split(head, starts[:kept], size), [ending]], True)


def count_cut(items: Sequence[Text], reader: Reader) -> int:
    long = ([f for f in fields_of(item) if len(f) > MAX_TEXT_TOKENS // 4] for item in items)
    return sum(any(windows_of(field, reader).is_cut for field in fields) for fields in long)


def cut_notes(count: int) -> list[str]:
    texts = f"{counted(count, 'text')} of over {MAX_TEXT_TOKENS:,} tokens"
    return [f"Only the start and the end were read of {texts}."] if count else []


def embed_texts(
    items: Sequence[Text], reader: Reader, embed: Callable[[list[str]], Array], is_adapted: bool
) -> Array:
    """A row is the sum of its fields, a field of its passages, and a passage of its windows.

    Each sum is of unit vectors, so a long disclaimer or log counts no more than a short request.
    Later passages count less, as held-out training rows of software issues favoured. An adapted
    encoder was trained on first windows, and there they favoured a much steeper fall.
    """
    rows = [[(f, windows_of(f, reader)) for f in sorted(fields_of(item))] for item in items]
    distinct = list({text: None for row in rows for _, own in row for text in chain(*own.passages)})
    vectors = dict(zip(distinct, embed(distinct), strict=True))

    def field_vector(field: str, own: Windows) -> Array:
        if is_adapted:
            parts = [vectors[text] for text in chain(*own.passages)]
            vector = _blend(parts, 1 / np.arange(1, len(parts) + 1) ** 3)
        else:
            parts = [_blend([vectors[text] for text in windows]) for windows in own.passages]
            vector = _blend(parts, 1 / np.sqrt(np.arange(1, len(parts) + 1)))
        # Without this, forget would take a text for any other that is the same in what was read.
        is_skimmed = own.is_cut or (is_adapted and len(parts) > 1)
        if unread := field if is_skimmed else _unknown_words(field, reader):
            purpose = " ".join(["text", *unread.casefold().split()])
            noise = random_uniform(0, purpose, 1, len(vector))[0] - 0.5
            vector = _blend([vector, noise], [1, UNREAD_LENGTH])
        return vector

    return np.array([_blend([field_vector(*f) for f in row]) for row in rows])


def _unknown_words(text: str, reader: Reader) -> str:
    """Those that the tokenizer has no tokens for, such as emoji, or a name in another script."""
    if reader.window_tokens is None:
        return ""
    return " ".join(text[start:end] for start, end, is_known in reader.tokens(text) if not is_known)


def _split(text: str, starts: list[int], size: int) -> list[list[str]]:
    def windows(start: int, stop: int) -> list[str]:
        count = -(-(stop - start) // size)
        cuts = [places[start + (stop - start) * n // count] for n in range(count + 1)]
        return [text[a:b] for a, b in pairwise(cuts)]

    places, ends = [0, *starts[1:], len(text)], [0]
    breaks = (bisect_left(starts, found.end()) for found in _PARAGRAPH_END.finditer(text))
    for start, stop in pairwise([*breaks, len(starts)]):
        if stop - ends[-1] > size and ends[-1] < start < stop:
            ends.append(start)
    return [windows(*passage) for passage in pairwise([*ends, len(places) - 1])]


def _blend(vectors: list[Array], weights: ArrayLike = 1) -> Array:
    if len(vectors) == 1:
        return vectors[0]
    total = (unit_rows(np.array(vectors)) * np.reshape(weights, (-1, 1))).sum(axis=0, keepdims=True)
    return unit_rows(total)[0].astype(np.float32)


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
