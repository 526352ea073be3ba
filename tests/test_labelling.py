"""Choosing what to label, finding classes that are lacking, and the accuracy on given inputs."""

import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, features, texts_and_labels
from scipy import sparse

from sumfit import Classifier, Store, SumfitError

KINDS = {
    "embeddings": lambda X: X,
    "sparse": lambda X: sparse.csr_array(np.tile(X, 60)),
    "table": lambda X: (
        pd.DataFrame(X[:, :20] * np.geomspace(1, 1e6, 20)).add_prefix("x").assign(shop="a")
    ),
    "beside columns": lambda X: [{"embedding": row.tolist(), "shop": "a"} for row in X],
}
kinds = pytest.mark.parametrize("given", KINDS.values(), ids=KINDS)


def loop(X, y, labels, step=20):
    model = Classifier()
    for _ in range(labels // step):
        rows = model.worth_labelling(X, step)
        model.partial_fit(X[rows], y[rows])
    return model


def test_the_inputs_worth_labelling_lie_between_classes():
    X, y = blobs(200, classes=2)
    between = (X[y == "c0"].mean(axis=0) + X[y == "c1"].mean(axis=0)) / 2
    model = Classifier(width=100).fit(X[:100], y[:100])
    assert model.worth_labelling(np.vstack([X[100:], between]), 1) == [100]


@kinds
def test_with_nothing_learned_each_kind_of_input_is_picked_and_found(given):
    X, y = blobs(300, classes=6, noise=0.3)
    model = Classifier()
    assert len(set(y[model.worth_labelling(given(X), 6)])) == 6
    groups = model.discover(given(X))
    assert sorted(np.unique(y[group["rows"]]).item() for group in groups) == sorted(set(y))
    assert {group["taken_for"] for group in groups} == {None} and not hasattr(model, "model_")


@pytest.mark.parametrize("jitter", [0, 0.02], ids=["copies", "nearly copies"])
def test_many_of_one_uncertain_input_do_not_fill_the_picks(jitter):
    X, y = blobs(2500, noise=3)
    model = Classifier().fit(X[:200], y[:200])
    tie = X[200:][model.predict_proba(X[200:]).max(axis=1).argmin()]
    flood = tie + jitter * np.random.default_rng(0).normal(size=(300, 80))
    picks = model.worth_labelling(np.vstack([flood, X[200:], flood]), 20)
    assert len(set(picks)) == 20 and np.sum((picks < 300) | (picks >= 2600)) <= 1


@kinds
def test_no_pick_is_a_copy_or_a_learned_row(given):
    X, y = blobs(60)
    model, inputs = Classifier().fit(given(X[:50]), y[:50]), given(np.vstack([X, X]))
    assert sorted(model.worth_labelling(inputs, 99)) == [*range(50, 60)]
    assert not len(model.worth_labelling(given(X[:50]))) and not model.discover(given(X[:50]))
    with pytest.raises(SumfitError, match="count"):
        model.worth_labelling(inputs, 0)


def test_inputs_that_differ_only_in_their_columns_are_picked_and_blank_texts_are_not():
    rows = [{"embedding": np.ones(80).tolist(), "amount": float(n)} for n in range(100)]
    with warnings.catch_warnings(action="error"):
        assert len(Classifier().worth_labelling(rows, 5)) == 5
    assert sorted(Classifier().worth_labelling(["Hello there", " ", "bye now"], 3)) == [0, 2]


def test_memory_is_for_a_block_and_not_for_all_the_inputs():
    model, peaks = Classifier().fit(*blobs(noise=3)), []
    for X in (blobs(rows, seed=1, noise=3)[0] for rows in (6000, 6000, 48_000)):
        tracemalloc.start()
        model.worth_labelling(X)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_the_loop_beats_random_rows_and_knows_that_its_rows_are_hard(data):
    X, y, X_test, y_test = features(data, "banking77")
    pool = np.random.default_rng(0).permutation(len(y))[:2000]
    chosen, random = loop(X[pool], y[pool], 400, 50), Classifier().fit(X[pool[:400]], y[pool[:400]])
    accuracy = random.score(X_test, y_test)
    assert chosen.score(X_test, y_test) > accuracy + 0.03
    assert random.estimate(X_test)["accuracy"] == pytest.approx(accuracy, abs=0.08)
    assert "much harder" in chosen.estimate(X_test)["why_not"]
    sample = np.flatnonzero(np.isin(y_test, chosen.classes_))[::10]
    chosen.calibrate(X_test[sample], y_test[sample])
    assert chosen.estimate(X_test)["accuracy"] == pytest.approx(
        chosen.score(X_test, y_test), abs=0.05
    )


def test_a_tiny_class_does_not_claim_the_rows_of_classes_that_overlap():
    X, y = blobs(9000, 400, classes=4, noise=7)
    rows = np.append(np.flatnonzero(y != "c3")[:300], np.flatnonzero(y == "c3")[:4])
    others = X[-3000:][y[-3000:] != "c3"]
    assert np.mean(Classifier().fit(X[rows], y[rows]).predict(others) == "c3") < 0.03


def test_an_estimate_is_for_the_inputs_given():
    X, y = blobs(4000, classes=10, noise=4)
    model = Classifier().fit(X[:1000], y[:1000])
    hard = 1000 + np.argsort(model.predict_proba(X[1000:]).max(axis=1))[:1000]
    for rows in (slice(1000, None), hard):
        expected = model.score(X[rows], y[rows])
        assert model.estimate(X[rows])["accuracy"] == pytest.approx(expected, abs=0.08)
    assert expected < model.estimate()["accuracy"] - 0.15


@pytest.mark.parametrize(
    ("model", "learned", "inputs", "why"),
    [
        (Classifier(), blobs(), blobs(99, seed=1), "at least 100 inputs"),
        (Classifier(), blobs(), blobs(), "has learned 100%"),
        (Classifier(), blobs(), blobs(classes=7), "unlike those"),
        (Classifier(), blobs(60, classes=40), blobs(seed=1, classes=40), "one row or none"),
        (Classifier(memory="wide", width=99), blobs(), blobs(seed=1), "Calibrate on"),
    ],
)
def test_an_estimate_that_would_mislead_is_withheld(model, learned, inputs, why):
    found = model.fit(*learned).estimate(inputs[0])
    assert found["accuracy"] is None and why in found["why_not"]


@pytest.mark.parametrize("memory", ["exact", "compact", "wide"])
def test_hidden_classes_are_found_largest_first(memory):
    X, y = blobs(2000, classes=10, noise=0.6)
    known = ~np.isin(y, ["c8", "c9"])
    model = Classifier(memory=memory, width=80).fit(X[:500][known[:500]], y[:500][known[:500]])
    pool = 500 + np.flatnonzero((y[500:] != "c8") | (np.arange(1500) < 400))
    first, second, *_ = model.discover(X[pool])
    for group, label in [(first, "c9"), (second, "c8")]:
        assert set(y[pool][group["rows"]]) == {label}
        assert len(group["rows"]) > 0.9 * np.sum(y[pool] == label)
    members = X[pool][first["rows"]]
    cosines = members @ members.mean(axis=0) / np.linalg.norm(members, axis=1)
    assert np.corrcoef(cosines, np.arange(len(cosines)))[0, 1] < -0.9
    assert first["taken_for"] in model.classes_ and len(model.discover(X[pool], 1)) == 1


def test_hidden_intents_are_found_among_real_queries(data):
    X, y, X_test, y_test = features(data, "banking77")
    rng = np.random.default_rng(0)
    hidden, pool = rng.choice(np.unique(y), 5, replace=False), rng.permutation(len(y_test))[:2000]
    groups = Classifier().fit(X[~np.isin(y, hidden)], y[~np.isin(y, hidden)]).discover(X_test[pool])
    shares = [[np.mean(y_test[pool][g["rows"]] == label) for g in groups] for label in hidden]
    assert np.sum(np.max(shares, axis=1) > 0.5) >= 3


def test_a_stream_that_does_not_exist_chooses_and_is_not_created(address):
    store, X = Store(address), blobs()[0]
    assert np.array_equal(store["new"].worth_labelling(X), Classifier().worth_labelling(X))
    assert store["new"].discover(X) == Classifier().discover(X) and not list(store)


def test_the_commands_start_from_an_unlabelled_file(cli, tickets):
    texts, labels = texts_and_labels(tickets / "january.csv", tickets / "february.csv")
    pd.DataFrame({"id": range(len(texts)), "text": texts}).to_csv("inbox.csv", index=False)
    first = cli.run("predict", "m", "-i", "inbox.csv", "--worth-labelling", 12, "-o", "next.csv")
    assert "no model m yet" in first.err and not Path("m").exists()
    picks = pd.read_csv("next.csv")["id"].tolist()
    assert picks == Classifier().worth_labelling(texts, 12).tolist()
    assert cli("predict", "m", "-i", "inbox.csv", "--worth-labelling", 12).count("\n") == 12

    known = [row for row, label in enumerate(labels) if label != "app_bug"][::2]
    model = (
        Classifier().fit([texts[row] for row in known], [labels[row] for row in known]).save("m")
    )
    found = cli.json("predict", "m", "-i", "inbox.csv", "--worth-labelling", 5)["predictions"]
    assert [p["input"] for p in found] == [texts[row] for row in model.worth_labelling(texts, 5)]
    groups = cli.json("discover", "m", "inbox.csv")["groups"]
    assert [group["rows"] for group in groups] == [g["rows"] for g in model.discover(texts)]
    assert np.mean([labels[row] == "app_bug" for row in groups[0]["rows"]]) > 0.7
    assert groups[0]["examples"][0] in cli("discover", "m", "inbox.csv")
    assert cli.json("estimate", "m", "inbox.csv") == model.estimate(texts)
