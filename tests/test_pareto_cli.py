from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sumfit
from sumfit import ParetoClassifier, ParetoRegressor

COLUMNS = ["a", "b", "y"]


@pytest.fixture
def sites(cli):
    rng = np.random.default_rng(0)
    tables = {}
    for name, slope in [("north", 1), ("south", -1)]:
        table = pd.DataFrame(rng.normal(size=(1500, 3)), columns=COLUMNS)
        table["z"] = slope * table.a + table.b + rng.normal(size=1500)
        table.to_csv(f"{name}.csv", index=False)
        tables[name] = table
    return tables


def twin(tables, model, target=lambda table: table.z, **more):
    for name, table in tables.items():
        model.partial_fit(table[COLUMNS], target(table), task=name, **more)
    return model


def test_files_a_task_column_and_merged_shards_give_one_model(cli, sites):
    both = pd.concat(sites, names=["site"]).sample(frac=1, random_state=0).iloc[:, ::-1]
    both.reset_index("site").to_csv("both.csv", sep=";", decimal=",", index=False)
    cli("pareto", "learn", "files", "north.csv", "--target", "z")
    cli("pareto", "learn", "shard", "south.csv", "--like", "files")
    cli("pareto", "merge", "merged", "files", "shard")
    cli("pareto", "learn", "files", "south.csv")
    cli("pareto", "learn", "column", "both.csv", "--target", "z", "--task-column", "site")
    expected = twin(sites, ParetoRegressor())
    for name in ["files", "merged", "column"]:
        assert cli.json("pareto", "info", name)["forgetting"] == pytest.approx(
            expected.forgetting()
        )
        found = cli.json("pareto", "predict", name, "both.csv")["predictions"]
        assert np.allclose(found, expected.predict(both[COLUMNS]))


def test_choosing_without_data(cli, sites):
    cli("pareto", "learn", "m", "north.csv", "south.csv", "--target", "z")
    assert cli.json("pareto", "prefer", "m", "north=3", "south=1")["preferences"]["south"] == 0.25
    before = Path("m").read_bytes()
    even = cli.json("pareto", "minimax", "m")["forgetting"]
    assert even["north"] == pytest.approx(even["south"])
    assert len(cli.json("pareto", "front", "m", "--plot", "f.svg")["points"]) == 21
    assert Path("f.svg").exists()
    assert Path("m").read_bytes() == before
    cli("pareto", "cap", "m", "north", "south=0.5", "--apply")
    assert sumfit.load("m").forgetting()["south"] == pytest.approx(0.5)
    assert cli.json("pareto", "remove", "m", "south")["forgetting"] == pytest.approx({"north": 0})


def test_weights_bases_and_decay(cli, sites):
    for name, table in sites.items():
        table.assign(w=table.a**2).to_csv(f"{name}.csv", index=False)
    flags = "--target z,y --weight-column w --unnamed --decay 0.5 --basis poly:2 --ridge 0.1"
    cli("pareto", "learn", "m", "north.csv", *flags.split())
    cli("pareto", "learn", "m", "south.csv", "--unnamed", "--weight", 2)
    expected = ParetoRegressor("poly:2", ridge=0.1, decay=0.5)
    for weight, table in enumerate(sites.values(), 1):
        expected.partial_fit(table[["a", "b"]], table[["z", "y"]], table.a**2, weight=weight)
    assert np.allclose(sumfit.load("m").coef_, expected.coef_)
    for weight, why in [(0, "No row has a weight"), (-1, "is negative"), (None, "weight")]:
        sites["north"].assign(w=weight).to_csv("bad.csv", index=False)
        assert why in cli.refusal("pareto", "evaluate", "m", "bad.csv")


def test_classes_from_a_threshold_or_a_label(cli, sites):
    shown = cli("pareto", "learn", "m", "north.csv", "south.csv", "--target", "z", "--at-least", 0)
    assert "forgetting bound" in shown
    expected = twin(sites, ParetoClassifier(), lambda table: table.z >= 0)
    assert np.allclose(sumfit.load("m").coef_, expected.coef_)
    north = sites["north"]
    north.assign(z=np.where(north.z >= 0, "up", "down")).to_csv("named.csv", index=False)
    cli("pareto", "learn", "named", "named.csv", "--label", "z", "--classes", "up,down,flat")
    found = [
        p["label"] == "up"
        for p in cli.json("pareto", "predict", "named", "north.csv")["predictions"]
    ]
    assert np.mean(found == (north.z >= 0)) > 0.75


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ("learn m word.csv", "word.csv line 2, column 'a', is 'high'"),
        ("learn new north.csv", "--target"),
        ("learn m north.csv --basis poly:2", "basis is None"),
        ("learn m north.csv --loss huber", "loss is squared"),
        ("learn m north.csv other/north.csv", "would be one task"),
        ("learn m north.csv", "already learned the rows of north.csv"),
        ("learn m south.csv --classes a,b", "no classes"),
        ("prefer m east=1", "no task 'east'"),
        ("prefer m north", "as red=0.5"),
        ("front m", "two or more"),
        ("info plain", "not a Pareto model"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(cli, sites, arguments, why):
    Path("word.csv").write_text("a,b,y,z\nhigh,2,3,4\n")
    sumfit.Classifier().fit([[0], [1]], [0, 1]).save("plain")
    cli("pareto", "learn", "m", "north.csv", "--target", "z")
    before = Path("m").read_bytes()
    assert why in cli.refusal("pareto", *arguments.split())
    assert Path("m").read_bytes() == before
    assert "sumfit pareto" in cli.refusal("info", "m")
