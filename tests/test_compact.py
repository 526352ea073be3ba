from pathlib import Path

import numpy as np
import pytest
from helpers import blobs, features, random_batches, reloaded, saved
from hypothesis import given
from hypothesis import strategies as st

import sumfit
from sumfit import BudgetError, Classifier, SumfitError
from sumfit.sums.compact import Rotation

seeds = st.integers(0, 2**32)


def compact(**settings):
    return Classifier(memory="compact", **settings)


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
    summary = model.model_.sums
    for label, stats in summary.classes.items():
        z = Rotation(summary.expansion)(X[y == label]).astype(float)
        scatter, factor = (z - z.mean(axis=0)).T @ (z - z.mean(axis=0)), stats.factor.rows()
        assert stats.count == len(z)
        assert np.abs(stats.mean.rows() - z.mean(axis=0)).max() < 1e-4
        assert stats.trace == pytest.approx(np.trace(scatter), rel=1e-4)
        assert np.linalg.norm(factor.T @ factor - scatter) < 0.04 * np.linalg.norm(scatter)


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


def test_it_beats_the_exact_forms_in_a_small_budget(data):
    X, y, X_test, y_test = features(data, "banking77")
    ours, *others = (
        Classifier(memory=memory, budget="256KiB").fit(X, y).score(X_test, y_test)
        for memory in ("compact", "exact", "wide")
    )
    assert ours > max(others) + 0.005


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
        (memory, size) for memory in ("exact", "wide", "compact") for size in (32, 1024)
    ]
    assert all(
        t["file_bytes"] <= t["budget"] and t["peak_bytes"] > t["file_bytes"]
        for t in found["trials"]
    )
    assert found["held_out"] == 120
    assert found["recommended"]["accuracy"] > max(t["accuracy"] for t in found["trials"]) - 0.03
    assert Path("p.png").exists()
    assert "Recommended: --memory" in cli("plan", "e.npz", "--budget", "64KiB")


def test_a_calibration_of_format_1_still_holds():
    """The sample learned rows like these, of two classes that overlap."""
    model = sumfit.load(Path(__file__).parent / "saved" / "1" / "compact_calibrated.sumfit")
    model = reloaded(model)
    y = np.arange(3000) % 2
    X = np.cos(np.outer(y + 1, np.arange(70))) + 5 * np.random.default_rng(9).normal(
        size=(3000, 70)
    )
    covered = np.mean([own in found for own, found in zip(y, model.predict_sets(X), strict=True)])
    assert covered == pytest.approx(0.95, abs=0.03)
    assert model.predict_proba(X).max(axis=1).mean() == pytest.approx(model.score(X, y), abs=0.06)
    assert np.mean([a is None for a in model.predict(X, abstain=0.1)]) == pytest.approx(
        0.1, abs=0.05
    )

    tuned = Classifier(memory="compact").merge(model).calibrate(X[:1000], y[:1000])
    assert not reloaded(tuned).model_.metadata.calibration.former_solver
    assert np.array_equal(reloaded(tuned).predict_proba(X), tuned.predict_proba(X))
    assert tuned.score(X, y) > model.score(X, y)
