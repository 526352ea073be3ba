"""Real multi-process Dask clusters on loopback."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from helpers import GERMAN, LABELLED, blobs, saved

from sumfit import Classifier, SumfitError, learn_on_cluster
from sumfit.cluster import connected

X, Y = blobs(2700, classes=9)


@pytest.fixture(scope="module")
def client():
    with connected("local") as running:
        yield running


@pytest.fixture
def files(tmp_path):
    for part, rows in enumerate(np.array_split(np.argsort(Y), 9)):
        np.savez(tmp_path / f"{part}.npz", X=X[rows], y=Y[rows])
    return sorted(tmp_path.glob("*.npz"))


def test_a_local_cluster_listens_on_loopback_only(client):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    addresses = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
    assert addresses == {"127.0.0.1"}


def test_the_command_gives_the_file_of_one_process(cli, client, tickets):
    paths = LABELLED
    for name, flags in [("one", []), ("many", ["--cluster", client.scheduler.address])]:
        cli("learn", name, *paths[:2], "--budget", "256KiB", *flags)
        assert cli.json("learn", name, paths[2], *flags)["learned"] == 32
    assert Path("many").read_bytes() == Path("one").read_bytes()
    assert "already learned every row" in cli.refusal("learn", "many", paths[0], *flags)
    shutil.copy(paths[0], "copy.csv")
    assert "every row of copy.csv" in cli.refusal("learn", "new", paths[0], "copy.csv", *flags)
    Path("bad.csv").write_text("text,topic\nlocked out,login,extra\n")
    assert "bad.csv line 2" in cli.refusal("learn", "many", paths[0], "bad.csv", "--force", *flags)
    assert Path("many").read_bytes() == Path("one").read_bytes()


def test_a_data_frame_with_empty_partitions(client):
    table = pd.DataFrame(X).add_prefix("x").assign(kind=Y).sort_values("kind", ignore_index=True)
    frame, kept = dd.from_pandas(table, 12), table[table.kind != "c3"]
    model = learn_on_cluster(
        Classifier(budget="64KiB"), frame[frame.kind != "c3"], client, label="kind"
    )
    assert model.digest() == Classifier(budget="64KiB").fit(kept.iloc[:, :-1], kept.kind).digest()
    with pytest.raises(SumfitError, match="no column 'absent'"):
        learn_on_cluster(model, frame, client, label="absent")


@pytest.mark.parametrize("several", [list, np.array])
@pytest.mark.parametrize("names", [["a", "it's", "b c"], [3, -1, 20]])
def test_lists_of_labels_survive_dask_turning_them_into_text(client, several, names):
    tags = [several(names[: row % 4]) for row in range(40)]
    table = pd.DataFrame(X[:40]).add_prefix("x")
    frame = dd.from_pandas(table.assign(tags=tags), 3)
    model = learn_on_cluster(Classifier(width=99), frame, client, label="tags")
    assert model.digest() == Classifier(width=99).fit(table, tags).digest()
    frame = dd.from_pandas(table.assign(tags=list(map(tuple, tags))), 3)
    with pytest.raises(SumfitError, match="as a list"):
        learn_on_cluster(Classifier(width=99), frame, client, label="tags")


def test_a_column_may_mix_lists_and_single_labels(client):
    table, tags = pd.DataFrame(X[:40]).add_prefix("x"), ["a", "b"] * 15 + [["a", "b"]] * 10
    frame = dd.from_pandas(table.assign(tags=tags), 4)
    model = learn_on_cluster(Classifier(width=99), frame, client, label="tags")
    assert model.digest() == Classifier(width=99).fit(table, tags).digest()


def test_the_first_rows_choose_the_encoder_for_every_worker(client):
    texts = [*GERMAN, "Where is my parcel? " * 400, *["I was charged twice for it"] * 3]
    table = pd.DataFrame({"subject": texts, "body": "", "label": [*GERMAN.values()] * 2})
    with pytest.warns(UserWarning) as notes:
        model = learn_on_cluster(
            Classifier(), dd.from_pandas(table, 2), client, text=["subject", "body"], label="label"
        )
        assert [
            " multilingual " in str(n.message) or "1 text of" in str(n.message) for n in notes
        ] == [True] * 2
        assert model.digest() == Classifier().fit(texts, table.label).digest()


def test_a_bound_method_is_one_encoder_on_every_worker(client):
    class Doubler:
        def encode(self, rows):
            return np.tile(rows, 2)

    encode, table = Doubler().encode, pd.DataFrame(X[:90]).add_prefix("x")
    frame = dd.from_pandas(table.assign(kind=Y[:90]), 5)
    model = learn_on_cluster(Classifier(encode, width=99), frame, client, label="kind")
    assert model.digest() == Classifier(encode, width=99).fit(table, Y[:90]).digest()
    assert model.score(X[90:], Y[90:]) > 0.9


def test_a_worker_killed_midway_changes_nothing(client, files, tmp_path):
    def die_once(marker, rows):
        if rows.kind.iloc[0] == "c6" and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return rows

    table = pd.DataFrame(X).add_prefix("x").assign(kind=Y).sort_values("kind", ignore_index=True)
    frame = dd.from_pandas(table, 9).map_partitions(
        partial(die_once, tmp_path / "died"), meta=table[:0]
    )
    expected = Classifier(budget="64KiB").fit(X, Y)
    assert (
        learn_on_cluster(Classifier(budget="64KiB"), frame, client, label="kind").digest()
        == expected.digest()
    )
    assert (tmp_path / "died").exists()

    os.mkfifo(tmp_path / "slow.npz")  # a worker blocks on it until it has been killed

    def kill_the_reader_then_supply():
        with (tmp_path / "slow.npz").open("wb"):
            files[5].replace(tmp_path / "slow.npz")
            for pid in client.run(os.getpid).values():
                os.kill(pid, signal.SIGKILL)

    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill_the_reader_then_supply)
        paths = [*files[:5], tmp_path / "slow.npz", *files[6:]]
        model = learn_on_cluster(Classifier(budget="64KiB"), paths, client)
    killing.result()
    assert saved(model) == saved(expected)


@pytest.mark.parametrize("memory", ["exact", "wide"])
def test_a_table_with_categories_and_gaps(client, cli, memory):
    table = pd.DataFrame({"size": X[:, 0], "colour": [f"shade {k}" for k in Y], "label": Y})
    table.loc[::7, "size"] = None
    model = Classifier(budget="64KiB", memory=memory)
    learn_on_cluster(model, dd.from_pandas(table, 3), client, label="label")
    assert model.digest() == Classifier.like(model).fit(table.iloc[:, :2], Y).digest()
    table[:150].to_csv("a.csv", index=False)
    table[150:].to_csv("b.csv", index=False)
    for name, flags in [("one", []), ("many", ["--cluster", client.scheduler.address])]:
        cli("learn", name, "a.csv", "b.csv", "--budget", "64KiB", "--memory", memory, *flags)
    assert Path("many").read_bytes() == Path("one").read_bytes()


@pytest.mark.filterwarnings("ignore:Expired")
@pytest.mark.parametrize("keep", [None, 3])
def test_tasks_on_a_cluster_are_those_of_one_process(client, tmp_path, keep):
    days = pd.Timestamp("2026-01-01") + pd.to_timedelta(np.arange(len(Y)) * 7 % 150, "D")
    table = pd.DataFrame(X).add_prefix("x").assign(made=days, kind=Y)
    for part in range(3):
        table[part::3].to_parquet(tmp_path / f"{part}.parquet", index=False)
    new = partial(Classifier, budget="1MiB", period="month", keep=keep)
    expected = new().fit(X, Y, task=days).digest()
    unix = table.assign(made=(table.made - pd.Timestamp(0)).dt.total_seconds())
    for data in (
        dd.from_pandas(unix, 2),
        dd.from_pandas(table, 4),
        sorted(tmp_path.glob("*.parquet")),
    ):
        model = learn_on_cluster(new(), data, client, label="kind", time_column="made")
        assert model.digest() == expected
    learn_on_cluster(model, dd.from_pandas(table[:90], 2), client, task="extra")
    assert list(model.tasks_.items())[-1] == ("extra", 90)


def test_a_cluster_refuses_a_time_far_in_the_future(client):
    table = pd.DataFrame({"x": [1.0, 2.0], "made": ["2026-01-05", "2206-03-01"], "kind": [0, 1]})
    model = Classifier(period="month", keep=2)
    with pytest.raises(SumfitError, match="task '2206-03' is over half a year past"):
        learn_on_cluster(model, dd.from_pandas(table, 2), client, label="kind", time_column="made")


def test_a_local_cluster_leaves_the_callers_environment_as_it_was(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("MKL_NUM_THREADS", "7")
    with connected("local"):
        pass
    assert (os.environ.get("OMP_NUM_THREADS"), os.environ["MKL_NUM_THREADS"]) == (None, "7")
