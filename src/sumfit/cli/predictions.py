"""The commands that put inputs to a classifier, and change nothing."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

from sumfit import writing
from sumfit.cli import files, options
from sumfit.cli.files import open_data, open_model, open_or_blank, with_progress
from sumfit.cli.management import estimate_in_words
from sumfit.cli.options import DataFlags, DataPaths, InputFlags, Json, ModelPath
from sumfit.data import Examples, pieces_of
from sumfit.display import Report, counted, note, printable, say, table
from sumfit.encoders.texts import all_fields
from sumfit.errors import SumfitError, listed, quoted
from sumfit.model.answers import Predictor
from sumfit.model.model import Model
from sumfit.operations import labelling, reports
from sumfit.storage.places import replacing

NOTABLY_LEARNED = 0.05
"""A smaller share of learned rows is common by chance, and changes the figures little."""

SHOWN_CHARS = 96


class Prediction(NamedTuple):
    """One input's record for JSON, and its cells for a CSV file."""

    record: dict[str, Any]
    cells: list[str]

    @property
    def answer(self) -> Any:
        """Return the label, a list of labels, or None if there is no answer."""
        return self.record.get("label", self.record.get("labels"))


def predict(
    model: ModelPath,
    flags: InputFlags,
    inputs: Annotated[
        list[str] | None, Argument(metavar="[INPUT]...", help="Texts, or paths of images.")
    ] = None,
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
    precision: Annotated[
        float | None, Option(metavar="SHARE", help="Answer only so far as this share is right.")
    ] = None,
    worth_labelling: Annotated[
        int | None, Option(metavar="N", min=1, help="Give only N varied, uncertain inputs.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Label inputs."""
    file = files.input_file(inputs, file)
    saved = output if str(output) != "-" else None
    if saved:
        files.check_output(saved, (".csv", ".tsv"), overwrite)
    if output and as_json:
        raise SumfitError("Give --output for CSV or --json, not both.")
    opened = open_or_blank(model, flags) if worth_labelling else open_model(Model, model, flags)
    batches: Iterable[Examples]
    header = ["input"]
    if file:
        rows = open_data([file], flags, opened, split="test", labelled=False)
        header = rows.sources[0].header or header
        # On a terminal the answers show the progress, and a bar would tangle with them.
        answers_scroll = sys.stdout.isatty() and not worth_labelling and not saved
        batches = rows if answers_scroll else with_progress(rows, "Predicting")
    else:
        batches = [typed := files.typed_inputs(opened, inputs or [])]
        if opened.encoder and opened.reads is typed.kind:  # so that it loads beside the solve
            ThreadPoolExecutor(1).submit(opened.encoder.network, opened.device)
    if worth_labelling:
        chosen = labelling.worth_labelling(opened, batches, worth_labelling, abstain)["rows"]
        if not chosen:
            raise SumfitError("Every input is learned, blank or out of scope. Give new ones.")
        batches = _rows_at(rows if file else batches, chosen)
    if worth_labelling and not opened.classes:
        records: Iterable[tuple[Examples, list[dict[str, Any]]]] = ((row, [{}]) for row in batches)
    else:
        predictor = Predictor.of(opened)
        records = (
            (batch, predictor.answers(batch).records(top, abstain, coverage, precision))
            for batch in _noting_first_remark(predictor, batches, precision)
        )
    found = (each for pair in records for each in _predictions(*pair, with_cells=bool(output)))
    if saved:
        with replacing(saved) as binary:  # so that the file appears only once it is whole
            delimiter = "\t" if saved.suffix.lower() == ".tsv" else ","
            writing.write_csv_file(_table_of(found, header), binary, delimiter)
        note(f"Wrote {saved}.")
    elif output:
        writing.write_csv(_table_of(found, header), sys.stdout)
    elif as_json:
        _print_json(found)
    else:
        reasons = ["out of scope"] * bool(abstain) + ["not sure enough"] * bool(precision)
        say(_prediction_lines(found, " or ".join(reasons)))


def _predictions(
    batch: Examples, records: list[dict[str, Any]], with_cells: bool
) -> Iterator[Prediction]:
    """Yield each row's record with its input. ``with_cells`` keeps all of a file's columns."""
    cells = writing.cell_texts(batch) if with_cells else [[]] * len(batch)
    for row, record in enumerate(records):
        yield Prediction({"input": batch.shown(row), **record}, cells[row])


def _noting_first_remark(
    predictor: Predictor, batches: Iterable[Examples], precision: float | None = None
) -> Iterator[Examples]:
    """Yield the batches, and print the predictor's remarks on the first for which it has any."""
    remarks: list[str] = []
    for batch in batches:
        if not remarks and (remarks := predictor.notes_on(batch, precision)):
            note(" ".join(remarks))
        yield batch


def _rows_at(batches: Iterable[Examples], positions: list[int]) -> list[Examples]:
    """Return the rows at these positions among all the batches' rows, each as a batch of one."""
    found, start = dict[int, Examples](), 0
    for batch in batches:
        inside = (row for row in positions if start <= row < start + len(batch))
        found |= {row: batch.take(slice(row - start, row - start + 1)) for row in inside}
        start += len(batch)
    return [found[row] for row in positions]


def _prediction_lines(found: Iterable[Prediction], withheld: str) -> Iterator[str]:
    """Yield each input with its labels indented below it, or the words for an answer withheld."""
    for prediction in found:
        record = prediction.record
        yield record["input"]
        if prediction.answer is None:
            yield from [f"  {withheld}"] if "top" in record else []
            continue
        if "labels" in record:
            yield f"  {', '.join(map(str, record['labels'])) or '(no label)'}"
        if "label" in record or len(record["top"]) > 1:
            choices = [(f"  {p['confidence']:6.1%}", p["label"]) for p in record["top"]]
            yield from table([], choices, left=2)
        if "set" in record:
            yield f"  one of: {', '.join(map(str, record['set']))}"


def _print_json(found: Iterable[Prediction]) -> None:
    """Print one JSON document as the predictions come, so that memory stays flat."""
    begun = False
    for prediction in found:
        print((",\n" if begun else '{"predictions": [\n') + json.dumps(prediction.record), end="")
        begun = True
    print("\n]}" if begun else '{"predictions": []}')


def _table_of(found: Iterable[Prediction], header: list[str]) -> Iterator[list[Any]]:
    """Yield a header, and then each input's cells with its prediction's."""
    for number, prediction in enumerate(found):
        added = _added_cells(prediction)
        if number == 0:
            yield writing.extended_header(header, list(added))
        yield [*prediction.cells, *added.values()]


def _added_cells(prediction: Prediction) -> dict[str, Any]:
    """Return the cells that a prediction adds to its row of a CSV file, by column name."""
    record = prediction.record
    as_text = partial(json.dumps, ensure_ascii=False)
    if "labels" in record:
        chances = {choice["label"]: round(choice["confidence"], 4) for choice in record["top"]}
        answer = None if prediction.answer is None else as_text(prediction.answer)
        return {"predicted": answer, "confidence": as_text(chances)}
    cells = {"predicted": prediction.answer}
    for rank, choice in enumerate(record.get("top", ()), 1):
        suffix = f"_{rank}" if rank > 1 else ""
        cells.setdefault(f"predicted{suffix}", choice["label"])
        cells[f"confidence{suffix}"] = f"{choice['confidence']:.4f}"
    return cells | ({"set": as_text(record["set"])} if "set" in record else {})


def explain(
    model: ModelPath,
    flags: InputFlags,
    inputs: Annotated[list[str] | None, Argument(metavar="[TEXT]...")] = None,
    file: Annotated[
        Path | None, Option("--input", "-i", metavar="FILE", help="Or a file's rows.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the words that carried an answer."""
    file = files.input_file(inputs, file)
    opened = open_model(Model, model, flags)
    batches: Iterable[Examples]
    if file:
        batches = open_data([file], flags, opened, labelled=False)
    else:
        batches = [files.typed_inputs(opened, inputs or [])]
    predictor = Predictor.of(opened)
    found = []
    for row in pieces_of(_noting_first_remark(predictor, batches), 1):
        (why,) = reports.explain(predictor, row)
        if as_json:
            found.append({"input": row.kind.shown(row.inputs[0]), **why})
        else:
            _print_explanation(row, why)
    if as_json:
        print(json.dumps({"explanations": found}))


def _print_explanation(row: Examples, why: dict[str, Any]) -> None:
    """Print a row's text, its label, and the five words most for it and three most against."""
    most = max((abs(word["weight"]) for word in why["words"]), default=0)
    notable = [
        word for word in why["words"] if abs(word["weight"]) >= reports.NOTABLE_WEIGHT * most
    ]
    coloured = notable if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else []
    for field, text in zip(row.fields or count(), all_fields(row.inputs[0]), strict=False):
        if text.strip():
            print(_highlighted(text, [word for word in coloured if word["field"] == field]))
    rival = "" if why["runner_up"] is None else f", not {why['runner_up']}"
    say(f"  {why['label']}{rival}")
    shown = notable[:5] + notable[5:][-3:]
    say(table([], [(f"  {w['weight']:+6.2f}", _one_line(w["word"])[:70]) for w in shown], left=2))


def _highlighted(text: str, words: list[dict[str, Any]]) -> str:
    """Return the text for a terminal, with the words for the label green and those against red."""
    shown, done = "", 0
    for word in sorted(words, key=itemgetter("start")):
        style = "1;4;32" if word["weight"] > 0 else "31"
        shown += _one_line(text[done : word["start"]])
        shown += f"\x1b[{style}m{_one_line(word['word'])}\x1b[0m"
        done = word["end"]
    return shown + _one_line(text[done:])


def _one_line(text: str) -> str:
    """Return the text made printable, with each run of white space as one space."""
    return printable(re.sub(r"\s+", " ", text))


def evaluate(
    model: ModelPath,
    data: options.DataPaths,
    flags: DataFlags,
    per_class: Annotated[
        bool, Option("--per-class", help="Show every class, not the worst.")
    ] = False,
    fail_under: Annotated[
        float | None,
        Option(metavar="SHARE", min=0, max=1, help="Fail below this accuracy (or micro-F1)."),
    ] = None,
    suspects: Annotated[
        bool, Option("--suspects", help="Also list the rows whose labels the model doubts most.")
    ] = False,
    top: Annotated[int, Option(metavar="N", min=1, help="The most suspects to list.")] = 20,
    plot: options.Plot = None,
    as_json: Json = False,
) -> None:
    """Measure accuracy on labelled rows."""
    opened = open_model(Model, model, flags)
    rows = open_data(data, flags, opened, split="test")
    batches = _noting_first_remark(Predictor.of(opened), with_progress(rows, "Evaluating"))
    found = reports.evaluate(opened, batches)
    if suspects:
        found["suspects"] = reports.suspects(opened, with_progress(rows, "Checking"), top)
    if plot:
        from sumfit.evaluation.plots import report_plot

        report_plot(found, plot)
    Report(found, _evaluation_lines(found, opened, None if per_class else 5)).show(as_json)
    figure = "micro_f1" if opened.multilabel else "accuracy"
    if fail_under is not None and found[figure] < fail_under:
        raise SumfitError(f"The {figure}, {found[figure]:.4f}, is under {fail_under:g}.")


def _evaluation_lines(found: dict[str, Any], model: Model, most: int | None) -> Iterator[str]:
    """Yield an evaluation in words, with at ``most`` so many weak classes and confused pairs."""
    rows = counted(found["rows"], "row")
    if found["calibration_error"] is None:
        yield (
            f"Micro-F1 {found['micro_f1']:.3f} and macro-F1 {found['macro_f1']:.3f} on {rows}; "
            f"{found['accuracy']:.1%} have every label right."
        )
    else:
        yield (
            f"Accuracy {found['accuracy']:.2%}, macro-F1 {found['macro_f1']:.3f} and calibration "
            f"error {found['calibration_error']:.1%} on {rows}."
        )
    label, accuracy = found["baseline"]["label"], found["baseline"]["accuracy"]
    yield f"Always answering {quoted(label)}, the model's largest class, would get {accuracy:.2%}."
    if found["learned_share"] >= NOTABLY_LEARNED:
        yield (
            f"The model has learned {found['learned_share']:.0%} of these rows, which flatters it. "
            "Evaluate on rows that it has not learned."
        )
    elif found["adapted_share"] >= NOTABLY_LEARNED:
        yield (
            f"The encoder was adapted on {found['adapted_share']:.0%} of these rows, which "
            "flatters the model. Evaluate on rows that it has not seen."
        )
    if found["unknown_labels"]:
        yield f"Counted as wrong, since the model lacks them: {listed(found['unknown_labels'])}."
    yield ""
    shares = [[f"{share:.0%}" for share in row.values()] for row in found["automation"]]
    yield from table(["at a precision of", "could be answered", "with a guarantee"], shares)
    weakest = [
        [label, scores["rows"], *(f"{scores[name]:.3f}" for name in ("precision", "recall", "f1"))]
        for label, scores in sorted(found["classes"].items(), key=lambda item: item[1]["f1"])[:most]
    ]
    yield ""
    yield from table(["weakest classes", "rows", "precision", "recall", "F1"], weakest)
    if pairs := [list(pair.values()) for pair in found["confused"][:most]]:
        yield ""
        yield from table(["label", "taken for", "rows"], pairs, left=2)
    if "suspects" in found:
        yield ""
        yield from _suspect_lines(found["suspects"], model)


def _suspect_lines(rows: list[dict[str, Any]], model: Model) -> Iterator[str]:
    """Yield each row whose label the model doubts, with the label that it would give."""
    yield "Labels that the model doubts, the least likely first:" if rows else "It doubts no label."
    for row in rows:
        label, answer = (
            listed(row[key]) or "no label" if model.multilabel else quoted(row[key])
            for key in ("label", "predicted")
        )
        yield f"{row['place']}: {row['input'][:200]}" if row["input"] else row["place"]
        yield (
            f"  is {label} ({row['probability']:.1%}), but seems {answer} ({row['confidence']:.1%})"
        )
    if model.rows and not (model.sums.can_forget and model.lists_every_row):
        yield "This model cannot set aside the rows that it has learned, so it doubts those less."


def estimate(model: ModelPath, data: DataPaths, flags: InputFlags) -> Report:
    """Give the accuracy to expect on inputs that have no labels."""
    opened = open_model(Model, model, flags)
    rows = open_data(data, flags, opened, split="test", labelled=False)
    found = reports.estimate_on(opened, with_progress(rows, "Predicting"))
    if found["why_not"]:
        return Report(found, f"There is no estimate, since {found['why_not']}.")
    words = estimate_in_words(f"these {counted(rows.rows, 'input')}", **found)
    return Report(found, f"The estimate is {words}.")


def discover(
    model: ModelPath,
    data: DataPaths,
    flags: InputFlags,
    top: Annotated[int, Option(metavar="N", min=1, help="The most groups to show.")] = 10,
) -> Report:
    """Find groups of inputs that fit no class."""
    opened = open_or_blank(model, flags)
    rows = open_data(data, flags, opened, split="test", labelled=False)
    found = labelling.discover(opened, with_progress(rows, "Reading"), top)
    none = "No group stands out: the inputs fit the classes, or are unlike each other."
    return Report(found, _group_lines(found["groups"]) if found["groups"] else none)


def _group_lines(groups: list[dict[str, Any]]) -> Iterator[str]:
    """Yield each group's size and present label, with its most typical members below."""
    for number, group in enumerate(groups, 1):
        label = group["taken_for"]
        taken_for = "" if label is None else f", now taken for {quoted(label)}"
        yield f"{number}. {counted(len(group['rows']), 'input')}{taken_for}"
        yield from (f"     {' '.join(text.split())[:SHOWN_CHARS]}" for text in group["examples"])
