from pathlib import Path

import numpy as np
import pytest
from helpers import blobs, features, random_batches, reloaded, saved
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from sumfit import BudgetError, Classifier, SumfitError

seeds = st.integers(0, 2**32)


def compact(**settings):
    return Classifier(memory="compact", **settings)


def rotated(summary, X):
    expansion = summary.expansion
    return expansion.project(expansion.quantise(X)) * expansion.unit_scale


@given(seeds)
def test_batches_and_merges_keep_each_class_mean_and_scatter(seed):
    rng = np.random.default_rng(seed)
    X, y = blobs(150, seed=seed)
    model = compact()
    for rows in random_batches(len(y), rng):
        model = reloaded(
            model.merge(compact().fit(X[rows], y[rows]))
            if rng.random() < 0.5
            else model.partial_fit(X[rows], y[rows])
        )
    summary = model.model_.summary
    for label, stats in summary.classes.items():
        z = rotated(summary, X[y == label])
        scatter, factor = (z - z.mean(axis=0)).T @ (z - z.mean(axis=0)), stats.factor.rows()
        assert stats.count == len(z)
        assert np.abs(stats.mean.rows() - z.mean(axis=0)).max() < 1e-4
        assert stats.trace == pytest.approx(np.trace(scatter), rel=1e-4)
        assert np.linalg.norm(factor.T @ factor - scatter) < 0.04 * np.linalg.norm(scatter)


def test_scores_follow_their_formula():
    X, y = blobs(200, noise=3)
    model = compact().fit(X, y)
    summary, eye = model.model_.summary, np.eye(80)
    classes, z = summary.classes.values(), rotated(summary, X)
    between = np.cov(np.vstack([stats.mean.rows() for stats in classes]).T, bias=True)
    scatters = [stats.factor.rows().T @ stats.factor.rows() for stats in classes]
    variance = (sum(stats.trace for stats in classes) + np.trace(between) / 2) / 196 / 80
    pooled = sum(scatters) / 196
    pooled += (variance - np.trace(pooled) / 80) * eye
    total = pooled + between
    damp = total @ np.linalg.inv(total + 0.45 * np.trace(total) / 80 * eye)
    shared, shrink = pooled + 0.35 * variance * eye, 1 / (1 + 2 / 41.9 / (1 + (40 / 15) ** 2))
    means = np.vstack([stats.mean.rows() for stats in classes])
    centre = means.mean(axis=0)

    def distances(offsets, covariance):
        return shrink * (offsets @ np.linalg.inv(covariance) * offsets).sum(axis=-1)

    reach = distances(means - centre, shared).mean() / shrink
    own = [shared + 0.55 / 45 * damp @ scatter @ damp for scatter in scatters]
    readout = model.model_.readout()
    for row, found in zip(z[:20], readout.scores(readout.whiten(z[:20])), strict=True):
        offsets = centre + 0.9 * (row - centre) - means
        volumes = np.linalg.slogdet(own)[1] - np.linalg.slogdet(shared)[1]
        scores = -(np.array(list(map(distances, offsets, own))) + volumes) / reach
        best = np.argsort(-scores)[:3]
        leading = [list(classes)[c].factor.rows()[:32] for c in best]
        shares = softmax(5 * scores[best])
        local = shared + 2.5 / 45 * sum(a * f.T @ f for a, f in zip(shares, leading, strict=True))
        second = 0.35 * scores[best] - 0.65 * distances(offsets[best], local) / reach
        scores[best] = second + scores.max() - second.max()
        assert np.allclose(found, scores, atol=1e-3)


@given(seeds, st.integers(16_000, 120_000))
def test_the_file_stays_within_budget_and_reloads_the_same(seed, budget):
    rng = np.random.default_rng(seed)
    model = compact(budget=budget)
    for step in range(5):
        X = rng.standard_t(2, size=(300, 90))
        model.partial_fit(X, rng.integers(12 * (step + 1), size=300))
        assert len(saved(model)) <= budget
    twin = reloaded(model)
    assert saved(twin) == saved(model)
    assert np.array_equal(twin.predict_proba(X), model.predict_proba(X))
    assert len(saved(model.shrink(15_000))) <= 15_000


def test_the_least_budget_is_named():
    X, y = blobs(400, classes=100)
    with pytest.raises(BudgetError) as refusal:
        compact(budget=6000).fit(X, y)
    assert compact(budget=refusal.value.least).fit(X, y).score(X, y) > 0.99


def test_a_small_model_has_a_small_file():
    assert len(saved(compact().fit(*blobs(50, 384, classes=10)))) < 32 * 1024


@pytest.mark.parametrize("rows", [1, 5, 6])
def test_classes_of_one_row(rows):
    X, y = blobs(rows, 3000)
    assert reloaded(compact(width=200).fit(X, y)).score(X, y) == 1


def test_it_refuses_to_forget_rows():
    X, y = blobs()
    model = compact().fit(X, y)
    for call in [lambda: model.forget(X, y, force=True), lambda: model.subtract(model, force=True)]:
        with pytest.raises(SumfitError, match="cannot forget rows"):
            call()
    with pytest.raises(SumfitError, match="different methods"):
        model.merge(Classifier(width=80).fit(X, y))


def test_it_beats_exact_memory_in_one_mebibyte(data):
    X, y, X_test, y_test = features(data, "banking77")
    ours, exact = (
        m.fit(X, y).score(X_test, y_test)
        for m in (compact(budget="1MiB"), Classifier(budget="1MiB"))
    )
    assert ours > exact + 0.01


def test_the_commands(cli):
    X, y = blobs(600, classes=30, noise=2)
    np.savez("e.npz", X=X, y=y)
    cli("learn", "m", "e.npz", "--memory", "compact")
    info = cli.json("info", "m")
    assert (info["forget"], "erases a label" in info["laws"]) == ("refused", True)
    assert "cannot forget rows" in cli.refusal("forget", "m", "e.npz")

    found = cli.json(
        "plan", "e.npz", "--budget", "1KiB,32KiB", "--budget", "1MiB", "--plot", "p.png"
    )
    assert [(t["memory"], t["budget"] // 1024) for t in found["trials"]] == [
        (memory, size) for memory in ("exact", "compact") for size in (32, 1024)
    ]
    assert all(
        t["file_bytes"] <= t["budget"] and t["peak_bytes"] > t["file_bytes"]
        for t in found["trials"]
    )
    assert found["held_out"] == 120
    assert found["recommended"]["accuracy"] > max(t["accuracy"] for t in found["trials"]) - 0.03
    assert Path("p.png").exists()
    assert "Recommended: --memory" in cli("plan", "e.npz", "--budget", "64KiB")
