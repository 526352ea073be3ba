"""The labelling page's calls, its journal and its model. The browser has a file of its own."""

import csv
import io
import json
import shutil
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import TICKETS, blobs, texts_and_labels
from pages import Page
from PIL import Image
from scipy.stats import binomtest

import sumfit
from sumfit import Classifier, Store, SumfitError
from sumfit.cli.labelling import open_project
from sumfit.cli.options import DataFlags
from sumfit.labelling import actions, views
from sumfit.labelling.background import Background, Questions
from sumfit.web import HttpError

TEXTS, LABELS = texts_and_labels(TICKETS / "january.csv", TICKETS / "february.csv")
pytestmark = pytest.mark.usefixtures("cli")  # for a folder to work in


@contextmanager
def sitting(data, model="m", budget=None, **flags):
    """A project with the file's labels learned. Leaving it saves nothing, just as a kill would."""
    with open_project(str(model), Path(data), DataFlags(**flags), budget=budget) as project:
        project.embeddings.make(project.rows.order)
        Background(project, Questions(project)).import_ready_labels()
        yield project


def give(project, row, *labels):
    entry = {"key": project.rows.keys[row], "labels": labels, "was": project.labels_of(row)}
    actions.label_rows(project, [entry], new=list(labels))


def undo(project):
    return actions.undo(project, project.journal.next_undo.number)


def write(path, **columns):
    pd.DataFrame(columns).to_csv(path, index=False)
    return Path(path)


def digest(path="m"):
    return sumfit.load(path).digest()


def exported(project, **how):
    return pd.read_csv(io.BytesIO(views.export(project, "csv", **how).body))


class KilledError(Exception):
    pass


def die_in_a_save(project, monkeypatch, is_written):
    """Stop a save just before the model is written, or just after."""

    def die(*arguments):
        if not is_written:
            announce(*arguments)
        raise KilledError

    announce = project.journal.announce_save
    monkeypatch.setattr(project.journal, "confirm_save" if is_written else "announce_save", die)
    with suppress(KilledError):
        project.save()


@pytest.mark.parametrize("has_others", [False, True], ids=["new", "with rows from elsewhere"])
@pytest.mark.parametrize("kind", ["embeddings", "table", "several"])
def test_after_any_steps_and_kills_the_model_has_learned_the_final_labels_once(
    kind, has_others, monkeypatch
):
    rng, several = np.random.default_rng(has_others), kind == "several"
    X, y = blobs(120, 3 if kind == "table" else 80, classes=3)
    X[1] = X[0]  # a copy is a row of its own
    np.savez("data.npz", X=X[:30])
    budget = "256KiB"  # in which each class costs width
    others = [(row, [y[row]]) for row in range(30, 60) if has_others]
    final, undone, spare = {}, [], iter(range(60, 120))

    def learned(pairs, model):
        labels = [labels if several else labels[0] for _, labels in pairs]
        return model.partial_fit(X[[row for row, _ in pairs]], labels)

    if others:
        learned(others, Classifier(budget=budget)).save("m")
    for _ in range(8):
        with sitting("data.npz", budget=budget) as project:
            if several and not project.model.multilabel:
                actions.add_labels(project, [], several=True)
            assert {row: project.labels_of(row) for row in final} == final
            for step in rng.choice(["give", "undo", "revise", "save"], 12, p=[0.6, 0.2, 0.1, 0.1]):
                names = [f"c{n}" for n in rng.permutation(6)]
                if step == "give":
                    row, labels = (
                        rng.integers(30),
                        sorted(names[: rng.integers(3) if several else 1]),
                    )
                    if final.get(row) != labels:
                        give(project, row, *labels)
                        undone.append(final)
                        final = final | {row: labels}
                elif step == "undo" and undone:
                    undo(project)
                    final = undone.pop()
                elif step == "revise" and names[0] in project.labels():
                    old, new = names[0], names[1 : rng.integers(1, 3)]
                    is_theirs = any(old in labels for _, labels in others)
                    if is_theirs and (several or (kind == "table" and not new)):
                        continue  # since such a model cannot merge or erase those rows
                    actions.revise(project, old, next(iter(new), None), for_good=True)

                    def revised(pairs, old=old, new=new):
                        found = [(r, k, sorted({*k, *new} - {old})) for r, k in pairs]
                        return [(r, b if old in a else a) for r, a, b in found if b or old not in a]

                    undone = [] if is_theirs else [*undone, final]
                    final, others = dict(revised(final.items())), revised(others)
                elif step == "save":
                    if has_others:  # someone else writes meanwhile
                        others.append((row := next(spare), ["theirs"]))
                        learned(others[-1:], sumfit.load("m")).save("m")
                    project.save()
            if rng.random() < 0.7:
                die_in_a_save(project, monkeypatch, is_written=rng.random() < 0.5)
            if has_others and rng.random() < 0.5:
                others.append((row := next(spare), ["theirs"]))
                learned(others[-1:], sumfit.load("m")).save("m")
    with sitting("data.npz", budget=budget) as project:
        project.save()
    once, saved = learned([*others, *final.items()], Classifier(budget=budget)), sumfit.load("m")
    if has_others:  # a label that came and went has then narrowed it for good
        once = learned([*others, *final.items()], Classifier.like(saved))
    assert len(final) > 5 and saved.digest() == once.digest()


def test_killing_the_process_loses_no_answer_that_it_acknowledged(address):
    X, y = blobs(400)
    np.savez("data.npz", X=X)
    store, model, answered, unsure = Store(address), f"{address}#s", {}, {}

    def answer_until_killed(page):
        with suppress(httpx.TransportError):
            while row := page("next_row")["row"]:
                place = int(row["place"].split()[1])
                unsure[place] = y[place]
                page("answer", key=row["key"], labels=[y[place]], new=[y[place]])
                answered[place] = unsure.pop(place)
                time.sleep(0.01)

    for seconds in (0.3, 1.05, 1.3):
        with Page(model, Path("data.npz")) as page:
            threading.Timer(seconds, page.process.kill).start()
            answer_until_killed(page)
    with Page(model, Path("data.npz")) as page:
        labels = pd.read_csv(io.BytesIO(page("export", form="csv")))["label"].dropna().to_dict()
    assert len(answered) > 20 and answered.items() <= labels.items() <= (answered | unsure).items()
    assert store["s"].digest() == Classifier().fit(X[[*labels]], y[[*labels]]).digest()
    assert f"{len(labels)} of 400" in page.last_words and page.process.returncode == 0


def test_the_file_is_untouched_and_only_the_journal_has_its_rows(monkeypatch):
    data = write("inbox.csv", text=[*TEXTS, " "])
    before = data.read_bytes()
    with sitting(data) as project:
        actions.add_labels(project, [[name, ""] for name in set(LABELS)])
        for row in range(0, 40, 2):
            give(project, row, LABELS[row])
        project.finish()
        assert project.status()["rows"] == len(TEXTS)
    once = Classifier().describe(set(LABELS)).partial_fit(TEXTS[:40:2], LABELS[:40:2])
    saved = sumfit.load("m")
    assert saved.digest() == once.digest() and not saved.model_.receipts.rows
    assert np.allclose(saved.predict_proba(TEXTS), once.predict_proba(TEXTS), atol=1e-3)
    assert data.read_bytes() == before and Path("inbox.csv.m.sqlite").stat().st_mode & 0o077 == 0
    Path("m").unlink()
    with open_project("m", data, DataFlags()) as project:  # which has nothing left to embed
        assert project.status()["read"] == len(TEXTS)
        project.save()
    assert digest() == once.digest() and set(sumfit.load("m").classes_) == set(LABELS)


def test_answers_stay_with_their_rows_when_the_file_changes():
    X, y = blobs(40, 3)
    labels = np.where(np.arange(40) < 10, y, "")
    table = pd.DataFrame(X).add_prefix("x").assign(label=labels)
    table[:30].to_csv("t.csv", index=False)
    with sitting("t.csv") as project:
        for row in (0, 10, 11):
            give(project, row, "mine")
        actions.revise(project, "c1", "renamed")
    table.loc[[0, 1, 2, 35], "label"] = ["overruled", "edited", "", "c1"]
    table.drop(11)[::-1].to_csv("t.csv", index=False)
    expected = table["label"].replace("c1", "renamed")
    expected[[0, 10, 11]] = "mine"
    with sitting("t.csv") as project:
        project.finish()
        assert exported(project)["label"].fillna("").tolist() == [*expected.drop(11)[::-1]]
    known = expected != ""  # and the model keeps the row that has left the file
    assert (
        digest()
        == Classifier()
        .fit(
            pd.read_csv(io.StringIO(table[known].to_csv(index=False))).iloc[:, :3], expected[known]
        )
        .digest()
    )


@pytest.mark.parametrize("flags", [(), ("--id", "ticket")], ids=["plain", "with IDs"])
def test_rows_that_the_model_has_learned_do_not_count_twice(cli, flags):
    columns = {"ticket": [f"T-{n}" for n in range(len(TEXTS))], "text": TEXTS}
    write("old.csv", **{name: column[:40] for name, column in columns.items()}, label=LABELS[:40])
    cli("learn", "m", "old.csv", *flags)
    with sitting(write("new.csv", **columns, label=LABELS)) as project:
        give(project, 3, "other")
        project.finish()
    labels = [*LABELS[:3], "other", *LABELS[4:]]
    assert digest() == Classifier().fit(TEXTS, labels).digest()
    assert sumfit.load("m").model_.receipts.rows == len(TEXTS) * bool(flags)


def test_labels_that_were_changed_in_the_model_are_taken_up(cli):
    with sitting(write("inbox.csv", text=TEXTS)) as project:
        give(project, 0, "first")
        give(project, 1, "second")
        project.finish()
    cli("labels", "rename", "m", "first", "renamed")
    before = digest()
    with sitting("inbox.csv") as project:
        project.finish()
        assert project.labels() == ["renamed", "second"] and project.labels_of(0) == ["renamed"]
    assert digest() == before


def test_a_change_to_rows_from_elsewhere_is_asked_about_and_ends_undo():
    X, y = blobs()
    Classifier().fit(X[50:], y[50:]).save("m")
    np.savez("data.npz", X=X[:50])
    with sitting("data.npz") as project:
        give(project, 0, "c0")
        assert actions.revise(project, "c0") == {"others": np.sum(y[50:] == "c0")}
        assert "c0" in sumfit.load("m").classes_ and project.status()["undo"]
        actions.revise(project, "c0", for_good=True)
        assert "c0" not in sumfit.load("m").classes_ and not project.status()["undo"]
        assert project.labels_of(0) is None


def test_a_tab_that_is_behind_changes_nothing():
    np.savez("data.npz", X=blobs()[0])
    with sitting("data.npz") as project:
        first, second = project.rows.keys[:2]
        actions.answer(project, first, ["a"], new=["a", "b"])
        step = project.journal.last_step
        actions.answer(project, first, ["a"])  # as when a call is sent again
        with pytest.raises(HttpError, match="another tab"):
            actions.answer(project, first, ["b"])
        actions.revise(project, "a", "c")
        with pytest.raises(HttpError, match="another tab"):
            actions.answer(project, second, ["a"])
        with pytest.raises(HttpError, match="nothing was undone"):
            actions.undo(project, step)
        with pytest.raises(SumfitError, match="too alike"):
            actions.add_labels(project, [["C ", ""]])
        assert project.journal.last_step == step + 1 and project.model.counts == {"c": 1}
        with pytest.raises(SumfitError, match="in use"), sitting("data.npz"):
            pass


def test_a_decision_that_the_model_refuses_is_not_kept():
    np.savez("data.npz", X=blobs()[0])
    with sitting("data.npz", budget="8KiB") as project, pytest.raises(SumfitError, match="budget"):
        for row in range(200):
            give(project, row, f"label {row}")
    with sitting("data.npz", budget="8KiB") as project:
        assert project.status()["labelled"] == project.model.rows == row > 0


def test_the_accuracy_rests_on_random_rows_that_were_guessed_before_they_were_learned():
    X, y = blobs(4000, classes=8, noise=3.5)
    np.savez("data.npz", X=X[:1500])
    with sitting("data.npz") as project:
        questions, hits, asked = Questions(project), [], []
        reserved = project.rows.order[:300].tolist()
        for count in range(400):
            questions.choose_again()
            asked.append(row := questions.next_row())
            (shown,) = views.described(project, [row])
            actions.answer(project, shown["key"], [y[row]], new=[y[row]])
            hits += [(count, shown["guess"] == [y[row]])] if row in reserved else []
            if count == 90:
                assert views.results(project)["accuracy"] is None
        assert asked[4::5] == reserved[:80] and len(hits) == 80
        found, latest = views.results(project), [hit for count, hit in hits if count >= 200]
        interval = binomtest(sum(latest), 40).proportion_ci(method="wilson")
        lag = np.mean([count for count, _ in hits if count >= 200]) / 400
        assert [*found["accuracy"].values()] == pytest.approx(
            [np.mean(latest), interval.low, 1 - (1 - interval.high) * lag**0.5], abs=1e-4
        )
        project.save()
        true = sumfit.load("m").score(X[1500:], y[1500:])
        assert binomtest(sum(latest), 40, true).pvalue > 0.001  # CPUs differ in the rows chosen

        sure = views.sure_rows(project)["rows"]
        actions.label_rows(project, [{"key": row["key"], "labels": row["guess"]} for row in sure])
        assert len(sure) == 20 and not project.rows.is_reserved[project.sample_of_open(9999)].any()
        actions.revise(project, "c0", "renamed")
        assert views.Checks.of(project).is_right.tolist() == [hit for _, hit in hits]


def test_neither_search_nor_review_nor_another_file_biases_the_accuracy():
    X, y = blobs(400, 3, noise=3)
    table = pd.DataFrame(X).add_prefix("x")
    table.to_csv("t.csv", index=False)
    with sitting("t.csv") as project:
        found = views.search(project, "")
        shown = [project.rows.position(row["key"]) for row in found["rows"]]
        assert found["reserved"] == 80 and not project.rows.is_reserved[shown].any()
    table.assign(label=["", *y[1:]]).to_csv("t.csv", index=False)
    with sitting("t.csv") as project:
        before = views.results(project)["accuracy"]
        for key, check in project.decisions.checks.items():
            give(project, project.rows.position(key), *check["guess"])
        assert views.results(project)["accuracy"] == before and before["accuracy"] < 0.95
        project.save()
    (table + 1).to_csv("t.csv", index=False)
    with sitting("t.csv") as project:
        assert views.results(project)["checks"] == 0
        with pytest.raises(SumfitError, match="no longer in the file"):
            undo(project)


def test_a_file_that_loses_its_column_of_labels_withdraws_none():
    with sitting(write("inbox.csv", text=TEXTS[:20], label=LABELS[:20])) as project:
        project.finish()
    with sitting(write("inbox.csv", text=TEXTS[:20])) as project:
        assert project.model.rows == project.status()["labelled"] == 20


def test_models_with_like_names_keep_their_own_answers_and_labels_their_keys():
    np.savez("data.npz", X=blobs()[0])
    Path("other").mkdir()
    for model in ("topic.v1", "topic.v2", "other/topic.v1"):
        with sitting("data.npz", model) as project:
            assert not project.labels()
            give(project, 0, "b")
            give(project, 1, "a")
            assert project.status()["keyOrder"] == ["b", "a"]


def test_an_export_can_be_labelled_and_exported_again():
    X, y = blobs(40, 3)
    write("t.csv", size=X[:, 0], label=np.where(np.arange(40) < 20, y, ""))
    with sitting("t.csv") as first:
        Path("export.csv").write_bytes(views.export(first, "csv").body)
    with sitting("export.csv", "again") as second:
        assert second.model.digest() == first.model.digest()
        assert exported(second).equals(pd.read_csv("export.csv"))


def test_a_file_with_every_label_is_its_own_test_and_one_with_some_is_not():
    X, y = blobs(4000, noise=4)
    np.savez("all.npz", X=X[:2000], y=y[:2000])
    np.savez("some.npz", X=X[:2000], y=np.where(X[:2000, 0] > 0, y[:2000], ""))
    with sitting("some.npz", "other") as project:
        assert views.results(project)["checks"] == 0
    with sitting("all.npz") as project:
        project.finish()
        found = views.results(project, 0.9)
    model, shown = sumfit.load("m"), found["accuracy"]
    assert found["checks"] == 400 and shown["low"] < model.score(X[2000:], y[2000:]) < shown["high"]
    assert model.digest() == Classifier().fit(X[:2000], y[:2000]).digest()


def test_rows_that_the_export_calls_sure_enough_keep_the_precision_on_average():
    precisions, misses = [], []
    for seed in range(3):
        X, y = blobs(3000, noise=4, seed=seed)
        np.savez(f"{seed}.npz", X=X)
        with sitting(f"{seed}.npz") as project:
            rest = project.rows.order[-400:]
            picked = [{"key": project.rows.keys[row], "labels": [y[row]]} for row in rest]
            actions.label_rows(project, picked, new=[*set(y)])
            assert set(exported(project)["sure_enough"].dropna()) == {"no"}
            for row in (Questions(project).next_row(only_random=True) for _ in range(200)):
                actions.answer(project, project.rows.keys[row], [y[row]])
            table, found = exported(project), views.results(project)["automation"]
        sure = table["sure_enough"] == "yes"
        misses.append(sure.sum() / 2400 - found["promised"])
        precisions += [np.mean(table["predicted"][sure] == y[sure])] if sure.any() else []
    assert 0.9 < np.mean(precisions) < 0.97 and abs(np.mean(misses)) < 0.08


def test_a_quick_suggestion_knows_the_last_answer_and_is_nearly_the_saved_models():
    X, y = blobs(300, noise=3)
    np.savez("data.npz", X=X, y=np.where(np.arange(300) < 100, y, ""))
    with sitting("data.npz") as project:
        before = project.answers(range(100, 300), project.tuned_model()).probabilities()
        for row in range(100, 105):
            give(project, row, "c0")
        quick = project.answers(range(100, 300)).probabilities()
        project.save()
    full = sumfit.load("m").predict_proba(X[100:])
    assert 0 < np.abs(quick - full).mean() < 0.6 * np.abs(before - full).mean()


def test_an_export_keeps_text_as_text_and_tells_whose_each_label_is(cli):
    texts = [*TEXTS[:30], '=HYPERLINK("http://x.invalid")', "", "+1 this is broken"]
    codes = ["007", "1.10", "12", *["-3.5"] * 30]
    write("inbox.csv", code=codes, Label=[*LABELS[:10], *[""] * 23], text=texts)
    with sitting("inbox.csv", ignore=["code"]) as project:
        give(project, 10, "@evil")
        give(project, 0, "mine")
        table = list(csv.reader(views.export(project, "csv").body.decode("utf-8-sig").split("\n")))
        sheet = openpyxl.load_workbook(
            io.BytesIO(data := views.export(project, "xlsx").body)
        ).active
        project.finish()
    assert table[0] == [
        "code",
        "text",
        "Label",
        "labelled_by",
        "predicted",
        "confidence",
        "sure_enough",
    ]
    assert [row[3] for row in table[1:34]] == [
        "person",
        *["file"] * 9,
        "person",
        *["model"] * 20,
        "",
        "model",
    ]
    assert all(bool(row[2]) != bool(row[4]) for row in table[1:32])
    assert table[11][2] == "'@evil" and table[31][1].startswith("'=") and table[33][1][:2] == "'+"
    assert [cell.value for cell in sheet["A"][1:5]] == ["007", "1.10", 12, -3.5]
    assert sheet["B32"].value == texts[30] and "f" not in {c.data_type for r in sheet for c in r}
    Path("export.xlsx").write_bytes(data)
    cli("learn", "again", "export.xlsx", "--ignore", "code")
    assert digest("again") == digest()


def test_a_blank_cell_is_no_answer_where_rows_have_several_labels():
    write("inbox.csv", text=TEXTS[:4], tags=["a;b", "", "[]", "b"])
    with sitting("inbox.csv", label_separator=";") as project:
        assert list(map(project.labels_of, range(4))) == [["a", "b"], None, [], ["b"]]
        assert json.loads(exported(project)["tags"][0]) == ["a", "b"]


def test_a_column_is_taken_for_labels_only_if_it_is_named_so():
    write("inbox.csv", text=TEXTS[:20], queue=LABELS[:20])
    with sitting("inbox.csv") as project:
        assert not project.labels()
    with sitting("inbox.csv", "other", label=["queue"]) as project:
        assert project.status()["labelled"] == 20


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-"], "save that as a file"),
        (["inbox.csv", "--label", "queue"], "no column 'queue'"),
        (["inbox.csv", "--memory", "compact"], "cannot take back answers"),
        (["blank.csv", "--text", "text"], "is blank"),
    ],
)
def test_what_cannot_be_labelled_is_refused_and_leaves_nothing(cli, arguments, words):
    write("inbox.csv", text=TEXTS)
    write("blank.csv", id=[1, 2], text=["", " "])
    assert words in cli.refusal("label", "m", *arguments, "--port", 0, "--no-browser")
    assert sorted(path.name for path in Path().iterdir()) == ["blank.csv", "inbox.csv"]


def test_a_file_that_is_no_journal_is_left_alone(cli):
    write("inbox.csv", text=TEXTS)
    Path("inbox.csv.m.sqlite").write_text("notes " * 99)
    assert "inbox.csv.m.sqlite" in cli.refusal("label", "m", "inbox.csv", "--port", 0)
    assert Path("inbox.csv.m.sqlite").read_text() == "notes " * 99


def test_the_address_that_the_browser_is_given_works_only_once(cli, monkeypatch):
    pd.DataFrame({"x": [0.5, 1.5, 2.5]}).to_csv("t.csv", index=False)
    Path("browser").write_text('#!/bin/sh\necho "$1" > draft && mv draft given\n')
    Path("browser").chmod(0o700)
    monkeypatch.setenv("BROWSER", "./browser")
    page = Page("m", Path("t.csv"))
    page.command.remove("--no-browser")
    with page:
        deadline = time.monotonic() + 60
        while not Path("given").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        given = Path("given").read_text().strip()
        assert not given.startswith(page.url)
        assert page.http.get(given, follow_redirects=True).url == page.url
        assert page.http.get(given).status_code == 403


def test_the_server_answers_only_its_own_page_and_serves_only_its_own_images(cli):
    Path("photos/red").mkdir(parents=True)
    noise = np.random.default_rng(0).integers(256, size=(3, 64, 64, 3), dtype=np.uint8)
    for name, pixels in zip(["red/a", "b", "cut"], noise, strict=True):
        Image.fromarray(pixels).save(f"photos/{name}.png")
    Path("photos/cut.png").write_bytes(Path("photos/cut.png").read_bytes()[:2000])
    shutil.copy("photos/b.png", "secret.png")
    with Page("m", Path("photos")) as page:
        status = page.wait_until_read()
        assert (status["rows"], status["labelled"]) == (2, 1) and "cut.png" in page.log.read_text()
        row, get, post = page("next_row")["row"], page.http.get, page.http.post
        image = get(f"/image/{row['key']}")
        assert row["place"] == "b.png" and Image.open(io.BytesIO(image.content)).size == (64, 64)
        for reply in (get("/"), image, get("/nothing")):
            assert "default-src 'none'" in reply.headers["content-security-policy"]
            assert reply.headers["cross-origin-resource-policy"] == "same-origin"
        for path in (
            "/image/secret.png",
            "/image/..%2Fsecret.png",
            "/%2E%2E/server.py",
            "/api/status",
        ):
            assert get(path).status_code in (404, 422)
        for headers in ({"host": "site.invalid"}, {"origin": "http://site.invalid"}):
            assert get("/", headers=headers).status_code == 403
            assert post("/api/skip", json={"key": row["key"]}, headers=headers).status_code == 403
        assert post("/api/skip", content=json.dumps({"key": row["key"]})).status_code == 415
        site = page.url.rsplit("/", 2)[0]
        for root in (site, f"{site}/{'0' * 24}"):  # as another user of the machine might try
            assert get(f"{root}/").status_code == 403
            assert get(f"{root}/image/{row['key']}").status_code == 403
            assert post(f"{root}/api/skip", json={"key": row["key"]}).status_code == 403
        assert post("/api/skip", json={"row": 1}).status_code == 400
        assert page("status")["status"]["skipped"] == 0
        port = site.rpartition(":")[2]
        assert f"Cannot use port {port}" in cli.refusal("label", "other", "photos", "--port", port)
