"""Confidence, prediction sets, abstention, priors and several labels to a row."""

import json
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import blobs, features, random_batches, reloaded, saved
from scipy.stats import zscore
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

import sumfit
from sumfit import Classifier, SumfitError
from sumfit.operations.reports import info
from sumfit.readouts.wide import lightest_penalty

memories = pytest.mark.parametrize("memory", ["exact", "compact"])


def calibration_error(model, X, y):
    confidence = model.predict_proba(X).max(axis=1)
    gaps = confidence - (model.predict(X) == y)
    return np.abs(np.bincount(np.minimum(confidence * 15, 14).astype(int), gaps)).sum() / len(y)


@memories
def test_confidence_and_scope_on_real_queries(data, memory):
    X, y, X_test, y_test = features(data, "clinc150")
    model = Classifier(memory=memory).fit(X, y)
    assert calibration_error(model, X_test, y_test) < 0.07
    strangers = np.load(data / "features" / "clinc150-minilm.npz")["X_oos"]
    scores = model.out_of_scope(np.vstack([X_test, strangers]))
    assert roc_auc_score(np.arange(len(scores)) >= len(X_test), scores) > 0.96
    assert calibration_error(Classifier(memory=memory).fit(X[::20], y[::20]), X_test, y_test) < 0.12


@pytest.mark.parametrize(("memory", "dim"), [("exact", 80), ("compact", 80), ("exact", 12)])
def test_calibration_keeps_its_promises_through_new_classes_and_reloads(memory, dim):
    X, y = blobs(9000, dim, classes=10, noise=3.5 if dim > 64 else 1.5)
    late, sample, fresh = y[:1000] == "c9", slice(1000, 5000), slice(5000, None)
    model = Classifier(width=300, memory=memory).fit(X[:1000][~late], y[:1000][~late])
    known = y[sample] != "c9"
    digest = model.digest()
    assert model.calibrate(X[sample][known], y[sample][known]).digest() == digest
    model = reloaded(model.partial_fit(X[:1000][late], y[:1000][late]))
    assert calibration_error(model, X[fresh], y[fresh]) < 0.04
    sets = model.predict_sets(X[fresh], 0.97)
    assert np.mean([label in labels for label, labels in zip(y[fresh], sets, strict=True)]) > 0.95
    assert np.mean([len(labels) for labels in sets]) < 5
    assert np.mean(
        [label is None for label in model.predict(X[fresh], abstain=0.1)]
    ) == pytest.approx(0.1, abs=0.04)


@pytest.mark.parametrize(("memory", "dim"), [("exact", 80), ("compact", 80), ("exact", 12)])
def test_strangers_are_abstained_on(memory, dim):
    X, y = blobs(600, dim, noise=0.5)
    model = Classifier(width=300, memory=memory).fit(X[:300], y[:300]).calibrate(X[300:])
    assert set(model.predict(blobs(100, dim, classes=7)[0], abstain=0.05)) == {None}


def test_what_cannot_be_promised_is_refused():
    X, y = blobs(200)
    with pytest.raises(NotFittedError):
        Classifier().predict(X, abstain=0.05)
    model = Classifier(width=100).fit(X[:100], y[:100])
    for call, why in [
        (lambda: model.predict_sets(X), "calibrate first"),
        (lambda: model.calibrate(X, y), "has learned 100 of these"),
        (lambda: model.calibrate(X[100:110]), "at least 20"),
        (lambda: model.calibrate(X[100:], ["new"] * 100), "no class 'new'"),
        (lambda: model.calibrate(X[100:]).predict_sets(X), "labelled sample"),
        (lambda: model.predict(X, abstain=0.001), "1,000 or more"),
        (lambda: model.predict(X, abstain=5), "between 0 and 1"),
        (lambda: model.set_prior({"c0": 0}), "positive"),
        (lambda: model.set_prior({"c7": 1}), "lacks"),
    ]:
        with pytest.raises(SumfitError, match=why):
            call()


@memories
def test_a_prior_multiplies_the_probabilities(memory):
    X, y = blobs(300, classes=3, noise=5)
    y[:100] = "c0"
    model = Classifier(width=100, memory=memory).fit(X, y)
    X = X[np.argsort(model.out_of_scope(X))[:200]]  # since those that it doubts are evened out
    default = model.predict_proba(X)
    plain, counts = model.set_prior("balanced").predict_proba(X), model.class_count_
    for prior, weights in [
        ("observed", model.class_count_),
        ({"c0": 1, "c1": 3, "c2": 5}, [1, 3, 5]),
        ("balanced", 1),
        ("tempered", np.maximum(counts, np.median(counts)) ** 0.7),
    ]:
        expected = plain * weights / (plain * weights).sum(axis=1, keepdims=True)
        assert np.allclose(reloaded(model.set_prior(prior)).predict_proba(X), expected)
    assert np.array_equal(model.predict_proba(X), default)


def test_a_weight_for_one_class_multiplies_its_odds():
    X, y = blobs(300, classes=3, noise=5)
    y[:200] = "c0"
    model = Classifier().fit(X, y)
    for label, place in [("c0", 0), ("c2", 2)]:
        before = model.set_prior("tempered").decision_function(X[:20])
        after = reloaded(model.set_prior({label: 20})).decision_function(X[:20])
        assert np.allclose(np.median(after - before, axis=0)[[place, 1]] @ [1, -1], np.log(20))


def test_a_weight_of_one_changes_nothing_under_fading_tasks():
    X, y = blobs(300, classes=3, noise=5)
    model = Classifier(half_life=1).fit(X, y, task=y.tolist())
    assert np.allclose(model.predict_proba(X), model.set_prior({"c0": 1}).predict_proba(X))


def test_a_long_tail_is_answered_with_the_confidence_that_it_deserves(data):
    X, y, X_test, y_test = features(data, "clinc150")
    own = np.unique(y, return_inverse=True)[1]
    rng, shares = np.random.default_rng(0), 1 / (1 + np.arange(150) / 2)
    rows = np.unique([*np.flatnonzero(rng.random(len(y)) < shares[own]), *np.unique(y, True)[1]])
    tested = rng.random(len(y_test)) < 3 * shares[np.unique(y_test, return_inverse=True)[1]]
    for memory in ("exact", "wide"):
        model = Classifier(memory=memory).fit(X[rows], y[rows])
        assert calibration_error(model, X_test[tested], y_test[tested]) < 0.05


@memories
def test_very_many_overlapping_classes_are_not_taken_for_chance(memory):
    with warnings.catch_warnings(action="error"):
        model = Classifier(memory=memory).fit(*blobs(12_000, 128, classes=2000, noise=1.7))
    X, y = blobs(1000, 128, classes=2000, seed=1, noise=1.7)
    assert 0.7 < model.score(X, y) < 0.97 and calibration_error(model, X, y) < 0.1


def tagged(rows, dim):
    rng = np.random.default_rng(0)
    present = rng.random((rows, 4)) < 0.3
    X = present @ rng.normal(size=(4, dim)) + 0.3 * rng.normal(size=(rows, dim))
    return X, [[f"t{n}" for n in np.flatnonzero(row)] for row in present], present


@pytest.mark.parametrize("dim", [20, 80])
def test_several_labels_keep_the_laws(dim):
    X, y, _ = tagged(400, dim)
    joint, model = Classifier(width=150).fit(X[:300], y[:300]), Classifier(width=150)
    for rows in random_batches(400, np.random.default_rng(2)):
        model = reloaded(model.partial_fit(X[rows], [set(y[row]) for row in rows]))
    assert saved(model.forget(X[300:], y[300:])) == saved(joint)
    assert joint.score(X[300:], y[300:]) > 0.95
    both, none = (next(r for r, labels in enumerate(y) if len(labels) == n) for n in (2, 0))
    for row, labels in [(both, y[both][:1]), (both, []), (none, ["t0"])]:
        with pytest.raises(SumfitError, match="Cannot forget row 0"):
            model.forget(X[[row]], [labels])


def test_several_labels_are_ridge_with_earlier_rows_as_negatives():
    X, y, present = tagged(300, 80)
    early = [[label for label in labels if label != "t3"] for labels in y[:100]]
    present[:100, 3] = False
    model = Classifier(width=150).fit(X[:100], early).partial_fit(X[100:], y[100:])
    h = model.model_.sums.expansion(X).astype(float)
    lightest = lightest_penalty((h**2).sum(), model.model_.sums.tally)
    ridges = [Ridge(lightest * 4**step).fit(h, present).predict(h) for step in range(4)]
    logits = zscore(model.decision_function(X))
    assert any(np.allclose(logits, zscore(estimates), atol=1e-3) for estimates in ridges)
    with pytest.raises(SumfitError, match="Only wide memory"):
        Classifier(memory="compact").fit(X, y)
    with pytest.raises(SumfitError, match="matrix of 0 and 1"):
        Classifier().fit(X, present.astype(int).tolist())
    with pytest.raises(SumfitError, match="one label is needed"):
        Classifier(width=80).fit(*blobs()).partial_fit(X, y)


def test_a_label_that_comes_late_is_found_and_a_random_one_is_not():
    X, y, present = tagged(3000, 80)
    random = np.random.default_rng(1).random(len(y)) < 0.1
    y = [
        [k for k in own if k != "t3" or n >= 1600] + ["t4"] * int(random[n])
        for n, own in enumerate(y)
    ]
    model = Classifier(width=150).fit(X[:2000], y[:2000])
    given = model.decision_function(X[2000:]) > 0
    assert [set(own) for own in model.predict(X[2000:])] == [set(model.classes_[g]) for g in given]
    assert given[present[2000:, 3], 3].mean() > 0.6
    assert given[~present[2000:, 3], 3].mean() < 0.02
    assert given[:, 4].mean() < 0.01


@pytest.mark.parametrize("form", ["exact", "wide", "embeddings"])
def test_a_rare_label_among_several_is_as_likely_as_it_was_in_the_rows(form, tmp_path):
    rng = np.random.default_rng(0)
    on, X = rng.random(20_000) < 0.03, rng.normal(size=(20_000, 20))
    rare = rng.random(20_000) < 0.01 + 0.29 * on
    y = [["high"] * int(a) + ["rare"] * int(b) for a, b in zip(X[:, 0] > 0, rare, strict=True)]
    if form == "embeddings":
        X[:, 1:8] += 3 * on[:, None]
        model = Classifier(budget="256KiB", columns="embeddings").fit(X, y)
    else:
        X = np.column_stack([X[:, 0], on])
        model = Classifier(budget="256KiB", memory=form).fit(X, y)
    chances = model.predict_proba(X)
    assert 0.15 < chances[on, 1].mean() < 0.5 and 0.003 < chances[~on, 1].mean() < 0.025
    assert ((chances[:, 0] > 0.5) == (X[:, 0] > 0)).mean() > 0.9
    model.export(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    exported = session.run(None, {"embeddings": X[:500].astype(np.float32)})[0]
    assert np.abs(exported - chances[:500]).mean() < 1e-4
    thresholds = json.loads(session.get_modelmeta().custom_metadata_map["thresholds"])
    assert np.array_equal(chances > thresholds, model.decision_function(X) > 0)


def test_several_labels_choose_wide_memory():
    X, y, _ = tagged(200, 80)
    model = Classifier(budget="64KiB").fit(X[:50], y[:50]).partial_fit(X[50:100], y[50:100])
    model.merge(Classifier(budget="64KiB", memory="wide").fit(X[100:], y[100:]))
    assert reloaded(model).memory == "wide"
    assert saved(Classifier(budget="64KiB").merge(model)) == saved(model)


def test_several_labels_on_real_queries(cli, data):
    lines = (data / "nlupp" / "train.jsonl").read_text().splitlines(keepends=True)
    for part in range(2):
        Path(f"{part}.jsonl").write_text("".join(lines[part::2]))
        cli("learn", "m", f"{part}.jsonl")
    found = cli.json("evaluate", "m", data / "nlupp" / "test.jsonl", "--fail-under", 0.8)
    assert found["micro_f1"] > 0.8
    assert "pin" in cli.json("predict", "m", "I need a new pin")["predictions"][0]["labels"]


def coverage(model, X, y):
    return np.mean([own in found for own, found in zip(y, model.predict_sets(X), strict=True)])


@memories
def test_calibration_is_dropped_once_it_no_longer_holds(memory):
    X, y = blobs(12_000, classes=100, noise=3)
    number, part = np.array([int(label[1:]) for label in y]), np.arange(len(y)) % 3

    def rows(classes, which):
        return X[(number < classes) & (part == which)], y[(number < classes) & (part == which)]

    model = Classifier(width=300, memory=memory).fit(*rows(10, 0)).calibrate(*rows(10, 1))
    with pytest.warns(UserWarning, match="will hold the new classes"):
        model.partial_fit(X[number == 10][:1], ["c10"])
    model = reloaded(model.rename_label("c0", "first")).rename_label("first", "c0")
    assert coverage(model, *rows(11, 2)) > 0.92
    with pytest.warns(UserWarning, match="changed too much"):
        model.partial_fit(X[(number > 9) & (part == 0)], y[(number > 9) & (part == 0)])
    for call in [lambda m: m.predict_sets(X), lambda m: m.predict(X, precision=0.9)]:
        with pytest.raises(SumfitError, match="again after the model has changed"):
            call(reloaded(model))
    assert coverage(model.calibrate(*rows(100, 1)), *rows(100, 2)) > 0.93


@pytest.mark.parametrize(
    "change",
    [
        lambda model, X, y: model.forget(X[:50], y[:50]),
        lambda model, X, y: model.partial_fit(X[200:], y[200:]),
        lambda model, X, y: model.merge_labels(["c0", "c1", "c2"], "c0"),
        lambda model, X, y: [model.partial_fit(X[[n]], [f"new{n}"]) for n in range(2)],
        lambda model, X, y: model.shrink("16KiB"),
    ],
    ids=["half the rows go", "many rows come", "classes merge", "classes come singly", "shrink"],
)
def test_any_large_change_drops_the_calibration(change):
    X, y = blobs(600)
    model = Classifier(width=200).fit(X[:100], y[:100]).calibrate(X[100:200], y[100:200])
    with pytest.warns(UserWarning, match="changed too much"):
        change(model, X, y)
    assert info(model.model_)["calibration_rows"] == 0


@memories
def test_learned_rows_are_refused_for_calibration_at_any_size(memory):
    X, y = blobs(3000)
    with pytest.raises(SumfitError, match="has learned 1,000 of these"):
        Classifier(budget="64KiB", memory=memory).fit(X, y).calibrate(X[:1000])


def test_a_multilabel_calibration_of_format_1_abstains_as_it_did():
    path = Path(__file__).parent / "saved" / "1" / "multilabel_calibrated.sumfit"
    expected = json.loads(path.with_suffix(".json").read_text())["out_of_scope"]
    X = np.cos(np.outer(np.arange(1, 13), np.arange(10)))
    assert np.allclose(reloaded(sumfit.load(path)).out_of_scope(X), expected, atol=1e-5)
