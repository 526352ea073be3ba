"""A table as people save it gives the clean file's model, or an error that names the place."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import blobs

import sumfit

ROWS = [
    ["The café charged me £5, twice", "NA"],
    ['It said "declined"; why?', "007"],
    ["First line\nsecond line", "null"],
    ["Where\u2019s my card?", "1"],
]
HEADER = ["text", "label"]


def written(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


CLEAN = written([HEADER, *ROWS])


def digest(cli, name, content, *flags):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    cli("learn", f"{name}.sumfit", name, "--width", 100, *flags)
    info = cli.json("info", f"{name}.sumfit")
    Path(f"{name}.sumfit").unlink()
    return info["digest"], info["classes"]


FORMS = {
    **{f"delimiter {d!r}": written([HEADER, *ROWS], delimiter=d) for d in ";\t|"},
    **{e: CLEAN.encode(e) for e in ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]},
    "all quoted": written([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "old Mac line ends": written([HEADER, *ROWS], lineterminator="\r", quoting=csv.QUOTE_ALL),
    "title": "Tickets, March\n\n" + CLEAN,
    "padded title": written([["Tickets", ""], ["", ""], HEADER, *ROWS], delimiter=";"),
    "blank rows": written([HEADER, [], ROWS[0], ["", " "], *ROWS[1:], [], []]),
    "header case": written([[" Text", "LABEL "], *ROWS]),
    "header again": written([HEADER, *ROWS[:2], ["Text", "Label"], *ROWS[2:]]),
    "padded labels": written([HEADER, *[[text, f" {label} "] for text, label in ROWS]]),
    "index column": written([["", *HEADER], *[[n, *row] for n, row in enumerate(ROWS)]]),
    "columns swapped": written([row[::-1] for row in [HEADER, *ROWS]]),
}


@pytest.mark.parametrize("flags", [(), ("--text", "text", "--label", "label")])
@pytest.mark.parametrize("form", FORMS)
def test_a_saved_form_gives_the_clean_result(cli, form, flags):
    found = digest(cli, "form.csv", FORMS[form], *flags)
    assert found == digest(cli, "clean.csv", CLEAN)
    assert list(found[1]) == ["007", "1", "NA", "null"]


def test_other_formats_give_the_clean_result(cli):
    typed = [*ROWS[:3], [ROWS[3][0], 1]]
    lines = "\n".join(json.dumps({"label": label, "text": text}) for text, label in typed)
    pd.DataFrame(ROWS, columns=HEADER).to_parquet("t.parquet")
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("tickets")
    for row in [["Tickets"], [], HEADER, *typed]:
        sheet.append(row)
    book.save("t.xlsx")
    clean = digest(cli, "clean.csv", CLEAN)
    for name, content in [("t.jsonl", lines), ("t.parquet", None), ("t.xlsx", None)]:
        assert digest(cli, name, content) == clean
    book.copy_worksheet(sheet)
    book.save("t.xlsx")
    assert "--sheet" in cli.refusal("learn", "m", "t.xlsx")
    assert digest(cli, "t.xlsx", None, "--sheet", "tickets") == clean


@pytest.mark.parametrize("cell", ["['a', 'b']", '["a","b"]', "['a' 'b']", "[np.str_('a'), 'b']"])
def test_a_list_of_labels_is_read_however_it_was_printed(cli, cell):
    assert list(digest(cli, "t.csv", written([["x", "label"], [1, cell], [2, "[]"]]))[1]) == [
        "a",
        "b",
    ]


def test_an_accent_far_into_a_file_decides_its_encoding(cli):
    text = "x,label\n" + "1,a\n" * 60_000 + "2,café\n"
    assert "café" in digest(cli, "t.csv", text.encode("cp1252"))[1]


def test_numbers_in_any_notation_give_the_clean_result(cli):
    clean = digest(cli, "t.csv", "a,b,label\n1.5,1234.5,x\n-2,0.125,y\n")
    for text in [
        "a;b;label\n1,5;1.234,5;x\n-2;0,125;y\n",
        'a,b,label\n1.5,"1,234.5",x\n\u22122,1.25e-1,y\n',
        'id,a,b,label\n1,"1,5","1 234,5",x\n2,-2,",125",y\n',
    ]:
        assert digest(cli, "t.csv", text) == clean


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("", "t.csv is empty"),
        ("text,label\n", "t.csv has no rows"),
        ("text,label\nhi,\nbye,\n", "t.csv has no labelled rows"),
        ('text,label\n"two\nlines",a\nthree,b,c\n', "t.csv line 4 has 3 cells"),
        ("text,label\nhi,a\nwell, bye,b\nso,c\n", "t.csv line 3 has 3 cells"),
        ('text,label\nhi,a\n"bye,b\nso,c\n', "row at t.csv line 3"),
        ("text,label\nhi,a\nLabel,Text\nb,bye\n", "line 3 repeats the header in another order"),
        ("hi you,a\nso long,b\ntext,label\nbye,b\n", "2 rows above it look like data"),
        ('text\tlabel\n"hi\ta\nso\tb\n15"\tc\nbye\ta\n', "--no-quoting"),
        ("text,label,label\nhi,a,b\n", "2 columns 'label'"),
        ("text,label\nhi,Card lost\nbye,card  Lost\n", "as at t.csv line 3"),
        ("text,label\nhi,1\nbye,1.0\n", "differ only"),
        ("p,q,r\nhi there,yes,no\n", "Its columns are 'p', 'q', 'r'"),
        ("where is my card,card\n" + "my card is lost,card\n" * 5, "--no-header"),
        ("a,b,label\n1,2.5,x\n1,2.7,x\n3,2.O,y\n", "t.csv line 4, column 'b', is '2.O'"),
        ("a\tb\tlabel\n950\t2\tx\n1.200\t4\ty\n", "line 3, column 'a', is '1.200'"),
        ("a,day,label\n1,01/02/2024,x\n2,03/04/2024,y\n", "--date 'day=%d/%m/%Y'"),
        ("5.1,3.5,rose\n4.9,3.0,rose\n6.2,2.9,iris\n6.0,2.2,iris\n", "--no-header"),
        ("a b label\n" + "1 2 x\n" * 120 + "3 y\n", "write NA in a gap"),
        ("x,y,z\n1,0.5,2\n2,0.25,3\n", "holds the label"),
        ("id,label\n1,x\n2,y\n", "leave nothing to learn from"),
        ('text,label\nhi,a\nbye,b\nso,"a,b"\n', "--label-separator ','"),
        ('{"train": [{"a": 1}], "test": [{"a": 2}]}', "the lists 'train', 'test'"),
        ("a;b;label\n1,234;2;x\n3;4;y\n", "--decimal"),
        ("a;b;label\n1,5;2;x\n3.5;4;y\n", "line 3, column 'a'"),
        ("text,label\n" + "".join(f"hi,{n}\n" for n in range(300)), "look like IDs"),
        ('{"text": "hi", "label": "a"}\n{"text": \n', "line 2 is not a JSON object"),
    ],
    ids=lambda value: value[:24],
)
def test_a_faulty_table_is_refused_with_its_place(cli, content, why):
    Path("t.csv").write_text(content)
    assert why in cli.refusal("learn", "m", "t.csv")
    assert not Path("m").exists()


PAIRS = [("My box is late", "no"), ("I was billed twice", "billing"), ("It's in Oslo now", "no")]
OBJECTS = [{"text": text, "label": label} for text, label in PAIRS]
PLAIN = written([HEADER, *PAIRS])


def zipped(text):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("export/rows.csv", text)
    return data.getvalue()


def studio_task(text, label):
    annotations = [{"result": [{"value": {"choices": [own]}}]} for own in ("earlier", label)]
    return {"id": 7, "data": {"text": text}, "annotations": annotations if label else []}


RASA = """version: "3.1"
nlu:
- intent: no
  examples: |
    - My [box](item) is late
    - It's in [Oslo]{"entity": "city"} now
- synonym: parcel
  examples: |
    - box
- intent: billing
  examples:
  - text: I was billed twice
"""

DOCUMENTS = {
    "array.json": json.dumps(OBJECTS, indent=1),
    "one_line.json": json.dumps(OBJECTS),
    "wrapped.json": json.dumps({"version": 2, "export": {"rows": OBJECTS}}),
    "studio.json": json.dumps([studio_task(*pair) for pair in [*PAIRS, ("Not done yet", None)]]),
    "studio_short.json": json.dumps(
        [own | {"annotation_id": n, "lead_time": n / 3} for n, own in enumerate(OBJECTS)]
    ),
    "doccano.jsonl": "\n".join(
        json.dumps(own | {"id": n, "Comments": []}) for n, own in enumerate(OBJECTS)
    ),
    **{
        f"{way}.json": pd.DataFrame(OBJECTS).to_json(orient=way)
        for way in ("columns", "split", "table")
    },
    "fasttext.txt": "".join(f"__label__{label} {text}\n" for text, label in PAIRS),
    "rasa.yml": RASA,
    "rows.csv.gz": gzip.compress(PLAIN.encode()),
    "rows.csv.bz2": bz2.compress(PLAIN.encode()),
    "rows.json.xz": lzma.compress(json.dumps(OBJECTS).encode()),
    "rows.csv.zst": pa.compress(PLAIN.encode(), "zstd", asbytes=True),
    "rows.zip": zipped(PLAIN),
    "single.csv": written([HEADER, *PAIRS], quotechar="'", quoting=csv.QUOTE_ALL),
    "unlabelled.csv": written([HEADER, ["Thanks a lot", ""], *PAIRS]),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_file_of_another_tool_gives_the_clean_result(cli, name):
    assert digest(cli, name, DOCUMENTS[name]) == digest(cli, "clean.csv", PLAIN)


def test_a_file_with_no_header_is_read_by_number_then_and_later(cli):
    clean, bare = digest(cli, "clean.csv", PLAIN), written(PAIRS, delimiter="\t")
    assert digest(cli, "t.tsv", bare, "--no-header", "--label", "2") == clean
    assert "--no-header" in cli.refusal("learn", "m", "t.tsv", "--label", "no")
    cli("learn", "m", "t.tsv", "--no-header", "--label", "2")
    assert cli.json("evaluate", "m", "t.tsv")["rows"] == 3


def test_rows_with_no_label_are_counted(cli):
    Path("t.csv").write_text(DOCUMENTS["unlabelled.csv"])
    assert "passed over 1 row with no label" in cli.run("learn", "m", "t.csv").err


def test_quotes_that_are_text_stay_in_a_tsv(cli):
    rows = [['"Express" my foot', "a"], ["'Tis late", "b"], ["The boys' box", "a"]]
    bare = "".join(f"{text}\t{label}\n" for text, label in [HEADER, *rows])
    assert digest(cli, "t.tsv", bare) == digest(cli, "t.csv", written([HEADER, *rows]))


def test_merged_cells_label_every_row_that_they_span(cli):
    book, rows = openpyxl.Workbook(), sorted(PAIRS, key=lambda pair: pair[1])
    for number, row in enumerate([["Tickets"], HEADER, *rows], 2):
        for column, value in enumerate(row, 2):
            book.active.cell(number, column, value)
    book.active.merge_cells("B2:C2")
    book.active.merge_cells("C5:C6")
    book.save("t.xlsx")
    assert digest(cli, "t.xlsx", None) == digest(cli, "clean.csv", PLAIN)


def test_labels_as_one_hot_lists_or_a_column_each(cli):
    flags, names = [[1, 0, 0], [0, 1, 0], [0, 1, 1]], [["0"], ["1"], ["1", "2"]]
    texts = [text for text, _ in PAIRS]

    def lines(labels):
        rows = zip(texts, labels, strict=False)
        return "\n".join(json.dumps({"text": text, "labels": own}) for text, own in rows)

    clean = digest(cli, "t.jsonl", lines(names))
    table = written([["text", *"012"], *([t, *f] for t, f in zip(texts, flags, strict=True))])
    assert digest(cli, "t.jsonl", lines(flags)) == digest(cli, "t.csv", table) == clean
    assert digest(cli, "t.csv", table, "--label", 0, "--label", 1, "--label", 2) == clean
    assert digest(cli, "t.jsonl", lines(flags[:2])) == digest(cli, "t.jsonl", lines("01"))
    Path("t.csv").write_text("text,a,b\nhi,1,0\nbye,2,1\n")
    assert "line 3, column 'a'" in cli.refusal(
        "learn", "m", "t.csv", "--label", "a", "--label", "b"
    )


def test_a_typed_file_is_read_as_typed(cli):
    X, y = blobs(60)
    vectors = pa.array(X.astype(np.float32).tolist(), pa.list_(pa.float32()))
    table = pa.table({"id": range(60), "vector": vectors, "label": [k.encode() for k in y]})
    pq.write_table(table, "t.parquet")
    table.to_pandas().to_feather("t.feather")
    expected = sumfit.Classifier(width=100).fit(X.astype(np.float32), y).digest()
    assert digest(cli, "t.parquet", None)[0] == digest(cli, "t.feather", None)[0] == expected
    printed = pd.DataFrame({"vector": table["vector"].to_pylist(), "label": y}).to_csv(index=False)
    assert digest(cli, "t.csv", printed)[0] == expected


def test_a_table_gives_one_model_in_every_format(cli):
    table = pd.DataFrame(
        {
            "price": [1200.5, None, 0.12, -3],
            "plan": ["Basic", "pro", None, "NA"],
            "member": [True, False, True, False],
            "day": pd.to_datetime(["2024-01-13", "2024-02-01", None, "2023-12-31"]),
            "label": [*"abab"],
        }
    )
    clean = digest(cli, "t.csv", table.to_csv(index=False))
    assert clean[0] == sumfit.Classifier().fit(table.iloc[:, :-1], table.label).digest()
    table.astype({"plan": "category"}).to_parquet("t.parquet")
    table.to_excel("t.xlsx")
    typed_by_hand = (
        "price;plan;member;day;label\n1.200,50 €; basic;TRUE;13.01.2024;a\nn/a;Pro;FALSE;"
        "01.02.2024;b\n12%;;TRUE;?;a\n-3;NA;FALSE;31.12.2023;b\n"
    )
    for name, content in {
        "t.parquet": None,
        "t.xlsx": None,
        "t.jsonl": table.to_json(orient="records", lines=True, date_format="iso"),
        "t.csv": typed_by_hand,
        "t.tsv": table.to_csv(sep="\t", date_format="%m/%d/%y"),
    }.items():
        assert digest(cli, name, content) == clean, name


def test_later_files_keep_the_notation_of_the_first(cli):
    Path("t.csv").write_text("a;day;label\n1,5;13/01/2024;x\n1.200;01/02/2024;y\n")
    Path("one.csv").write_text("a;day;label\n1.200;01/02/2024;y\n")
    cli("learn", "m", "t.csv")
    assert cli.json("forget", "m", "one.csv")["classes"] == {"x": 1}


def test_columns_between_spaces(cli):
    clean = digest(cli, "t.csv", "a,b,label\n1.2,3,x\n15,4,y\n")
    for flags in [(), ("--delimiter", " ")]:
        assert digest(cli, "t.txt", "a    b  label\n 1.2  3  x \n15    4  y\n", *flags) == clean


@pytest.mark.parametrize(
    "line", ["Reply by phone, text, or email", "Text: STOP", "text", '"quoted', "[urgent] help"]
)
def test_a_list_of_texts_is_never_searched_for_a_header(cli, line):
    Path("t.csv").write_text(PLAIN)
    cli("learn", "m", "t.csv")
    for lines in [["Where is it?", line, "Late again"], [line, "Late again"]]:
        Path("in.txt").write_text("\n".join(lines))
        found = [p["input"] for p in cli.json("predict", "m", "-i", "in.txt")["predictions"]]
        assert found == lines[lines[0] == "text" :]  # which alone, on the first line, is a header


def test_a_repeated_flag_never_drops_a_value(cli):
    both = digest(cli, "t.csv", "a,b,c,label\n1,2,3,x\n4,5,7,y\n", "--features", "a,b")
    assert digest(cli, "t.csv", None, "--features", "a", "--features", "b") == both
    refused = cli.run("learn", "m", "t.csv", "--budget", "1MiB", "--budget", "2MiB")
    assert refused.code == 2 and "--budget is given twice" in refused.err


def test_a_later_file_with_no_header_may_lack_the_label_and_one_with_a_header_is_refused(cli):
    Path("t.data").write_text(written([n % 2, n % 2 + n / 99, 50.5 - n, n * 7] for n in range(9)))
    Path("new.data").write_text(written([n % 2 + n / 99, 50.5 - n, n * 7] for n in range(4)))
    cli("learn", "m", "t.data", "--no-header", "--label", 1, "--ignore", 4)
    assert [p["label"] for p in cli.json("predict", "m", "-i", "new.data")["predictions"]] == [
        *"0101"
    ]
    Path("headed.csv").write_text("label,a,b,c\n1,2,3,4\n")
    assert "no column 'column" in cli.refusal("learn", "m", "headed.csv")


@pytest.mark.parametrize(
    ("header", "row", "found"),
    [
        (
            "name,price,label",
            "blue parcel kit {n},{n}.5,{k}",
            {"text": "name", "beside": ["price"]},
        ),
        ("name,fare,label", '"Doe{c}, Ms. Jo",{n}.5,{k}', {"features": ["fare"]}),
        (
            "body,label_of_day,day_part,label",
            "hello there,{n}.5,{c},{k}",
            {"text": "body", "beside": ["day_part"], "kinds": ["category"]},
        ),
        ("size,label_name,label", "{n}.5,kind{k},{k}", {"features": ["size"]}),
        ("text,lead_time,sent,label", "hello there,{n}.5,17{n:08},{k}", {"text": "text"}),
    ],
)
def test_columns_that_would_mislead_are_left_out(cli, header, row, found):
    rows = (row.format(n=n, k=n % 2, c=chr(97 + n % 26) * (n // 26 + 1)) for n in range(60))
    Path("t.csv").write_text("\n".join([header, *rows]))
    cli("learn", "m", "t.csv", "--budget", "256KiB")
    columns = cli.json("info", "m")["columns"]
    assert {role: columns[role] for role in columns.keys() - {"label", "ignored"}} == found


def test_a_table_as_r_writes_it(cli):
    clean = digest(cli, "t.csv", "a,b,label\n1.2,3,x\n15,4,y\n")
    assert digest(cli, "t.txt", '"a" "b" "label"\n"1" 1.2 3 "x"\n"2" 15 4 "y"\n') == clean


def test_a_large_file_is_judged_by_rows_from_all_over_it(cli):
    """Every second or fourth row would show one shade, and the first rows no note."""
    rows = [
        [n, "ab"[n % 2], "late" * (n > 19_000), "xy"[n % 2 ^ (n % 11 == 0)]] for n in range(20_000)
    ]
    Path("t.csv").write_text(written([["n", "shade", "note", "label"], *rows]))
    cli("learn", "m", "t.csv", "--memory", "wide", "--budget", "128KiB")
    columns = cli.json("info", "m")["columns"]
    assert (columns["ignored"], columns["kinds"]) == (["n"], ["category"] * 2)
    assert cli.json("evaluate", "m", "t.csv")["accuracy"] > 0.9


def test_a_late_row_with_several_labels_starts_such_a_model_or_is_named(cli):
    rows = [["x", "a", "b"], *([n + 0.5, n % 2, 1 - n % 2] for n in range(200))]
    Path("single.csv").write_text(written(rows))
    Path("late.csv").write_text(written([*rows, [0.25, 1, 1]]))
    for name in ("single", "late"):
        cli("learn", name, f"{name}.csv", "--label", "a,b")
        assert cli.json("info", name)["multilabel"] == (name == "late")
    assert "late.csv line 202" in cli.refusal("learn", "single", "late.csv")


def test_one_column_beside_an_index_keeps_its_header_and_its_first_row(cli, tickets):
    cli("learn", "m", tickets / "january.csv")
    Path("inbox.csv").write_text(",text\n0,where is my parcel?\n1,I was charged twice\n")
    found = cli.json("predict", "m", "-i", "inbox.csv")["predictions"]
    assert [each["input"] for each in found] == ["where is my parcel?", "I was charged twice"]
    assert cli("predict", "new", "-i", "inbox.csv", "--worth-labelling", 9).count("\n") == 2


def test_an_open_document_spreadsheet_is_read(cli):
    names = {"office": "office:1.0", "table": "table:1.0", "text": "text:1.0"}
    spaces = [f'xmlns:{k}="urn:oasis:names:tc:opendocument:xmlns:{v}"' for k, v in names.items()]
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = [("size", "label"), ("1", "small"), ("9", "large")]
    cells = ("".join(map(cell.format, row)) for row in rows)
    body = "".join(map("<table:table-row>{}</table:table-row>".format, cells))
    with zipfile.ZipFile("t.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr(
            "content.xml",
            f"<office:document-content {' '.join(spaces)}><office:body><office:spreadsheet>"
            f'<table:table table:name="a">{body}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    assert cli.json("learn", "m", "t.ods")["classes"] == {"small": 1, "large": 1}
