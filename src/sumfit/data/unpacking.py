"""Turning a pipe or a compressed file into a plain file, which can be read more than once."""

import atexit
import bz2
import gzip
import lzma
import shutil
import sys
import zlib
from pathlib import Path
from tempfile import mkdtemp
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

from sumfit.data.sheets import unreadable
from sumfit.errors import SumfitError, listed


def _zstandard(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(path, compression="zstd")


def _only_member(path: Path) -> IO[bytes]:
    archive = ZipFile(path)
    names = [
        n for n in archive.namelist() if not n.endswith("/") and not n.startswith(("__MACOSX", "."))
    ]
    if len(names) != 1:
        raise SumfitError(f"{path} holds {listed(names) or 'no file'}. Unpack it, and name one.")
    return archive.open(names[0])


OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _zstandard}
OPENERS[".zip"] = _only_member


def plain_file(given: Path) -> tuple[Path, str]:
    """A file that can be read twice, and its name for messages."""
    name = "standard input" if str(given) == "-" else str(given)
    if str(given) == "-":
        return _copied(sys.stdin.buffer, "input"), name
    if not given.exists():
        raise SumfitError(f"{given} does not exist. Check the path.")
    if not given.is_file():
        return _copied(given.open("rb"), "input"), name
    if given.suffix.lower() not in OPENERS:
        return given, name
    faults = (OSError, EOFError, BadZipFile, RuntimeError, lzma.LZMAError, zlib.error)
    with unreadable(name, given.suffix, *faults):
        stream = OPENERS[given.suffix.lower()](given)
        inner = Path(stream.name if given.suffix.lower() == ".zip" else given.stem)
        return _copied(stream, f"input{inner.suffix}"), name


def _copied(stream: IO[bytes], name: str) -> Path:
    folder = mkdtemp(prefix="sumfit-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with Path(folder, name).open("wb") as sink, stream:
        shutil.copyfileobj(stream, sink)
    return Path(folder, name)
