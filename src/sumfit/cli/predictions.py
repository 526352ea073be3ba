"""The command that labels inputs."""

import csv
import heapq
import io
import json
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

from sumfit.cli import options
from sumfit.cli.model_files import open_model
from sumfit.cli.options import InputFlags, with_flags
from sumfit.cli.screen import note, say, table, tracked
from sumfit.errors import SumfitError

if TYPE_CHECKING:
    from sumfit.data.examples import Examples
    from sumfit.model.answers import Predictor
    from sumfit.model.model import Model

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


class Prediction(NamedTuple):
    record: dict[str, Any]
    cells: list[str]
    margin: float

    @property
    def answer(self) -> Any:
        """The label, a list of labels, or None if the model abstained."""
        return self.record.get("label", self.record.get("labels"))


@with_flags
def predict(
    model: options.ModelPath,
    flags: InputFlags,
    inputs: options.Inputs = None,
    file: options.InputFile = None,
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
    as_json: options.Json = False,
) -> None:
    """Label inputs."""
    from sumfit.model.model import Model

    file = options.input_file(inputs, file)
    if output and str(output) != "-":
        options.check_output(output, (".csv", ".tsv"), overwrite)
    if output and as_json:
        raise SumfitError("Give --output for CSV or --json, not both.")
    opened = open_model(Model, model, flags)
    parts: Any
    header = ["input"]
    if file:
        rows = flags.dataset([file], opened, split="test", labelled=False)
        header = rows.sources[0].header or header
        # On a terminal the answers show the progress, and a bar would tangle with them.
        shown = sys.stdout.isatty() and not worth_labelling and str(output or "-") == "-"
        parts = rows if shown else tracked(rows, "Predicting", rows.rows)
    else:
        parts = [options.typed_inputs(opened, inputs or [])]
        if opened.encoder and opened.reads is parts[0].kind:  # so that it loads beside the solve
            ThreadPoolExecutor(1).submit(opened.encoder.network, opened.device)
    found: Iterable[Prediction] = _predictions(opened, parts, top, abstain, coverage, bool(output))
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
    with_cells: bool,
) -> Iterator[Prediction]:
    from sumfit.encoders.kinds import CELLS, VECTOR
    from sumfit.model.answers import Predictor

    predictor = Predictor.of(model)
    for part in noted(predictor, parts):
        answers = predictor.answers(part)
        records = zip(answers.records(top, abstain, coverage), answers.margins(), strict=True)
        is_table = part.kind in (VECTOR, CELLS)
        cells = _whole_rows(part) if with_cells else None
        for row, (record, margin) in enumerate(records):
            shown = part.where(row) if is_table else part.kind.shown(part.inputs[row])
            yield Prediction({"input": shown, **record}, cells[row] if cells else [shown], margin)


def _whole_rows(part: "Examples") -> list[Any] | None:
    if part.whole_rows is None:
        return None
    from sumfit.data.parsing import texts_of, whole_column

    return list(zip(*(texts_of(whole_column(c)) for c in part.whole_rows.columns), strict=True))


def noted(predictor: "Predictor", parts: Iterable["Examples"]) -> Iterator["Examples"]:
    """The same batches, with the first remark on any of them printed."""
    notes: list[str] = []
    for part in parts:
        if not notes and (notes := predictor.notes_on(part)):
            note(" ".join(notes))
        yield part


def _least_certain(found: Iterable[Prediction], count: int) -> list[Prediction]:
    """Each input once, and none that is abstained on, with only ``count`` held at a time."""
    from sumfit.data.source import chunked

    kept: list[Prediction] = []
    for chunk in chunked((p for p in found if p.answer is not None), 1024):
        distinct = {p.record["input"]: p for p in reversed(kept + chunk)}
        kept = heapq.nsmallest(count, distinct.values(), key=lambda p: p.margin)
    return kept


def _print(found: Iterable[Prediction]) -> None:
    for prediction in found:
        record = prediction.record
        say(record["input"])
        if prediction.answer is None:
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
        print((",\n" if opened else '{"predictions": [\n') + json.dumps(prediction.record), end="")
        opened = True
    print("\n]}" if opened else '{"predictions": []}')


def _write_csv(found: Iterable[Prediction], header: list[str], path: Path) -> None:
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    with _text_file(path) as file:
        # Every cell is quoted, so that no other delimiter inside one can start a new cell.
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL, lineterminator="\n")
        for number, prediction in enumerate(found):
            added = _added_cells(prediction)
            if number == 0:
                prefix = ""
                while {prefix + name for name in added} & set(header):
                    prefix += "new_"
                writer.writerow(map(_inert, [*header, *(prefix + name for name in added)]))
            writer.writerow(map(_inert, [*prediction.cells, *added.values()]))


def _added_cells(prediction: Prediction) -> dict[str, Any]:
    record, as_text = prediction.record, partial(json.dumps, ensure_ascii=False)
    if "labels" in record:
        chances = {choice["label"]: round(choice["confidence"], 4) for choice in record["top"]}
        answer = None if prediction.answer is None else as_text(prediction.answer)
        return {"predicted": answer, "confidence": as_text(chances)}
    cells = {"predicted": prediction.answer}
    for rank, choice in enumerate(record["top"], 1):
        suffix = f"_{rank}" if rank > 1 else ""
        cells.setdefault(f"predicted{suffix}", choice["label"])
        cells[f"confidence{suffix}"] = f"{choice['confidence']:.4f}"
    return cells | ({"set": as_text(record["set"])} if "set" in record else {})


def _inert(value: object) -> str:
    """Text that a spreadsheet would run gets a leading apostrophe. Numbers stay numbers."""
    from sumfit.data.parsing import marks_fitting

    text = "" if value is None else str(value)
    risky = text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r"))
    return f"'{text}" if risky and not marks_fitting(text) else text


@contextmanager
def _text_file(path: Path) -> Iterator[Any]:
    """Standard output for ``-``, or else a file that appears only once it is whole."""
    from sumfit.storage.places import replacing

    if str(path) == "-":
        yield sys.stdout
        return
    with replacing(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", newline="")  # the mark tells Excel it is UTF-8
        yield text
        text.detach()
