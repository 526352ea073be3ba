"""Files as tools and people really write them: each gives the clean file's rows, or a refusal."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sumfit import SumfitError
from sumfit.data.opening import Dataset
from sumfit.data.source import ReadOptions
from sumfit.writing import write_csv

pytestmark = pytest.mark.usefixtures("cli")  # which moves to an empty folder
ROWS = [(f"my parcel {n} is late", "delivery") for n in range(6)]
ROWS += [(f"invoice {n} is wrong again", "billing") for n in range(6)]


def read(name, content=None, **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    batches = Dataset([Path(name)], ReadOptions(uses_extra_columns=True, **options), as_typed=False)
    return [row for batch in batches for row in zip(batch.inputs, batch.labels, strict=True)]


def lines(objects):
    return "\n".join(map(json.dumps, objects))


def as_csv(rows, **dialect):
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return "rows.csv"


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("prose", ["a, b, c, d", "| a | b |\n|---|---|\n| 1 | 2 |", "a; b\tc; d"])
def test_prose_does_not_outvote_a_plain_header(delimiter, prose):
    rows = [(f"{text} {prose}", label) for text, label in ROWS]
    assert read(as_csv([("text", "label"), *rows], delimiter=delimiter)) == rows


def test_commas_split_cells_unless_they_are_decimal_marks():
    tags = "".join(f"{'ab'[n % 2]},tag{n};tag9\n" for n in range(20))
    found = read("rows.csv", tags, has_header=False, columns={"label": "1", "text": "2"})
    assert found[:2] == [("tag0;tag9", "a"), ("tag1;tag9", "b")]
    numbers = "Sales, March\nx;label\n" + "".join(f"{n},5;{'ab'[n % 2]}\n" for n in range(20))
    assert [x[0] for x, _ in read("rows.csv", numbers)] == [n + 0.5 for n in range(20)]


def test_single_quotes_beside_plain_double_ones():
    long = 'he said "no"; and left. ' * 200 + "The end"
    content = f"label;text\na;'{long}'\nb;\"Premium\"-plan prices fall\na;the club won again\n"
    assert [text for text, _ in read("rows.csv", content)][:2] == [
        long,
        '"Premium"-plan prices fall',
    ]


def annotation(day, *choices, question="topic", **more):
    result = [{"from_name": question, "type": "choices", "value": {"choices": list(choices)}}]
    return {"result": result, "updated_at": f"2026-01-0{day}T10:00:00Z", **more}


def test_label_studio_takes_the_ground_truth_and_then_the_latest():
    annotations = [
        [annotation(1, "truth", ground_truth=True), annotation(2, "later")],
        [annotation(3, "latest"), annotation(2, "earlier"), annotation(4, "x", was_cancelled=True)],
        [],
    ]
    tasks = [{"data": {"text": "a text"}, "annotations": some} for some in annotations]
    assert [label for _, label in read("rows.json", json.dumps(tasks))] == ["truth", "latest"]


def test_label_studio_with_several_questions_asks_which():
    answers = annotation(1, "billing")
    answers["result"] += annotation(1, "yes", question="urgent")["result"]
    content = json.dumps([{"data": {"text": "a text"}, "annotations": [answers]}])
    with pytest.raises(SumfitError, match=r"questions 'topic'.* 'urgent'. Name one with --label"):
        read("rows.json", content)
    assert read("rows.json", columns={"label": "urgent"}) == [("a text", "yes")]


def test_label_studios_short_forms_hold_several_labels():
    expected, both = [("one text", ["a"]), ("two texts", ["a", "b"])], {"choices": ["a", "b"]}
    rows = [{"text": "one text", "label": "a"}, {"text": "two texts", "label": both}]
    assert read("rows.json", json.dumps(rows)) == expected
    cells = [("text", "label"), ("one text", '{"choices": ["a"]}'), ("two texts", json.dumps(both))]
    assert read(as_csv(cells)) == expected


def test_doccanos_exports():
    rows = [{"text": text, "label": [label], "Comments": []} for text, label in ROWS]
    assert read("rows.jsonl", lines([*rows, rows[0] | {"label": []}])) == ROWS
    assert read("rows.txt", "".join(f"__label__{k} {t} __comment__ok\n" for t, k in ROWS)) == ROWS
    with pytest.raises(SumfitError, match="--label-separator '#'"):
        read(as_csv([("text", "label"), *ROWS, ("both of them", "billing#delivery")]))


def test_prodigys_rejected_rows_are_no_examples():
    rows = [{"text": t, "label": k, "_task_hash": 1, "answer": "accept"} for t, k in ROWS]
    assert read("rows.jsonl", lines([*rows, rows[0] | {"answer": "reject"}])) == ROWS


def test_fasttexts_commas_and_many_tags():
    assert read("rows.txt", "".join(f"__label__{k}, {t}\n" for t, k in ROWS)) == ROWS
    with pytest.raises(SumfitError, match="line 1 has the label 'delivery,my'"):
        read("rows.txt", "".join(f"__label__{k},{t}\n" for t, k in ROWS))
    tagged = "".join(f"__label__k{n % 5} __label__t{n} a text\n" for n in range(100))
    assert len(read("rows.txt", tagged)) == 100


def test_rasa_loses_no_example():
    content = "nlu:\n- intent: greet\n  examples: |\n    - hello\n    -good day\n"
    assert read("nlu.yml", content) == [("hello", "greet"), ("good day", "greet")]
    assert len(read("nlu.yml", content + "- intent: not_written_yet\n")) == 2
    with pytest.raises(SumfitError, match="line 6 is no example"):
        read("nlu.yml", content + "    hi there\n")


def test_a_folder_of_texts():
    for number, (text, label) in enumerate(ROWS):
        Path("mail", label).mkdir(parents=True, exist_ok=True)
        Path("mail", label, f"{number}.txt").write_text(text)
    assert sorted(read("mail")) == sorted(ROWS)


def test_blank_texts_are_passed_over_and_counted(cli):
    as_csv([("text", "label"), *ROWS, (" ", "billing")])
    assert read("rows.csv") == ROWS
    assert "passed over 1 row with no text" in cli.run("learn", "m", "rows.csv").err
    with pytest.raises(SumfitError, match="all are empty"):
        read("rows.csv", "message,team\n,a\n,a\n,b\n,b\n")


def test_columns_that_repeat_or_never_vary_are_in_no_ones_way():
    rows = [(text, label, "checked", n % 3, n % 2) for n, (text, label) in enumerate(ROWS)]
    name = as_csv([("message", "team", "remarks", "watcher", "watcher"), *rows])
    for kinds in ({}, {"watcher": "ignore"}):
        assert read(name, columns={"label": "team"}, kinds=kinds) == ROWS
    assert read(as_csv([("message", "team", "remarks"), *(row[:3] for row in rows)])) == ROWS


def test_polars_arrow_and_a_stray_cell_far_down():
    table = pl.DataFrame(ROWS, ["text", "label"], orient="row").with_columns(tags=["x"])
    table.cast({"label": pl.Categorical}).write_ipc("rows.arrow")
    assert read("rows.arrow") == ROWS
    book = openpyxl.Workbook()
    for row in [("text", "label"), *ROWS]:
        book.active.append(row)
    book.active["Z100000"] = " "
    book.save("rows.xlsx")
    assert read("rows.xlsx") == ROWS


def test_numbers_with_units_errors_postcodes_and_compact_dates(cli):
    rng = np.random.default_rng(0)
    size, place, day = (
        rng.integers(9, 40, 200),
        rng.integers(12, size=200),
        rng.integers(1, 29, 200),
    )
    price = size + 9 * (place % 2) + day
    cells = zip(size * 100, 40100 + place, day, price, strict=True)
    rows = [[f"{s} CC", p, f"202501{d:02}T000000", y] for s, p, d, y in cells]
    as_csv([("engine", "zipcode", "sold", "price"), *rows, ["#DIV/0!", *rows[0][1:]]])
    said = cli.run("pareto", "learn", "m", "rows.csv", "--target", "price").err
    assert "dates (%Y%m%dT%H%M%S) from 'sold'" in said and "numbers (cc) from 'engine'" in said
    rows = as_csv([("engine", "zipcode", "sold"), *(row[:3] for row in rows)])
    assert np.allclose(cli.json("pareto", "predict", "m", rows)["predictions"], price, atol=0.2)
    as_csv([("engine", "zipcode", "sold"), ("2 litres", 40100, "20250101T000000")])
    assert "not a number" in cli.refusal("pareto", "predict", "m", rows)


def amounts(cells, **options):
    """Return the record of columns and the cells that are read from a file with this column."""
    rows = [(cell, n / 4, "ab"[n % 2]) for n, cell in enumerate(cells)]
    path = Path(as_csv([("amount", "age", "label"), *rows]))
    (batch,) = Dataset([path], ReadOptions(**options))
    return batch.columns, batch.inputs[:, 0].tolist()


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["(1,200.50)", "300", "1200-", "(7)", "-2"], [-1200.5, 300, -1200, -7, -2]),
        (["($1,200.50)", "$ (3.25)", "$4-", "(12%)", "5\u2212"], [-1200.5, -3.25, -4, -0.12, -5]),
        (["(1,200.50)", "(3)", "(1e-2)"], [-1200.5, -3, -0.01]),
        (["$ 4.50", "$ -", "$-", "$ (2.00)", "- €", "-1 €"], [4.5, 0, 0, -2, 0, -1]),
        (["(1)", "2", "3-"], [-1, 2, -3]),
    ],
)
def test_negative_numbers_may_be_written_as_in_accounts(cells, numbers):
    columns, found = amounts(cells)
    assert "kinds" not in columns and found == numbers


def test_a_dash_for_zero_is_written_so_that_no_spreadsheet_runs_it():
    write_csv([["- €", "-$", "-1 €"]], written := io.StringIO())
    assert written.getvalue() == '"\'- €","\'-$","-1 €"\n'


def test_a_negative_number_in_accounts_settles_the_decimal_mark():
    found = read("t.csv", "a;b;label\n1.200,50-;1.000;x\n(3,5 €);2;y\n")
    assert [row.tolist() for row, _ in found] == [[-1200.5, 1000], [-3.5, 2]]


@pytest.mark.parametrize(
    "cells",
    [
        ["(1)", "(2)", "(3)"],
        ["12-", "13-", "14-"],
        ["(555) 123", "(555) 124", "555"],
        ["(020)", "(030)", "115"],
        ["1", "1-", "2+", "2", "2-"],
    ],
)
def test_codes_are_not_taken_for_negative_numbers(cells):
    assert amounts(cells)[0]["kinds"] == ["category", "number"]


@pytest.mark.parametrize("cell", ["(-5)", "-5-", "(5", "5)", "(5)-", "()"])
def test_a_number_with_two_signs_or_half_of_one_is_refused(cell):
    with pytest.raises(SumfitError, match=r"line 3, column 'amount'.*not a number"):
        amounts(["1", cell], kinds={"amount": "number"})


def test_labels_and_recorded_categories_are_not_taken_for_negative_numbers():
    rows = [(f"my parcel {n} is late", n / 4, f"({n % 25})") for n in range(75)]
    assert read(as_csv([("text", "age", "clause"), *rows]))[1][1] == "(1)"
    columns, codes = amounts(["(1.5)", "2", "3-"], kinds={"amount": "category"})
    assert amounts(["(1.5)", "2", "3-"], columns=columns, is_new=False) == (columns, codes)


def test_odd_cells_can_be_taken_for_gaps(cli):
    as_csv([("area", "label"), *((n, n > 20) for n in range(40, 0, -1)), ("900 - 1100", True)])
    assert "--number 'COL=?'" in cli.refusal("learn", "m", "rows.csv")
    cli("learn", "m", "rows.csv", "--number", "area=?")
    assert cli.json("evaluate", "m", "rows.csv")["accuracy"] > 0.9


def test_the_label_1_may_come_back_as_a_float(cli):
    cli("learn", "m", as_csv([("x", "label"), (1, 0), (2, 0), (8, 1), (9, 1)]))
    as_csv([("x", "label"), (1.5, 0.0), (8.5, 1.0)])
    assert cli.json("evaluate", "m", "rows.csv")["accuracy"] == 1
    assert cli.json("learn", "m", "rows.csv")["classes"] == {"0": 3, "1": 3}
    cli("learn", "m", as_csv([("x", "label"), (20, 1.0)]), "--labels-as-typed")
    found = cli.json("learn", "m", as_csv([("x", "label"), (21, 1.0), (7, 1)]))
    assert found["classes"] == {"0": 3, "1": 4, "1.0": 2}


def aliases(use):
    levels = "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(9))
    return f"a0: &a0 [x]\n{levels}nlu:\n- {use}\n"


def damaged_second_stream(module):
    second = bytearray(module.compress(b"another text,b\n" * 9))
    second[7] ^= 255
    return module.compress(b"text,label\na first text,a\n") + bytes(second)


@pytest.mark.parametrize(
    ("name", "content", "why"),
    [
        ("a.arff", "% Records\n@relation garden\n@data\n1,a\n", "ARFF or LIBSVM"),
        ("a.txt", "-1 1:0.6 2:1\n+1 1:1.3 3:1\n", "ARFF or LIBSVM"),
        ("a.yml", aliases("{intent: *a9, examples: [hi]}"), "not a readable Rasa"),
        ("a.yml", aliases("{intent: a, examples: [{text: *a9}]}"), "not a readable Rasa"),
        (
            "a.yml",
            f"e: &e {{intent: a, examples: {['hi'] * 999}}}\nnlu: [{'*e,' * 999}]",
            "aliases",
        ),
        ("a.jsonl", '{"text": "a", "label": "b", "c": ' + "[" * 400 + "]" * 400 + "}", "nested"),
        ("a.jsonl", '{"text": "a", "label": "b", "\\ud800": 1}', "not valid Unicode"),
        ("a.csv", "\n".join([",".join(map(str, range(120_000)))] * 3), "limit is 100,000"),
        ("a.csv.bz2", damaged_second_stream(bz2), "not a readable"),
        ("a.csv.xz", damaged_second_stream(lzma), "not a readable"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_is_refused_by_its_fault(name, content, why):
    with pytest.raises(SumfitError, match=why):
        read(name, content)


@pytest.mark.parametrize(("suffix", "module"), [("bz2", bz2), ("xz", lzma)])
def test_all_the_streams_of_a_compressed_file_are_read(suffix, module):
    streams = (module.compress(f"{t},{k}\n".encode()) for t, k in [("text", "label"), *ROWS])
    assert read(f"rows.csv.{suffix}", b"".join(streams)) == ROWS


def test_fields_that_hardly_any_row_has_are_left_out():
    rows = [{"text": t, "label": k, f"seen by {n}": 1} for n, (t, k) in enumerate(ROWS * 2000)]
    assert read("rows.jsonl", lines(rows)) == ROWS * 2000


def test_damage_in_typed_files_is_refused():
    times = pa.array([0, 2**60], pa.timestamp("ms"))
    pq.write_table(pa.table({"when": times, "label": ["a", "b"]}), "rows.parquet")
    with pytest.raises(SumfitError, match=r"row 2, column 'when'.* outside the years"):
        read("rows.parquet")
    table = pa.table({"text": ["x" * 77, "y" * 11], "label": ["a", "b"]})
    with pa.ipc.new_file("rows.arrow", table.schema) as writer:
        writer.write(table)
    offsets = (np.array([0, middle, 88], "<i4").tobytes() for middle in (77, 2**30))
    with pytest.raises(SumfitError, match="not a readable Arrow"):
        read("rows.arrow", Path("rows.arrow").read_bytes().replace(*offsets))


def test_a_terminated_command_leaves_no_unpacked_copy(tmp_path):
    Path("rows.csv.gz").write_bytes(gzip.compress(b"x,label\n" + b"1,a\n2,b\n" * 3_000_000))
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-m", "sumfit", "learn", "m", "rows.csv.gz"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}) as process:
        while process.poll() is None and not any(scratch.glob("*/input.csv")):
            time.sleep(0.01)
        process.terminate()
    assert process.returncode and not any(scratch.iterdir())
