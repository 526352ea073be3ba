"""Rows by ID: the law, against a table that is learned once, and what each front end adds to it."""

import json
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import LABELLED, TICKETS, blobs, reloaded, saved, texts_and_labels
from PIL import Image
from servers import Server

import sumfit
from sumfit import ACIL, Classifier, RanPAC, Store, SumfitError, learn_on_cluster
from sumfit.cluster import connected
from sumfit.encoders import MINILM
from sumfit.linalg.state import RiceCode
from sumfit.model import ids

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RNG = np.random.default_rng
POOL = blobs(14, 70)[0]  # so few that many rows share an input
X, Y = blobs(60, 70, classes=3)
IDS = [f"T-{n}" for n in range(60)]


class Table:
    """The oracle: each ID's input, label and task, and the tasks in their order."""

    def __init__(self, keep=None):
        self.rows, self.order, self.keep = {}, [], keep

    def sync(self, rows, mirror):
        """Return the counts that a model should give."""
        counts = dict.fromkeys(["added", "edited", "relabelled", "moved", "unchanged"], 0)
        for key, row in rows.items():
            old = self.rows.get(key)
            names = zip(["edited", "relabelled", "moved"], row, old or row, strict=True)
            counts[next((n for n, a, b in names if a != b), "unchanged") if old else "added"] += 1
        counts["removed"] = len(self.rows.keys() - rows.keys()) if mirror else 0
        self.rows = dict(rows) if mirror else self.rows | rows
        self.settle()
        return counts

    def settle(self):
        self.order = sorted({task for *_, task in self.rows.values()})[-(self.keep or 0) :]
        self.rows = {key: row for key, row in self.rows.items() if row[2] in self.order}

    def relabel(self, old, new):
        rows = self.rows.items()
        self.rows = {key: (n, new if k == old else k, task) for key, (n, k, task) in rows}

    def drop(self, is_gone):
        self.rows = {key: row for key, row in self.rows.items() if not is_gone(key, *row)}
        self.settle()


class InPython:
    """Each front end takes inputs as positions in ``POOL``."""

    def __init__(self, model, inputs=POOL):
        self.model, self.inputs = model, inputs

    def sync(self, rows, mirror):
        places, labels, tasks = map(list, zip(*rows.values(), strict=True))
        X = self.inputs.iloc[places] if hasattr(self.inputs, "iloc") else self.inputs[places]
        return self.model.sync(X, labels, list(rows), tasks, mirror=mirror, force=True)

    def erase(self, ids):
        self.model.erase(ids=ids)

    def merge_labels(self, old, new):
        self.model.merge_labels([old], new)

    def retire(self, label):
        self.model.retire_label(label)

    def remove_task(self, task):
        self.model.remove_task(task)

    def digest(self):
        if isinstance(self.model, Classifier):
            self.model = reloaded(self.model)
        return self.model.digest()


def frame_of(rows):
    places, labels, tasks = map(list, zip(*rows.values(), strict=True))
    table = pd.DataFrame(POOL[places]).add_prefix("x")
    return table.assign(ticket=list(rows), label=labels, month=tasks)


class InCommands:
    def __init__(self, cli, *flags):
        self.cli, self.flags = cli, flags

    def sync(self, rows, mirror):
        table = frame_of(rows)
        files = {"a.parquet": table[::2], "b.parquet": table[1::2]}
        for name, part in files.items():
            part.to_parquet(name, index=False)
        flags = "--id", "ticket", "--task-column", "month", "--force", *["--mirror"] * mirror
        return self.cli.json("learn", "m", *files, "--embeddings", *flags, *self.flags)

    def erase(self, ids):
        self.cli("erase", "m", *(word for key in ids for word in ("--id", key)))

    def merge_labels(self, old, new):
        self.cli("labels", "merge", "m", old, "--into", new)

    def retire(self, label):
        self.cli("labels", "retire", "m", label)

    def remove_task(self, task):
        self.cli("tasks", "remove", "m", task)

    def digest(self):
        return sumfit.load("m").digest()


class OverHttp:
    def __init__(self, client):
        self.client = client

    def post(self, route, **body):
        reply = self.client.post(f"/streams/s/{route}", json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def sync(self, rows, mirror):
        places, labels, tasks = map(list, zip(*rows.values(), strict=True))
        body = {"inputs": POOL[places].tolist(), "labels": labels, "task": tasks, "ids": [*rows]}
        return self.post("learn", **body, mirror=mirror, force=True, columns="embeddings", keep=3)

    def erase(self, ids):
        self.post("erase", ids=ids)

    def merge_labels(self, old, new):
        self.post("labels/merge", labels=[old], into=new)

    def retire(self, label):
        self.post("labels/retire", labels=[label])

    def remove_task(self, task):
        self.post("tasks/remove", task=task)

    def digest(self):
        return self.client.get("/streams/s").json()["digest"]


class OnDask(InPython):
    def __init__(self, model, client):
        super().__init__(model)
        self.client = client

    def sync(self, rows, mirror):
        how = {"label": "label", "task_column": "month", "id_column": "ticket", "force": True}
        data = dd.from_pandas(frame_of(rows), 3)
        learn_on_cluster(self.model, data, self.client, mirror=mirror, **how)


def run_sequence(front, fresh, seed, steps, inputs=POOL, several=False, erases_labels=True):
    """Change a table at random, and after each step compare with a ``fresh`` model of it."""
    rng, table = RNG(seed), Table(fresh().keep)

    def random_row():
        label = tuple(sorted({*rng.choice([*"abcd"], rng.integers(3)).tolist()}))
        label = label if several else str(rng.choice([*"abcd"]))
        return int(rng.integers(len(POOL))), label, f"2026-0{rng.integers(1, 3 + step // 3)}"

    for step in range(steps):
        action = rng.choice(["sync"] * 4 + ["erase", "merge", "retire", "task"])
        some = [key for key in table.rows if rng.random() < 0.7]
        _, label, task = table.rows[some[0]] if some else (None, None, None)
        if action == "sync" or not some:
            rows = {key: table.rows[key] for key in some}
            for key in rng.integers(25, size=rng.integers(4, 9)).tolist():
                pairs = zip(random_row(), table.rows.get(str(key)) or random_row(), strict=True)
                rows[str(key)] = tuple(pair[rng.integers(2)] for pair in pairs)
            rows |= {"x": random_row(), "y": random_row()}
            mirror = bool(rng.random() < 0.4)
            found, counts = front.sync(rows, mirror), table.sync(rows, mirror)
            assert not found or found["too_old"] or counts.items() <= found.items()
        elif action == "erase":
            front.erase(some[:3])
            table.drop(lambda key, *_, gone=some[:3]: key in gone)
        elif action == "task":
            front.remove_task(task)
            table.drop(lambda *row, task=task: row[3] == task)
        elif action == "merge" and not several and label != "a":
            front.merge_labels(label, "a")
            table.relabel(label, "a")
        elif action == "retire" and erases_labels:
            front.retire(label)
            table.drop(lambda *row, label=label: row[2] == label)
        if table.rows:
            places, labels, tasks = map(list, zip(*table.rows.values(), strict=True))
            X = inputs.iloc[places] if hasattr(inputs, "iloc") else inputs[places]
            assert front.digest() == fresh().fit(X, labels, tasks).digest(), (step, action)


CELLS = pd.DataFrame({"size": POOL[:, 0], "plan": ["basic", "plus"] * 7, "gap": [None, 2.5] * 7})
FORMS = {
    "exact": ({"columns": "embeddings"}, POOL, {}),
    "narrow": ({"columns": "embeddings", "width": 3}, POOL, {}),
    "expiring": ({"columns": "embeddings", "keep": 2, "half_life": 1}, POOL, {}),
    "wide": ({"columns": "embeddings", "memory": "wide", "width": 100}, POOL, {"erases_labels": 0}),
    "several labels": (
        {"columns": "embeddings", "width": 100},
        POOL,
        {"several": True, "erases_labels": False},
    ),
    "table": ({}, CELLS, {"erases_labels": False}),
    "vector beside a table": ({}, CELLS.assign(vector=list(POOL)), {"erases_labels": False}),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("settings", "inputs", "rules"), FORMS.values(), ids=FORMS)
def test_any_sequence_gives_the_model_of_the_final_table(settings, inputs, rules, seed):
    front = InPython(Classifier(**settings), inputs)
    run_sequence(front, lambda: Classifier(**settings), seed, 14, inputs, **rules)


def keeping_three():
    return Classifier(columns="embeddings", keep=3)


def test_the_law_in_a_store(address):
    run_sequence(InPython(Store(address, columns="embeddings", keep=3)["s"]), keeping_three, 5, 14)


@pytest.fixture(scope="module")
def client():
    with connected("local") as running:
        yield running


@pytest.mark.parametrize("name", ["commands", "http", "files on dask", "a frame on dask"])
def test_the_law_in_each_front_end(name, cli, client):
    with ExitStack() as stack:
        if name == "http":
            front = OverHttp(stack.enter_context(Server("store")).client())
        elif name == "a frame on dask":
            front = OnDask(keeping_three(), client)
        else:
            cluster = ["--cluster", client.scheduler.address] if "dask" in name else []
            front = InCommands(cli, "--keep", 3, *cluster)
        run_sequence(front, keeping_three, 6, 12)


@pytest.mark.parametrize("head", [ACIL(width=50), RanPAC(ablation="ncm")], ids=["acil", "ncm"])
def test_the_papers_heads_take_ids(head):
    expected = sumfit.Classifier.like(head.fit(X[10:], Y[10:])).fit(X[10:], Y[10:]).coef_
    head.fit(X, np.where(np.arange(60) < 20, "c0", Y), ids=IDS).partial_fit(X, Y, ids=IDS)
    head.erase(ids=IDS[:10])
    assert np.allclose(head.coef_, expected, atol=1e-6)


def test_wide_memory_for_a_table_takes_ids_and_compact_memory_refuses():
    table = pd.DataFrame(X[:, :3]).add_prefix("x")
    model = Classifier(memory="wide", width=80).fit(table, Y, ids=IDS)
    with pytest.warns(match="column encoder stays"):
        model.erase(ids=IDS[:10])
    assert model.digest() == Classifier.like(model).fit(table[10:], Y[10:]).digest()
    with pytest.raises(SumfitError, match="compact model cannot take IDs"):
        Classifier(memory="compact").fit(X, Y, ids=IDS)


class Counting:
    def __init__(self):
        self.seen = []

    def __call__(self, texts):
        self.seen += texts
        return np.array([RNG(list(text.encode())).normal(size=70) for text in texts])


def test_only_changed_rows_are_embedded_and_erasing_needs_no_encoder():
    texts, backbone = [f"ticket {n}" for n in range(60)], Counting()
    model = Classifier(backbone).fit(texts, Y, ids=IDS)
    backbone.seen.clear()
    model.partial_fit(["edited", *texts[1:], "new"], [*Y, "c0"], ids=[*IDS, "T-60"])
    assert backbone.seen == ["edited", "new"]
    blind = reloaded(model)
    assert blind.erase(ids=["T-0", "T-60"]) == 2
    assert blind.digest() == Classifier(backbone).fit(texts[1:], Y[1:]).digest()


def test_rows_are_erased_by_id_past_the_fingerprints_limit():
    X, y = blobs(3000, 70)
    model = Classifier(budget="32KiB").fit(X, y, ids=range(3000))
    with pytest.raises(SumfitError, match="can be erased by those"):
        model.erase(X[:1])
    with pytest.raises(SumfitError, match="Erase them by their IDs"):
        model.forget(X[:50], y[:50], force=True)
    model.erase(ids=range(50))
    assert model.digest() == Classifier(width=model.width_).fit(X[50:], y[50:]).digest()


def test_an_id_takes_its_own_row_and_not_an_identical_one():
    model = Classifier().fit(X[[0, 0, 1, 2]], ["a", "a", "b", "b"], ids=[7, 8.0, "9", Decimal(10)])
    with pytest.raises(SumfitError, match="Cannot tell which IDs"):
        model.forget(X[:1], ["a"])
    model.partial_fit(X[:1], ["a"]).forget(X[:1], ["a"])  # the copy with no ID goes first
    with pytest.warns(match="no row with the ID '11'"):
        assert model.erase(ids={"7", 9, 11}) == 2
    model.forget(X[:1], ["a"])
    assert saved(model) == saved(Classifier().fit(X[2:3], ["b"], ids=[10]))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 2, "1"], "ID at row 2 is also that at row 0"),
        ([1, None, 3], "ID at row 1 is None"),
        ([1, 2, np.nan], "ID at row 2 is nan"),
        (["a", " ", "c"], "ID at row 1"),
        ([1, 2], "3 inputs but 2 IDs"),
        ("abc", "single value"),
        ({1, 2, 3}, "in order"),
    ],
)
def test_bad_ids_change_nothing(ids, message):
    model = Classifier().fit(X, Y, ids=IDS)
    before = saved(model)
    with pytest.raises(SumfitError, match=message):
        model.partial_fit(X[:3], Y[:3], ids=ids)
    assert saved(model) == before


def test_a_row_that_names_no_task_stays_in_its_own_with_its_place_and_weight():
    model = Classifier().fit(X[:3], Y[:3], task=["old", "mid", "new"], ids=[1, 2, 3])
    model.set_preferences({"old": 1}).partial_fit(X[5:6], ["other"], ids=[1])
    assert list(model.preferences_.items()) == [("old", 1), ("mid", 0), ("new", 0)]


def test_a_mirror_of_one_named_task_leaves_the_others():
    model = Classifier().fit(X, Y, ["eu"] * 20 + ["us"] * 40, ids=IDS)
    assert model.sync(X[:15], Y[:15], IDS[:15], "eu", mirror=True)["removed"] == 5
    assert model.tasks_ == {"eu": 15, "us": 40}
    with pytest.raises(SumfitError, match="remove 14 of the 15 rows"):
        model.sync(X[:1], Y[:1], IDS[:1], "eu", mirror=True)


@pytest.mark.parametrize(("learned", "given"), [(60, 60), (20, 60), (60, 3), (1, 1)])
def test_rows_that_were_learned_without_ids_take_them(learned, given):
    model = Classifier().fit(X[:learned], Y[:learned])
    model.partial_fit(X[:given], Y[:given], ids=IDS[:given])
    rows = max(learned, given)
    assert model.digest() == Classifier().fit(X[:rows], Y[:rows]).digest()


def test_a_narrow_tables_rows_take_ids_only_if_they_are_surely_the_same():
    table = pd.DataFrame(RNG(0).choice([*"abc"], (300, 2)), columns=["p", "q"])
    y = RNG(1).choice(["yes", "no"], 300)
    model = Classifier().fit(table[:200], y[:200])
    with pytest.raises(SumfitError, match="too many rows are alike"):
        model.partial_fit(table, y, ids=range(300))
    assert model.partial_fit(table[:200], y[:200], ids=range(200)).class_count_.sum() == 200
    assert model.partial_fit(table, y, ids=range(300)).class_count_.sum() == 300


def test_renumbered_rows_are_refused_and_a_copy_with_no_id_is_mentioned():
    model = Classifier().fit(X, Y, ids=IDS)
    with pytest.raises(SumfitError, match="under other IDs"):
        model.partial_fit(X, Y, ids=range(60))
    with pytest.warns(match="as rows with no ID, and those stay"):
        model.partial_fit(X[:1], Y[:1]).erase(ids=IDS[:1])


def test_ids_that_are_also_an_input_are_refused():
    table = pd.DataFrame({"number": RNG(0).permutation(60) * 17, "size": X[:, 0]})
    with pytest.raises(SumfitError, match="keep them in the clear"):
        Classifier().fit(table, Y, ids=table["number"])


def test_a_correction_that_the_data_overrules_is_mentioned():
    model = Classifier().fit(X, Y, ids=IDS).correct(X[:1], ["other"])
    with pytest.warns(match="overrules 1 correction"):
        assert model.sync(X, Y, IDS)["relabelled"] == 1


def test_a_whole_table_does_not_bring_expired_tasks_back():
    tasks = [f"week {n // 20}" for n in range(60)]
    model = Classifier(keep=2).fit(X, Y, tasks, ids=IDS)
    counts = model.sync(X, Y, IDS, tasks)
    assert (counts["too_old"], counts["unchanged"], [*model.tasks_]) == (20, 40, tasks[20::20])


def test_shards_merge_unless_they_share_an_id():
    first, second = (Classifier().fit(X[s], Y[s], ids=IDS[s]) for s in (slice(30), slice(30, 60)))
    alone = saved(first)
    assert saved(first.merge(second)) == saved(Classifier().fit(X, Y, ids=IDS))
    with pytest.raises(SumfitError, match="share 1 ID"):
        first.merge(Classifier().fit(-X[:1], Y[:1], ids=IDS[:1]), force=True)
    assert saved(reloaded(first).subtract(second)) == alone
    assert saved(first.subtract(Classifier().fit(X[30:], Y[30:]))) == alone


def test_receipts_are_small_hidden_and_can_be_dropped(tmp_path):
    X, y = blobs(300, 768)
    with pytest.warns(match="coarse copy of the row's embedding"):
        model = Classifier().fit(X, y, ids=[f"customer-{n}" for n in range(300)])
    plain = Classifier().fit(X, y)
    assert len(saved(model)) - len(saved(plain)) <= 600 * 300
    assert b"customer-" not in saved(model)
    assert np.array_equal(model.predict_proba(X), plain.predict_proba(X))
    graphs = [
        each.export(tmp_path / "m.onnx") and (tmp_path / "m.onnx").read_bytes()
        for each in (model, plain)
    ]
    assert graphs[0] == graphs[1]
    assert b"receipts" not in saved(reloaded(model).release(8, classes=model.classes_))
    for each in (model, plain):
        each.correct(X[:1], ["other"])
    assert saved(model.drop_ids()) == saved(plain)


def test_receipts_have_a_limit(monkeypatch):
    monkeypatch.setattr(ids, "MAX_RECEIPT_BYTES", 3000)
    backbone = Counting()
    with pytest.raises(SumfitError, match="the limit is 2"):
        Classifier(backbone).fit([f"ticket {n}" for n in range(99)], [0] * 99, ids=range(99))
    assert "ticket 98" not in backbone.seen


@pytest.mark.parametrize("columns", [1, 2, 70, 768])
def test_the_code_holds_every_row_within_its_length(columns):
    code, rng = RiceCode(columns, 33 * columns**0.5), RNG(columns)
    rows = np.vstack([rng.normal(size=(9, columns)), np.ones(columns), np.eye(columns)[-1]])
    rows = np.trunc(rows * code.length / np.linalg.norm(rows, axis=1, keepdims=True))
    rows = np.vstack([rows, -rows, 0 * rows])
    assert np.array_equal(code.decode(code.encode(rows)), rows)


# Corrections


@pytest.mark.parametrize("ids", [None, IDS])
@pytest.mark.parametrize("memory", ["exact", "wide"])
def test_correcting_a_learned_row_replaces_it_and_undoing_restores_it(ids, memory):
    wrong = np.append(["typo", *np.roll(Y[1:5], 1)], Y[5:])
    model = Classifier(memory=memory, width=70).fit(X, wrong, ids=ids)
    before = saved(model)
    model = reloaded(model.correct(X[:5], Y[:5]).correct(X[:2], Y[:2]))
    assert model.digest() == Classifier(memory=memory, width=70).fit(X, Y).digest()
    assert saved(model.undo_correction(X[:5], Y[:5])) == before


def test_a_replaced_row_is_weighed_up_if_need_be_and_its_id_takes_all_of_that():
    x = X[:, :66] * 0.1 + blobs(60, 66, classes=3, noise=0)[0]
    x[1], y = x[0], np.append([Y[0]], [Y[0], *Y[2:]])
    other = next(label for label in Y if label != Y[0])
    model = Classifier(columns="embeddings", width=0).fit(x, y, ids=IDS).correct(x[:1], [other])
    assert model.predict(x[:1]) == [other]
    assert model.class_count_.sum() > 60
    model.erase(ids=IDS[:1])
    y[1] = other  # its twin stays as it was corrected
    assert model.digest() == Classifier(columns="embeddings", width=0).fit(x[1:], y[1:]).digest()


def test_correcting_a_tables_row_leaves_other_peoples_alone():
    rows, y = [{"plan": "basic"}] * 5 + [{"plan": "plus"}] * 5, ["stays"] * 5 + ["leaves"] * 5
    model = Classifier().fit(rows, y).correct(rows[:1], ["leaves"])
    assert model.class_count_[1] == 5


# The commands


@pytest.fixture
def weeks(cli):
    """Two exports. The second has lost 4 rows, gained 8, and has one relabelled and one edited."""
    texts, labels = texts_and_labels(*LABELLED)
    table = pd.DataFrame({"ticket": [f"T-{n}" for n in range(48)], "text": texts[:48]})
    table = table.assign(label=labels[:48])
    table[:40].to_csv("first.csv", index=False)
    table.loc[10, "label"], table.loc[11, "text"] = "other", "something else entirely"
    table[4:].to_csv("second.csv", index=False)
    cli("learn", "final", "second.csv", "--backbone", MINILM)
    return cli


def test_a_weekly_export_is_mirrored(weeks):
    first = weeks.run("learn", "m", "first.csv", "--id", "ticket", "--backbone", MINILM)
    assert "coarse copy" in first.err
    before = Path("m").read_bytes()
    said = weeks("learn", "m", "second.csv", "--mirror", "--dry-run")
    assert "8 added, 1 edited, 1 relabelled, 4 removed, 34 unchanged" in said
    assert Path("m").read_bytes() == before
    pd.read_csv("first.csv")[:5].to_csv("few.csv", index=False)
    assert "would remove 35 of" in weeks.refusal("learn", "m", "few.csv", "--mirror")
    weeks("learn", "m", "second.csv", "--mirror")
    assert "23.38 KiB of receipts" in weeks("info", "m")
    weeks("drop-ids", "m")
    assert Path("m").read_bytes() == Path("final").read_bytes()


@pytest.mark.parametrize("on_dask", [False, True])
def test_a_row_whose_label_or_text_was_cleared_is_removed(weeks, client, on_dask):
    weeks("learn", "m", "first.csv", "--id", "ticket", "--backbone", MINILM)
    table = pd.read_csv("first.csv")[:10]
    table.loc[1, "label"], table.loc[2, "text"], table.loc[3, ["ticket", "label"]] = "", " ", ""
    table.to_csv("cleared.csv", index=False)
    cluster = ["--cluster", client.scheduler.address] * on_dask
    found = weeks.json("learn", "m", "cleared.csv", *cluster)
    assert (found["removed"], found["unchanged"], found["rows"]) == (2, 7, 38)


def test_erasing_names_the_ids_that_were_not_found_and_fails(weeks):
    assert "no rows with IDs" in weeks.refusal("erase", "final", "--id", "T-1")
    weeks("learn", "m", "first.csv", "--id", "ticket", "--backbone", MINILM)
    run = weeks.run("erase", "m", "--id", "T-1", "--id", "T-99", "--json")
    assert (run.code, json.loads(run.out)["rows"], "'T-99'" in run.err) == (1, 39, True)
    Path("requests.csv").write_text("asked,ticket\n2026-03-01,T-2\n2026-03-02,T-3\n")
    assert weeks.json("erase", "m", "requests.csv", "--id", "ticket")["rows"] == 37


@pytest.mark.parametrize("on_dask", [False, True])
def test_a_file_that_is_mostly_learned_is_refused_and_each_remedy_works(weeks, client, on_dask):
    cluster = ["--cluster", client.scheduler.address] * on_dask

    def after(*flags):
        Path("m").write_bytes(Path("start").read_bytes())
        return weeks.json("learn", "m", "second.csv", *flags, *cluster)

    weeks("learn", "start", "first.csv", "--backbone", MINILM)
    refusal = weeks.refusal("learn", "start", "second.csv", *cluster)
    assert all(flag in refusal for flag in ("80%", "--id", "--only-new", "--force"))
    assert after("--force")["rows"] == 84
    assert after("--only-new").items() >= {"rows": 49, "unchanged": 35}.items()
    assert weeks.json("learn", "m", "second.csv", "--only-new", *cluster)["learned"] == 0
    found = after("--id", "ticket")
    assert (found["rows"], found["given_ids"], found["classes"]["other"]) == (49, 35, 1)


def test_ids_that_a_spreadsheet_rewrote_do_not_count_rows_twice(cli):
    frame = pd.read_csv(TICKETS / "january.csv")
    numbers = np.arange(len(frame)) + 1000
    for name, form in [("plain", "{}"), ("floats", "{}.0"), ("commas", "{:,}")]:
        frame.assign(ticket=list(map(form.format, numbers))).to_csv(f"{name}.csv", index=False)
    cli("learn", "m", "plain.csv", "--id", "ticket", "--backbone", MINILM)
    assert cli.json("learn", "m", "floats.csv")["unchanged"] == len(frame)
    assert "under other IDs" in cli.refusal("learn", "m", "commas.csv")
    assert cli.json("learn", "m", "commas.csv", "--force")["rows"] == 2 * len(frame)


def test_a_narrow_tables_next_rows_are_not_taken_for_repeats(cli):
    for seed in (0, 1):
        table = pd.DataFrame(RNG(seed).choice([*"abcdefgh"], (600, 3)), columns=["p", "q", "r"])
        table.assign(label=RNG(seed).choice(["yes", "no"], 600)).to_csv("rows.csv", index=False)
        found = cli.json("learn", "m", "rows.csv")
    assert found["rows"] == 1200


def test_a_folders_files_go_by_their_names_and_contents(cli):
    def draw(path, shade):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (shade, 0, 0)).save(path)

    for number in range(3):
        draw(f"photos/dark/{number}.png", number)
    cli("learn", "m", "photos", "--id", "name")
    Path("photos/dark/0.png").unlink()
    draw("photos/light/0.png", 0)
    draw("photos/dark/1.png", 99)
    found = cli.json("learn", "m", "photos")
    assert [found[count] for count in ("relabelled", "edited", "unchanged", "rows")] == [1, 1, 1, 3]


def test_a_server_counts_receipts_and_keeps_no_dry_run(tmp_path):
    X, y = blobs(3000, 70)
    with Server(tmp_path, "--budget", "32KiB") as server, server.client() as http:

        def learn(rows, **more):
            body = {"inputs": X[rows].tolist(), "labels": y[rows].tolist(), "ids": rows.tolist()}
            return http.post("/streams/s/learn", json=body | more)

        assert learn(np.arange(9), dry_run=True).json()["added"] == 9
        assert http.get("/streams").json() == {"streams": []}
        assert "128 KiB of receipts" in learn(np.arange(3000)).json()["detail"]
        assert learn(np.arange(1000)).json()["rows"] == 1000
        assert http.put(
            "/streams/copy/model", content=http.get("/streams/s/model").content
        ).is_success
        found = http.post("/streams/copy/erase", json={"ids": [1.0, "2", "x"]}).json()
        assert (found["rows"], found["unknown_ids"]) == (998, ["x"])
        assert http.post("/streams/copy/erase", json={}).status_code == 422
        assert http.post("/streams/copy/drop-ids").json()["dropped"] == 998
