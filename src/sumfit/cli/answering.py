"""The commands that ask a model questions."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sumfit.cli import options
from sumfit.cli.reading import Data, DataFlags, InputFlags, open_model, with_flags
from sumfit.cli.screen import counted, say, table
from sumfit.errors import SumfitError, listed

if TYPE_CHECKING:
    from sumfit.learners.examples import Examples
    from sumfit.learners.model import Model


@with_flags
def predict(
    model: options.ModelPath,
    flags: InputFlags,
    inputs: Annotated[
        list[str] | None, Argument(metavar="[INPUT]...", help="Texts, or paths of images.")
    ] = None,
    file: Annotated[
        Path | None,
        Option(
            "--input", "-i", metavar="FILE", help="Label the rows of a file, or a folder of images."
        ),
    ] = None,
    top: Annotated[int, Option(metavar="K", min=1, help="How many labels to give for each.")] = 1,
    backbone: options.Backbone = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Label inputs."""
    if bool(inputs) == bool(file):
        raise SumfitError("Give either the inputs themselves or --input FILE (- for a pipe).")
    opened = open_model(model, device, backbone)
    parts: Iterable[Examples]
    if file:
        rows = Data.of([file], flags, opened, "test", labelled=False)
        # On a terminal the answers show the progress, and a bar would tangle with them.
        parts = chain(*rows.sources) if sys.stdout.isatty() else rows.parts("Predicting")
    else:
        parts = [_typed(opened, inputs or [])]
    predictions = _predictions(opened, parts, top)
    if as_json:
        _print_json(predictions)
        return
    for prediction in predictions:
        say(str(prediction["input"]))
        table([], [(f"  {p['confidence']:6.1%}", p["label"]) for p in prediction["top"]], left=2)


@with_flags
def evaluate(
    model: options.ModelPath,
    data: options.DataPaths,
    flags: DataFlags,
    backbone: options.Backbone = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Measure accuracy on labelled rows."""
    from sumfit.evaluation import report

    opened = open_model(model, device, backbone)
    found = report.evaluate(opened, Data.of(data, flags, opened, "test").parts("Evaluating"))
    if as_json:
        print(json.dumps(found))
        return
    say(
        f"Accuracy {found['accuracy']:.2%} and macro-F1 {found['macro_f1']:.3f} "
        f"on {counted(found['rows'], 'row')}."
    )
    if found["unknown_labels"]:
        say(f"Counted as wrong, since the model lacks them: {listed(found['unknown_labels'])}.")


def _typed(model: "Model", inputs: list[str]) -> "Examples":
    from sumfit.learners.examples import Examples

    kind = "image" if model.reads == "image" else "text"
    for text in inputs if kind == "text" else []:
        if text == "-" or (re.fullmatch(r".{1,200}\.\w{3,7}", text) and os.path.isfile(text)):  # noqa: PTH113
            raise SumfitError(f"{text} looks like a file. To label its rows, give --input {text}.")
    return Examples(kind, inputs, source="argument", numbers=range(1, len(inputs) + 1))


def _predictions(model: "Model", parts: Iterable["Examples"], top: int) -> Iterator[dict[str, Any]]:
    from sumfit.learners.answers import Answers

    for part in parts:
        for row, ranked in enumerate(Answers.of(model, part).top(top)):
            best = [{"label": label, "confidence": chance} for label, chance in ranked]
            shown = part.place(row) if part.kind == "vector" else str(part.inputs[row])
            yield {"input": shown, **best[0], "top": best}


def _print_json(predictions: Iterator[dict[str, Any]]) -> None:
    """One JSON document, written as it is made so that memory stays flat."""
    lead = '{"predictions": [\n'
    for prediction in predictions:
        print(lead + json.dumps(prediction), end="")
        lead = ",\n"
    print("\n]}")
