"""Embeddings in an ``.npz`` file, streamed from the archive rather than loaded whole."""

import json
import shutil
import zlib
from collections.abc import Iterator
from math import prod
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from sumfit.backbones.encoder import Encoder
from sumfit.core.arrays import Array
from sumfit.data.records import unreadable
from sumfit.data.source import CHUNK_ROWS, Reading, Source
from sumfit.errors import SumfitError, listed
from sumfit.learners.examples import Examples

_FAULTS = (BadZipFile, EOFError, KeyError, ValueError, zlib.error)


class NpzSource(Source):
    def __init__(self, path: Path, name: str, reading: Reading) -> None:
        self.name, self.notes, self._path = name, [], path
        with unreadable(name, ".npz", *_FAULTS), ZipFile(path) as archive:
            keys = [entry.removesuffix(".npy") for entry in archive.namelist()]
            suffix = "" if "X" in keys else f"_{reading.split}"
            self._keys = [f"X{suffix}", f"y{suffix}"][: 1 + reading.labelled]
            if not set(self._keys) <= set(keys):
                raise SumfitError(
                    f"{name} holds the arrays {listed(keys)}. It needs X and y, or "
                    f"X_{reading.split} and y_{reading.split}."
                )
            self._check([_header(archive.open(f"{key}.npy")) for key in self._keys])
            self.encoder = None
            if "encoder" in keys:
                record = npy.read_array(archive.open("encoder.npy")).item()
                self.encoder = Encoder.from_record(json.loads(record))

    def __iter__(self) -> Iterator[Examples]:
        with unreadable(self.name, ".npz", *_FAULTS), ZipFile(self._path) as archive:
            streams = [_chunks(archive.open(f"{key}.npy")) for key in self._keys]
            for chunk, (x, *y) in enumerate(zip(*streams, strict=True)):
                yield Examples(
                    "vector",
                    x,
                    _labels(y[0]) if y else None,
                    encoder=self.encoder,
                    typed=False,
                    source=f"{self.name} row",
                    numbers=range(chunk * CHUNK_ROWS, chunk * CHUNK_ROWS + len(x)),
                )

    def _check(self, headers: list[tuple[tuple[int, ...], bool, Any]]) -> None:
        (shape, _, dtype), *labels = headers
        if len(shape) != 2 or dtype.kind not in "biuf":
            raise SumfitError(
                f"{self._keys[0]} in {self.name} is {dtype} of shape {shape}. "
                "It must be a two-dimensional array of numbers."
            )
        for label_shape, _, label_type in labels:
            if label_type.hasobject:
                raise SumfitError(
                    f"{self._keys[1]} in {self.name} holds pickled objects, which are unsafe to "
                    "load. Save the labels as np.asarray(y, dtype=str)."
                )
            if label_shape not in [shape[:1], (shape[0], 1)]:
                raise SumfitError(
                    f"{self.name} has {shape[0]:,} rows but labels of shape {label_shape}. "
                    "Give one label for each row."
                )


def _labels(y: Array) -> list[Any]:
    return (np.char.decode(y, "utf-8") if y.dtype.kind == "S" else y).ravel().tolist()


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, Any]:
    short = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(file)


def _chunks(file: IO[bytes]) -> Iterator[Array]:
    shape, by_columns, dtype = _header(file)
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
