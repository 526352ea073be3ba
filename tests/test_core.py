"""The exact form's parts, each against a slow and obvious oracle."""

import numpy as np
import pytest
from helpers import blobs
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from sumfit import Classifier
from sumfit.errors import parse_size
from sumfit.linalg import inner
from sumfit.linalg.gram import Gram
from sumfit.model.answers import readout_of
from sumfit.sums import wide
from sumfit.sums.base import Room, Targets
from sumfit.sums.expansion import FLOAT32_ROWS, FOLDED_COLUMNS, PEAK, Expansion, hartley_wave
from sumfit.sums.wide import WideSums


@given(st.integers(1, 12))
def test_gram_operations_match_a_dense_matrix(order):
    rows = np.random.default_rng(order).normal(size=(20, order))
    gram, full = Gram.of(order, [rows[:7], rows[7:]], np.float64), rows.T @ rows
    assert np.allclose(gram.diagonal(), full.diagonal())
    kept = (order + 1) // 2
    assert np.allclose(gram.leading(kept).triangle(), full[np.tril_indices(kept)])
    expected = np.linalg.solve(rows[2:].T @ rows[2:] + 3 * np.eye(order), rows.T).T
    factor = gram.cholesky(3, np.float64, less=rows[:2])
    assert np.allclose(factor.solve(rows), expected)
    assert np.allclose(factor.solve(rows[:1]), expected[:1])


@given(
    st.tuples(*[st.integers(0, 4)] * 3),
    st.sampled_from("CF"),
    st.sampled_from("CF"),
    st.integers(1, 2),
)
@settings(max_examples=200)
def test_inner_is_a_matrix_product_for_any_layout(shape, first, second, step):
    rng, (rows, others, columns) = np.random.default_rng(0), shape
    a = np.asarray(rng.normal(size=(rows, columns * step)), order=first)[:, ::step]
    b = np.asarray(rng.normal(size=(others, columns)), np.float32, order=second)
    assert np.allclose(inner(a, b), a @ b.T)


def test_sums_stay_exact_past_what_a_float32_holds():
    X, _ = blobs(3, 70)
    copies = 3 * FLOAT32_ROWS + 1
    empty = WideSums.empty(70, {"seed": 0, "width": 80}, Room())
    rows = empty.prepare(X)[0]
    summary = empty.update(np.tile(rows[:1], (copies, 1)), Targets.of([0] * copies), 1, None)
    summary = summary.update(rows[1:], Targets.of([0, 1]), 1, None)
    h = empty.expansion(X).astype(np.int64)
    expected = (h.T * [copies, 1, 1]) @ h
    assert expected.max() > 2**24
    assert np.array_equal(summary.state().arrays["gram"], expected[np.tril_indices(80)])


@pytest.mark.parametrize("dim", [65, 384, 5000])
def test_features_depend_on_the_direction_alone_and_not_on_the_width(dim):
    X = np.random.default_rng(0).standard_t(2, size=(30, dim)).astype(np.float16)
    wide = Expansion(dim, 900, 0)(X)
    assert np.abs(wide).max() <= PEAK
    assert np.array_equal(wide, np.rint(wide))
    assert np.array_equal(wide[:, :70], Expansion(dim, 70, 0)(X))
    assert np.array_equal(wide, Expansion(dim, 900, 0)(sparse.csr_array(X.astype(np.float32))))
    for scale in [2.0**-1000, 2.0**1000]:
        assert np.array_equal(wide, Expansion(dim, 900, 0)(X.astype(np.float64) * scale))


def test_no_weight_is_near_a_rounding_tie():
    waves = np.concatenate([hartley_wave(dim) for dim in range(65, FOLDED_COLUMNS + 1)])
    assert np.abs(waves % 1 - 0.5).min() > 1e-10


def test_scores_follow_their_formula():
    X, y = blobs(303, noise=3)
    y[:3] = ["one", "two", "two"]
    model = Classifier(memory="wide", width=200).fit(X, y)
    summary = model.model_.sums
    h = summary.expansion(X).astype(np.float64)
    own = np.searchsorted(model.classes_, y)
    n = np.bincount(own)
    means = np.array([h[own == c].mean(axis=0) for c in range(len(n))])
    scatter = (h - means[own]).T @ (h - means[own])
    penalty, g = max(readout_of(model.model_).tried), means.mean(axis=0)
    p = np.linalg.solve(scatter + penalty * np.eye(200), (means - g).T)
    s, k = (h - g) @ p, np.diag((means - g) @ p)
    cosine = s * np.sqrt((1 + 2 / n) / (k * k.mean()))
    lda = (s - k * np.maximum(1 - 2 / n, 0.2) / 2) / k.mean()
    readout = readout_of(model.model_)
    scores = readout.read(X, np.arange(len(n))).logits / readout.sharpness
    factors, unit, bend = readout.tail
    expected = unit * np.arcsinh(bend * factors * (0.6 * cosine + 0.4 * lda) / unit)
    assert np.allclose(scores, expected / np.arcsinh(bend), atol=1e-4)


def test_predicting_between_single_rows_agrees_with_a_fresh_solve():
    X, y = blobs(500, noise=3)
    y[310:313] = "c9"
    model = Classifier(memory="wide", width=300).fit(X[:300], y[:300])
    model.predict(X[:1])
    reused = 0
    for row in range(300, 500):
        warm = model.partial_fit(X[row : row + 1], y[row : row + 1]).decision_function(X[:20])
        reused += all(fit.terms for fit in readout_of(model.model_).tried.values())
        if row % 10 == 1:
            fresh = Classifier(memory="wide", width=300).fit(X[: row + 1], y[: row + 1])
            assert np.allclose(warm, fresh.decision_function(X[:20]), atol=1e-3)
    assert reused > 190


@pytest.mark.parametrize(
    ("size", "expected"),
    [("16MiB", 2**24), ("1.5 kib", 1536), ("2MB", 2_000_000), (4096, 4096), (1e6, 10**6)],
)
def test_sizes(size, expected):
    assert parse_size(size) == expected


@pytest.mark.parametrize(("width", "rows"), [(1101, 1800), (1100, 1800), (171, 80_000)])
@pytest.mark.parametrize("weight", [1, 3])
def test_the_cpus_8_bit_products_give_the_sums_that_blas_does(width, rows, weight, monkeypatch):
    X, y = blobs(rows, 70)
    empty = WideSums.empty(70, {"seed": 0, "width": width}, Room())
    prepared, labels = empty.prepare(X)[0], y.tolist()
    start = empty.update(prepared[:5], Targets.of(labels[:5]), 1, None)

    def sums_with(int8_work):
        monkeypatch.setattr(wide, "INT8_WORK", int8_work)
        return start.update(prepared, Targets.of(labels), weight, None).state().arrays

    found, expected = sums_with(0), sums_with(2**62)
    assert all(np.array_equal(found[name], expected[name]) for name in expected)
