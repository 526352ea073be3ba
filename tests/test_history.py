"""What a model tells of how it is doing, and the commands for tasks."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, features, reloaded, saved

import sumfit
from sumfit import Classifier

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def swapped(y, names):
    return np.array([names.get(label, label) for label in y.tolist()])


def test_each_task_is_tested_on_the_model_before_it():
    model, expected = Classifier(), [None]
    for period in range(4):
        X, y = blobs(300, classes=6 + (period == 3), seed=period, noise=3)
        if period:
            expected.append((model.score(X, y), model.predict_proba(X).max(axis=1).mean()))
        model = reloaded(model.partial_fit(X, y, task=period))
    first, *later = model.history()
    assert (first["tested"], first["accuracy"]) == (0, None)
    found = [(task["accuracy"], task["confidence"]) for task in later]
    assert np.allclose(found, expected[1:], atol=1e-4)
    assert [task["new_labels"] for task in later] == [0, 0, 42 / 300]
    # The last period has other centres altogether.
    assert later[1]["unfamiliar"] < 0.15 and later[2]["unfamiliar"] > 0.5


def test_the_tasks_of_one_call_are_tested_in_their_order():
    (X, y), tasks = blobs(600, noise=3), np.arange(600) % 2
    earlier = Classifier().fit(X[::2], y[::2], task=0)
    found = Classifier().fit(X[::-1], y[::-1], task=tasks[::-1]).history()
    assert [task["accuracy"] for task in found] == [None, earlier.score(X[1::2], y[1::2])]


def test_a_large_call_is_sampled_and_a_small_one_costs_no_solve():
    X, y = blobs(9000)
    model = Classifier().fit(X[:100], y[:100], task=0).partial_fit(X[100:], y[100:], task=1)
    model = reloaded(model).partial_fit(X[:1] + 1, y[:1], task=1)
    assert (model.history()[1]["tested"], model.model_.solved) == (1000, None)


def test_which_calls_are_tested_depends_on_counts_alone():
    X, y = blobs(700, 20)
    quiet, busy = (Classifier().fit(X[:100], y[:100], task=0) for _ in range(2))
    for row in range(100, 228):
        busy.predict(X[:1])
        for model in (quiet, busy):
            model.partial_fit(X[[row]], y[[row]], task=1)
    assert saved(quiet) == saved(busy)
    assert quiet.history()[1]["tested"] == 32 + 16 + 16  # every row, then 16 to each doubling


@pytest.mark.parametrize(("rows", "tested"), [(3000, 24), (6000, 1), (210_000, 3)])
def test_a_call_tests_as_many_of_its_latest_tasks_as_its_rows_pay_for(rows, tested):
    X, y = blobs(rows, 3)
    found = Classifier().fit(X, y, task=np.arange(rows) % 30).history()
    assert [task["tested"] > 0 for task in found] == [False] * (30 - tested) + [True] * tested


@pytest.mark.parametrize("memory", ["exact", "wide"])
@pytest.mark.parametrize("dim", [6, 80])
def test_classes_that_swap_are_named_once_and_no_others(memory, dim):
    (X, y), tasks = blobs(2400, dim), np.arange(2400) // 300
    if dim == 6:  # a table with a column of times, and gaps
        X = np.column_stack([np.where(X > 3, np.nan, X + 100), 1.7e9 + 1e3 * np.arange(2400)])
    y = np.where(tasks >= 5, swapped(y, {"c0": "c1", "c1": "c0"}), y)
    found = Classifier(memory=memory, budget="1MiB").fit(X, y, task=tasks).history()
    moves = {(t["task"], m["label"], m["towards"]) for t in found for m in t["moved"]}
    assert moves == {(5, "c0", "c1"), (5, "c1", "c0")}


def test_real_intents_that_swap_are_followed_and_named(data):
    X, y, X_test, y_test = features(data, "banking77")
    rng = np.random.default_rng(7)
    ten, tasks = rng.permutation(np.unique(y))[:10].tolist(), rng.integers(1, 13, len(y))
    names, seen = dict(zip(ten, ten[::-1], strict=True)), tasks <= 9
    y = np.where(tasks >= 7, swapped(y, names), y)
    model = Classifier(half_life=1).fit(X[seen], y[seen], task=tasks[seen])
    own = np.isin(y_test, ten)
    assert model.score(X_test[own], swapped(y_test[own], names)) > 0.8
    moved = [{move["label"] for move in task["moved"]} for task in model.history()]
    assert len(moved[6]) >= 8 and set().union(*moved) <= set(ten) and not any(moved[:6])


@pytest.mark.parametrize("is_learned", [False, True])
@pytest.mark.parametrize(("dim", "several"), [(200, False), (6, False), (80, True)])
def test_wrong_labels_are_the_suspects(dim, several, is_learned):
    X, y = blobs(600, dim, classes=10, noise=0.3 if dim == 6 else 2 - several)
    wrong = np.arange(0, 300, 20)
    y[wrong] = [f"c{(int(label[1:]) + 1) % 10}" for label in y[wrong]]
    y = [[label] for label in y] if several else y
    learned = slice(0 if is_learned else 300, None)
    model = Classifier(budget="1MiB").fit(X[learned], y[learned])
    found = model.suspects(X[:300], y[:300], 15)
    assert len({row["row"] for row in found} & set(wrong.tolist())) >= 14
    assert all(row["label"] == y[row["row"]] != row["predicted"] for row in found)


def test_a_misspelt_label_is_the_only_suspect():
    X, y = blobs(400)
    y = [label * 2 if row == 9 else label for row, label in enumerate(y.tolist())]
    assert [row["row"] for row in Classifier().fit(X, y).suspects(X, y)] == [9]


@pytest.fixture
def year(cli):
    """Six months of rows, in no order. From May, two labels have changed places."""
    X, y = blobs(900, 5, classes=3, noise=0.5)
    days = pd.Timestamp("2026-01-01") + pd.to_timedelta(np.arange(900) * 7 % 181, "D")
    y = np.where(days.month >= 5, swapped(y, {"c0": "c1", "c1": "c0"}), y)
    table = pd.DataFrame(X).add_prefix("x").assign(label=y, made=days)
    table.to_csv("year.csv", index=False)
    return table


def test_the_life_of_a_model_on_the_command_line(cli, year):
    assert "--period" in cli.refusal("learn", "m", "year.csv", "--time-column", "made")
    cli("learn", "m", "year.csv", "--time-column", "made", "--period", "month", "--keep", 5)
    assert list(cli.json("tasks", "m")["tasks"]) == [f"2026-0{n}" for n in range(2, 7)]
    assert cli.json("info", "m")["columns"]["features"] == [f"x{n}" for n in range(5)]
    shown = cli("history", "m", "--plot", "history.png")
    assert "2026-05  c0" in shown and Path("history.png").stat().st_size
    assert cli.json("history", "m")["history"] == sumfit.load("m").history()

    july = year[year.made.dt.month == 6].assign(made="2026-07-04", x0=lambda t: t.x0 + 0.01)
    july.to_csv("july.csv", index=False)
    assert cli.json("learn", "m", "july.csv")["tasks_learned"] == {"2026-07": len(july)}
    cli("tasks", "set", "m", "--keep", "none", "--half-life", 0.5)
    good = cli.json("info", "m")["digest"]
    assert cli.json("evaluate", "m", "july.csv")["accuracy"] > 0.9
    july.assign(label="junk").drop(columns="made").to_csv("junk.csv", index=False)
    assert "--task" in cli.refusal("learn", "m", "junk.csv")
    cli("learn", "m", "junk.csv", "--task", "import", "--force")
    assert cli.json("tasks", "prefer", "m", "import=1")["preferences"]["import"] == 1
    assert cli.json("tasks", "remove", "m", "import")["removed"] == len(july)
    assert cli.json("info", "m")["digest"] == good
    assert "never learned in the task" in cli.refusal(
        "forget", "m", "july.csv", "--task", "2026-06"
    )
    assert "2026-07" not in cli.json("forget", "m", "july.csv")["tasks"]


@pytest.mark.parametrize("written", ["iso", "european", "seconds", "milliseconds", "typed", "npz"])
def test_a_time_column_as_people_write_it(cli, year, written):
    seconds = (year.made - pd.Timestamp(0)).dt.total_seconds().astype(int) + 3600
    times = {
        "iso": year.made.dt.strftime("%Y-%m-%dT10:00:00+02:00"),
        "european": year.made.dt.strftime("%d/%m/%Y 10:00"),
        "seconds": seconds,
        "milliseconds": seconds * 1000,
    }
    path = {"typed": "t.parquet", "npz": "t.npz"}.get(written, "t.csv")
    if written == "npz":
        np.savez(path, X=year.iloc[:, :5], y=year.label.to_numpy(str), made=year.made)
    elif written == "typed":
        year.to_parquet(path)
    else:
        year.assign(made=times[written]).to_csv(path, index=False)
    found = cli.json("learn", "m", path, "--time-column", "made", "--period", "month")
    assert found["tasks"] == year.made.dt.strftime("%Y-%m").value_counts().to_dict()


def test_a_row_with_no_task_in_a_file_is_refused(cli, year):
    year.assign(made=year.made.mask(year.index == 700)).to_csv("gap.csv", index=False)
    for flag in ("--task-column", "--time-column"):
        refusal = cli.refusal("learn", "m", "gap.csv", flag, "made", "--period", "week")
        assert "gap.csv line 702, column 'made', is blank" in refusal


def test_suspects_are_listed_by_their_lines(cli, tickets):
    lines = (tickets / "january.csv").read_text().splitlines()
    text, label = lines[1].rsplit(",", 1)
    other = next(line for line in lines[2:] if not line.endswith(label)).rsplit(",", 1)[1]
    Path("t.csv").write_text("\n".join([lines[0], f"{text},{other}", *lines[2:]]))
    cli("learn", "m", "t.csv")
    (found,) = cli.json("evaluate", "m", "t.csv", "--suspects", "--top", 1)["suspects"]
    assert (found["place"], found["label"], found["predicted"]) == ("t.csv line 2", other, label)
    assert f"t.csv line 2: {found['input']}" in cli("evaluate", "m", "t.csv", "--suspects")


def test_a_stream_takes_the_class_order_of_a_paper(cli):
    X, _ = blobs(400, classes=100)
    np.savez(
        "d.npz", X_train=X, y_train=np.arange(400) % 100, X_test=X, y_test=np.arange(400) % 100
    )
    run = "stream", "d.npz", "--method", "ranpac-ncm", "--seeds", 2
    first, second = cli.json(*run, "--order-seed", 1993)["tasks"]
    assert first == second and first[0] == [68, 56, 78, 8, 23, 84, 90, 65, 74, 76]  # as in iCaRL
    order = json.dumps(list(range(99, -1, -1)))
    assert cli.json(*run, "--class-order", order)["tasks"][0][-1] == list(range(9, -1, -1))
    assert "Missing: '0'" in cli.refusal(*run, "--class-order", order.replace(" 0]", " 1]"))
    X, y = blobs(classes=3)
    for given in (["c2", "c0", "c1"], [2, 0, 1]):
        found = sumfit.stream(X, y, X, y, ["ranpac-ncm"], seeds=1, class_order=given)
        assert found.tasks == [[["c2"], ["c0"], ["c1"]]]
