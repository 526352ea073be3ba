"""What may be a label, and how labels from outside are matched to a model's."""

import re
import unicodedata
from ast import literal_eval
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy import sparse

from sumfit.data import Examples
from sumfit.encoders.kinds import IMAGE, Where, is_unicode
from sumfit.errors import SumfitError, expect, listed, quoted
from sumfit.limits import MAX_CLASSES, MAX_LABEL_CHARS
from sumfit.linalg import Array
from sumfit.sums.base import Label

USE_REGRESSION = "To predict a number, use `sumfit pareto learn --target COL` or ParetoRegressor."
_MISSING = ("None", "nan", "<NA>", "NaT")
"""How Python, NumPy and pandas print a missing value."""
_SEVERAL = (list, tuple, set, frozenset, np.ndarray)
_TYPE_NAMES = {str: "texts", int: "integers", bool: "Booleans"}
_GIVE_LISTS = "Give each row a label, or a list of the labels that it has, such as ['a', 'c']."

# One item of a list as Python, JSON or NumPy prints it. NumPy puts no commas between them.
_ITEM = r"""(?:np\.\w+\()?+('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d++)?+|True|False)"""
_ITEMS = rf"\s*+(?:{_ITEM}\)?+[,\s]*+)*+"


def as_rows(values: Any, name: str) -> Any:
    """Return a list, tuple, array or data frame. Raise for a single value or an unordered one."""
    if isinstance(values, str | bytes | int | float) or IMAGE.is_object(values):
        raise SumfitError(
            f"{name} is the single value {quoted(values)}. Pass a list, even of one: [value]."
        )
    if values is None or (isinstance(values, Mapping | Set) and not sparse.issparse(values)):
        raise SumfitError(f"{name} is {quoted(values)}. Pass a list or an array, in order.")
    if isinstance(values, list | tuple) or hasattr(values, "shape"):
        return values
    return np.asarray(values) if hasattr(values, "__array__") else list(values)


def labels_of(y: Any) -> list[Any]:
    """Return whatever a Python caller passes as ``y`` as a list with an entry for each row."""
    from sklearn.utils import column_or_1d  # slow to import, and no command needs it

    if y is None:
        raise SumfitError("This call requires y to be passed, but the target y is None.")
    y = as_rows(y, "y")
    shape = np.shape(y[:0] if isinstance(y, list | tuple) else y)
    if len(shape) == 1 and any_several(y):
        return list(y)
    if shape[1:] not in [(), (1,)]:
        raise SumfitError(f"y has the shape {np.shape(y)}. {_GIVE_LISTS}")
    # As objects, since NumPy would turn a mix of texts, numbers and NaN into texts.
    values = np.asarray(y, object)
    return (values if values.ndim == 1 else column_or_1d(values, warn=True)).tolist()


def printed_list(text: str) -> list[Any] | None:
    """Return the items of a text such as ``['a', 'b']``, or None if it is not a list."""
    if text.startswith("[") and re.fullmatch(rf"\[{_ITEMS}\]", text):
        with suppress(ValueError, SyntaxError):
            return [literal_eval(item) for item in re.findall(_ITEM, text)]
    return None


def is_several(value: Any) -> bool:
    """Return whether a row's label is a collection of labels."""
    return isinstance(value, _SEVERAL)


def any_several(values: Iterable[Any]) -> bool:
    """Return whether any row's label is a collection of labels."""
    return any(issubclass(cls, _SEVERAL) for cls in set(map(type, values)))


def as_label(value: Any, where: str) -> Label:
    """Return a value as a Python string, integer or Boolean, or raise if it cannot be a label."""
    if isinstance(value, str) and value.strip():
        if len(value) <= MAX_LABEL_CHARS and is_unicode(value):
            return str.__str__(value)  # not a subclass's own, such as an enum member's name
        raise SumfitError(
            f"The label at {where}, {quoted(value)}, is not valid Unicode of at most "
            f"{MAX_LABEL_CHARS} characters. Check that these are the labels, and shorten it."
        )
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, Integral) or (isinstance(value, Real) and float(value).is_integer()):
        if abs(int(value)) < 2**63:  # type: ignore[call-overload]
            return int(value)  # type: ignore[call-overload]
        raise SumfitError(f"The label at {where} is past 64 bits. Give the labels as texts.")
    if is_several(value):
        raise SumfitError(
            f"There is a list of labels at {where}, where one label is needed. Only a Classifier "
            "whose first rows had lists takes several."
        )
    if str(value).strip() in ("", *_MISSING):
        raise SumfitError(
            f"The label at {where} is missing (blank, None or NaN). Fill it in or remove the row."
        )
    raise SumfitError(
        f"Unknown label type at {where}: {quoted(value)}. Labels are texts or integers, not "
        f"continuous values or other objects; convert them to texts. {USE_REGRESSION}"
    )


def as_labels(
    values: Sequence[Any], known: Sequence[Label], typed: bool, where: Where
) -> list[Label]:
    """Return each value as a label of the type of the ``known`` ones, or else of the first.

    Unless the values are ``typed``, they are converted to that type where that loses nothing.
    """
    label_type = type(known[0]) if known else None
    keys: Sequence[Any] = values
    if set(map(type, values)) not in ({str}, {int}):  # 1, 1.0 and True are equal, but not one label
        keys = [(type(v), v if isinstance(v, str | int) else repr(v)) for v in values]
    first_rows = dict(zip(keys[::-1], range(len(keys) - 1, -1, -1), strict=True))
    labels = {}
    for row in sorted(first_rows.values()):
        label = as_label(values[row], where(row))
        label_type = label_type or type(label)
        labels[keys[row]] = _require_type(label, label_type, typed, where(row))
    return list(map(labels.__getitem__, keys))


def labelled(examples: Examples, known: Sequence[Label], multilabel: bool = False) -> Examples:
    """Return a batch with labels of the ``known`` ones' type: one a row, or a sorted tuple."""
    values, typed = examples.labels or [], examples.typed
    if not multilabel:
        return replace(examples, labels=as_labels(values, known, typed, examples.where))
    groups = [list(value) if is_several(value) else [value] for value in values]
    # Of the labels 0 and 1, a list has each once, and is taken to have them in order.
    are_flags = all(
        len(g) > 1 and all(type(v) is not str and v in (0, 1) for v in g) for g in groups
    )
    if are_flags and any(
        g != [0, 1] and not isinstance(v, Set) for g, v in zip(groups, values, strict=True)
    ):
        raise SumfitError(f"The labels look like a matrix of 0 and 1. {_GIVE_LISTS}")
    owners = [row for row, group in enumerate(groups) for _ in group]
    labels = iter(as_labels([*chain(*groups)], known, typed, lambda n: examples.where(owners[n])))
    return replace(examples, labels=[tuple(sorted(set(islice(labels, len(g))))) for g in groups])


@dataclass
class LabelCounter:
    """Checks batches of labelled rows as they come, and counts the rows of each label."""

    counts: Counter[Label]
    as_typed: bool  # whether labels that differ only in case or spacing may be different classes
    notes: list[str] = field(default_factory=list)

    def add(self, examples: Examples, multilabel: bool) -> Examples:
        """Count a batch, and return it with checked labels. Raise if one looks like a mistake."""
        examples = labelled(examples, list(islice(self.counts, 1)), multilabel)
        examples.check_learnable()
        rows = examples.labels or []
        counts = Counter(chain(*rows) if multilabel else rows)
        new = counts.keys() - self.counts.keys()
        check_class_count(len(self.counts) + len(new))

        def where(label: Label) -> str:
            holds = (label in labels if multilabel else label == labels for labels in rows)
            return examples.where(list(holds).index(True))

        if twins := lookalikes(self.counts.keys(), new):
            latest = next(label for label in reversed(counts) if label in new and label in twins)
            self.notes += check_spelling(twins, self.as_typed, f", as at {where(latest)}")
        self.counts.update(counts)
        return examples


def check_class_count(count: int) -> None:
    """Raise if a model may not have this many classes."""
    if count > MAX_CLASSES:
        raise SumfitError(
            f"That makes {count:,} classes, and the limit is {MAX_CLASSES:,}. Check that the "
            f"labels are classes, and not IDs. {USE_REGRESSION}"
        )


def lookalikes(known: Collection[Label], new: Collection[Label]) -> list[Label]:
    """Return a group of labels that look like one typed in several ways, one of them new."""
    spellings: dict[str, list[Label]] = {}
    for label in sorted({*known, *new}) if new else []:
        spelling = whole_number_text(folded(str(label)))
        spellings.setdefault(spelling.replace(" ", "").rstrip("."), []).append(label)
    twins = (group for group in spellings.values() if len(group) > 1)
    return next((group for group in twins if any(label in new for label in group)), [])


def whole_number_text(label: str) -> str:
    """Return ``1`` for ``1.0``, and any other label as it is."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", label)


def check_spelling(twins: list[Label], as_typed: bool, where: str = "") -> list[str]:
    """Raise if there are ``lookalikes``. If they are accepted ``as_typed``, return a note."""
    if not twins:
        return []
    found = f"The labels {listed(twins)} differ only in case, spacing or a dot{where}."
    if as_typed:
        return [f"{found} They are separate classes. If they are one, merge the labels."]
    raise SumfitError(
        f"{found} Spell them one way. If they are two classes, learn them with --labels-as-typed "
        "(labels_as_typed)."
    )


def folded(name: str) -> str:
    """Return what is left of a name when case, spacing and underscores do not count."""
    visible = unicodedata.normalize("NFKC", name).replace("\ufeff", "").replace("\u200b", "")
    return re.sub(r"[\s_]+", " ", visible).strip().casefold()


def label_text(cell: str) -> str:
    """Return a label as typed, less the spaces around it and with its accents composed."""
    return unicodedata.normalize("NFC", cell.strip())


def label_array(labels: Sequence[Label]) -> Array:
    """Return labels as an array. Texts stay objects, since NumPy's would drop a trailing NUL."""
    return np.array(labels, object if labels and isinstance(labels[0], str) else None)


def check_saved_labels(saved: Any) -> tuple[Label, ...]:
    """Return the labels that a file holds, or raise unless they are valid, distinct and sorted."""
    labels = as_labels(saved, (), True, str)
    expect(type(saved) is list and list(map(type, labels)) == list(map(type, saved)), "labels")
    expect(labels == sorted(set(labels)), "labels in order")
    check_class_count(len(labels))
    return tuple(labels)


def _require_type(label: Label, wanted: type, typed: bool, where: str) -> Label:
    """Return a label in the ``wanted`` type, or raise. Only one that is not ``typed`` converts."""
    if type(label) is wanted:
        return label
    if not typed:
        text = str(label)
        if wanted is str:
            return text
        if wanted is int and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
            return int(text)
        if wanted is bool and text.lower() in {"true", "false"}:
            return text.lower() == "true"
    raise SumfitError(
        f"The label at {where} is {quoted(label)}, but the other labels are {_TYPE_NAMES[wanted]}. "
        "Give all of a model's labels in one type."
    )
