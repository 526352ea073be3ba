"""The record of a model's columns: their names by role, and the kind of each that is a cell.

``features`` lists the columns of a table. Beside a ``text`` or an ``embedding``, ``beside`` does.
``kinds`` runs parallel to either, and is left out if they are all numbers. ``ignored`` lists those
left out, ``values`` a regression's targets, and ``task`` or ``time`` the column that gives each
row's task. A file adds how it was written: the labels' ``separator``, a ``decimal`` comma, and if
it had no header, the ``unheaded`` columns but the label.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from sumfit.core.arrays import Matrix
from sumfit.errors import SumfitError, expect, listed, quoted

NUMBER, CATEGORY, DATE, TEXT_FIELD, EMBEDDING, IGNORE = KINDS = (
    *("number", "category", "date"),
    *("text", "embedding", "ignore"),
)
"""What a column may be read as. A date's format may follow a colon."""

EMPTY = "empty"
"""A column of nothing but gaps so far. The first rows that fill it settle its kind."""

RAW, EMBEDDINGS = "raw", "embeddings"
Asked: TypeAlias = str | Mapping[Any, str] | None
"""How a user wants rows read: as ``RAW`` columns, as ``EMBEDDINGS``, or with kinds by column."""

LIST_ROLES = ("features", "beside", "kinds", "ignored", "values", "unheaded")
INPUT_ROLES = ("text", "image", EMBEDDING, "features")

UNIX_TIME = re.compile(r"1\d{9}(\d{3})*(\.\d+)?")

FEWEST_EMBEDDED = 65
"""Shorter rows of numbers are too few to judge unless they have unit length. Nothing is lost by
reading them as columns."""


def unix_seconds(times: Any) -> Any:
    """From seconds, milliseconds or a finer unit, for any time from 1973 on."""
    return times / 1000 ** np.floor(np.log10(times / 1e8) / 3)


def numbered(count: int) -> list[str]:
    """Names for columns that have none."""
    return [f"column {n}" for n in range(1, count + 1)]


def names_in_role(names: Any) -> list[Any]:
    """The columns that have one role, whether that is one or several."""
    return names if isinstance(names, list) else [names]


def cell_kinds(columns: Mapping[str, Any]) -> dict[str, str]:
    """The kind of each column that is a cell, in the model's order."""
    names = columns.get("beside") or columns.get("features", [])
    return dict(zip(names, columns.get("kinds") or [NUMBER] * len(names), strict=True))


def coded_columns(columns: Mapping[str, Any]) -> list[str]:
    """Those of categories and dates."""
    kinds = cell_kinds(columns) if "kinds" in columns else {}
    return [name for name, kind in kinds.items() if kind not in (NUMBER, EMPTY)]


def all_kinds(columns: Mapping[str, Any]) -> dict[str, str]:
    """The kind of every input column on record. The inverse of ``roles_of``."""
    roles = {TEXT_FIELD: TEXT_FIELD, EMBEDDING: EMBEDDING, "ignored": IGNORE}
    named = {
        name: kind for role, kind in roles.items() for name in names_in_role(columns.get(role, []))
    }
    return cell_kinds(columns) | named


def roles_of(kinds: Mapping[str, str]) -> dict[str, Any]:
    texts, vectors, ignored = (
        [name for name, kind in kinds.items() if kind == wanted]
        for wanted in (TEXT_FIELD, EMBEDDING, IGNORE)
    )
    if len(vectors) + bool(texts) > 1:
        raise SumfitError(
            f"A row can have texts or one embedding, and these have {listed(texts + vectors)}. "
            "Ignore all but one (--ignore; columns=)."
        )
    cells = {
        name: kind for name, kind in kinds.items() if kind not in (TEXT_FIELD, EMBEDDING, IGNORE)
    }
    roles = {
        TEXT_FIELD: texts[0] if len(texts) == 1 else texts,
        EMBEDDING: vectors[0] if vectors else None,
        "beside" if texts or vectors else "features": list(cells),
        "kinds": list(cells.values()) if set(cells.values()) - {NUMBER} else None,
        "ignored": ignored,
    }
    return {role: names for role, names in roles.items() if names not in (None, [])}


def joined_columns(mine: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """A model's record, with what a batch or a shard adds. Refuses columns of another kind."""
    kinds, others = cell_kinds(mine), cell_kinds(theirs)
    for name in kinds.keys() & others.keys():
        pair = {kinds[name].partition(":")[0], others[name].partition(":")[0]} - {EMPTY}
        if len(pair) > 1:
            raise SumfitError(
                f"The model reads the column {quoted(name)} as a {kinds[name]}, and that cannot "
                f"change to a {others[name]}. Start a new model, or start shards like this one."
            )
        kinds[name] = (
            others[name] if kinds[name] in (EMPTY, DATE) and others[name] != EMPTY else kinds[name]
        )
    if theirs.keys() & {"task", "time"}:  # these follow the latest file
        mine = {role: names for role, names in mine.items() if role not in ("task", "time")}
    joined = {**theirs, **mine, "kinds": list((kinds or others).values())}
    return {k: v for k, v in joined.items() if k != "kinds" or set(v) - {NUMBER}}


def checked_request(asked: Any) -> Asked:
    if asked is None or (isinstance(asked, str) and asked in (RAW, EMBEDDINGS)):
        return asked
    if isinstance(asked, Mapping) and all(
        kind in KINDS or str(kind).startswith(f"{DATE}:") for kind in asked.values()
    ):
        return dict(asked)
    raise SumfitError(
        f"The columns are given as {quoted(asked)}. Give {RAW!r}, {EMBEDDINGS!r}, or for some "
        f"columns by name one of {listed(KINDS)}."
    )


def check_request_holds(asked: Mapping[str, str], columns: Mapping[str, Any]) -> None:
    for name, kind in all_kinds(columns).items():
        if asked.get(name, kind) not in (kind, kind.partition(":")[0]) and kind != EMPTY:
            raise SumfitError(
                f"The model reads the column {quoted(name)} as {quoted(kind)}, and that cannot "
                f"change to {quoted(asked[name])}. Leave it as it is, or start a new model."
            )


def are_embeddings(x: Matrix) -> bool:
    """Whether rows of numbers lose nothing when only their rounded direction is kept.

    They do lose if columns have units of their own, since the large ones drown the small.
    """
    if sparse.issparse(x):
        return bool(x.shape[1] >= FEWEST_EMBEDDED)
    with np.errstate(all="ignore"):
        x = x.astype(np.float64)
        filled = x[x != 0]
        if np.isnan(filled).any() or 2 * (filled == np.rint(filled)).sum() >= len(filled):
            return False  # gaps, or counts, scores and flags
        if x.shape[1] >= 16 and np.allclose(np.linalg.norm(x, axis=1), 1, atol=0.01):
            return True
        if x.shape[1] < FEWEST_EMBEDDED:
            return False
        x /= np.abs(filled).max()
        if np.square(x.mean(axis=1)).sum() > 0.7 * np.square(x).mean(axis=1).sum():
            return False  # readings in one unit, whose common level may be what matters
        # A few rows do not show how columns vary, but they do show their sizes.
        few = len(np.unique(x, axis=0)) < 16
        spreads = np.sqrt(np.square(x).mean(axis=0)) if few else x.std(axis=0)
        drowned = spreads[spreads > 0] < 0.1 * np.sqrt(np.square(x).mean())
        return bool(drowned.mean() < (0.3 if few else 0.02))


def in_column_order(x: Matrix, given: Sequence[str] | None, known: Sequence[str] | None) -> Matrix:
    """Put named columns in the order in which a model knows them."""
    if not given or not known or list(given) == list(known):
        return x
    check_same_columns(given, known)
    position = {name: column for column, name in enumerate(given)}
    return x[:, [position[name] for name in known]]


def check_same_columns(given: Sequence[str], known: Sequence[str]) -> None:
    present = set(given)
    missing, extra = [n for n in known if n not in present], sorted(present - set(known))
    if missing or extra or len(given) != len(known):
        raise SumfitError(
            f"The columns are not those of the model. Missing: {listed(missing) or 'none'}. "
            f"Unknown: {listed(extra) or 'none'}. Pass exactly the columns {listed(known)}."
        )


def check_saved_columns(columns: Any) -> dict[str, Any]:
    """Check the ``columns`` that a file holds."""
    for role, value in columns.items():
        if role in LIST_ROLES or (role in (TEXT_FIELD, "label") and type(value) is list):
            expect(type(value) is list and all(type(n) is str for n in value), "column names")
        else:
            expect(type(value) in ((float,) if role == "at_least" else (str, int)), "a column name")
    kinds = {kind.partition(":")[0] for kind in cell_kinds(columns).values()}
    expect(kinds <= {NUMBER, CATEGORY, DATE, EMPTY}, "kinds of column")
    return columns
