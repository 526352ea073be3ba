"""Pareto models against least squares and logistic regression on all the rows."""

from fractions import Fraction
from functools import reduce

import numpy as np
import pandas as pd
import pytest
from helpers import random_batches, reloaded, saved, texts_and_labels
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from sklearn.base import clone
from sklearn.datasets import load_digits, load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import log_loss, r2_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, SplineTransformer, StandardScaler

import sumfit
from sumfit import ParetoClassifier, ParetoRegressor, SumfitError
from sumfit.linalg.state import State
from sumfit.pareto.model import ParetoModel
from sumfit.storage.migrations import upgrade

seeds = st.integers(0, 2**32)


def conflicting(seed, sizes=(40, 60, 25), dim=5, outputs=()):
    rng = np.random.default_rng(seed)
    tasks = {}
    for name, rows in zip("abcdefgh", sizes, strict=False):
        X = rng.normal(size=(rows, dim)) + rng.normal(size=dim)
        y = X @ rng.normal(size=(dim, *outputs)) + rng.normal(size=(rows, *outputs))
        tasks[name] = X, y
    return tasks


def fitted(tasks, model=None):
    model = model or ParetoRegressor()
    for name, (X, y) in tasks.items():
        model.partial_fit(X, y, task=name)
    return model


def least_squares(X, y, weights=None):
    roots = np.sqrt(np.ones(len(X)) if weights is None else weights)
    design = np.column_stack([np.ones(len(X)), X])
    solution = np.linalg.lstsq(design * roots[:, None], (y.T * roots).T)[0]
    return solution, design @ solution


def stacked(tasks):
    return [np.concatenate(part) for part in zip(*tasks.values(), strict=True)]


def weights_of(model):
    return np.concatenate([[model.intercept_], model.coef_.T])


@given(seeds, st.sampled_from([(), (1,), (3,)]))
def test_regression_is_weighted_least_squares_in_any_order(seed, outputs):
    rng = np.random.default_rng(seed)
    tasks = conflicting(seed, (40, 60, 4), outputs=outputs)
    weights = {name: rng.uniform(size=len(X)) for name, (X, _) in tasks.items()}
    batches = [(n, rows) for n, (X, _) in tasks.items() for rows in random_batches(len(X), rng, 3)]
    model = ParetoRegressor()
    for at in rng.permutation(len(batches)):
        name, rows = batches[at]
        model.partial_fit(*(a[rows] for a in (*tasks[name], weights[name])), task=name)
    pooled = least_squares(*stacked(tasks), np.concatenate(list(weights.values())))[0]
    assert np.abs(weights_of(model) - pooled).max() < 1e-11

    preferences = dict(zip(tasks, rng.uniform(size=3), strict=True))
    model = reloaded(model.set_preferences(preferences))
    each = np.concatenate([preferences[n] * w / w.sum() for n, w in weights.items()])
    assert np.abs(weights_of(model) - least_squares(*stacked(tasks), each)[0]).max() < 1e-11
    for name, (X, y) in tasks.items():
        loss, least = (
            np.average(np.square(guess - y), 0, weights[name]).mean()
            for guess in (model.predict(X), least_squares(X, y, weights[name])[1])
        )
        assert model.task_losses()[name] == pytest.approx(loss, abs=1e-11)
        assert model.forgetting()[name] == pytest.approx(loss - least, abs=1e-11)


@given(seeds, st.sampled_from([(1,), (2, 3), (30, 30)]))
def test_rank_deficient_tasks_take_the_least_norm_in_scaled_columns(seed, sizes):
    tasks = {
        name: (np.column_stack([X, X[:, 0] - X[:, 1] + 1000, np.full(len(X), 0.1), 0 * y]), y)
        for name, (X, y) in conflicting(seed, sizes).items()
    }
    model, (X, y) = fitted(tasks, ParetoRegressor(ridge=0)), stacked(tasks)
    scale = np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), np.inf)
    expected = np.linalg.pinv((X - X.mean(axis=0)) / scale, rcond=1e-9) @ (y - y.mean()) / scale
    assert np.abs(model.coef_ - expected).max() < 1e-9
    assert [len(task.bound.root) for task in model.model_.tasks.values()] == [
        min(n, 6) for n in sizes
    ]


def test_a_task_without_preference_breaks_ties():
    tasks = conflicting(0, (3, 3))
    model = fitted(tasks, ParetoRegressor(ridge=0)).set_preferences({"a": 1})
    assert max(model.task_losses().values()) < 1e-18


def exact_solution(X, y):
    rows = [[Fraction(1), *map(Fraction, x), Fraction(t)] for x, t in zip(X, y, strict=True)]
    normal = (np.array(rows).T @ np.array(rows))[:-1]
    for pivot in range(len(normal)):
        normal[pivot] /= normal[pivot, pivot]
        for row in set(range(len(normal))) - {pivot}:
            normal[row] -= normal[row, pivot] * normal[pivot]
    return normal[:, -1].astype(float)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("name", ["longley", "norris", "pontius"])
def test_nist_problems_keep_eleven_digits(data, name, named):
    table = pd.read_csv(data / "nist" / f"{name}.csv", dtype=str).to_numpy()
    model = ParetoRegressor("poly:2" if name == "pontius" else None)
    for number, rows in enumerate(np.array_split(table.astype(float), 4)):
        model.partial_fit(rows[:, 1:], rows[:, 0], task=number if named else None)
    X = [[x, Fraction(x) ** 2] for x in table[:, 1]] if name == "pontius" else table[:, 1:]
    error = np.abs(weights_of(model) / exact_solution(X, table[:, 0]) - 1).max()
    print(f"{name}: {-np.log10(error):.1f} digits")
    assert error < 1e-11


def test_timestamps_and_wild_scales_cost_no_digits():
    X, y = stacked(conflicting(0))
    X = X * [100, 1e-12, 1e12, 1, 1] + [1.7e9, 0, 0, 0, 0]
    model = ParetoRegressor()
    for rows in np.array_split(np.argsort(X[:, 0]), 20):
        model.partial_fit(X[rows], y[rows])
    assert np.abs(weights_of(model) / exact_solution(X, y) - 1).max() < 1e-13


def test_unnamed_batches_follow_the_papers_recursion_with_weights_and_decay():
    model = ParetoRegressor(decay=0.8, ridge=0)
    hessian, theta, mass = np.zeros((6, 6)), np.zeros(6), 0
    for weight, (X, y) in enumerate(conflicting(0).values(), 1):
        model.partial_fit(X, y, weight=weight)
        mass = 0.8 * mass + weight * len(y)
        share, design = weight * len(y) / mass, np.column_stack([np.ones(len(X)), X])
        own = design.T @ design / len(y)
        hessian = (1 - share) * hessian + share * own
        theta += np.linalg.pinv(hessian) @ (share * own @ (least_squares(X, y)[0] - theta))
        assert np.allclose(weights_of(model), theta, atol=1e-10)


def test_unnamed_batches_stay_one_size_over_10_000_tasks():
    X, y = conflicting(0, (20_010,))["a"]
    model = ParetoRegressor().fit(X[:10], y[:10])
    size = len(saved(model))
    for start in range(10, len(y), 2):
        model.partial_fit(X[start : start + 2], y[start : start + 2])
    assert len(saved(model)) == size
    assert np.abs(weights_of(model) - least_squares(X, y)[0]).max() < 1e-11


def test_ridge_is_on_the_scale_of_the_mean_loss():
    X, y = stacked(conflicting(0, outputs=(2,)))
    model = fitted(conflicting(0, outputs=(2,)), ParetoRegressor(ridge=0.3))
    assert np.allclose(weights_of(model), weights_of(Ridge(0.3 * len(y)).fit(X, y)))


@pytest.mark.parametrize(
    "basis",
    [
        PolynomialFeatures(3),
        make_pipeline(StandardScaler(), RBFSampler(n_components=12, random_state=0)),
        SplineTransformer(extrapolation="linear"),
    ],
)
def test_a_transformer_is_fitted_once_and_survives_saving(basis, tmp_path):
    tasks = conflicting(0, dim=2)
    model, (X, y) = fitted(tasks, ParetoRegressor(basis, ridge=0)), stacked(tasks)
    fixed = clone(basis).fit(tasks["a"][0])
    assert np.allclose(model.predict(X), least_squares(fixed.transform(X), y)[1])
    model.save(tmp_path / "m")
    if isinstance(basis, SplineTransformer):
        assert sumfit.load(tmp_path / "m").forgetting() == pytest.approx(model.forgetting())
        with pytest.raises(SumfitError, match="basis=that_transformer"):
            sumfit.load(tmp_path / "m").predict(X)
        with pytest.raises(SumfitError, match="does not give the features"):
            sumfit.load(tmp_path / "m", basis=clone(basis).fit(X))
    twin = sumfit.load(
        tmp_path / "m", basis=fixed if isinstance(basis, SplineTransformer) else None
    )
    assert np.allclose(twin.partial_fit(X, y).predict(X), model.predict(X))


@pytest.mark.parametrize("basis", ["poly:7", "fourier:20", "radial:20"])
def test_built_in_bases_fit_a_curve_and_can_be_shared(basis):
    X = np.random.default_rng(0).uniform(10, 16, size=(200, 1))
    y = np.sin(X[:, 0])
    first = ParetoRegressor(basis).fit(X[:100], y[:100])
    if basis != "poly:7":
        with pytest.raises(SumfitError, match="different bases"):
            first.merge(ParetoRegressor(basis).fit(X[100:], y[100:]))
    first.merge(ParetoRegressor(first.basis_).fit(X[100:], y[100:]))
    assert reloaded(first).score(X, y) > 0.9999


def test_removing_a_task_and_adding_one_after_preferences():
    tasks = conflicting(0)
    model = fitted(tasks).set_preferences({"a": 1, "b": 3, "c": 4}).remove_task("c")
    two = {name: tasks[name] for name in "ab"}
    assert saved(model) == saved(fitted(two).set_preferences({"a": 1, "b": 3}))
    model.partial_fit(*tasks["c"], task="c")
    assert model.preferences_ == pytest.approx({"a": 0.2, "b": 0.6, "c": 0.2})


def test_no_point_of_the_front_dominates_another():
    front = fitted(conflicting(0)).pareto_front(30)
    losses = np.array([list(point["losses"].values()) for point in front])
    assert len(front) == 28
    assert not (losses[:, None] < losses[None] - 1e-12).all(axis=2).any()
    assert min(point["forgetting"]["b"] for point in front) < 1e-20


def primal(tasks, cost, limits):
    """Minimise over the weights themselves, with one spare variable, using the rows."""

    def forgetting(v):
        return np.array(
            [
                np.mean((v[0] + X @ v[1:-1] - y) ** 2 - (least_squares(X, y)[1] - y) ** 2)
                for X, y in tasks.values()
            ]
        )

    constraint = {"type": "ineq", "fun": lambda v: limits(forgetting(v), v[-1])}
    return minimize(
        lambda v: cost(forgetting(v), v[-1]), np.zeros(7), constraints=constraint, tol=1e-12
    ).fun


@given(seeds, st.sampled_from([(40, 60), (40, 3, 25, 30), (3, 2, 4)]))
def test_minimax_and_caps_match_a_direct_search(seed, sizes):
    tasks = conflicting(seed, sizes)
    model = fitted(tasks, ParetoRegressor(ridge=0))
    worst = max(model.set_preferences(model.minimax_preferences()).forgetting().values())
    assert worst == pytest.approx(primal(tasks, lambda f, t: t, lambda f, t: t - f), abs=1e-6)
    caps = dict.fromkeys(list(tasks)[1:], 1.2 * worst)
    found = model.set_preferences(model.best_under_caps("a", caps)).forgetting()
    assert all(found[name] <= cap + 1e-7 for name, cap in caps.items())
    best = primal(tasks, lambda f, t: f[0], lambda f, t: 1.2 * worst - f[1:])
    assert found["a"] == pytest.approx(best, abs=1e-5)


def test_minimax_and_caps_at_the_edges():
    tasks = conflicting(0)
    tasks["a"] = 1e4 * tasks["a"][0], 1e4 * tasks["a"][1]
    model = fitted({name: tasks[name] for name in "ab"})
    found = model.set_preferences(model.minimax_preferences()).forgetting()
    assert found["a"] == pytest.approx(found["b"], rel=1e-4)
    model = fitted(conflicting(0))
    assert model.best_under_caps("a", {"b": 0})["b"] == pytest.approx(1, abs=1e-3)
    with pytest.raises(SumfitError, match="nearest forgetting"):
        model.best_under_caps("a", {"b": 0.01, "c": 0.01})


def test_federated_and_merged_equal_centralised():
    server, merged, central = ParetoRegressor(), ParetoRegressor(), ParetoRegressor()
    for round_ in range(3):
        tasks = conflicting(round_)
        server.server_step(
            [ParetoRegressor().client_step(*rows, task=n) for n, rows in tasks.items()]
        )
        merged.merge(fitted(tasks))
        central.partial_fit(*stacked(tasks))
    assert np.abs(weights_of(server) - weights_of(central)).max() < 1e-12
    assert merged.forgetting() == pytest.approx(server.forgetting())
    with pytest.raises(SumfitError, match="Message 0 is damaged"):
        server.server_step([server.broadcast()[:-1]])


def test_columns_may_come_in_any_order():
    X, y = conflicting(0, outputs=(2,))["a"]
    X, y = pd.DataFrame(X, columns=list("pqrst")), pd.DataFrame(y, columns=["u", "v"])
    other = X[list("tspqr")]
    model = ParetoRegressor().fit(X[:10], y[:10]).partial_fit(other[10:20], y[["v", "u"]][10:20])
    model = reloaded(model.merge(ParetoRegressor().fit(other[20:], y[20:])))
    assert np.allclose(model.predict(other), ParetoRegressor().fit(X, y).predict(X))


def true_loss(model, X, y):
    scores = model.decision_function(X)
    if scores.ndim == 1:
        return np.logaddexp(0, np.where(y == 1, -scores, scores)).mean()
    return (np.logaddexp.reduce(scores, axis=1) - scores[np.arange(len(y)), y]).mean()


@settings(max_examples=40)
@given(seeds, st.sampled_from([2, 4]), st.sampled_from(["joint", "own"]), st.sampled_from([1, 1e6]))
def test_the_logistic_bound_is_never_below_the_true_loss(seed, classes, anchor, scale):
    rng = np.random.default_rng(seed)
    tasks, model = {}, ParetoClassifier(anchor=anchor)
    for name in rng.permutation(["noisy", "separable", "one class", "tiny"]).tolist():
        X = rng.normal(size=(2 if name == "tiny" else 80, 3))
        noise = 3 * (name == "noisy") * rng.normal(size=(len(X), classes))
        y = (X @ rng.normal(size=(3, classes)) + noise).argmax(axis=1) * (name != "one class")
        tasks[name] = X * scale, y
        model.partial_fit(*tasks[name], task=name, classes=range(classes))
        for preferences in [dict.fromkeys(tasks, 1), {name: 1}]:
            bounds = model.set_preferences(preferences).task_losses()
            assert all(bounds[n] >= true_loss(model, *rows) for n, rows in tasks.items())
    X, y = tasks["noisy"]
    least = log_loss(
        y, LogisticRegression(C=1e9, tol=1e-9).fit(X / scale, y).predict_proba(X / scale)
    )
    assert model.forgetting()["noisy"] >= true_loss(model, X, y) - least
    floor = model.task_losses()["noisy"] - model.forgetting()["noisy"]
    assert floor == pytest.approx(0 if model.model_.is_by_class else least, abs=1e-4)


@pytest.mark.parametrize("pieces", [1, 5])
def test_tasks_with_different_classes_come_near_the_joint_fit_in_any_order(pieces):
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, random_state=0)
    joint, chances = ParetoClassifier().fit(X, y).score(X_test, y_test), []
    for order in ([0, 1, 2, 3, 4], [3, 0, 4, 2, 1]):
        model = ParetoClassifier()
        for pair in order:
            for rows in np.array_split(np.flatnonzero(y // 2 == pair), pieces):
                model.partial_fit(X[rows], y[rows], task=pair, classes=range(10))
        assert model.score(X_test, y_test) > joint - 0.03
        chances.append(reloaded(model).predict_proba(X_test))
    assert np.allclose(*chances, atol=1e-6)
    apart = [
        ParetoClassifier().partial_fit(X[y // 2 == n], y[y // 2 == n], task=n, classes=range(10))
        for n in range(5)
    ]
    merged = reduce(ParetoClassifier.merge, apart)
    assert np.allclose(merged.predict_proba(X_test), chances[0], atol=1e-6)


@pytest.mark.parametrize("classes", [2, 3])
def test_with_ample_rows_those_tasks_give_linear_discriminant_analysis(classes):
    rng = np.random.default_rng(0)
    y = rng.choice(classes, 20_000, p=np.arange(1, classes + 1) / sum(range(classes + 1)))
    X = (rng.normal(size=(20_000, 3)) + rng.normal(size=(3, 3))[y]) @ rng.normal(size=(3, 3))
    model = ParetoClassifier()
    for label in range(classes):
        model.partial_fit(X[y == label], y[y == label], classes=range(classes))
    expected = LinearDiscriminantAnalysis().fit(X, y).predict_proba(X)
    assert np.abs(model.predict_proba(X) - expected).max() < 0.01


@pytest.mark.parametrize("is_first", [False, True])
def test_a_shard_with_some_classes_merges_with_one_that_has_all(is_first):
    X, y = load_iris(return_X_y=True)
    rows = {"all": (X[::2], y[::2]), "some": (X[1:100:2], y[1:100:2])}
    shards = [ParetoClassifier().partial_fit(*rows[n], task=n, classes=range(3)) for n in rows]
    model = reduce(ParetoClassifier.merge, shards[::-1] if is_first else shards)
    assert all(model.task_losses()[n] >= true_loss(model, *rows[n]) for n in rows)
    assert model.score(X, y) > 0.9


@pytest.mark.parametrize("explained", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("shape", [(30, 20), (50, 200), (100, 100), (200, 50)])
@pytest.mark.parametrize("fading", [0, 1])
def test_with_few_rows_the_default_ridge_is_as_good_as_cross_validation(shape, explained, fading):
    (rows, dim), gaps = shape, []
    for rng in map(np.random.default_rng, range(100, 108)):
        X = rng.normal(size=(rows + 500, dim)) / np.arange(1, dim + 1) ** fading
        y = X @ rng.normal(size=dim)
        y *= explained**0.5 / y.std()
        y += rng.normal(size=len(y)) * (1 - explained) ** 0.5
        ours, theirs = (
            model.fit(X[:rows], y[:rows]).score(X[rows:], y[rows:])
            for model in (ParetoRegressor(), RidgeCV(np.logspace(-3, 4, 15)))
        )
        gaps.append(ours - theirs)
    assert np.mean(gaps) > -0.05


def unlike_targets(rows, dim=40):
    """Rows with a clean small target, a noisy huge one, pure noise, and a constant."""
    rng = np.random.default_rng(5)
    X = rng.normal(size=(rows + 1000, dim))
    signal, noise = X @ rng.normal(size=(dim, 4)) / dim**0.5, rng.normal(size=(len(X), 4))
    Y = (signal * [1, 1, 0, 0] + noise * [0.1, 1.5, 1, 0]) * [1e-3, 1e3, 1, 1]
    return X[:rows], Y[:rows], X[rows:], Y[rows:]


@pytest.mark.parametrize("loss", ["squared", "huber:100"])
@pytest.mark.parametrize("rows", [30, 60, 150])
def test_each_target_is_fitted_as_well_as_it_would_be_alone(rows, loss):
    X, Y, X_new, Y_new = unlike_targets(rows)
    model = reloaded(ParetoRegressor(loss=loss).fit(X, Y))
    together = r2_score(Y_new[:, :3], model.predict(X_new)[:, :3], multioutput="raw_values")
    alone = [ParetoRegressor(loss=loss).fit(X, Y[:, n]).score(X_new, Y_new[:, n]) for n in range(3)]
    assert together == pytest.approx(alone, abs=0.03)
    assert not model.predict(X_new)[:, 3].any()


def test_minimax_evens_the_forgetting_where_targets_have_ridges_of_their_own():
    X, Y, *_ = unlike_targets(70)
    Y, model = Y * [1e3, 1e-3, 1, 1], ParetoRegressor()
    model.partial_fit(X[:45], Y[:45], task="a").partial_fit(X[45:], -Y[45:], task="b")
    assert len(model.model_.problem.penalties) > 1
    forgetting = model.set_preferences(model.minimax_preferences()).forgetting()
    assert forgetting["a"] == pytest.approx(forgetting["b"], rel=1e-6)


@pytest.mark.parametrize("weight", [1, 0.37, 1e6 / 7])
def test_rows_of_no_weight_do_not_count_against_the_ridge(weight):
    X, Y, X_new, _ = unlike_targets(2000)
    weighted = ParetoRegressor().fit(X, Y[:, 1], sample_weight=weight * (np.arange(2000) < 60))
    expected = ParetoRegressor().fit(X[:60], Y[:60, 1]).predict(X_new)
    assert np.allclose(reloaded(weighted).predict(X_new), expected)


@pytest.mark.parametrize("scale", [1, 1 / 348])
def test_a_few_heavy_rows_do_not_bring_a_ridge_on_an_easy_fit(scale):
    X, Y, X_new, Y_new = unlike_targets(150)
    weights = scale * np.where(np.arange(150) < 2, 100, 1)
    assert ParetoRegressor().fit(X, Y[:, 0], weights).score(X_new, Y_new[:, 0]) > 0.97


def test_the_default_ridge_does_not_overwhelm_hubers_loss_on_large_errors():
    X, Y, X_new, Y_new = unlike_targets(150)
    y, y_new = (1e6 * t[:, 0] + 500 * t[:, 2] for t in (Y, Y_new))
    assert ParetoRegressor(loss="huber").fit(X, y).score(X_new, y_new) > 0.6


def test_a_huge_target_does_not_throw_a_tiny_one_off_under_hubers_loss():
    X, Y, X_new, Y_new = unlike_targets(20, dim=50)
    model = ParetoRegressor(loss="huber").fit(X, Y * [0.1, 1e3, 1, 1])
    assert r2_score(0.1 * Y_new[:, 0], model.predict(X_new)[:, 0]) > 0


def test_a_format_2_file_of_a_clean_and_a_noisy_target_still_fits_the_clean_one():
    X, Y, X_new, _ = unlike_targets(60)
    fields, arrays = ParetoRegressor().fit(X, Y[:, :2] * [1e3, 1e-3]).model_.state()
    del arrays["task.0.spreads"]
    model = ParetoModel.from_state(upgrade(State(fields, arrays), 2), "m")
    exact = ParetoRegressor(ridge=0).fit(X, 1e3 * Y[:, 0]).predict(X_new)
    assert model.fit(X_new)[:, 0] == pytest.approx(exact)


def test_rows_that_have_decayed_do_not_count_against_the_ridge():
    X, Y, X_new, Y_new = unlike_targets(2000)
    model = ParetoRegressor(decay=0.3)
    for part in np.array_split(np.arange(2000), 100):
        model.partial_fit(X[part], Y[part, 1])
    latest = ParetoRegressor().fit(X[-30:], Y[-30:, 1]).score(X_new, Y_new[:, 1])
    assert model.score(X_new, Y_new[:, 1]) > latest - 0.1


def test_a_few_rows_that_lie_on_a_line_are_fitted_exactly():
    assert ParetoRegressor().fit([[0], [1], [2]], [1, 3, 5]).coef_ == pytest.approx([2])


@pytest.fixture(scope="module")
def wine(data):
    tables = {
        c: pd.read_csv(data / "wine" / f"winequality-{c}.csv", sep=";") for c in ("red", "white")
    }
    return {c: (t.to_numpy()[:, :-1], (t.quality >= 6).to_numpy(int)) for c, t in tables.items()}


def gap_to_joint(model, tasks, shares):
    X, y = stacked(tasks)
    weights = np.concatenate([np.full(len(t), shares[n] / len(t)) for n, (_, t) in tasks.items()])
    joint = make_pipeline(StandardScaler(), LogisticRegression(C=1e12, tol=1e-10, max_iter=999))
    joint.fit(X, y, logisticregression__sample_weight=weights)
    ours, best = (log_loss(y, m.predict_proba(X), sample_weight=weights) for m in (model, joint))
    return ours - best


@pytest.mark.parametrize("anchor", ["joint", "own"])
@pytest.mark.parametrize("order", [("red", "white"), ("white", "red")])
def test_red_against_white_is_near_the_joint_optimum(wine, anchor, order):
    model = fitted({name: wine[name] for name in order}, ParetoClassifier(anchor=anchor))
    for red in [0.1, 0.246, 0.5, 0.75, 0.9]:
        model.set_preferences({"red": red, "white": 1 - red})
        gap = gap_to_joint(model, wine, model.preferences_)
        print(anchor, order, red, round(gap, 5))
        assert gap < 0.002


@pytest.mark.parametrize("shuffled", [False, True])
def test_wine_in_300_batches_is_near_the_joint_optimum(wine, shuffled):
    X, y = stacked(wine)
    order = np.random.default_rng(0).permutation(len(y)) if shuffled else np.arange(len(y))
    model = ParetoClassifier()
    for rows in np.array_split(order, 300):
        model.partial_fit(X[rows], y[rows], classes=[0, 1])
    gap = gap_to_joint(model, {"all": (X, y)}, {"all": 1})
    print(shuffled, gap)
    assert gap < 0.005


def test_refining_rounds_converge_to_the_centralised_classifier():
    tasks = {name: (X, (y > 0).astype(int)) for name, (X, y) in conflicting(0).items()}
    server, news = ParetoClassifier(), None
    for _ in range(40):
        step = ParetoClassifier().client_step
        sent = [
            step(*rows, task=n, broadcast=news, refine=True, classes=[0, 1])
            for n, rows in tasks.items()
        ]
        news = server.server_step(sent).broadcast()
    assert np.allclose(server.coef_, ParetoClassifier().fit(*stacked(tasks)).coef_, atol=1e-5)


def test_a_classifier_on_texts(tickets):
    texts, labels = texts_and_labels(tickets / "january.csv")
    model = ParetoClassifier().partial_fit(texts[::2], labels[::2], task="north")
    model = reloaded(model.partial_fit(texts[1::2], labels[1::2], task="south"))
    assert model.predict(["I lost my password"]) == ["login"]
    with pytest.raises(SumfitError, match="lists every class"):
        model.partial_fit(["The app crashes"], ["bug"])


def test_huber_shrugs_off_outliers_and_bounds_its_loss():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 2))
    y = 5000 + X @ [1000, -2000] + rng.normal(size=600) + 1e5 * (rng.random(600) < 0.1)
    model = ParetoRegressor(loss="huber:2")
    for rows in np.array_split(np.arange(600), 6):
        model.partial_fit(X[rows], y[rows])
    assert np.abs(reloaded(model).coef_ - [1000, -2000]).max() < 0.5
    true = sumfit.Huber(2).value(model.predict(X)[:, None], y[:, None]).mean()
    assert true <= model.task_losses()["(unnamed)"] < true + 0.1


class LogCosh:
    def __init__(self, curvature=1.0):
        self.most = curvature

    def value(self, scores, targets):
        return (np.logaddexp(scores - targets, targets - scores) - np.log(2)).sum(axis=1)

    def gradient(self, scores, targets):
        return np.tanh(scores - targets)

    def curvature(self, outputs):
        return self.most


def test_a_users_own_loss(tmp_path):
    X, y = conflicting(0)["a"]
    model = ParetoRegressor(ridge=0, loss=LogCosh()).fit(X, y).save(tmp_path / "m")
    best = minimize(lambda w: np.log(np.cosh(w[0] + X @ w[1:] - y)).mean(), np.zeros(6), tol=1e-9)
    assert np.allclose(weights_of(model), best.x, atol=1e-4)
    assert sumfit.load(tmp_path / "m", loss=LogCosh()).partial_fit(X, y).score(X, y) > 0.5
    with pytest.raises(SumfitError, match="loss=that_loss"):
        sumfit.load(tmp_path / "m").partial_fit(X, y)
    with pytest.raises(SumfitError, match="raise its curvature"):
        ParetoRegressor(loss=LogCosh(0.1)).fit(X, y)


X, Y = conflicting(0)["a"]


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (lambda m: m.partial_fit(X, np.append(Y[1:], np.nan)), "target at row 39"),
        (lambda m: m.partial_fit(X, Y[1:]), "shape"),
        (lambda m: m.partial_fit(X, Y, -np.ones(40)), "negative"),
        (lambda m: m.partial_fit(X, Y, task=["a"] * 40), "one short text"),
        (lambda m: m.partial_fit(X * 1e200, Y), "below 1e"),
        (lambda m: m.set_preferences({"z": 1}), "no task 'z'"),
        (lambda m: m.set_preferences({"a": -1}), "zero or more"),
        (lambda m: m.set_preferences({"a": 0}), "Every preference"),
        (lambda m: m.merge(ParetoClassifier().fit(X, Y > 0)), "different losses"),
        (lambda m: m.merge(ParetoRegressor("poly:2").fit(X, Y)), "different bases"),
    ],
)
def test_a_call_that_fails_changes_nothing(call, why):
    model = fitted(conflicting(0))
    before = saved(model)
    with pytest.raises(SumfitError, match=why):
        call(model)
    assert saved(model) == before


def test_the_ridge_may_change_after_learning():
    tasks = conflicting(0)
    model = fitted(tasks)
    assert not np.allclose(model.coef_, model.set_params(ridge=5).coef_)
    for twin in (reloaded(model), fitted(tasks, ParetoRegressor(ridge=5))):
        assert np.array_equal(weights_of(twin), weights_of(model))
        assert twin.forgetting() == model.forgetting()


@pytest.mark.parametrize("learner", [ParetoRegressor, ParetoClassifier])
def test_a_shard_is_not_merged_twice_unless_that_is_meant(learner):
    shard = learner().fit(X, Y > 0, task="b")
    model = learner().fit(X + 1, Y > 0, task="a").merge(shard)
    with pytest.raises(SumfitError, match="count twice"):
        model.merge(reloaded(shard))
    assert model.merge(shard, force=True).preferences_["b"] == pytest.approx(2 / 3)


def shop(seed, rows=60, **columns):
    """A table and its targets. The target follows ``size``, even where that is then replaced."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"price": rng.normal(size=rows), "size": rng.normal(5, size=rows)})
    table["plan"] = rng.choice(["free", "pro"], rows)
    y = table.price + 3 * table["size"] + (table.plan == "pro") + rng.normal(size=rows) / 10
    return table.assign(**columns), y


def some_gaps(value):
    return lambda table: (table["size"] * value).where(table.index % 3 > 0)


SIZES = {
    "gaps": np.nan,
    "word": "oops",
    "date": "31/12/2026",
    "numbers": lambda table: table["size"],
    "some gaps": some_gaps(1),
    "large, with gaps": some_gaps(1000),
    "zeros, with gaps": some_gaps(0),
}


@pytest.mark.parametrize("how", ["learned", "merged"])
@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize(
    ("kept", "removed", "later"),
    [
        ("gaps", "word", "numbers"),
        ("gaps", "date", "some gaps"),
        ("gaps", "numbers", "word"),
        ("gaps", "large, with gaps", "numbers"),
        ("some gaps", "large, with gaps", "some gaps"),
        ("zeros, with gaps", "large, with gaps", "zeros, with gaps"),
        ("numbers", "gaps", "some gaps"),
    ],
)
def test_after_a_removal_a_model_goes_on_as_its_twin(kept, removed, later, place, how):
    rows = [(name, shop(seed, size=SIZES[kept])) for seed, name in enumerate("ab")]
    model, twin = ParetoRegressor(ridge=0.1), fitted(dict(rows), ParetoRegressor(ridge=0.1))
    rows.insert(place, ("bad", shop(2, size=SIZES[removed], plan="odd")))
    for name, task in rows:
        if how == "learned":
            model.partial_fit(*task, task=name)
        else:
            model.merge(ParetoRegressor(ridge=0.1).fit(*task, task=name))
    model = reloaded(reloaded(model).remove_task("bad"))
    assert model.model_.columns == twin.model_.columns
    assert np.allclose(model.set_params(ridge=0).coef_, twin.set_params(ridge=0).coef_)
    for each in (model, twin):
        each.set_params(ridge=0.1).partial_fit(*shop(3, size=SIZES[later]), task="c")
    asked = shop(4, size=SIZES[later])[0]
    assert np.allclose(model.coef_, twin.coef_)
    assert np.allclose(model.predict(asked), twin.predict(asked))


def test_a_removal_under_a_basis_frees_a_column_but_keeps_the_first_categories():
    model, twin = (ParetoRegressor("poly:2").fit(*shop(0, size=np.nan), task="a") for _ in "ab")
    model.partial_fit(*shop(1, size="oops"), task="bad").remove_task("bad")
    asked, y = shop(2)
    assert np.allclose(*(each.partial_fit(asked, y).predict(asked) for each in (model, twin)))
    model.remove_task("a").remove_task("(unnamed)")
    assert model.model_.columns["kinds"] == ["empty", "empty", "category"]


def test_a_model_whose_only_task_is_removed_reads_its_columns_anew():
    model = ParetoRegressor().fit(*shop(0, size="oops"), task="bad").remove_task("bad")
    assert saved(model.partial_fit(*shop(1))) == saved(ParetoRegressor().fit(*shop(1)))
    named = pd.DataFrame(X, columns=list("pqrst"))
    model = ParetoRegressor().fit(named, Y, task="bad").remove_task("bad").partial_fit(X, Y)
    assert model.model_.columns == {"features": list("pqrst")}


def test_a_removed_word_leaves_rows_with_no_names_as_numbers():
    model, twin = (ParetoRegressor().fit(X, Y, task="a") for _ in "ab")
    model.partial_fit([["oops", 0, 0, 0, 0]], [1], task="bad").remove_task("bad")
    assert np.allclose(model.predict(X), twin.predict(X))


def learn_files(cli, model, *names, more=()):
    for name in names:
        cli("pareto", "learn", model, f"{name}.csv", "--target", "y", *more)


def write(name, rows, **how):
    rows[0].assign(y=rows[1]).to_csv(f"{name}.csv", index=False, **how)


def columns_of(cli, model):
    return cli.json("pareto", "info", model)["columns"]


@pytest.mark.parametrize("marks", [",.", ".,", ",,"])
def test_a_decimal_comma_goes_with_its_task(cli, marks):
    for seed, (name, mark) in enumerate(zip(["bad", "good"], marks, strict=True)):
        write(name, shop(seed), sep=";", decimal=mark)
    learn_files(cli, "m", "bad", "good")
    learn_files(cli, "twin", "good")
    cli("pareto", "remove", "m", "bad")
    assert columns_of(cli, "m") == columns_of(cli, "twin")


def test_a_kind_stays_if_a_kept_task_named_it_and_goes_if_its_file_only_showed_it(cli):
    write("empty", shop(0, size=np.nan))
    write("bad", shop(1))
    learn_files(cli, "named", "empty", more=["--category", "size"])
    learn_files(cli, "named", "bad")
    cli("pareto", "remove", "named", "bad")
    assert columns_of(cli, "named")["kinds"] == ["number", "category", "category"]
    parts = shop(0, size=np.nan, site="good"), shop(1, size="oops", site="bad")
    write("both", [pd.concat(part, ignore_index=True) for part in zip(*parts, strict=True)])
    learn_files(cli, "shown", "both", more=["--task-column", "site"])
    cli("pareto", "remove", "shown", "bad")
    assert columns_of(cli, "shown")["kinds"] == ["number", "empty", "category"]


def test_a_file_of_whole_numbers_does_not_keep_a_removed_comma(cli):
    write("bad", shop(0), sep=";", decimal=",")
    table, y = shop(1, price=np.arange(60) % 7, size=np.arange(60) % 5)
    write("good", (table, y.astype(int)), sep=";")
    learn_files(cli, "m", "bad", "good")
    cli("pareto", "remove", "m", "bad")
    assert "decimal" not in columns_of(cli, "m")


@pytest.mark.parametrize("learner", [ParetoRegressor, ParetoClassifier])
def test_no_call_that_only_reads_changes_a_model(learner):
    tasks = {name: (X, y > y.median()) for name, (X, y) in [("a", shop(0)), ("b", shop(1))]}
    tasks["b"][0].loc[:5, "size"] = np.nan
    model, (new, y) = fitted(tasks, learner()), shop(2, plan="new", price=np.nan)
    before, parameters = saved(model), model.get_params()
    for changes in [{}, {"ridge": 3, "decay": 0.5, "anchor": "own"}]:
        model.set_params(**changes).predict(new)
        model.score(new, y > 15), model.forgetting(), model.pareto_front(5), model.basis_
        model.minimax_preferences(), model.best_under_caps("a", {"b": 9})
        model.client_step(new, y > 15, broadcast=model.broadcast(), task="a", refine=True)
        learner().merge(model).partial_fit(new, y > 15, task="a").remove_task("b")
        model.coef_[:] = 0
        assert saved(model.set_params(**parameters)) == before
    assert np.allclose(model.coef_, fitted(tasks, learner()).coef_)
