"""A classifier's tasks: their laws, their weights, and how they expire."""

import pickle
from copy import copy
from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, random_batches, reloaded, saved
from hypothesis import given, settings
from hypothesis import strategies as st

import sumfit
from sumfit import BudgetError, Classifier, SumfitError
from sumfit.model.tasks import in_order
from sumfit.sums.exact import moments_by_class
from sumfit.sums.scatter import weighted_scatter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FORMS = {
    "exact": {"budget": "256KiB"},
    "wide": {"budget": "512KiB", "memory": "wide"},
    "several labels": {"budget": "512KiB"},
    "table": {"budget": "256KiB"},
    "wide table": {"budget": "1MiB", "memory": "wide"},
    "beside": {"budget": "1MiB"},
}


class Case:
    """Rows of one form, and new models that can be compared."""

    def __init__(self, form, rows=360):
        self.form, (self.X, self.y) = form, blobs(rows, 6 if "table" in form else 80, noise=0.7)
        if form == "several labels":
            self.y = np.fromiter(([k, "odd"][: 1 + (k == "c1")] for k in self.y), object)
        if form == "beside":
            self.X = np.array([{"v": x, "shop": f"s{n % 3}"} for n, x in enumerate(self.X)])
        self.first = Classifier(**FORMS[form]).fit(*self.rows(slice(None)))

    def rows(self, which):
        X = self.X[which]
        return (pd.DataFrame(list(X)) if self.form == "beside" else X), self.y[which].tolist()

    def new(self, **rules):
        return Classifier.like(self.first).set_params(**rules)

    def learned(self, tasks, which=slice(None), **rules):
        return self.new(**rules).fit(*self.rows(which), task=tasks[which])


@pytest.fixture(params=FORMS, scope="module")
def case(request):
    return Case(request.param)


@settings(max_examples=8)
@given(st.integers(0, 2**32), st.sampled_from([2, 5, 14]))
def test_any_order_and_sharding_gives_one_digest(case, seed, count):
    rng = np.random.default_rng(seed)
    tasks = np.array([None, *"abcdefghijklmn"], object)[rng.integers(count, size=360) + seed % 2]
    model = case.new()
    for rows in random_batches(360, rng, 4):
        if rng.random() < 0.5:
            model.partial_fit(*case.rows(rows), task=tasks[rows])
        else:
            model = reloaded(model.merge(case.learned(tasks, rows)))
    assert model.digest() == case.learned(tasks).digest()
    assert len(saved(model)) <= model.model_.settings.budget


def test_removing_a_task_leaves_the_model_that_never_had_it(case):
    tasks = np.array(["north", "south", "secret site"])[np.arange(360) % 3]
    roomy = {"budget": "16MiB"}  # in a small one, wide memory's tasks narrow each other
    model, others = reloaded(case.learned(tasks, **roomy)), tasks != "secret site"
    assert model.tasks_ == dict.fromkeys(["north", "south", "secret site"], 120)
    expected = case.learned(tasks, others, **roomy).digest()
    assert model.remove_task("secret site").digest() == expected
    assert b"secret" not in saved(model) + repr(model.model_.metadata).encode()
    with pytest.raises(SumfitError, match=r"no task 'secret site'. The tasks are 'north'"):
        model.remove_task("secret site")
    empty = reloaded(model.remove_task("north").remove_task("south"))
    assert (empty.tasks_, len(empty.classes_), empty.history()) == ({}, 0, [])
    assert empty.partial_fit(*case.rows(others), task=tasks[others]).digest() == expected


def test_rows_are_found_in_whichever_task_has_them(case):
    tasks, kept = np.arange(360) % 4, np.arange(360) >= 30
    expected = case.learned(tasks, kept).digest()
    assert case.learned(tasks).forget(*case.rows(~kept)).digest() == expected
    assert case.learned(tasks).subtract(case.learned(tasks, ~kept)).digest() == expected
    model = case.learned(tasks)
    assert (model.erase(case.rows(~kept)[0]), model.digest()) == (30, expected)
    with pytest.raises(SumfitError, match="never learned in the task 1"):
        case.learned(tasks).forget(*case.rows([0]), task=1)


def test_a_preference_decides_between_tasks_that_conflict(case):
    X, y = case.rows(slice(None))
    labels = {str(label): label for label in y}
    swapped = dict(zip(labels, [*labels.values()][1:] + y[:1], strict=True))
    theirs = [swapped[str(label)] for label in case.y]
    model = case.new().fit(X, y, task="ours").partial_fit(X, theirs, task="theirs")
    digest = model.digest()
    assert reloaded(model.set_preferences({"ours": 20, "theirs": 1})).score(X, y) > 0.9
    assert model.set_preferences({"theirs": 1}).score(X, theirs) > 0.9
    assert model.preferences_ == {"ours": 0, "theirs": 1}
    assert model.set_preferences(None).set_params(half_life=0.25).score(X, theirs) > 0.9
    assert model.preferences_ == pytest.approx({"ours": 1 / 17, "theirs": 16 / 17})
    assert model.digest() == digest


@pytest.mark.parametrize(("memory", "dim"), [("exact", 80), ("wide", 80), ("exact", 6)])
def test_equal_tasks_answer_as_one_does(memory, dim):
    X, y = blobs(600, dim, classes=8, noise=dim**0.5 / 3)
    whole, parts = (
        Classifier(memory=memory, width=100).fit(X, y, task=task).predict_proba(X + 0.3)
        for task in (None, np.arange(600) % 7)
    )
    assert np.abs(whole - parts).mean() < (1e-2 if (memory, dim) == ("exact", 80) else 1e-6)


@pytest.mark.parametrize("preferences", [None, {0: 1, 1: 2, 2: 3}, {2: 1}])
def test_retiring_a_label_can_empty_a_task_of_a_solved_model(preferences):
    X, y = blobs(90, classes=3)
    model = Classifier(half_life=2).fit(X, y, task=np.arange(90) % 3).set_preferences(preferences)
    model.predict(X)
    assert model.retire_label("c2").score(X[y != "c2"], y[y != "c2"]) == 1


def test_a_weighed_class_has_the_weighted_mean():
    X, y = blobs(300)
    model = Classifier(half_life=1).fit(X, y, task=np.arange(300) // 100).model_
    features, weights = model.sums.expansion(X), 2.0 ** (np.arange(300) // 100)
    for label, parts in moments_by_class(model.learned.sums).items():
        scatter = weighted_scatter([*parts.values()], model.weights.for_solving())
        own = weights * (y == label)
        assert np.allclose(scatter.mean, np.average(features, 0, own), atol=1e-4)
        assert scatter.count == round(own.sum() ** 2 / (own @ own))


def test_an_old_class_fades_and_a_rare_one_does_not():
    model = Classifier(half_life=1)
    for period in range(12):
        X, y = blobs(200, classes=10, seed=period, noise=2.5)
        kept = ((y != "c0") | (period < 3)) & (y != "c1")
        kept[np.argmax(y == "c1")] = period % 3 == 0
        model.partial_fit(X[kept], y[kept], task=period)
    X, y = blobs(2000, classes=10, seed=99, noise=2.5)
    now, ever = (
        [(model.set_params(half_life=h).predict(X[y == k]) == k).mean() for k in ("c0", "c1")]
        for h in (1, None)
    )
    assert now[0] < 0.1 and ever[0] > 0.8
    assert now[1] > 0.7 * ever[1] > 0.1


def test_a_class_that_no_preferred_task_has_is_never_given(case):
    model = case.learned(np.array(["a" if "c0" in k else "b" for k in case.y]))
    assert model.set_preferences({"b": 1}).predict_proba(case.rows(slice(99))[0])[:, 0].max() == 0


def test_a_task_of_no_preference_stays_out_and_takes_no_corrections():
    X, y = blobs()
    model = Classifier(keep=3).fit(X, y, ["good", "bad"] * 100).set_preferences({"good": 1})
    model = reloaded(model.partial_fit(X + 1, y, task=np.repeat(["c", "d"], 100)))
    assert model.preferences_ == {"bad": 0, "c": 0.5, "d": 0.5}
    for task in ("bad", "a typing mistake"):
        with pytest.raises(SumfitError, match="cannot join the task"):
            model.correct(X[:1], ["other"], task=task)


def test_numbers_that_start_again_lose_no_rows():
    model = Classifier(keep=2).fit([[0.0], [1.0]], ["a", "b"], task=["week 52", "week 51"])
    with pytest.warns(UserWarning, match="'week 1' counts as the latest"):
        assert list(model.partial_fit([[2.0]], ["b"], task="week 1").tasks_) == [
            "week 52",
            "week 1",
        ]
    early, late = (Classifier().fit([[0.0 + n]], ["a"], task=n) for n in (1, 2))
    assert list(late.merge(early).tasks_) == [1, 2]


def test_what_outlives_an_expired_task_is_told_and_nothing_comes_back():
    (X, y), tasks = blobs(), [f"2026-0{n % 6 + 1}" for n in range(200)]
    model = Classifier(keep=6, half_life=1, memory="wide", width=100).fit(X, y, tasks)
    model.correct(X[:1], ["other"], task="2026-06").retire_label("c0").partial_fit(
        X, y, task="2025-01"
    )
    assert "c0" not in model.classes_
    with pytest.warns(UserWarning, match="corrected in a later one"):
        model.partial_fit(X[1:2], y[1:2], task="2026-07")


@pytest.mark.parametrize("memory", ["exact", "wide"])
def test_only_the_kept_tasks_remain_and_the_width_holds(memory):
    def week(n):
        return f"2026-W{n + 1:02}"

    def period(n):  # one of them is far larger than the others, and has more classes
        return *blobs(3000 if n == 20 else 60, classes=30 if n == 20 else 5, seed=n), None, week(n)

    model, last = (Classifier(budget="256KiB", memory=memory, keep=6) for _ in range(2))
    widths = []
    for n in range(40):
        widths.append(model.partial_fit(*period(n)).width_)
        assert len(saved(model)) <= 256 * 1024
    for n in reversed(range(34, 40)):
        last.partial_fit(*period(n))
    assert widths[-1] == widths[11] >= widths[20]
    assert model.digest() == last.digest()
    assert list(model.tasks_) == list(last.tasks_) == list(map(week, range(34, 40)))
    with pytest.warns(UserWarning, match="Passed over 60 rows of '2026-W04'"):
        assert model.partial_fit(*period(3)).digest() == last.digest()
    with pytest.warns(UserWarning, match="narrowed for good"):
        copy(model).set_params(keep=12)
    assert list(pickle.loads(pickle.dumps(model.set_params(keep=1))).model_.tasks) == ["2026-W40"]


def test_a_large_import_is_rolled_back_whole():
    X, y = blobs(2000, classes=20)
    junk = np.random.default_rng(0).normal(size=(3000, 80)), (np.arange(3000) % 40).astype(str)
    for task in (None, "base"):
        model = Classifier(budget="1MiB" if task else "128KiB").fit(X, y, task=task)
        before = saved(model)
        assert saved(model.partial_fit(*junk, task="import").remove_task("import")) == before


def test_tasks_that_outgrow_the_budget_narrow_and_are_then_refused():
    X, y = blobs(2400)
    model = Classifier(budget="128KiB").fit(X[:1200], y[:1200], task=np.arange(1200) % 12)
    with pytest.warns(UserWarning, match="room for more tasks, earlier ones were narrowed"):
        model.partial_fit(X[1200:1300], y[1200:1300], task=12)
    before = saved(model)
    with pytest.raises(BudgetError, match=r"in each of 200 tasks.*keep fewer") as refusal:
        model.partial_fit(X, y, task=np.arange(2400) % 200)
    assert saved(model) == before
    model.set_params(budget=2 * refusal.value.least).partial_fit(X, y, task=np.arange(2400) % 200)
    assert len(saved(model)) <= 2 * refusal.value.least


def test_without_fingerprints_a_row_needs_its_task():
    X, y = blobs(12_000)
    tasks, model = np.arange(12_000) % 2, Classifier(budget="64KiB")
    model.fit(X, y, task=tasks)
    with pytest.raises(SumfitError, match=r"any of the tasks 1, 0. Name its task"):
        model.forget(X[:50], y[:50], force=True)
    model.forget(X[:50], y[:50], force=True, task=tasks[:50])
    assert model.digest() == Classifier(budget="64KiB").fit(X[50:], y[50:], tasks[50:]).digest()


def test_a_correction_stays_with_its_input():
    X, y = blobs()
    tasks = np.where(np.arange(200) < 100, "acme", "globex")
    model = Classifier().fit(X, y, task=tasks).correct(X[:1], ["other"])
    assert reloaded(model).predict(X[:1]) == ["other"]
    with pytest.warns(UserWarning, match="1 correction went with it"):
        model.remove_task("acme")
    assert model.digest() == Classifier().fit(X[100:], y[100:], task="globex").digest()
    model.correct(X[:1], ["other"], task="fixes")
    assert list(reloaded(model).undo_correction(X[:1], ["other"]).tasks_) == ["globex"]


def test_labels_are_revised_in_every_task():
    (X, y), tasks = blobs(), np.arange(200) % 3
    model = (
        Classifier(width=40).fit(X, y, tasks).merge_labels(["c0", "c1"], "c0").retire_label("c2")
    )
    kept, y = y != "c2", np.where(y == "c1", "c0", y)
    assert model.digest() == Classifier(width=40).fit(X[kept], y[kept], tasks[kept]).digest()


@pytest.mark.parametrize(
    ("arriving", "expected"),
    [
        (["jan", "feb", "mar"], ["jan", "feb", "mar"]),
        (["2026-03", "oops", "2026-01", "2027-01"], ["2026-01", "2026-03", "oops", "2027-01"]),
        (
            ["oops", "2026-03", "2026-W02", "2025-06-01"],
            ["2025-06-01", "2026-W02", "oops", "2026-03"],
        ),
        (["week 10", "week 9"], ["week 9", "week 10"]),
        ([10, "9", 11], ["9", 10, 11]),
        (["31.12.2026", "01.01.2027"], ["31.12.2026", "01.01.2027"]),
        (["Q4 2026", "Q1 2027"], ["Q4 2026", "Q1 2027"]),
    ],
)
def test_tasks_are_ordered_by_their_numbers_or_else_as_they_came(arriving, expected):
    assert in_order([], arriving) == expected


@pytest.mark.parametrize(
    ("period", "expected"),
    [("day", "2027-01-01"), ("week", "2026-W53"), ("month", "2027-01")],
)
def test_times_are_cut_into_periods(period, expected):
    late = datetime(2026, 12, 31, 23, tzinfo=timezone(timedelta(hours=-5)))
    series = pd.Series(pd.to_datetime(["2027-01-01 10:00"] * 2))
    times = [
        date(2027, 1, 1),
        int(late.timestamp()),
        1000 * late.timestamp(),
        pd.Period("2027-01-01"),
        late,
        late.isoformat(),
        np.datetime64("2027-01-01T10:00:00.1"),
    ]
    for task in [*times, series, series.dt.tz_localize("UTC"), list(series.to_numpy())]:
        model = Classifier(period=period).fit([[0.0], [1.0]], ["a", "b"], task=task)
        assert model.tasks_ == {expected: 2}


def test_rows_with_no_task_go_by_the_clock():
    days = [datetime.now(UTC).date().isoformat()]
    (task,) = reloaded(Classifier(period="day").fit([[0.0]], ["a"])).tasks_
    assert task in [*days, datetime.now(UTC).date().isoformat()]


@pytest.mark.parametrize(
    ("model", "task", "why"),
    [
        (Classifier(memory="compact"), "a", "compact model cannot keep tasks apart"),
        (Classifier(memory="compact", half_life=1), None, "cannot keep tasks apart"),
        (sumfit.ACIL(width=50), "a", "acil model cannot keep tasks apart"),
        (Classifier(memory="wide", columns="raw", keep=3), "a", "column encoder"),
        (Classifier(keep=0), "a", "number of tasks to keep"),
        (Classifier(half_life=0), "a", "positive number of tasks"),
        (Classifier(period="year"), "a", "'day', 'week', 'month'"),
        (Classifier(), date(2026, 3, 1), "is a time.*period="),
        (Classifier(), ["a", "b"], "200 inputs but 2 tasks"),
        (Classifier(), [" "] * 200, "task at row 0"),
        (Classifier(), [["a"]] * 200, "a list as its task"),
        (Classifier(period="day"), "01/03/2026", "not in ISO 8601"),
        (Classifier(), 0.5, "one short text or integer"),
        (Classifier(period="day"), pd.Series([pd.NaT] * 200), "time at row 0 is missing"),
    ],
)
def test_what_cannot_be_done_is_refused(model, task, why):
    with pytest.raises(SumfitError, match=why):
        model.fit(*blobs(), task=task)


@pytest.mark.parametrize("rules", [{"keep": 2}, {"keep": 5}, {"half_life": 1}])
@pytest.mark.parametrize(
    ("period", "time"),
    [
        ("day", "9999-12-31"),
        ("week", date.max),
        ("month", "2206-03-01"),
        ("month", "2206-03"),
        (None, "9999-12-31"),
    ],
)
def test_a_time_far_in_the_future_is_refused_where_tasks_expire_or_fade(rules, period, time):
    X, y = [[1.0], [2.0]], ["a", "b"]
    model = Classifier(period=period, **rules).fit(X, y, task=["2026-01-05", "2026-02-05"])
    before, rows, tasks = saved(model), ([[3.0], [4.0]], y), ["2026-02-05", time]
    for call in (
        lambda: model.partial_fit(*rows, task=tasks),
        lambda: model.sync(*rows, ids=[1, 2], task=tasks),
        lambda: model.correct(*rows, task=tasks),
    ):
        with pytest.raises(SumfitError, match=r"at row 1 is over half a year past.* Correct its"):
            call()
    assert saved(model) == before


def test_tasks_may_run_on_into_the_future_but_not_leap_there():
    model, now = Classifier(period="day", keep=2), datetime.now(UTC)
    for days in (-1000, 180, 360, 540):
        model.partial_fit([[days]], ["a"], task=now + timedelta(days))
    with pytest.raises(SumfitError, match="half a year past both today and the task before"):
        model.partial_fit([[2.0]], ["b"], task=now + timedelta(730))


def test_a_task_far_in_the_future_cannot_expire_others_by_a_merge_or_a_new_rule():
    real, stray = (
        Classifier(period="month").fit([[n]], ["a"], task=day)
        for n, day in enumerate(["2026-01-05", "9999-12-31"])
    )
    both, keeping = reloaded(real).merge(stray), reloaded(real).set_params(keep=1)
    for call in (
        lambda: keeping.merge(stray, force=True),
        lambda: both.set_params(keep=1),
        lambda: stray.set_params(keep=1).partial_fit([[5]], ["a"], task="2026-02-05"),
    ):
        with pytest.raises(SumfitError, match=r"'9999-12' is over half a year past.* remove it"):
            call()
    assert list(keeping.tasks_) == ["2026-01"]
    assert list(both.remove_task("9999-12").set_params(keep=1).tasks_) == ["2026-01"]


@pytest.mark.parametrize("form", ["{}", "{}-Q4", "{}12", "Mar {}", "plan {}"])
def test_a_mistyped_year_is_refused_in_any_dated_name_and_next_year_is_not(form):
    model, year = Classifier(keep=1), datetime.now(UTC).year
    for ahead in [-1, 0, 1, 2] if "Mar" not in form else [-2, -1]:
        model.partial_fit([[ahead]], ["a"], task=form.format(year + ahead))
    with pytest.raises(SumfitError, match="half a year past"):
        model.partial_fit([[9]], ["a"], task=form.format(year + 30))


def test_months_in_words_go_by_their_dates():
    model = Classifier(keep=2).fit(
        [[1], [2], [3]], [*"aba"], ["Mar 2026", "February 2026", "Jan 2026"]
    )
    assert list(model.tasks_) == ["February 2026", "Mar 2026"]


@pytest.mark.parametrize("rules", [{"keep": 2}, {"half_life": 1}])
@pytest.mark.parametrize("ids", [None, range(6)])
def test_mixed_rows_of_tasks_with_no_order_are_refused_where_order_matters(rules, ids):
    X, y, months = np.arange(6.0)[:, None], list("ababab"), ["June", "May", "July"] * 2
    with pytest.raises(SumfitError, match=r"Cannot tell which .* from row 1 on\. Name them"):
        Classifier(**rules).fit(X, y, task=months, ids=ids)
    in_order = Classifier(**rules).fit(X, y, task=np.repeat(["May", "June", "July"], 2), ids=ids)
    assert list(in_order.tasks_)[-2:] == ["June", "July"]
    assert len(Classifier(keep=3).fit(X, y, task=months, ids=ids).tasks_) == 3


def test_new_weights_drop_a_calibration():
    X, y = blobs(400)
    model = Classifier().fit(X[:300], y[:300], np.arange(300) % 2).calibrate(X[300:], y[300:])
    with pytest.warns(UserWarning, match="calibration, which is dropped"):
        model.set_preferences({0: 1, "1": 5})


def test_a_store_has_the_same_calls(tmp_path):
    X, y = blobs()
    stream, twin = sumfit.Store(tmp_path, keep=2)["acme"], Classifier(keep=2)
    for model in (stream, twin):
        model.partial_fit(X, y, task=np.arange(200) % 3).set_params(half_life=1)
        model.set_preferences({1: 3, 2: 1})
    assert (stream.digest(), stream.preferences_) == (twin.digest(), twin.preferences_)
    assert np.allclose(stream.predict_proba(X), twin.predict_proba(X))
    assert stream.load().get_params() == twin.get_params() | {"budget": 2**24}
    for _ in range(2):
        stream.remove_task(2, idempotency_key="once")
    assert stream.tasks_ == {1: 67}
