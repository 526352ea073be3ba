"""From a column of values, typed or as people write them, to the cells that a model sums."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TypeAlias
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sumfit.core.arrays import Array
from sumfit.core.cells import category_cells, date_cells, values_in
from sumfit.data.columns import UNIX_TIME, unix_seconds
from sumfit.encoders.kinds import Where, is_unicode
from sumfit.errors import SumfitError, quoted

Column: TypeAlias = Any
"""An Arrow array."""

Frame: TypeAlias = Mapping[str, Column]

GAP_WORDS = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "missing", "unknown"}
GAP_WORDS |= {"?", "-", "--", ".", "\u2013", "\u2014", "\\n"}
"""If ``NA`` is North America, nothing is lost: among categories, a gap is one more of them."""

_GROUPERS, _CURRENCY = " \u00a0\u202f'\u2019", "[$€£¥₹]"


def _number_pattern(mark: str, other: str) -> str:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}{_GROUPERS}][0-9]{{3}})+)"
    digits = rf"(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
    unit = rf"(?:[eE][-+]?[0-9]+|[ \xa0]?(?:%|{_CURRENCY}))?"
    return f"^(?:[-+\u2212]?(?:{_CURRENCY} ?)?|{_CURRENCY} ?-){digits}{unit}$"


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}

_DAYS = (
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d.%m.%Y",
    "%Y/%m/%d",
    "%d %b %Y",
    "%d-%b-%Y",
    "%b %d, %Y",
)
DATE_FORMATS = [
    day.replace("%Y", year) + time
    for time in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
    for year in ("%Y", "%y")
    for day in _DAYS
    if not (year == "%y" and day.startswith("%Y"))
]
"""Besides ISO 8601, which is always understood."""


def cell_text(value: Any) -> str:
    """A typed value as a person would type it, so that 1, 1.0 and "1" are one label."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, np.ndarray | np.number | np.bool_):
        return cell_text(value.tolist())
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=cell_text)
    if value is None or str(value) in ("nan", "<NA>", "NaT"):
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return str(value)


def column_from(values: Any, where: Where) -> Column:
    """Values of one type keep it, and a mixture becomes texts."""
    with suppress(pa.ArrowException, OverflowError, UnicodeError, TypeError):
        return whole_column(pa.array(values, from_pandas=True))
    texts = list(map(cell_text, values))
    if wrong := [row for row, text in enumerate(texts) if not is_unicode(text)]:
        raise SumfitError(f"A text at {where(wrong[0])} is not valid Unicode. Correct it.")
    return pa.array(texts, pa.string())


def whole_column(column: Any) -> Column:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def each_distinct(column: Column, read: Callable[[list[str]], Any], dtype: type = object) -> Array:
    """For each cell, what ``read`` makes of its text. Repeated values are read once."""
    distinct, places = _distinct(column)
    texts = list(map(cell_text, distinct.to_pylist()))
    return np.fromiter(read([*texts, ""]), dtype, len(texts) + 1)[places]


def texts_of(column: Column) -> list[str]:
    return each_distinct(column, list).tolist()


def is_written(column: Column) -> bool:
    kind = column.type
    return (
        pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)
    )


def is_numeric(column: Column) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(column.type) for test in (*tests, pa.types.is_duration, pa.types.is_time))


def is_dated(column: Column) -> bool:
    return pa.types.is_date(column.type) or pa.types.is_timestamp(column.type)


def marks_fitting(text: str) -> list[str]:
    """The decimal marks under which a text is a number."""
    return [mark for mark, pattern in _NUMBERS.items() if re.match(pattern, text.strip())]


def is_fraction(text: str) -> bool:
    return bool(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", text))


def in_column(where: Where, name: str) -> Where:
    """Names a cell for a message, as the readers of columns take it."""
    return lambda row: f"{where(row)}, column {quoted(name)},"


def number_column(column: Column, mark: str, where: Where) -> Array:
    """``mark`` is the decimal mark of any numbers that are written out. Booleans are 0 and 1."""
    if pa.types.is_time(column.type):
        column = column.cast(pa.time64("ns")).cast(pa.int64()).cast(pa.duration("ns"))
    if pa.types.is_duration(column.type):
        return column.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s")
    if is_numeric(column) and not pa.types.is_decimal(column.type):
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    texts, places = _written(column)
    is_number = pc.match_substring_regex(texts, _NUMBERS[mark])
    plain = pc.replace_substring_regex(
        pc.if_else(is_number, texts, None), f"[^0-9eE%{mark}\u2212-]", ""
    )
    for written, usual in [(",", "."), ("\u2212", "-"), ("%", "e-2")]:
        plain = pc.replace_substring(plain, written, usual)
    numbers = plain.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
    words = {"true": 1, "false": 0} | dict.fromkeys(GAP_WORDS, np.nan)
    for place in np.intersect1d(np.flatnonzero(np.isnan(numbers)), places):
        text = texts[place].as_py()
        if text.casefold() not in words:
            fault = (
                "not a number. Correct it or empty it. A new model can also read the column as "
                "categories, or ignore it (--category, --ignore; columns=)"
            )
            if marks_fitting(text):
                fault = f"but the decimal mark elsewhere is {mark!r}. Write all numbers one way"
            raise SumfitError(
                f"{where(int((places == place).argmax()))} is {quoted(text)}, {fault}."
            )
        numbers[place] = words[text.casefold()]
    return numbers[places]


def category_column(column: Column) -> Array:
    """Case, the spaces around a name and a number's leading zeros do not count."""

    def read(texts: list[str]) -> Array:
        names = [normalize("NFKC", text).strip().casefold() for text in texts]
        plain = (re.sub(r"^0*([0-9]+)(?:\.0+)?$", r"\1", name) for name in names)
        return np.where([name in GAP_WORDS for name in names], np.nan, category_cells(plain))

    return each_distinct(column, read, float)


def date_column(column: Column, form: str, where: Where) -> Array:
    """Dates that are neither typed nor in ISO 8601 must have this ``strptime`` form."""
    if is_dated(column):
        moments = column.to_numpy(zero_copy_only=False).astype("datetime64[s]")
        return date_cells(np.where(np.isnat(moments), np.nan, moments.astype(float)))
    texts, places = _written(column)
    seconds = seconds_of(texts, form)
    for place in np.intersect1d(np.flatnonzero(np.isnan(seconds)), places):
        if (text := texts[place].as_py()).casefold() not in GAP_WORDS:
            raise SumfitError(
                f"{where(int((places == place).argmax()))} is {quoted(text)}, not a date like "
                f"{form or '2026-03-31'}. Correct it, or give the column's format, as in --date "
                "'COL=%Y%m%d' (in columns=, 'date:%Y%m%d')."
            )
    return date_cells(seconds[places])


def days_of(column: Column, form: str, where: Where) -> Array:
    """Of dates as ``date_column`` reads them, or of Unix times in seconds or any finer unit."""
    texts = [] if is_dated(column) else _written(column)[0].to_pylist()
    if form or not mostly([*filter(None, texts)], UNIX_TIME.fullmatch):
        seconds = values_in(date_column(column, form, where))
    else:
        numbers = number_column(column, ".", where)
        for row in np.flatnonzero(numbers < 1e8)[:1]:
            raise SumfitError(f"{where(row)} is not a Unix time like the others. Correct it.")
        seconds = unix_seconds(numbers)
    return np.floor(seconds / 86400).astype("datetime64[D]")


def seconds_of(texts: Column, form: str) -> Array:
    """Since 1970, and NaN for what is not a date. One with no time zone is taken to be in UTC."""
    seconds = np.full(len(texts), np.nan)
    if form:
        moments = pc.strptime(texts, form, "s", error_is_null=True).cast(pa.int64())
        seconds = moments.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
        if "%Y" in form:  # which also matches a year of two digits
            seconds[seconds < -3e10] = np.nan
    is_iso = pc.match_substring_regex(texts, r"^\d{4}-\d\d-\d\d").to_numpy(zero_copy_only=False)
    seconds[is_iso] = list(map(_iso_seconds, texts.filter(is_iso).to_pylist()))
    return seconds


def vector_column(column: Column, where: Where) -> Array:
    """A column whose every cell is a list of numbers, typed or printed."""
    if not pa.types.is_nested(column.type):
        numbers = (text.strip(" []").replace(",", " ").split() for text in texts_of(column))
        column = pa.array(numbers, pa.list_(pa.string()))
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if (lengths != lengths.max()).any() or not lengths.max():
        raise SumfitError(
            f"{where(int(lengths.argmin()))} has {lengths.min()} numbers, and other rows have "
            f"{lengths.max()}. Fill it in or remove the row."
        )
    flat = column.flatten()
    if not pa.types.is_floating(flat.type):
        flat = pa.array(number_column(flat, ".", lambda place: where(place // lengths[0])))
    return flat.to_numpy(zero_copy_only=False).reshape(len(column), -1)


def _distinct(column: Column) -> tuple[Column, Array]:
    """The distinct values, and each cell's place among them. A null's is just past the last."""
    if pa.types.is_dictionary(column.type):
        return column.dictionary, column.indices.cast(pa.int64()).fill_null(
            len(column.dictionary)
        ).to_numpy()
    tests = (pa.types.is_nested, pa.types.is_null, pa.types.is_float16)
    if isinstance(column.type, pa.BaseExtensionType) or any(test(column.type) for test in tests):
        return column, np.arange(len(column))  # Arrow cannot compare these
    coded = column.dictionary_encode()
    return coded.dictionary, coded.indices.fill_null(len(coded.dictionary)).to_numpy()


def _written(column: Column) -> tuple[Column, Array]:
    """Like ``_distinct``, as trimmed texts, of which the last is blank."""
    distinct, places = _distinct(column)
    texts = (
        distinct.cast(pa.string())
        if is_written(distinct)
        else pa.array(texts_of(distinct), pa.string())
    )
    return pa.concat_arrays([pc.utf8_trim_whitespace(texts.fill_null("")), pa.array([""])]), places


def _iso_seconds(text: str) -> float:
    with suppress(ValueError):
        moment = datetime.fromisoformat(text.removesuffix(" UTC"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return np.nan


def mostly(texts: Sequence[str], test: Callable[[str], Any]) -> bool:
    return 2 * sum(bool(test(text)) for text in texts) > len(texts)
