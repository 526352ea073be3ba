"""Laws where features meet: after any sequence of calls, a model goes on as its twin does.

The twin is the oracle. It learns only the imports that are still there, once each, and is then
given the same descriptions and retirements. The two must agree in their digests and facts, and in
their answers after both have learned further rows.
"""

from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, reloaded, saved

import sumfit
from sumfit import Classifier, SumfitError
from sumfit.operations.reports import info

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WORDS = {"billing": "invoice", "delivery": "parcel", "login": "password", "crash": "error"}
FORMS = {
    "table": (["size", "shop", "score"], {}),
    "wide table": (["size", "shop", "score"], {"memory": "wide", "width": 200}),
    "text": (["text"], {"width": 8}),
    "wide text": (["text"], {"memory": "wide", "width": 200}),
    "text beside columns": (["text", "size", "shop", "score"], {"width": 8}),
}


def tickets(rng, labels, rows=12, score=None):
    """The column ``score`` is empty, unless it is to hold ``"numbers"`` or one stray ``"word"``."""
    y = rng.choice(labels, rows).tolist()
    places = np.array([list(WORDS).index(label) for label in y])
    X = pd.DataFrame({"size": places + rng.normal(size=rows), "score": [None] * rows})
    X["text"] = [f"my {WORDS[label]} is wrong, order {rng.integers(1000)}" for label in y]
    X["shop"] = rng.choice(["north", "south"], rows)
    if score == "numbers":
        X["score"] = places + rng.normal(size=rows) / 5
    elif score == "word":
        X.loc[0, "score"] = "see note"
    return X, y


@dataclass
class Import:
    X: pd.DataFrame
    y: list
    task: str
    descriptions: dict = field(default_factory=dict)
    shard: Classifier | None = None


class Sequence:
    """Makes random calls on a model, and keeps what its twin must learn."""

    def __init__(self, form, seed):
        (self.columns, options), self.rng = FORMS[form], np.random.default_rng(seed)
        self.has_text = "text" in self.columns
        self.first = self.new_import("first", ["billing", "delivery", "login"], 24)
        self.start = Classifier(**options).fit(self.first.X, self.first.y, task="first")
        self.model, self.imports, self.described = reloaded(self.start), [], {}

    def new_import(self, task, labels=None, rows=12, score=None):
        X, y = tickets(self.rng, labels or list(WORDS), rows, score)
        return Import(X[self.columns], y, task)

    def step(self, number):
        calls = [self.learn, self.merge, self.take_out, self.take_out, self.describe, self.read]
        self.rng.choice(calls)(f"task {number}")
        self.model = reloaded(self.model) if self.rng.random() < 0.3 else self.model

    def learn(self, task):
        new = self.new_import(task, score=self.rng.choice([None, "word"]))
        self.model.partial_fit(new.X, new.y, task=task)
        self.imports.append(new)

    def merge(self, task):
        new = self.new_import(
            self.rng.choice([task, "first"]), score=self.rng.choice([None, "word"])
        )
        new.shard = Classifier.like(self.start).fit(new.X, new.y, task=new.task)
        if self.has_text:
            label = str(self.rng.choice(["crash", "refund"]))
            new.descriptions = {label: f"something about a {label} {self.rng.integers(2)}"}
            new.shard.describe(new.descriptions)
        self.model.merge(new.shard)
        self.imports.append(new)

    def take_out(self, _):
        if not self.imports:
            return
        gone = self.imports.pop(self.rng.integers(len(self.imports)))
        if gone.shard:
            self.model.subtract(gone.shard)
        else:
            self.rng.choice(
                [
                    lambda: self.model.remove_task(gone.task),
                    lambda: self.model.forget(gone.X, gone.y),
                    lambda: self.model.erase(gone.X),
                ]
            )()

    def describe(self, _):
        if self.has_text:
            self.described["crash"] = f"the app stops working {self.rng.integers(2)}"
            self.model.describe(self.described)

    def read(self, _):
        before = saved(self.model)
        if "score" not in self.columns or self.model.memory != "wide":  # which refuses keep
            self.model.keep = 1
        self.model.predict(self.first.X)
        self.model.estimate(), self.model.history(), self.model.digest()
        self.model.keep = None
        assert saved(self.model) == before

    def twin(self):
        twin, descriptions = reloaded(self.start), {}
        for kept in self.imports:
            twin.partial_fit(kept.X, kept.y, task=kept.task)
            descriptions = kept.descriptions | descriptions
        descriptions |= self.described
        return twin.describe(descriptions) if descriptions else twin


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("form", FORMS)
def test_a_model_goes_on_as_its_twin_does(form, seed):
    sequence = Sequence(form, seed)
    for number in range(14):
        sequence.step(number)
    while len(sequence.imports) > seed % 2:
        sequence.take_out(None)
    both = [model.retire_label("login") for model in (reloaded(sequence.model), sequence.twin())]
    assert info(both[0].model_) == info(both[1].model_)

    later = sequence.new_import("later", ["billing", "delivery"], 130, "numbers")
    fresh = sequence.new_import("", ["billing", "delivery"], 20, "numbers").X
    both = [model.partial_fit(later.X, later.y, task="later") for model in both]
    assert both[0].digest() == both[1].digest()
    assert np.allclose(*(model.predict_proba(fresh) for model in both), atol=1e-6)


def test_a_column_that_only_a_removed_row_filled_is_empty_again():
    rng = np.random.default_rng(0)

    def rows(count, score=None):
        X, y = tickets(rng, ["billing", "delivery"], count, score)
        return X[["shop", "score"]], y

    model = Classifier().fit(*rows(20), task="a").partial_fit(*rows(5, "word"), task="bad")
    model = reloaded(model).remove_task("bad").partial_fit(*rows(200, "numbers"), task="b")
    assert model.score(*rows(200, "numbers")) > 0.95


@pytest.mark.parametrize("how", ["passed over", "merged and expired", "subtracted"])
def test_a_row_that_the_model_does_not_keep_settles_no_column(how):
    rng = np.random.default_rng(0)

    def rows(count, score=None):
        X, y = tickets(rng, ["billing", "delivery"], count, score)
        return X[["shop", "score"]], y

    model = Classifier(keep=1).fit(*rows(20), task="2026-01")
    if how == "passed over":
        model.partial_fit(*rows(5, "word"), task="2020-01")
    elif how == "merged and expired":
        model.merge(Classifier(keep=1).fit(*rows(5, "word"), task="2020-01"))
    else:
        shard = Classifier(keep=1, columns={"score": "category"})
        model.merge(shard.fit(*rows(5, "word"), task="2026-01")).subtract(shard)
    model = reloaded(model).partial_fit(*rows(200, "numbers"), task="2026-05")
    assert model.score(*rows(200, "numbers")) > 0.95


def test_the_names_that_a_removed_task_gave_to_the_columns_go_with_it():
    model = Classifier().fit([[1.0, 2.0], [3.0, 1.0]], ["a", "b"], task="first")
    before = saved(model)
    model.partial_fit(pd.DataFrame({"secret": [1.0], "name": [2.0]}), ["a"], task="bad")
    assert saved(reloaded(model).remove_task("bad")) == before


@pytest.mark.parametrize("undo", ["remove_task", "subtract", "forget"])
def test_a_label_is_retired_again_when_the_rows_that_brought_it_back_go(undo):
    X, y = np.arange(12.0).reshape(6, 2), list("aabbcc")
    model = Classifier().fit(X, y, task="first").retire_label("c")
    before, task = saved(model), "bad" if undo == "remove_task" else "first"
    shard = Classifier().fit([[9.0, 9.5]], ["c"], task=task)
    model = reloaded(model.merge(shard))
    assert "c" in reloaded(model).forget(X[5:], y[5:]).classes_  # as many rows, but not the old
    arguments = {"remove_task": [task], "subtract": [shard], "forget": [[[9.0, 9.5]], ["c"]]}
    assert saved(getattr(model, undo)(*arguments[undo])) == before


def test_a_label_is_not_retired_again_when_only_its_old_rows_go():
    X, y = np.arange(12.0).reshape(6, 2), list("aabbcc")
    model = Classifier(keep=1).fit(X, y, task=1).retire_label("c")
    assert "c" in model.partial_fit(X, y, task=2).classes_


def test_a_label_that_was_joined_with_a_revived_one_is_not_retired():
    X, y = np.arange(12.0).reshape(6, 2), list("aabbcc")
    model = Classifier().fit(X, y, task=1).retire_label("c").partial_fit(X[:2], list("cd"), task=2)
    assert "d" in model.merge_labels(["c", "d"], "d").remove_task(2).classes_


def test_a_revived_label_that_only_a_correction_held_can_be_erased():
    X, y = np.random.default_rng(0).normal(size=(32, 3)), list("abc" * 10)
    model = Classifier().fit(X[:30], y).correct(X[30:31], ["z"]).retire_label("z")
    model.partial_fit(X[31:], ["z"]).erase(X[30:])
    assert saved(reloaded(model)) == saved(Classifier().fit(X[:30], y))


def test_a_refused_rule_leaves_the_estimator_as_it_was():
    X, y = np.arange(12.0).reshape(6, 2), list("aabbcc")
    model = Classifier(memory="wide", width=64).fit(X, y)
    with pytest.raises(SumfitError, match="cannot let tasks expire"):
        model.set_params(keep=1)
    assert model.keep is None and len(model.predict(X)) == 6


def test_a_calibration_does_not_depend_on_earlier_predictions():
    (X, y), files = blobs(400), set()
    for predicts in (False, True):
        model = Classifier(memory="wide", width=128, columns="embeddings").fit(X[:200], y[:200])
        for row in range(200, 204):
            predicts and model.predict(X[:1])
            model.partial_fit(X[[row]], y[[row]])
        files.add(saved(model.calibrate(X[300:], y[300:])))
    assert len(files) == 1


@pytest.mark.parametrize(
    ("period", "name"), [("day", "0001-01-01"), ("week", "0001-W01"), ("month", "0001-01")]
)
def test_the_null_date_of_other_languages_is_the_oldest_task(period, name):
    model = Classifier(period=period).fit([[1.0]], ["a"], task="2026-01-05")
    model.partial_fit([[2.0]], ["b"], task="0001-01-01T00:00:00")
    assert next(iter(model.tasks_)) == name
    assert model.remove_task(name).classes_.tolist() == ["a"]


@pytest.mark.parametrize("kind", [np.datetime64, pd.Timestamp])
def test_a_time_after_the_year_9999_is_refused(kind):
    with pytest.raises(SumfitError, match="years 1 to 9999"):
        Classifier(period="day").fit([[1.0]], ["a"], task=kind(np.datetime64("20000-01-01", "s")))


def test_a_word_cannot_turn_unnamed_numbers_into_categories():
    model = Classifier().fit([[1.0, np.nan], [2.0, np.nan]], ["a", "b"])
    with pytest.raises(SumfitError, match="reads 'column 1' as numbers"):
        model.partial_fit([["oops", 0]], ["a"])
    assert model.partial_fit([[1.0, "north"]], ["a"]).class_count_.tolist() == [2, 1]


def test_a_kind_that_the_user_gave_outlasts_its_rows():
    X = pd.DataFrame({"size": [1.0, 2.0, 3.0], "zip": [None, None, 1011]})
    model = Classifier(columns={"zip": "category"}).fit(X, ["a", "b", "b"], task=[1, 1, 2])
    assert reloaded(model).remove_task(2).model_.columns["kinds"] == ["number", "category"]


@pytest.mark.parametrize(
    ("removed", "flags", "later"),
    [
        (
            "size;day;kind\n1,5;2026-01-05;a\n2,25;2026-01-06;b\n",
            [],
            "size;day;kind\n1.200;2026-01-05;a\n",
        ),
        (
            "size,day,kind,batch\n1,2026-01-05,a,bad\n",
            ["--task-column", "batch"],
            "size,day,kind\n5,2026-01-05,a\n",
        ),
        (
            "size,day,kind\n1,01/25/2026,a\n",
            ["--task", "bad", "--date", "day=%m/%d/%Y"],
            "size,day,kind\n5,01/02/2026,a\n",
        ),
    ],
    ids=["decimal comma", "task column", "date format"],
)
def test_how_a_removed_import_was_written_decides_nothing_later(cli, removed, flags, later):
    Path("first.csv").write_text("size,day,kind\n1,2026-01-01,a\n7,2026-01-02,b\n")
    Path("removed.csv").write_text(removed)
    Path("later.csv").write_text(later)
    for name in ("model", "twin"):
        cli("learn", name, "first.csv", "--label", "kind", "--task", "first")
    cli("learn", "model", "removed.csv", *(flags or ["--task", "bad"]))
    cli("tasks", "remove", "model", "bad")
    assert Path("model").read_bytes() == Path("twin").read_bytes()
    assert len({cli.run("learn", name, "later.csv").code for name in ("model", "twin")}) == 1
    assert sumfit.load("model").digest() == sumfit.load("twin").digest()


def test_a_decimal_comma_stays_while_any_task_showed_it(cli):
    for task in ("a", "b"):
        Path(f"{task}.csv").write_text(f"size;kind\n1,5;{task}\n2,25;c\n")
        cli("learn", "m", f"{task}.csv", "--label", "kind", "--task", task)
    cli("tasks", "remove", "m", "a")
    assert sumfit.load("m").model_.columns["decimal"] == ","


def test_subtracting_a_shard_takes_its_descriptions_and_leaves_the_models_own():
    names = {"billing": "a question about an invoice"}
    model = Classifier().describe(names).partial_fit(["where is my parcel?"], ["delivery"])
    shard = Classifier().describe(names | {"secret": "a secret project"})
    shard.partial_fit(["how is the project going?"], ["secret"])
    before = saved(model)
    assert saved(reloaded(model.merge(shard)).subtract(shard)) == before


def test_subtracting_a_shard_takes_its_tested_rows():
    X, y = blobs(400)
    model, shard = (
        Classifier()
        .fit(X[rows[:100]], y[rows[:100]], task=0)
        .partial_fit(X[rows[100:]], y[rows[100:]], task=1)
        for rows in np.split(np.arange(400), 2)
    )
    before = saved(model)
    assert model.merge(shard).history()[1]["tested"] == 200
    assert saved(model.subtract(shard)) == before


def test_an_assigned_rule_shows_at_once_and_expires_tasks_only_with_a_change():
    X, y = blobs()
    model = Classifier().fit(X, y, task=np.arange(len(y)) % 3)
    model.keep = 1
    model.predict(X)
    assert (list(model.tasks_), list(model.model_.tasks)) == ([2], [0, 1, 2])
    with pytest.warns(UserWarning, match="Expired"):
        model.set_prior("balanced")
    model.keep = None
    assert list(model.tasks_) == [2]


@pytest.mark.parametrize(
    "time",
    [
        "0001-01-01T00:00:00+14:00",
        "9999-12-31T23:59:59-14:00",
        datetime(1, 1, 1, tzinfo=timezone(timedelta(hours=1))),
        "1" + "0" * 399,
    ],
)
def test_a_time_out_of_range_is_refused(time):
    with pytest.raises(SumfitError, match="The task at row 0 is"):
        Classifier(period="month").fit([[1.0]], ["a"], task=[time])
