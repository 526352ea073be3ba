"""From a path on the command line to a source of examples."""

import atexit
import re
import shutil
import sys
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from tempfile import mkdtemp
from typing import TypeVar

from sumfit.data import records
from sumfit.data.folders import FolderSource
from sumfit.data.lines import LinesSource
from sumfit.data.npz import NpzSource
from sumfit.data.records import Sheet
from sumfit.data.roles import LIKELY_NAMES, named_columns
from sumfit.data.source import Reading, Source
from sumfit.data.tabular import TableSource
from sumfit.errors import SumfitError, listed
from sumfit.learners.examples import IMAGE_SUFFIXES
from sumfit.learners.labels import folded
from sumfit.storage.format import OPENING_BYTES, is_model

T = TypeVar("T")

_WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}


def open_source(given: Path, reading: Reading) -> Source:
    if given.is_dir():
        return FolderSource(given, reading)
    path, name = local_file(given)
    if path.suffix.lower() == ".npz" or b".npy" in _opening(path):
        return NpzSource(path, name, reading)
    if (
        not reading.labelled
        and "features" not in reading.columns
        and _is_plain(given, path, reading)
    ):
        return LinesSource(path, name, reading.encoding or records.encoding_of(path))
    return from_sheet(path, name, reading, lambda s: TableSource(s, name, given.parent, reading))


def local_file(given: Path) -> tuple[Path, str]:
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


def from_sheet(path: Path, name: str, reading: Reading, use: Callable[[Sheet], T]) -> T:
    """Apply ``use`` to the file's table. In a workbook, that is the one sheet it works on."""
    sheets = _sheets(path, name, reading)
    chosen = [sheet for sheet in sheets if not sheet.name or reading.sheet in (None, sheet.name)]
    fitting, refusals = [], []
    for sheet in chosen:
        try:
            fitting.append(use(sheet))
        except SumfitError as refusal:
            refusals.append(refusal)
    if len(fitting) == 1:
        return fitting[0]
    if refusals and not fitting:
        raise refusals[0]
    if not sheets:
        raise SumfitError(f"{name} is empty. It needs a header and at least one row.")
    raise SumfitError(
        f"{name} has the sheets {listed(sheet.name for sheet in sheets)}. Name one with --sheet."
    )


def _is_plain(given: Path, path: Path, reading: Reading) -> bool:
    """A ``.txt`` file or a pipe that has no header with the column of inputs."""
    if (given == path and given.suffix.lower() != ".txt") or _opening(path):
        return False
    lines = islice(
        records.text_lines(path, str(given), reading.encoding or records.encoding_of(path)), 20
    )
    cells = {folded(cell) for line in lines for cell in re.split(r'[,;\t|"{}:]', line)}
    return cells.isdisjoint(map(folded, named_columns(reading.columns) or LIKELY_NAMES))


def _opening(path: Path) -> bytes:
    with path.open("rb") as file:
        opening = file.read(OPENING_BYTES)
    return opening if opening.startswith((b"PK\x03\x04", b"PAR1")) or is_model(opening) else b""


def _sheets(path: Path, name: str, reading: Reading) -> list[Sheet]:
    suffix, opening = path.suffix.lower(), _opening(path)
    if is_model(opening):
        raise SumfitError(f"{name} is a model, not data. To add it to another, use merge.")
    if suffix == ".parquet" or opening.startswith(b"PAR1"):
        return [records.parquet(path, name)]
    if suffix in _WORKBOOKS or opening:
        return records.workbook(path, name)
    if suffix in IMAGE_SUFFIXES:
        raise SumfitError(f"{name} is one image. Name its folder, or to predict leave --input out.")
    if suffix in {".gz", ".bz2", ".xz", ".zst", ".npy", ".pkl"}:
        raise SumfitError(f"{name} is a {suffix} file. Unpack it, or save it as a table or .npz.")
    encoding = reading.encoding or records.encoding_of(path)
    first = next((line for line in records.text_lines(path, name, encoding) if line.strip()), "")
    if suffix in {".jsonl", ".ndjson", ".json"} or first.lstrip().startswith('{"'):
        return [records.json_lines(path, name, encoding)]
    delimiter = {"tab": "\t", "\\t": "\t"}.get(reading.delimiter or "", reading.delimiter)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise SumfitError(f"The delimiter is {delimiter!r}. Give one character, or 'tab'.")
    return [records.delimited(path, name, encoding, delimiter, not reading.no_quoting)]
