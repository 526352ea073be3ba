"""What is particular to exact memory, and going on from a model of another memory."""

from pathlib import Path

import numpy as np
import pytest
from helpers import blobs, random_batches, reloaded, saved

import sumfit
from sumfit import Classifier, SumfitError

FORMAT_1 = Path(__file__).parent / "saved" / "1"


@pytest.mark.parametrize(("rows", "width"), [(10, 80), (10, 20), (300, 80), (300, 20), (300, 0)])
def test_a_class_keeps_its_own_sums_and_they_give_its_scatter(rows, width):
    X, y = blobs(2 * rows, classes=2)
    summary = reloaded(Classifier(width=width).fit(X, y)).model_.sums
    h, record = summary.expansion(X[y == "c1"]).astype(float), summary.classes["c1"]
    assert (record.count, record.squares) == (rows, (h**2).sum())
    assert np.array_equal(record.sums, h.sum(axis=0))
    assert np.array_equal(record.products, (h.T @ h)[np.triu_indices(width, m=80)])
    scatter, factor = np.cov(h.T) * (rows - 1), record.scatter.factor.astype(float)
    nystrom = scatter[:, :width] @ np.linalg.pinv(scatter[:width, :width], 1e-9) @ scatter[:width]
    assert np.allclose(factor.T @ factor, nystrom, atol=1e-5 * scatter.max())
    assert record.scatter.missing == pytest.approx(np.trace(scatter - nystrom), abs=1)
    assert (record.scatter.missing < 1) == (width >= min(rows - 1, 80))


def test_retiring_a_label_erases_it_and_its_corrections():
    X, y = blobs(noise=3)
    others = y != "c0"
    model = Classifier().fit(X, y).set_prior({"c0": 2, "c1": 1}).correct(X[:1] + 1, ["c0"])
    never = Classifier().fit(X[others], y[others]).set_prior({"c1": 1})
    assert saved(reloaded(model).retire_label("c0")) == saved(never)


def test_the_laws_hold_when_even_the_features_are_cut():
    X, y = blobs(600, 300, classes=100)
    joint, model = Classifier(budget="32KiB").fit(X, y), Classifier(budget="32KiB")
    for rows in random_batches(len(y), np.random.default_rng(3), most=9):
        model.merge(reloaded(Classifier(budget="32KiB").fit(X[rows], y[rows])))
    assert (joint.width_, joint.model_.sums.expansion.width < 300) == (0, True)
    assert saved(model) == saved(joint) == saved(Classifier().fit(X, y).shrink("32KiB"))
    assert joint.score(*blobs(200, 300, classes=100, seed=1)) == 1
    with pytest.raises(SumfitError, match="narrow the model"):
        joint.merge(Classifier(budget="20KiB").fit(X + 1, y))


def test_a_small_model_has_a_small_file():
    assert len(saved(Classifier().fit(*blobs(32, 384, classes=4)))) < 2**19


@pytest.mark.parametrize("name", ["exact", "multilabel"])
def test_format_1_opens_as_wide_memory_and_merges_with_a_shard_like_it(name):
    model = sumfit.load(FORMAT_1 / f"{name}.sumfit")
    X = np.random.default_rng(0).normal(size=(9, model.n_features_in_))
    y = [0] * 9
    assert (model.memory, model.model_.prior) == ("wide", "balanced")
    before, shard = model.digest(), Classifier.like(FORMAT_1 / f"{name}.sumfit").fit(X, y)
    learned = sumfit.load(FORMAT_1 / f"{name}.sumfit").partial_fit(X, y)
    assert model.merge(shard).digest() == learned.digest()
    assert reloaded(model).model_.prior == "balanced"
    assert model.forget(X, y).digest() == before


def test_a_shard_of_another_memory_is_refused_with_the_remedy():
    X, y = blobs()
    with pytest.raises(SumfitError, match=r"'wide' and 'exact'.*Classifier.like\(model\)"):
        Classifier(memory="wide", width=80).fit(X, y).merge(Classifier().fit(X + 1, y))


def test_like_takes_the_encoder_of_an_estimator():
    def halved(x):
        return np.asarray(x) / 2

    X, y = blobs()
    model = Classifier(halved, seed=4, budget="64KiB").fit(X[:99], y[:99])
    for learn in ("fit", "partial_fit"):
        shard = getattr(Classifier.like(model), learn)(X[99:], y[99:])
        whole = Classifier(halved, seed=4, budget="64KiB").fit(X, y)
        assert shard.merge(model).digest() == whole.digest()


def test_like_on_the_command_line_takes_the_settings_and_the_order_of_columns(cli):
    Path("a.csv").write_text("u,v,kind\n1,5,p\n2,3,q\n")
    Path("b.csv").write_text("kind,v,u\np,6,1\nq,2,3\n")
    settings = "--memory", "wide", "--seed", 7, "--budget", "1MiB", "--label", "kind"
    cli("learn", "a", "a.csv", *settings)
    cli("learn", "b", "b.csv", "--like", "a")
    cli("learn", "whole", "a.csv", "b.csv", *settings)
    cli("merge", "a", "b")
    assert Path("a").read_bytes() == Path("whole").read_bytes()
    cli("learn", "other", "a.csv", "--label", "kind")
    assert "different methods" in cli.refusal("learn", "other", "b.csv", "--like", "a")
    assert "no model absent" in cli.refusal("learn", "c", "b.csv", "--like", "absent")
