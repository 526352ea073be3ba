"""Which columns of a table hold the input and the label."""

from collections.abc import Mapping
from typing import Any

from sumfit.data.numbers import marks_fitting
from sumfit.data.table import Table
from sumfit.errors import SumfitError, listed
from sumfit.learners.examples import IMAGE_SUFFIXES
from sumfit.learners.labels import folded

INPUT_ROLES = ("text", "image", "features")
LIST_ROLES = ("features", "values")
FLAGS = {role: f"--{role}" for role in (*INPUT_ROLES, "label")}
FLAGS |= {"task": "--task-column", "values": "--target or --weight-column"}

# By rank: a column named as in the first group wins over those named as in the second.
_LABEL_NAMES = (
    {"label", "labels"},
    {"category", "categories", "class", "intent", "intents", "target", "tag", "tags", "topic", "y"},
)
_TEXT_NAMES = (
    {"text"},
    {"body", "comment", "content", "description", "message", "query", "question", "review"}
    | {"sentence", "ticket", "tweet", "utterance"},
)
LIKELY_NAMES = set().union(*_LABEL_NAMES, *_TEXT_NAMES, {"path", "image", "file"})
ID_NAMES = {"id", "index", "row", "unnamed: 0", "index level 0"}


def named_columns(roles: Mapping[str, Any]) -> list[str]:
    singles = [roles[role] for role in ("text", "image", "label", "task") if role in roles]
    return [*singles, *roles.get("features", []), *roles.get("values", [])]


def find_roles(
    table: Table, given: Mapping[str, Any], labelled: bool, numeric: bool
) -> dict[str, Any]:
    """Complete the given column names with those that are obvious, or else list the columns."""
    roles = dict(given)
    taken = {folded(name) for name in named_columns(roles)}
    free = {
        name: [row[column].strip() for row in table.sample]
        for column, name in enumerate(table.header)
        if name and folded(name) not in taken | ID_NAMES
    }
    if "label" not in roles and not numeric:
        label = _by_name(free, _LABEL_NAMES) or (_by_repeats(free) if labelled else None)
        if label:
            roles["label"] = label
            del free[label]
        elif labelled:
            raise _unclear(table, "label", "--label")
    if not labelled:
        roles.pop("label", None)
    if not any(role in roles for role in INPUT_ROLES):
        roles |= (
            {"features": list(free)}
            if numeric and free and not any(map(marks_fitting, free))
            else _input(table, free)
        )
    return roles


def _input(table: Table, free: dict[str, list[str]]) -> dict[str, Any]:
    images = [name for name, cells in free.items() if _mostly(cells, _is_image_path)]
    worded = [name for name, cells in free.items() if _mostly(cells, _is_worded)]
    prose = [name for name in worded if _mostly(free[name], lambda cell: len(cell.split()) > 2)]
    if len(images) == 1 and not prose:
        return {"image": images[0]}
    if not images:
        if text := _by_name(free, _TEXT_NAMES):
            return {"text": text}
        if len(prose) == 1 or len(worded) == len(free) == 1:
            return {"text": (prose or worded)[0]}
        if free and not worded and not any(map(marks_fitting, free)):
            return {"features": list(free)}
    raise _unclear(table, "input", "--text, --image or --features")


def _by_name(free: Mapping[str, Any], ranks: tuple[set[str], ...]) -> str | None:
    for names in ranks:
        if found := [name for name in free if folded(name) in names]:
            return found[0] if len(found) == 1 else None
    return None


def _by_repeats(free: dict[str, list[str]]) -> str | None:
    """The one column of a few repeated words. If its name is among them, there is no header."""
    found = [
        name
        for name, cells in free.items()
        if len(set(cells)) <= len(cells) / 2 and (_mostly(cells, _is_worded) or len(free) <= 2)
    ]
    headed = all(len(name.split()) <= 3 and name not in cells for name, cells in free.items())
    return found[0] if len(found) == 1 and headed else None


def _mostly(cells: list[str], test: Any) -> bool:
    filled = [cell for cell in cells if cell]
    return 2 * sum(map(test, filled)) > len(filled)


def _is_image_path(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def _is_worded(cell: str) -> bool:
    return not marks_fitting(cell)


def _unclear(table: Table, role: str, flags: str) -> SumfitError:
    return SumfitError(
        f"Cannot tell which column of {table.name} holds the {role}. Its columns are "
        f"{listed(table.names, 40)}. Name it with {flags}; if those are data, add a header row."
    )
