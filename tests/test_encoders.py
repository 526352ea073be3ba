"""The text runtime, and encoders staying what they were. None of this needs torch."""

import hashlib
import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import TICKETS, reloaded, texts_and_labels

import sumfit
from sumfit import Classifier, SumfitError
from sumfit.encoders import E5, FORMAT_1_TEXT, MINILM, networks
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import TEXT
from sumfit.linalg import unit_rows

PAIR = TEXT.default_encoder
TEXTS = ["Where is my card?", "", "Ça coûte 5 € 👍", "word " * 120, "A long one. " * 300]
X, Y = texts_and_labels(TICKETS / "january.csv")


def embedded(texts, name=MINILM, device=None):
    return Encoder.of(name, TEXT, device).embed(texts, device, str)


@pytest.fixture
def copy(tmp_path):
    """MiniLM as a folder."""
    source = Encoder.of(MINILM, TEXT, None).origin.folder()
    yield shutil.copytree(source, tmp_path / "encoder")
    networks.forget_loaded()


def change(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings, indent=7))
    networks.forget_loaded()


@pytest.mark.parametrize(
    ("name", "bits"), [(MINILM, "108675949bcc03f3"), (PAIR, "e757e1b2590f6ad4")]
)
def test_the_bits_are_those_of_every_other_machine_and_release(name, bits):
    """Saved models' rows can be forgotten only while this holds."""
    counting = "\n\n".join(" ".join(map(str, range(n, 3 * n))) for n in (3, 9, 90, 5, 400))
    found = embedded([*TEXTS, ("Two", "fields"), counting], name)
    assert hashlib.sha256(found.tobytes()).hexdigest()[:16] == bits


def test_a_texts_bits_do_not_depend_on_its_batch():
    texts = [*TEXTS, *X]
    together = embedded(texts, PAIR)
    assert np.array_equal(embedded(texts[::-1], PAIR), together[::-1])
    assert np.array_equal([embedded([text], PAIR)[0] for text in texts], together)


def test_a_pair_is_its_halves_own_outputs_with_a_crowded_one_centred():
    def own(texts, name):
        return unit_rows(embedded(texts, name)[:, :384])

    centred = unit_rows(own(X, E5) - own(TEXT.samples(), E5).mean(axis=0))
    assert np.allclose(embedded(X, PAIR) * 2**0.5, np.hstack([centred, own(X, MINILM)]), atol=1e-6)
    assert np.mean(centred @ centred.T) < 0.6 < np.mean(own(X, E5) @ own(X, E5).T)


def test_any_two_encoders_make_a_pair_that_is_saved_and_can_move(copy, tmp_path):
    model = Classifier(f"{FORMAT_1_TEXT} + {copy}").fit(X, Y).save(tmp_path / "m")
    assert sumfit.load(tmp_path / "m").predict(X).tolist() == model.predict(X).tolist() == Y
    shutil.rmtree(copy)
    moved = sumfit.load(tmp_path / "m", backbone=f"{FORMAT_1_TEXT}+{MINILM}")
    assert not len(moved.forget(X, Y).classes_)
    for other in (MINILM, f"{MINILM}+{FORMAT_1_TEXT}"):
        with pytest.raises(SumfitError, match="cannot change"):
            sumfit.load(tmp_path / "m", backbone=other)


@pytest.mark.parametrize(
    ("name", "why"),
    [
        (f"{PAIR}+{MINILM}", "nor two encoders"),
        (f"{MINILM}+", "nor two encoders"),
        (f"{MINILM}+facebook/dinov2-small", "texts, and the other images"),
        (f"{MINILM}?size=112", "takes no settings"),
    ],
)
def test_a_name_that_makes_no_encoder_is_refused(name, why):
    with pytest.raises(SumfitError, match=why):
        Classifier(name).fit(X, Y)


def test_a_folder_may_have_a_plus_in_its_name(copy):
    assert np.array_equal(embedded(X, copy.rename(copy.with_name("c++"))), embedded(X))


@pytest.mark.parametrize("name", ["rows", "names"])
def test_a_text_model_of_format_2_keeps_its_encoder(name):
    model = sumfit.load(Path(__file__).parent / "saved" / "2" / "texts" / f"{name}.sumfit")
    if name == "rows":
        model.forget(X, Y)
    fresh = Classifier(MINILM, budget="256KiB").fit(X, Y)
    assert model.partial_fit(X, Y).digest() == fresh.digest()


def test_an_encoder_keeps_its_network_only_while_the_cache_does(copy):
    encoder = Encoder.of(copy, TEXT, None)
    assert encoder.network(None) is encoder.network(None)
    assert pickle.loads(pickle.dumps(encoder)) == encoder
    change(copy / "config.json", num_attention_heads=6)
    with pytest.raises(SumfitError, match="have changed"):
        encoder.network(None)


def test_the_last_layer_is_close_to_the_float_encoders():
    ours, theirs = embedded(X), embedded(X, FORMAT_1_TEXT)
    assert ours.shape == (len(X), 768)
    assert np.allclose(np.linalg.norm(ours.reshape(-1, 384), axis=1), 0.5**0.5)
    assert ((ours[:, :384] * theirs).sum(axis=1) * 2**0.5).min() > 0.985


def test_texts_need_no_torch_and_a_cached_encoder_no_network(tmp_path):
    embedded(["so that it is in the cache"])
    script = """
import socket, sys
sys.modules["torch"] = sys.modules["onnx"] = None
socket.socket.connect = socket.getaddrinfo = lambda *to: sys.exit("it used the network")
from sumfit.cli import main
main(sys.argv[1:])
"""
    for arguments in [["learn", "m", TICKETS / "january.csv"], ["predict", "m", "hello"]]:
        command, threads = [sys.executable, "-c", script, *arguments], {"OMP_NUM_THREADS": "3"}
        subprocess.run(command, cwd=tmp_path, env=os.environ | threads, check=True)
    assert sumfit.load(tmp_path / "m").digest() == Classifier().fit(X, Y).digest()


def test_a_folder_copy_stands_in_for_the_hubs(copy, tmp_path):
    model = Classifier(MINILM).fit(X, Y).save(tmp_path / "m")
    for stray in ["._model.safetensors", "checkpoint/model.safetensors", "notes.json"]:
        (copy / stray).parent.mkdir(exist_ok=True)
        (copy / stray).write_text("{}")
    change(copy / "config.json", transformers_version="9", hidden_dropout_prob=0.5)
    change(copy / "tokenizer.json", truncation=None)
    assert Classifier(copy).fit(X, Y).digest() == model.digest()
    assert not len(sumfit.load(tmp_path / "m", backbone=copy).forget(X, Y).classes_)


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        (
            "1_Pooling/config.json",
            {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
        ),
        ("config.json", {"num_attention_heads": 6}),
        ("config_sentence_transformers.json", {"prompts": {"query": "Ticket: "}}),
        ("tokenizer.json", {"normalizer": None}),
    ],
)
def test_a_setting_that_changes_the_embeddings_is_refused(copy, file, settings):
    model, before = reloaded(Classifier(copy).fit(X[:2], Y[:2])), embedded(X[:2], copy)
    change(copy / file, **settings)
    assert not np.allclose(embedded(X[:2], copy), before, atol=1e-3)
    with pytest.raises(SumfitError, match=r"settings of the encoder .* have changed"):
        model.predict(X)


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json"])
def test_a_damaged_file_is_named(copy, file):
    os.truncate(copy / file, 200_000)
    with pytest.raises(SumfitError, match=f"{file} is damaged or incomplete.* again"):
        Classifier(copy).fit(X, Y)


def test_prompts_are_applied(copy):
    assert Encoder.of(copy, TEXT, None).origin.prompt == ""
    e5 = copy.rename(copy.with_name("e5-small"))
    assert np.array_equal(embedded(["hello"], e5), embedded(["query: hello"]))
    Classifier(e5).fit(X[:2], Y[:2]).save(copy.with_name("m"))
    moved = sumfit.load(copy.with_name("m"), backbone=e5.rename(copy))
    assert not len(moved.forget(X[:2], Y[:2]).classes_)
    change(
        copy / "config_sentence_transformers.json", prompts={"a": "A: "}, default_prompt_name="a"
    )
    assert np.array_equal(embedded(["hello"], copy), embedded(["A: hello"]))


def test_a_model_keeps_its_revision_when_the_hub_moves_on(copy, tmp_path, monkeypatch):
    repository = tmp_path / "cache" / "models--maker--encoder"
    (repository / "refs").mkdir(parents=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *to: pytest.fail("it used the network"))

    def publish(revision):
        shutil.copytree(copy, repository / "snapshots" / revision, copy_function=os.link)
        (repository / "refs" / "main").write_text(revision)

    publish("a" * 40)
    first = reloaded(Classifier("maker/encoder").fit(X, Y))
    (copy / "config_sentence_transformers.json").unlink()
    (copy / "config_sentence_transformers.json").write_text('{"prompts": {"query": "New: "}}')
    publish("b" * 40)
    networks.forget_loaded()
    assert Classifier("maker/encoder").fit(X, Y).digest() != first.digest()
    assert Classifier.like(first).fit(X, Y).digest() == first.digest()
    assert not len(first.forget(X, Y).classes_)


@pytest.mark.parametrize("name", ["default", "named"])
def test_a_text_model_of_format_1_keeps_its_bits(name):
    if name == "named":
        pytest.importorskip("torch", reason="needs the torch extra")
    texts = [
        "Where is my order?",
        "My parcel is late. " * 60,
        "I was charged twice",
        "The invoice is wrong",
    ]
    labels = ["delivery"] * 2 + ["billing"] * 2
    model = reloaded(
        sumfit.load(Path(__file__).parent / "saved" / "1" / "texts" / f"{name}.sumfit")
    )
    assert Classifier.like(model).fit(texts, labels).digest() == model.digest()
    assert model.predict(["you billed me two times"]) == ["billing"]
    assert not len(model.forget(texts, labels).classes_)
