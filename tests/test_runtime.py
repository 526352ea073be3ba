"""The steps of the 8-bit runtime against plain NumPy, and images without torch."""

import hashlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import reloaded
from PIL import Image
from safetensors.numpy import load_file, save_file
from scipy.special import ndtr, softmax

from sumfit import Classifier, SumfitError
from sumfit.encoders import DINOV2
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import IMAGE
from sumfit.encoders.origins import Preprocessing
from sumfit.encoders.runtime import Affine, Arithmetic, Dense, cpu

SMALL = f"{DINOV2}?size=56"
IMAGES, LABELS = IMAGE.samples(), list("abcdef")


def embedded(name, images=IMAGES):
    return Encoder.of(name, IMAGE, None).embed(images, None, str)


def dense(x, weights, is_fine=False):
    layer = Dense(Affine(weights, np.zeros(len(weights), np.float32)), Arithmetic("cpu", is_fine))
    y, scales, _ = layer(x)
    return y * scales[:, None]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_do_not_saturate(sign):
    """Without VNNI, two products are added in 16 bits."""
    ones = np.ones((20, 384), np.float32)
    assert np.allclose(dense(ones, sign * ones), sign * 384, rtol=1e-6)


@pytest.mark.parametrize(("is_fine", "most"), [(False, 0.02), (True, 0.0003)])
def test_a_dense_layer_is_close_to_the_real_one(is_fine, most):
    x, weights = np.random.default_rng(0).standard_normal((2, 30, 100), np.float32)
    assert np.std(dense(x, weights, is_fine) - x @ weights.T) < most * np.std(x @ weights.T)


def test_gelu_is_close_to_the_real_one():
    x = np.linspace(-6, 6, 999, dtype=np.float32)
    assert np.allclose(cpu.gelu(x) * cpu.GELU_UNIT, x * ndtr(x), atol=0.01)
    assert np.allclose(cpu.close_gelu(x) * cpu.GELU_UNIT, x * ndtr(x), atol=0.0003)


@pytest.mark.parametrize(("heads", "size"), [(1, 1), (3, 5), (2, 16), (4, 26), (2, 64)])
def test_attention_is_close_to_the_real_one_at_any_size(heads, size):
    lengths, width = np.array([1, 5, 6, 16, 17, 40, 2]), heads * size
    y = np.random.default_rng(0).standard_normal((lengths.sum(), 3 * width), np.float32)
    y[:, :width] /= 16 * size**0.5
    zeros, expected = np.zeros(3 * width, np.float32), []
    for rows in np.split(y, np.cumsum(lengths)[:-1]):
        queries, keys, values = rows.reshape(-1, 3, heads, size).transpose(1, 2, 0, 3)
        mixed = softmax(32 * queries @ keys.mT, axis=2) @ values
        expected += list(mixed.swapaxes(0, 1).reshape(-1, width))
    found = cpu.attend(y, np.ones(len(y), np.float32), zeros, zeros, lengths, heads)
    assert np.allclose(found, expected, atol=0.015)


def test_an_images_bits_are_those_of_every_other_machine_and_batch():
    together = embedded(DINOV2)
    assert hashlib.sha256(together.tobytes()).hexdigest()[:16] == "c36d47287df74320"
    assert np.array_equal(embedded(DINOV2, IMAGES[2:3]), together[2:3])


def test_the_base_install_learns_photos_on_any_cpu_and_with_nowhere_to_cache(tmp_path):
    for image, label in zip(IMAGES, LABELS, strict=True):
        (tmp_path / "photos" / label).mkdir(parents=True)
        Image.fromarray(image).save(tmp_path / "photos" / label / "0.png")
    script = "import sys; sys.modules['torch'] = None; from sumfit.cli import main; main()"
    elsewhere = {
        "NUMBA_CPU_NAME": "generic",  # which has no wide vectors, and no fused multiply and add
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": "",
    }
    command = [sys.executable, "-c", script, "embed", "photos", "-o", "e.npz", "--backbone", SMALL]
    subprocess.run(command, cwd=tmp_path, env=os.environ | elsewhere, check=True)
    assert np.array_equal(np.load(tmp_path / "e.npz")["X"], embedded(SMALL))


def test_timms_format_gives_the_embeddings_that_transformers_does(tmp_path):
    stored = load_file(Encoder.of(DINOV2, IMAGE, None).origin.folder() / "model.safetensors")
    names = {
        "embeddings.patch_embeddings.projection": "patch_embed.proj",
        "embeddings.position_embeddings": "pos_embed",
        "embeddings.": "",
        "encoder.layer": "blocks",
        "attention.output.dense": "attn.proj",
        "attention.attention.query": "attn.qkv",
        "layer_scale": "ls",
        "lambda1": "gamma",
        "layernorm": "norm",
    }
    tensors = {}
    for name in stored:
        parts = ("query", "key", "value") if "query" in name else ("",)
        tensor = np.concatenate([stored[name.replace("query", part)] for part in parts])
        for theirs, timms in names.items():
            name = name.replace(theirs, timms)
        tensors[name] = tensor
    save_file(
        {k: v for k, v in tensors.items() if "attention" not in k}, tmp_path / "model.safetensors"
    )
    settings = {"input_size": [3, 56, 56], "crop_pct": 0.875, "interpolation": "bicubic"}
    settings |= {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    config = {"architecture": "vit_small_patch14_dinov2", "pretrained_cfg": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert np.array_equal(embedded(tmp_path), embedded(SMALL))


def test_settings_for_images_are_recorded_and_cannot_change():
    name = f"{SMALL}&crop=none&mean=0&std=1,1,0.5&interpolation=bilinear"
    expected = Preprocessing(56, None, "bilinear", (0, 0, 0), (1, 1, 0.5))
    assert Encoder.of(name, IMAGE, None).origin.preprocessing == expected
    model = reloaded(Classifier(name).fit(IMAGES, LABELS))
    with pytest.raises(SumfitError, match="cannot change"):
        reloaded(model).set_params(backbone=f"{DINOV2}?size=112").partial_fit(IMAGES, LABELS)
    assert not len(model.forget(IMAGES, LABELS).classes_)


@pytest.mark.parametrize("given", ["size=50", "size=700", "crop=2", "std=0", "mean=1,2", "sise=56"])
def test_bad_settings_for_images_are_refused(given):
    with pytest.raises(SumfitError, match=r"multiple of 14, up to 518|Give any of size=224"):
        embedded(f"{DINOV2}?{given}")


@pytest.mark.parametrize("size", [(64, 48), (33, 500), (16, 16)])
def test_a_crop_is_that_of_the_resized_image(size):
    image = Image.fromarray(IMAGES[-1]).resize(size)
    width, height = (side * 32 // min(size) for side in size)
    left, top = (width - 28) // 2, (height - 28) // 2
    expected = image.resize((width, height)).crop((left, top, left + 28, top + 28))
    found = Preprocessing.of(28, 0.875, "bicubic", 0, 1).pixels(image)
    assert np.allclose(found, expected, atol=1)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_one_image_is_not_taken_for_a_list_of_its_rows(channels):
    with pytest.raises(SumfitError, match=r"X is one image.* Pass a list"):
        Classifier().fit(np.zeros((2, 9, channels), np.uint8), ["a", "b"])
