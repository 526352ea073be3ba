"""Real multi-process Dask clusters on loopback."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from helpers import blobs, saved

from sumfit import Classifier, SumfitError, learn_on_cluster
from sumfit.cluster.learning import connected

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
    paths = sorted(tickets.glob("*.csv"))
    for name, flags in [("one", []), ("many", ["--cluster", client.scheduler.address])]:
        cli("learn", name, *paths[:2], "--budget", "256KiB", *flags)
        assert cli.json("learn", name, paths[2], *flags)["learned"] == 32
    assert Path("many").read_bytes() == Path("one").read_bytes()
    Path("bad.csv").write_text("text,topic\nhello,\n")
    assert "bad.csv line 2" in cli.refusal("learn", "many", paths[0], "bad.csv", *flags)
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
