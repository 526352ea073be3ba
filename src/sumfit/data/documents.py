"""Rows from the formats that name their own fields: JSON, fastText's lines and Rasa's YAML."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from sumfit.data.sheets import Record, Sheet, TextFile, unreadable
from sumfit.errors import SumfitError, listed

Objects = Iterable[tuple[int, Mapping[str, Any]]]

FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")

_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]*\)|\{[^{}]*\}|\[\{.*?\}\])")
"""How Rasa marks up a stretch of text."""


def json_sheet(file: TextFile) -> Sheet:
    """An object on each line, or one document: an array of objects, or something that wraps one."""
    lines = list(islice(filter(str.strip, file.lines()), 2))
    first = _json_or_none(lines[0]) if lines else {}
    if isinstance(first, dict) and (len(lines) != 1 or not _wrapped_rows(first)):
        return _sheet(f"{file.name} line", lambda: _json_lines(file))
    with unreadable(file.name, "JSON", ValueError, RecursionError):
        found = _wrapped_rows(json.loads("".join(file.lines())))
    if len(found) != 1:
        raise SumfitError(
            f"{file.name} has {f'the lists {listed(found)}' if found else 'no list of rows'}. Save "
            'one array of objects, such as [{"text": "...", "label": "..."}].'
        )
    return _sheet(f"{file.name} item", lambda: enumerate(next(iter(found.values())), 1))


def fasttext_sheet(file: TextFile) -> Sheet:
    def objects() -> Objects:
        for number, line in enumerate(file.lines(), 1):
            labels, text = FASTTEXT_LABEL.findall(line), FASTTEXT_LABEL.sub("", line).strip()
            if text or labels:
                yield number, {"text": text, "label": _one_or_several(labels)}

    return _sheet(f"{file.name} line", objects)


def rasa_sheet(file: TextFile) -> Sheet:
    import yaml

    with unreadable(file.name, "Rasa YAML", yaml.YAMLError, KeyError, TypeError, RecursionError):
        document = yaml.load("".join(file.lines()), yaml.BaseLoader)  # where "no" stays a word
        rows = [
            {"text": _ENTITY.sub(r"\1", text).strip(), "intent": entry["intent"]}
            for entry in document["nlu"]
            if "intent" in entry
            for text in _rasa_examples(entry["examples"])
        ]
    return _sheet(f"{file.name} example", lambda: enumerate(rows, 1))


def _rasa_examples(examples: Any) -> list[str]:
    if isinstance(examples, str):
        return re.findall(r"^\s*- +(.+)", examples, re.MULTILINE)
    return [example if isinstance(example, str) else example["text"] for example in examples]


def _sheet(place: str, objects: Callable[[], Objects]) -> Sheet:
    keys = list({key: None for _, value in objects() for key in _fields(value)})

    def records() -> Iterator[Record]:
        return ((number, list(map(_fields(value).get, keys))) for number, value in objects())

    return Sheet(place, records, header=keys)


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _json_lines(file: TextFile) -> Objects:
    for number, line in enumerate(file.lines(), 1):
        if not line.strip():
            continue
        if not isinstance(value := _json_or_none(line), dict):
            raise SumfitError(
                f"{file.name} line {number} is not a JSON object. JSON Lines has one whole "
                'object on each line, such as {"text": "...", "label": "..."}.'
            )
        yield number, value


def _wrapped_rows(value: Any, name: str = "") -> dict[str, list[Any]]:
    """Each list of rows in a document, by the name that it stands under."""
    if isinstance(value, list):
        rows = value if name else [{"text": v} if isinstance(v, str) else v for v in value]
        return {name: rows} if set(map(type, rows)) == {dict} else {}
    if not isinstance(value, dict) or isinstance(value.get("text"), str):
        return {}  # a row itself, whatever lists it holds
    inner = (_wrapped_rows(own, key) for key, own in value.items() if key != "schema")
    found = {key: rows for lists in inner for key, rows in lists.items()}
    return found or ({name: rows} if (rows := _rows_of_columns(value)) else {})


def _rows_of_columns(value: dict[str, Any]) -> list[Any]:
    """The rows of a table that is written by column or apart from its header, as pandas may."""
    names, rows = value.get("columns"), value.get("data")
    if not (isinstance(names, list) and isinstance(rows, list) and set(map(type, rows)) == {list}):
        columns = [
            list(own.values()) if isinstance(own, dict) and all(map(str.isdigit, own)) else own
            for own in value.values()
        ]
        if set(map(type, columns)) != {list} or len(set(map(len, columns))) > 1:
            return []
        if all(isinstance(cell, list) for column in columns for cell in column[:1]):
            return []  # several sets of rows
        names, rows = list(value), list(zip(*columns, strict=True))
    return [dict(zip(map(str, names), row, strict=False)) for row in rows]


def _fields(value: Mapping[str, Any]) -> Mapping[str, Any]:
    """An object's values by name. Those of an inner object are named as in ``meta.source``."""
    if isinstance(value.get("data"), dict) and isinstance(value.get("annotations"), list):
        return {**value["data"], "label": _label_studio_choice(value["annotations"])}
    fields: dict[str, Any] = {}
    for key, inner in value.items():
        if isinstance(inner, dict):
            fields |= {f"{key}.{name}": own for name, own in inner.items()}
        else:
            fields[key] = inner
    return fields


def _label_studio_choice(annotations: list[Any]) -> Any:
    """That of the latest annotation that was not skipped."""
    with unreadable("The file", "Label Studio", AttributeError, TypeError):
        done = [own.get("result") for own in annotations if not own.get("was_cancelled")]
        results: list[Any] = next(filter(None, reversed(done)), [])
        return _one_or_several([c for r in results for c in r.get("value", {}).get("choices", [])])


def _one_or_several(labels: list[Any]) -> Any:
    return labels[0] if len(labels) == 1 else labels or None
