"""The schema of a table: the kind and role of each column, inferred alike for every front end."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from sumfit.data import Examples, Reading, parsing, recognition
from sumfit.data import columns as record
from sumfit.data.columns import CATEGORY, EMBEDDING, EMPTY, IGNORE, NOT_CELLS, NUMBER, TEXT_FIELD
from sumfit.data.labels import folded
from sumfit.data.parsing import Frame, in_column
from sumfit.encoders.kinds import CELLS, COLUMN_KINDS, TEXT, VECTOR, Where, check_cell_sizes
from sumfit.errors import SumfitError, listed, quoted
from sumfit.limits import MAX_TABLE_COLUMNS

_TARGET_ROLES = ("label", "values", "task", "time")
_IMAGE = "image"  # the kind of a column of image paths, which is read with no other
_INPUT_FLAGS = "--text, --image or --features"


@dataclass(frozen=True)
class Schema:
    """How a table is read. Its fields become those of the same names in ``Examples``."""

    columns: dict[str, Any]
    declared: tuple[str, ...]
    notes: Sequence[str]

    def read_inputs(
        self, frame: Frame, where: Where, mark: str = ".", folder: Path = Path()
    ) -> Examples:
        """Return a frame's inputs as a batch. A column that it lacks is one of gaps.

        ``mark`` is the decimal mark of written numbers, and paths are relative to ``folder``.
        """
        columns, kinds = self.columns, record.cell_kinds(self.columns)
        rows = len(next(iter(frame.values())))
        cells = np.full((rows, len(kinds)), np.nan, order="F")
        for at, (name, kind) in enumerate(kinds.items()):
            if name in frame:
                cells[:, at] = parsing.cell_column(frame[name], kind, mark, in_column(where, name))
        if "kinds" in columns or "beside" in columns:  # where a huge number would pass for a code
            are_numbers = [record.base_kind(kind) == NUMBER for kind in kinds.values()]
            check_cell_sizes(np.where(are_numbers, cells, 0), where, list(kinds))
        shared: dict[str, Any] = {"beside": cells if "beside" in columns else None, **vars(self)}
        if "embedding" in columns:
            name = columns["embedding"]
            vectors = parsing.vector_column(frame[name], in_column(where, name))
            return Examples(VECTOR, vectors, **shared)
        for role in columns.keys() & COLUMN_KINDS.keys():
            input_kind, fields = COLUMN_KINDS[role], []
            for name in record.names_in_role(columns[role]):
                texts = parsing.texts_of(frame[name]) if name in frame else [""] * rows
                fields.append([input_kind.from_cell(text, folder) for text in texts])
            inputs = fields[0] if len(fields) == 1 else list(zip(*fields, strict=True))
            return Examples(input_kind, inputs, **shared)
        return Examples(CELLS if "kinds" in columns else VECTOR, cells, **shared)


@dataclass(frozen=True)
class FileRules:
    """What ``infer_schema`` needs to pick the label and the inputs from among a file's columns."""

    labelled: bool
    """Whether the file must have labels. If not, a column named as a label is still no input."""
    partly_labelled: bool
    """Whether such a column is then read as the labels."""
    uses_extra_columns: bool
    """Whether other columns are taken beside a text or an embedding, unasked."""
    refuse_unclear: Callable[[str, str], NoReturn]
    """Raises that no column obviously has a role, given that role and the flags that name one."""
    check_header: Callable[[str], None]
    """Raises if the name of the answers' column suggests that the first row is data."""
    repeated: Collection[str]
    """The names that several of its columns have."""
    id_column: str | None
    """The column of the rows' IDs, which is picked for nothing else."""


def infer_schema(
    frame: Frame,
    reading: Reading,
    *,
    file: FileRules | None = None,
    has_names: bool = True,
    may_lack_columns: bool = False,
) -> Schema:
    """Return the kind and role of each column, for the commands, Python, Dask and HTTP alike.

    What the model has on record and what the user declared come first. The other columns are
    recognised by their names and values.

    Args:
        frame: The table's rows, or a sample of them.
        reading: What the model and the user say of the columns, spelled as in the frame.
        file: Given for a file, which holds its own label and may hold much that is no input, so
            that columns are picked from it. Otherwise a caller has chosen them: all are meant as
            input, and they must be the model's.
        has_names: False if the frame's names are made up, as for a list of rows.
        may_lack_columns: True for records, where a field that no row has is a column of gaps.
    """
    declared, roles, notes = _declared_kinds(frame, reading), dict[str, Any](), list[str]()
    if file:
        roles = _target_roles(frame, reading, declared, file)
    else:
        _check_callers_columns(frame, reading, declared, may_lack_columns)

    if _has_fixed_inputs(reading, file):
        kinds = _fixed_kinds(frame, reading, declared)
    elif _are_text_fields(frame, reading):
        ignored = reading.columns.get("ignored", [])
        kinds = {name: IGNORE if name in ignored else TEXT_FIELD for name in frame}
    elif file:
        labels = {
            n: parsing.texts_of(frame[n]) for n in record.names_in_role(roles.get("label", []))
        }
        kinds = _picked_kinds(frame, reading, declared, roles, labels, file)
        kinds, notes = _without_leaks(frame, kinds, declared, labels)
    else:
        kinds = recognition.recognise(frame, declared, reading.counts_rows and has_names)
        if not (has_names or reading.asked) and _are_words_beside_text(kinds):
            kinds = dict.fromkeys(kinds, TEXT_FIELD)
        if left_out := listed(_names_of_kind(_without(kinds, declared), IGNORE)):
            notes.append(
                f"Left out as IDs or lists: {left_out}. To use one, give its kind in columns."
            )

    columns = roles | _record_of(kinds)
    if declared:
        record.joined_columns(reading.columns, columns)  # raises if a cell would change its kind
    # Commands name a text or an embedding by its role, so no front end counts those as declared.
    given = [n for n in declared if n in kinds and kinds[n] not in (TEXT_FIELD, EMBEDDING)]
    return Schema(columns, tuple(sorted(given)), notes)


def check_column_count(count: int, table: str) -> None:
    """Raise if a table is too wide, before each of its columns is looked at."""
    if count > MAX_TABLE_COLUMNS + len(_TARGET_ROLES):
        raise SumfitError(
            f"{table} has {count:,} columns, and the limit is {MAX_TABLE_COLUMNS:,}. Use fewer, or "
            "give embeddings as an array or an .npz."
        )


def _declared_kinds(frame: Frame, reading: Reading) -> dict[str, str]:
    """Return the kinds that the user gave, by name. A position from 0 may stand for a name."""
    if not isinstance(reading.asked, Mapping):
        return {}
    names = dict(enumerate(frame))
    return {str(names.get(key, key)): kind for key, kind in reading.asked.items()}


def _check_callers_columns(
    frame: Frame, reading: Reading, declared: Mapping[str, str], may_lack_columns: bool
) -> None:
    """Raise if a caller's columns or their kinds are not the model's, or a kind has no column."""
    for name, kind in record.all_kinds(reading.columns).items():
        if declared.get(name, kind) not in (kind, record.base_kind(kind)) and kind != EMPTY:
            raise SumfitError(
                f"The model reads the column {quoted(name)} as {quoted(kind)}, and that cannot "
                f"change to {quoted(declared[name])}. Leave it as it is, or start a new model."
            )
    if is_fixed := _has_fixed_inputs(reading, None):
        needed = record.used_columns(reading.columns)
        given = list(_without(frame, reading.columns.get("ignored", [])))
        if may_lack_columns or reading.columns.keys() >= {"text", "beside"}:
            given = list({*given, *needed})
        record.check_same_columns(given, needed)
    is_settled = is_fixed or _are_text_fields(frame, reading)
    if (unknown := declared.keys() - frame.keys()) and (reading.is_new or not is_settled):
        raise SumfitError(f"There is no column {listed(unknown)}. Name one of {listed(frame)}.")


def _has_fixed_inputs(reading: Reading, file: FileRules | None) -> bool:
    """Return whether the record or the user says which columns are the inputs.

    A model of texts or images alone does not bind a caller to its names.
    """
    if file or reading.is_new:
        return not reading.columns.keys().isdisjoint(record.INPUT_ROLES)
    return bool(record.cell_kinds(reading.columns)) or "embedding" in reading.columns


def _fixed_kinds(frame: Frame, reading: Reading, declared: Mapping[str, str]) -> dict[str, str]:
    """Return the kinds on record, with those of empty columns settled and declared ones added."""
    kinds = record.all_kinds(reading.columns)
    for name in filter(frame.__contains__, kinds | dict(declared)):
        known, wanted = kinds.get(name), declared.get(name)
        if known in (None, EMPTY):
            kind = recognition.kind_of_column(name, frame[name], wanted)
            must_be_cell = known == EMPTY and not reading.is_new
            kinds[name] = CATEGORY if must_be_cell and kind in NOT_CELLS else kind
        elif wanted and wanted != record.base_kind(known):
            kinds[name] = wanted
    return kinds | dict.fromkeys(record.names_in_role(reading.columns.get("image", [])), _IMAGE)


def _are_text_fields(frame: Frame, reading: Reading) -> bool:
    """Return whether the model has learned texts alone, and these columns are not embeddings."""
    has_learned_texts = reading.kind is TEXT and not reading.is_new
    return has_learned_texts and not all(map(parsing.has_numeric_type, frame.values()))


def _are_words_beside_text(kinds: Mapping[str, str]) -> bool:
    """Return whether a text has only categories beside it. With no names, those are its fields."""
    others = set(kinds.values()) - {TEXT_FIELD, IGNORE}
    return TEXT_FIELD in kinds.values() and bool(others) and others <= {CATEGORY, EMPTY}


def _target_roles(
    frame: Frame, reading: Reading, declared: Mapping[str, str], file: FileRules
) -> dict[str, Any]:
    """Return a file's roles that are no input. A label that nobody names is looked for."""
    roles = {role: names for role, names in reading.columns.items() if role in _TARGET_ROLES}
    if not roles.keys() & {"label", "values"}:
        taken = [*roles.values(), *declared, *record.used_columns(reading.columns), file.id_column]
        free = _without(frame, taken)
        if file.labelled:
            roles["label"] = recognition.find_label(free) or file.refuse_unclear("label", "--label")
        elif file.partly_labelled and (label := recognition.find_named_label(free)):
            roles["label"] = label
    answers = record.names_in_role(roles.get("label", [])) + roles.get("values", [])
    if len(answers) == 1:
        file.check_header(answers[0])
    return roles


def _picked_kinds(
    frame: Frame,
    reading: Reading,
    declared: Mapping[str, str],
    roles: Mapping[str, Any],
    labels: recognition.LabelTexts,
    file: FileRules,
) -> dict[str, str]:
    """Return the kinds of the columns with none of these roles, ignoring any that would mislead."""
    frame = _without(frame, [n for names in roles.values() for n in record.names_in_role(names)])
    if not roles.keys() & {"label", "values"}:  # rows to predict may still have their labels
        frame = _without(frame, [recognition.find_named_label(_without(frame, declared))])
    images = [name for name, column in frame.items() if recognition.holds_images(column)]
    if not frame or len(images) > 1:
        file.refuse_unclear("input", _INPUT_FLAGS)
    asked = {**declared, **dict.fromkeys(images, CATEGORY)}
    if frame.keys() >= set(record.EXPORTED_COLUMNS):
        asked = dict.fromkeys(record.EXPORTED_COLUMNS, IGNORE) | asked
    if file.id_column and file.id_column in frame:
        asked.setdefault(file.id_column, IGNORE)
    kinds = recognition.recognise(frame, asked, reading.counts_rows)
    if images and TEXT_FIELD in kinds.values():
        file.refuse_unclear("input", _INPUT_FLAGS)
    if images:
        return {images[0]: _IMAGE}
    kinds = _with_one_main_input(kinds, declared, file)
    has_main_input = TEXT_FIELD in kinds.values() or EMBEDDING in kinds.values()
    if set(kinds.values()) <= {IGNORE, EMPTY} and not declared:
        file.refuse_unclear("input, since all are empty or IDs", _INPUT_FLAGS)
    for name, column in frame.items() if has_main_input else ():
        if name not in declared and kinds[name] not in NOT_CELLS:
            may_add = file.uses_extra_columns and name not in file.repeated
            if not (may_add and recognition.adds_to_text(name, column, labels)):
                kinds[name] = IGNORE
    return kinds


def _without_leaks(
    frame: Frame, kinds: dict[str, str], declared: Collection[str], labels: recognition.LabelTexts
) -> tuple[dict[str, str], list[str]]:
    """Return the kinds with the columns that give the label away ignored, and a note of those."""
    leaks = [
        name
        for name, kind in kinds.items()
        if labels and name not in declared and kind not in (*NOT_CELLS, _IMAGE)
        if recognition.gives_any_label_away(frame[name], kind, labels)
    ]
    if not leaks:
        return kinds, []
    found = f"{listed(leaks)} would give the label away."
    if {kind for name, kind in kinds.items() if name not in leaks} <= {IGNORE, EMPTY}:
        return kinds, [f"{found} There is no other input."]
    flag = f"--{record.base_kind(kinds[leaks[0]])} {quoted(leaks[0])}"
    remedy = f"Left out. If one is honest, keep it as with {flag}."
    return kinds | dict.fromkeys(leaks, IGNORE), [f"{found} {remedy}"]


def _with_one_main_input(
    kinds: dict[str, str], declared: Mapping[str, str], file: FileRules
) -> dict[str, str]:
    """Return the kinds with all texts and embeddings ignored but the main one and its titles.

    A file's further prose is more likely a reply or a note than part of the input.
    """
    used = [name for name, kind in kinds.items() if kind not in (IGNORE, EMPTY)]
    if len(used) == 1 and kinds[used[0]] == CATEGORY and used[0] not in declared:
        return kinds | {used[0]: TEXT_FIELD}  # such as job titles
    texts, vectors = _names_of_kind(kinds, TEXT_FIELD), _names_of_kind(kinds, EMBEDDING)
    if main := recognition.best_named(texts, recognition.TEXT_NAMES):
        chosen = [main, *(name for name in texts if folded(name) in recognition.TITLE_NAMES)]
    elif len(chosen := vectors or texts) > 1:
        file.refuse_unclear("input", _INPUT_FLAGS)
    return kinds | {name: IGNORE for name in texts + vectors if name not in chosen}


def _record_of(kinds: Mapping[str, str]) -> dict[str, Any]:
    """Return the record of input columns with these kinds. Raise if no model could read them."""
    texts, vectors, images = (_names_of_kind(kinds, k) for k in (TEXT_FIELD, EMBEDDING, _IMAGE))
    if images and set(kinds.values()) - {_IMAGE, IGNORE}:
        raise SumfitError("An image is read with no other column. Name only its own.")
    if len(vectors) + bool(texts) > 1:
        raise SumfitError(
            f"A row can have texts or one embedding, and these have {listed(texts + vectors)}. "
            "Ignore all but one (--ignore; columns=)."
        )
    cells = {name: kind for name, kind in kinds.items() if kind not in (*NOT_CELLS, _IMAGE)}
    roles = {
        "image": images[0] if images else [],
        "text": texts[0] if len(texts) == 1 else texts,
        "embedding": vectors[0] if vectors else [],
        "beside" if texts or vectors else "features": list(cells),
        "kinds": list(cells.values()) if set(cells.values()) - {NUMBER} else [],
        "ignored": _names_of_kind(kinds, IGNORE),
    }
    return {role: names for role, names in roles.items() if names != []}


def _without(frame: Frame, names: Iterable[str | None]) -> Frame:
    """Return the frame less the named columns."""
    dropped = set(names)
    return {name: column for name, column in frame.items() if name not in dropped}


def _names_of_kind(kinds: Mapping[str, str], wanted: str) -> list[str]:
    return [name for name, kind in kinds.items() if kind == wanted]
