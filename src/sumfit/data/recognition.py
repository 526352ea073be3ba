"""Telling from its name and its values what a table's column holds."""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from sumfit.core.arrays import scattered
from sumfit.data.columns import CATEGORY, DATE, EMBEDDING, EMPTY, IGNORE, NUMBER, TEXT_FIELD
from sumfit.data.parsing import (
    DATE_FORMATS,
    GAP_WORDS,
    Column,
    Frame,
    is_dated,
    is_fraction,
    is_numeric,
    is_written,
    marks_fitting,
    mostly,
    seconds_of,
    texts_of,
)
from sumfit.errors import SumfitError, listed, quoted

TEXT_NAMES = (
    {"text"},
    {"body", "comment", "content", "description", "message", "query", "question", "review"}
    | {"sentence", "ticket", "tweet", "utterance"},
)
"""By rank: a column named as in the first group wins over those named as in the second."""

TITLE_NAMES = {"title", "subject", "headline", "summary"}

_ROW_NAMES = {"", "index", "idx", "row", "row number", "row no", "rownum", "rownames", "no", "nr"}
_ROW_NAMES |= {"s no", "serial", "unnamed 0", "index level 0"}
_PERSON_NAMES = {"surname", "last name", "first name", "full name", "email", "e mail", "phone"}

_SENTENCE = re.compile(r"\S\s+\S+\s+\S|[\u0e00-\u0eff\u3040-\u9fff]{4}")
"""Three words, or a run in a script that has no spaces."""

_PERSON = re.compile(r"[^,\d]{1,40}, [A-Z][^\d]{1,70}|(?:[A-Z][^\s\d]{0,30} ?){1,3}")
"""As in "Braund, Mr. Owen Harris" or "Ada King Lovelace"."""

_WORDED = re.compile(r"[^\W\d]{4} ")
"""A word, and more after it."""

_DATE_LIKE = re.compile(r"(?=.{6,40}$).*\d.*[-/. ].*\d\d.*")

_VECTOR = re.compile(r"\[\s*(?:[-+.\deE]++[,\s]*+){2,}\]")

ENOUGH_ROWS = 10
"""With fewer, that values are all different, or in step with the rows, says nothing."""

MANY_ROWS = 100
COUNTING_ROWS = 50
"""How many first rows show that a column counts them."""

JUDGED_CELLS, COUNTED_CELLS = 2000, 100_000
"""How many cells show what a column holds, and how often its values repeat."""


def recognise(table: Frame, asked: Mapping[str, str], counts_rows: bool = True) -> dict[str, str]:
    """The kind of each column, where it was not ``asked`` for. IDs and row numbers are ignored.

    Args:
        counts_rows: Whether a first column that runs 1, 2, 3 is a row number whatever its name.
    """
    kinds: dict[str, str] = {}
    for name, column in table.items():
        kind = kind_of_column(name, column, asked.get(name))
        is_counter = counts_rows and not kinds and len(table) > 1 and _counts_rows(column)
        if name not in asked and (is_counter or _is_id(name, column, kind)):
            kind = IGNORE
        elif name not in asked and kind == NUMBER and _is_key(name) and _is_whole(column):
            kind = CATEGORY  # such as that of a shop, which many rows share
        kinds[name] = kind
    if all(kind == IGNORE for kind in kinds.values()):
        raise SumfitError(
            f"The columns {listed(kinds) or 'given'} leave nothing to learn from, since IDs are "
            "left out. Add others, or say what one holds (--text, --number, --category; columns=)."
        )
    return kinds


def kind_of_column(name: str, column: Column, asked: str | None = None) -> str:
    """Of a column that is to be used. One that is ``asked`` to be dates is given their format."""
    if asked not in (None, DATE):
        return str(asked)
    if is_dated(column):
        return DATE
    if is_numeric(column) and not asked:
        return NUMBER if column.null_count < len(column) else EMPTY
    texts = some_texts(column)
    distinct = [text for text in dict.fromkeys(texts) if text.casefold() not in GAP_WORDS]
    if asked or not distinct:
        return _date_kind(name, distinct) or asked or EMPTY
    if mostly(distinct, _VECTOR.fullmatch):
        return EMBEDDING
    if pa.types.is_nested(column.type):
        return IGNORE  # such as a list of tags or spans
    if _is_text(name, texts):
        return _date_kind(name, distinct) or TEXT_FIELD
    if _are_numbers(distinct):
        is_code = any(re.fullmatch("0[0-9]+", text) for text in distinct)
        return CATEGORY if is_code or pa.types.is_dictionary(column.type) else NUMBER
    return _date_kind(name, distinct) or CATEGORY


def kind_of_cell(name: str, column: Column, asked: str | None = None) -> str:
    """Of a column that must be one cell of a row, so that any text in it is a category."""
    kind = kind_of_column(name, column, asked)
    return CATEGORY if kind in (TEXT_FIELD, EMBEDDING, IGNORE) else kind


def words_in(name: str) -> str:
    """``CustomerId`` and ``customer_id`` are both "customer id"."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().casefold()


def some_texts(column: Column, most: int = JUDGED_CELLS) -> list[str]:
    """The trimmed texts of cells from all over a column, less the blank ones."""
    column = column.drop_null()
    column = column.take(
        scattered(len(column), 20 if pa.types.is_nested(column.type) else COUNTED_CELLS)
    )
    if not is_written(column):  # which has no blanks, and is slow to turn into texts
        column = column.take(scattered(len(column), most))
    texts = list(filter(None, map(str.strip, texts_of(column))))
    return [texts[place] for place in scattered(len(texts), most)]


def _is_code(text: str) -> bool:
    """It has digits, and is neither a sentence nor a word with a number, as "TESCO 4821" is."""
    return bool(re.search(r"\d", text)) and not (_SENTENCE.search(text) or _WORDED.search(text))


def _is_text(name: str, texts: list[str]) -> bool:
    """Sentences that seldom repeat, or words under a name that says so."""
    words, distinct = words_in(name), len(set(texts))
    is_varied, is_prose = 2 * distinct > len(texts), mostly(texts, _SENTENCE.search)
    if words in TEXT_NAMES[0]:
        return True
    if words in TEXT_NAMES[1] | TITLE_NAMES:  # but not Mr or Ms, nor a ticket's code
        is_free = is_varied or is_prose or distinct > ENOUGH_ROWS or " " in "".join(texts[:1])
        return is_free and not mostly(texts, _is_code)
    if len(texts) >= ENOUGH_ROWS and distinct > 0.9 * len(texts) and mostly(texts, _WORDED.search):
        return True
    return is_prose and (is_varied or distinct > MANY_ROWS) and not mostly(texts, marks_fitting)


def _are_numbers(distinct: list[str]) -> bool:
    """A few words among many numbers, or among fractions, are mistakes and will be named."""
    words = [t for t in distinct if not marks_fitting(t) and t.casefold() not in ("true", "false")]
    has_fractions = any(re.search(r"[.,]\d*[1-9]", t) for t in set(distinct).difference(words))
    return 10 * len(words) < len(distinct) or (has_fractions and 3 * len(words) <= len(distinct))


def _date_kind(name: str, distinct: list[str]) -> str | None:
    """With the format that fits the most, if that is nearly all."""
    if not mostly(distinct, _DATE_LIKE.fullmatch):
        return None
    texts = pa.array(distinct)
    read = {form: seconds_of(texts, form) for form in ["", *DATE_FORMATS]}
    counts = {form: int(np.isfinite(seconds).sum()) for form, seconds in read.items()}
    best, *rivals = [form for form in read if counts[form] == max(counts.values())]
    if counts[best] < 0.9 * len(distinct):
        return None
    for rival in rivals:
        if (differs := np.abs(read[rival] - read[best]) > 0).any():
            raise SumfitError(
                f"The column {quoted(name)} has dates like {quoted(distinct[differs.argmax()])}, "
                f"and none shows whether the day or the month comes first. Give --date "
                f"'{name}={best}' or '{name}={rival}' (in columns=, 'date:{best}')."
            )
    return f"{DATE}:{best}" if best else DATE


def _is_key(name: str) -> bool:
    words = words_in(name).split() or [""]
    return bool({words[0], words[-1]} & {"id", "uuid", "guid"})


def _is_whole(column: Column) -> bool:
    return not any(map(is_fraction, some_texts(column)))


def _is_id(name: str, column: Column, kind: str) -> bool:
    """Whether it tells rows or people apart, by its name and how seldom its values repeat."""
    words = words_in(name)
    if kind == TEXT_FIELD:  # what a column holds outranks what it is called
        is_person = words in {"name", *_PERSON_NAMES} and mostly(
            some_texts(column), _PERSON.fullmatch
        )
        return is_person or _is_key(name)
    is_named = (words in _ROW_NAMES or _is_key(name)) and _is_whole(column)
    is_named |= words == "name" and kind != NUMBER
    if kind != CATEGORY and not (is_named or words.endswith("id") or words in _PERSON_NAMES):
        return False
    texts = some_texts(column, COUNTED_CELLS)
    share = len(set(texts)) / len(texts) if texts else 1
    if is_named:
        return share > 0.5
    if words in _PERSON_NAMES:
        return share > 0.1
    if kind == NUMBER:  # as "customerid" is, and "amount paid" is not
        is_serial = all(map(str.isdigit, texts)) and len(set(map(len, texts))) == 1
        return is_serial and share == 1 and len(texts) >= MANY_ROWS
    are_codes = len(texts) >= ENOUGH_ROWS and share > 0.7 and mostly(texts, _is_code)
    return kind == CATEGORY and (are_codes or (len(texts) >= MANY_ROWS and share > 0.9))


def _counts_rows(column: Column) -> bool:
    first = [text.strip() for text in texts_of(column[:COUNTING_ROWS])]
    counts = ([str(n) for n in range(start, start + len(first))] for start in (0, 1))
    return (
        len(first) >= ENOUGH_ROWS
        and first in counts
        and len(set(own := some_texts(column))) == len(own)
    )
