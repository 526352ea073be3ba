"""Tables that would give a wrong model with no word: leaks, far-off cells, and many categories."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, random_batches, reloaded, saved
from sklearn.datasets import load_iris

import sumfit
from sumfit import Classifier, SumfitError

RNG = np.random.default_rng


def customers(rows=200, seed=0):
    rng = RNG(seed)
    table = pd.DataFrame({"age": rng.integers(18, 80, rows), "fare": rng.random(rows).round(2)})
    return table, rng.choice(["left", "stayed", "paused"], rows)


LEAKS = {
    "a copy": lambda y, rng: pd.Series(y).map({"left": "x", "stayed": "y", "paused": "z"}),
    "a code": lambda y, rng: pd.Series(y).map({"left": 7, "stayed": 8, "paused": 9}),
    "one class's mark": lambda y, rng: np.where(y == "left", "no", "yes"),
    "a finer label": lambda y, rng: np.char.add(y, rng.choice(list("abc"), len(y))),
    "a reason": lambda y, rng: np.where(y == "left", rng.choice(list("abcde"), len(y)), None),
    "a reason mostly": lambda y, rng: np.where(
        (y == "left") & (rng.random(len(y)) < 0.93), "a", None
    ),
    "a refund": lambda y, rng: np.where(y == "left", rng.random(len(y)).round(3) + 1, 0),
    "a placeholder": lambda y, rng: np.where(y == "left", rng.integers(900, size=len(y)), -1),
    "a gap for two": lambda y, rng: np.where(y != "left", rng.random(len(y)).round(3), np.nan),
}


@pytest.mark.parametrize("kind", LEAKS)
def test_a_column_that_gives_the_label_away_is_left_out_of_a_file_and_warned_of_in_x(cli, kind):
    table, y = customers()
    table["later"] = LEAKS[kind](y, RNG(1))
    table.assign(label=y).to_csv("rows.csv", index=False)
    assert "'later' would give the label away" in cli.run("learn", "picked", "rows.csv").err
    assert "away" not in cli.run("learn", "named", "rows.csv", "--features", "age,later").err
    assert list(sumfit.load("picked").feature_names_in_) == ["age", "fare"]
    assert list(sumfit.load("named").feature_names_in_) == ["age", "later"]
    with pytest.warns(match="all but follows from 'later'"):
        Classifier().fit(table, y)


def test_an_honestly_strong_column_stays(cli):
    table = load_iris(as_frame=True).frame
    sure = RNG(0).random(150) < 0.93
    table["colour"] = np.where(sure, table["target"], (table["target"] + 1) % 3).astype(str)
    table.replace({"colour": {"0": "blue", "1": "pink", "2": "red"}}).to_csv(
        "iris.csv", index=False
    )
    assert "away" not in cli.run("learn", "m", "iris.csv").err
    assert sumfit.load("m").n_features_in_ == 5
    with warnings.catch_warnings(action="error"):
        Classifier().fit(*load_iris(return_X_y=True))


DAY = np.datetime64("2026-01-01")
COLUMNS = {
    "about zero": (lambda z: z, [1e3, -1e12, 1e40]),
    "about a level": (lambda z: 2020 + z, [0, 2200, 99999]),
    "a date": (
        lambda z: (DAY + (100 * z).astype(int)).astype(str).astype(object),
        ["9999-12-31", "0001-01-01", "1970-01-01"],
    ),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("kind", "far"), [(k, v) for k in COLUMNS for v in COLUMNS[k][1]])
@pytest.mark.parametrize("copies", [1, 20])
def test_a_far_off_cell_costs_next_to_nothing(kind, far, copies):
    z = RNG(0).normal(size=(2, 1200))
    table, y = pd.DataFrame({"x": COLUMNS[kind][0](z[0]), "other": z[1]}), z[0] + z[1] / 2 > 0
    clean = Classifier().fit(table[:200], y[:200]).score(table[200:], y[200:])
    table.loc[: copies - 1, "x"] = far
    table.loc[7, "x"] = None
    model = reloaded(Classifier().fit(table[:200], y[:200]))
    assert model.score(table[200:], y[200:]) > clean - 0.03 > 0.85


def test_a_far_off_value_beside_a_column_of_one_value_and_gaps():
    x = np.append(RNG(0).normal(size=99), 1e6)
    table = pd.DataFrame({"x": x, "fee": np.where(np.arange(100) % 3, 2.5, np.nan)})
    assert Classifier().fit(table, x > 0).score(table, x > 0) > 0.9


DROWNED = {
    "two far values": (Classifier, 2, 0, [1e6, -1e9]),
    "a late column": (Classifier, 300, 299, [1e6]),
    "a Pareto classifier": (sumfit.ParetoClassifier, 2, 0, [1e6]),
    "a regression": (sumfit.ParetoRegressor, 2, 0, [1e6]),
}


@pytest.mark.parametrize(("learner", "width", "place", "far"), DROWNED.values(), ids=DROWNED)
def test_a_far_off_cell_that_cannot_be_set_aside_is_refused_if_it_matters(
    learner, width, place, far
):
    X = pd.DataFrame(RNG(0).normal(size=(200, width)) * np.geomspace(1, 99, width)).add_prefix("x")
    y, other = (1 * (X.iloc[:, n] > 0) for n in (place, 1))
    X.iloc[7 : 7 + len(far), place] = far
    with pytest.raises(SumfitError, match=f"'x{place}' at row 7 is so far"):
        learner().fit(X, y)
    learner().fit(X, other)
    learner(columns={f"x{place}": "number"}).fit(X, y)


@pytest.mark.parametrize("seed", range(5))
def test_a_heavy_tail_and_a_far_point_on_the_line_are_not_refused(seed):
    tail = RNG(seed).pareto(1, (500, 1))
    assert Classifier().fit(tail, tail[:, 0] > 1).score(tail, tail[:, 0] > 1) > 0.9
    x = np.append(RNG(seed).normal(size=99), 1e6)[:, None]
    assert sumfit.ParetoRegressor().fit(x, 2 * x[:, 0]).predict([[1]]) == pytest.approx(2)


def test_an_exported_graph_sets_a_far_off_value_aside_too(tmp_path):
    from onnxruntime import InferenceSession

    X = RNG(0).normal(size=(300, 2)).astype(np.float32)
    y, X[0, 0] = X[:, 0] > 0, 1e6
    model = Classifier().fit(X[:200], y[:200])
    model.export(tmp_path / "m.onnx")
    session = InferenceSession(tmp_path / "m.onnx")
    found = session.run(None, {session.get_inputs()[0].name: X[200:]})[0]
    assert np.allclose(found, model.predict_proba(X[200:]), atol=1e-3)


def products(count, rows, seed):
    rng = RNG(seed)
    product = rng.integers(count, size=rows)
    table = pd.DataFrame({"product": [f"p{n}" for n in product], "price": rng.random(rows)})
    return table, RNG(0).integers(5, size=count)[product]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("count", "tasks"), [(2100, 0), (10_000, 0), (1000, 12)])
def test_thousands_of_categories_are_told_apart_in_the_default_budget(count, tasks):
    table, y = products(count, 6 * count * max(tasks // 4, 1), 1)
    task = (np.arange(len(y)) % tasks).tolist() if tasks else None
    model = Classifier(columns={"product": "category"}).partial_fit(table, y, task=task)
    assert len(saved(model)) < 16 * 2**20
    assert reloaded(model).score(*products(count, 2000, 2)) > 0.99


def test_many_categories_of_noise_say_nothing():
    (table, _), (fresh, _) = products(3000, 9000, 1), products(3000, 2000, 2)
    model = Classifier(budget="1MiB", columns={"product": "category"})
    model.fit(table, y := table["price"] > 0.5)
    alone = Classifier().fit(table[["price"]], y).predict_proba(fresh[["price"]])
    assert np.allclose(model.predict_proba(fresh), alone, atol=0.01)


def test_what_other_columns_say_of_a_category_counts_once():
    rng = RNG(0)
    shop, own = rng.integers(1500, size=20_000), rng.normal(size=20_000)
    table = pd.DataFrame({"shop": shop, "size": rng.normal(size=1500)[shop], "own": own})
    y, model = table["size"] + own > 0, Classifier(budget="1MiB", columns={"shop": "category"})
    assert model.fit(table[2000:], y[2000:]).score(table[:2000], y[:2000]) > 0.98
    assert json.dumps(Classifier(budget="1MiB").fit(*products(600, 4000, 1)).estimate())


def two_large_columns(are_copies, guests):
    """Rows whose label is a matter of odds, which each distinct column adds to."""
    rng = RNG(0)
    number, code = rng.integers(2000, size=(2, 20_000)) * (rng.random(20_000) >= guests)
    of_number, of_code = 1.5 * rng.normal(size=(2, 2000))
    log_odds = of_number[number] + (0 if are_copies else of_code[code])
    table = pd.DataFrame({"number": number, "code": 5000 + (number if are_copies else code)})
    return table, rng.logistic(size=20_000) < log_odds


def log_odds_from(table, y, fresh):
    model = Classifier(budget="400KiB", columns=dict.fromkeys(table, "category")).fit(table, y)
    return np.diff(np.log(model.predict_proba(fresh[list(table)])))[:, 0]


@pytest.mark.parametrize("guests", [0, 0.5])
def test_two_large_columns_that_say_the_same_count_once(guests):
    table, y = two_large_columns(True, guests)
    fresh = pd.concat([table[:300], table[:300].assign(code=-1)])  # one that it has never seen
    alone = log_odds_from(table[["number"]], y, fresh)
    assert alone.std() > 0.5
    assert np.allclose(log_odds_from(table, y, fresh), alone, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("guests", [0, 0.5])
def test_two_independent_large_columns_both_count_in_full(guests):
    table, y = two_large_columns(False, guests)
    fresh = table[table["number"] > 0][:300]
    each = sum(log_odds_from(table[[column]], y, fresh) for column in table)
    assert np.polyfit(each, log_odds_from(table, y, fresh), 1)[0] == pytest.approx(1, abs=0.02)


def test_several_labels_go_by_counted_categories():
    def sets(y):
        return [[f"k{k}", f"parity{k % 2}"] for k in y]

    (table, y), (fresh, truth) = products(600, 4000, 1), products(600, 500, 2)
    model = Classifier(budget="256KiB", columns={"product": "category"}).fit(table, sets(y))
    assert model.score(fresh, sets(truth)) > 0.99


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("budget", ["48KiB", "1MiB"])
@pytest.mark.parametrize("seed", range(3))
def test_counted_categories_keep_the_laws(budget, seed):
    (table, y), kinds = products(700, 1500, seed), {"product": "category"}
    whole = Classifier(budget=budget, columns=kinds).fit(table, y)
    shards = [
        Classifier(budget=budget, columns=kinds).fit(table.iloc[rows], y[rows])
        for rows in random_batches(1500, RNG(seed))
    ]
    for shard in shards[1:]:
        shards[0].merge(reloaded(shard))
    assert shards[0].digest() == whole.digest()
    more, labels = products(900, 40, 9)
    before = whole.digest()
    assert whole.partial_fit(more, labels).forget(more, labels, force=True).digest() == before


def test_a_budget_that_blurs_categories_says_so():
    with pytest.warns(match="cannot tell all the categories of 'product' apart"):
        Classifier(budget="64KiB", columns={"product": "category"}).fit(*products(3000, 6000, 1))


def test_none_and_unknown_are_answers_among_words_and_gaps_among_numbers():
    rows = [{"cover": word, "age": "unknown"} for word in ("none", "Unknown", "", "full")] * 5
    rows[0]["age"], y = "40", list("abcd") * 5
    assert Classifier().fit(rows, y).predict(rows).tolist() == y


@pytest.mark.parametrize("learner", ["table", "pareto"])
def test_a_model_of_format_2_still_reads_none_as_it_did(learner):
    model = reloaded(sumfit.load(Path(__file__).parent / f"saved/2/words/{learner}.sumfit"))
    rows = [{"cover": word, "age": 1} for word in ("none", "unknown", "", "full")]
    assert model.predict(rows).tolist() == ["gap", "gap", "gap", "full"]
    if learner == "table":
        assert not len(model.forget(rows, ["gap", "gap", "gap", "full"]).classes_)


def test_wide_rows_whose_size_tells_the_class_are_not_taken_for_embeddings():
    y = np.arange(600) % 2
    X = RNG(0).normal(size=(600, 70)) * (1 + y[:, None])
    assert Classifier().fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.9
    overlapping = Classifier().fit(*blobs(600, 70, noise=6))
    assert (
        overlapping.digest()
        == Classifier(columns="embeddings").fit(*blobs(600, 70, noise=6)).digest()
    )


def test_sizes_that_only_a_later_batch_shows_are_pointed_out():
    y = np.arange(600) % 3
    X = RNG(0).normal(size=(600, 70)) * 2.0 ** y[:, None]
    model = Classifier().fit(X[y == 0], y[y == 0])
    with pytest.warns(match="size of these rows tells their class"):
        model.partial_fit(X[y > 0], y[y > 0])


def test_wide_memory_says_when_categories_share_indicators():
    y = np.arange(2000) % 2
    with pytest.warns(match="cannot tell all the categories of 'shop' apart"):
        Classifier(memory="wide").fit([{"shop": f"s{'x' * (n % 400)}"} for n in range(2000)], y)
    with warnings.catch_warnings(action="error"):
        Classifier(memory="wide").fit([{"shop": f"s{n % 20}"} for n in range(2000)], y)


def test_erasing_a_stranger_does_not_take_the_rows_that_look_like_theirs(cli):
    plans = RNG(0).choice(["basic", "plus"], 100)
    rows = pd.DataFrame({"customer_id": range(1000, 1100), "plan": plans, "seats": 1})
    rows.assign(label=RNG(1).choice(["left", "stayed"], 100)).to_csv("rows.csv", index=False)
    Path("stranger.csv").write_text("customer_id,plan,seats\n7,basic,1\n")
    cli("learn", "m", "rows.csv")
    assert "may be other people's" in cli.refusal("erase", "m", "stranger.csv")
    assert cli.json("erase", "m", "stranger.csv", "--force")["erased"] == sum(plans == "basic")


def test_erasing_a_text_without_its_columns_fails():
    rows = [{"body": "where is my parcel", "channel": "web"}, {"body": "a bill", "channel": "app"}]
    model = Classifier(columns={"body": "text", "channel": "category"}).fit(rows, ["a", "b"])
    for given in (["where is my parcel"], [{"body": "where is my parcel"}]):
        with pytest.raises(SumfitError, match="Give each with its 'channel'"):
            model.erase(given)
    assert model.erase(rows[:1]) == 1


@pytest.mark.parametrize("y", [[[1, 0], [0, 1]], [(True, False)] * 2, [[0, 0, 1], [0, 1, 0]]])
def test_rows_of_flags_are_not_taken_for_sets_of_labels(y):
    with pytest.raises(SumfitError, match="matrix of 0 and 1"):
        Classifier().fit([[0.0], [1.0]], y)
    assert Classifier().fit([[0.0], [1.0]], [[0, 1], [1]]).class_count_.tolist() == [1, 2]
