"""The paths that a user names are unpacked, opened by their format, and checked in full."""

import atexit
import gzip
import lzma
import re
import shutil
import signal
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import mkdtemp
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import pyarrow as pa

from sumfit.data import Examples, sheets
from sumfit.data.labels import (
    USE_REGRESSION,
    LabelCounter,
    any_several,
    folded,
    is_several,
    label_text,
    whole_number_text,
)
from sumfit.data.parsing import is_clearly_number
from sumfit.data.recognition import HEADER_NAMES
from sumfit.data.sheets import FASTTEXT_LABEL, Sheet, TextFile
from sumfit.data.source import (
    FolderSource,
    LinesSource,
    NpzSource,
    ReadOptions,
    Source,
    required_columns,
)
from sumfit.data.table import ArrowTable, SheetTable, TableSource
from sumfit.display import counted
from sumfit.encoders.kinds import IMAGE
from sumfit.errors import SumfitError, listed, quoted
from sumfit.storage import Location
from sumfit.storage.format import VERSION_BYTES, is_model
from sumfit.sums.base import Label

_WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}
_ZIP_START = b"PK\x03\x04"
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"|\s*[\[{]\s*$')
_OTHER_FORMAT = re.compile(r"(?:%.*\n|\s)*+@relation |[-+.,\d]+(?: \d+:[-+.e\d]+){2,}\s", re.I)

ID_ROWS, ID_SHARE = 100, 0.95  # labels look like IDs if over this share differ, in so many rows
MOST_SCALE_STEPS = 20  # more different numbers than this are hardly the steps of a scale
_USE_SEPARATOR = " If a comma parts a row's several labels, give --label-separator ','."


class Dataset:
    """Files that have been opened and checked, so that a mistake is refused before long work.

    Args:
        known: The labels that the model already has.
        as_typed: Accept labels that look like IDs, or differ only in case or spacing.
        say: Called with each remark on how a file was read.

    Attributes:
        labels: How many rows each label has.
        coming: The same if the rows are all of one task, and otherwise None.
        ids_left_out: The IDs of the rows that are passed over for want of a label or a text.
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
            self.sources.append(source := open_source(path, options))
            for remark in source.notes:
                say(remark)
            options = options.after(source)
        self.rows, multilabel = 0, False
        self._known = set() if as_typed else set(known)
        counter = LabelCounter(Counter(dict.fromkeys(known, 0)), as_typed)
        doubts_labels = options.split == "train" and not as_typed
        for source in self.sources:
            before = self.rows
            for batch in map(self._with_known_numbers, source):
                self.rows += len(batch)
                batch.check()
                batch.kind.check_files(batch.inputs, batch.where)
                if options.partly_labelled:
                    batch = batch.take(np.flatnonzero(batch.are_labelled() & ~batch.are_blank()))
                if batch.labels:
                    multilabel = multilabel or any_several(batch.labels)
                    counter.add(batch, multilabel)
                if doubts_labels:
                    _check_labels_are_classes(source, counter.counts, known)
            if self.rows == before and source.blank:
                raise SumfitError(f"Every text in {source.name} is blank. Name another column.")
            if self.rows == before:
                kind = "labelled rows" if source.unlabelled else "rows"
                raise SumfitError(f"{source.name} has no {kind}. Add some, or leave it out.")
            if source.unlabelled:
                say(f"{source.name}: passed over {counted(source.unlabelled, 'row')} with no label")
            if source.blank:
                say(f"{source.name}: passed over {counted(source.blank, 'row')} with no text")
            if doubts_labels:
                _check_labels_are_not_joined(source, counter.counts, known)
        if doubts_labels and not known and _are_scattered_numbers(counter.counts):
            say(f"The labels are numbers, but are taken as classes with no order. {USE_REGRESSION}")
        self._starts_multilabel = multilabel and not known
        self.labels = +counter.counts
        self.ids_left_out = [id_ for source in self.sources for id_ in source.ids_left_out]
        self.coming = None if options.columns.keys() & {"task", "time"} else self.labels

    def __iter__(self) -> Iterator[Examples]:
        for batch in map(self._with_known_numbers, chain(*self.sources)):
            # A new model goes by its first batch, so if any row has several labels, all are lists.
            if self._starts_multilabel and batch.labels:
                labels = [k if is_several(k) or k == "" else [k] for k in batch.labels]
                batch = replace(batch, labels=labels)
            yield batch

    def _with_known_numbers(self, batch: Examples) -> Examples:
        """Return a batch with the model's label 1 for ``1.0``, as pandas writes it beside a gap."""
        if not (self._known and batch.labels) or any_several(batch.labels):
            return batch
        new = {label: whole_number_text(str(label)) for label in set(batch.labels) - self._known}
        by_number = {whole_number_text(str(label)): label for label in self._known} if new else {}
        spelled = {label: by_number.get(number, label) for label, number in new.items()}
        return replace(batch, labels=[spelled.get(label, label) for label in batch.labels])


def check_distinct(paths: Sequence[Path | Location]) -> None:
    """Raise if two of the paths are one file."""
    counts = Counter(path.resolve() for path in paths)
    for path in paths:
        if counts[path.resolve()] > 1:
            raise SumfitError(
                f"{path} is named twice, so its rows would count twice. Name it once."
            )


def _check_labels_are_classes(
    source: Source, labels: Counter[Label], known: tuple[Label, ...]
) -> None:
    """Raise if a new model's labels are measurements, or nearly every label is given only once."""
    new, rows = len(labels) - len(known), labels.total()
    found = f"{source.name} has {new:,} different labels in the first {rows:,} rows"
    look_like_ids = rows >= ID_ROWS and new > ID_SHARE * rows
    if not known and _are_scattered_numbers(labels) and (look_like_ids or not _are_whole(labels)):
        raise SumfitError(
            f"{found}, and all are numbers, such as {quoted(next(iter(labels)))}. {USE_REGRESSION} "
            "For classes, name the right column with --label, or pass --labels-as-typed."
            + (_USE_SEPARATOR if any("," in str(label) for label in labels) else "")
        )
    if look_like_ids:
        raise SumfitError(
            f"{found}, so they look like IDs. Name the right column with --label, or pass "
            "--labels-as-typed."
        )


def _are_scattered_numbers(labels: Collection[Label]) -> bool:
    """Return whether the labels are many numbers, which do not just count classes from 0 or 1."""
    if not all(is_clearly_number(whole_number_text(str(label))) for label in labels):
        return False
    texts = {whole_number_text(str(label)) for label in labels}
    return len(texts) > MOST_SCALE_STEPS and not texts <= set(map(str, range(len(texts) + 1)))


def _are_whole(numbers: Iterable[Label]) -> bool:
    return all(whole_number_text(str(number)).lstrip("-").isdigit() for number in numbers)


def _check_labels_are_not_joined(
    source: Source, labels: Counter[Label], known: tuple[Label, ...]
) -> None:
    """Raise if a new label is other labels with a mark between them."""
    for label in (new for new in labels.keys() - set(known) if isinstance(new, str)):
        for mark in ",;|#":
            if mark in label and all(part.strip() in labels for part in label.split(mark)):
                raise SumfitError(
                    f"The label {quoted(label)} in {source.name} looks like several of the others. "
                    f"If it is, give --label-separator '{mark}'. If not, pass --labels-as-typed."
                )


def read_label_file(path: Path) -> list[str]:
    """Return the labels in a text file that has one on each line."""
    return [label_text(line) for line in sheets.read_text(path).splitlines() if line.strip()]


def open_source(given: Path, options: ReadOptions) -> Source:
    """Open a folder, a file or ``-``. The format is told by its suffix and how it begins."""
    if given.is_dir():
        return FolderSource(given, options)
    path, name = _plain_file(given), "standard input" if str(given) == "-" else str(given)
    suffix, folder = path.suffix.lower(), given.parent
    with path.open("rb") as file:
        start = file.read(VERSION_BYTES)
        if suffix == ".npz" or (start.startswith(_ZIP_START) and b".npy" in start):
            return NpzSource(path, name, file, options)
        _check_may_be_table(name, suffix, start)
        if suffix == ".parquet" or start.startswith((b"PAR1", b"ARROW1")):
            table = ArrowTable(path, name, is_parquet=not start.startswith(b"ARROW1"))
            return TableSource(table, folder, options)
        if suffix in _WORKBOOKS or start.startswith(_ZIP_START):
            return _open_workbook(sheets.workbook_sheets(file, name), name, folder, options)
        text = TextFile(path, name, file, options.encoding)
    may_be_lines = suffix == ".txt" or (not suffix and given != path)
    if may_be_lines and _holds_lines_to_predict(text, options):
        return LinesSource(text)
    *likelier, last = _text_sheets(text, suffix, options)
    for sheet in likelier:
        with suppress(sheets.QuotingError):
            return TableSource(SheetTable(sheet, name, options), folder, options)
    return TableSource(SheetTable(last, name, options), folder, options)


def _check_may_be_table(name: str, suffix: str, start: bytes) -> None:
    """Raise if a file is plainly something else: a model, an image, a pickle or an archive."""
    if is_model(start):
        raise SumfitError(f"{name} is a model, not data. To add it to another, use merge.")
    if IMAGE.is_file_name(suffix):
        raise SumfitError(f"{name} is one image. Name its folder, or to predict leave --input out.")
    if suffix in {".npy", ".pkl", ".tar", ".tgz", ".7z", ".rar"}:
        raise SumfitError(f"{name} is a {suffix} file. Unpack it, or save it as a table or .npz.")
    if start.startswith(b"\x1f\x8b"):
        raise SumfitError(f"{name} is compressed. Unpack it, or give it a name that ends in .gz.")


def _holds_lines_to_predict(file: TextFile, options: ReadOptions) -> bool:
    """Return whether each line is one text. Only a first line that is a header says otherwise."""
    is_table = options.columns.keys() & {"features", "embedding", "values"} or options.delimiter
    if options.labelled or is_table or options.has_header:
        return False
    lines = (line.strip("\r\n") for line in file.lines() if line.strip())
    first, second = next(lines, ""), next(lines, None)
    if _JSON_START.match(first) or FASTTEXT_LABEL.match(first):
        return False
    wanted = set(map(folded, required_columns(options.columns, labelled=False) or HEADER_NAMES))
    for delimiter in sheets.DELIMITERS if options.has_header is None else []:
        cells = first.split(delimiter)
        is_regular = second is None or second.count(delimiter) >= len(cells) - 1
        has_name = any(folded(cell.strip('"')) in wanted for cell in cells)
        if is_regular and has_name and all(len(cell.split()) <= 2 for cell in cells):
            return False
    return True


def _text_sheets(file: TextFile, suffix: str, options: ReadOptions) -> list[Sheet]:
    """Return the ways to read a text file as rows, the likeliest first."""
    first = next(filter(str.strip, file.lines()), "")
    if suffix in {".jsonl", ".ndjson", ".json"} or _JSON_START.match(first):
        reads_labels = options.labelled or options.partly_labelled
        return [sheets.json_sheet(file, reads_labels and options.columns.get("label"))]
    if suffix in {".arff", ".libsvm", ".svm"} or _OTHER_FORMAT.match("".join(file.head[:99])):
        raise SumfitError(
            f"{file.name} is ARFF or LIBSVM, which sumfit does not read. Save it as CSV, or in "
            "Python load it with scipy.io.arff or sklearn.datasets.load_svmlight_file."
        )
    if suffix in {".yml", ".yaml"}:
        return [sheets.rasa_sheet(file)]
    if FASTTEXT_LABEL.search(first) and suffix != ".csv":
        return [sheets.fasttext_sheet(file)]
    return sheets.delimited_sheets(file, options.delimiter, not options.no_quoting)


def _open_workbook(found: list[Sheet], name: str, folder: Path, options: ReadOptions) -> Source:
    """Return the sheet that was named, or the only one with the columns. Raise if none is."""
    if not found:
        raise SumfitError(f"{name} is empty. It needs a header and at least one row.")
    sources, refusals = [], []
    for sheet in (sheet for sheet in found if options.sheet in (None, sheet.title)):
        try:
            sources.append(TableSource(SheetTable(sheet, name, options), folder, options))
        except SumfitError as refusal:
            refusals.append(refusal)
    if len(sources) == 1:
        return sources[0]
    if refusals and not sources:
        raise refusals[0]
    raise SumfitError(
        f"{name} has the sheets {listed(sheet.title for sheet in found)}. Name one with --sheet."
    )


def _open_only_member(path: Path) -> IO[bytes]:
    """Open the one file in a zip archive, or raise if it has none or several."""
    archive = ZipFile(path)
    names = [name for name in archive.namelist() if not name.endswith("/")]
    names = [name for name in names if not name.startswith(("__MACOSX", "."))]
    if len(names) != 1:
        raise SumfitError(f"{path} holds {listed(names) or 'no file'}. Unpack it, and name one.")
    return archive.open(names[0])


def _open_xz(path: Path) -> IO[bytes]:
    """Open an xz file so that, as in ``xz -t``, every one of its streams must be whole."""
    file = lzma.open(path)  # noqa: SIM115
    file._buffer.raw._trailing_error = ()  # type: ignore[attr-defined]
    return file


_UNPACKERS: dict[str, Any] = {
    ".gz": gzip.open,
    # Python's bz2 and lzma take a damaged stream after the first for junk, and end without a word.
    ".bz2": partial(pa.input_stream, compression="bz2"),
    ".xz": _open_xz,
    ".zst": partial(pa.input_stream, compression="zstd"),
    ".zip": _open_only_member,
}


def _plain_file(given: Path) -> Path:
    """Return a file that can be read twice: this one, or a copy if it is a pipe or compressed."""
    if str(given) == "-":
        return _temporary_copy(sys.stdin.buffer)
    if not given.exists():
        raise SumfitError(f"{given} does not exist. Check the path.")
    if not given.is_file():
        return _temporary_copy(given.open("rb"))
    if (suffix := given.suffix.lower()) not in _UNPACKERS:
        return given
    faults = (OSError, EOFError, BadZipFile, RuntimeError, lzma.LZMAError, zlib.error)
    with sheets.unreadable(str(given), given.suffix, *faults):
        stream = _UNPACKERS[suffix](given)
        return _temporary_copy(stream, Path(stream.name if suffix == ".zip" else given.stem).suffix)


def _temporary_copy(stream: IO[bytes], suffix: str = "") -> Path:
    """Copy a stream to a file that is removed when the program ends."""
    path = Path(mkdtemp(prefix="sumfit-"), f"input{suffix}")
    atexit.register(shutil.rmtree, path.parent, ignore_errors=True)
    with suppress(ValueError):  # which a thread gets. By default, SIGTERM would skip the removal.
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with path.open("wb") as sink, stream:
        shutil.copyfileobj(stream, sink)
    return path
