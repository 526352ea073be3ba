"""The command that labels inputs."""

import heapq
import json
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option

from sumfit.cli import options
from sumfit.cli.reading import Data, InputFlags, check_output, open_model, typed_inputs, with_flags
from sumfit.cli.screen import say, table
from sumfit.errors import SumfitError

if TYPE_CHECKING:
    from sumfit.learners.examples import Examples
    from sumfit.learners.model import Model


class Prediction(NamedTuple):
    record: dict[str, Any]
    cells: list[str]
    margin: float


@with_flags
def predict(
    model: options.ModelPath,
    flags: InputFlags,
    inputs: Annotated[
        list[str] | None, Argument(metavar="[INPUT]...", help="Texts, or paths of images.")
    ] = None,
    file: Annotated[
        Path | None,
        Option("--input", "-i", metavar="FILE", help="Label a file's rows or a folder's images."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Write CSV, with the input's columns."),
    ] = None,
    overwrite: options.Overwrite = False,
    top: Annotated[int, Option(metavar="K", min=1, help="How many labels to give for each.")] = 1,
    abstain: Annotated[
        float | None, Option(metavar="SHARE", help="Abstain, losing this share of in-scope input.")
    ] = None,
    coverage: Annotated[
        float | None, Option(metavar="SHARE", help="Give sets that hold the label this often.")
    ] = None,
    worth_labelling: Annotated[
        int | None, Option(metavar="N", min=1, help="Give only the N least certain inputs.")
    ] = None,
    backbone: options.Backbone = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Label inputs."""
    if not inputs and not file and not sys.stdin.isatty():
        file = Path("-")
    if bool(inputs) == bool(file):
        raise SumfitError("Give either the inputs themselves or --input FILE (- for a pipe).")
    if output and str(output) != "-":
        check_output(output, (".csv", ".tsv"), overwrite)
    if output and as_json:
        raise SumfitError("Give --output for CSV or --json, not both.")
    opened = open_model(model, device, backbone)
    parts: Iterable[Examples]
    header = ["input"]
    if file:
        rows = Data.of([file], flags, opened, "test", labelled=False)
        header = rows.sources[0].header or header
        # On a terminal the answers show the progress, and a bar would tangle with them.
        shown = sys.stdout.isatty() and not worth_labelling and str(output or "-") == "-"
        parts = chain(*rows.sources) if shown else rows.parts("Predicting")
    else:
        parts = [typed_inputs(opened, inputs or [])]
    found: Iterable[Prediction] = _predictions(opened, parts, top, abstain, coverage)
    if worth_labelling:
        found = _least_certain(found, worth_labelling)
    if output:
        _write_csv(found, header, output)
    elif as_json:
        _print_json(found)
    else:
        _print(found)


def _predictions(
    model: "Model",
    parts: Iterable["Examples"],
    top: int,
    abstain: float | None,
    coverage: float | None,
) -> Iterator[Prediction]:
    from sumfit.learners.answers import Answers

    for part in parts:
        answers = Answers.of(model, part)
        records = zip(answers.records(top, abstain, coverage), answers.margins(), strict=True)
        for row, (record, margin) in enumerate(records):
            shown = part.place(row) if part.kind == "vector" else str(part.inputs[row])
            yield Prediction(
                {"input": shown, **record}, part.cells[row] if part.cells else [shown], margin
            )


def _least_certain(found: Iterable[Prediction], count: int) -> list[Prediction]:
    """Each input once, and none that is abstained on, with only ``count`` held at a time."""
    from sumfit.data.tabular import chunked

    kept: list[Prediction] = []
    for chunk in chunked(
        p for p in found if p.record.get("label", p.record.get("labels")) is not None
    ):
        distinct = {p.record["input"]: p for p in reversed(kept + chunk)}
        kept = heapq.nsmallest(count, distinct.values(), key=lambda p: p.margin)
    return kept


def _print(found: Iterable[Prediction]) -> None:
    for record, _, _ in found:
        say(record["input"])
        if record.get("label", record.get("labels")) is None:
            say("  out of scope")
            continue
        if "labels" in record:
            say(f"  {', '.join(map(str, record['labels'])) or '(no label)'}")
        if "label" in record or len(record["top"]) > 1:
            table([], [(f"  {p['confidence']:6.1%}", p["label"]) for p in record["top"]], left=2)
        if "set" in record:
            say(f"  one of: {', '.join(map(str, record['set']))}")


def _print_json(found: Iterable[Prediction]) -> None:
    """One JSON document, written as it is made so that memory stays flat."""
    opened = False
    for prediction in found:
        print(
            ",\n" if opened else '{"predictions": [\n',
            json.dumps(prediction.record),
            sep="",
            end="",
        )
        opened = True
    print("\n]}" if opened else '{"predictions": []}')


def _write_csv(found: Iterable[Prediction], header: list[str], path: Path) -> None:
    from sumfit.data.writing import csv_rows

    with csv_rows(path, "\t" if path.suffix.lower() == ".tsv" else ",") as write:
        for number, (record, cells, _) in enumerate(found):
            answer = record.get("label", record.get("labels"))
            own = {
                "predicted": json.dumps(answer, ensure_ascii=False)
                if isinstance(answer, list)
                else answer
            }
            for rank, choice in enumerate(record["top"] if "label" in record else [], 1):
                suffix = f"_{rank}" if rank > 1 else ""
                own.setdefault(f"predicted{suffix}", choice["label"])
                own[f"confidence{suffix}"] = f"{choice['confidence']:.4f}"
            if "labels" in record:
                own["confidence"] = json.dumps(
                    {c["label"]: round(c["confidence"], 4) for c in record["top"]},
                    ensure_ascii=False,
                )
            if "set" in record:
                own["set"] = json.dumps(record["set"], ensure_ascii=False)
            if number == 0:
                prefix = ""
                while {prefix + name for name in own} & set(header):
                    prefix += "new_"
                write([*header, *(prefix + name for name in own)])
            write([*cells, *own.values()])
