"""The readout of exact and compact memory, and how it tunes and tests itself."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from helpers import blobs, reloaded
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn.covariance import ledoit_wolf
from sklearn.linear_model import LogisticRegressionCV

from sumfit import Classifier
from sumfit.model.answers import readout_of
from sumfit.readouts.base import fit_sharpening, sharpened
from sumfit.readouts.covariance import PseudoSamples, SharedCovariance, distance_shrinkage, reach_of
from sumfit.readouts.gaussians import Gaussians
from sumfit.storage.migrations import FORMER_SOLVERS
from sumfit.sums.scatter import Scatter

memories = pytest.mark.parametrize("memory", ["exact", "compact"])


def distances(offsets, covariance):
    return (offsets @ np.linalg.inv(covariance) * offsets).sum(axis=-1)


def covariance_of(pooled, ridge):
    scatter = sum(own.factor.T.astype(float) @ own.factor for own in pooled.classes)
    return scatter / pooled.freedom + (pooled.rest + ridge * pooled.average) * np.eye(
        len(scatter.T)
    )


def gaussian_classes(count, rows, scales=1):
    rng, classes = np.random.default_rng(0), []
    for _ in range(count):
        x = rng.normal(size=(rows, 30)) * scales + rng.normal(size=30)
        _, strengths, axes = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)
        factor = (strengths[:, None] * axes)[: rows - 1].astype(np.float32)
        classes.append(Scatter.of(rows, x.mean(axis=0), factor, (strengths**2).sum()))
    return SharedCovariance.of(classes, False, None)


@pytest.mark.parametrize("rows", [1, 4, 60], ids=["no scatter", "few rows", "many rows"])
def test_a_whitener_inverts_the_shared_covariance(rows):
    pooled = gaussian_classes(3, rows)
    whitener, inverse = pooled.whitener(0.5), np.linalg.inv(covariance_of(pooled, 0.5))
    assert (whitener.few_rows is None) == (rows == 60)
    matrix = whitener(np.eye(30))
    assert np.allclose(matrix @ matrix.T, inverse, atol=1e-4)
    assert np.allclose(whitener(np.eye(30), transposed=True), matrix.T, atol=1e-5)
    assert np.allclose(whitener.by_row(np.eye(30)), matrix, atol=1e-5)
    assert whitener.precision_trace == pytest.approx(inverse.trace(), rel=1e-4)


@pytest.mark.parametrize("rows", [3, 40])
def test_separation_is_the_variance_between_classes_over_that_within(rows):
    assert gaussian_classes(200, rows, scales=3).separation == pytest.approx(1 / 9, rel=0.15)


def test_the_closed_form_ridge_is_that_of_ledoit_and_wolf():
    scales = np.linspace(1, 2, 30)
    share = ledoit_wolf(np.random.default_rng(1).normal(size=(300, 30)) * scales)[1]
    found = gaussian_classes(3, 100, scales).ledoit_wolf_ridge()
    assert found == pytest.approx(share / (1 - share), rel=0.25)


@pytest.mark.parametrize(("rows", "width"), [(36, 80), (360, 80), (360, 20), (36, 2), (13, 80)])
def test_scores_follow_their_formula(rows, width):
    model = Classifier(width=width).fit(*blobs(rows, classes=9, noise=2))
    pooled, features = readout_of(model.model_).shared, model.model_.sums.expansion
    readout = Gaussians.of(features, pooled, pooled.whitener(0.4), 0.5, 0.9)
    white = np.linalg.inv(np.linalg.cholesky(covariance_of(pooled, 0.4))).T
    means, one = pooled.means @ white, np.eye(80)
    shrink = distance_shrinkage(pooled.distinct, pooled)
    own = [c.leading() @ white * (0.3 * 0.5 / (c.distinct + 5)) ** 0.5 for c in pooled.classes]
    reach, fresh = np.square(means).sum(axis=1).mean(), blobs(40, classes=9, seed=1, noise=2)[0]
    volumes, lengths = [np.linalg.slogdet(one + g.T @ g)[1] for g in own], set()
    for row, found in zip(features(fresh), readout.read(fresh, np.arange(9)).logits, strict=True):
        offsets = 0.9 * (row - pooled.origin) @ white - means
        linear = -shrink * np.square(offsets).sum(axis=1) / reach
        squares = [distances(d, one + g.T @ g) for d, g in zip(offsets, own, strict=True)]
        gains = -(shrink * squares + volumes) / reach - linear
        listed = np.clip((linear - linear.max() + 0.8) / 0.02, 0, 1)
        scores = linear + listed * gains + (1 - listed) * np.average(gains, weights=listed)
        *best, fourth = np.argsort(-scores)[:4]
        margins = (scores[best] - max(scores[fourth], scores.max() - 0.8)).clip(0)
        parts = zip(margins / margins.sum(), (own[c][:12] for c in best), strict=True)
        joint = one + 8 * sum(share * a.T @ a for share, a in parts)
        changes = -shrink[best] * distances(offsets[best], joint) / reach - scores[best]
        changes -= np.average(changes, weights=margins)
        scores[best] += 0.65 * np.clip(margins / 0.02, 0, 1) * changes
        assert np.allclose(found, scores, atol=2e-3)
        lengths.add(np.count_nonzero(listed))
    assert len(lengths) > 2


@pytest.mark.parametrize("rows", [4, 60])
def test_leaving_a_pseudo_sample_out_is_the_same_as_solving_without_it(rows):
    pooled = gaussian_classes(3, rows)
    samples, shared = PseudoSamples.of(pooled), covariance_of(pooled, 0.5)
    whitened = pooled.whitener(0.5)(pooled.means)
    scores = samples.leave_one_out_scores(pooled.whitener(0.5), whitened)[1] * reach_of(whitened)
    offsets, owners = np.vstack([samples.known, -samples.known]), np.tile(samples.owners, 2)
    for offset, owner, found in list(zip(offsets, owners, scores.T, strict=True))[::9]:
        means = pooled.means.astype(float)
        x, counts = means[owner] + offset, np.full(3, rows)
        without = shared - rows / (rows - 1) * np.outer(offset, offset) / pooled.freedom
        means[owner] -= offset / (rows - 1)
        counts[owner] -= 1
        expected = -distances(x - means, without) * distance_shrinkage(counts, pooled)
        assert np.allclose(found, expected - expected[owner], rtol=2e-3, atol=2e-2)


@pytest.mark.parametrize("scale", [0.3, 1, 4])
def test_a_sharpening_minimises_its_loss(scale):
    rng = np.random.default_rng(0)
    truth, prior = rng.integers(6, size=400), np.log(np.linspace(1, 2, 6))
    logits = scale * (rng.normal(size=(400, 6)) + 2 * np.eye(6)[truth])

    def loss(powers):
        chances = softmax(sharpened(logits, powers) + prior, axis=1)
        sure, right = chances.max(axis=1), chances.argmax(axis=1) == truth
        pull = np.square(powers).sum() + 4 * (powers[0] - powers[1]) ** 2
        return pull - np.log(np.where(right, sure, 1 - sure) + 1e-12).sum()

    found = fit_sharpening(logits.T - logits[np.arange(400), truth], prior[:, None] - prior[truth])
    best = minimize(loss, found, method="Nelder-Mead")
    assert loss(found) < best.fun + 1.5 < loss([0, 0])  # it has steps, where an answer changes


def test_a_sharpening_settles_when_an_uneven_prior_makes_answers_swap(monkeypatch):
    def fits():
        for seed in range(60):
            rng = np.random.default_rng(seed)
            prior = np.log(shares := rng.dirichlet(np.full(5, 0.5)) + 1e-3)
            truth = rng.choice(5, 60, p=shares / shares.sum())
            logits = 2 * rng.normal(size=(60, 5)) + np.eye(5)[truth]
            yield fit_sharpening(logits.T - logits[range(60), truth], prior[:, None] - prior[truth])

    found = list(fits())
    monkeypatch.setattr("sumfit.readouts.base.MOST_STEPS", 31)
    assert found == list(fits())


def test_wrong_labels_get_a_heavier_ridge_though_the_classes_are_large():
    scales, rng = np.arange(1, 301) ** -0.5, np.random.default_rng(0)
    X, y = blobs(1500, 300, classes=20, noise=1)
    noisy = np.where(rng.random(1500) < 0.5, rng.permutation(y), y)
    clean, spoiled = (
        PseudoSamples.of(readout_of(Classifier().fit(X * scales, own).model_).shared).best_ridge(
            0.6
        )
        for own in (y, noisy)
    )
    assert spoiled > 2 * clean


@memories
def test_a_pickle_holds_nothing_that_solving_made(memory):
    model = Classifier(memory=memory).fit(*blobs(100))
    size = len(pickle.dumps(model))
    model.predict(blobs(100)[0])
    assert len(pickle.dumps(model)) == size


def test_a_long_factor_gives_nearly_its_strongest_directions():
    X, y = blobs(600, 200, classes=1)
    model = Classifier().fit(X / np.arange(1, 201) ** 0.5, y).model_
    (scatter,) = readout_of(model).shared.classes
    best = np.linalg.svd(scatter.factor, compute_uv=False)[:64]
    found = np.linalg.norm(scatter.leading(), axis=1)
    assert np.allclose(found[:32], best[:32], rtol=0.02)
    assert (found**2).sum() > 0.98 * (best**2).sum()


def test_a_question_works_out_only_the_classes_that_could_be_its_answer():
    X, y = blobs(2400, classes=30, noise=1.5)
    model = Classifier().fit(X, y)
    model.predict(X[:1])
    assert 0 < readout_of(model.model_).own.is_ready.sum() < 5


@pytest.mark.parametrize(("memory", "tasks"), [("exact", 1), ("exact", 3), ("compact", 1)])
def test_one_more_row_sums_only_its_class_again(memory, tasks):
    X, y = blobs(600, classes=10)
    model = Classifier(memory=memory).fit(X, y, task=np.arange(600) % 3 if tasks > 1 else None)
    before = readout_of(model.model_).shared
    model.partial_fit(X[:1] + 1, y[:1], task=1 if tasks > 1 else None)
    after = readout_of(model.model_).shared
    assert len(set(after.classes) - set(before.classes)) == 1
    assert after.rounding > 2 * before.rounding  # so it was updated, and not summed afresh


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["exact", "compact", "tasks", "beside columns"])
def test_answers_follow_from_the_sums_and_not_from_their_history(kind, seed):
    rng, (X, y) = np.random.default_rng(seed), blobs(700, classes=12, seed=seed, noise=3)
    if kind == "beside columns":
        X = np.array([{"embedding": row.tolist(), "shop": "ab"[n % 2]} for n, row in enumerate(X)])
    model, start = Classifier(memory="compact" if kind == "compact" else "exact"), 0
    for step, stop in enumerate(np.cumsum([30, *rng.choice([1, 1, 3, 40], 12)])):
        rows, start, task = slice(start, stop), stop, step // 5 if kind == "tasks" else None
        model.partial_fit(list(X[rows]), y[rows], task=task).predict(list(X[-3:]))
        if step % 4 == 3 and kind != "compact":
            model.forget(list(X[rows][:1]), y[rows][:1])
        found, afresh = (m.predict_proba(list(X[-100:])) for m in (model, reloaded(model)))
        assert np.abs(found - afresh).max() < 1e-3


def test_rounding_is_not_left_behind_by_a_class_that_dwarfed_the_others():
    X, y = blobs(300, classes=10, noise=3)
    model = Classifier(width=40).fit(X, y)
    giant = Classifier(width=40).fit(blobs(500, seed=1, noise=9)[0], ["giant"] * 500)
    for _ in range(14):
        giant.merge(reloaded(giant), force=True)
    model.merge(giant).predict(X[:1])
    found = model.retire_label("giant").predict_proba(X)
    assert np.abs(found - reloaded(model).predict_proba(X)).max() < 1e-4


@memories
def test_an_answer_depends_on_no_other_row_or_thread(memory):
    X, y = blobs(900, classes=30, noise=3)
    model = Classifier(memory=memory).fit(X[:700], y[:700])
    together, fresh = model.predict_proba(X[700:]), reloaded(model)
    with ThreadPoolExecutor(4) as pool:
        alone = np.vstack(list(pool.map(fresh.predict_proba, X[700:, None])))
    assert np.abs(together - alone).max() < 1e-9


def test_no_score_jumps_as_classes_enter_the_shortlist_or_the_run_off():
    model = Classifier().fit(*blobs(600, classes=12, noise=2)).model_
    readout = replace(readout_of(model), features=lambda h: h, sharpness=1)
    corners = readout.origin + readout.shared.means[:6]
    path = np.array([np.interp(np.linspace(0, 5, 20_000), range(6), line) for line in corners.T]).T
    scores = readout.read(path + 0.5 * (np.roll(path, 7000, axis=0) - path), np.arange(12)).logits
    assert np.abs(np.diff(np.delete(scores, range(7000), axis=0), axis=0)).max() < 0.004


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
    assert f"about {accuracy:.0%} right on new rows like those learned" in cli("info", "good")
