"""ViT and DINOv2, in transformers' or timm's format. An image's embedding is its class token."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sumfit.encoders import WEIGHTS, fingerprint, settings_in
from sumfit.encoders.kinds import IMAGE, Kind, Where
from sumfit.encoders.origins import Preprocessing
from sumfit.encoders.runtime import (
    Affine,
    Arithmetic,
    Checkpoint,
    Dense,
    LayerWeights,
    Transformer,
)
from sumfit.encoders.runtime.cpu import CLOSE_GELU_LIMIT
from sumfit.errors import SumfitError
from sumfit.hardware import cores, in_threads
from sumfit.linalg import Array, blocks

DEVICE_BATCH_TOKENS = 16384
MOST_SIDE = 37
"""DINOv2 was trained on this many patches to a side. Attention's time grows with its 4th power."""
TIMM_HEAD_SIZE, TIMM_EPSILON = 64, 1e-6


class Names(NamedTuple):
    """What a format calls its weights. ``in_layer`` has the modules of each of ``LayerWeights``."""

    patches: str
    class_token: str
    positions: str
    last_norm: str
    layer: str
    in_layer: tuple[str, ...]
    layer_scale: str


_PROJECTIONS = "attention.attention.query attention.attention.key attention.attention.value"
_VIT = Names(
    "embeddings.patch_embeddings.projection",
    "embeddings.cls_token",
    "embeddings.position_embeddings",
    "layernorm",
    "encoder.layer.{}.",
    (
        *("layernorm_before", _PROJECTIONS, "attention.output.dense"),
        *("layernorm_after", "intermediate.dense", "output.dense"),
    ),
    "layer_scale{}.lambda1",
)
_FEED_FORWARD = "norm2", "mlp.fc1", "mlp.fc2"
FORMATS = {
    "vit": _VIT,
    "dinov2": _VIT._replace(in_layer=("norm1", *_VIT.in_layer[1:3], *_FEED_FORWARD)),
    "timm": Names(
        *("patch_embed.proj", "cls_token", "pos_embed", "norm", "blocks.{}."),
        in_layer=("norm1", "attn.qkv", "attn.proj", *_FEED_FORWARD),
        layer_scale="ls{}.weight",
    ),
}


class Vit:
    """A ``Network`` that cuts images into patches, and runs a ``Transformer`` on them."""

    kinds = (IMAGE,)
    window_tokens = None
    computes_in_bytes = True

    def __init__(self, folder: Path, preprocessing: Preprocessing, arithmetic: Arithmetic) -> None:
        config, file = settings_in(folder, "config.json"), Checkpoint(folder / WEIGHTS)
        names = FORMATS[config.get("model_type", "timm")]
        self._preprocessing, self._arithmetic = preprocessing, arithmetic
        patches = file.affine(names.patches)
        width, _, self._patch, _ = patches.weight.shape
        self._side, rest = divmod(preprocessing.size, self._patch)
        if rest or self._side > MOST_SIDE:
            raise SumfitError(
                f"This encoder cannot read images of the size {preprocessing.size}. Give a "
                f"multiple of {self._patch}, up to {self._patch * MOST_SIDE}."
            )
        patches = _for_bytes(patches, preprocessing)
        self._projection = Dense(patches, arithmetic._replace(is_fine=True))
        stored = file.weight(names.positions).reshape(-1, width)
        first = stored[0] + file.weight(names.class_token, 1, 1, width).ravel() - patches.bias
        self._positions = np.vstack([first, _resized(stored[1:], self._side)])

        # A config of timm's leaves these to the architecture's name.
        stored_layers = sum(name.endswith("attn.qkv.weight") for name in file.tensors)
        layers = config.get("num_hidden_layers", stored_layers)
        heads = config.get("num_attention_heads", width // TIMM_HEAD_SIZE)
        shape = layers, heads, config.get("layer_norm_eps", TIMM_EPSILON)
        weights_of, last_norm = partial(_layer_weights, file, names), file.affine(names.last_norm)
        self._transformer = Transformer(weights_of, last_norm, *shape, arithmetic)
        self.fingerprint = fingerprint(
            [folder / WEIGHTS], [shape, preprocessing, CLOSE_GELU_LIMIT.item()]
        )

    def embed(self, kind: Kind, items: Sequence[Any], where: Where) -> Array:
        """Return each image's embedding. On a CPU, each thread decodes and embeds one at a time."""

        def patches(row: int) -> Array:
            pixels = self._preprocessing.pixels(IMAGE.decoded(items[row], where(row)))
            grid = pixels.reshape(self._side, self._patch, self._side, self._patch, 3)
            rows = grid.transpose(0, 2, 4, 1, 3).reshape(self._side**2, -1) - np.float32(128)
            return np.pad(rows, [(1, 0), (0, 0)])  # the class token has a patch of zeros

        def embed_batch(rows: range) -> Array:
            images, placed = in_threads(patches, rows, cores()), self._arithmetic.placed
            projected = self._projection(placed(np.concatenate(images)))
            positions = placed(np.tile(self._positions, (len(rows), 1)))
            tokens = self._arithmetic.steps.add(positions, *projected)
            return self._transformer.as_vit(tokens, np.full(len(rows), len(self._positions)))

        on_cpu = self._arithmetic.device == "cpu"
        size = 1 if on_cpu else DEVICE_BATCH_TOKENS // len(self._positions)
        batches = [range(len(items))[rows] for rows in blocks(len(items), size)]
        return np.concatenate(in_threads(embed_batch, batches, cores() if on_cpu else 1))


def _for_bytes(patches: Affine, preprocessing: Preprocessing) -> Affine:
    """Return the patches' projection with the pixels' scaling in it, to take bytes less 128."""
    mean, std = np.reshape([preprocessing.mean, preprocessing.std], (2, 3, 1, 1))
    weights, width = patches.weight, len(patches.bias)
    bias = patches.bias + (weights * ((128 / 255 - mean) / std)).reshape(width, -1).sum(axis=1)
    scaled = (weights / (255 * std)).reshape(width, -1)
    return Affine(scaled.astype(np.float32), bias.astype(np.float32))


def _layer_weights(file: Checkpoint, names: Names, layer: int) -> LayerWeights:
    """Return a layer's weights. Each block's last ones take its layer scale, as DINOv2 has."""
    at = names.layer.format(layer)
    parts = (file.affine(*(at + name for name in modules.split())) for modules in names.in_layer)
    weights = LayerWeights(*parts)
    for block, last in enumerate([weights.attention_output, weights.contraction], 1):
        if (scale := at + names.layer_scale.format(block)) in file.tensors:
            last.weight[:] *= file.weight(scale)[:, None]
            last.bias[:] *= file.weight(scale)
    return weights


def _resized(positions: Array, side: int) -> Array:
    """Return a square grid of position embeddings at another size, as transformers resizes it.

    That is by Keys's cubic with ``a = -3/4``, and no smoothing. It is written out for its bits.
    """
    before = round(len(positions) ** 0.5)
    centres = (np.arange(side) + 0.5) * before / side - 0.5
    near = np.floor(centres).astype(int) + np.arange(-1, 3)[:, None]
    gap = np.abs(near - centres)
    inner, outer = (1.25 * gap - 2.25) * gap * gap + 1, ((3.75 - 0.75 * gap) * gap - 6) * gap + 3
    shares, grid = np.where(gap <= 1, inner, outer), positions.reshape(before, before, -1)
    for _ in ("rows", "columns"):
        grid = (grid[near.clip(0, before - 1)] * shares[..., None, None]).sum(axis=0).swapaxes(0, 1)
    return grid.reshape(side * side, -1).astype(np.float32)
