"""Embeddings in an ``.npz`` file, streamed from the archive rather than loaded whole."""

import json
import shutil
import zlib
from collections.abc import Iterator
from itertools import chain
from math import prod
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from sumfit.core.arrays import Array
from sumfit.data.columns import check_saved_columns
from sumfit.data.examples import Examples
from sumfit.data.labels import any_several
from sumfit.data.sheets import unreadable
from sumfit.data.source import ReadOptions, Source
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import VECTOR
from sumfit.errors import SumfitError, listed
from sumfit.storage.format import parse_json, reporting_damage
from sumfit.storage.places import replacing

CHUNK_ROWS = 1024
_FAULTS = (BadZipFile, EOFError, KeyError, ValueError, zlib.error)


class NpzSource(Source):
    """The arrays ``X`` and ``y``, or those of one split, such as ``X_train`` and ``y_train``."""

    def __init__(self, path: Path, name: str, file: IO[bytes], options: ReadOptions) -> None:
        self.name, self.notes, self._path = name, [], path
        with unreadable(name, ".npz", *_FAULTS), ZipFile(file) as archive:
            keys = [entry.removesuffix(".npy") for entry in archive.namelist()]
            suffix = "" if "X" in keys else f"_{options.split}"
            self._keys = {"x": f"X{suffix}"} | ({"y": f"y{suffix}"} if options.labelled else {})
            if "values" in options.columns:
                self._keys["values"] = options.columns["values"][0] + suffix
            if task := options.columns.get("task") or options.columns.get("time"):
                self._keys["task"] = task + suffix
            if not set(self._keys.values()) <= set(keys):
                raise SumfitError(
                    f"{name} has the arrays {listed(keys)}. It needs {listed(self._keys.values())}"
                    f"{', or the same without the suffix' if suffix else ''}."
                )
            self.has_test_rows = bool(suffix) and "X_test" in keys
            self._check_shapes(archive)
            self._encoder, self._columns = None, {}
            if "sumfit" in keys:
                with reporting_damage(name):
                    origin = parse_json(npy.read_array(archive.open("sumfit.npy")).item())
                    self._encoder = Encoder.from_record(origin["encoder"])
                    self._columns = check_saved_columns(origin["columns"])
            self._columns |= {k: v for k, v in options.columns.items() if k in ("task", "time")}

    def __iter__(self) -> Iterator[Examples]:
        with unreadable(self.name, ".npz", *_FAULTS), ZipFile(self._path) as archive:
            streams = [_read_chunks(archive.open(f"{key}.npy")) for key in self._keys.values()]
            for chunk, (x, *others) in enumerate(zip(*streams, strict=True)):
                lists = dict(zip(list(self._keys)[1:], map(_python_values, others), strict=True))
                yield Examples(
                    VECTOR,
                    x,
                    lists.get("y"),
                    self._columns,
                    self._encoder,
                    typed=False,
                    file=self.name,
                    source=f"{self.name} row",
                    numbers=range(chunk * CHUNK_ROWS, chunk * CHUNK_ROWS + len(x)),
                    tasks=lists.get("task"),
                    values=np.c_[lists["values"]] if "values" in lists else None,
                )

    def _check_shapes(self, archive: ZipFile) -> None:
        """Raise unless X is a matrix of numbers, and the others have a plain value for each row."""
        headers = {key: _read_header(archive.open(f"{key}.npy")) for key in self._keys.values()}
        shape, _, dtype = headers.pop(self._keys["x"])
        if len(shape) != 2 or dtype.kind not in "biuf":
            raise SumfitError(
                f"{self._keys['x']} in {self.name} is {dtype} of shape {shape}. "
                "It must be a two-dimensional array of numbers."
            )
        for key, (label_shape, _, label_type) in headers.items():
            if label_type.hasobject:
                raise SumfitError(
                    f"{key} in {self.name} holds pickled objects, which are unsafe to load. "
                    f"Save it as np.asarray({key}, dtype=str)."
                )
            if label_shape not in [shape[:1], (shape[0], 1)]:
                raise SumfitError(
                    f"{self.name} has {shape[0]:,} rows, but {key} has the shape {label_shape}. "
                    "Give one value for each row."
                )


def write_npz(path: Path, parts: Iterator[Examples], rows: int) -> None:
    """Stream embeddings to a file, with the encoder that made them and the columns they had."""
    first, labels = next(parts), []
    if any_several(first.labels or []):
        raise SumfitError("An .npz holds one label for each row. Learn the table itself instead.")
    dtype = np.result_type(first.inputs.dtype, np.float32)
    header = {"descr": dtype.str, "fortran_order": False, "shape": (rows, first.inputs.shape[1])}
    origin = {"encoder": first.encoder and first.encoder.record(), "columns": first.columns}
    with replacing(path) as file, ZipFile(file, "w") as archive:
        with archive.open("X.npy", "w", force_zip64=True) as entry:
            npy.write_array_header_1_0(entry, header)
            for part in chain([first], parts):
                entry.write(part.inputs.astype(dtype).tobytes())
                labels += part.labels or []
        others = {"sumfit": json.dumps(origin), **({"y": labels} if labels else {})}
        for key, value in others.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                npy.write_array(entry, np.array(value))


def _python_values(y: Array) -> list[Any]:
    """Return an array as a flat list, with bytes as texts and times as the texts of their days."""
    y = y.astype("datetime64[D]").astype(str) if y.dtype.kind == "M" else y
    return (np.char.decode(y, "utf-8") if y.dtype.kind == "S" else y).ravel().tolist()


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, Any]:
    """Return an ``.npy`` array's shape, whether it is stored by columns, and its type."""
    short = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(file)


def _read_chunks(file: IO[bytes]) -> Iterator[Array]:
    """Yield an ``.npy`` array, ``CHUNK_ROWS`` rows at a time."""
    shape, by_columns, dtype = _read_header(file)
    starts = range(0, shape[0], CHUNK_ROWS)
    if by_columns and starts:  # rows lie all over the entry, and an archive cannot seek cheaply
        with TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.flush()
            for start in starts:
                whole = np.memmap(copy, dtype, "r", shape=shape, order="F")
                yield np.array(whole[start : start + CHUNK_ROWS], order="C")
        return
    for start in starts:
        rows = (min(CHUNK_ROWS, shape[0] - start), *shape[1:])
        yield np.frombuffer(file.read(prod(rows) * dtype.itemsize), dtype).reshape(rows)
