"""Describing classes, and explaining answers."""

import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import GERMAN, TICKETS, blobs, reloaded, saved, texts_and_labels

import sumfit
from sumfit import Classifier, SumfitError

X, Y = texts_and_labels(TICKETS / "january.csv")
CLASSES = {
    "billing": "charges and invoices",
    "delivery": "shipping of a parcel",
    "login": "signing in",
}
FRESH = {
    "I was charged twice": "billing",
    "my package is late": "delivery",
    "forgot my password": "login",
}


@pytest.mark.parametrize("memory", ["exact", "compact", "wide"])
@pytest.mark.parametrize("given", [CLASSES, list(CLASSES)], ids=["texts", "names"])
def test_a_model_works_from_descriptions_alone(memory, given):
    model = reloaded(Classifier(memory=memory, budget="1MiB").describe(given))
    assert model.predict(list(FRESH)).tolist() == list(FRESH.values())
    assert model.class_count_.tolist() == [0, 0, 0]
    assert model.estimate()["accuracy"] is None


def test_labels_and_descriptions_come_in_any_container():
    for given in (CLASSES.keys(), np.array([*CLASSES]), pd.Series([*CLASSES]), pd.Series(CLASSES)):
        assert Classifier().describe(given).classes_.tolist() == list(CLASSES)


def test_a_description_gives_way_to_rows_and_is_not_one():
    swapped = {"billing": CLASSES["delivery"], "delivery": CLASSES["billing"]}
    model = Classifier().describe(swapped)
    assert model.predict(["my package is late"]) == ["billing"]
    assert model.partial_fit(X, Y).predict(["my package is late"]) == ["delivery"]
    assert model.digest() == Classifier().fit(X, Y).digest()
    assert model.forget(X, Y).classes_.tolist() == ["billing", "delivery"]


def test_a_description_can_be_replaced_renamed_merged_and_removed():
    model, crash = Classifier().fit(X, Y), ["the app crashes when I open it"]
    before = saved(model)
    assert model.describe({"bug": "the weather in spring"}).predict(crash) != ["bug"]
    assert model.describe({"bug": "the app has a bug and crashes"}).predict(crash) == ["bug"]
    assert reloaded(model.rename_label("bug", "crash")).predict(crash) == ["crash"]
    merged = Classifier().fit(["hello"], ["greeting"]).merge(model)
    assert merged.predict(crash) == ["crash"]
    assert "crash" not in merged.retire_label("crash").classes_
    assert "crash" not in reloaded(merged).model_.metadata.descriptions
    assert saved(model.describe({"crash": None})) == before


def test_descriptions_leave_the_encoder_and_the_form_of_labels_to_the_first_rows():
    model = reloaded(Classifier(budget="1MiB").describe(CLASSES))
    with pytest.warns(UserWarning, match="multilingual"):
        model.partial_fit(list(GERMAN), list(GERMAN.values()))
    assert reloaded(model).predict(["Ich habe mein Passwort vergessen"]) == ["login"]
    tagger = Classifier(budget="1MiB").describe(CLASSES).partial_fit(X, [[label] for label in Y])
    assert reloaded(tagger).predict(X[:1]).tolist() == [[Y[0]]]


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({"new": " "}, "description of 'new' is blank"),
        ({"new": 3}, "is 3, not a text"),
        ({"new": "x" * 2001}, "at most 2,000 characters"),
        ({"absent": None}, "no description of 'absent'"),
        ("billing", "single value"),
        ([1, 2], "not a word"),
        ({}, "no descriptions"),
    ],
)
def test_a_bad_description_changes_nothing(given, why):
    model = Classifier().describe(CLASSES)
    before = saved(model)
    with pytest.raises(SumfitError, match=why):
        model.describe(given)
    assert saved(model) == before


def test_a_model_of_numbers_has_no_words():
    model = Classifier().fit(*blobs())
    with pytest.raises(SumfitError, match="reads text"):
        model.describe(["billing"])
    with pytest.raises(SumfitError, match="Only texts"):
        model.explain("hello")


def test_the_commands_and_the_store_describe_alike(cli):
    Path("d.csv").write_text(
        "label,description\n" + "".join(f"{k},{t}\n" for k, t in CLASSES.items())
    )
    Path("names.txt").write_text("card_arrival\nlostPIN\n")
    cli("describe", "typed", *(f"{label}={text}" for label, text in CLASSES.items()))
    cli("describe", "read", "--input", "d.csv")
    stream = sumfit.Store("store")["s"].describe(CLASSES)
    assert Path("typed").read_bytes() == Path("read").read_bytes() == stream.path.read_bytes()
    cli("describe", "read", "-i", "names.txt")
    cli("describe", "read", "--remove", *CLASSES)
    assert cli.json("info", "read")["descriptions"] == {
        "card_arrival": "card arrival",
        "lostPIN": "lost PIN",
    }
    assert cli.json("learn", "typed", TICKETS / "january.csv")["rows"] == 32


def test_the_words_of_an_explanation_matter_more_than_random_ones():
    model, rng = Classifier().fit(X, Y), np.random.default_rng(0)
    texts = [
        t
        for t, label in zip(*texts_and_labels(TICKETS / "held_out.csv"), strict=True)
        if label in Y
    ]
    drops = []
    for text, why in zip(texts, model.explain(texts), strict=True):
        own, rival = (model.classes_.tolist().index(why[key]) for key in ("label", "runner_up"))
        variants = [text]
        for words in [why["words"][:2], *(rng.choice(why["words"], 2, False) for _ in range(5))]:
            gone = {at for word in words for at in range(word["start"], word["end"])}
            variants.append("".join(char for at, char in enumerate(text) if at not in gone))
        logits = model.decision_function(variants)
        lead = logits[:, own] - logits[:, rival]
        assert logits[0].argmax() == own
        drops.append([lead[0] - lead[1], lead[0] - lead[2:].mean()])
    chosen, random = np.mean(drops, axis=0)
    assert chosen > 1.5 * random > 0


def test_explanations_place_their_words_in_any_field_and_any_script():
    row = {"subject": "Can't log-in, sorry", "body": "密码 wrong password! " + "so it goes " * 30}
    why = Classifier().fit(X, Y).explain(row)
    assert all(row[w["field"]][w["start"] : w["end"]] == w["word"] for w in why["words"])
    assert {w["word"] for w in why["words"] if w["field"] == "subject"} == {
        "Can't",
        "log-in",
        "sorry",
    }
    assert len(why["words"]) <= 48
    assert (why["label"], why["words"][0]["word"]) == ("login", "log-in")


def test_a_terminal_gets_highlights_and_never_the_users_own_codes(cli):
    cli("learn", "m", TICKETS / "january.csv")
    text = "I forgot my password \x1b[2J again"
    assert cli.json("explain", "m", text)["explanations"][0]["words"][0]["word"] == "password"
    assert "\x1b" not in cli("explain", "m", text)
    screen, end = pty.openpty()
    command = [sys.executable, "-m", "sumfit", "explain", "m", text]
    subprocess.run(command, stdout=end, env=os.environ | {"NO_COLOR": ""}, check=True)
    shown = os.read(screen, 9999).decode()
    assert "\x1b[1;4;32mpassword\x1b[0m" in shown
    assert "\x1b" not in re.sub("\x1b\\[[0-9;]+m", "", shown)
