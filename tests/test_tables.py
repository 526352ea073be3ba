"""A table as people save it gives the clean file's model, or an error that names the place."""

import csv
import io
import json
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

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
        ("text,label\nhi,a\nbye,\n", "label at t.csv line 3 is missing"),
        ('text,label\n"two\nlines",a\n,b\n', "text at t.csv line 4 is blank"),
        ("text,label\nhi,a\nwell, bye,b\nso,c\n", "t.csv line 3 has 3 cells"),
        ('text,label\nhi,a\n"bye,b\nso,c\n', "row at t.csv line 3"),
        ("text,label\nhi,a\nLabel,Text\nb,bye\n", "line 3 repeats the header in another order"),
        ("hi you,a\nso long,b\ntext,label\nbye,b\n", "2 rows above it look like data"),
        ('text\tlabel\n"hi\ta\nso\tb\n15"\tc\nbye\ta\n', "--no-quoting"),
        ("text,label,label\nhi,a,b\n", "2 columns 'label'"),
        ("text,label\nhi,Card lost\nbye,card  Lost\n", "as at t.csv line 3"),
        ("text,label\nhi,1\nbye,1.0\n", "differ only"),
        ("p,q,r\nhi there,yes,no\n", "Its columns are 'p', 'q', 'r'"),
        ("where is my card,card\n" + "my card is lost,card\n" * 5, "add a header row"),
        ("a,b,label\n1,2,x\n3,,y\n", "t.csv line 3, column 'b', is empty"),
        ("a,b,label\n1,2,x\n1,2,x\n3,n/a,y\n", "t.csv line 4, column 'b', is 'n/a'"),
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
