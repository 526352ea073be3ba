"""A column of values, typed or as people write them, becomes a model's cells or labels."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeAlias
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sumfit.data.columns import CATEGORY, DATE, UNIX_TIME, unix_seconds
from sumfit.data.labels import label_text, printed_list
from sumfit.encoders.kinds import Where, is_unicode
from sumfit.errors import SumfitError, listed, quoted
from sumfit.linalg import Array
from sumfit.sums.cells import category_cells, date_cells, values_in

Column: TypeAlias = Any  # an Arrow array
Frame: TypeAlias = Mapping[str, Column]

GAP_WORDS = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "missing", "unknown"}
GAP_WORDS |= {"?", "-", "--", ".", "\u2013", "\u2014", "\\n"}
"""If ``NA`` is North America, nothing is lost: among categories, a gap is one more of them."""
ANSWER_WORDS = {"none", "missing", "unknown"}
"""Among other words these are answers, and differ from each other and from no answer."""
NO_VALUE = GAP_WORDS | {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
"""What is a gap among numbers or dates, with a spreadsheet's errors."""
ANY_WORD = "?"
"""As a column of numbers' unit, this makes a gap of any cell that is not a number."""

_GROUPERS, _CURRENCY = " \u00a0\u202f'\u2019", "[$€£¥₹]"


def _number_pattern(mark: str, grouper: str) -> str:
    """Return the pattern of a number with this decimal mark, and perhaps a sign and a unit.

    As in accounts, a negative number may stand in parentheses or have its minus at the end, and
    zero may be a dash beside its currency.
    """
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouper}{_GROUPERS}][0-9]{{3}})+)"
    digits = rf"(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
    unit = rf"(?:[eE][-+]?[0-9]+|[ \xa0]?(?:%|{_CURRENCY}))?"
    currency = f"(?:{_CURRENCY} ?)?"
    zero = f"{_CURRENCY}[ \xa0]*-|-[ \xa0]*{_CURRENCY}"
    signed = f"(?:[-+\u2212]?{currency}|{_CURRENCY} ?-){digits}{unit}"
    in_parentheses = rf"(?:\({currency}|{_CURRENCY} ?\(){digits}{unit}\)"
    minus_last = f"{currency}{digits}{unit}[-\u2212]"
    return f"^(?:{signed}|{in_parentheses}|{minus_last}|{zero})$"


_NUMBER_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_CODE_OR_NEGATIVE = re.compile(r"\([0-9]+\)|[0-9]+[-\u2212]")

_YEAR_1000 = -3e10  # roughly, in seconds since 1970
_YEAR_1973 = 1e8


def cell_text(value: Any) -> str:
    """Return a value as a person would type it, so that 1, 1.0 and "1" are one label."""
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
    """Return values as an Arrow array. Those of one type keep it, and a mixture becomes texts."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _checked_times(whole_column(values), where)
    with suppress(pa.ArrowException, OverflowError, UnicodeError, TypeError):
        return _checked_times(whole_column(pa.array(values, from_pandas=True)), where)
    texts = list(map(cell_text, values))
    if wrong := [row for row, text in enumerate(texts) if not is_unicode(text)]:
        raise SumfitError(f"A text at {where(wrong[0])} is not valid Unicode. Correct it.")
    return pa.array(texts, pa.string())


def whole_column(column: Any) -> Column:
    """Return an Arrow array in one piece, and with no views of strings, which few kernels take."""
    if (plain := _without_views(column.type)) != column.type:
        column = column.cast(plain)
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _without_views(kind: Any) -> Any:
    """Return an Arrow type with each string or binary view in it replaced by the plain type."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    if pa.types.is_large_list(kind):
        return pa.large_list(kind.value_field.with_type(_without_views(kind.value_type)))
    if pa.types.is_struct(kind):
        return pa.struct([part.with_type(_without_views(part.type)) for part in kind])
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(
        kind, kind
    )


def _checked_times(column: Column, where: Where) -> Column:
    """Return a column, or raise if it has a time that Python cannot hold."""
    if pa.types.is_temporal(column.type) and column.type.bit_width <= 64 and len(column):
        ticks = column.view(pa.int64() if column.type.bit_width == 64 else pa.int32())
        ticks = ticks.fill_null(0).to_numpy()
        for row in (int(ticks.argmin()), int(ticks.argmax())):
            try:
                column[row].as_py()
            except (OverflowError, ValueError):
                raise SumfitError(
                    f"The time at {where(row)} is outside the years 1 to 9999. Correct it."
                ) from None
    return column


def map_texts(column: Column, read: Callable[[list[str]], Any], dtype: type = object) -> Array:
    """Return what ``read`` makes of each cell's text. It is given each distinct text once."""
    distinct, places = _distinct_values(column)
    texts = list(map(cell_text, distinct.to_pylist()))
    return np.fromiter(read([*texts, ""]), dtype, len(texts) + 1)[places]


def texts_of(column: Column) -> list[str]:
    """Return each cell as a text. A gap is a blank one."""
    return map_texts(column, list).tolist()


def has_string_type(column: Column) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def has_numeric_type(column: Column) -> bool:
    """Return whether its type is a number, a Boolean, a duration or a time of day."""
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(column.type) for test in (*tests, pa.types.is_duration, pa.types.is_time))


def has_date_type(column: Column) -> bool:
    return pa.types.is_date(column.type) or pa.types.is_timestamp(column.type)


def mostly(texts: Sequence[str], test: Callable[[str], Any]) -> bool:
    """Return whether over half of the texts pass the test."""
    return 2 * sum(bool(test(text)) for text in texts) > len(texts)


def in_column(where: Where, name: str) -> Where:
    """Return a function that names a row's cell in this column, for a message."""
    return lambda row: f"{where(row)}, column {quoted(name)},"


def decimal_marks_fitting(text: str) -> list[str]:
    """Return the decimal marks under which a text is a number: none, one or both."""
    return [mark for mark, pattern in _NUMBER_PATTERNS.items() if re.match(pattern, text.strip())]


def is_clearly_number(text: str) -> bool:
    """Return whether a text is a number even by itself. ``(1)`` and ``12-`` may be codes."""
    return bool(decimal_marks_fitting(text)) and not _CODE_OR_NEGATIVE.fullmatch(text.strip())


def decimal_mark(frame: Frame, where: Where, delimiter: str, usual: str | None) -> str | None:
    """Return the decimal mark of a file's numbers, or None if it makes no difference to them.

    The first number that can be read only one way decides. If all can be read both ways, the
    model's ``usual`` mark does. Without one, this raises unless the point is the safe guess.
    """
    doubt, needs_mark = None, False
    for name, column in frame.items():
        cells = [cell.strip() for cell in texts_of(column)] if has_string_type(column) else []
        # Where a program writes 950, it does not write 1.200 for a number just over one.
        are_small = (re.fullmatch("[-(]?[1-9][0-9]{0,2}[-)]?", cell) for cell in cells)
        point_may_group = delimiter == ";" or (delimiter not in ("", ",") and any(are_small))
        for row, cell in enumerate(cells):
            marks = decimal_marks_fitting(cell) if "." in cell or "," in cell else []
            if len(marks) == 1:
                return marks[0]
            needs_mark |= bool(marks)
            if marks and ("," in cell or point_may_group):
                doubt = doubt or f"{in_column(where, name)(row)} is {quoted(cell)}"
    if doubt and not usual:
        raise SumfitError(
            f"{doubt}, and nothing in the file shows whether that mark sets off decimals or "
            "thousands. Give --decimal ',' or --decimal '.'."
        )
    return usual if needs_mark else None


def cell_column(column: Column, kind: str, decimal: str, where: Where) -> Array:
    """Return a column of this kind as the floats that ``sums.cells`` describes. A gap is NaN."""
    kind, _, form = kind.partition(":")
    if kind == CATEGORY:  # which has a form only if it is from a model of format 2
        gaps = GAP_WORDS if form else GAP_WORDS - ANSWER_WORDS
        return map_texts(column, partial(_category_codes, gaps), float)
    if kind == DATE:
        return _date_column(column, form, where)
    return number_column(column, decimal, where, form)


def number_column(column: Column, decimal: str, where: Where, unit: str = "") -> Array:
    """Return a column as floats, given its ``decimal`` mark. Raise if a cell is a word.

    A number may have this ``unit`` after it. A gap is NaN, Booleans are 0 and 1, and durations and
    times of day are in seconds.
    """
    if pa.types.is_time(column.type):
        column = column.cast(pa.time64("ns")).cast(pa.int64()).cast(pa.duration("ns"))
    if pa.types.is_duration(column.type):
        return column.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s")
    if has_numeric_type(column) and not pa.types.is_decimal(column.type):
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    texts, places = _distinct_texts(column)
    if unit not in ("", ANY_WORD):
        texts = pc.replace_substring_regex(texts, rf"(?i)\s*\Q{unit}\E$", "")
    matched = pc.if_else(pc.match_substring_regex(texts, _NUMBER_PATTERNS[decimal]), texts, None)
    plain = pc.utf8_rtrim(matched, ")-\u2212")
    ends_in_sign = pc.not_equal(plain, matched)
    plain = pc.replace_substring_regex(plain, f"[^0-9eE%{decimal}\u2212-]", "")
    for written, usual in [(",", "."), ("\u2212", "-"), ("%", "e-2")]:
        plain = pc.replace_substring(plain, written, usual)
    floats = pc.replace_substring_regex(plain, "^-?$", "0").cast(pa.float64())
    signed = pc.if_else(ends_in_sign, pc.subtract(0, floats), floats)
    numbers = signed.to_numpy(zero_copy_only=False, writable=True)
    words = {"true": 1, "false": 0} | dict.fromkeys(NO_VALUE, np.nan)
    for place in np.intersect1d(np.flatnonzero(np.isnan(numbers)), places):
        text = texts[place].as_py()
        if text.casefold() not in words and unit != ANY_WORD:
            fault = (
                f"but the decimal mark elsewhere is {decimal!r}. Write all numbers one way"
                if decimal_marks_fitting(text)
                else "not a number. Correct it or empty it. A new model can also take such cells "
                "for gaps (--number 'COL=?'; in columns=, 'number:?'), read the column as "
                "categories, or ignore it (--category, --ignore)"
            )
            row = int((places == place).argmax())
            raise SumfitError(f"{where(row)} is {quoted(text)}, {fault}.")
        numbers[place] = words.get(text.casefold(), np.nan)
    return numbers[places]


def _category_codes(gaps: set[str], texts: list[str]) -> Array:
    """Return each category's code. Case, outer spaces and a number's leading zeros do not count."""
    names = [normalize("NFKC", text).strip().casefold() for text in texts]
    plain = (re.sub(r"^0*([0-9]+)(?:\.0+)?$", r"\1", name) for name in names)
    return np.where([name in gaps for name in names], np.nan, category_cells(plain))


def _date_column(column: Column, form: str, where: Where) -> Array:
    """Return each date's code. Raise if one is not typed, in ISO 8601 or in this ``form``."""
    if has_date_type(column):
        moments = column.to_numpy(zero_copy_only=False).astype("datetime64[s]")
        return date_cells(np.where(np.isnat(moments), np.nan, moments.astype(float)))
    texts, places = _distinct_texts(column)
    seconds = seconds_of(texts, form)
    for place in np.intersect1d(np.flatnonzero(np.isnan(seconds)), places):
        if (text := texts[place].as_py()).casefold() not in NO_VALUE:
            raise SumfitError(
                f"{where(int((places == place).argmax()))} is {quoted(text)}, not a date like "
                f"{form or '2026-03-31'}. Correct it, or give the column's format, as in --date "
                "'COL=%Y%m%d' (in columns=, 'date:%Y%m%d')."
            )
    return date_cells(seconds[places])


def days_of(column: Column, form: str, where: Where) -> Array:
    """Return the day of each date, or of each Unix time in seconds or any finer unit."""
    texts = [] if has_date_type(column) else _distinct_texts(column)[0].to_pylist()
    if form or not mostly([*filter(None, texts)], UNIX_TIME.fullmatch):
        seconds = values_in(_date_column(column, form, where))
    else:
        numbers = number_column(column, ".", where)
        if wrong := np.flatnonzero(numbers < _YEAR_1973).tolist():
            raise SumfitError(f"{where(wrong[0])} is not a Unix time like the others. Correct it.")
        seconds = unix_seconds(numbers)
    return np.floor(seconds / 86400).astype("datetime64[D]")


def seconds_of(texts: Column, form: str) -> Array:
    """Return the seconds since 1970 of each text in ISO 8601 or this ``strptime`` form, else NaN.

    A date with no time zone is taken to be in UTC.
    """
    seconds = np.full(len(texts), np.nan)
    if form:
        moments = pc.strptime(texts, form, "s", error_is_null=True).cast(pa.int64())
        seconds = moments.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
        if "%Y" in form:  # which also matches a year of two digits
            seconds[seconds < _YEAR_1000] = np.nan
    is_iso = pc.match_substring_regex(texts, r"^\d{4}-\d\d-\d\d").to_numpy(zero_copy_only=False)
    seconds[is_iso] = list(map(_iso_seconds, texts.filter(is_iso).to_pylist()))
    return seconds


def _iso_seconds(text: str) -> float:
    """Return the seconds since 1970 of a date in ISO 8601, or NaN if it is not one."""
    with suppress(ValueError):
        moment = datetime.fromisoformat(text.removesuffix(" UTC"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return np.nan


def vector_column(column: Column, where: Where) -> Array:
    """Return a matrix from a column whose every cell is a list of numbers, typed or printed."""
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


def number_matrix(frame: Frame, names: list[str], decimal: str, where: Where) -> Array:
    """Return the named columns of numbers side by side."""
    columns = [number_column(frame[name], decimal, in_column(where, name)) for name in names]
    return np.reshape(columns, (len(names), len(next(iter(frame.values()))))).T


def label_column(column: Column, separator: str | None, is_one_hot: bool) -> Array:
    """Return each cell's label, or its labels if there is a separator or it is a printed list."""

    def labels_in(cell: str) -> str | list[str]:
        if choices := re.fullmatch(r'\{"choices": (\[.*\])\}', cell.strip()):  # Label Studio's CSV
            return _one_or_list([label_text(str(c)) for c in printed_list(choices[1]) or []]) or ""
        items = printed_list(cell.strip())
        if items is not None and is_one_hot:
            return _one_or_list([str(place) for place, item in enumerate(items) if item])
        if items is not None:
            return [label_text(cell_text(item)) for item in items]
        if separator:
            return [label_text(part) for part in cell.split(separator) if part.strip()]
        return label_text(cell)

    return map_texts(column, lambda cells: map(labels_in, cells))


def is_one_hot(column: Column) -> bool:
    """Return whether every filled cell is a list of 0 and 1, and all are of one length above 1."""
    lists = [printed_list(text.strip()) or [] for text in set(texts_of(column)) if text.strip()]
    lengths = {len(items) if all(item in (0, 1) for item in items) else 0 for items in lists}
    return len(lengths) == 1 and lengths.pop() > 1


def flagged_labels(frame: Frame, names: list[str], decimal: str, where: Where) -> Array:
    """Return each row's label or labels from 0/1 columns, or "" for gaps. Raise on other values."""
    columns, labels = [], np.array(names, object)
    for name in names:
        columns.append(values := number_column(frame[name], decimal, where, ANY_WORD))
        is_gap = map_texts(frame[name], lambda cells: map(_is_no_value, cells), bool)
        if wrong := np.flatnonzero((values != 0) & (values != 1) & ~is_gap).tolist():
            raise SumfitError(
                f"{in_column(where, name)(wrong[0])} is {quoted(texts_of(frame[name])[wrong[0]])}, "
                "but several --label columns must each hold 1 where a row has that label, and 0 "
                f"where not. To predict each of {listed(names)}, learn a model for each."
            )
    flags = np.transpose(columns)
    rows = ("" if np.isnan(row).all() else _one_or_list(labels[row == 1].tolist()) for row in flags)
    return np.fromiter(rows, object, len(flags))


def _is_no_value(text: str) -> bool:
    return text.strip().casefold() in NO_VALUE


def _one_or_list(labels: list[str]) -> str | list[str]:
    """Return a lone label by itself, so that a file of such rows makes a single-label model."""
    return labels[0] if len(labels) == 1 else labels


def _distinct_values(column: Column) -> tuple[Column, Array]:
    """Return the distinct values, and each cell's place among them. A null's is past the last.

    A column of one cell, or of a type that Arrow cannot compare, comes back whole.
    """
    tests = (pa.types.is_nested, pa.types.is_null, pa.types.is_float16)
    is_odd = isinstance(column.type, pa.BaseExtensionType) or any(t(column.type) for t in tests)
    if is_odd or len(column) == 1:
        return column, np.arange(len(column))
    coded = column if pa.types.is_dictionary(column.type) else column.dictionary_encode()
    places = coded.indices.cast(pa.int64()).fill_null(len(coded.dictionary))
    return coded.dictionary, places.to_numpy()


def _distinct_texts(column: Column) -> tuple[Column, Array]:
    """Return the distinct values as trimmed texts and a blank, and each cell's place among them."""
    values, places = _distinct_values(column)
    texts = values if has_string_type(values) else pa.array(texts_of(values), pa.string())
    trimmed = pc.utf8_trim_whitespace(texts.cast(pa.string()).fill_null(""))
    return pa.concat_arrays([trimmed, pa.array([""])]), places
