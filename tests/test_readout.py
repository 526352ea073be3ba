"""The readout of exact and compact memory, and how it tunes and tests itself."""

import warnings

import numpy as np
import pytest
from helpers import blobs, reloaded
from scipy.special import softmax
from sklearn.linear_model import LogisticRegressionCV

from sumfit import Classifier
from sumfit.model.answers import readout_of
from sumfit.readouts.tuning import PseudoSamples, SharedCovariance, distance_shrinkage, tune
from sumfit.storage.migrations import FORMER_SOLVERS
from sumfit.sums.scatter import Scatter, leading_directions

memories = pytest.mark.parametrize("memory", ["exact", "compact"])


def distances(offsets, covariance):
    return (offsets @ np.linalg.inv(covariance) * offsets).sum(axis=-1)


def covariance_of(pooled, classes, ridge):
    scatter = sum(own.factor.T.astype(float) @ own.factor for own in classes) / pooled.freedom
    return scatter + (pooled.rest + ridge * pooled.average) * np.eye(len(scatter))


@pytest.mark.parametrize(("rows", "width"), [(36, 80), (360, 80), (360, 20), (36, 2)])
def test_scores_follow_their_formula(rows, width):
    X, y = blobs(rows, classes=9, noise=3)
    model = Classifier(width=width).fit(X, y)
    summary, readout, size = model.model_.sums, readout_of(model.model_), rows // 9
    classes = [record.scatter for record in summary.classes.values()]
    pooled = SharedCovariance.of(classes, False)
    own_scatter = (1 - 3 / 9) ** 3 * min(size - 1, width) / 64
    shared = covariance_of(pooled, classes, tune(pooled, classes, own_scatter)[0])
    means, shrink = np.array([own.mean for own in classes]), distance_shrinkage(np.array(size))
    centre, share = means.mean(axis=0), (1 - 3 / 9) ** 3 / (size + 5)
    total = pooled.variances + ((means - centre) @ pooled.axes.T).var(axis=0)
    typical = pooled.average + means.var(axis=0).mean()
    damp = pooled.axes.T * (total / (total + 0.45 * typical)) @ pooled.axes
    own = [shared + 0.55 * share * damp @ c.leading.T @ c.leading @ damp for c in classes]
    volumes = np.linalg.slogdet(own)[1] - np.linalg.slogdet(shared)[1]
    reach, fresh = distances(means - centre, shared).mean(), blobs(20, classes=9, seed=1)[0]
    for row, found in zip(summary.expansion(fresh), model.decision_function(fresh), strict=True):
        offsets = centre + 0.9 ** (size / 64) * (row - centre) - means
        scores = -(shrink * np.array(list(map(distances, offsets, own))) + volumes) / reach
        best = np.argsort(-scores)[:3]
        leading, weights = [classes[c].leading[:32] for c in best], softmax(5 * scores[best])
        local = shared + 2.5 * share * sum(
            a * f.T @ f for a, f in zip(weights, leading, strict=True)
        )
        second = 0.35 * scores[best] - 0.65 * shrink * distances(offsets[best], local) / reach
        scores[best] = second + scores.max() - second.max()
        assert np.allclose(found / readout.sharpness, scores, atol=1e-3)


@pytest.mark.parametrize("rows", [4, 60])
def test_leaving_a_pseudo_sample_out_is_the_same_as_solving_without_it(rows):
    rng, classes = np.random.default_rng(0), []
    for _ in range(3):
        x = rng.normal(size=(rows, 30)) + rng.normal(size=30)
        _, strengths, axes = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)
        factor = (strengths[:, None] * axes)[: rows - 1].astype(np.float32)
        classes.append(Scatter.of(rows, x.mean(axis=0), factor, factor, (strengths**2).sum()))
    pooled = SharedCovariance.of(classes, False)
    samples, shared = PseudoSamples.of(pooled, classes), covariance_of(pooled, classes, 0.5)
    _, scores = samples.leave_one_out_scores(0.5)
    offsets = samples.parts[0] @ pooled.axes
    for offset, owner, found in list(zip(offsets, samples.owners, scores.T, strict=True))[::9]:
        means = np.array([own.mean for own in classes])
        x, counts = means[owner] + offset, np.full(3, rows)
        without = shared - rows / (rows - 1) * np.outer(offset, offset) / pooled.freedom
        means[owner] -= offset / (rows - 1)
        counts[owner] -= 1
        expected = -distances(x - means, without) * distance_shrinkage(counts)
        assert np.allclose(found, expected - expected[owner], rtol=2e-3, atol=2e-2)


def test_a_long_factor_gives_nearly_its_strongest_directions():
    X, y = blobs(600, 200, classes=1)
    scatter = Classifier().fit(X / np.arange(1, 201) ** 0.5, y).model_.sums.classes["c0"].scatter
    best = np.linalg.svd(scatter.factor, compute_uv=False)[:64]
    found = np.linalg.norm(leading_directions(scatter.factor), axis=1)
    assert np.allclose(found[:32], best[:32], rtol=0.02)
    assert (found**2).sum() > 0.98 * (best**2).sum()


@pytest.mark.parametrize("memory", ["exact", "compact", "wide"])
@pytest.mark.parametrize("rows", [200, 3000])
def test_random_labels_are_pointed_out_and_get_no_confidence(memory, rows):
    X, y = blobs(rows, 100)[0], np.random.default_rng(5).integers(2, size=rows)
    with pytest.warns(UserWarning, match="no better than chance"):
        model = Classifier(memory=memory).fit(X, y)
    assert model.predict_proba(blobs(500, 100, seed=1)[0]).max(axis=1).mean() < 0.58


@memories
@pytest.mark.parametrize(("classes", "rows", "noise"), [(2, 400, 8), (6, 600, 5), (40, 1200, 3)])
def test_the_estimate_and_the_confidence_match_new_rows(memory, classes, rows, noise):
    with warnings.catch_warnings(action="error"):
        model = Classifier(memory=memory).fit(*blobs(rows, 100, classes, noise=noise))
    X, y = blobs(3000, 100, classes, seed=1, noise=noise)
    accuracy = model.score(X, y)
    assert 0.5 < accuracy < 0.9
    assert reloaded(model).estimate()["accuracy"] == pytest.approx(accuracy, abs=0.07)
    assert model.predict_proba(X).max(axis=1).mean() == pytest.approx(accuracy, abs=0.08)


@pytest.mark.parametrize("fall", [0, 1], ids=["even noise", "a few noisy directions"])
def test_the_ridge_suits_the_data(fall):
    rng = np.random.default_rng(0)
    y = np.arange(3400) % 2
    X = rng.normal(size=(len(y), 200)) * (1 + 20 * fall * (np.arange(200) < 10)) + y[:, None] / 6
    rival = LogisticRegressionCV(Cs=5, cv=3).fit(X[:400], y[:400]).score(X[400:], y[400:])
    assert Classifier().fit(X[:400], y[:400]).score(X[400:], y[400:]) > rival - 0.02


def test_a_rare_class_costs_little_accuracy_and_does_not_hide_random_labels():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(15_000, 100)), rng.random(15_000) < 0.05
    with pytest.warns(UserWarning, match="no better than chance"):
        Classifier().fit(X[:2000], y[:2000])
    X[:, 0] += 1.5 * y
    model = Classifier().fit(X[:5000], y[:5000])
    assert not model.estimate()["like_chance"]
    assert model.score(X[5000:], y[5000:]) > 0.94


def test_copies_are_no_further_evidence():
    (X, y), fresh = blobs(60, noise=5), blobs(500, seed=1, noise=5)[0]
    once = Classifier().fit(X, y)
    often = Classifier().fit(np.tile(X, (20, 1)), np.tile(y, 20))
    assert np.abs(often.predict_proba(fresh) - once.predict_proba(fresh)).mean() < 0.02
    assert "copies" in often.estimate()["why_not"]


@memories
def test_a_flood_of_one_input_leaves_its_class_the_others(memory):
    (X, y), (fresh, truth) = blobs(600, 100, 12, noise=2), blobs(1200, 100, 12, seed=1, noise=2)
    rows = np.append(np.arange(600), np.zeros(3000, int))
    plain, flooded = (Classifier(memory=memory).fit(X[k], y[k]) for k in (slice(None), rows))
    own = truth == y[0]
    assert flooded.predict(X[:1]) == y[0]
    assert flooded.score(fresh[own], truth[own]) > plain.score(fresh[own], truth[own]) - 0.1
    assert flooded.score(fresh, truth) > plain.score(fresh, truth) - 0.02


def test_ambiguous_labels_get_no_wide_leads():
    """Each input's label is one of four that look alike, at random."""
    (X, y), rng = blobs(6000, 100, 50, noise=1.5), np.random.default_rng(0)
    y = np.char.add(y, rng.choice(list("abcd"), len(y)))
    model = Classifier().fit(X[:4000], y[:4000])
    assert model.predict_proba(X[4000:]).max(axis=1).mean() == pytest.approx(0.25, abs=0.12)


@pytest.mark.parametrize(
    ("classes", "rows", "noise", "copies"),
    [(2, 400, 8, 1), (2, 400, 8, 10), (2, 3000, 8, 1), (6, 600, 5, 1), (6, 600, 5, 10)],
)
def test_wide_memory_tunes_itself(classes, rows, noise, copies):
    (X, y), (fresh, truth) = (
        blobs(rows, 100, classes, 0, noise),
        blobs(3000, 100, classes, 1, noise),
    )
    model = Classifier(memory="wide", width=1000).fit(np.tile(X, (copies, 1)), np.tile(y, copies))
    fixed = FORMER_SOLVERS["untuned"]([model.model_.sums], np.ones(1), False, None, None)
    untuned = fixed.read(fresh, np.arange(classes)).logits
    accuracy = model.score(fresh, truth)
    assert accuracy > (model.classes_[untuned.argmax(axis=1)] == truth).mean() + 0.03
    assert model.predict_proba(fresh).max(axis=1).mean() == pytest.approx(accuracy, abs=0.08)
    assert not model.estimate()["like_chance"]


def test_several_labels_get_the_probabilities_that_they_deserve():
    rng = np.random.default_rng(0)
    present = rng.random((5000, 3)) < [0.5, 0.3, 0.4]
    X = rng.normal(size=(5000, 100)) + present * [0, 0.15, 1] @ rng.normal(size=(3, 100))
    model = Classifier(width=1000).fit(
        X[:2000], [np.flatnonzero(p).tolist() for p in present[:2000]]
    )
    chances = model.predict_proba(X[2000:])
    right = ((chances > 0.5) == present[2000:]).mean(axis=0)
    assert np.allclose(np.maximum(chances, 1 - chances).mean(axis=0), right, atol=0.06)
    assert right[2] > 0.99


def test_names_do_not_change_the_probabilities():
    X, y = blobs(noise=4)
    model = Classifier(width=30).fit(X, y)
    before = model.predict_proba(X)
    after = model.rename_label("c0", "last").predict_proba(X)
    assert np.allclose(np.roll(after, 1, axis=1), before, atol=1e-3)


@pytest.mark.parametrize(
    ("model", "rows", "why"),
    [
        (Classifier(), 10, "three distinct rows to a class"),
        (Classifier(width=5), 500, "keeps too little"),
        (Classifier(memory="wide", width=99), 500, "wide memory does not keep"),
    ],
)
def test_an_estimate_that_would_mislead_is_withheld(model, rows, why):
    found = model.fit(*blobs(rows)).estimate()
    assert found["accuracy"] is None
    assert why in found["why_not"]


def test_the_commands_give_the_estimate_and_point_out_random_labels(cli):
    X, y = blobs(300, noise=4)
    np.savez("good.npz", X=X, y=y)
    np.savez("shuffled.npz", X=X, y=np.roll(y, 1))
    assert "chance" not in cli.run("learn", "good", "good.npz").err
    assert "no better than chance" in cli.run("learn", "bad", "shuffled.npz").err
    accuracy = Classifier().fit(X, y).estimate()["accuracy"]
    assert cli.json("info", "good")["estimate"]["accuracy"] == accuracy
    assert f"about {accuracy:.0%} of new rows" in cli("info", "good")
