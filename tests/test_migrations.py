"""Files of earlier formats are converted on loading, and lose nothing by that."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import blobs, reloaded, saved

import sumfit
from sumfit import Classifier
from sumfit.hardware import onnx_session

SAVED = Path(__file__).parent / "saved"


def rows_of(model):
    """The rows that the samples learned."""
    y = np.arange(12) % 3
    waves = np.cos(np.outer(y + 1, np.arange(model.n_features_in_)))
    return waves + np.sin(np.arange(12))[:, None] / 2, y


def test_raw_columns_are_the_table_that_their_rows_give():
    model = sumfit.load(SAVED / "1" / "columns.sumfit")
    X, y = rows_of(model)
    # Added to sums that have no logarithms, a table's rows keep none either.
    twin = reloaded(model).partial_fit(X[:1], y[:1]).forget(X, y).partial_fit(X[1:], y[1:])
    assert saved(twin) == saved(model)


def test_small_classes_of_format_2_hold_what_their_rows_give():
    model = sumfit.load(SAVED / "2" / "classes.sumfit")
    twin = Classifier.like(model).fit(*rows_of(model))
    held = [[record.held for record in m.model_.sums.classes.values()] for m in (model, twin)]
    assert held[0] == held[1] and min(held[0]) < model.width_


def test_small_classes_of_format_2_shrink_in_tasks_and_beside_columns():
    path = SAVED / "2" / "beside" / "small_tasks.sumfit"
    model, rng = sumfit.load(path), np.random.default_rng(0)
    X = [{"embedding": rng.normal(size=80).tolist(), "shop": shop} for shop in "ab" * 6]
    twin = Classifier.like(model).partial_fit(X, list("xxyy" * 3), task=[1] * 6 + [2] * 6)
    twin.merge(model, force=True).subtract(model, force=True)  # which drops its table's squares
    assert model.digest() == twin.digest()
    assert len(saved(model)) == pytest.approx(len(saved(twin)), abs=64)  # but for its history
    assert len(saved(model)) < 0.6 * path.stat().st_size


def test_raw_columns_take_tasks_and_gaps():
    model = sumfit.load(SAVED / "1" / "columns.sumfit")
    (X, y), digest = rows_of(model), model.digest()
    X[0, 0] = np.nan
    assert reloaded(model.partial_fit(X, y, task="later")).score(X, y) == 1
    assert model.remove_task("later").digest() == digest


@pytest.mark.parametrize(
    "path", sorted(SAVED.glob("*/*calibrated.sumfit")), ids=lambda p: f"{p.parent.name}-{p.stem}"
)
def test_a_calibrated_model_keeps_its_readout_and_exports_it(path, tmp_path):
    model, expected = reloaded(sumfit.load(path)), json.loads(path.with_suffix(".json").read_text())
    X = rows_of(model)[0].astype(np.float32)
    assert model.model_.metadata.calibration.former_solver
    if "predict_proba" in expected:  # as the release that saved it answered
        assert np.allclose(model.predict_proba(X), expected["predict_proba"], atol=1e-4)
        assert np.allclose(model.out_of_scope(X), expected["out_of_scope"], atol=1e-3)
    model.export(tmp_path / "m.onnx")
    found = onnx_session(tmp_path / "m.onnx", 1).run(None, {"embeddings": X})[0]
    assert np.allclose(found, model.predict_proba(X), atol=2e-4)


@pytest.mark.parametrize("memory", ["exact", "compact"])
def test_a_calibration_of_format_2_holds_on_the_lazy_readout(memory):
    """The samples learned ``blobs(300, 70, 12, 0, 2.5)``, and were calibrated on 3,000 more."""
    model = reloaded(sumfit.load(SAVED / "2" / "sure" / f"{memory}.sumfit"))
    X, y = blobs(4000, 70, 12, 2, 2.5)
    covered = [own in found for own, found in zip(y, model.predict_sets(X, 0.95), strict=True)]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.015)
    assert np.mean(model.predict(X, abstain=0.05) == None) == pytest.approx(0.05, abs=0.02)  # noqa: E711
    assert model.predict_proba(X).max(axis=1).mean() == pytest.approx(model.score(X, y), abs=0.04)
