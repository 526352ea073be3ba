"""Real encoders, and images as cameras and editors save them."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import reloaded, texts_and_labels
from PIL import Image

import sumfit
from sumfit import Classifier, SumfitError
from sumfit.encoders import DINOV2, FORMAT_1_TEXT, MINILM, fingerprint, networks
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import IMAGE, TEXT
from sumfit.linalg import unit_rows

torch = pytest.importorskip("torch", reason="needs the torch extra")
transformers = pytest.importorskip("transformers", reason="needs the torch extra")


def picture(colour, seed=0):
    pixels = np.random.default_rng(seed).integers(40, size=(40, 60, 3)) + np.array(colour)
    pixels[:10] = 0
    return Image.fromarray(pixels.astype(np.uint8))


COLOURS = {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200)}


@pytest.fixture
def photos(tmp_path):
    for label, colour in COLOURS.items():
        (tmp_path / "photos" / label).mkdir(parents=True)
        for n, suffix in enumerate([".png", ".JPG"]):
            picture(colour, n).save(tmp_path / "photos" / label / f"{n}{suffix}")
    return tmp_path / "photos"


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """CLIP's architecture, tiny and with random weights, saved as a folder."""
    folder = tmp_path_factory.mktemp("clip")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    text = sizes | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.sep_token_id}
    vision = sizes | {"image_size": 32, "patch_size": 8}
    torch.manual_seed(0)
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=72)
    transformers.CLIPModel(config).save_pretrained(folder)
    transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    return folder


TEXTS = ["Where is my card?", "word " * 90, "Ça coûte 5 €"]
TINY = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def embedded(name, items, kind=TEXT, device=None):
    return Encoder.of(name, kind, device).embed(items, device, str)


@pytest.mark.parametrize("device", ["cpu:0", *["cuda"] * torch.cuda.is_available()])
def test_torchs_kernels_give_the_bits_that_the_cpus_do(device):
    for name, items, kind in [(MINILM, TEXTS, TEXT), (f"{DINOV2}?size=56", IMAGE.samples(), IMAGE)]:
        assert np.array_equal(embedded(name, items, kind, device), embedded(name, items, kind))


@pytest.mark.parametrize(
    ("family", "pooling", "dtype"),
    [
        ("Bert", "mean", torch.float32),
        ("XLMRoberta", "cls", torch.bfloat16),
        ("Bert", "max", torch.float32),
    ],
)
def test_a_sentence_encoder_matches_sentence_transformers(tmp_path, family, pooling, dtype):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    sizes = TINY | {"vocab_size": len(tokenizer), "pad_token_id": 0, "initializer_range": 0.2}
    torch.manual_seed(0)
    network = getattr(transformers, f"{family}Model")(
        getattr(transformers, f"{family}Config")(**sizes)
    )
    for part in (network.to(dtype), tokenizer):
        part.save_pretrained(tmp_path / "bare")
    modules = [Transformer(str(tmp_path / "bare")), Pooling(32, pooling)]
    theirs = SentenceTransformer(modules=modules, prompts={"query": "Ask: "}, device="cpu")
    theirs.save(str(tmp_path / "whole"), create_model_card=False)
    found = embedded(tmp_path / "whole", TEXTS)
    last = theirs.float().encode(TEXTS, prompt="Ask: ")
    assert np.allclose(unit_rows(found[:, :32]), unit_rows(last), atol=0.04)
    if pooling != "max":  # which is left to torch
        tokens = tokenizer(f"Ask: {TEXTS[0]}", return_tensors="pt")
        middle = network.float().eval()(**tokens, output_hidden_states=True).hidden_states[1]
        assert np.allclose(unit_rows(found[:1, 32:]), unit_rows(middle.mean(1).detach()), atol=0.04)


@pytest.mark.parametrize(
    ("settings", "renamed", "why"),
    [
        ({"auto_map": {"AutoModel": "own.Model"}}, True, "weights lack encoder.layer.0.inter"),
        ({}, True, "weights lack encoder.layer.0.inter"),
        ({"position_embedding_type": "alibi"}, False, "positions are alibi"),
    ],
)
def test_a_checkpoint_of_another_kind_of_network_is_refused(tmp_path, settings, renamed, why):
    """It would run with random weights, and other ones after each load."""
    from safetensors.torch import save_file

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    network = transformers.BertModel(transformers.BertConfig(**TINY, vocab_size=len(tokenizer)))
    for part in (network, tokenizer):
        part.save_pretrained(tmp_path)
    if renamed:
        weights = {k.replace("intermediate.", "gated."): v for k, v in network.state_dict().items()}
        save_file(weights, tmp_path / "model.safetensors")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(SumfitError, match=why):
        Classifier(tmp_path).fit(["a"], ["a"])


def test_a_checkpoint_that_one_byte_would_harm_gets_two(tmp_path):
    """As in XLM-RoBERTa, one channel dwarfs the others, and says nothing of the text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    sizes = TINY | {"vocab_size": len(tokenizer), "initializer_range": 0.2}
    torch.manual_seed(0)
    network = transformers.BertModel(transformers.BertConfig(**sizes)).requires_grad_(False).eval()
    network.embeddings.LayerNorm.bias[0] = 300
    first = network.encoder.layer[0].attention
    for dense in (first.self.query, first.self.key, first.self.value):
        dense.weight[:, 0] = 0
    first.output.dense.bias[0] = -300
    for part in (network, tokenizer):
        part.save_pretrained(tmp_path)
    texts = [f"{text} again" for text in TEXT.samples()]
    means = [network(**tokenizer(t, return_tensors="pt"))[0][0].mean(0).numpy() for t in texts]
    model = reloaded(Classifier(tmp_path).fit(texts, range(len(texts))))
    chosen = Encoder.of(tmp_path, TEXT, None)
    coarse = Encoder.of(tmp_path, TEXT, None, chosen.origin._replace(is_fine=False))
    found = (encoder.embed(texts, None, str)[:, :32] for encoder in (coarse, chosen))
    assert centred_cosine(next(found), means) < 0.95 < 0.995 < centred_cosine(next(found), means)
    assert np.array_equal(chosen.embed(texts, "cpu:0", str), chosen.embed(texts, None, str))
    assert coarse != chosen and not len(model.forget(texts, range(len(texts))).classes_)


def centred_cosine(*embeddings):
    ours, theirs = (
        unit_rows(x - x.mean(axis=0)) for x in map(unit_rows, map(np.array, embeddings))
    )
    return (ours * theirs).sum(axis=1).mean()


@pytest.mark.parametrize("name", [DINOV2, "google/vit-base-patch16-224"])
def test_a_vit_in_bytes_is_close_to_the_float_one(name):
    from sumfit.encoders.pretrained import load_on_torch

    images = [Image.fromarray(pixels).resize((90, 70)) for pixels in IMAGE.samples()]
    theirs = load_on_torch(Encoder.of(name, IMAGE, None).origin.folder(), "", False, "cpu")
    found = embedded(name, images, IMAGE)
    assert centred_cosine(found, theirs.embed(IMAGE, images, str)) > 0.97


def test_an_image_model_of_format_2_stays_on_torch():
    model = reloaded(sumfit.load(Path(__file__).parent / "saved/2/images/dinov2.sumfit"))
    images = [picture(colour) for colour in COLOURS.values()]
    assert model.predict(images).tolist() == list(COLOURS)
    assert (
        model.merge(
            Classifier.like(model).fit(images, list(COLOURS)), force=True
        ).class_count_.sum()
        == 6
    )
    with pytest.raises(SumfitError, match="different encoders"):
        model.merge(Classifier(budget="64KiB").fit(images, list(COLOURS)))


def test_an_encoder_on_torch_reads_long_texts_and_notices_its_settings(clip, tmp_path):
    one, twin = embedded(clip, [f"{'word ' * 200}{end}" for end in ("parcel", "invoice")])
    assert not np.allclose(one, twin, atol=1e-4)
    folder = shutil.copytree(clip, tmp_path / "clip")
    (folder / "._model.safetensors").write_text("what macOS leaves")
    assert Encoder.of(folder, IMAGE, None) == Encoder.of(clip, IMAGE, None)
    for pattern in ("[!.]*.safetensors", "*.safetensors"):  # format 1, without and with the stray
        hashed = "pil-" + fingerprint(sorted(folder.glob(pattern)))
        old = Encoder.from_record({"name": str(folder), "kind": "image", "fingerprint": hashed})
        assert old.embed([picture(COLOURS["red"])], None, str).shape == (1, 72)
    path = folder / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"do_normalize": False}))
    networks.forget_loaded()
    assert Encoder.of(folder, IMAGE, None) != Encoder.of(clip, IMAGE, None)


@pytest.mark.parametrize("family", ["MAE", "SigLIP2"])
def test_an_image_always_gets_the_same_embedding(tmp_path, family):
    if family == "MAE":
        model = transformers.ViTMAEModel(
            transformers.ViTMAEConfig(**TINY, image_size=32, patch_size=8)
        )
        processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    else:
        text = TINY | {"vocab_size": 9}
        model = transformers.Siglip2Model(
            transformers.Siglip2Config(text_config=text, vision_config=TINY)
        )
        processor = transformers.Siglip2ImageProcessorPil()
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    red, blue, again = embedded(
        tmp_path, [picture(COLOURS[c]) for c in ("red", "blue", "red")], IMAGE
    )
    assert np.array_equal(red, again) and not np.allclose(red, blue)


def test_tf32_is_off_while_an_encoder_runs(clip, request):
    switches = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    seen, encoder = set(), Encoder.of(clip, IMAGE, None)
    for switch in switches:
        request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
        switch.fp32_precision = "tf32"
    with torch.nn.modules.module.register_module_forward_hook(
        lambda *_: seen.update(switch.fp32_precision for switch in switches)
    ):
        encoder.embed([picture(COLOURS["red"])], None, str)
    assert (seen, {switch.fp32_precision for switch in switches}) == ({"ieee"}, {"tf32"})


def test_vectors_from_sentence_transformers_go_with_their_encoders_own_output(tickets):
    from sentence_transformers import SentenceTransformer

    texts, labels = texts_and_labels(tickets / "january.csv")
    vectors = SentenceTransformer(MINILM, device="cpu").encode(texts)
    model = reloaded(Classifier(MINILM).fit(vectors, labels))
    assert model.predict(["I forgot my password"]) == ["login"]
    assert (
        Classifier(MINILM).fit(embedded(MINILM, texts), labels).digest()
        == Classifier(MINILM).fit(texts, labels).digest()
    )
    with pytest.raises(SumfitError, match=r"has 99 numbers, and .* gives 768"):
        Classifier(MINILM).fit(vectors[:, :99], labels)


def test_a_timm_model_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {}}')
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(SumfitError, match=r"resnet18 is in timm's format.* as the backbone\.$"):
        Classifier(tmp_path).fit([picture(COLOURS["red"])], ["red"])


@pytest.mark.parametrize("name", [MINILM, "distilbert/distilbert-base-uncased"])
def test_text_models_by_name(cli, tickets, name):
    cli(
        "learn", "m", tickets / "january.csv", "--backbone", name, "--device", "cpu", "--width", 900
    )
    assert cli.json("predict", "m", "I forgot my password")["predictions"][0]["label"] == "login"
    refusal = cli.refusal("learn", "m", tickets / "february.csv", "--backbone", FORMAT_1_TEXT)
    assert f"encoder is {name}" in refusal


@pytest.mark.parametrize(
    ("name", "dim"),
    [(None, 384), ("microsoft/resnet-50", 2048), ("google/vit-base-patch16-224", 768)],
)
def test_image_models_by_name(name, dim):
    images = [picture(colour) for colour in COLOURS.values()]
    model = Classifier(name, width=600).fit(images, list(COLOURS))
    assert model.n_features_in_ == dim
    assert model.predict([np.asarray(picture(COLOURS["blue"], 1))]) == ["blue"]
    model.forget(images[1:], list(COLOURS)[1:])  # an image's bits depend on no other image
    assert model.digest() == Classifier(name, width=600).fit(images[:1], ["red"]).digest()


def test_clip_from_a_folder_reads_images_or_texts(clip, photos, tmp_path):
    paths = sorted(photos.glob("*/*"))
    labels = [path.parent.name for path in paths]
    folder = shutil.copytree(clip, tmp_path / "first")
    Classifier(folder, width=100).fit(paths, labels).save(tmp_path / "m")
    moved = folder.rename(tmp_path / "moved")
    assert sumfit.load(tmp_path / "m", backbone=moved).score(list(map(str, paths)), labels) == 1
    assert Classifier(moved, width=100).fit(["a cat", "dogs"], [0, 1]).predict(["dogs"]) == [1]


def test_changed_weights_are_refused(clip, tmp_path):
    folder = shutil.copytree(clip, tmp_path / "clip")
    Classifier(folder, width=100).fit(["a cat"], [0]).save(tmp_path / "m")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    networks.forget_loaded()
    with pytest.raises(SumfitError, match=r"weights or settings of the encoder .* have changed"):
        sumfit.load(tmp_path / "m").predict(["a cat"])


def test_a_missing_extra_model_or_device_is_named(monkeypatch, tmp_path):
    with pytest.raises(SumfitError, match="Cannot load the encoder"):
        Classifier(tmp_path).fit(["a"], ["a"])
    with pytest.raises(SumfitError, match="device 'cuda:99'"):
        Classifier(MINILM, device="cuda:99").fit(["a"], ["a"])
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(SumfitError, match=r'pip install "\.\[torch\]"'):
        Classifier(tmp_path).fit(["a"], ["a"])


def test_images_decode_as_a_viewer_shows_them(tmp_path):
    upright = picture(COLOURS["red"])
    grey = upright.convert("L")
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    upright.convert("CMYK").save(tmp_path / "cmyk.tif")
    grey.save(tmp_path / "grey.png")
    Image.fromarray(np.asarray(grey, np.uint16) * 257).save(tmp_path / "deep.png")
    upright.save(tmp_path / "plain.ppm")
    upright.save(tmp_path / "lossy.avif")
    assert IMAGE.decoded(tmp_path / "lossy.avif", "").size == upright.size
    Image.new("RGBA", upright.size, (0, 0, 0, 0)).save(tmp_path / "clear.png")
    expected = dict.fromkeys(["turned.png", "cmyk.tif", "plain.ppm"], upright)
    expected |= {"grey.png": grey, "deep.png": grey}
    for name, image in (expected | {"clear.png": Image.new("RGB", upright.size, "white")}).items():
        assert np.array_equal(IMAGE.decoded(tmp_path / name, ""), image.convert("RGB")), name


def test_folders_tables_and_saved_embeddings_give_one_model(cli, clip, photos):
    table = "path,label\n" + "".join(
        f"{p.relative_to(photos)},{p.parent.name}\n" for p in photos.glob("*/*")
    )
    (photos / "index.csv").write_text(table)
    for stray in ["red/Thumbs.db", "red/._0.png", "notes.txt"]:
        (photos / stray).write_text("not an image")
    cli("embed", photos, "-o", "e.npz", "--backbone", clip)
    cli("learn", "embedded", "e.npz", "--width", 100)
    sources = {
        "folder": [photos],
        "table": [photos / "index.csv"],
        "each": sorted(photos.glob("*/")),
    }
    for name, paths in sources.items():
        cli("learn", name, *paths, "--width", 100, "--backbone", clip)
    assert len({cli.json("info", name)["digest"] for name in [*sources, "embedded"]}) == 1
    assert cli.json("predict", "embedded", photos / "red/0.png")["predictions"][0]["label"] == "red"
    assert len(cli.json("predict", "table", "--input", photos)["predictions"]) == 6
    assert cli.json("evaluate", "table", photos)["accuracy"] == 1


@pytest.mark.parametrize(
    ("name", "content", "why"),
    [
        ("red/bad.jpg", lambda good: b"<html>", "bad.jpg cannot be read"),
        ("red/cut.png", lambda good: good[:300], "cut.png cannot be read"),
        ("red/huge.ppm", lambda good: b"P5 9000 9000 255\n", "huge.ppm has over"),
        ("loose.png", lambda good: good, "loose.png is in no class"),
    ],
)
def test_a_bad_image_is_named(cli, clip, photos, name, content, why):
    (photos / name).write_bytes(content((photos / "red/0.png").read_bytes()))
    assert why in cli.refusal("learn", "m", photos, "--backbone", clip)
    assert not Path("m").exists()


def test_embedded_texts_give_the_model_that_the_table_does(cli, tickets):
    cli("embed", tickets / "january.csv", "-o", "e.npz")
    cli("learn", "a", "e.npz", "--width", 400)
    cli("learn", "b", tickets / "january.csv", "--width", 400)
    assert Path("a").read_bytes() == Path("b").read_bytes()
    assert np.load("e.npz")["y"].tolist() == texts_and_labels(tickets / "january.csv")[1]
