"""Text as it comes: in any language, long, and in several fields."""

import csv
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import GERMAN, TICKETS, reloaded, texts_and_labels
from hypothesis import given
from hypothesis import strategies as st

from sumfit import Classifier, ParetoRegressor, SumfitError
from sumfit.encoders import MULTILINGUAL
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import TEXT
from sumfit.encoders.texts import WINDOW_TOKENS, Languages, windows_of

X, Y = texts_and_labels(TICKETS / "january.csv")
DISCLAIMER = " ".join(
    f"Clause {n}: this message is confidential and for its addressee." for n in range(28)
)


def write(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


@pytest.mark.parametrize(
    "texts",
    [
        list(GERMAN),
        ["Где моя посылка?", "Деньги списали дважды"],
        ["我的包裹在哪里", "被重复扣款了"],
        ["dónde está mi pedido"],
        [*GERMAN, *X[:12]],
        [X[0], next(iter(GERMAN))] * 260,
    ],
)
def test_other_languages_call_for_a_multilingual_encoder(texts):
    assert Languages().add(texts).need_multilingual


@pytest.mark.parametrize(
    "texts",
    [
        X,
        ["refund", "ok", "ETA?", "n/a", "👍", "12345", "\x00\x9f"],
        ["kubectl OOMKilled", "npm ERR! ELIFECYCLE", "SSO SAML 401", "Sr. DevOps Eng."],
        ["def f(x):\n    return {k: v for k, v in x.items()}", "SELECT id FROM t WHERE a IS NULL;"],
        ["José Müller can't log in", "Café déjà vu was charged twice"],
        [*X, *list(GERMAN)[:2]],
    ],
)
def test_short_english_jargon_and_code_do_not(texts):
    assert not Languages().add(texts).need_multilingual
    assert not any(Languages().add([text]).complaint for text in texts if text not in GERMAN)


def test_first_rows_that_are_not_english_get_a_multilingual_encoder(cli):
    write("de.csv", [("text", "label"), *GERMAN.items()])
    assert "multilingual encoder" in cli.run("learn", "m", "de.csv").err
    assert cli.json("info", "m")["encoder"] == MULTILINGUAL
    answers = cli.json("predict", "m", "Где моя посылка?", "I was billed twice")["predictions"]
    assert [answer["label"] for answer in answers] == ["delivery", "billing"]
    again = cli.run("learn", "m", TICKETS / "january.csv", "--label", "topic")
    assert again.code == 0 and "multilingual" not in again.err
    assert "multilingual encoder" in cli.run("embed", "de.csv", "-o", "de.npz").err
    write("en.csv", [("text", "label"), (X[0], Y[0])])
    assert "not English" in cli.refusal("embed", "en.csv", "de.csv", "-o", "both.npz")
    cli("embed", "en.csv", "-o", "en.npz", "--like", "m")
    assert cli.json("forget", "m", "en.npz")["forgotten"] == 1


def test_an_english_model_refuses_to_learn_other_languages():
    model, german = reloaded(Classifier().fit(X, Y)), (list(GERMAN), list(GERMAN.values()))
    before = model.digest()
    with pytest.raises(SumfitError, match=f"not English .* 'de'.* backbone {MULTILINGUAL}"):
        model.partial_fit(*german)
    for change in (lambda: model.correct(*german), lambda: model.describe({"a": " ".join(GERMAN)})):
        with pytest.raises(SumfitError, match="not English"):
            change()
    with pytest.warns(UserWarning, match="not English"):
        model.predict(german[0])
    with pytest.raises(SumfitError, match="not English"):
        ParetoRegressor().fit(X, range(32)).partial_fit(german[0], range(len(GERMAN)))
    assert model.digest() == before
    model.partial_fit([*X, german[0][0]], [*Y, "delivery"])
    assert model.set_params(backbone=TEXT.default_encoder).partial_fit(*german)


@given(st.lists(st.tuples(st.integers(0, 300), st.sampled_from([" ", "\n", "\n\n"])), max_size=8))
def test_windows_cover_a_text_or_else_its_start_and_end(paragraphs):
    reader = Encoder.of(TEXT.default_encoder, TEXT, None).network(None)
    text = "".join("word " * count + end for count, end in paragraphs) + "last"
    passages, is_cut = windows_of(text, reader)
    windows = [window for passage in passages for window in passage]
    assert is_cut == (sum(count for count, _ in paragraphs) >= 1024)
    assert all(0 < len(reader.token_starts(window)) <= WINDOW_TOKENS for window in windows)
    assert text.startswith("".join(windows[:-1])) and text.endswith(windows[-1])
    assert is_cut or "".join(windows) == text


def test_what_follows_a_long_disclaimer_is_read():
    rows = [f"{DISCLAIMER}\n\n{text}" if n % 2 else text for n, text in enumerate(X)]
    fresh = {"My package never arrived": "delivery", "I cannot sign in to my account": "login"}
    found = Classifier().fit(rows, Y).predict([f"{DISCLAIMER}\n\n{text}" for text in fresh])
    assert found.tolist() == list(fresh.values())


def test_a_text_past_the_limit_is_cut_counted_and_told_from_its_twin(cli):
    one, twin = (f"{DISCLAIMER * 1500} {word} {DISCLAIMER}" for word in ("parcel", "invoice"))
    write("long.csv", [("text", "label"), (one, "a"), ("short", "b")])
    write("twin.csv", [("text", "label"), (twin, "a")])
    done = cli.run("learn", "m", "long.csv", "--json")
    assert '"cut": 1' in done.out and "1 text of over 1,024 tokens" in done.err
    assert "never learned" in cli.refusal("forget", "m", "twin.csv")
    write("retyped.csv", [("text", "label"), (f"{one.upper()}\r\n", "a")])
    assert cli.json("forget", "m", "retyped.csv")["rows"] == 1


@pytest.mark.parametrize(
    ("one", "twin"), [("Order for 张伟", "Order for 赵敏"), ("great 👍", "great 👎")]
)
def test_signs_that_the_encoder_does_not_know_tell_texts_apart(one, twin):
    model = Classifier().fit([*X, one], [*Y, "login"])
    with pytest.warns(UserWarning, match="no trace"):
        assert model.erase([twin]) == 0
    assert model.erase([one]) == 1


def test_fields_give_one_model_from_any_source(cli):
    rows = [{"subject": text, "body": "Please help. Thank you"} for text in X]
    rows[0], rows[1]["body"] = {"body": X[0]}, None
    table = pd.DataFrame(rows)[["subject", "body"]]
    table.assign(label=Y, id=range(32)).to_csv("t.csv", index=False)
    cli("learn", "named", "t.csv", "--text", "subject", "--text", "body")
    assert "text from 'subject', 'body'" in cli.run("learn", "found", "t.csv").err
    assert cli.json("info", "named")["digest"] == cli.json("info", "found")["digest"]
    sources = [rows, table, table[["body", "subject"]], pl.DataFrame(rows), table.to_numpy()]
    assert {Classifier().fit(own, Y).digest() for own in sources} == {
        cli.json("info", "named")["digest"]
    }
    assert cli.json("evaluate", "named", "t.csv")["accuracy"] == 1
    assert cli.json("predict", "named", "-i", "t.csv")["predictions"][2]["input"].startswith(X[2])
    assert cli.json("forget", "named", "t.csv")["rows"] == 0


def test_a_field_that_is_unknown_or_blank_is_refused():
    model = reloaded(Classifier().fit([{"subject": t, "body": "Hello there"} for t in X], Y))
    assert np.array_equal(model.predict_proba([{"body": X[0]}, X[1]]), model.predict_proba(X[:2]))
    assert np.array_equal(model.predict_proba([(X[0], ""), X[1]]), model.predict_proba(X[:2]))
    for row, why in [
        ({"subject": "a", "customer": "b"}, "no text field 'customer'"),
        ({"id": "A-123"}, "no text field 'id'"),
        ({"subject": " ", "body": None}, "row 0 is blank"),
    ]:
        with pytest.raises(SumfitError, match=why):
            model.partial_fit([row], ["login"])


def test_english_raises_no_warning():
    with warnings.catch_warnings(action="error"):
        Classifier().fit(X, Y).predict(["hi", "login 500 err", "Danke"])
