"""What is particular to exact memory, and going on from a model of another memory."""

from pathlib import Path

import numpy as np
import pytest
from helpers import blobs, random_batches, reloaded, saved

import sumfit
from sumfit import Classifier, SumfitError
from sumfit.sums import in_full
from sumfit.sums.base import Targets
from sumfit.sums.scatter import weighted_scatter

FORMAT_1 = Path(__file__).parent / "saved" / "1"


@pytest.mark.parametrize(("rows", "width"), [(10, 80), (10, 20), (300, 80), (300, 20), (300, 0)])
def test_a_class_keeps_its_own_sums_and_they_give_its_scatter(rows, width):
    X, y = blobs(2 * rows, classes=2)
    summary = reloaded(Classifier(width=width).fit(X, y)).model_.sums
    h, record = summary.expansion(X[y == "c1"]).astype(float), summary.classes["c1"]
    assert (record.count, record.squares) == (rows, (h**2).sum())
    assert np.array_equal(record.sums, h.sum(axis=0))
    assert np.array_equal(record.holding(width).products, (h.T @ h)[np.triu_indices(width, m=80)])
    scatter, factor = np.cov(h.T) * (rows - 1), record.moments.factor.astype(float)
    nystrom = scatter[:, :width] @ np.linalg.pinv(scatter[:width, :width], 1e-9) @ scatter[:width]
    assert np.allclose(factor.T @ factor, nystrom, atol=1e-5 * scatter.max())
    missing = weighted_scatter([record.moments], np.ones(1)).missing
    assert missing == pytest.approx(np.trace(scatter - nystrom), abs=1)
    assert (missing < 1) == (width >= min(rows - 1, 80))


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


@pytest.mark.parametrize(("rows", "most"), [(5, 0.4 * 2**20), (50, 2 * 2**20)])
@pytest.mark.parametrize("tasks", [1, 2])
def test_a_small_model_has_a_small_file(rows, most, tasks):
    X, y = blobs(20 * rows, 768, classes=20)
    task = None if tasks == 1 else np.unique(y, return_inverse=True)[1] % tasks
    assert len(saved(Classifier(budget="64MiB").fit(X, y, task=task))) < most


def awkward_rows(rng, count, dim):
    """Rows with copies, opposites and zeros, and with pairs that differ in only a few features."""
    X = rng.normal(size=(count, dim))
    for row in range(1, count):
        earlier = X[rng.integers(row)]
        near = earlier + rng.normal(size=dim) * 10 ** rng.uniform(-3, -1.5)
        X[row] = [X[row], X[row], earlier, -earlier, 0 * earlier, near, near][rng.integers(7)]
    return X


def fewest_rows(h, width):
    """The oracle: the first step at which the leading features have all of the rank, and 4 more."""
    rank = np.linalg.matrix_rank(h)
    steps = (n for n in range(8, width, 8) if n >= rank + 4)
    return next((n for n in steps if np.linalg.matrix_rank(h[:, :n]) == rank), width)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(12))
def test_a_class_holds_the_fewest_rows_as_it_grows_past_the_width_and_shrinks_back(seed):
    rng = np.random.default_rng(seed)
    X, width = awkward_rows(rng, 250, 96), [96, 60, 37][seed % 3]
    model, held = Classifier(width=width, columns="embeddings"), []

    def fresh(rows):
        return Classifier(width=width, columns="embeddings").fit(X[rows], ["a"] * len(rows))

    def check(rows):
        sums = reloaded(model).model_.sums
        h = sums.expansion.cap_lengths(sums.expansion(X[rows])).astype(float)
        record, gram = sums.classes["a"], (h.T @ h)[np.triu_indices(width, m=96)]
        assert np.array_equal(record.holding(width).products, gram)
        assert record.held == fewest_rows(h, width)
        assert saved(model) == saved(fresh(rows))
        held.append(record.held)

    parts = np.split(rng.permutation(250), [1, 2, 5, 6, 14, 30, 55, 90])
    for n, part in enumerate(parts):
        shard = fresh(part)
        model = (
            model.merge(shard, force=True)
            if n % 2
            else model.partial_fit(X[part], ["a"] * len(part))
        )
        check(np.concatenate(parts[: n + 1]))
    for n, part in enumerate(parts[:0:-1]):
        model = model.subtract(fresh(part)) if n % 2 else model.forget(X[part], ["a"] * len(part))
        check(np.concatenate(parts[: len(parts) - n - 1]))
    assert (held[0], max(held), held[-1]) == (8, width, 8)


@pytest.mark.parametrize("copies", [1000, 2**16 - 9, 2**16])
def test_many_copies_of_a_few_rows_lose_nothing(copies):
    X = np.random.default_rng(0).normal(size=(9, 80))
    sums = Classifier(columns="embeddings").fit(X, ["a"] * 9).model_.sums
    heavy = sums.update(sums.prepare(X[:1])[0], Targets.of(["a"]), copies, None).classes["a"]
    h = sums.expansion(X).astype(float)
    gram = h.T @ h + copies * np.outer(h[0], h[0])
    assert np.array_equal(heavy.holding(80).products, gram[np.triu_indices(80)])
    assert heavy.held == (16 if copies < 2**16 else 80)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_small_class_refuses_a_row_that_it_never_had_even_by_force():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(13, 64))
    X = np.vstack([np.repeat(rows[:12], 60, axis=0), rng.normal(size=(12000, 64))])
    model = Classifier(columns="embeddings", budget=60000).fit(X, ["a"] * 720 + ["b"] * 12000)
    with pytest.raises(SumfitError, match="never learned"):
        model.forget(rows[12:], ["a"], force=True)
    assert model.forget(rows[:1], ["a"], force=True).class_count_[0] == 719


def test_a_small_class_is_solved_as_if_it_held_every_row():
    sums = Classifier().fit(*blobs(40, classes=2)).model_.sums
    small, full = sums.classes["c0"], in_full(sums).classes["c0"]
    assert small.held < full.held
    scatters = [record.moments.factor.T @ record.moments.factor for record in (small, full)]
    assert np.allclose(*scatters, atol=1e-2)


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
