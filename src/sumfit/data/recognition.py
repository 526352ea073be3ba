"""Rules of thumb that tell, from its name and its values, what one column of a table holds."""

import re
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from sumfit.data import columns, parsing
from sumfit.data.columns import CATEGORY, DATE, EMBEDDING, EMPTY, IGNORE, NUMBER, TEXT_FIELD
from sumfit.data.labels import folded
from sumfit.data.misleading import gives_label_away
from sumfit.data.parsing import (
    ANSWER_WORDS,
    NO_VALUE,
    Column,
    Frame,
    decimal_marks_fitting,
    is_clearly_number,
    mostly,
    texts_of,
)
from sumfit.encoders.kinds import IMAGE
from sumfit.errors import SumfitError, listed, quoted
from sumfit.linalg import even_sample

LabelTexts: TypeAlias = Mapping[str, list[str]]  # the cells of each label column, by its name

# By rank: a column named as in the first group wins over those named as in the second.
TEXT_NAMES = (
    {"text"},
    {"body", "comment", "content", "description", "message", "query", "question", "review"}
    | {"sentence", "ticket", "tweet", "utterance"},
)
_LABEL_NAMES = (
    {"label", "labels"},
    {"category", "categories", "class", "intent", "intents", "target", "tag", "tags", "topic", "y"},
)
HEADER_NAMES = set().union(*_LABEL_NAMES, *TEXT_NAMES, {"path", "image", "file"})
"""A row with one of these in it is likely to be a header."""
TITLE_NAMES = {"title", "subject", "headline", "summary"}
_ROW_NAMES = {"", "index", "idx", "row", "row number", "row no", "rownum", "rownames", "no", "nr"}
_ROW_NAMES |= {"s no", "serial", "unnamed 0", "index level 0"}
_PERSON_NAMES = {"surname", "last name", "first name", "full name", "email", "e mail", "phone"}
_LABELLING_TOOL_NAMES = {"annotator", "annotation id", "lead time", "labelled by"}
_LABELLING_TOOL_NAMES |= {"predicted", "confidence", "sure enough"}

# Three words, or a run in a script that has no spaces.
_SENTENCE = re.compile(r"\S\s+\S+\s+\S|[\u0e00-\u0eff\u3040-\u9fff]{4}")
# As in "Braund, Mr. Owen Harris" or "Ada King Lovelace".
_PERSON = re.compile(r"[^,\d]{1,40}, [A-Z][^\d]{1,70}|(?:[A-Z][^\s\d]{0,30} ?){1,3}")
_WORD_AND_MORE = re.compile(r"[^\W\d]{4} ")
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
_DATE_LIKE = re.compile(r"(?=.{6,40}$).*\d.*[-/. T].*\d\d.*")
_MEASURE = re.compile(r"(\S*\d) ?([^\W\d_](?:[^\W\d]|[/.]){0,9}[23]?)")  # such as "1200 CC"
_POSTCODE_NAME = re.compile(r"(.* )?(zip|zip ?code|post ?code|postal code|plz)")
_VECTOR = re.compile(r"\[\s*(?:[-+.\deE]++[,\s]*+){2,}\]")

_NUMBERED_DAYS = ("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y", "%Y/%m/%d")
_DATE_FORMATS = [  # besides ISO 8601, which is always understood
    day.replace("%Y", year) + time
    for time in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
    for year in ("%Y", "%y")
    for day in (*_NUMBERED_DAYS, "%d %b %Y", "%d-%b-%Y", "%b %d, %Y")
    if not (year == "%y" and day.startswith("%Y"))
] + ["%Y%m%dT%H%M%S", "%Y%m%dT%H%M%SZ"]

ENOUGH_ROWS = 10  # in fewer, that codes all differ or count the rows says nothing
MANY_ROWS = 100  # in fewer, that words or numbers all differ says nothing
COUNTING_ROWS = 50  # how many first rows show that a column counts them
JUDGED_CELLS = 2000  # how many cells show what a column holds
COUNTED_CELLS = 100_000  # how many show how often its values repeat

NEARLY_ALL = 0.9
# The share of a column's cells that must be distinct for it to be an ID, by what suggests one.
DISTINCT_IF_NAMED, DISTINCT_IF_PERSONAL, DISTINCT_IF_CODES = 0.5, 0.1, 0.7


def recognise(frame: Frame, declared: Mapping[str, str], counts_rows: bool) -> dict[str, str]:
    """Return each column's kind. Unless they are ``declared``, IDs and row numbers are ignored.

    With ``counts_rows``, a first column that runs 1, 2, 3 is a row number whatever its name.
    Raises if that leaves no column.
    """
    kinds: dict[str, str] = {}
    for at, (name, column) in enumerate(frame.items()):
        kinds[name] = kind = kind_of_column(name, column, declared.get(name))
        if name in declared:
            continue
        may_count = counts_rows and at == 0 and len(frame) > 1
        is_code = _is_key_name(name) or _POSTCODE_NAME.fullmatch(_words_in(name))
        if (may_count and _is_row_number(column)) or _is_id(name, column, kind):
            kinds[name] = IGNORE
        elif kind == NUMBER and is_code and _has_no_fractions(column):
            kinds[name] = CATEGORY  # such as a shop's ID, which many rows share
    if all(kind == IGNORE for kind in kinds.values()):
        raise SumfitError(
            f"The columns {listed(kinds) or 'given'} leave nothing to learn from, since IDs are "
            "left out. Add others, or say what one holds (--text, --number, --category; columns=)."
        )
    return kinds


def kind_of_column(name: str, column: Column, declared: str | None = None) -> str:
    """Return what a column holds, ID or not. A ``declared`` kind stands, but dates get a format."""
    if declared not in (None, DATE):
        return str(declared)
    if parsing.has_date_type(column):
        return DATE
    if parsing.has_numeric_type(column) and not declared:
        return NUMBER if column.null_count < len(column) else EMPTY
    texts = _sampled_texts(column)
    distinct = [text for text in dict.fromkeys(texts) if text.casefold() not in NO_VALUE]
    if not (declared or distinct) and ANSWER_WORDS.intersection(map(str.casefold, texts)):
        return CATEGORY  # and not empty, or these cells would change once other words came
    if declared or not distinct:
        return _date_kind(name, distinct) or declared or EMPTY
    if mostly(distinct, _VECTOR.fullmatch):
        return EMBEDDING
    if pa.types.is_nested(column.type):
        return IGNORE  # such as a list of tags or spans
    if unit := _common_unit(distinct):
        return f"{NUMBER}:{unit}"
    if _is_text(name, texts):
        return _date_kind(name, distinct) or TEXT_FIELD
    if _are_numbers(distinct):
        is_code = any(re.fullmatch(r"\(?0[0-9]+[-)]?", text) for text in distinct)
        return CATEGORY if is_code or pa.types.is_dictionary(column.type) else NUMBER
    return _date_kind(name, distinct) or CATEGORY


def holds_images(column: Column) -> bool:
    """Return whether most of a column's cells are names of image files."""
    is_numeric = parsing.has_numeric_type(column)
    return not is_numeric and mostly(_sampled_texts(column, MANY_ROWS), IMAGE.is_file_name)


def best_named(names: list[str], ranks: tuple[set[str], ...]) -> str | None:
    """Return the name that is in the earliest of the ``ranks``, or None if none is, or several."""
    for rank in ranks:
        if found := [name for name in names if folded(name) in rank]:
            return found[0] if len(found) == 1 else None
    return None


def find_named_label(frame: Frame) -> str | None:
    """Return the column that has a label's usual name, unless it is a coordinate named y."""
    name = best_named(list(frame), _LABEL_NAMES)
    if name and folded(name) == "y" and mostly(_sampled_texts(frame[name]), _FRACTION.fullmatch):
        return None
    return name


def find_label(frame: Frame) -> str | list[str] | None:
    """Return the obvious label column or columns, if there are any.

    It is named as one, or is the only column of a few repeated words, or is several of 0 and 1.
    """
    if best_named(list(frame), _LABEL_NAMES):
        return find_named_label(frame)
    cells = {name: texts for name, column in frame.items() if (texts := _sampled_texts(column))}
    worded = [name for name, texts in cells.items() if not mostly(texts, is_clearly_number)]
    repeating = [name for name, texts in cells.items() if 2 * len(set(texts)) <= len(texts)]
    flags = [name for name, texts in cells.items() if set(texts) == {"0", "1"}]
    found = [name for name in repeating if name in worded or len(frame) <= 2]
    found = [name for name in found if len(set(cells[name])) > 1] or found
    has_text = any(kind_of_column(name, frame[name]) == TEXT_FIELD for name in worded)
    if has_text and len(flags) > 1 and set(repeating) <= set(flags):
        return flags
    is_clear = len(found) == 1 and (has_text or not set(flags) - set(found))
    are_names = all(len(name.split()) <= 3 for name in frame)  # and not a first row of prose
    return found[0] if is_clear and are_names else None


def gives_any_label_away(column: Column, kind: str, labels: LabelTexts) -> bool:
    """Return whether a column gives away any of the labels, in the rows that have that one."""
    cells = parsing.cell_column(column, CATEGORY, ".", str)
    if kind != CATEGORY:  # only which values are equal counts, so any numbers will do
        cells = np.where(np.isnan(cells), np.nan, np.unique(cells, return_inverse=True)[1])
    known = (np.array(texts, object) for texts in labels.values())
    return any(gives_label_away(cells[k != ""], k[k != ""]) for k in known)


def adds_to_text(name: str, column: Column, labels: LabelTexts) -> bool:
    """Return whether a column is worth learning beside a text.

    It is not if it never varies, is named like the label or a flag beside a label that is one,
    comes from a labelling tool, or is a time, which only tells when each class came into use.
    """
    texts, flag = texts_of(column), {"0", "1"}
    is_time = kind_of_column(name, column).startswith(DATE) or mostly(
        texts, columns.UNIX_TIME.fullmatch
    )
    is_sibling = set(texts) == flag and flag in map(set, labels.values())
    is_label = _is_named_like_label(name, labels) or is_sibling
    is_from_tool = _words_in(name) in _LABELLING_TOOL_NAMES
    return len(set(texts)) > 1 and not (is_time or is_label or is_from_tool)


def _is_named_like_label(name: str, labels: LabelTexts) -> bool:
    """Return True for such names as ``label_text``, ``category``, or ``queue_id`` by ``queue``."""
    words = _words_in(name).split()
    is_general = not set().union(*_LABEL_NAMES).isdisjoint(words[:1])
    return is_general or any(set(_words_in(label).split()) < set(words) for label in labels)


def _words_in(name: str) -> str:
    """Return a name as plain words: ``CustomerId`` and ``customer_id`` give "customer id"."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().casefold()


def _sampled_texts(column: Column, most: int = JUDGED_CELLS) -> list[str]:
    """Return the trimmed texts of about ``most`` filled cells from all over a column."""
    column = column.drop_null()
    limit = 20 if pa.types.is_nested(column.type) else COUNTED_CELLS  # a list is a long text
    column = column.take(even_sample(len(column), limit))
    if not parsing.has_string_type(column):  # so it has no blanks, and is slow to turn into texts
        column = column.take(even_sample(len(column), most))
    texts = list(filter(None, map(str.strip, texts_of(column))))
    return [texts[place] for place in even_sample(len(texts), most)]


def _is_code(text: str) -> bool:
    """Return whether a text has digits, and no such words as "TESCO 4821" or a sentence has."""
    has_words = _SENTENCE.search(text) or _WORD_AND_MORE.search(text)
    return bool(re.search(r"\d", text)) and not has_words


def _is_text(name: str, texts: list[str]) -> bool:
    """Return whether cells are sentences that seldom repeat, or words under a text's usual name."""
    words, distinct = _words_in(name), len(set(texts))
    is_varied, is_prose = 2 * distinct > len(texts), mostly(texts, _SENTENCE.search)
    if words in TEXT_NAMES[0]:
        return True
    if words in TEXT_NAMES[1] | TITLE_NAMES:  # but not Mr or Ms, nor a ticket's code
        is_free = is_varied or is_prose or distinct > ENOUGH_ROWS or " " in "".join(texts[:1])
        return is_free and not mostly(texts, _is_code)
    are_all_different = len(texts) >= ENOUGH_ROWS and distinct > NEARLY_ALL * len(texts)
    if are_all_different and mostly(texts, _WORD_AND_MORE.search):
        return True
    has_variety = is_varied or distinct > MANY_ROWS
    return is_prose and has_variety and not mostly(texts, decimal_marks_fitting)


def _are_numbers(distinct: list[str]) -> bool:
    """Return whether under a tenth of the texts are words, or among fractions up to a third.

    Such words are mistakes, and are refused when the column is read. ``(1)`` and ``12-`` count as
    negative numbers only beside one that is clearly a number.
    """
    has_numbers = any(map(is_clearly_number, distinct))
    not_numbers = (text for text in distinct if not (has_numbers and decimal_marks_fitting(text)))
    words = [text for text in not_numbers if text.casefold() not in ("true", "false")]
    has_fractions = any(re.search(r"[.,]\d*[1-9]", t) for t in set(distinct).difference(words))
    return 10 * len(words) < len(distinct) or (has_fractions and 3 * len(words) <= len(distinct))


def _common_unit(distinct: list[str]) -> str | None:
    """Return the unit, if there are many texts and each is a number with that one after it."""
    measures = list(map(_MEASURE.fullmatch, distinct))
    units = {m[2].casefold() if m and decimal_marks_fitting(m[1]) else None for m in measures}
    return units.pop() if len(units) == 1 and len(distinct) > ENOUGH_ROWS else None


def _date_kind(name: str, distinct: list[str]) -> str | None:
    """Return the date kind whose format fits nearly all the texts, if any. Raise if two differ."""
    if not mostly(distinct, _DATE_LIKE.fullmatch):
        return None
    texts = pa.array(distinct)
    seconds = {form: parsing.seconds_of(texts, form) for form in ["", *_DATE_FORMATS]}
    counts = {form: int(np.isfinite(seconds[form]).sum()) for form in seconds}
    best, *rivals = [form for form in counts if counts[form] == max(counts.values())]
    if counts[best] < NEARLY_ALL * len(distinct):
        return None
    for rival in rivals:
        if (differs := np.abs(seconds[rival] - seconds[best]) > 0).any():
            raise SumfitError(
                f"The column {quoted(name)} has dates like {quoted(distinct[differs.argmax()])}, "
                f"and none shows whether the day or the month comes first. Give --date "
                f"'{name}={best}' or '{name}={rival}' (in columns=, 'date:{best}')."
            )
    return f"{DATE}:{best}" if best else DATE


def _is_key_name(name: str) -> bool:
    """Return whether a name begins or ends with a word such as "id"."""
    words = _words_in(name).split() or [""]
    return bool({words[0], words[-1]} & {"id", "uuid", "guid"})


def _has_no_fractions(column: Column) -> bool:
    return not any(map(_FRACTION.fullmatch, _sampled_texts(column)))


def _is_id(name: str, column: Column, kind: str) -> bool:
    """Return whether a column tells rows or people apart, by its name and how seldom it repeats."""
    words = _words_in(name)
    if kind == TEXT_FIELD:  # what a column holds outranks what it is called
        is_personal = words in {"name", *_PERSON_NAMES}
        is_person = is_personal and mostly(_sampled_texts(column), _PERSON.fullmatch)
        return is_person or _is_key_name(name)
    is_named = (words in _ROW_NAMES or _is_key_name(name)) and _has_no_fractions(column)
    is_named |= words == "name" and kind != NUMBER
    if kind != CATEGORY and not (is_named or words.endswith("id") or words in _PERSON_NAMES):
        return False
    texts = _sampled_texts(column, COUNTED_CELLS)
    share = len(set(texts)) / len(texts) if texts else 1
    if is_named or words in _PERSON_NAMES:
        return share > (DISTINCT_IF_NAMED if is_named else DISTINCT_IF_PERSONAL)
    if kind == NUMBER:  # as "customerid" is, and "amount paid" is not
        is_serial = all(map(str.isdigit, texts)) and len(set(map(len, texts))) == 1
        return is_serial and share == 1 and len(texts) >= MANY_ROWS
    are_codes = len(texts) >= ENOUGH_ROWS and share > DISTINCT_IF_CODES and mostly(texts, _is_code)
    return kind == CATEGORY and (are_codes or (len(texts) >= MANY_ROWS and share > NEARLY_ALL))


def _is_row_number(column: Column) -> bool:
    """Return whether a column begins by counting from 0 or 1, and never repeats."""
    first = [text.strip() for text in texts_of(column[:COUNTING_ROWS])]
    counts = ([str(n) for n in range(start, start + len(first))] for start in (0, 1))
    if len(first) < ENOUGH_ROWS or first not in counts:
        return False
    texts = _sampled_texts(column)
    return len(set(texts)) == len(texts)
