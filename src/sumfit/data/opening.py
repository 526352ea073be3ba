"""From the paths that a user names to examples, checked in full before any is embedded."""

import atexit
import re
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from tempfile import mkdtemp

from sumfit.core.tally import Label
from sumfit.data import sheets
from sumfit.data.folders import FolderSource
from sumfit.data.npz import NpzSource
from sumfit.data.sheets import Sheet, TextFile
from sumfit.data.source import ReadOptions, Source, chunked
from sumfit.data.table_source import LIKELY_NAMES, TableSource, named_columns
from sumfit.errors import SumfitError, listed
from sumfit.inputs.examples import Examples
from sumfit.inputs.kinds import IMAGE, TEXT
from sumfit.inputs.labels import LabelCounter, folded, is_several
from sumfit.storage.format import VERSION_BYTES, is_model

_WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}
_ZIP = b"PK\x03\x04"


class Dataset:
    """Files that have been opened and checked, so that a mistake is refused before long work.

    Args:
        known: The labels that the model already has.
        as_typed: Accept labels that look like IDs, or differ only in case or spacing.
        say: Called with each remark on how a file was read.
    """

    def __init__(
        self,
        paths: list[Path],
        options: ReadOptions,
        known: tuple[Label, ...] = (),
        as_typed: bool = True,
        say: Callable[[str], None] = lambda remark: None,
    ) -> None:
        check_distinct(paths)
        self.sources: list[Source] = []
        for path in paths:
            self.sources.append(open_source(path, options))
            for remark in self.sources[-1].notes:
                say(remark)
            # Later files must have the columns that were found in the first.
            options = replace(options, columns={**options.columns, **self.sources[-1].roles})
        self.rows, multilabel = 0, False
        counter = LabelCounter(Counter(dict.fromkeys(known, 0)), as_typed)
        for source in self.sources:
            before = self.rows
            for batch in source:
                self.rows += len(batch)
                batch.check()
                batch.kind.check_files(batch.inputs, batch.where)
                if batch.labels is not None:
                    multilabel = multilabel or any(map(is_several, batch.labels))
                    counter.add(batch, multilabel)
                if options.split == "train" and not as_typed:
                    _check_not_ids(source.name, len(counter.counts) - len(known), self.rows)
            if self.rows == before:
                raise SumfitError(f"{source.name} has no rows. Add some, or leave it out.")
        self.labels = +counter.counts
        """The rows of each label."""

    def __iter__(self) -> Iterator[Examples]:
        return chain(*self.sources)


class LinesSource(Source):
    """Plain text with one input on each line."""

    def __init__(self, file: TextFile) -> None:
        self.name, self.notes, self._file = file.name, [f"{file.name}: each line is one text"], file

    def __iter__(self) -> Iterator[Examples]:
        filled = (line for line in enumerate(self._file.lines(), 1) if line[1].strip())
        for lines in chunked(filled, TEXT.chunk_rows):
            texts, numbers = [text.rstrip("\r\n") for _, text in lines], [n for n, _ in lines]
            yield Examples(TEXT, texts, file=self.name, source=f"{self.name} line", numbers=numbers)


def open_source(given: Path, options: ReadOptions) -> Source:
    if given.is_dir():
        return FolderSource(given, options)
    path, name = _local_file(given)
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        opening = file.read(VERSION_BYTES)
        if suffix == ".npz" or (opening.startswith(_ZIP) and b".npy" in opening):
            return NpzSource(path, name, file, options)
        _check_is_table(name, suffix, opening)
        if suffix == ".parquet" or opening.startswith(b"PAR1"):
            found = [sheets.parquet(path, name)]
        elif suffix in _WORKBOOKS or opening.startswith(_ZIP):
            found = sheets.workbook(file, name)
        else:
            text = TextFile(path, name, file, options.encoding)
            if (suffix == ".txt" or given != path) and _is_plain(text, options):
                return LinesSource(text)
            found = [_text_sheet(text, suffix, options)]
    return _only_table(found, name, given.parent, options)


def check_distinct(paths: list[Path]) -> None:
    counts = Counter(path.resolve() for path in paths)
    for path in paths:
        if counts[path.resolve()] > 1:
            raise SumfitError(
                f"{path} is named twice, so its rows would count twice. Name it once."
            )


def _local_file(given: Path) -> tuple[Path, str]:
    """A file that can be read twice, and its name for messages. A pipe is copied to one."""
    if str(given) != "-" and given.is_file():
        return given, str(given)
    if str(given) != "-" and not given.exists():
        raise SumfitError(f"{given} does not exist. Check the path.")
    folder = mkdtemp(prefix="sumfit-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    copy = Path(folder, "input")
    with (
        copy.open("wb") as sink,
        sys.stdin.buffer if str(given) == "-" else given.open("rb") as pipe,
    ):
        shutil.copyfileobj(pipe, sink)
    return copy, "standard input" if str(given) == "-" else str(given)


def _check_is_table(name: str, suffix: str, opening: bytes) -> None:
    if is_model(opening):
        raise SumfitError(f"{name} is a model, not data. To add it to another, use merge.")
    if IMAGE.is_file_name(suffix):
        raise SumfitError(f"{name} is one image. Name its folder, or to predict leave --input out.")
    if suffix in {".gz", ".bz2", ".xz", ".zst", ".npy", ".pkl"}:
        raise SumfitError(f"{name} is a {suffix} file. Unpack it, or save it as a table or .npz.")


def _is_plain(file: TextFile, options: ReadOptions) -> bool:
    """Whether it is texts to predict, with no header that names a column of inputs."""
    if options.labelled or "features" in options.columns:
        return False
    lines = islice(file.lines(), 20)
    cells = {folded(cell) for line in lines for cell in re.split(r'[,;\t|"{}:]', line)}
    return cells.isdisjoint(map(folded, named_columns(options.columns) or LIKELY_NAMES))


def _text_sheet(file: TextFile, suffix: str, options: ReadOptions) -> Sheet:
    first = next((line for line in file.lines() if line.strip()), "")
    if suffix in {".jsonl", ".ndjson", ".json"} or first.lstrip().startswith('{"'):
        return sheets.json_lines(file)
    delimiter = {"tab": "\t", "\\t": "\t"}.get(options.delimiter or "", options.delimiter)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise SumfitError(f"The delimiter is {delimiter!r}. Give one character, or 'tab'.")
    return sheets.delimited(file, delimiter, not options.no_quoting)


def _only_table(found: list[Sheet], name: str, folder: Path, options: ReadOptions) -> Source:
    """The file's table. In a workbook, that is the one sheet that has the columns."""
    tables, refusals = [], []
    for sheet in found:
        if not sheet.name or options.sheet in (None, sheet.name):
            try:
                tables.append(TableSource(sheet, name, folder, options))
            except SumfitError as refusal:
                refusals.append(refusal)
    if len(tables) == 1:
        return tables[0]
    if refusals and not tables:
        raise refusals[0]
    if not found:
        raise SumfitError(f"{name} is empty. It needs a header and at least one row.")
    raise SumfitError(
        f"{name} has the sheets {listed(sheet.name for sheet in found)}. Name one with --sheet."
    )


def _check_not_ids(name: str, new_labels: int, rows: int) -> None:
    if rows >= 100 and new_labels > 0.95 * rows:
        raise SumfitError(
            f"{name} has {new_labels:,} different labels in {rows:,} rows, so they look like IDs. "
            "Name the right column with --label, or pass --labels-as-typed."
        )
