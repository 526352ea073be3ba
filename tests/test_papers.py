"""ACIL and RanPAC against the joint ridge solution and the papers' own procedures."""

import numpy as np
import pytest
from helpers import blobs, random_batches, reloaded
from hypothesis import given
from hypothesis import strategies as st

import sumfit
from sumfit import ACIL, RanPAC, SumfitError

seeds = st.integers(0, 2**32)


def ridge(H, y, penalty):
    Y = y[:, None] == np.unique(y)
    return np.linalg.solve(H.T @ H + penalty * np.eye(H.shape[1]), H.T @ Y).T


@given(seeds, st.sampled_from([100, 1200]), st.sampled_from([1e-2, 0.1, 10]))
def test_acil_equals_the_joint_solution_after_any_split(seed, rows, gamma):
    rng = np.random.default_rng(seed)
    X, y = blobs(rows, 30, classes=20, seed=seed)
    model = ACIL(width=200, gamma=gamma)
    for batch in random_batches(rows, rng, most=12):
        model.partial_fit(X[batch], y[batch])
        model = reloaded(model) if rng.random() < 0.3 else model
    H = model.transform(X)
    assert np.abs(model.coef_ - ridge(H, y, gamma)).max() < 1e-8
    inverse = np.linalg.inv(H.T @ H + gamma * np.eye(200))
    assert np.abs(np.triu(model.model_.sums.inverse() - inverse)).max() < 1e-8
    assert np.allclose(model.decision_function(X), H @ model.coef_.T)


def test_acil_does_not_drift_over_2000_single_rows():
    X, y = blobs(2000, 30)
    model = ACIL(width=300)
    for row in range(2000):
        model.partial_fit(X[row : row + 1], y[row : row + 1])
    assert np.abs(model.coef_ - ridge(model.transform(X), y, 0.1)).max() < 1e-8


def test_the_projections_have_the_papers_distributions():
    basis = np.vstack([np.eye(100), -np.eye(100)])
    uniform, normal = (
        np.subtract(*np.split(head(width=2000).fit(basis[:2], [0, 1]).transform(basis), 2))
        for head in (ACIL, RanPAC)
    )
    assert np.allclose(np.quantile(uniform, [0, 0.25, 1]), [-0.1, -0.05, 0.1], atol=1e-3)
    assert np.allclose(np.quantile(normal, [0.025, 0.5, 0.841]), [-1.96, 0, 1], atol=0.02)


@given(
    seeds, st.sampled_from([60, 400]), st.sampled_from([None, "linear"]), st.sampled_from([0.1, 30])
)
def test_ranpac_picks_the_penalty_that_17_solves_pick(seed, rows, ablation, scale):
    X, y = blobs(2 * rows, 70, seed=seed, noise=3)
    X *= scale
    model = RanPAC(width=150, ablation=ablation).fit(X[:rows], y[:rows])
    fit, held = (rows + part for part in model.model_.sums.split(rows))
    H = model.partial_fit(X[rows:], y[rows:]).transform(X)
    errors = {
        penalty: np.square(
            H[held] @ ridge(H[fit], y[fit], penalty).T - (y[held, None] == np.unique(y))
        ).sum()
        for penalty in 10.0 ** np.arange(-8, 9)
    }
    assert errors[model.penalty_] == pytest.approx(min(errors.values()), rel=1e-4)
    assert np.allclose(reloaded(model).coef_, ridge(H, y, model.penalty_), atol=1e-7)


def test_ranpac_learns_tasks_too_small_to_choose_a_penalty():
    X, y = blobs(60)
    model = RanPAC(width=100)
    for row in range(30):
        model.partial_fit(X[row : row + 1], y[row : row + 1])
    assert model.score(X[30:], y[30:]) > 0.9


def test_the_ncm_ablation_is_the_nearest_mean_by_cosine():
    X, y = blobs(noise=6)
    means = np.array([X[y == label].mean(axis=0) for label in np.unique(y)])
    nearest = np.unique(y)[(X @ means.T / np.linalg.norm(means, axis=1)).argmax(axis=1)]
    assert np.array_equal(reloaded(RanPAC(ablation="ncm").fit(X, y)).predict(X), nearest)


@pytest.mark.parametrize(
    "new", [lambda: ACIL(width=90), lambda: RanPAC(width=90)], ids=["acil", "ranpac"]
)
def test_the_heads_merge_and_forget_to_rounding(new):
    X, y = blobs(300, noise=3)
    y[250:] = "c9"
    shard = new().fit(X[200:], y[200:])
    model = new().fit(X[:200], y[:200]).merge(shard)

    def is_joint(model, rows):
        expected = ridge(model.transform(X[:rows]), y[:rows], getattr(model, "penalty_", 0.1))
        return np.allclose(model.coef_, expected, atol=1e-7)

    assert is_joint(model, 300)
    assert is_joint(reloaded(model).subtract(shard), 200)
    assert is_joint(model.forget(X[250:], y[250:]), 250)
    with pytest.raises(SumfitError, match="never learned"):
        model.forget(X[250:], y[250:])
    with pytest.raises(SumfitError, match="different widths"):
        model.merge(new().set_params(width=80).fit(X, y))


@pytest.mark.parametrize(
    ("flags", "twin"),
    [
        (["acil", "--width", 50, "--gamma", 2], ACIL(width=50, gamma=2)),
        (["ranpac", "--width", 50], RanPAC(width=50)),
        (["ranpac-linear"], RanPAC(ablation="linear")),
        (["ranpac-ncm"], RanPAC(ablation="ncm")),
    ],
)
def test_the_command_line_gives_the_same_heads(cli, flags, twin):
    X, y = blobs(2500, noise=3)
    np.savez("e.npz", X=X, y=y)
    cli("learn", "m", "e.npz", "--method", *flags)
    cli("learn", "m", "e.npz", "--force")
    model = sumfit.load("m")
    assert model.get_params() == twin.get_params()
    assert np.allclose(model.coef_, twin.fit(X, y).partial_fit(X, y).coef_)
    assert "method is" in cli.refusal("learn", "m", "e.npz", "--method", "exact")
    assert "has no budget" in cli.refusal("shrink", "m", "--budget", "1MiB")
