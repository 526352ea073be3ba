"""From the paths that a user names to examples, checked in full before any is embedded."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from sumfit.core.tally import Label
from sumfit.data import documents, sheets
from sumfit.data.examples import Examples
from sumfit.data.folders import FolderSource
from sumfit.data.labels import LabelCounter, any_several, folded, is_several
from sumfit.data.npz import NpzSource
from sumfit.data.roles import LIKELY_NAMES, needed_columns
from sumfit.data.sheets import DELIMITERS, QuotingError, Sheet, TextFile
from sumfit.data.source import ReadOptions, Source, chunked, label_text
from sumfit.data.table import ArrowTable, SheetTable
from sumfit.data.table_source import TableSource
from sumfit.data.unpacking import plain_file
from sumfit.display import counted
from sumfit.encoders.kinds import IMAGE, TEXT
from sumfit.errors import SumfitError, listed, quoted
from sumfit.storage.addresses import Location
from sumfit.storage.format import VERSION_BYTES, is_model

_WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}
_ZIP = b"PK\x03\x04"
_JSON = re.compile(r'\s*(?:\[\s*)?\{\s*"|\s*[\[{]\s*$')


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
            options = options.after(self.sources[-1].roles)
        self.rows, multilabel = 0, False
        counter = LabelCounter(Counter(dict.fromkeys(known, 0)), as_typed)
        for source in self.sources:
            before = self.rows
            for batch in source:
                self.rows += len(batch)
                batch.check()
                batch.kind.check_files(batch.inputs, batch.where)
                if batch.labels is not None:
                    multilabel = multilabel or any_several(batch.labels)
                    counter.add(batch, multilabel)
                if options.split == "train" and not as_typed:
                    _check_not_ids(source.name, len(counter.counts) - len(known), self.rows)
            if self.rows == before:
                kind = "labelled rows" if source.unlabelled else "rows"
                raise SumfitError(f"{source.name} has no {kind}. Add some, or leave it out.")
            if source.unlabelled:
                say(f"{source.name}: passed over {counted(source.unlabelled, 'row')} with no label")
            if options.split == "train" and not as_typed:
                _check_not_joined(source.name, counter.counts, known)
        self._starts_multilabel = multilabel and not known
        self.labels = +counter.counts
        """The rows of each label."""

        self.coming = None if options.columns.keys() & {"task", "time"} else self.labels
        """The same, if they are all of one task."""

    def __iter__(self) -> Iterator[Examples]:
        """A new model goes by its first batch, so if any row has several labels, all are lists."""
        for batch in chain(*self.sources):
            if self._starts_multilabel and batch.labels:
                batch = replace(batch, labels=[k if is_several(k) else [k] for k in batch.labels])
            yield batch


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
    path, name = plain_file(given)
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        opening = file.read(VERSION_BYTES)
        if suffix == ".npz" or (opening.startswith(_ZIP) and b".npy" in opening):
            return NpzSource(path, name, file, options)
        _check_is_table(name, suffix, opening)
        if suffix == ".parquet" or opening.startswith((b"PAR1", b"ARROW1")):
            table = ArrowTable(path, name, not opening.startswith(b"ARROW1"))
            return TableSource(table, given.parent, options)
        if suffix in _WORKBOOKS or opening.startswith(_ZIP):
            return _only_sheet(sheets.workbook(file, name), name, given.parent, options)
        text = TextFile(path, name, file, options.encoding)
    if suffix in (".txt", "") and (given != path or suffix) and _is_plain(text, options):
        return LinesSource(text)
    *likelier, last = _text_sheets(text, suffix, options)
    for sheet in likelier:
        with suppress(QuotingError):
            return _sheet_source(sheet, name, given.parent, options)
    return _sheet_source(last, name, given.parent, options)


def labels_in(path: Path) -> list[str]:
    """From a text file with one on each line."""
    with path.open("rb") as file:
        lines = TextFile(path, str(path), file, None).lines()
    return [label_text(line) for line in lines if line.strip()]


def check_distinct(paths: Sequence[Path | Location]) -> None:
    counts = Counter(path.resolve() for path in paths)
    for path in paths:
        if counts[path.resolve()] > 1:
            raise SumfitError(
                f"{path} is named twice, so its rows would count twice. Name it once."
            )


def _check_is_table(name: str, suffix: str, opening: bytes) -> None:
    if is_model(opening):
        raise SumfitError(f"{name} is a model, not data. To add it to another, use merge.")
    if IMAGE.is_file_name(suffix):
        raise SumfitError(f"{name} is one image. Name its folder, or to predict leave --input out.")
    if suffix in {".npy", ".pkl", ".tar", ".tgz", ".7z", ".rar"}:
        raise SumfitError(f"{name} is a {suffix} file. Unpack it, or save it as a table or .npz.")
    if opening.startswith(b"\x1f\x8b"):
        raise SumfitError(f"{name} is compressed. Unpack it, or give it a name that ends in .gz.")


def _is_plain(file: TextFile, options: ReadOptions) -> bool:
    """Whether it is texts to predict. Only the first line may say otherwise, by being a header."""
    is_table = options.columns.keys() & {"features", "embedding", "values"} or options.delimiter
    if options.labelled or is_table or options.has_header:
        return False
    first, *others = [
        line.strip("\r\n") for line in islice(filter(str.strip, file.lines()), 20)
    ] or [""]
    if _JSON.match(first) or documents.FASTTEXT_LABEL.match(first):
        return False
    wanted = set(map(folded, needed_columns({**options.columns, "label": []}) or LIKELY_NAMES))
    for delimiter in DELIMITERS if options.has_header is None else []:
        cells = first.split(delimiter)
        is_regular = all(line.count(delimiter) >= len(cells) - 1 for line in others[:1])
        if (
            is_regular
            and any(folded(cell.strip('"')) in wanted for cell in cells)
            and all(len(cell.split()) <= 2 for cell in cells)
        ):
            return False
    return True


def _text_sheets(file: TextFile, suffix: str, options: ReadOptions) -> list[Sheet]:
    first = next(filter(str.strip, file.lines()), "")
    if suffix in {".jsonl", ".ndjson", ".json"} or _JSON.match(first):
        return [documents.json_sheet(file)]
    if suffix in {".yml", ".yaml"}:
        return [documents.rasa_sheet(file)]
    if documents.FASTTEXT_LABEL.search(first) and suffix != ".csv":
        return [documents.fasttext_sheet(file)]
    named = {"tab": "\t", "\\t": "\t", "space": " "}
    delimiter = named.get(options.delimiter or "", options.delimiter)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise SumfitError(f"The delimiter is {delimiter!r}. Give one character, 'tab' or 'space'.")
    return sheets.delimited(file, delimiter, not options.no_quoting)


def _sheet_source(sheet: Sheet, name: str, folder: Path, options: ReadOptions) -> Source:
    roles = options.columns if options.labelled else {**options.columns, "label": []}
    has_header, named = options.has_header, list(needed_columns(roles))
    if has_header is None:
        has_header = not options.unheaded or _plainly_has_header(sheet)
    table = SheetTable(sheet, name, has_header, named, LIKELY_NAMES)
    if table.is_numbered and not options.labelled and len(table.header) == len(options.unheaded):
        table.header = list(options.unheaded)
    source = TableSource(table, folder, options)
    if options.encoding is None and not sheet.encoding.lower().startswith("utf"):
        source.notes.append(f"{name}: read as {sheet.encoding}; if that is wrong, give --encoding")
    return source


def _plainly_has_header(sheet: Sheet) -> bool:
    first: list[object] = next((cells for _, cells in sheet.records() if cells), [])
    return any(folded(str(cell)) in LIKELY_NAMES for cell in first)


def _only_sheet(found: list[Sheet], name: str, folder: Path, options: ReadOptions) -> Source:
    """The one sheet of a workbook that has the columns."""
    tables, refusals = [], []
    for sheet in found:
        if options.sheet in (None, sheet.name):
            try:
                tables.append(_sheet_source(sheet, name, folder, options))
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


def _check_not_joined(name: str, labels: Counter[Label], known: tuple[Label, ...]) -> None:
    """Refuse a new label that is other labels with a mark between them."""
    for label in (own for own in labels.keys() - set(known) if isinstance(own, str)):
        for mark in ",;|":
            if mark in label and all(part.strip() in labels for part in label.split(mark)):
                raise SumfitError(
                    f"The label {quoted(label)} in {name} looks like several of the others. If it "
                    f"is, give --label-separator '{mark}'. If not, pass --labels-as-typed."
                )


def _check_not_ids(name: str, new_labels: int, rows: int) -> None:
    if rows >= 100 and new_labels > 0.95 * rows:
        raise SumfitError(
            f"{name} has {new_labels:,} different labels in {rows:,} rows, so they look like IDs. "
            "Name the right column with --label, or pass --labels-as-typed."
        )
