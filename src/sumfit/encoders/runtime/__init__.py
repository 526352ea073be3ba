"""Transformers in 8-bit arithmetic, whose bits are the same in any batch and on any machine.

Rounding to 8 bits magnifies a difference in a float's last bit until it shows in the embedding, and
a row could then be forgotten only on the kind of CPU that learned it. So no library's softmax, GELU
or layer norm is used, since those differ between CPUs and releases. Each step is one correctly
rounded operation, a sum that is exact in any order, or a sum in float64.

This file reads a stack of layers, and makes its weights ready for the steps in ``cpu`` or ``gpu``.
``x`` has a row of ``width`` numbers for each token, and a batch's sequences lie end to end. A layer
has ``heads`` heads of ``size = width / heads`` numbers, and is two blocks::

    attention(h)    = dense(softmax(q k' / sqrt(size)) v),    for q, k, v = dense(h) in heads
    feed_forward(h) = dense(gelu(dense(h)))

    h = norm(x);  x = h + block(h)  in BERT,  and  x = x + block(h)  in ViT

    dense(h) = h W' + b        norm(x) = gain (x - mean) / sqrt(variance + epsilon) + bias

One more norm follows the last layer. ``dense`` rounds each token and each row of ``W`` to bytes on
a scale of its own, so no sequence affects another.
"""

import json
import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from sumfit.encoders.runtime import cpu
from sumfit.encoders.runtime.cpu import GELU_UNIT, GRID_BITS, ROUNDER, SIGNED_ZERO, SQUARINGS
from sumfit.hardware import cores, in_threads
from sumfit.linalg import Array

WEIGHT_PEAK = 64
"""CPUs without VNNI add two products in 16 bits, and 2 * 255 * 64 is the most that fits."""
LEAST_PEAK = 1e-20
GELU_ZERO, GELU_DIP = 15, 0.18
"""GELU never dips further below zero than this, so a low byte stands for zero."""

TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}


class Affine(NamedTuple):
    """A dense layer's ``W`` and ``b``, or a norm's gain and bias."""

    weight: Array
    bias: Array


class LayerWeights(NamedTuple):
    """One layer's weights, in the order of their use. Each norm is the one before its block."""

    attention_norm: Affine
    queries_keys_values: Affine
    attention_output: Affine
    feed_forward_norm: Affine
    expansion: Affine
    contraction: Affine


class Arithmetic(NamedTuple):
    """Where and how finely a network computes."""

    device: str
    is_fine: bool
    """Whether what the first byte of each number leaves goes into a second. That takes three
    products for one, and suits networks in which a few channels dwarf the others."""

    @property
    def steps(self) -> Any:
        """The module whose steps run on the device."""
        return cpu if self.device == "cpu" else import_module("sumfit.encoders.runtime.gpu")

    def placed(self, array: Array) -> Any:
        return self.steps.placed(array, self.device)


class Dense:
    """``h W' + b`` in bytes. A call returns it unfinished, as ``cpu`` describes."""

    def __init__(self, affine: Affine, arithmetic: Arithmetic, after_gelu: bool = False) -> None:
        self._steps, self._is_fine = arithmetic.steps, arithmetic.is_fine
        self._bias, weights = arithmetic.placed(affine.bias), affine.weight
        self._rounding = SIGNED_ZERO, 255 - SIGNED_ZERO, LEAST_PEAK
        if after_gelu:
            weights, levels = weights * np.float32(GELU_UNIT), 255 - GELU_ZERO
            self._rounding = GELU_ZERO, levels, GELU_DIP / GELU_UNIT * levels / GELU_ZERO

        def product(rounded: tuple[Array, Array], zero: int) -> Callable[[Any], Any]:
            return self._steps.integer_product(*map(arithmetic.placed, rounded), zero)

        codes, steps = coarse = _rounded_weights(weights)
        self._product = product(coarse, self._rounding[0])
        if self._is_fine:
            rest = _rounded_weights(weights - codes * steps[:, None])
            self._by_rest_of_weights = product(rest, self._rounding[0])
            self._of_rest_of_rows = product(coarse, SIGNED_ZERO)

    def __call__(self, h: Any) -> tuple[Any, Any, Any]:
        codes, scales = self._steps.quantise(h, *self._rounding)
        y = self._product(codes)
        if self._is_fine:
            column, zero = scales[:, None], np.float32(self._rounding[0])
            rest = self._steps.quantise(h - (codes - zero) * column, SIGNED_ZERO, 127, LEAST_PEAK)
            y += self._by_rest_of_weights(codes)
            y += self._of_rest_of_rows(rest[0]) * (rest[1][:, None] / column)
        return y, scales, self._bias


def _rounded_weights(weights: Array) -> tuple[Array, Array]:
    """Return weights as signed bytes, and the step of each row."""
    codes, steps = cpu.quantise(weights, SIGNED_ZERO, WEIGHT_PEAK, LEAST_PEAK)
    return (codes - np.uint8(SIGNED_ZERO)).view(np.int8), steps


class Layer:
    """One layer, ready to run."""

    def __init__(self, weights: LayerWeights, heads: int, arithmetic: Arithmetic) -> None:
        width, inner = len(weights.attention_norm.weight), len(weights.expansion.weight)
        row, square = (width,), (width, width)
        shapes = [row, (3 * width, width), square, row, (inner, width), (width, inner)]
        if [part.weight.shape for part in weights] != shapes or width % heads:
            raise ValueError("its layers are not of the usual shapes")  # and kernels check no bound
        norms = weights.attention_norm, weights.feed_forward_norm
        self.attention_norm, self.feed_forward_norm = ([*map(arithmetic.placed, n)] for n in norms)
        projection, rounders = _on_grids(weights.queries_keys_values, norms[0], heads)
        self.projection, self.rounders = Dense(projection, arithmetic), arithmetic.placed(rounders)
        self.attention_output = Dense(weights.attention_output, arithmetic)
        self.expansion = Dense(weights.expansion, arithmetic)
        self.contraction = Dense(weights.contraction, arithmetic, after_gelu=True)


def _on_grids(projection: Affine, norm: Affine, heads: int) -> tuple[Affine, Array]:
    """Return the projection that ``attend`` takes, and a rounder for each of its outputs.

    They put queries, keys and values on grids so coarse that attention's sums are exact.
    """
    width = len(norm.weight)
    size, weights, bias = width // heads, *projection
    for scaled in projection:  # the queries take the scores' whole scale
        scaled[:width] /= np.float32(size**0.5 * 2**SQUARINGS)
    # A normalised row's length is the root of its width, which bounds every entry.
    most = np.sqrt(np.square(weights * norm.weight).sum(axis=1, dtype=float) * width)
    most += np.abs((weights * norm.bias).sum(axis=1, dtype=float) + bias)
    head_lengths = np.sqrt(np.square(most[: 2 * width]).reshape(-1, size).sum(axis=1))
    ranges = np.append(head_lengths.repeat(size), 2 * most[2 * width :])
    rounders = ROUNDER * np.ldexp(1.0, np.frexp(ranges)[1] - GRID_BITS)
    return Affine(weights, (bias + rounders).astype(np.float32)), rounders.astype(np.float32)


class Transformer:
    """The layers, and the norm after them. ``weights_of`` takes a layer's number, from 0."""

    def __init__(
        self,
        weights_of: Callable[[int], LayerWeights],
        last_norm: Affine,
        layers: int,
        heads: int,
        epsilon: float,
        arithmetic: Arithmetic,
    ) -> None:
        self._heads, self._epsilon, self._arithmetic = heads, float(epsilon), arithmetic
        self._last_norm, self._steps = list(map(arithmetic.placed, last_norm)), arithmetic.steps
        self._layers = in_threads(
            lambda n: Layer(weights_of(n), heads, arithmetic), range(layers), cores()
        )
        if {len(layer.attention_norm[0]) for layer in self._layers} != {len(last_norm.weight)}:
            raise ValueError("its layers are not of one width")

    def as_bert(self, tokens: Array, lengths: Array, middle: int) -> list[Array]:
        """Return the tokens' states after the last layer, and after the first ``middle`` layers."""
        steps, states = self._steps, []
        x, lengths = map(self._arithmetic.placed, (tokens, lengths))
        for layer in self._layers:
            states.append(h := steps.normalise(x, *layer.attention_norm, self._epsilon))
            x = steps.add(h, *layer.attention_output(self._attention(layer, h, lengths)))
            h = steps.normalise(x, *layer.feed_forward_norm, self._epsilon)
            x = steps.add(h, *layer.contraction(steps.activate(*layer.expansion(h), False)))
        states.append(steps.normalise(x, *self._last_norm, self._epsilon))
        return [steps.fetched(states[n]) for n in (-1, middle)]

    def as_vit(self, x: Any, lengths: Array) -> Array:
        """Return the last state of each sequence's first token, from tokens on the device."""
        steps = self._steps
        firsts, lengths = map(self._arithmetic.placed, (np.cumsum(lengths) - lengths, lengths))
        for layer in self._layers:
            h = steps.normalise(x, *layer.attention_norm, self._epsilon)
            mixed = self._attention(layer, h, lengths)
            if layer is self._layers[-1]:  # the other tokens are needed no more
                x, mixed = x[firsts], mixed[firsts]
            x = steps.add(x, *layer.attention_output(mixed))
            h = steps.normalise(x, *layer.feed_forward_norm, self._epsilon)
            x = steps.add(x, *layer.contraction(steps.activate(*layer.expansion(h), True)))
        return steps.fetched(steps.normalise(x, *self._last_norm, self._epsilon))

    def _attention(self, layer: Layer, h: Any, lengths: Any) -> Any:
        return self._steps.attend(*layer.projection(h), layer.rounders, lengths, self._heads)


class Checkpoint:
    """A file's float tensors, memory-mapped, by their names in a network with no head.

    The safetensors package only checks the file, since it cannot give NumPy a bfloat16.
    """

    def __init__(self, path: Path) -> None:
        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            raise ValueError(f"its {path.name} is damaged or incomplete ({error})") from None
        data = np.asarray(np.memmap(path, np.uint8, "r"))
        header_end, self.tensors = 8 + int(data[:8].view("<u8")[0]), dict[str, Array]()
        for name, entry in json.loads(data[8:header_end].tobytes()).items():
            if entry.get("dtype") in TYPES:
                name = re.sub(r"^(bert|roberta|vit|dinov2)\.", "", name)
                name = name.replace(".gamma", ".weight").replace(".beta", ".bias")
                stored = data[header_end:][slice(*entry["data_offsets"])]
                self.tensors[name] = stored.view(TYPES[entry["dtype"]]).reshape(entry["shape"])

    def stored(self, name: str, *shape: int) -> Array:
        """Return a tensor as it lies in the file. Raise unless it is there, in any shape given."""
        if name not in self.tensors:
            raise ValueError(f"its weights lack {name}, so it is another kind of network")
        if shape and self.tensors[name].shape != shape:
            raise ValueError(f"its {name} has the shape {self.tensors[name].shape}, not {shape}")
        return self.tensors[name]

    def weight(self, name: str, *shape: int) -> Array:
        """Return a float32 copy of a tensor."""
        return as_float32(self.stored(name, *shape))

    def affine(self, *names: str) -> Affine:
        """Return the weight and bias of a module, or of several one above the other."""
        weights = np.concatenate([self.weight(f"{name}.weight") for name in names])
        rows = len(weights) // len(names)
        return Affine(weights, np.concatenate([self.weight(f"{n}.bias", rows) for n in names]))


def as_float32(stored: Array) -> Array:
    """Return a float32 copy of a tensor. One of uint16 holds bfloat16, a float32's upper half."""
    if stored.dtype == np.uint16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)
