"""Adapting real encoders, and what models on them then say of themselves."""

import csv
import json
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import blobs, random_batches, reloaded, saved
from PIL import Image
from servers import Server

import sumfit
from sumfit import Classifier, SumfitError, display
from sumfit.adapting import Split
from sumfit.encoders import MINILM, networks
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import IMAGE, TEXT

torch = pytest.importorskip("torch", reason="needs the torch extra")
transformers = pytest.importorskip("transformers", reason="needs the torch extra")

pytestmark = pytest.mark.filterwarnings(
    "ignore:The labels look|Training did not|Each task has|If the encoder"
)

IN_WEIGHTS = "was adapted on some of these rows"
MAY_BE = "in any form"
ANIMALS = ["cat", "dog", "fox", "owl", "pig", "cow", "rat", "bear", "wolf", "duck", "goat", "frog"]
PLACES = ["Rome", "Oslo", "Lima", "Cairo", "Paris", "Delhi", "Tokyo", "Perth", "Quito", "Berlin"]


def riddles(rows, seed, noise=0.12):
    """The label is whether two words agree, which no frozen encoder shows. Some are wrong."""
    rng = np.random.default_rng(seed)
    first, second = rng.integers(2, size=(2, rows))
    texts = [
        f"{['hot', 'cold'][a]} {rng.choice(ANIMALS)} {['north', 'south'][b]} "
        f"{rng.choice(PLACES)} {100 * seed + rng.integers(100)}"
        for a, b in zip(first, second, strict=True)
    ]
    return texts, np.where(first ^ second ^ (rng.random(rows) < noise), "odd", "even").tolist()


X, Y = riddles(300, 1)
FRESH, TRUTH = riddles(600, 2)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted") / "encoder"
    return folder, sumfit.adapt(X, Y, folder, backbone=MINILM)


@pytest.fixture(scope="module")
def folder(adapted):
    return adapted[0]


@pytest.fixture(scope="module")
def vectors(folder):
    return [Encoder.of(folder, TEXT, None).embed(texts, None, str) for texts in (X, FRESH)]


@pytest.fixture(scope="module")
def sides():
    """The positions of the rows that were trained on, and of those held out."""
    return Split.of(Encoder.of(MINILM, TEXT, None).embed(X, None, str), Y, 0)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A text encoder that trains in a moment."""
    folder = tmp_path_factory.mktemp("tiny")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    for part in (transformers.BertModel(config), tokenizer):
        part.save_pretrained(folder)
    return folder


def write_rows(path, texts, labels):
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *zip(texts, labels, strict=True)])
    return path


def notes_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return " ".join(str(warning.message) for warning in caught)


def test_it_gains_on_new_rows_and_the_folder_needs_no_torch(adapted, monkeypatch):
    folder, report = adapted
    assert report["adapted"] and report["after"] > report["before"]
    assert report["held_out"] + report["rows"] == len(set(zip(X, Y, strict=True)))
    networks.forget_loaded()
    for module in ("torch", "sentence_transformers"):
        monkeypatch.setitem(sys.modules, module, None)
    own, frozen = (
        Classifier(backbone).fit(X, Y).score(FRESH, TRUTH) for backbone in (folder, MINILM)
    )
    assert own > frozen + 0.05
    modes = {path.stat().st_mode for path in folder.rglob("*") if path.is_file()}
    assert len(modes) == 1 and not list(folder.glob(".*"))


@pytest.mark.parametrize("memory", ["exact", "wide", "compact"])
def test_confidence_and_the_estimate_stay_honest(folder, vectors, sides, memory):
    x, y = vectors[0][sides.trained], np.array(Y)[sides.trained]
    told, untold = (Classifier(own, "2MiB", memory=memory).fit(x, y) for own in (folder, None))
    accuracy = told.score(vectors[1], TRUTH)
    gaps = [m.predict_proba(vectors[1]).max(axis=1).mean() - accuracy for m in (told, untold)]
    assert abs(gaps[0]) < 0.08 < gaps[1]
    with pytest.raises(SumfitError, match="needs a sample"):  # since its own rows lie too close
        told.predict(vectors[1], abstain=0.05)
    if memory == "exact":
        assert abs(told.estimate()["accuracy"] - accuracy) < 0.1
        assert untold.estimate()["accuracy"] > accuracy + 0.1


def test_of_a_pair_only_the_first_half_is_trained_and_the_folder_holds_both(tiny, tmp_path):
    pair, folder = f"{MINILM}+{tiny}", tmp_path / "encoder"
    assert sumfit.adapt(X, Y, folder, backbone=pair)["adapted"]
    before, after = (
        Encoder.of(name, TEXT, None).embed(FRESH, None, str) for name in (pair, folder)
    )
    assert np.array_equal(before[:, 384:], after[:, 384:]) and not np.allclose(before, after)
    Classifier(folder).fit(X, Y).save(tmp_path / "m")
    moved = sumfit.load(tmp_path / "m", backbone=folder.rename(tmp_path / "moved"))
    assert moved.score(FRESH, TRUTH) > 0.7 and IN_WEIGHTS in notes_of(lambda: moved.forget(X, Y))


def test_an_adapted_encoder_is_no_half_of_a_pair(folder, tiny):
    """The pair would not know which rows are in its weights."""
    with pytest.raises(SumfitError, match="only a whole pair may be"):
        Classifier(f"{folder}+{tiny}").fit(X, Y)


def test_a_stream_of_other_rows_keeps_its_own_confidence(folder, tickets):
    rows = list(csv.DictReader((tickets / "january.csv").read_text().splitlines()))
    texts, labels = zip(*(row.values() for row in rows), strict=True)
    x = Encoder.of(folder, TEXT, None).embed(texts, None, str)
    told, untold = (Classifier(own).fit(x, labels) for own in (folder, None))
    assert np.array_equal(told.predict_proba(x), untold.predict_proba(x))


def test_a_long_text_goes_by_its_start_but_is_told_apart_by_its_end(folder):
    start, filler = f"{X[0]} " * 22, "\n\nand then there was some more of the same" * 90
    texts = [start, f"{start}{filler} cat", f"{start}{filler} dog"]
    x = Encoder.of(folder, TEXT, None).embed(texts, None, str)
    assert x[0] @ x[1] > 0.95
    assert Classifier(folder).fit(texts, ["a", "b", "b"]).erase(texts[2:]) == 1


def test_the_laws_hold_to_the_byte(folder, vectors):
    x, y = np.vstack(vectors)[:500], np.array(Y + TRUTH)[:500]
    whole, merged = Classifier(folder, "1MiB").fit(x, y), Classifier(folder, "1MiB")
    for rows in random_batches(len(y), np.random.default_rng(0)):
        merged.merge(reloaded(Classifier(folder, "1MiB").fit(x[rows], y[rows])))
    assert saved(merged) == saved(whole)
    half = saved(Classifier(folder, width=8).fit(x[::2], y[::2]))
    rest = Classifier(folder, width=8).fit(x[1::2], y[1::2])
    for remove in [lambda m: m.forget(x[1::2], y[1::2]), lambda m: m.subtract(rest)]:
        model = Classifier(folder, width=8).fit(x, y)
        assert IN_WEIGHTS in notes_of(lambda: remove(model))  # noqa: B023
        assert saved(model) == half
    model = Classifier(folder, width=8).fit(x, np.where(np.arange(500) % 2, "gone", y))
    assert IN_WEIGHTS in notes_of(lambda: model.rename_label("gone", "x").retire_label("x"))
    assert saved(model) == half


def test_the_least_budget_is_kept(folder, vectors):
    labels = np.arange(len(X)) % 150
    with pytest.raises(sumfit.BudgetError) as refusal:
        Classifier(folder, 6000).fit(vectors[0], labels, task="a")
    least = refusal.value.least
    assert len(saved(Classifier(folder, least).fit(vectors[0], labels, task="a"))) <= least


def test_no_removal_passes_over_a_row_that_is_in_the_weights(folder, sides):
    seen, unseen = ([X[rows[0]]] for rows in sides)
    model = Classifier(folder, keep=2).fit(X, Y, task="first")
    assert MAY_BE in notes_of(lambda: model.erase(unseen))
    assert IN_WEIGHTS in notes_of(lambda: model.erase(seen))
    assert IN_WEIGHTS in notes_of(lambda: model.erase(seen))  # which it now has no trace of
    model.partial_fit(FRESH[:40], TRUTH[:40], task="second")
    assert MAY_BE in notes_of(lambda: reloaded(model).remove_task("second"))
    assert IN_WEIGHTS in notes_of(lambda: reloaded(model).remove_task("first"))
    assert IN_WEIGHTS in notes_of(lambda: model.partial_fit(FRESH[40:50], TRUTH[40:50], task="c"))
    pareto = sumfit.ParetoClassifier(backbone=folder).fit(X, Y, task="a")
    pareto.partial_fit(FRESH[:40], TRUTH[:40], task="b")
    assert MAY_BE in notes_of(lambda: pareto.remove_task("a"))


def test_rows_are_known_after_rounding_beside_columns_and_in_a_papers_head(folder, vectors, sides):
    row, label = sides.trained[0], [Y[sides.trained[0]]]
    halves = vectors[0].astype(np.float16)
    head = sumfit.ACIL(200, backbone=folder).fit(halves, Y)
    assert IN_WEIGHTS in notes_of(lambda: head.forget(halves[[row]], label))
    records = [{"text": text, "size": n % 7} for n, text in enumerate(X)]
    mixed = Classifier(folder).fit(records, Y)
    assert IN_WEIGHTS in notes_of(lambda: mixed.forget([records[row]], label))
    records = [
        {"title": text, "body": f"as we wrote to you on day {n}"} for n, text in enumerate(X)
    ]
    fields = Classifier(folder, columns={"title": "text", "body": "text"}).fit(records, Y)
    assert MAY_BE in notes_of(lambda: fields.forget([records[row]], label))


def test_rows_in_the_weights_are_no_test_of_a_model(cli, folder, sides):
    model = Classifier(folder).fit(FRESH, TRUTH, task="a")
    with pytest.raises(SumfitError, match="encoder was adapted on"):
        model.calibrate(X, Y)
    model.save("m")
    assert "The encoder was adapted on 8" in cli("evaluate", "m", write_rows("x.csv", X, Y))
    assert "none of them in this model" in cli("info", "m")
    trained = {X[row] for row in sides.trained}
    tested = model.partial_fit(X, Y, task="b").history()[1]["tested"]
    assert tested == sum(text not in trained for text in X)
    model.save("m")
    assert "weights still hold 1 input" in cli("erase", "m", X[sides.trained[0]])


def test_an_export_and_a_server_answer_as_the_model_does(folder, vectors, sides, tmp_path):
    import onnxruntime

    model = Classifier(folder).fit(X, Y).export(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    chances = model.predict_proba(vectors[1])
    assert np.allclose(session.run(None, {"embeddings": vectors[1]})[0], chances, atol=2e-3)
    with Server(tmp_path / "streams", "--backbone", folder) as server, server.client() as http:
        http.post("/streams/a/learn", json={"inputs": X, "labels": Y}).raise_for_status()
        found = http.post("/streams/a/predict", json={"inputs": FRESH[:1]}).json()
        assert found["predictions"][0]["confidence"] == pytest.approx(chances[0].max())
        found = http.post("/streams/a/erase", json={"inputs": [X[sides.trained[0]]]}).json()
        assert found["in_encoder"] == 1 and IN_WEIGHTS in found["notes"][0]


def test_the_record_of_the_training_cannot_be_lost_unnoticed(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "e5-copy")
    model = Classifier(copy).fit(X, Y)
    assert model.digest() == Classifier(folder).fit(X, Y).digest()
    (copy / "adaptation.json").unlink()
    networks.forget_loaded()
    with pytest.raises(SumfitError, match="have changed"):
        model.erase(X[:1])
    copy.rename(tmp_path / "moved")
    networks.forget_loaded()
    with pytest.raises(SumfitError, match="If its folder has moved"):
        model.predict(X[:1])


def test_no_release_claims_to_cover_rows_that_are_in_the_weights(folder):
    with pytest.raises(SumfitError, match="no noise covers those weights"):
        Classifier(folder).fit(X, Y).release(1)
    with pytest.warns(UserWarning, match="does not cover the rows that the encoder"):
        released = Classifier(folder).fit(FRESH, TRUTH).release(8, classes=set(Y), width=0)
    assert reloaded(released).score(FRESH, TRUTH) > 0.6


def test_an_encoder_that_gains_nothing_is_handed_over_as_it_was(cli, tiny):
    texts = [f"{word} " * 9 + str(n) for n in range(50) for word in ("yes", "no")]
    data = write_rows("easy.csv", texts, [text[:2] for text in texts])
    outcome = cli.run("adapt", "new", data, "--backbone", tiny, "--json")
    assert not json.loads(outcome.out)["adapted"] and "as it was" in outcome.err
    before, after = (Encoder.of(own, TEXT, None) for own in (tiny, "new"))
    assert np.array_equal(before.embed(X, None, str), after.embed(X, None, str))
    assert after.adaptation is None


def test_an_interrupt_ends_the_training_or_else_leaves_nothing(tiny, tmp_path, monkeypatch, capsys):
    def interrupt_at(words):
        def write(text):
            if words in text:
                raise KeyboardInterrupt

        monkeypatch.setattr(sys.stderr, "write", write)

    monkeypatch.setattr(display, "LOG_SECONDS", 0)
    sumfit.adapt(X, [[label, "any"] for label in Y], tmp_path / "whole", backbone=tiny, epochs=1)
    assert "Training: 50%, 0:00:0" in capsys.readouterr().err
    interrupt_at("Training: 50%")
    with pytest.warns(UserWarning, match="Interrupted after 50%"):
        assert sumfit.adapt(X, Y, tmp_path / "half", backbone=tiny, epochs=2)["epochs"] == 1
    assert Classifier(tmp_path / "half").fit(X, Y).classes_.size == 2
    interrupt_at("Testing")
    with pytest.raises(KeyboardInterrupt):
        sumfit.adapt(X, Y, tmp_path / "none", backbone=tiny, epochs=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["half", "whole"]


def test_what_cannot_be_adapted_is_refused_and_nothing_is_written(folder, tiny, tmp_path):
    for rows, how, why in [
        (blobs(), {}, "not a text or an image"),
        ((X, ["same"] * len(X)), {}, "two or more"),
        ((X[:30], Y[:30]), {"backbone": tiny}, "too few can be held out"),
        ((X, range(len(X))), {"backbone": tiny}, "too few can be held out"),
        (([*X, " "], [*Y, "odd"]), {}, "row 300 is blank"),
        ((X, Y), {"backbone": folder}, "already adapted"),
        ((X, Y), {"backbone": len}, "no weights that can be trained"),
        (stripes(60, 0), {"backbone": tiny}, "cannot be adapted on images"),
        ((X, Y), {"epochs": 0}, "number of epochs"),
        ((X, Y), {"backbone": tiny, "device": "cuda:99"}, "cannot be used"),
    ]:
        with pytest.raises(SumfitError, match=why):
            sumfit.adapt(*rows, tmp_path / "new", **how)
    assert not list(tmp_path.iterdir())
    with pytest.raises(SumfitError, match="Name a new folder"):
        sumfit.adapt(X, Y, folder)


@pytest.mark.parametrize("seed", range(5))
def test_each_class_gives_its_share_and_copies_stay_together(seed):
    rng = np.random.default_rng(seed)
    inputs = rng.integers(900, size=1500)
    x, y = rng.normal(size=(900, 8))[inputs], np.minimum(inputs // 300, inputs % 40)
    y[inputs > 880] = inputs[inputs > 880]
    y[:20] = rng.integers(3, size=20)
    trained, held = Split.of(x, y.tolist(), seed)
    assert not set(inputs[trained]) & set(inputs[held]) and set(y[trained]) == set(y)
    for label in range(3):
        assert 0.15 < np.mean(y[held] == label) / np.mean(y[trained] == label) / 4 < 0.3


def stripes(rows, seed):
    """Faint stripes on a strong colour of no meaning. Their direction and gap are the label."""
    rng, y = np.random.default_rng(seed), np.arange(rows) % 4
    waves = [np.tile(np.arange(16) // (1 + own // 2) % 2, (16, 1)) for own in y]
    waves = np.array([wave.T if own % 2 else wave for wave, own in zip(waves, y, strict=True)])
    pixels = rng.integers(130, size=(rows, 1, 1, 3)) + rng.integers(100, size=(rows, 16, 16, 3))
    return list((pixels + 14 * waves[..., None]).astype(np.uint8)), y


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_hidden_layers=1, **sizes)
    transformers.ViTModel(config).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder


def test_adapters_are_folded_into_a_vision_transformer(cli, vit):
    from safetensors.numpy import load_file

    images, y = stripes(600, 0)
    for n, (pixels, label) in enumerate(zip(images, y, strict=True)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"photos/{label}/{n}.png")
    assert cli.json("adapt", "new", "photos", "--backbone", vit)["adapted"]
    own, frozen = (Classifier(name).fit(images, y).score(*stripes(400, 1)) for name in ("new", vit))
    assert own > frozen + 0.05 and Encoder.of("new", None, None).kind is IMAGE
    before, after = (load_file(Path(name, "model.safetensors")) for name in (vit, "new"))
    assert before.keys() == after.keys()
    for name, change in ((name, after[name] - before[name]) for name in before):
        is_adapted = change.ndim in (2, 4) and "pooler" not in name
        rank = np.linalg.matrix_rank(change.reshape(len(change), -1), tol=1e-6)
        assert 0 < rank <= 16 if is_adapted else not change.any(), name


def test_a_stream_adapts_on_its_first_task_alone(vit):
    how = {"methods": ["exact", "ranpac:width=200"], "tasks": 2, "seeds": 2, "backbone": vit}
    rows = *stripes(800, 0), *stripes(400, 1)
    frozen, own = (
        sumfit.stream(*rows, class_order=range(4), adapt=a, **how) for a in (False, True)
    )
    with pytest.raises(SumfitError, match=r"first task.*two or more classes"):
        sumfit.stream(*rows, adapt=True, **how | {"tasks": 4})
    (report,) = own.to_dict()["adaptations"]  # which both runs share
    assert report["rows"] + report["held_out"] == 400
    assert all(own.matrix(m)[0, 0] > frozen.matrix(m)[0, 0] + 0.03 for m in how["methods"])
