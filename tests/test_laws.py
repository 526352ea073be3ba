"""The laws of exact and wide memory. The oracle is one model that learned the rows in one call."""

import copy
import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from helpers import blobs, random_batches, reloaded, saved, texts_and_labels
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from threadpoolctl import threadpool_limits

from sumfit import BudgetError, Classifier, SumfitError
from sumfit.model.ledger import SHORT
from sumfit.model.tasks import Timeline
from sumfit.operations.reports import info

seeds = st.integers(0, 2**32)
dims = st.sampled_from([7, 65, 100, 400])


@pytest.fixture(params=["exact", "wide"])
def make(request):
    """Wide memory for tables is tested among models that share its encoder, in test_columns.py."""
    columns = "embeddings" if request.param == "wide" else None
    return partial(Classifier, memory=request.param, columns=columns)


@given(seeds, dims, st.sampled_from([40, 400, 550, 3000]), st.sampled_from([1, 2]))
def test_any_order_batching_sharding_and_reloading_gives_the_same_file(
    make, seed, dim, rows, threads
):
    rng = np.random.default_rng(seed)
    X, y = blobs(rows, dim, classes=12, seed=seed)
    shards = [make(budget="80KiB") for _ in range(3)]
    used = set()
    with threadpool_limits(threads):
        for batch in random_batches(rows, rng, most=12):
            shard = rng.integers(3)
            used.add(shard)
            layout = [np.ascontiguousarray, np.asfortranarray, sparse.csr_array][rng.integers(3)]
            shards[shard].partial_fit(layout(X[batch]), y[batch])
            if rng.random() < 0.3:
                shards[shard] = reloaded(shards[shard])
        merged = make(budget="80KiB")
        for shard in rng.permutation(list(used)):
            merged.merge(shards[shard])
    assert saved(merged) == saved(make(budget="80KiB").fit(X, y))


@pytest.mark.parametrize("dim", [7, 80])
def test_one_row_or_one_class_at_a_time_gives_the_same_file(make, dim):
    X, y = blobs(300, dim)
    by_row, by_class = make(budget="64KiB"), make(budget="64KiB")
    for row in range(len(y)):
        by_row.partial_fit(X[row : row + 1], y[row : row + 1])
    for label in np.unique(y)[::-1]:
        by_class.partial_fit(X[y == label], y[y == label])
    assert saved(by_row) == saved(by_class) == saved(make(budget="64KiB").fit(X, y))


@given(seeds, dims, st.sampled_from([3, 300]), st.booleans())
def test_unlearning_leaves_the_file_of_a_model_that_never_saw_the_rows(
    make, seed, dim, rows, by_model
):
    X, y = blobs(200, dim, seed=seed)
    gone, labels = blobs(rows, dim, seed=seed + 1)
    labels = np.where(np.arange(rows) % 3, labels, "secret")
    model = make(width=150).fit(gone, labels).partial_fit(X, y)
    if by_model:
        model.subtract(make(width=150).fit(gone, labels))
    else:
        model.forget(gone[::-1], labels[::-1])
    assert saved(model) == saved(make(width=150).fit(X, y))


def test_width_does_not_return_after_forget(make):
    X, y = blobs(5000, 100)
    model = make(budget="32KiB").fit(X, y)
    width = model.width_
    model.forget(X[100:], y[100:], force=True)
    assert model.width_ == width < make(budget="32KiB").fit(X[:100], y[:100]).width_
    assert model.digest() == make(width=width).fit(X[:100], y[:100]).digest()


def test_a_huge_value_that_is_forgotten_leaves_its_column_intact():
    (X, y), make = blobs(100, 5), Classifier
    typo = X[:1] * [1, 1e30, 1, 1, 1]
    assert saved(make().fit(typo, ["c0"]).partial_fit(X, y).forget(typo, ["c0"])) == saved(
        make().fit(X, y)
    )


def test_a_model_can_forget_everything_and_go_on(make):
    X, y = blobs()
    model = reloaded(make(width=100).fit(X, y).forget(X, y))
    with pytest.raises(SumfitError, match="no classes"):
        model.predict(X)
    assert saved(model.partial_fit(X[:9], y[:9])) == saved(make(width=100).fit(X[:9], y[:9]))


@given(seeds, st.integers(20_000, 300_000), st.sampled_from([50, 2000]))
def test_shrink_gives_the_file_of_a_model_that_always_had_that_budget(make, seed, budget, rows):
    X, y = blobs(rows, 300, seed=seed)
    shrunk = make(budget="400KiB").fit(X[20:], y[20:]).shrink(budget)
    assert saved(shrunk.partial_fit(X[:20], y[:20])) == saved(make(budget=budget).fit(X, y))


@given(seeds, st.integers(40_000, 200_000))
def test_the_file_stays_within_budget_as_classes_arrive(make, seed, budget):
    rng = np.random.default_rng(seed)
    model = make(budget=budget)
    for step in range(6):
        labels = [f"{step}-{n}-" + '"é\\' * rng.integers(10) for n in range(10)]
        model.partial_fit(rng.normal(size=(300, 70)), labels * 30)
        assert len(saved(model)) <= budget


@pytest.mark.parametrize("dim", [7, 70])
def test_a_billion_rows_neither_overflow_nor_outgrow_the_budget(make, dim):
    X, y = blobs(4, dim, classes=2)  # few rows, repeated, push every sum towards its bound
    model = make(budget="100KiB").fit(X, y)
    for _ in range(28):
        model.merge(copy.deepcopy(model), force=True)
        assert len(saved(model)) <= 100 * 1024
    model = reloaded(model)
    assert model.class_count_.sum() == 2**30
    assert model.score(X, y) == 1
    once = make(width=model.width_).fit(X, y).model_.sums
    less = model.model_.sums.add(once, 1 - 2**28)
    left = replace(model.model_, timeline=Timeline.of(less))
    assert left.digest() == make(width=model.width_).fit(X, y).digest()


@pytest.mark.parametrize(("dim", "classes"), [(80, 3), (80, 200), (30, 20)])
def test_a_budget_too_small_is_refused_with_the_least_that_would_do(make, dim, classes):
    X, y = blobs(20_000, dim, classes)
    X, y = X[np.argsort(y)], np.sort(y)
    with pytest.raises(BudgetError, match="least that would do") as refusal:
        make(budget=1000).fit(X, y)
    least = refusal.value.least
    assert len(saved(make(budget=least).fit(X, y))) <= least
    with pytest.raises(BudgetError):
        make(budget=least - 1024).fit(X, y)


@given(seeds, dims)
def test_forgetting_what_was_not_learned_is_refused(make, seed, dim):
    X, y = blobs(100, dim, seed=seed)
    model = make(width=80).fit(X[1:], y[1:]).forget(X[1:2], y[1:2])
    before = saved(model)
    other = "c0" if y[2] != "c0" else "c1"
    for rows, labels, why in [
        ([5, 0], y[[5, 0]], "row 1: it was never learned"),
        ([1], y[[1]], "already forgotten"),
        ([3, 3], y[[3, 3]], "more times"),
        ([2], [other], f"learned as '{y[2]}'"),
        ([2], ["new"], "learned as"),
    ]:
        with pytest.raises(SumfitError, match=why):
            model.forget(X[rows], labels, force=True)
        with pytest.raises(SumfitError, match="never learned"):
            model.subtract(make(width=80).fit(X[rows], labels))
    assert saved(model) == before


def test_fingerprints_last_to_a_million_rows_at_the_default_budget(make):
    X, y = blobs(978, 70)
    model = make().fit(X[1:], y[1:])
    for _ in range(10):
        model.merge(model, force=True)
    model = reloaded(model)
    assert model.class_count_.sum() > 1_000_000
    assert len(saved(model)) <= 16 * 2**20
    with pytest.raises(SumfitError, match="never learned"):
        model.forget(X[:1], y[:1])
    assert model.erase(X[1:2]) == 1024
    more = blobs(60_000, 70, seed=1)
    with pytest.warns(UserWarning, match="erase takes only IDs. For other rows"):
        model.partial_fit(*more)
    with pytest.raises(SumfitError, match=r"Cannot find these inputs.*to forget\."):
        model.erase(X[2:3])
    with pytest.raises(SumfitError, match="never learned"):
        reloaded(model).forget(more[0][:9], more[1][:9]).forget(X[:1], y[:1])
    with pytest.warns(UserWarning, match="more rows and corrections than its budget"):
        model.merge(model, force=True)


def test_a_shard_does_not_cost_a_model_its_fingerprints_unless_by_force():
    X, y = blobs(1000, 70, 2)
    model, shard = Classifier().fit(X[:9], y[:9]), Classifier(budget="64KiB").fit(X[9:], y[9:])
    with pytest.raises(SumfitError, match="erase would be refused"):
        model.merge(shard)
    assert info(model.model_)["can_erase"]
    with pytest.warns(UserWarning, match="erase takes only IDs"):
        assert not info(model.merge(shard, force=True).model_)["can_erase"]


def test_fingerprints_are_cut_short_before_a_correction_is_lost():
    X, y = blobs(400, 70, 2)
    model = Classifier(budget="64KiB").fit(X[:330], y[:330])
    before, others = model.digest(), np.random.default_rng(0).normal(size=(75, 70))
    for row in others:
        model.correct([row], [({"c0", "c1"} - {model.predict([row])[0]}).pop()])
    assert model.erase(others) == 75 and model.digest() == before


def test_an_input_is_not_taken_for_one_that_shares_32_bits_of_its_fingerprint(make):
    many = np.random.default_rng(0).standard_normal((200_000, 70), np.float32)
    model = make().fit(*blobs(60, 70))
    short = model.model_.sums.prepare(many)[1] % SHORT
    values, counts = np.unique(short, return_counts=True)
    mine, other = many[short == values[counts == 2][0], None]
    model = reloaded(model.partial_fit(mine, ["c0"]).correct(mine, ["c1"]))
    before = model.digest()
    with pytest.raises(SumfitError, match="never learned"):
        model.forget(other, ["c0"])
    with pytest.warns(UserWarning, match="no trace"):
        assert model.erase(other) == 0
    assert model.digest() == before
    assert model.erase(mine) == 2


def test_past_its_fingerprints_a_model_forgets_only_by_force(make):
    X, y = blobs(1000)
    model = make(budget="64KiB").fit(X, y)
    with pytest.raises(SumfitError, match="force"):
        model.forget(X[:10], y[:10])
    for row in range(10):  # some have a fingerprint in the sample that is left, and some none
        with pytest.raises(SumfitError, match=r"impossible|learned as"):
            model.forget(X[[row]], ["new"], force=True)
    with pytest.raises(SumfitError, match="Cannot find these inputs"):
        model.erase(X[:10])
    with pytest.warns(UserWarning, match="cannot tell whether other copies"):
        model.forget(X[:10], y[:10], force=True)
    assert model.digest() == make(width=model.width_).fit(X[10:], y[10:]).digest()


def alike(model, *given, **named):
    return Classifier(*given, memory=model.memory, **named)


X, Y = blobs(60)
LATE_NAN = np.vstack([np.tile(X, (150, 1)), np.full((1, 80), np.nan)])


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (lambda m: m.partial_fit(LATE_NAN, [*Y] * 150 + ["c0"]), "NaN at row 9000, column 0"),
        (lambda m: m.partial_fit(sparse.csr_array(X * np.inf), Y), "infinity"),
        (lambda m: m.partial_fit(X[:2], ["new", None]), "row 1 is missing"),
        (lambda m: m.partial_fit(X[:2], ["new", float("nan")]), "row 1 is missing"),
        (lambda m: m.partial_fit(X[:2], ["new", " "]), "row 1 is missing"),
        (lambda m: m.partial_fit(X[:2], [1, 2]), "other labels are texts"),
        (lambda m: m.partial_fit(X, Y[1:]), "60 inputs but 59 labels"),
        (lambda m: m.partial_fit("ab", ["a", "b"]), "Pass a list"),
        (lambda m: m.partial_fit(X[:2], "ab"), "Pass a list"),
        (lambda m: m.partial_fit(X[:, 1:], Y), "79 features"),
        (lambda m: m.partial_fit(["some text"], ["a"]), "reads rows of numbers"),
        (lambda m: m.merge(alike(m, width=90, seed=1).fit(X, Y)), "seeds: 0 and 1"),
        (lambda m: m.merge(alike(m, np.asarray, width=90).fit(X, Y)), "encoders"),
        (lambda m: m.merge(alike(m, width=90).fit(X[:, 1:], Y)), "numbers of columns"),
        (lambda m: m.merge(alike(m, budget="64KiB").fit(X[:9], Y[:9])), "count twice"),
        (lambda m: m.merge(alike(m, budget="24KiB").fit(X + 1, Y)), "narrow the model"),
        (lambda m: m.merge(alike(m, budget="64KiB").fit(X[:1], ["C0"])), "only in case"),
        (lambda m: m.subtract(alike(m, budget="24KiB").fit(X, Y)), "narrow the model"),
        (lambda m: m.merge("shard.sumfit"), "sumfit.load"),
        (lambda m: m.shrink("1KiB"), "too small"),
        (lambda m: m.shrink("1GiB"), "Cannot shrink"),
        (lambda m: m.shrink("lots"), "not a size"),
        (lambda m: m.fit(X[:0], Y[:0]), "no rows"),
        (lambda m: m.fit(X[:2] * np.inf, Y[:2]), "infinity"),
    ],
)
def test_a_call_that_fails_changes_nothing(make, call, why):
    model = make(budget="64KiB").fit(X, Y)
    before = saved(model), model.get_params()
    with pytest.raises(SumfitError, match=why):
        call(model)
    assert (saved(model), model.get_params()) == before


def test_settings_cannot_drift_from_the_sums_but_the_budget_may_rise(make):
    model = make(budget="64KiB").fit(X, Y)
    with pytest.raises(SumfitError, match="seed is 0, not 1"):
        copy.copy(model).set_params(seed=1).partial_fit(X, Y)
    with pytest.raises(SumfitError, match="shrink"):
        copy.copy(model).set_params(budget="32KiB").partial_fit(X, Y)
    with pytest.raises(SumfitError, match="shrink"):
        saved(copy.copy(model).set_params(budget="32KiB"))
    assert reloaded(model.set_params(budget="1MiB").partial_fit(X, Y)).budget == 2**20


def test_a_pickle_holds_sums_and_no_recent_row():
    model = Classifier(memory="wide", width=100).fit(X[:5], Y[:5])
    model.predict(X)
    assert model.model_.sums.recent
    twin = pickle.loads(pickle.dumps(model))
    assert not twin.model_.sums.recent
    assert twin.model_.solved is None
    assert saved(twin) == saved(model)


def test_the_laws_hold_for_raw_text(make, tickets):
    texts, labels = texts_and_labels(tickets / "january.csv", tickets / "february.csv")
    texts[3] *= 200  # past the encoder's last token
    texts, labels = np.array(texts), np.array(labels)
    joint, model = make(width=500).fit(texts, labels), make(width=500)
    for batch in random_batches(len(texts), np.random.default_rng(1), most=20):
        model.partial_fit(texts[batch], labels[batch])
    assert saved(model) == saved(joint)
    for row in range(8):
        model.forget([texts[row]], [labels[row]])
    assert saved(model) == saved(make(width=500).fit(texts[8:], labels[8:]))
