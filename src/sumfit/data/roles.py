"""Which columns of a file hold the label and the input, where flags and the model are silent."""

from collections.abc import Mapping
from typing import Any

from sumfit.data.columns import (
    CATEGORY,
    DATE,
    EMBEDDING,
    EMPTY,
    IGNORE,
    INPUT_ROLES,
    TEXT_FIELD,
    UNIX_TIME,
    all_kinds,
    names_in_role,
    roles_of,
)
from sumfit.data.labels import folded
from sumfit.data.parsing import (
    Column,
    Frame,
    is_fraction,
    is_numeric,
    marks_fitting,
    mostly,
    texts_of,
)
from sumfit.data.recognition import (
    TEXT_NAMES,
    TITLE_NAMES,
    kind_of_cell,
    kind_of_column,
    recognise,
    some_texts,
    words_in,
)
from sumfit.data.source import ReadOptions
from sumfit.data.table import Chunk, Table
from sumfit.encoders.kinds import IMAGE
from sumfit.errors import SumfitError, listed, quoted

# By rank: a column named as in the first group wins over those named as in the second.
_LABEL_NAMES = (
    {"label", "labels"},
    {"category", "categories", "class", "intent", "intents", "target", "tag", "tags", "topic", "y"},
)

LIKELY_NAMES = set().union(*_LABEL_NAMES, *TEXT_NAMES, {"path", "image", "file"})

_OTHER_ROLES = {
    "label": "--label",
    "task": "--task-column or --task",
    "time": "--time-column or --task",
    "values": "--target or --weight-column",
}

_LABELLING_NAMES = {"annotator", "annotation id", "lead time", "predicted", "confidence"}
"""What labelling tools, and ``predict``, add to a row."""

TWIN_ROWS = 50
"""In fewer rows, a column may match the label by chance."""


def needed_columns(roles: Mapping[str, Any]) -> dict[str, str]:
    """The columns that a file must have, and the flag that names each."""
    flags = {role: f"--{role}" for role in INPUT_ROLES} | {EMBEDDING: "--features"} | _OTHER_ROLES
    named = [
        (name, flag) for role, flag in flags.items() for name in names_in_role(roles.get(role, []))
    ]
    if len(dict(named)) < len(named):
        names = [name for name, _ in named]
        raise SumfitError(
            f"The column {quoted(max(names, key=names.count))} is named twice. Name another."
        )
    return dict(named)


def find_roles(table: Table, sample: Chunk, options: ReadOptions) -> dict[str, Any]:
    """Complete the given roles, as ``inputs.columns`` has them, with those that are obvious."""
    roles = _given_roles(table, options)
    named = {name: table.column(name, flag) for name, flag in needed_columns(roles).items()}
    if len(set(named.values())) < len(named):
        raise SumfitError(f"Two of {listed(named)} are one column of {table.name}. Name another.")
    asked = {
        table.column(name, f"--{kind.partition(':')[0]}"): kind
        for name, kind in options.kinds.items()
        if name != roles.get("time")  # which --date only gives a format
    }
    free = {
        n: sample.columns[at] for at, n in enumerate(table.header) if n and at not in named.values()
    }
    if "label" not in roles and "values" not in roles:
        taken = {table.header[at] for at in asked}
        unasked = {name: column for name, column in free.items() if name not in taken}
        label = _find_label(unasked, options.labelled)
        if options.labelled:
            roles["label"] = label or _refuse_unclear(table, "label", "--label")
        free = {name: column for name, column in free.items() if name not in names_in_role(label)}
    if options.has_header is None and table.header_hint:
        _check_has_header(
            table, sample, [*names_in_role(roles.get("label", [])), *roles.get("values", [])]
        )
    if not any(role in roles for role in INPUT_ROLES):
        return roles | _obvious_inputs(
            table, sample, free, roles, asked, options.mixes and options.is_new
        )
    kept = {role: names for role, names in roles.items() if role in (*_OTHER_ROLES, IMAGE.name)}
    return kept | roles_of(_named_inputs(table, sample, roles, asked, options.is_new))


def _given_roles(table: Table, options: ReadOptions) -> dict[str, Any]:
    """With no header, ``2`` stands for ``column 2``. The label ``a,b`` may be two columns."""

    def in_full(names: Any) -> Any:
        if isinstance(names, list):
            return list(map(in_full, names))
        return f"column {names}" if table.is_numbered and str(names).isdigit() else names

    roles = {
        role: names
        for role, names in options.columns.items()
        if options.labelled or role != "label"
    }
    if "," in str(label := roles.get("label")) and isinstance(label, str) and not table.find(label):
        roles["label"] = [name.strip() for name in label.split(",")]
    return {role: in_full(names) for role, names in roles.items()}


def _obvious_inputs(
    table: Table,
    sample: Chunk,
    free: Frame,
    roles: Mapping[str, Any],
    asked_at: Mapping[int, str],
    mixes: bool,
) -> dict[str, Any]:
    """The roles of the ``free`` columns. Unless it ``mixes``, a text is read with no others."""
    asked = {table.header[at]: kind for at, kind in asked_at.items()}
    images = [name for name, column in free.items() if _holds_images(column)]
    if not free or len(images) > 1:
        _refuse_unclear(table, "input", "--text, --image or --features")
    kinds = recognise(free, asked | dict.fromkeys(images, CATEGORY), "values" not in roles)
    if images and TEXT_FIELD not in kinds.values():
        return {IMAGE.name: images[0]}
    kinds = _with_one_input(table, kinds, asked, bool(images))
    names = names_in_role(roles.get("label", []))
    labels = {name: texts_of(sample.columns[table.column(name, "--label")]) for name in names}
    is_beside = TEXT_FIELD in kinds.values() or EMBEDDING in kinds.values()

    def is_used(name: str) -> bool:
        if name in asked or kinds[name] in (TEXT_FIELD, EMBEDDING, IGNORE):
            return True
        if is_beside:
            return mixes and _adds_to_text(name, free[name], labels)
        return not (_is_named_like(name, labels) and _is_twin(free[name], labels))

    return roles_of({name: kind if is_used(name) else IGNORE for name, kind in kinds.items()})


def _holds_images(column: Column) -> bool:
    return not is_numeric(column) and mostly(some_texts(column, 100), IMAGE.is_file_name)


def _named_inputs(
    table: Table, sample: Chunk, roles: Mapping[str, Any], asked: Mapping[int, str], is_new: bool
) -> dict[str, str]:
    """The kinds of the inputs that flags or a model name, and of any others ``asked`` for."""
    kinds, asked = all_kinds(roles), dict(asked)
    for name, kind in kinds.items():
        if found := table.find(name):
            column, wanted = sample.columns[found[0]], asked.pop(found[0], None)
            if kind == EMPTY:
                kinds[name] = (kind_of_column if is_new else kind_of_cell)(name, column, wanted)
            elif wanted and wanted != kind.partition(":")[0]:
                kinds[name] = wanted
    names = {at: table.header[at] for at in asked}
    return kinds | {n: kind_of_column(n, sample.columns[at], asked[at]) for at, n in names.items()}


def _with_one_input(
    table: Table, kinds: dict[str, str], asked: Mapping[str, str], has_images: bool
) -> dict[str, str]:
    """A file's further prose is more likely a reply or a note than part of the input."""
    used = [name for name, kind in kinds.items() if kind not in (IGNORE, EMPTY)]
    if len(used) == 1 and kinds[used[0]] == CATEGORY and used[0] not in asked:
        return kinds | {used[0]: TEXT_FIELD}  # such as job titles
    texts, vectors = ([n for n in used if kinds[n] == kind] for kind in (TEXT_FIELD, EMBEDDING))
    if main := _by_name(texts, TEXT_NAMES):
        chosen = [main, *(name for name in texts if folded(name) in TITLE_NAMES)]
    else:
        chosen = vectors or texts
    if has_images or (len(chosen) > 1 and not main):
        _refuse_unclear(table, "input", "--text, --image or --features")
    return kinds | {name: IGNORE for name in texts + vectors if name not in chosen}


def _adds_to_text(name: str, column: Column, labels: Mapping[str, list[str]]) -> bool:
    """Not if it never varies, or is the label in another form, or another flag beside a flag.

    Nor if it is a time, which would only tell when each class came into use.
    """
    values, flag = texts_of(column), {"0", "1"}
    is_time = kind_of_column(name, column).startswith(DATE) or mostly(values, UNIX_TIME.fullmatch)
    is_sibling = set(values) == flag and any(set(own) == flag for own in labels.values())
    is_label = _is_named_like(name, labels) or _is_twin(column, labels) or is_sibling
    return len(set(values)) > 1 and not (is_time or is_label or words_in(name) in _LABELLING_NAMES)


def _is_named_like(name: str, labels: Mapping[str, list[str]]) -> bool:
    """As ``label_text`` is, or ``queue_id`` beside ``queue``, or ``category`` beside ``intent``."""
    words = words_in(name).split()
    is_general = not set().union(*_LABEL_NAMES).isdisjoint(words[:1])
    return is_general or any(set(words_in(label).split()) < set(words) for label in labels)


def _is_twin(column: Column, labels: Mapping[str, list[str]]) -> bool:
    values = texts_of(column)
    return len(values) >= TWIN_ROWS and any(
        len(set(zip(values, own, strict=True))) == len(set(values)) == len(set(own))
        for own in labels.values()
    )


def _find_label(free: Frame, guesses: bool) -> str | list[str] | None:
    """By its name, or else as the one column of a few repeated words, or as columns of 0 and 1."""
    named = _by_name(list(free), _LABEL_NAMES)
    if named and folded(named) == "y" and mostly(some_texts(free[named]), is_fraction):
        return None  # a coordinate
    if named or not guesses:
        return named
    cells = {name: texts for name, column in free.items() if (texts := some_texts(column))}
    worded = [name for name, own in cells.items() if not mostly(own, marks_fitting)]
    repeating = [name for name, own in cells.items() if 2 * len(set(own)) <= len(own)]
    flags = [name for name, own in cells.items() if set(own) == {"0", "1"}]
    found = [name for name in repeating if name in worded or len(free) <= 2]
    has_text = any(kind_of_column(name, free[name]) == TEXT_FIELD for name in worded)
    if has_text and len(flags) > 1 and set(repeating) <= set(flags):
        return flags
    is_clear = len(found) == 1 and (has_text or not set(flags) - set(found))
    return found[0] if is_clear and all(len(name.split()) <= 3 for name in free) else None


def _check_has_header(table: Table, sample: Chunk, labels: list[str]) -> None:
    for name in labels if len(labels) == 1 else []:
        at = table.column(name, "--label")
        own = table.header[at]
        if folded(own) in LIKELY_NAMES:
            continue
        if own in map(str.strip, texts_of(sample.columns[at])) or (
            marks_fitting(own) and not own.isdigit()
        ):
            raise SumfitError(
                f"{table.name} seems to have no header: {quoted(own)} is like the other values of "
                "its column. Pass --no-header and name columns by number, as in --label "
                f"{at + 1}. If that row is a header, pass --header."
            )


def _by_name(names: list[str], ranks: tuple[set[str], ...]) -> str | None:
    for rank in ranks:
        if found := [name for name in names if folded(name) in rank]:
            return found[0] if len(found) == 1 else None
    return None


def _refuse_unclear(table: Table, role: str, flags: str) -> Any:
    raise SumfitError(
        f"Cannot tell which column of {table.name} holds the {role}. Its columns are "
        f"{listed(table.names, 40)}. Name it with {flags}{table.header_hint}."
    )
