"""A source of examples that can be read more than once, and the options for reading one."""

import json
import os
import shutil
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from math import prod
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Self, TypeVar
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from sumfit.data import Examples
from sumfit.data.columns import EMPTY, INPUT_ROLES, cell_kinds, check_saved_columns, names_in_role
from sumfit.data.labels import any_several, label_text
from sumfit.data.sheets import TextFile, read_text, unreadable
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import IMAGE, TEXT, VECTOR
from sumfit.errors import SumfitError, listed, quoted
from sumfit.linalg import Array
from sumfit.linalg.state import parse_json
from sumfit.storage.format import reporting_damage
from sumfit.storage.places import replacing

T = TypeVar("T")

_FLAGS = {"text": "--text", "image": "--image", "embedding": "--features", "features": "--features"}
_FLAGS |= {"label": "--label", "task": "--task-column or --task", "time": "--time-column or --task"}
_FLAGS |= {"values": "--target or --weight-column"}
_SPLIT_NAMES = {"train", "test", "val", "valid", "validation"}


@dataclass(frozen=True)
class ReadOptions:
    """How to read files. What is left at None is worked out from each file."""

    columns: Mapping[str, Any] = field(default_factory=dict)  # as ``choose_columns`` returns them
    kinds: Mapping[str, str] = field(default_factory=dict)  # what the user says some columns hold
    is_new: bool = True  # whether the model has yet to settle what it reads
    uses_extra_columns: bool = False  # whether a new model takes columns beside a text, unasked
    labelled: bool = True  # whether the file must have labels
    partly_labelled: bool = False  # take any labels that it plainly has, and give other rows ""
    id_column: str | None = None
    split: str = "train"  # which arrays to take from an .npz that has both train and test

    # How the files are written, as flags say.
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    has_header: bool | None = None
    sheet: str | None = None
    no_quoting: bool = False
    separator: str | None = None  # the character between labels in one cell

    # What earlier files showed.
    usual_decimal: str | None = None
    unheaded: Sequence[str] = ()  # if they had no header, their columns but the label
    declared: tuple[str, ...] = ()  # the columns whose kinds the user gave for the first

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise SumfitError(
                f"The decimal mark is {quoted(self.decimal)}. Give --decimal '.' or ','."
            )

    def as_recorded(self, recorded: Mapping[str, Any]) -> Self:
        """Return the options with what a model's record says of how its files are written."""
        return replace(
            self,
            separator=self.separator or recorded.get("separator"),
            usual_decimal=recorded.get("decimal"),
            unheaded=recorded.get("unheaded", ()),
        )

    def after(self, source: "Source") -> Self:
        """Return the options for the files after this one, which must have its columns."""
        if not source.roles:
            return self
        time = source.roles.get("time")  # whose format, unlike the inputs' kinds, is not on record
        return replace(
            self,
            columns=source.roles,
            kinds={name: kind for name, kind in self.kinds.items() if name == time},
            is_new=False,
            unheaded=source.roles.get("unheaded", self.unheaded),
            declared=source.declared,
        )


def choose_columns(
    recorded: Mapping[str, Any], **named: str | Sequence[str] | None
) -> dict[str, Any]:
    """Return columns by role. Inputs that a user ``named`` replace all those on record.

    A named text keeps the recorded columns beside it, and the label defaults to the recorded one.
    Raises if an image is named with other inputs.
    """
    lists = {role: [n] if isinstance(n, str) else list(n) for role, n in named.items() if n}
    features: Any = lists.pop("features", None)
    roles: dict[str, Any] = {role: n[0] if len(n) == 1 else n for role, n in lists.items()}
    if "image" in roles and (features or "text" in roles):
        raise SumfitError("An image is read with no other column. Name only its own.")
    if not (features or roles.keys() & set(INPUT_ROLES)):
        kept = (*INPUT_ROLES, "beside", "kinds", "ignored")
        if recorded.keys() & set(INPUT_ROLES):
            roles |= {role: recorded[role] for role in kept if role in recorded}
    elif features := features or ("text" in roles and recorded.get("beside")):
        kinds = cell_kinds(recorded)
        spelled = {name.casefold(): name for name in kinds}
        features = [spelled.get(str(name).casefold(), name) for name in features]
        roles["beside" if "text" in roles else "features"] = features
        roles["kinds"] = [kinds.get(name, EMPTY) for name in features]
    return ({"label": recorded["label"]} if "label" in recorded else {}) | roles


def task_columns(
    recorded: Mapping[str, Any], task: Any, column: str | None, time_column: str | None
) -> dict[str, str]:
    """Return the column of tasks or of times, named or on record. Raise if two ways are given."""
    given = {role: name for role, name in [("task", column), ("time", time_column)] if name}
    if len(given) + (task is not None) > 1:
        raise SumfitError("Give only one of --task, --task-column and --time-column.")
    if given or task is not None:
        return given
    return {role: recorded[role] for role in ("task", "time") if role in recorded}


def required_columns(roles: Mapping[str, Any], labelled: bool = True) -> dict[str, str]:
    """Return the columns that a file must have, each with its flag. Raise if one has two roles."""
    flags = {role: flag for role, flag in _FLAGS.items() if labelled or role != "label"}
    named = [(name, flags[role]) for role in flags for name in names_in_role(roles.get(role, []))]
    if len(dict(named)) < len(named):
        names = [name for name, _ in named]
        raise SumfitError(
            f"The column {quoted(max(names, key=names.count))} is named twice. Name another."
        )
    return dict(named)


def chunked(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield the items in lists of ``size``, of which the last may be shorter."""
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


class Source(ABC):
    """An opened file or folder. Each iteration reads it anew, in batches."""

    name: str
    notes: list[str]  # what was worked out or passed over, to tell the user
    header: list[str] | None = None
    label_columns: Sequence[str] = ()  # as the header spells them
    roles: Mapping[str, Any] = {}  # a table's record of columns
    declared: tuple[str, ...] = ()  # as in ``Examples``
    unlabelled = 0  # how many rows the latest pass left out for want of a label
    blank = 0  # and for want of a text
    ids_left_out: Sequence[str] = ()  # the IDs of all those rows that have one
    has_test_rows = False  # whether it holds a second split, to test on

    @abstractmethod
    def __iter__(self) -> Iterator[Examples]: ...


class LinesSource(Source):
    """Plain text with one input on each line."""

    def __init__(self, file: TextFile) -> None:
        self.name, self.notes, self._file = file.name, [f"{file.name}: each line is one text"], file

    def __iter__(self) -> Iterator[Examples]:
        filled = (line for line in enumerate(self._file.lines(), 1) if line[1].strip())
        for lines in chunked(filled, TEXT.chunk_rows):
            texts, numbers = [text.rstrip("\r\n") for _, text in lines], [n for n, _ in lines]
            yield Examples(TEXT, texts, file=self.name, source=f"{self.name} line", numbers=numbers)


class FolderSource(Source):
    """Images, or else ``.txt`` files, in a folder for each class. A flat folder is one class."""

    def __init__(self, folder: Path, options: ReadOptions) -> None:
        self.name, self.notes, self._folder = str(folder), [], folder
        self._labelled = options.labelled or options.partly_labelled
        self._encoding, self._loose_are_a_class = options.encoding, not options.partly_labelled
        self._has_images = any(map(IMAGE.is_file_name, _visible_files(folder)))
        inputs = "images" if self._has_images else "texts"
        if options.columns.keys() & {"task", "time"}:
            raise SumfitError(f"{folder} has no column of tasks. Name its task with --task.")
        self._has_ids = options.id_column is not None
        if options.id_column not in (None, "name"):
            raise SumfitError(
                f"{folder} has no columns. To go by its files' names, give --id name."
            )
        strays, classes, loose, is_nested = Counter[str](), set(), [], False
        for path in _visible_files(folder):
            parts = path.relative_to(folder).parts
            if not self._is_input(path):
                strays[path.suffix.lower() or path.name] += 1
            elif len(parts) == 1:
                loose.append(path)
            else:
                classes.add(parts[0])
                is_nested |= len(parts) > 2
        if not classes and not loose:
            raise SumfitError(
                f"{folder} holds no images or .txt files. Name a folder of them, or a table's file."
            )
        if strays:
            count = strays.total()
            self.notes.append(f"{folder}: passed over {count:,} not {inputs}: {listed(strays)}")
        if not self._labelled:
            return
        loose = loose if self._loose_are_a_class else []
        if classes and loose:
            raise SumfitError(f"{loose[0]} is in no class's folder. Move it into one, or away.")
        if is_nested and classes <= _SPLIT_NAMES:
            raise SumfitError(
                f"{folder} holds the splits {listed(sorted(classes))}, not classes. Name one."
            )
        if loose:
            label = self._label_of(loose[0])
            self.notes.append(f"{folder}: all {inputs} are of the class {quoted(label)}")

    def __iter__(self) -> Iterator[Examples]:
        kind = IMAGE if self._has_images else TEXT
        for paths in chunked(filter(self._is_input, _visible_files(self._folder)), kind.chunk_rows):
            inputs = paths if self._has_images else [read_text(p, self._encoding) for p in paths]
            labels = list(map(self._label_of, paths)) if self._labelled else None
            places: dict[str, Any] = {"file": self.name, "source": "file", "numbers": paths}
            ids = [path.name for path in paths] if self._has_ids else None
            roles = {"id": "name"} if self._has_ids else {}
            yield Examples(kind, inputs, labels, roles, ids=ids, typed=False, **places)

    def _is_input(self, path: Path) -> bool:
        return IMAGE.is_file_name(path) if self._has_images else path.suffix.lower() == ".txt"

    def _label_of(self, path: Path) -> str:
        """Return the name of the top subfolder that holds a file, or else of the folder."""
        parts = path.relative_to(self._folder).parts
        if len(parts) == 1 and not self._loose_are_a_class:
            return ""
        return label_text(parts[0] if len(parts) > 1 else Path(os.path.abspath(path.parent)).name)  # noqa: PTH100


def _visible_files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files under a folder in order, following links but not loops, less hidden ones."""
    if folder.resolve() in above:
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in {"__MACOSX", "@eaDir"}:
            continue
        if path.is_dir():
            yield from _visible_files(path, above | {folder.resolve()})
        else:
            yield path


CHUNK_ROWS = 1024
_FAULTS = (BadZipFile, EOFError, KeyError, ValueError, zlib.error)


class NpzSource(Source):
    """The arrays ``X`` and ``y``, or those of one split, such as ``X_train`` and ``y_train``."""

    def __init__(self, path: Path, name: str, file: IO[bytes], options: ReadOptions) -> None:
        self.name, self.notes, self._path = name, [], path
        with unreadable(name, ".npz", *_FAULTS), ZipFile(file) as archive:
            keys = [entry.removesuffix(".npy") for entry in archive.namelist()]
            suffix = "" if "X" in keys else f"_{options.split}"
            self._keys = {"x": f"X{suffix}"}
            if options.labelled or (options.partly_labelled and f"y{suffix}" in keys):
                self._keys["y"] = f"y{suffix}"
            if "values" in options.columns:
                self._keys["values"] = options.columns["values"][0] + suffix
            if task := options.columns.get("task") or options.columns.get("time"):
                self._keys["task"] = task + suffix
            if options.id_column:
                self._keys["id"] = options.id_column + suffix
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
            self._columns |= {"id": options.id_column} if options.id_column else {}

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
                    ids=lists.get("id"),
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
    """Stream embeddings to a file, with their encoder and columns. Raise for lists of labels."""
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
