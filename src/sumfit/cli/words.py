"""The commands that deal in words: describing classes, and explaining answers."""

import json
import os
import re
import sys
from dataclasses import replace
from itertools import count
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sumfit.cli import options
from sumfit.cli.model_files import open_model, report_change, save_outcome, starting_model
from sumfit.cli.options import DataFlags, InputFlags, with_flags
from sumfit.cli.predictions import noted
from sumfit.cli.screen import say, table
from sumfit.display import counted, printable
from sumfit.errors import SumfitError, quoted

if TYPE_CHECKING:
    from sumfit.model.model import Model
    from sumfit.model.shell import Outcome

NOTABLE = 0.25
"""A word is shown if it weighs at least this share of what the weightiest does."""


@with_flags
def describe(
    model: options.ModelPath,
    flags: DataFlags,
    classes: Annotated[
        list[str] | None,
        Argument(
            metavar="[LABEL[=TEXT]]...", help="A label with no text is described by its name."
        ),
    ] = None,
    file: Annotated[
        Path | None,
        Option(
            "--input",
            "-i",
            metavar="FILE",
            help="A table of texts and labels, or a .txt of labels.",
        ),
    ] = None,
    remove: Annotated[bool, Option("--remove", help="Remove these labels' descriptions.")] = False,
    budget: options.Budget = None,
    method: options.Method = None,
    as_json: options.Json = False,
) -> None:
    """Say in words what classes are, creating the model if it is new."""
    from sumfit.model import descriptions

    if bool(classes) == bool(file):
        raise SumfitError(
            "Give either the labels, as in billing='charges and invoices', or --input FILE."
        )
    given: dict[Any, str | None] = {}
    for label, text in (
        _pairs_in(file, flags) if file else (c.partition("=")[::2] for c in classes or [])
    ):
        label = label.strip() if isinstance(label, str) else label
        if isinstance(label, list) or label in given:
            raise SumfitError(f"Give {quoted(label)} as one label with one description.")
        given[label] = None if remove else text or descriptions.in_words(label)

    def work() -> "Outcome[Model]":
        before = starting_model(model, flags, method, must_exist=remove, budget=budget)
        return descriptions.describe(before, given, as_typed=flags.labels_as_typed)

    done = f"{'Removed' if remove else 'Set'} {counted(len(given), 'description')}"
    report_change(model, save_outcome(model, work), as_json, done)


@with_flags
def explain(
    model: options.ModelPath,
    flags: InputFlags,
    inputs: Annotated[list[str] | None, Argument(metavar="[TEXT]...")] = None,
    file: Annotated[
        Path | None, Option("--input", "-i", metavar="FILE", help="Or a file's rows.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show the words that carried an answer against the runner-up."""
    from sumfit.data.examples import pieces_of
    from sumfit.encoders.texts import all_fields
    from sumfit.model import explanations
    from sumfit.model.answers import Predictor
    from sumfit.model.model import Model

    file, opened = options.input_file(inputs, file), open_model(Model, model, flags)
    parts: Any = (
        flags.dataset([file], opened, labelled=False)
        if file
        else [options.typed_inputs(opened, inputs or [])]
    )
    predictor, found = Predictor.of(opened), []
    for row in pieces_of(noted(predictor, parts), 1):
        (item,), (why,) = row.inputs, explanations.explain(predictor, row)
        if as_json:
            found.append({"input": row.kind.shown(item), **why})
        else:
            _show(dict(zip(row.fields or count(), all_fields(item), strict=False)), why)
    if as_json:
        print(json.dumps({"explanations": found}))


def _pairs_in(file: Path, flags: DataFlags) -> list[tuple[Any, str]]:
    if file.suffix.lower() == ".txt":
        return [
            (name, "")
            for part in flags.dataset([file], None, labelled=False)
            for name in part.inputs
        ]
    parts = replace(flags, labels_as_typed=True).dataset([file], None)  # each label comes once
    return [
        (label, part.kind.shown(item))
        for part in parts
        for label, item in zip(part.labels or [], part.inputs, strict=True)
    ]


def _show(fields: dict[Any, str], why: dict[str, Any]) -> None:
    most = max((abs(word["weight"]) for word in why["words"]), default=0)
    notable = [word for word in why["words"] if abs(word["weight"]) >= NOTABLE * most]
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for field, text in fields.items():
        pieces, done = [], 0
        for word in sorted(
            (w for w in notable if coloured and w["field"] == field), key=itemgetter("start")
        ):
            style = "1;4;32" if word["weight"] > 0 else "31"
            pieces += [
                _plain(text[done : word["start"]]),
                f"\x1b[{style}m{_plain(word['word'])}\x1b[0m",
            ]
            done = word["end"]
        if text.strip():
            print("".join([*pieces, _plain(text[done:])]))
    rival = "" if why["runner_up"] is None else f", not {why['runner_up']}"
    say(f"  {why['label']}{rival}")
    rows = [
        (f"  {w['weight']:+6.2f}", _plain(w["word"])[:70]) for w in notable[:5] + notable[5:][-3:]
    ]
    if rows:
        table([], rows, left=2)


def _plain(text: str) -> str:
    return printable(re.sub(r"\s+", " ", text))
