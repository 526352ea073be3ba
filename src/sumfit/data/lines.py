"""Plain text with one input on each line."""

from collections.abc import Iterator
from pathlib import Path

from sumfit.data.records import text_lines
from sumfit.data.source import Source
from sumfit.data.tabular import chunked
from sumfit.learners.examples import Examples


class LinesSource(Source):
    def __init__(self, path: Path, name: str, encoding: str) -> None:
        self.name, self.notes = name, [f"{name}: each line is one text"]
        self._path, self._encoding = path, encoding

    def __iter__(self) -> Iterator[Examples]:
        numbered = enumerate(text_lines(self._path, self.name, self._encoding), 1)
        for lines in chunked(line for line in numbered if line[1].strip()):
            texts = [text.rstrip("\r\n") for _, text in lines]
            yield Examples("text", texts, source=f"{self.name} line", numbers=[n for n, _ in lines])
