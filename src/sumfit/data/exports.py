"""What labelling tools write: Label Studio, doccano, Prodigy, fastText and Rasa."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from sumfit.errors import SumfitError, listed, quoted

Row = Mapping[str, Any]
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")
_RASA_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]*\)|\{[^{}]*\}|\[\{.*?\}\])")


def flat_fields(row: Row) -> Row:
    """Return a JSON object's values by name. An inner object's are named as in ``meta.source``."""
    if "_task_hash" in row and "answer" in row:
        row = _prodigy_row(row)
    elif isinstance(row.get("Comments"), list) and isinstance(row.get("label"), list):  # doccano's
        row = {**row, "label": label_cell(row["label"])}
    fields: dict[str, Any] = {}
    for key, value in row.items():
        if not isinstance(value, dict):
            fields[key] = value
        elif "choices" in value and len(value) == 1:  # in Label Studio's short form
            fields[key] = label_cell(value["choices"])
        else:
            fields |= {f"{key}.{name}": inner for name, inner in value.items()}
    return fields


def _prodigy_row(task: Row) -> Row:
    """Return a task's own fields, with its label or chosen options if it was accepted."""
    label = label_cell(task["accept"]) if "accept" in task else task.get("label")
    tool_fields = ("accept", "answer", "options", "score", "priority", "spans", "config")
    row = {key: value for key, value in task.items() if key[:1] != "_" and key not in tool_fields}
    return row | {"label": label if task["answer"] == "accept" else None}


def is_label_studio_task(row: Row) -> bool:
    return isinstance(row.get("data"), dict) and isinstance(row.get("annotations"), list)


def label_studio_answers(task: Row) -> dict[str, list[Any]]:
    """Return the choices by question: of the ground truth, or else of the latest annotation."""
    done = [a for a in task["annotations"] if a.get("result") and not a.get("was_cancelled")]
    done.sort(key=lambda a: a.get("updated_at") or a.get("created_at") or "")
    done.sort(key=lambda a: bool(a.get("ground_truth")))
    answers: dict[str, list[Any]] = {}
    for result in done[-1]["result"] if done else []:
        if choices := result.get("value", {}).get("choices"):
            answers.setdefault(result.get("from_name", "label"), []).extend(choices)
    return answers


def label_studio_question(questions: list[str], asked: Any, file: str) -> str:
    """Return the question whose answer is the label. Raise if that is not clear."""
    if asked in questions or len(questions) < 2:
        return asked if asked in questions else "".join(questions)
    raise SumfitError(f"{file} answers the questions {listed(questions)}. Name one with --label.")


def fasttext_row(line: str, where: str) -> Row:
    """Return the text and labels of a line such as ``__label__billing I was charged twice``."""
    labels = [label.removesuffix(",") for label in FASTTEXT_LABEL.findall(line)]
    if joined := [label for label in labels if "," in label]:
        raise SumfitError(
            f"{where} has the label {quoted(joined[0])}, which may run on into its text. Put a "
            "space after each label, and no comma in it."
        )
    text = FASTTEXT_LABEL.sub("", line).partition("__comment__")[0]  # which doccano adds
    return {"text": text.strip(), "label": label_cell(labels)}


def rasa_rows(document: Any, source: str, file: str) -> Iterator[Row]:
    """Yield each intent's examples, less their entity marks. Raise if a line lacks its dash."""
    left = 10 * len(source)  # an alias repeats what it names, and aliases of aliases do so fast
    for entry in (entry for entry in document["nlu"] if "intent" in entry):
        examples, intent = entry.get("examples", ""), str.strip(entry["intent"])
        if isinstance(examples, str):
            lines = list(filter(None, map(str.strip, examples.splitlines())))
            if stray := next((line for line in lines if line[0] != "-"), None):
                number = source.count("\n", 0, max(source.find(stray), 0)) + 1
                raise SumfitError(f"{file} line {number} is no example. Begin it with a dash.")
            examples = [line[1:] for line in lines]
        for example in filter(None, examples):
            text = example if isinstance(example, str) else example["text"]
            if (left := left - len(text) - 1) < 0:
                raise SumfitError(f"{file} repeats its examples by aliases. Give each one once.")
            yield {"text": _RASA_ENTITY.sub(r"\1", text).strip(), "intent": intent}


def label_cell(labels: Any) -> Any:
    """Return one label by itself, several as a list, and none as a gap."""
    return labels[0] if isinstance(labels, list) and len(labels) == 1 else labels or None
