"""The record of columns that a model or a batch keeps: a dict of column names by role.

    text, image, embedding   the input that an encoder reads or made
    features                 the cells of a plain table: its numbers, categories and dates
    beside                   the cells beside a text or an embedding
    kinds                    the kind of each cell, left out if they are all numbers
    ignored                  the columns that are left out
    label, values            a classifier's answers, or a regression's
    task, time               the column that gives each row's task
    id                       the column of the rows' IDs

A file adds how it was written: the labels' ``separator``, a ``decimal`` comma and, if it had no
header, all its ``unheaded`` columns but the label.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from sumfit.errors import SumfitError, expect, listed, quoted
from sumfit.linalg import Array, Matrix, unit_rows

NUMBER, CATEGORY, DATE = "number", "category", "date"
TEXT_FIELD, EMBEDDING, IGNORE = "text", "embedding", "ignore"
NOT_CELLS = (TEXT_FIELD, EMBEDDING, IGNORE)
KINDS = (NUMBER, CATEGORY, DATE, *NOT_CELLS)
"""What a column may be read as. A date's format, or a number's unit, may follow a colon."""
EMPTY = "empty"
"""The kind of a column that has had nothing but gaps. The first rows that fill it settle it."""
RAW, EMBEDDINGS = "raw", "embeddings"
Asked: TypeAlias = str | Mapping[Any, str] | None
"""How a user wants rows read: as ``RAW`` columns, as ``EMBEDDINGS``, or with kinds by column."""
EXPORTED_COLUMNS = ("labelled_by", "predicted", "confidence", "sure_enough")
"""What the labelling page's export adds beside the labels. They are never picked as input."""
INPUT_ROLES = ("text", "image", EMBEDDING, "features")
_LIST_ROLES = ("features", "beside", "kinds", "ignored", "values", "unheaded")

UNIX_TIME = re.compile(r"1\d{9}(\d{3})*(\.\d+)?")

# The rules of thumb by which ``are_embeddings`` tells embeddings from a table's raw columns.
FEWEST_EMBEDDED, FEWEST_OF_UNIT_LENGTH = 65, 16  # shorter rows lose nothing as columns
MOST_IN_LEVEL = 0.7  # the share of the rows' squared size that their means may account for
DROWNED_SPREAD = 0.1  # a column is drowned if it varies by less than this part of a usual number
MOST_DROWNED, MOST_DROWNED_IN_FEW_ROWS, FEW_ROWS = 0.02, 0.3, 16  # as shares of the columns
# And those of ``size_tells_classes``. Its gaps are in the logarithm of a length.
FEWEST_ERRORS, LEAST_ERROR_SHARE = 8, 0.05
CLEAR_GAP, LEAST_GAP = 2, 0.01  # in rows' usual gaps from their class; and above any rounding


def unix_seconds(times: Any) -> Any:
    """Convert Unix times from 1973 on to seconds, from seconds, milliseconds or a finer unit."""
    return times / 1000 ** np.floor(np.log10(times / 1e8) / 3)


def numbered_names(count: int) -> list[str]:
    """Return names for columns that have none."""
    return [f"column {n}" for n in range(1, count + 1)]


def names_in_role(names: Any) -> list[Any]:
    """Return a role's entry in a record as a list, whether it is one name or several."""
    return names if isinstance(names, list) else [names]


def base_kind(kind: str) -> str:
    """Return a column's kind without any format or unit."""
    return kind.partition(":")[0]


def cell_kinds(columns: Mapping[str, Any]) -> dict[str, str]:
    """Return the kind of each column that is a cell, in the record's order."""
    names = columns.get("beside") or columns.get("features", [])
    return dict(zip(names, columns.get("kinds") or [NUMBER] * len(names), strict=True))


def coded_columns(columns: Mapping[str, Any]) -> list[str]:
    """Return the names of the columns of categories and dates, whose cells hold codes."""
    kinds = cell_kinds(columns) if "kinds" in columns else {}
    return [name for name, kind in kinds.items() if base_kind(kind) not in (NUMBER, EMPTY)]


def all_kinds(columns: Mapping[str, Any]) -> dict[str, str]:
    """Return the kind of each cell, text, embedding and ignored column of a record."""
    kinds = cell_kinds(columns)
    for role, kind in [("text", TEXT_FIELD), ("embedding", EMBEDDING), ("ignored", IGNORE)]:
        kinds |= dict.fromkeys(names_in_role(columns.get(role, [])), kind)
    return kinds


def used_columns(columns: Mapping[str, Any]) -> list[str]:
    """Return the names of a record's input columns, which leaves out the ignored ones."""
    names = [name for name, kind in all_kinds(columns).items() if kind != IGNORE]
    return names + names_in_role(columns.get("image", []))


def joined_columns(mine: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's record with what a batch or a shard adds. Raise if their kinds differ."""
    kinds, others = cell_kinds(mine), cell_kinds(theirs)
    for name in kinds.keys() & others.keys():
        both = {DATE if base_kind(k) == DATE else k for k in (kinds[name], others[name])} - {EMPTY}
        if len(both) > 1:
            raise SumfitError(
                f"The model reads the column {quoted(name)} as {quoted(kinds[name])}, and that "
                f"cannot change to {quoted(others[name])}. Leave that kind out, start a shard "
                "with --like, or start a new model."
            )
        if kinds[name] in (EMPTY, DATE) and others[name] != EMPTY:
            kinds[name] = others[name]
    if theirs.keys() & {"task", "time"}:  # these follow the latest file
        mine = {role: names for role, names in mine.items() if role not in ("task", "time")}
    if "id" in theirs:
        mine = {**mine, "id": theirs["id"]}
    joined = {**theirs, **mine, "kinds": list((kinds or others).values())}
    return {k: v for k, v in joined.items() if k != "kinds" or set(v) - {NUMBER}}


def require_valid_columns(asked: Any) -> Asked:
    """Return a user's ``columns=`` argument, or raise if it is not a valid ``Asked``."""
    if asked is None or (isinstance(asked, str) and asked in (RAW, EMBEDDINGS)):
        return asked
    if isinstance(asked, Mapping) and all(
        kind in KINDS or str(kind).startswith((f"{DATE}:", f"{NUMBER}:")) for kind in asked.values()
    ):
        return dict(asked)
    raise SumfitError(
        f"The columns are given as {quoted(asked)}. Give {RAW!r}, {EMBEDDINGS!r}, or for some "
        f"columns by name one of {listed(KINDS)}."
    )


def are_embeddings(x: Matrix) -> bool:
    """Return whether rows of numbers lose nothing when only their rounded direction is kept.

    They do lose if columns have units of their own, since the large ones drown the small.
    """
    if sparse.issparse(x):
        return bool(x.shape[1] >= FEWEST_EMBEDDED)
    with np.errstate(all="ignore"):
        x = x.astype(np.float64)
        filled = x[x != 0]
        if np.isnan(filled).any() or 2 * (filled == np.rint(filled)).sum() >= len(filled):
            return False  # gaps, or counts, scores and flags
        has_unit_length = np.allclose(np.linalg.norm(x, axis=1), 1, atol=0.01)
        if has_unit_length and x.shape[1] >= FEWEST_OF_UNIT_LENGTH:
            return True
        if x.shape[1] < FEWEST_EMBEDDED:
            return False
        x /= np.abs(filled).max()
        if np.square(x.mean(axis=1)).sum() > MOST_IN_LEVEL * np.square(x).mean(axis=1).sum():
            return False  # readings in one unit, whose common level may be what matters
        # A few rows do not show how columns vary, but they do show their sizes.
        are_few = len(np.unique(x, axis=0)) < FEW_ROWS
        spreads = np.sqrt(np.square(x).mean(axis=0)) if are_few else x.std(axis=0)
        drowned = spreads[spreads > 0] < DROWNED_SPREAD * np.sqrt(np.square(x).mean())
        return bool(drowned.mean() < (MOST_DROWNED_IN_FEW_ROWS if are_few else MOST_DROWNED))


def size_tells_classes(x: Array, classes: Array) -> bool:
    """Return whether rows' lengths would mend most of the errors that their directions make.

    Every other row of a class is answered by the nearest mean of the rest. An error is mended if
    the row's length is much nearer that of its own class than that of the answer.
    """
    lengths, unit = np.log(np.linalg.norm(x, axis=1) + 1e-300), unit_rows(x)
    order = np.argsort(classes, kind="stable")
    known, held = order[::2], order[1::2]
    held = held[np.isin(classes[held], present := np.unique(classes[known]))]
    classes = np.searchsorted(present, classes)
    member = np.equal.outer(np.arange(len(present)), classes[known])
    shares = member / member.sum(axis=1, keepdims=True)
    means, usual = shares @ unit[known], shares @ lengths[known]
    answers = (unit[held] @ means.T - np.square(means).sum(axis=1) / 2).argmax(axis=1)
    errors = np.count_nonzero(answers != classes[held])
    if errors < max(FEWEST_ERRORS, LEAST_ERROR_SHARE * len(held)):
        return False
    to_class, to_answer = (np.abs(lengths[held] - usual[k]) for k in (classes[held], answers))
    margin = max(CLEAR_GAP * np.median(to_class), LEAST_GAP)
    return bool(2 * np.count_nonzero(to_answer > to_class + margin) > errors)


def in_column_order(x: Matrix, given: Sequence[str] | None, known: Sequence[str] | None) -> Matrix:
    """Return ``x`` with its ``given`` columns in the ``known`` order, if both have names."""
    if not given or not known or list(given) == list(known):
        return x
    check_same_columns(given, known)
    position = {name: column for column, name in enumerate(given)}
    return x[:, [position[name] for name in known]]


def check_same_columns(given: Sequence[str], known: Sequence[str]) -> None:
    """Raise unless the ``given`` names are the ``known`` ones, in any order."""
    present = set(given)
    missing, extra = [n for n in known if n not in present], sorted(present - set(known))
    if missing or extra or len(given) != len(known):
        raise SumfitError(
            f"The columns are not those of the model. Missing: {listed(missing) or 'none'}. "
            f"Unknown: {listed(extra) or 'none'}. Pass exactly the columns {listed(known)}."
        )


def check_saved_columns(columns: Any) -> dict[str, Any]:
    """Return the record of columns that a file holds, or raise if it is damaged."""
    for role, value in columns.items():
        if role in _LIST_ROLES or (role in ("text", "label") and type(value) is list):
            expect(type(value) is list and all(type(n) is str for n in value), "column names")
        else:
            expect(type(value) in ((float,) if role == "at_least" else (str, int)), "a column name")
    kinds = set(map(base_kind, cell_kinds(columns).values()))
    expect(kinds <= {NUMBER, CATEGORY, DATE, EMPTY}, "kinds of column")
    return columns
