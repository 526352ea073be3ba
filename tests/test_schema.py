"""A table's columns are read alike by the commands, Python, Dask and HTTP."""

import subprocess
import sys
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from servers import Server

import sumfit
from sumfit import Classifier, learn_on_cluster
from sumfit.cluster import _read_partition, connected
from sumfit.data import Reading
from sumfit.data.arguments import examples_of, records_of
from sumfit.data.opening import Dataset
from sumfit.data.source import ReadOptions, choose_columns

pytestmark = pytest.mark.filterwarnings("ignore:Left out as IDs")

ROWS = np.arange(60)
X = pd.DataFrame(
    {
        "n": ROWS + 1,
        "customer_id": [f"QX{n * 7919}" for n in ROWS],
        "spend": ROWS * 1.5,
        "price": [f"${n}.25" for n in ROWS],
        "plan": np.array(["basic", "plus", "pro"])[ROWS % 3],
        "zip": [f"0{n % 4}100" for n in ROWS],
        "store_id": ROWS % 5,
        "calls": ROWS % 4,
        "joined": [f"{n % 28 + 1}/03/2024" for n in ROWS],
        "note": None,
    }
)
Y = np.array(["left", "stayed"])[ROWS % 7 % 2]
TABLE = X.assign(label=Y)
RECORDS = X.to_dict("records")

KINDS = {
    "spend": "number",
    "price": "number",
    "plan": "category",
    "zip": "category",
    "store_id": "category",
    "calls": "number",
    "joined": "date:%d/%m/%Y",
    "note": "empty",
}


@pytest.fixture(scope="module")
def client():
    with connected("local") as running:
        yield running


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server") / "streams"
    with Server(folder, "--budget", "256KiB") as server, server.client() as session:
        yield session


def inputs_on_record(model):
    return {role: names for role, names in model.model_.columns.items() if role != "label"}


@pytest.mark.parametrize("declared", [{}, {"calls": "category", "n": "number"}])
def test_one_table_gives_one_schema_through_every_front_end(cli, client, http, declared):
    def new():
        return Classifier(budget="256KiB", columns=declared or None)

    TABLE.to_csv("t.csv", index=False)
    flags = [word for name, kind in declared.items() for word in (f"--{kind}", name)]
    cli("learn", "command", "t.csv", "--budget", "256KiB", *flags)
    stream = f"/streams/declared{len(declared)}"
    body = {"inputs": RECORDS, "labels": Y.tolist(), "columns": declared or None}
    assert http.post(f"{stream}/learn", json=body).status_code == 200
    Path("served").write_bytes(http.get(f"{stream}/model").content)
    models = [
        sumfit.load("command"),
        new().fit(X, Y),
        learn_on_cluster(new(), dd.from_pandas(TABLE, 2), client, label="label"),
        learn_on_cluster(new(), ["t.csv"], client),
        sumfit.load("served"),
    ]
    kinds = ({"n": "number"} if declared else {}) | KINDS | declared
    ignored = [name for name in X if name not in kinds]
    expected = {"features": list(kinds), "kinds": list(kinds.values()), "ignored": ignored}
    assert [inputs_on_record(model) for model in models] == [expected] * len(models)
    assert len({model.digest() for model in models}) == 1


def test_named_features_are_all_read_and_left_out_columns_are_named_on_dask_too(cli, client):
    TABLE.to_csv("t.csv", index=False)
    cli("learn", "m", "t.csv", "--features", "n,plan")
    frame = dd.from_pandas(TABLE, 2)
    named = learn_on_cluster(Classifier(), frame, client, label="label", features=["n", "plan"])
    assert named.model_.columns == sumfit.load("m").model_.columns
    with pytest.warns(UserWarning, match="Left out as IDs or lists: 'n', 'customer_id'"):
        learn_on_cluster(Classifier(), frame, client, label="label")


@pytest.mark.parametrize("is_new", [True, False])
@pytest.mark.parametrize("declared", [{}, {"plan": "category", "n": "ignore", "calls": "number"}])
def test_a_batch_names_the_columns_whose_kind_the_user_gave(tmp_path, declared, is_new):
    recorded = {} if is_new else examples_of(X, Reading()).columns
    reading, paths = Reading(None, recorded, declared, is_new), [tmp_path / n for n in "ab"]
    for path in paths:
        TABLE.to_csv(path, index=False)
    batches = [
        *Dataset(paths, ReadOptions(choose_columns(recorded), declared, is_new)),
        examples_of(X, reading),
        records_of(RECORDS, reading),
        _read_partition(TABLE, 0, reading, {"label": "label"}, False),
    ]
    assert {batch.take(slice(1)).declared for batch in batches} == {tuple(sorted(declared))}


@pytest.mark.parametrize(
    ("cell", "flag", "usual", "number", "recorded"),
    [
        ("1,5", None, None, 1.5, ","),
        ("7", ",", None, 7, ","),
        ("1.200", None, ",", 1200, ","),
        ("7", None, ",", 7, None),
        ("1.5", None, ",", 1.5, None),
    ],
)
def test_a_decimal_comma_is_recorded_only_if_the_file_used_it(
    tmp_path, cell, flag, usual, number, recorded
):
    (tmp_path / "t.csv").write_text(f"a;b;label\n{cell};2;x\n3;4;y\n")
    (batch,) = Dataset([tmp_path / "t.csv"], ReadOptions(decimal=flag, usual_decimal=usual))
    assert (batch.inputs[0, 0], batch.columns.get("decimal")) == (number, recorded)


def test_no_command_reads_a_column_as_another_kind_than_the_model_does(cli):
    TABLE.to_csv("t.csv", index=False)
    cli("learn", "m", "t.csv")
    for command in (["predict", "m", "-i"], ["evaluate", "m"]):
        assert "cannot change" in cli.refusal(*command, "t.csv", "--category", "spend")


def test_a_format_given_for_the_time_column_holds_for_every_file(cli):
    for name, day in [("a.csv", "01/02/2024"), ("b.csv", "01/03/2024")]:
        Path(name).write_text(f"x,day,label\n1.5,{day},{name}\n")
    flags = "--time-column", "day", "--date", "day=%d/%m/%Y", "--period", "month"
    assert list(cli.json("learn", "m", "a.csv", "b.csv", *flags)["tasks"]) == ["2024-02", "2024-03"]


def test_arrow_is_imported_only_for_tables():
    script = (
        "import sys; from sumfit.data.arguments import Reading, examples_of;"
        "examples_of(['hello there'], Reading()); assert 'pyarrow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
