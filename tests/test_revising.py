"""Corrections and label changes, in Python and on the command line."""

import csv
from pathlib import Path

import numpy as np
import pytest
from helpers import blobs, reloaded, saved
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_iris

import sumfit
from sumfit import Classifier, SumfitError

forms = pytest.mark.parametrize(("memory", "dim"), [("exact", 80), ("compact", 80), ("exact", 12)])


@forms
def test_corrections_hold_and_move_inputs_alike(memory, dim):
    X, y = blobs(1500, dim, classes=10, noise=3 if dim > 64 else 1.2)
    model = Classifier(width=1000, memory=memory).fit(X[:500], y[:500])
    wrong = 500 + np.flatnonzero(model.predict(X[500:]) != y[500:])[:4]
    model = reloaded(model.correct(X[wrong], y[wrong]))
    nearby = X[wrong] + 0.02 * np.random.default_rng(0).normal(size=(4, dim))
    assert model.score(X[wrong], y[wrong]) == model.score(nearby, y[wrong]) == 1


@given(st.integers(0, 2**32), st.sampled_from([12, 80]), st.sampled_from([20, 1160, 2330]))
def test_undoing_corrections_restores_the_file(seed, dim, rows):
    """1,165 and 2,330 rows are the last before the Gram's entries are given another bit."""
    X, y = blobs(rows + 3, dim, seed=seed)
    model = Classifier(budget="256KiB").fit(X[3:], y[3:])
    before, labels = saved(model), np.where(y[:3] == "c0", "c1", "c0")
    model.correct(X[:3], y[:3]).correct(X[:3], labels)
    assert model.score(X[:3], labels) == 1
    assert saved(reloaded(model).undo_correction(X[:3], labels)) == before
    assert saved(model.undo_correction(X[:3], labels)) == before
    with pytest.raises(SumfitError, match="no record"):
        model.undo_correction(X[:3], labels)


def test_corrections_that_cannot_be_made_or_undone():
    X, y = blobs()
    with pytest.raises(SumfitError, match="two labels"):
        Classifier(width=99).fit(X, y).correct(X[[0, 0]], ["c0", "c1"])
    with pytest.raises(SumfitError, match="cannot undo"):
        Classifier(memory="compact").fit(X, y).correct(X[:1], ["c0"]).undo_correction(X[:1], ["c0"])


@pytest.mark.parametrize("dim", [12, 80])
def test_renaming_and_merging_labels_equal_having_learned_them_so(dim):
    X, y = blobs(dim=dim)
    model = Classifier(width=99).fit(X, y).rename_label("c0", "z").merge_labels(["c1", "c2"], "c3")
    renamed = [{"c0": "z", "c1": "c3", "c2": "c3"}.get(label, label) for label in y]
    assert saved(model) == saved(Classifier(width=99).fit(X, renamed))
    with pytest.raises(SumfitError, match="merge them"):
        model.rename_label("z", "c3")


def test_compact_memory_merges_and_erases_labels():
    X, y = blobs()
    model, kept = Classifier(memory="compact").fit(X, y).retire_label("c0"), y != "c0"
    assert saved(model) == saved(Classifier(memory="compact").fit(X[kept], y[kept]))
    assert set(model.merge_labels(["c1", "c2"], "both").predict(X[np.isin(y, ["c1", "c2"])])) == {
        "both"
    }


def test_in_wide_memory_a_retired_label_is_hidden_until_it_is_forgotten_or_learned_again():
    X, y = blobs()
    own = y == "c0"
    with pytest.warns(UserWarning, match="not erasure"):
        model = reloaded(Classifier(memory="wide", width=99).fit(X, y).retire_label("c0"))
    assert "c0" not in {*model.classes_, *model.partial_fit(X[~own], y[~own]).predict(X)}
    assert "c0" in reloaded(model).partial_fit(X[own], y[own]).classes_
    model.forget(X, y)
    assert saved(model) == saved(Classifier(memory="wide", width=99).fit(X[~own], y[~own]))


def test_labels_that_differ_only_in_case_are_pointed_out():
    with pytest.warns(UserWarning, match="'Card lost', 'card_lost'"):
        Classifier().fit([[0]], ["Card lost"]).partial_fit([[1]], ["card_lost"])


@pytest.fixture
def model(cli, tickets):
    cli("learn", "m", tickets / "january.csv", tickets / "february.csv", "--budget", "512KiB")
    return "m"


def test_correcting_and_relabelling_on_the_command_line(cli, model):
    text, before = "Where is my invoice?", Path(model).read_bytes()
    cli("correct", model, text, "delivery")
    assert cli.json("predict", model, text)["predictions"][0]["label"] == "delivery"
    cli("correct", model, text, "delivery", "--undo")
    assert Path(model).read_bytes() == before
    assert "--new-label" in cli.refusal("correct", model, text, "delivry")
    assert "differ only" in cli.refusal("labels", "rename", model, "login", "Refund")
    cli("labels", "rename", model, "login", "account")
    cli("labels", "merge", model, "refund", "billing", "--into", "money")
    assert "Erased" in cli("labels", "retire", model, "app_bug")
    cli("labels", "prior", model, "money=3", "account=1")
    assert cli.json("labels", "list", model) == {
        "classes": {"account": 8, "cancel_plan": 8, "delivery": 8, "money": 16},
        "retired": [],
    }
    assert "given prior" in cli("info", model)


def test_predictions_as_csv_keep_the_columns_and_run_no_formula(cli, model):
    sumfit.load(model).rename_label("login", "=LOGIN()").save(model)
    rows = [
        ["007", "-1.5", "I forgot my password", "=1+1"],
        ["@x", "+a", "-where is my order", ""],
    ]
    with Path("in.csv").open("w") as file:
        csv.writer(file, delimiter=";").writerows([["id", "=n", "Text", "predicted"], *rows])
    cli("predict", model, "-i", "in.csv", "-o", "out.csv", "--top", 2)
    header, first, second = csv.reader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert header[:6] == ["id", "'=n", "Text", "predicted", "new_predicted", "new_confidence"]
    assert first[:5] == ["007", "-1.5", "I forgot my password", "'=1+1", "'=LOGIN()"]
    assert second[:5] == ["'@x", "'+a", "'-where is my order", "", "delivery"]
    assert "Name a new" in cli.refusal("predict", model, "-i", "in.csv", "-o", "in.csv")


def test_calibrating_abstaining_and_evaluating_on_the_command_line(cli, model, tickets):
    header, *rows = (tickets / "held_out.csv").read_text().splitlines(keepends=True)
    Path("sample.csv").write_text(header + "".join(rows * 2))
    cli("calibrate", model, "sample.csv")
    Path("new.txt").write_text("I lost my password, again\n\nBoil the pasta, then drain\n" * 2)
    found = cli.json("predict", model, "-i", "new.txt", "--abstain", 0.1, "--coverage", 0.9)
    assert [p["label"] for p in found["predictions"]] == ["login", None] * 2
    assert "login" in found["predictions"][0]["set"]
    worth = cli.json("predict", model, "-i", "new.txt", "--worth-labelling", 3)["predictions"]
    assert [p["input"][:4] for p in worth] == ["Boil", "I lo"]

    Path("test.csv").write_text("text,topic\nI lost my password,login\nReset my password,refund\n")
    report = cli.json("evaluate", model, "test.csv", "--plot", "r.png", "--fail-under", 0.5)
    assert report["classes"]["login"] == {"rows": 1, "precision": 0.5, "recall": 1, "f1": 2 / 3}
    assert report["confused"] == [{"label": "refund", "predicted": "login", "rows": 1}]
    assert "under 0.6" in cli.refusal("evaluate", model, "test.csv", "--fail-under", 0.6)


def test_several_labels_from_a_separator_or_lists(cli):
    Path("a.csv").write_text("x,tags\n1,a; b\n2,\n3,b\n")
    Path("b.csv").write_text("x,tags\n1,\"['b', 'a']\"\n2,[]\n3,b\n")
    cli("learn", "a", "a.csv", "--label-separator", ";")
    cli("learn", "b", "b.csv")
    assert cli.json("info", "a")["digest"] == cli.json("info", "b")["digest"]
    assert cli.json("learn", "a", "a.csv", "--force")["classes"] == {"a": 2, "b": 4}


def test_corrections_that_fight_are_refused_rather_than_escalated():
    X, y = load_iris(return_X_y=True)
    model = Classifier().fit(X[::2], y[::2])
    in_a_line = X[83] + np.outer([-1, 0, 1], [0.01] * 4)  # which no flat boundary can label so
    with pytest.raises(SumfitError, match="conflicts"):
        model.correct(in_a_line, [1, 2, 1])
    assert model.class_count_.tolist() == [25, 25, 25]
