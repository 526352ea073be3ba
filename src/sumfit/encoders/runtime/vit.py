"""ViT and DINOv2, in transformers' or timm's format. An image's embedding is its class token."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sumfit.encoders.hub import WEIGHTS, fingerprint, settings_in
from sumfit.encoders.kinds import IMAGE, Kind, Where
from sumfit.encoders.preprocessing import Preprocessing
from sumfit.encoders.runtime.checkpoint import Checkpoint
from sumfit.encoders.runtime.transformer import (
    Affine,
    Arithmetic,
    Dense,
    LayerWeights,
    Transformer,
)
from sumfit.hardware import cores, in_threads
from sumfit.linalg import Array, blocks

DEVICE_BATCH_TOKENS = 16384
MOST_PATCHES = 37**2
"""DINOv2 was trained on this many. Attention's memory grows with the square."""
TIMM_HEAD_SIZE, TIMM_EPSILON = 64, 1e-6

_ATTENTION = "attention.attention.query attention.attention.key attention.attention.value"
_EMBEDDINGS = "embeddings.patch_embeddings.projection", "embeddings.cls_token"
_OUTER = (*_EMBEDDINGS, "embeddings.position_embeddings", "layernorm", "encoder.layer")
OUTER_NAMES = {
    "vit": _OUTER,
    "dinov2": _OUTER,
    "timm": ("patch_embed.proj", "cls_token", "pos_embed", "norm", "blocks"),
}
"""By format: the patches' projection, the class token, the positions, the last norm, the layers."""
LAYER_NAMES = {
    "vit": (
        *("layernorm_before", _ATTENTION, "attention.output.dense"),
        *("layernorm_after", "intermediate.dense", "output.dense"),
    ),
    "dinov2": ("norm1", _ATTENTION, "attention.output.dense", "norm2", "mlp.fc1", "mlp.fc2"),
    "timm": ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2"),
}
"""By format: the modules of a layer, in the order of ``LayerWeights``."""


class Vit:
    """A ``Network`` that cuts images into patches, and runs a ``Transformer`` on them."""

    kinds = (IMAGE,)
    window_tokens = None
    computes_in_bytes = True

    def __init__(self, folder: Path, preprocessing: Preprocessing, arithmetic: Arithmetic) -> None:
        config, file = settings_in(folder, "config.json"), Checkpoint(folder / WEIGHTS)
        form = config.get("model_type", "timm")
        patches, class_token, positions, last_norm, at = OUTER_NAMES[form]
        self._preprocessing, self._arithmetic = preprocessing, arithmetic

        # The projection takes the pixels' scaling, so it is given their bytes less 128.
        weights, bias = file.affine(patches)
        width, _, self._patch, _ = weights.shape
        self._side = preprocessing.size // self._patch
        if preprocessing.size % self._patch or self._side**2 > MOST_PATCHES:
            most = self._patch * int(MOST_PATCHES**0.5)
            raise ValueError(
                f"the size of its images must be a multiple of {self._patch}, up to {most}"
            )
        mean, deviation = (
            np.reshape(n, (3, 1, 1)) for n in (preprocessing.mean, preprocessing.std)
        )
        bias += (weights * ((128 / 255 - mean) / deviation)).reshape(width, -1).sum(axis=1)
        weights = (weights / (255 * deviation)).astype(np.float32).reshape(width, -1)
        self._projection = Dense(Affine(weights, bias), arithmetic._replace(is_fine=True))
        stored = file.weight(positions).reshape(-1, width)
        first = stored[0] + file.weight(class_token, 1, 1, width).ravel() - bias
        self._positions = np.vstack([first, _resized(stored[1:], self._side)])

        def weights_of(layer: int) -> LayerWeights:
            prefix = f"{at}.{layer}."
            found = [file.affine(*(prefix + n for n in ns.split())) for ns in LAYER_NAMES[form]]
            for n, output in [(1, found[2]), (2, found[5])]:  # which take DINOv2's layer scales
                for name in {f"{prefix}layer_scale{n}.lambda1", f"{prefix}ls{n}.weight"}:
                    if name in file.tensors:
                        output.weight[:] *= file.weight(name)[:, None]
                        output.bias[:] *= file.weight(name)
            return LayerWeights(*found)

        layers = len(
            {name.removeprefix(at).split(".")[1] for name in file.tensors if name.startswith(at)}
        )
        heads = config.get("num_attention_heads", width // TIMM_HEAD_SIZE)
        shape = (
            config.get("num_hidden_layers", layers),
            heads,
            config.get("layer_norm_eps", TIMM_EPSILON),
        )
        self._transformer = Transformer(weights_of, file.affine(last_norm), *shape, arithmetic)
        self.fingerprint = fingerprint([folder / WEIGHTS], [shape, preprocessing])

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
