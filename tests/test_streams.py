import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import TICKETS, blobs
from sklearn.linear_model import SGDClassifier, SGDRegressor
from sklearn.metrics import balanced_accuracy_score

import sumfit
from sumfit import Classifier, SumfitError
from sumfit.data import Examples
from sumfit.encoders import MINILM
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import VECTOR
from sumfit.evaluation import Scenario
from sumfit.evaluation.results import Run

TRAIN, TEST = blobs(600, classes=7, noise=2), blobs(150, classes=7, seed=1, noise=2)


def test_the_figures_follow_their_definitions():
    run = Run(
        np.array([[0.9, np.nan, np.nan], [1, 0.8, np.nan], [0.5, 0.7, 1]]),
        np.array([1, 1, 2]),
        0,
        0,
        balanced_accuracy=1,
    )
    assert run.curve == pytest.approx([0.9, 0.9, 0.8])
    assert run.final_accuracy == pytest.approx(0.8)
    assert run.average_incremental_accuracy == pytest.approx(2.6 / 3)
    assert run.forgetting == pytest.approx(0.3)


def test_the_matrix_is_that_of_models_fitted_on_the_tasks_so_far():
    found = sumfit.stream(*TRAIN, *TEST, {"mine": Classifier(width=90, seed=7)}, tasks=3, seeds=2)
    assert found.tasks[0] != found.tasks[1]
    tasks = found.tasks[1]
    for last in range(3):
        rows = np.isin(TRAIN[1], np.concatenate(tasks[: last + 1]))
        right = (
            Classifier(width=90, seed=7).fit(TRAIN[0][rows], TRAIN[1][rows]).predict(TEST[0])
            == TEST[1]
        )
        expected = [right[np.isin(TEST[1], task)].mean() for task in tasks[: last + 1]]
        assert found.runs["mine"][1].matrix[last, : last + 1] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("split", "sizes"),
    [
        ({"tasks": 3}, [2, 2, 3]),
        ({"base": 4, "increment": 2}, [4, 2, 1]),
        ({"base": 3, "tasks": 3}, [3, 2, 2]),
        ({"increment": 1}, [1] * 7),
    ],
)
def test_splits_and_references(split, sizes):
    found = sumfit.stream(*TRAIN, *TEST, ["exact:budget=64KiB", "sgd", "joint"], seeds=1, **split)
    assert [len(task) for task in found.tasks[0]] == sizes
    exact, sgd, joint = (runs[0] for runs in found.runs.values())
    assert sgd.forgetting > 0.05 > max(exact.forgetting, joint.forgetting)
    assert min(exact.final_accuracy, joint.final_accuracy) > 0.9
    assert 32 * 1024 < exact.state_bytes <= 64 * 1024


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({"tasks": 8}, "from 1 to 7"),
        ({"tasks": 2, "increment": 2}, "not both"),
        ({"methods": ["ranpack"]}, "no method"),
        ({"methods": ["ranpac:size=9"]}, "has no size"),
        ({"task_test": TEST[1]}, "every training row"),
        ({"seeds": [1, 1]}, "each once"),
        ({"blur": 1}, "under 1"),
        ({"measure": "auc"}, "no measure"),
        ({"methods": ["sgd:size=1"]}, "has no size"),
        ({"methods": {"mine": object()}}, "mine: A object cannot learn"),
        ({"methods": {"mine": lambda size: None}}, "may take seed"),
        ({"methods": ["ranpac"], "budget": 20}, "ranpac: No width fits"),
    ],
)
def test_a_stream_that_makes_no_sense_is_refused(arguments, why):
    with pytest.raises(SumfitError, match=why):
        sumfit.stream(*TRAIN, *TEST, **arguments)


def test_the_command_takes_tasks_from_a_column(cli):
    for name, seed in [("train.csv", 0), ("test.csv", 1)]:
        X, y = blobs(60, 2, classes=2, seed=seed, noise=0.1)
        rows = [
            f"{a},{b},{label},{['south', 'north'][n // 30]}\n"
            for n, ((a, b), label) in enumerate(zip(X, y, strict=True))
        ]
        Path(name).write_text("a,b,label,site\n" + "".join(rows))
    found = cli.json("stream", "train.csv", "test.csv", "--task-column", "site", "--plot", "p.png")
    assert found["tasks"] == [[["south"], ["north"]]] * 3
    assert found["methods"]["exact"]["runs"][0]["accuracy_matrix"] == [[1], [1, 1]]
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_takes_both_splits_from_one_file(cli):
    np.savez("e.npz", X_train=TRAIN[0], y_train=TRAIN[1], X_test=TEST[0], y_test=TEST[1])
    shown = cli("stream", "e.npz", "--method", "acil:width=50,ranpac-ncm", "--seeds", 1, "--matrix")
    assert "7 tasks" in shown
    assert shown.count("ranpac-ncm") == 2


class Head:
    """A researcher's own: random features, and ridge regression from their sums."""

    def __init__(self, seed=0, width=100):
        self.features = lambda X: np.maximum(X @ self.projection, 0)
        self.projection = np.random.default_rng(seed).normal(size=(TRAIN[0].shape[1], width))
        self.gram, self.sums = np.eye(width), {}

    def partial_fit(self, X, y):
        H = self.features(X)
        self.gram += H.T @ H
        self.sums |= {k: self.sums.get(k, 0) + H[y == k].sum(axis=0) for k in set(y.tolist())}

    def predict(self, X):
        return np.array([*self.sums])[self.positions(X)]

    def positions(self, X):
        weights = np.linalg.solve(self.gram, np.transpose([*self.sums.values()]))
        return (self.features(X) @ weights).argmax(axis=1)


def test_any_object_or_factory_is_compared():
    methods = {"class": Head, "object": Head(), "function": lambda seed: Head(seed)}
    methods["sklearn"] = SGDClassifier()
    found = sumfit.stream(*TRAIN, *TEST, methods, seeds=[0, 5], tasks=2).to_dict()["methods"]
    curves = {title: [run["curve"] for run in found[title]["runs"]] for title in found}
    assert curves["class"] == curves["function"] and curves["class"][0] == curves["object"][0]
    assert found["class"]["final_accuracy"] > 0.8 and found["sklearn"]["final_accuracy"] > 0.4

    class Positions(Head):
        predict = Head.positions

    with pytest.raises(SumfitError, match=r"mine: .* and not their positions"):
        sumfit.stream(*TRAIN, *TEST, {"mine": Positions})


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_budget_is_filled_by_every_method_and_bytes_are_counted_alike():
    methods = {name: name for name in ("exact", "compact", "acil", "ranpac", "replay", "joint")}
    methods |= {"mine": Head, "object": sumfit.RanPAC(), "fixed": "ranpac:width=100"}
    methods["as wide"] = lambda: Head(width=100)
    found = sumfit.stream(*TRAIN, *TEST, methods, budget=["64KiB", "128KiB"], seeds=1, tasks=2)
    sizes = {title: runs[0].state_bytes for title, runs in found.runs.items()}
    for title in ("exact", "compact", "acil", "ranpac", "replay", "mine", "object"):
        for kib in (64, 128):
            least = 0 if title in ("exact", "compact") else 0.95  # which have no use for more
            assert least < sizes[f"{title} in {kib} KiB"] / 1024 / kib <= 1
    assert sizes["as wide"] == pytest.approx(sizes["fixed"], rel=0.05)
    assert found.table().count("over budget") == 1  # which is the joint fit


def test_a_head_that_fails_is_named_and_costs_the_others_nothing():
    class Positions(Head):
        predict = Head.positions

        def partial_fit(self, X, y, classes):
            super().partial_fit(X, y)

    class Breaks(Head):
        def predict(self, X):
            X *= 0
            raise np.linalg.LinAlgError("singular")

    train, test = ((X, np.unique(y, return_inverse=True)[1]) for X, y in (TRAIN, TEST))
    how = {"seeds": [1], "class_order": range(7)[::-1], "tasks": 2}
    methods = {"positions": Positions, "breaks": Breaks, "sklearn": SGDClassifier}
    with pytest.warns(UserWarning, match="failed"):
        found = sumfit.stream(*train, *test, methods, **how)
    assert "positions" in found.failures["positions"] and "singular" in found.failures["breaks"]
    alone = sumfit.stream(*train, *test, {"sklearn": SGDClassifier(random_state=1)}, **how)
    assert np.array_equal(found.runs["sklearn"][0].curve, alone.runs["sklearn"][0].curve)


def test_rows_that_a_head_keeps_in_a_closure_are_counted():
    class Hoarder(Head):
        def __init__(self):
            super().__init__(width=2)
            kept = []
            self.keep = lambda X: kept.append(X)

        def partial_fit(self, X, y):
            self.keep(X)
            super().partial_fit(X, y)

    (run,) = sumfit.stream(*TRAIN, *TEST, {"mine": Hoarder}, seeds=1).runs["mine"]
    assert run.state_bytes == pytest.approx(TRAIN[0].nbytes, rel=0.01)


def test_a_methods_own_seed_and_prior_are_kept():
    prior = {f"c{n}": 1e-9 if n else 1 for n in range(7)}
    mine = Classifier().fit(*TEST).set_prior(prior)
    found = sumfit.stream(
        *TRAIN, *TEST, {"mine": mine, "seeded": "ranpac:width=20:seed=4"}, tasks=1
    )
    expected = Classifier().fit(*TRAIN).set_prior(prior).predict(TEST[0])
    assert found.runs["mine"][0].final_accuracy == np.mean(expected == TEST[1]) < 0.9
    assert found.runs["mine"][0].balanced_accuracy == pytest.approx(
        balanced_accuracy_score(TEST[1], expected)
    )
    seeded = sumfit.RanPAC(width=20, seed=4).fit(*TRAIN).score(*TEST)
    assert {run.final_accuracy for run in found.runs["seeded"]} == {seeded}


@pytest.mark.parametrize("task_test", [None, ["elsewhere"] * 150], ids=["shared", "held out"])
def test_domains_run_in_their_numbers_order_against_all_the_test_rows(task_test):
    names = np.array([10, 2, 9]).repeat(200)
    found = sumfit.stream(*TRAIN, *TEST, ["exact"], task_train=names, task_test=task_test, seeds=1)
    assert found.tasks == [[[2], [9], [10]]]
    ends = (400, 600)
    expected = [Classifier().fit(TRAIN[0][200:n], TRAIN[1][200:n]).score(*TEST) for n in ends]
    assert found.runs["exact"][0].curve[:2] == pytest.approx(expected)


def test_blurry_and_long_tailed_streams_follow_their_definitions():
    y = np.arange(10_000) % 10
    rows = Examples(VECTOR, np.zeros((len(y), 1)), y.tolist())
    plain, blurry, tailed = (
        Scenario(tasks=5, **how).order(rows, rows, 0)
        for how in ({}, {"blur": 0.1}, {"imbalance": 100})
    )
    assert np.mean(plain.train != blurry.train) == pytest.approx(0.1, abs=0.01)
    assert np.array_equal(plain.test, blurry.test) and len(set(blurry.train[y == 0])) == 5
    sizes = np.sort(np.bincount(y[tailed.train >= 0]))
    assert sizes == pytest.approx(np.geomspace(10, 1000, 10), abs=0.5)


def test_results_are_written_for_a_paper(tmp_path):
    methods = {"a_b & 50%|": "ranpac-ncm", "=sum": "sgd"}
    found = sumfit.stream(*TRAIN, *TEST, methods, seeds=[3, 1], tasks=2)
    for name in ("r.csv", "r.md", "r.tex", "r.json"):
        found.save(tmp_path / name)
    runs, facts = pd.read_csv(tmp_path / "r.csv"), json.loads((tmp_path / "r.json").read_text())
    assert [*runs["seed"]] == [3, 1] * 2 and runs["method"][2] == "'=sum"
    assert facts["methods"]["=sum"]["std"]["forgetting"] == pytest.approx(
        runs["forgetting"][2:].std()
    )
    assert (facts["version"], facts["seeds"]) == (sumfit.__version__, [3, 1])
    assert r"a\_b \& 50\%$|$ & " in (tmp_path / "r.tex").read_text()
    assert r"| a\_b \& 50%\| | " in (tmp_path / "r.md").read_text()
    assert (
        "±" in found.table() and "±" not in sumfit.stream(*TRAIN, *TEST, methods, seeds=1).table()
    )


def test_a_regression_streams_in_python_and_in_the_command(cli):
    rng = np.random.default_rng(0)
    X, sites = rng.normal(size=(600, 3)), np.tile(["north", "south"], 300)
    y = X[:, 0] + np.where(sites == "north", 1, -1) * X[:, 1] + 0.1 * rng.normal(size=600)
    methods = {"pareto": "pareto", "joint": "joint", "sgd": "sgd", "sklearn": SGDRegressor()}
    how = {"task_train": sites[:400], "task_test": sites[400:], "measure": "squared-error"}
    found = sumfit.stream(X[:400], y[:400], X[400:], y[400:], methods, seeds=1, **how)
    pareto, joint, sgd, _ = (runs[0] for runs in found.runs.values())
    errors = np.square(sumfit.ParetoRegressor().fit(X[:400], y[:400]).predict(X[400:]) - y[400:])
    assert pareto.matrix[-1] == pytest.approx([errors[::2].mean(), errors[1::2].mean()])
    assert pareto.final_loss == pytest.approx(joint.final_loss, rel=0.02)
    assert sgd.forgetting > 3 * pareto.forgetting > 0
    table = pd.DataFrame(X).add_prefix("x").assign(y=y, site=sites)
    table[:400].to_csv("train.csv", index=False)
    table[400:].drop(columns="site").to_csv("test.csv", index=False)
    flags = "--target", "y", "--task-column", "site", "--shared-test", "--seeds", "4,"
    facts = cli.json("stream", "train.csv", "test.csv", *flags, "-o", "r.md", "--plot", "p.png")
    assert facts["methods"]["pareto"]["final_loss"] == pytest.approx(pareto.final_loss)
    assert facts["seeds"] == [4] and "final loss" in Path("r.md").read_text()
    assert "exists" in cli.refusal("stream", "train.csv", "test.csv", *flags, "-o", "r.md")


def test_a_cache_embeds_no_input_twice_and_the_encoder_is_recorded(cli, monkeypatch):
    data, flags = TICKETS / "january.csv", ["--backbone", MINILM, "--cache", "kept.sqlite"]
    cli("embed", data, "-o", "e.npz", *flags)
    expected = cli.json("stream", "e.npz", "e.npz", "--method", "exact", "--seeds", 1)
    monkeypatch.delattr(Encoder, "embed")
    found = cli.json("stream", data, data, "--method", "exact", "--seeds", 1, *flags)
    assert found["encoder"]["name"] == MINILM
    assert (
        found["methods"]["exact"]["runs"][0]["curve"]
        == expected["methods"]["exact"]["runs"][0]["curve"]
    )


def test_on_conflicting_tasks_pmf_cl_comes_near_the_joint_fit(cli):
    found = cli.json("pareto", "study", "--tasks", 4, "--rows", 300, "--plot", "p.png")
    assert [*found] == ["linear", "basis", "multi-class"] and Path("p.png").exists()
    for problem, methods in found.items():
        loss = {title: np.mean(each["losses"]) for title, each in methods.items()}
        assert problem == "multi-class" or loss["PMF-CL"] < min(loss["SGD"], loss["replay"])
        assert loss["PMF-CL"] < (1.2 if problem == "multi-class" else 1.05) * loss["joint"]
        assert methods["replay"]["state_bytes"] <= methods["PMF-CL"]["state_bytes"]
