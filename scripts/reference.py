"""Write the manual's Python and command references from the code.

Griffe reads the signatures and docstrings, and Typer formats each command's help. A test checks
that the pages are current.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
from typer import Context
from typer.main import get_command

import sumfit
from sumfit.cli import COMMANDS, FLAG_GROUPS, application

ROOT = Path(__file__).parents[1]
NOTICE = "<!-- Written by scripts/reference.py. Change the code, and not this page. -->"
OBJECTS = [
    *("Classifier", "load", "adapt", "learn_on_cluster", "ACIL", "RanPAC"),
    *("ParetoRegressor", "ParetoClassifier", "Loss", "Squared", "Logistic", "Huber"),
    *("Store", "store.Stream", "store.ParetoStream"),
    *("stream", "evaluation.results.StreamResult"),
    *sorted((name for name in sumfit.__all__ if "Error" in name), key="SumfitError".__ne__),
]
"""In the order of the page. A method that several of these share is shown under the first."""
INTERNAL_BASE = "sumfit.store.shared.SharedModels"
"""Its methods are for the server, and not for users of a ``Store``."""
ONLY_UNDER_LEARN = [heading for heading in FLAG_GROUPS if re.match("Which col|If a file", heading)]
"""The groups of flags that every command which reads a file has."""


def python_page() -> Iterator[str]:
    package = griffe.load("sumfit", search_paths=[ROOT / "src"], docstring_parser="google")
    assert set(sumfit.__all__) <= set(OBJECTS)
    yield "# Python"
    shown = set()
    for name in OBJECTS:
        found = package[name].final_target if package[name].is_alias else package[name]
        yield from entry(found, "##")
        members = public_members(found) if found.is_class else []
        if shared := [f"`{member.name}`" for member in members if member.path in shown]:
            yield f"As above, it has {', '.join(shared)}."
        for member in members:
            if member.path not in shown:
                shown.add(member.path)
                yield from entry(member, "###")


def public_members(found: Any) -> list[Any]:
    """Return a class's documented members and its bases', with the commonest calls first."""
    members: dict[str, Any] = {}
    for owner in (cls for cls in [found, *found.mro()] if cls.path != INTERNAL_BASE):
        members = {n: m for n, m in owner.members.items() if n[0] != "_" and m.docstring} | members
    first = [members.pop(name) for name in ("fit", "partial_fit", "predict") if name in members]
    return [*first, *members.values()]


def entry(member: Any, level: str) -> Iterator[str]:
    """Yield an object's heading, its signature, and the parts of its docstring."""
    yield f"{level} `{member.name}`"
    is_constructed = member.is_class and member.name in sumfit.__all__ and member.parameters
    if member.is_function or is_constructed:
        yield f"```py\n{member.name}({signature(member.parameters)})\n```"
    for section in member.docstring.parse("google", warnings=False, returns_multiple_items=False):
        if section.kind.value == "text":
            yield in_markdown(section.value)
        elif section.kind.value == "returns":
            yield "Returns: " + in_markdown(section.value[0].description)
        else:
            yield "\n".join(
                f"- `{item.name}`: {' '.join(in_markdown(item.description).split())}"
                for item in section.value
            )


def signature(parameters: Any) -> str:
    words = []
    for parameter in (p for p in parameters if p.name != "self"):
        if parameter.kind.value == "keyword-only" and "*" not in words:
            words.append("*")
        if parameter.kind.value == "variadic keyword":
            words.append(f"**{parameter.name}")
        else:
            words.append(parameter.name + (f"={parameter.default}" if parameter.default else ""))
    text = ", ".join(words)
    return text if len(text) < 70 else "".join(f"\n    {word}," for word in words) + "\n"


def in_markdown(text: str) -> str:
    """Return a docstring's text with single backticks, and its doctest as a block of code."""
    return re.sub(r"(?ms)^(>>> .*)", r"```pycon\n\1\n```", text.replace("``", "`"))


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield (
        "This is each command's `--help`. Flags for columns and for misread files are shown only\n"
        "under [`learn`](#sumfit-learn), though other commands that read files take most of them.\n"
        "A flag that takes a list may be repeated. A command that fails leaves the model as it was."
    )
    for heading, names in COMMANDS.items():
        yield f"## {heading}"
        for name in names:
            command = get_command(application(name)).commands[name]
            for action, each in getattr(command, "commands", {"": command}).items():
                path = f"sumfit {name} {action}".strip()
                sections = each.get_help(Context(each, info_name=path, terminal_width=88))
                hidden = () if path == "sumfit learn" else tuple(ONLY_UNDER_LEARN)
                kept = (part for part in sections.split("\n\n") if not part.startswith(hidden))
                yield f"### `{path}`\n\n```text\n" + "\n\n".join(kept) + "\n```"


def pages() -> dict[Path, str]:
    parts = {"python.md": python_page(), "commands.md": commands_page()}
    folder = ROOT / "docs" / "reference"
    return {folder / name: "\n\n".join([NOTICE, *found]) + "\n" for name, found in parts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
