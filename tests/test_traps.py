"""Inputs on which a closed-form readout goes wrong unless it takes care."""

import numpy as np
import pytest
from helpers import blobs, features
from scipy import sparse
from sklearn import datasets
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import cross_val_score

from sumfit import Classifier


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_raw_columns_do_as_well_as_lda(name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    ours, lda = (
        cross_val_score(m, X, y).mean() for m in [Classifier(), LinearDiscriminantAnalysis()]
    )
    assert ours >= lda - 0.02


def test_classes_along_a_line():
    y = np.arange(400) % 4
    X = np.random.default_rng(0).normal(size=(400, 2)) + 8 * (1 + y[:, None])
    assert Classifier().fit(X[:200], y[:200]).score(X[200:], y[200:]) > 0.99


def test_units_offsets_and_constant_columns_do_not_matter_to_raw_columns():
    X, y = blobs(300, 4)
    changed = np.column_stack([X * [1e-20, 1, 1e20, 1] + [0, 1.7e9, 0, 0], np.full(300, 0.1)])
    plain = np.column_stack([X, np.zeros(300)])
    chances = [Classifier().fit(rows, y).predict_proba(rows) for rows in (plain, changed)]
    assert np.abs(np.subtract(*chances)).mean() < 0.02  # only the logarithms differ


@pytest.mark.parametrize("dim", [1000, 6000])
def test_input_wider_than_the_width_is_projected_not_cut(dim):
    X, y = blobs(600, 100, noise=0.5)
    X = np.hstack([0.1 * np.random.default_rng(0).normal(size=(600, dim - 100)), X])
    model = Classifier(budget="64KiB").fit(X[:400], y[:400])
    assert model.width_ < 250
    assert model.score(X[400:], y[400:]) > 0.95


def test_very_wide_sparse_input():
    rng = np.random.default_rng(0)
    y = np.arange(400) % 4
    topical = 250_000 * y[:, None] + rng.integers(30, size=(400, 6))
    words = np.hstack([topical, rng.integers(2**20, size=(400, 6))]).ravel()
    X = sparse.csr_array((np.ones(4800), words, np.arange(0, 4801, 12)), shape=(400, 2**20))
    assert Classifier(budget="1MiB").fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.95


@pytest.mark.parametrize("fault", ["offset", "huge dimensions"])
def test_a_common_offset_or_huge_dimensions_cost_little(data, fault):
    X, y, X_test, y_test = features(data, "banking77")
    rng = np.random.default_rng(0)
    shift = 5 * X.std(dtype=float) * rng.normal(size=384) if fault == "offset" else 0
    scale = np.where(np.arange(384) < 3, 30, 1) if fault == "huge dimensions" else 1
    model = Classifier(budget="1MiB").fit(X * scale + shift, y)
    assert model.score(X_test * scale + shift, y_test) > 0.86


@pytest.mark.parametrize("offset", [0, 20])
def test_rows_repeated_a_million_times_still_solve(offset):
    X, y = blobs(250, noise=2)
    model = Classifier(width=600, columns="embeddings").fit(X[:50] + offset, y[:50])
    before = model.score(X[50:] + offset, y[50:])
    for _ in range(16):
        model.merge(model, force=True)
    assert model.score(X[50:] + offset, y[50:]) > before - 0.1


@pytest.mark.parametrize("dim", [3, 80])
def test_degenerate_rows_give_finite_probabilities(dim):
    for X, y in [
        (np.zeros((4, dim)), [0, 0, 1, 1]),
        (np.ones((1, dim)), [7]),
        (np.eye(2, dim), [0, 1]),
    ]:
        chances = Classifier(width=100).fit(X, y).predict_proba(X)
        assert np.allclose(chances.sum(axis=1), 1)


@pytest.mark.parametrize("memory", ["exact", "compact"])
def test_a_class_of_one_row_does_not_claim_the_others(memory):
    X, y = blobs(3000, 100, classes=11, noise=2)
    first = np.flatnonzero(y == "c0")[0]
    rest = np.flatnonzero(y != "c0")
    model = Classifier(width=1500, memory=memory).fit(X[rest[:1000]], y[rest[:1000]])
    before = model.score(X[rest[1000:]], y[rest[1000:]])
    model.partial_fit(X[[first]], ["c0"])
    assert model.score(X[rest[1000:]], y[rest[1000:]]) > before - 0.03
    assert model.predict(X[[first]]) == ["c0"]


def test_classes_of_five_rows_are_recalled(data):
    X, y, X_test, y_test = features(data, "clinc150")
    rare = np.unique(y)[::5]
    keep = ~np.isin(y, rare) | (np.arange(len(y)) % 20 == 0)
    rows = np.isin(y_test, rare)
    assert Classifier().fit(X[keep], y[keep]).score(X_test[rows], y_test[rows]) > 0.75


def test_a_class_of_one_row_stores_its_features():
    """Keeping no examples is not privacy, as the docs warn."""
    X, y = blobs(50)
    summary = Classifier(width=80).fit(X, ["alone", *y[1:]]).model_.sums
    recovered = summary.classes["alone"].sums @ summary.expansion.weights
    assert np.corrcoef(recovered, X[0])[0, 1] > 0.99
