"""Tables with numbers, categories, dates, gaps and texts: their laws, and what is learned."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import TICKETS, blobs, random_batches, reloaded, saved, texts_and_labels
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_diabetes

import sumfit
from sumfit import ACIL, Classifier, ParetoClassifier, ParetoRegressor, SumfitError
from sumfit.data.arguments import examples_of
from sumfit.readouts.regression import Inverse
from sumfit.sums.cells import Term, Terms, category_cells, term_of
from sumfit.sums.table import UNIT

seeds = st.integers(0, 2**32)
pytestmark = pytest.mark.filterwarnings(
    "ignore:Left out as IDs|Wide memory has fixed|The column enc"
)


def customers(rows=600, seed=0, shops=30):
    """Who leaves depends on a category, a number, a weekday and a gap."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "spend": rng.lognormal(5, 1, rows),
            "plan": rng.choice(["basic", "plus", "pro"], rows),
            "shop": [f"shop {n}" for n in rng.integers(shops, size=rows)],
            "calls": np.where(rng.random(rows) < 0.2, np.nan, rng.integers(6, size=rows)),
            "member": rng.random(rows) < 0.5,
            "joined": pd.to_datetime(rng.integers(19_000, 20_000, rows), unit="D"),
        }
    )
    lean = np.log(X.spend) - 5 + 2 * (X.plan == "basic") + 3 * (X.joined.dt.weekday > 4)
    return X, np.where(lean + 3 * X.calls.isna() > 2, "left", "stayed")


@given(seeds, st.sampled_from(["16MiB", "200KiB", "40KiB", "12KiB"]), st.sampled_from([30, 700]))
def test_shards_that_agreed_on_nothing_give_the_same_file(seed, budget, shops):
    """The budgets run from one that keeps every term to one that folds and unpairs them."""
    (X, y), rng = customers(900, seed, shops), np.random.default_rng(seed)
    how, merged = {"budget": budget, "columns": {"shop": "category"}}, Classifier(budget=budget)
    for batch in random_batches(900, rng):
        shard = Classifier(**how).fit(X.iloc[batch[:1]], y[batch[:1]])
        if len(batch) > 1:
            shard = reloaded(shard).partial_fit(X.iloc[batch[1:]], y[batch[1:]])
        merged.merge(shard)
    whole = Classifier(**how).fit(X, y)
    assert saved(merged) == saved(whole)
    assert saved(Classifier(columns=how["columns"]).fit(X, y).shrink(budget)) == saved(whole)
    assert len(saved(whole)) <= whole.model_.settings.budget
    assert reloaded(whole).score(*customers(300, seed + 1, shops)) > 0.7


@given(seeds, st.sampled_from(["16MiB", "12KiB"]))
def test_rows_that_come_a_few_at_a_time_give_the_same_file(seed, budget):
    (X, y), rng = customers(60, seed, 700), np.random.default_rng(seed)
    X.loc[40:45, "spend"] = [1e-60, -1e-30, 1e30, -3.25, 0, np.nan]
    X.loc[46, ["plan", "joined"]] = None
    how = {"budget": budget, "columns": {"shop": "category"}}
    model, ends = (
        Classifier(**how).fit(X[:30], y[:30]),
        [30, *np.sort(rng.integers(30, 60, 20)), 60],
    )
    for start, stop in pairwise(np.unique(ends)):
        model.partial_fit(X[start:stop], y[start:stop])
    assert saved(model) == saved(Classifier(**how).fit(X, y))


@given(seeds, st.sampled_from(["16MiB", "12KiB"]))
def test_the_sums_are_those_of_exact_arithmetic(seed, budget):
    X, y = customers(40, seed)
    model = Classifier(budget=budget).fit(X, y).model_
    sums = model.sums
    cells = model.embed(examples_of(X, model.reading))
    matrix = Terms.of(cells, sums.plan).matrix(sums.plan, sums.keys)
    units = np.where(term_of(sums.keys) == Term.VALUE, float(UNIT), 1)
    rows = np.frompyfunc(int, 1, 1)(matrix * units)
    assert (sums.products == (rows.T @ rows)[: len(sums.products)]).all()
    assert (sums.squares == (rows**2).sum(axis=0)).all()
    assert (sums.tally.sums == [rows[y == k].sum(axis=0) for k in sums.tally.labels]).all()


@pytest.mark.parametrize("memory", ["exact", "wide"])
def test_rows_and_their_categories_leave_no_trace(memory):
    (X, y), (gone, labels) = customers(), customers(50, seed=1)
    gone["plan"] = "secret"
    model = Classifier(memory=memory, budget="1MiB").fit(X, y)
    before, shard = saved(model), Classifier.like(model).fit(gone, labels)
    assert saved(model.partial_fit(gone, labels).forget(gone, labels)) == before
    assert saved(reloaded(model.merge(shard)).subtract(shard)) == before
    assert model.erase(gone) == 50 and saved(model) == before
    assert b"secret" not in saved(shard)


@given(seeds)
def test_wide_memory_keeps_the_laws_among_models_that_share_its_encoder(seed):
    (X, y), rng = customers(400, seed), np.random.default_rng(seed)
    whole = Classifier(memory="wide", budget="200KiB").fit(X, y)
    merged = Classifier.like(whole)
    for batch in random_batches(400, rng):
        merged.merge(reloaded(Classifier.like(whole).fit(X.iloc[batch], y[batch])))
    assert saved(merged) == saved(whole)
    assert saved(whole.shrink("90KiB")) == saved(Classifier.like(whole).fit(X, y))
    with pytest.warns(UserWarning, match="some values from the model's first rows"):
        whole.erase(X[:1])
    with pytest.raises(SumfitError, match=r"different column encoders.*Classifier.like"):
        whole.merge(Classifier(memory="wide", budget="90KiB").fit(*customers(200, seed + 1)))


def test_wide_memory_learns_a_curved_boundary_also_outside_its_first_rows():
    X = np.random.default_rng(0).uniform(-1, 1, (3000, 2)) * [1, 1000]
    y, first = X[:, 0] * X[:, 1] > 0, X[:2000, 0] < 0.3
    assert Classifier().fit(X[:2000], y[:2000]).score(X[2000:], y[2000:]) < 0.65
    model = Classifier(memory="wide", budget="1MiB").fit(X[:2000][first], y[:2000][first])
    assert model.partial_fit(X[:2000][~first], y[:2000][~first]).score(X[2000:], y[2000:]) > 0.95


@pytest.mark.parametrize("make", [Classifier, ParetoClassifier])
def test_every_kind_of_column_is_learned_from_any_source(make):
    (X, y), (X_test, y_test) = customers(), customers(seed=1)
    model = make().fit(X, y)
    assert model.score(X_test, y_test) > 0.85
    records = X_test.astype(object).where(X_test.notna(), None).to_dict("records")
    arrow = pa.Table.from_pandas(X_test)
    for own in [records, X_test.iloc[:, ::-1], X_test.to_numpy(), arrow, pl.from_arrow(arrow)]:
        assert np.allclose(reloaded(model).predict_proba(own), model.predict_proba(X_test))


@pytest.mark.parametrize("make", [Classifier, ParetoClassifier])
def test_a_new_category_is_learned_later(make):
    X, y = customers()
    later = customers(200, seed=1)[0].assign(plan="trial")
    model = make().fit(X, y).partial_fit(later[:150], ["left"] * 150)
    assert model.score(later[150:], ["left"] * 50) > 0.85


def test_an_unknown_cell_gives_the_answer_of_a_model_without_its_column():
    rng = np.random.default_rng(0)
    y = rng.choice(3, 3000, p=[0.7, 0.2, 0.1])
    X = pd.DataFrame({"weak": y + rng.normal(size=3000), "sure": np.array([*"abc"])[y]})
    X["size"] = 1000 + 50 * y + rng.normal(size=3000)
    model, plain = Classifier().fit(X, y), Classifier().fit(X[["weak"]], y)
    found = model.predict_proba(X.assign(sure="new", size=None))
    assert np.abs(found - plain.predict_proba(X[["weak"]])).mean() < 0.02


def test_a_column_that_starts_empty_takes_its_kind_later():
    X, y = customers()
    X.loc[:99, "plan"] = None
    model = Classifier().fit(X[:100], y[:100]).partial_fit(X[100:], y[100:])
    assert saved(model) == saved(Classifier().fit(X, y))


def test_ids_and_row_numbers_are_left_out_unless_asked_for():
    X, y = customers(300)
    order = np.argsort(y)  # so that a row number gives the label away
    X, y = X.iloc[order].reset_index(drop=True), y[order]
    ids = {"n": range(300), "CustomerId": range(9000, 9300), "ticket": [f"QX {n}" for n in X.index]}
    table = pd.DataFrame(ids).join(X)
    with pytest.warns(UserWarning, match="Left out as IDs or lists: 'n', 'CustomerId', 'ticket'"):
        model = Classifier().fit(table, y)
    assert model.digest() == Classifier().fit(X, y).digest()
    assert (model.predict(X) == reloaded(model).predict(table)).all()
    assert "n" in Classifier(columns={"n": "number"}).fit(table, y).feature_names_in_
    shared = Classifier().fit(X.assign(store_id=np.arange(300) % 7), y)
    assert shared.model_.columns["kinds"][-1] == "category"


@pytest.mark.parametrize("columns", [64, 65, 300, 3000])
def test_raw_columns_are_learned_however_many_there_are(columns):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(400, columns)), np.arange(400) % 2
    X[:, -5:] += 2 * y[:, None]
    X[:, 0] = rng.normal(4e4, 1e4, 400)
    model = Classifier(budget="1MiB").fit(X[:300], y[:300])
    assert model.model_.numbers_are == "raw" and model.score(X[300:], y[300:]) > 0.85


def test_embeddings_are_told_by_their_values_and_the_choice_can_be_set():
    X, y = blobs(100, 200)
    unit = X[:, :32] / np.linalg.norm(X[:, :32], axis=1, keepdims=True)
    for rows, expected in [
        *((own, "embeddings") for own in (X, X.clip(0), X.astype(np.float16), unit)),
        *((own, "raw") for own in (X.round(), X + 1000, X * np.logspace(0, 5, 200), X[:, :32])),
    ]:
        assert reloaded(Classifier().fit(rows, y)).model_.numbers_are == expected
    assert Classifier(columns="raw").fit(X, y).model_.numbers_are == "raw"
    model = Classifier(columns="embeddings").fit(X.round(), y)
    with pytest.raises(SumfitError, match="as embeddings, and that cannot change"):
        model.set_params(columns="raw").partial_fit(X, y)


def test_a_table_follows_its_class_sizes():
    rng = np.random.default_rng(0)
    model = Classifier().fit(rng.normal(size=(2000, 5)), rng.random(2000) < 0.2)
    assert model.predict_proba(rng.normal(size=(500, 5)))[:, 1].mean() == pytest.approx(
        0.2, abs=0.03
    )
    assert model.estimate()["like_chance"]


def test_both_kinds_of_inverse_are_the_inverse():
    rng = np.random.default_rng(0)
    factor, rest, penalties = rng.normal(size=(4, 9)), rng.random(9), rng.random(9) + 0.1
    scatter = factor.T @ factor + np.diag(rest)
    expected = np.linalg.inv(scatter + np.diag(penalties))
    for inverse in (
        Inverse.of_square(scatter, penalties),
        Inverse.of_factor(factor, rest, penalties),
    ):
        assert np.allclose(inverse.rows(np.arange(9)), expected)
        assert np.allclose(inverse.full_diagonal(), expected.diagonal())
        assert np.allclose(inverse.lengths(factor), (factor @ expected * factor).sum(axis=1))


def test_the_hash_of_a_category_never_changes():
    assert (category_cells(["basic"]) / 2.0**200 - 2**32).tolist() == [2291984131]


def tickets():
    """The queue depends on the words, except that every VIP goes to one desk."""
    texts, labels = texts_and_labels(TICKETS / "january.csv")
    rows = [
        (text, tier, label)
        for text, label in zip(texts, labels, strict=True)
        for tier in ("free", "vip")
    ]
    table = pd.DataFrame(rows, columns=["body", "tier", "label"])
    table["priority"] = np.arange(len(table)) % 3 + 1
    return table.assign(label=table.label.where(table.tier == "free", "desk"))


@pytest.mark.parametrize("memory", ["exact", "wide"])
def test_a_text_is_learned_with_the_columns_beside_it(cli, memory):
    table = tickets()
    table.assign(label_name=table.label.str.upper()).to_csv("t.csv", index=False)
    said = cli.run(
        "learn", "m", "t.csv", "--memory", memory, "--budget", "4MiB", "--category", "tier"
    ).err
    for line in [
        "text from 'body'",
        "categories from 'tier'",
        "numbers from 'priority'",
        "left out 'label_name'",
    ]:
        assert line in said
    model = Classifier(memory=memory, budget="4MiB").fit(table.drop(columns="label"), table.label)
    assert model.digest() == cli.json("info", "m")["digest"]
    texts, labels = texts_and_labels(TICKETS / "held_out.csv")
    known = [(t, k) for t, k in zip(texts, labels, strict=True) if k in model.classes_]
    free, vip = (
        [{"body": t, "tier": tier, "priority": 1} for t, _ in known] for tier in ("free", "vip")
    )
    assert model.score(free, [k for _, k in known]) > 0.8 and set(model.predict(vip)) == {"desk"}
    assert model.explain(free[0])["label"] == model.predict(free[:1])[0]
    assert cli.json("predict", "m", known[0][0])["predictions"][0]["label"] in (known[0][1], "desk")
    assert cli.json("forget", "m", "t.csv")["rows"] == 0


def test_flags_override_how_columns_are_read(cli):
    tickets().to_csv("t.csv", index=False)

    def columns(*flags):
        Path("m").unlink(missing_ok=True)
        cli("learn", "m", "t.csv", *flags)
        return cli.json("info", "m")["columns"]

    assert "beside" not in columns("--text", "body")
    assert columns("--text", "body", "--features", "tier")["beside"] == ["tier"]
    assert columns("--ignore", "body", "--category", "priority,tier")["kinds"] == ["category"] * 2
    assert "cannot change" in cli.refusal("learn", "m", "t.csv", "--number", "priority")
    assert "no column 'absent'" in cli.refusal("learn", "new", "t.csv", "--ignore", "absent")


def test_a_mistake_in_a_table_is_named_and_changes_nothing(tmp_path):
    X, y = customers(100)
    model = Classifier().fit(X, y)
    before = saved(model)
    for call, why in [
        (lambda: model.partial_fit(X.assign(spend="lots"), y), "row 0, column 'spend', is 'lots'"),
        (lambda: model.partial_fit(X.assign(joined="soon"), y), "'soon', not a date"),
        (lambda: model.partial_fit(X.assign(spend=1e300), y), "column 'spend'. The limit is"),
        (lambda: model.predict(X.drop(columns="plan")), "Missing: 'plan'"),
        (lambda: model.predict(X.iloc[0]), "Pass even one as"),
        (lambda: model.predict([{"plna": "basic"}]), "Unknown: 'plna'"),
        (
            lambda: model.merge(Classifier(columns={"calls": "category"}).fit(X, y)),
            "'calls' as 'number'",
        ),
        (lambda: model.export(tmp_path / "m.onnx"), "takes only numbers"),
        (lambda: Classifier(columns={"plan": "colour"}).fit(X, y), "one of 'number'"),
        (lambda: ACIL(width=20).fit(X, y), "columns 'plan', 'shop', 'joined'"),
    ]:
        with pytest.raises(SumfitError, match=why):
            call()
    assert saved(model) == before


def test_a_format_1_table_still_takes_shards():
    model = sumfit.load(Path(__file__).parent / "saved" / "1" / "columns.sumfit")
    X, digest = np.random.default_rng(0).normal(size=(9, model.n_features_in_)), model.digest()
    shard = Classifier.like(model).fit(X, np.arange(9) % 3)
    assert model.merge(shard).forget(X, np.arange(9) % 3).digest() == digest


@given(seeds)
def test_a_pareto_fit_on_a_table_is_least_squares_on_its_indicators(seed):
    X, _ = customers(300, seed, shops=8)
    X, rng = X.drop(columns="joined").sort_values("shop"), np.random.default_rng(seed)
    y = X.spend.to_numpy() / 50 + (X.plan == "pro") + rng.normal(size=300)
    design = pd.get_dummies(X.assign(gap=X.calls.isna(), one=1).fillna({"calls": 0})).to_numpy(
        float
    )
    expected = design @ np.linalg.lstsq(design, y, rcond=None)[0]
    first, second = (ParetoRegressor(ridge=0) for _ in range(2))
    first.fit(X[:60], y[:60], task="a").partial_fit(X[60:150], y[60:150], task="b")
    second.fit(X[150:].iloc[:, ::-1], y[150:], task="c")
    assert np.allclose(reloaded(first).merge(second).predict(X), expected, atol=1e-7)


@pytest.mark.parametrize("basis", ["fourier:500", "radial:500", "poly:3"])
def test_a_basis_does_not_overfit_by_default(basis):
    X, y = load_diabetes(return_X_y=True)
    model = reloaded(ParetoRegressor(basis).fit(X[:300], y[:300]))
    assert (
        model.score(X[300:], y[300:]) > 0.4 > 0 > model.set_params(ridge=0).score(X[300:], y[300:])
    )


def test_shards_share_a_basis_over_categories():
    X, _ = customers()
    y = np.log(X.spend) + (X.plan == "pro")
    first = ParetoRegressor("fourier:40").fit(X[:300], y[:300], task="a")
    shard = ParetoRegressor(reloaded(first).basis_).fit(X[300:], y[300:], task="b")
    whole = reloaded(first).partial_fit(X[300:], y[300:], task="b")
    assert np.allclose(first.merge(shard).predict(X), whole.predict(X))


def test_evaluating_and_planning_on_a_table(cli):
    for name, (X, y) in {"train": customers(), "test": customers(seed=1)}.items():
        X.assign(label=y).to_csv(f"{name}.csv", index=False)
    cli("learn", "m", "train.csv")
    found = cli.json("evaluate", "m", "test.csv")
    assert found["baseline"]["accuracy"] == np.mean(y == found["baseline"]["label"])
    assert found["learned_share"] == 0 and "has learned" not in cli("evaluate", "m", "test.csv")
    assert "has learned 100% of these rows" in cli("evaluate", "m", "train.csv")
    trials = cli.json("plan", "train.csv", "--budget", "256KiB")["trials"]
    assert [t["memory"] for t in trials if t["accuracy"] > 0.8] == ["exact", "wide"]
    cli("pareto", "learn", "p", "train.csv", "--label", "label")
    accuracy = cli.json("pareto", "evaluate", "p", "test.csv")["accuracy"]
    assert accuracy == pytest.approx(sumfit.load("p").score(X, y))
    cli("pareto", "learn", "r", "train.csv", "--target", "spend")
    found = cli.json("pareto", "evaluate", "r", "train.csv", "test.csv")["tasks"]["test.csv"]
    table = X.assign(label=y)
    assert found["r2"] == pytest.approx(
        sumfit.load("r").score(table.drop(columns="spend"), X.spend)
    )


def test_a_saved_model_of_an_embedding_and_columns_opens_whole():
    y = np.arange(12) % 3
    X = np.cos(np.outer(y + 1, np.arange(8))) + np.sin(np.arange(12))[:, None] / 2
    rows = [
        {"vector": X[n].tolist(), "tier": f"tier {y[n]}", "day": f"2024-01-{n + 1:02}"}
        for n in range(12)
    ]
    model = sumfit.load(Path(__file__).parent / "saved" / "2" / "beside" / "model.sumfit")
    assert model.score(rows, y) == 1 and not len(model.forget(rows, y).classes_)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(3))
def test_confidence_is_honest_among_hundreds_of_small_classes(data, seed):
    table = pd.read_csv(data / "tables" / "housing" / "train.csv")
    table = table.iloc[np.random.default_rng(seed).permutation(len(table))]
    y = (3 * table.latitude).round().astype(str) + (3 * table.longitude).round().astype(str)
    X = table.drop(columns=["latitude", "longitude"])
    model = Classifier().fit(X[:3000], y[:3000])
    accuracy = model.score(X[-1500:], y[-1500:])
    assert abs(model.predict_proba(X[-1500:]).max(axis=1).mean() - accuracy) < 0.07


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("label", "least"), [("occupation", 0.3), ("native_country", 0.86)])
def test_a_tiny_class_with_a_rare_category_claims_no_usual_rows(data, label, least):
    table = pd.read_csv(data / "tables" / "adult" / "train.csv").dropna(subset=label)
    for seed in range(3):
        rows = table.sample(3000, random_state=seed)
        X, y = rows.drop(columns=label), rows[label]
        model = Classifier().fit(X[:2000], y[:2000])
        accuracy = model.score(X[2000:], y[2000:])
        assert accuracy > least - 0.02
        assert abs(model.predict_proba(X[2000:]).max(axis=1).mean() - accuracy) < 0.1


@pytest.mark.parametrize("several", [False, True])
def test_an_embedding_with_columns_keeps_the_laws_and_loses_nothing_to_noise(several):
    (X, y), rng = blobs(600, classes=8, noise=2.5), np.random.default_rng(0)
    labels = np.fromiter(([k, "all"] if several else k for k in y), object)
    table = pd.DataFrame({"vector": list(X), "noise": rng.choice([*"abcd"], 600)})
    whole, merged = (Classifier(budget="300KiB") for _ in range(2))
    for batch in random_batches(400, rng):
        merged.merge(reloaded(Classifier(budget="300KiB").fit(table.iloc[batch], labels[batch])))
    assert saved(merged) == saved(whole.fit(table[:400], labels[:400]))
    assert len(saved(whole)) <= 300 * 1024
    alone = Classifier(budget="300KiB").fit(X[:400], labels[:400]).score(X[400:], labels[400:])
    for rows in (table[400:], X[400:]):
        assert whole.score(rows, labels[400:]) == pytest.approx(alone, abs=0.02)


@pytest.mark.parametrize("memory", ["exact", "wide"])
@pytest.mark.parametrize("flag", [[False, True], ["home", "abroad"], [1.5, None]])
def test_a_rare_sign_of_a_rare_class_is_not_overrated(memory, flag):
    rng = np.random.default_rng(0)
    on = rng.random(20_000) < 0.03
    X = pd.DataFrame({"noise": rng.normal(size=20_000), "sign": [flag[n] for n in on.tolist()]})
    model = Classifier(memory=memory, budget="256KiB").fit(X, rng.random(20_000) < 0.01 + 0.29 * on)
    chances = model.predict_proba(X)[:, 1]
    assert 0.15 < chances[on].mean() < 0.5 and 0.003 < chances[~on].mean() < 0.02


def test_readings_in_one_unit_are_raw_columns():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 80)) + 3 * rng.normal(size=(1000, 1)) + 10
    y = X.mean(axis=1) > 10
    assert Classifier().fit(X[:500], y[:500]).score(X[500:], y[500:]) > 0.9


def test_records_keep_the_order_of_their_fields():
    X, y = customers()
    model = Classifier().fit(X.to_dict("records"), y)
    assert model.digest() == Classifier().fit(X, y).digest()


def test_a_word_for_a_gap_is_one_before_and_after_its_column_has_a_kind():
    model = Classifier().fit([{"x": 1, "level": "None"}], ["a"])
    model.partial_fit([{"x": 2, "level": "Low"}], ["b"])
    assert model.erase([{"x": 1, "level": "None"}]) == 1


def test_types_that_arrow_cannot_compare_are_read():
    X, y = customers()
    table = pd.DataFrame({"band": pd.cut(X.spend, 5), "month": X.joined.dt.to_period("M")})
    assert Classifier().fit(table, y).model_.columns["kinds"] == ["category", "number"]


def test_a_removed_task_takes_its_categories_and_its_gaps_with_it():
    X = customers()[0][["spend", "plan"]]
    odd, y = X.assign(spend=(100 * X.spend).where(X.index > 50), plan="odd"), 2 * X.spend
    model = ParetoRegressor().fit(odd, y, task="odd").partial_fit(X, y, task="good")
    never, asked = ParetoRegressor().fit(X, y, task="good"), [{"spend": None, "plan": "pro"}]
    assert np.allclose(reloaded(model.remove_task("odd")).predict(asked), never.predict(asked))
    assert model.coef_.shape == never.coef_.shape


def test_a_store_takes_kinds_for_its_new_streams(tmp_path):
    stream = sumfit.Store(tmp_path, columns={"children": "category"})["s"]
    for children in ("1", "2", "3+"):
        stream.partial_fit([{"age": 30, "children": children}], [children])
    assert stream.predict([{"age": 30, "children": "3+"}]) == ["3+"]


def test_a_table_of_few_rows_and_weak_columns_is_not_too_sure():
    gaps = []
    for rng in map(np.random.default_rng, range(30)):
        y = np.arange(612) % 3
        X = rng.normal(size=(612, 10)) + np.outer(y, [0.6, 0.3, *[0] * 8])
        model = Classifier().fit(X[:12], y[:12])
        gaps.append(model.predict_proba(X[12:]).max(axis=1).mean() - model.score(X[12:], y[12:]))
    assert abs(np.mean(gaps)) < 0.1
