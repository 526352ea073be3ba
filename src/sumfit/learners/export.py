"""A predict-only ONNX graph from embeddings to probabilities. It mirrors each readout."""

import json
from math import log, sqrt
from pathlib import Path

import numpy as np
from onnx import helper

from sumfit.core import expansion as features
from sumfit.core import gaussians
from sumfit.core.arrays import Array, unit_rows
from sumfit.core.confidence import CLEAR_LEAD, LOG_SHARPNESS_RANGE, Sharpness
from sumfit.core.discriminant import Discriminant
from sumfit.core.expansion import Expansion
from sumfit.core.linear import Affine, Linear, Projection
from sumfit.errors import SumfitError
from sumfit.learners.answers import Predictor
from sumfit.learners.graph import Graph, Value
from sumfit.learners.model import Model
from sumfit.storage.files import PathLike, replacing

GRADIENT_STEPS = 40


def export(model: Model, path: PathLike) -> None:
    if Path(path).suffix != ".onnx":  # which also keeps it from replacing a model
        raise SumfitError(f"Cannot export to {path}. Name a file ending in .onnx.")
    predictor = Predictor.of(model)
    readout, live, graph = predictor.readout, predictor.live, Graph()
    x = Value(graph, "embeddings", np.float32)
    if isinstance(readout, Discriminant):
        logits = _discriminant(x, readout, live)
    elif isinstance(readout, gaussians.Gaussians):
        logits = _gaussians(x, readout)
    else:
        assert isinstance(readout, Linear)
        logits = _linear(x, readout, live)
    if (powers := predictor.annex.sharpening) and len(live) > 1:
        lead = logits.op("GatherElements", logits.best(2), axis=1) @ [[1], [-1]]
        logits *= ((lead / CLEAR_LEAD).op("Tanh") * (powers[1] - powers[0]) + powers[0]).op("Exp")
    chances = (logits + predictor.log_prior).op("Sigmoid" if model.multilabel else "Softmax")
    proto = graph.model(x, model.dim, chances, len(live))
    about = {
        "classes": model.classes,
        "encoder": model.encoder and model.encoder.name,
        "features": model.columns.get("features"),
    }
    helper.set_model_props(proto, {key: json.dumps(value) for key, value in about.items()})
    with replacing(path) as file:
        file.write(proto.SerializeToString())


def _whole(x: Value) -> Value:
    # The nudge puts an exact power of two on the right side of the floor.
    exponent = (x.op("Abs").max().op("Max", 1e-200).op("Log") / log(2) + 1e-11).op("Floor") + 1
    return (x * x.like(2).op("Pow", x.like(features.MANTISSA_BITS) - exponent)).op("Round")


def _projections(x: Value, expansion: Expansion) -> Value:
    x = x.cast(np.float64)
    if expansion.dim > features.FOLDED_COLUMNS:
        folding = features.folding(expansion.dim, expansion.seed)
        signed = _whole(x) * folding.data
        targets = x.graph.constant(folding.indices, np.int64).op(
            "Expand", x.op("Shape", gives=np.int64)
        )
        x = (x.max() * np.zeros(features.FOLDED_COLUMNS)).op(
            "ScatterElements", targets, signed, axis=1, reduction="add"
        )
    whole = _whole(x)
    scale = x.like(features.ROW_DEVIATION * sqrt(expansion.linear)) / (whole * whole).sum().op(
        "Max", 1
    ).op("Sqrt")
    return (whole * scale).op("Round").cast(np.float32) @ expansion.weights.T


def _expanded(x: Value, expansion: Expansion) -> Value:
    rounded = (_projections(x, expansion) * expansion.slopes).op("Round")
    hinges = rounded.op("Abs").op("Max", features.HINGE_SLOPE) - (
        features.HINGE_SLOPE + features.HINGE_MEAN
    )
    linear = np.arange(expansion.width) < expansion.linear
    return (rounded * linear + hinges * ~linear).op("Clip", -features.PEAK, features.PEAK)


def _unit(x: Value) -> Value:
    return x / (x * x).sum().op("Sqrt").op("Max", 1e-30)


def _sharp(scores: Value, rows: Value, headings: Array, sharpness: Sharpness, live: Array) -> Value:
    best = scores.best(1)
    cosines = (_unit(rows) * best.reshape(-1).pick(headings[live])).sum()
    power = (
        best.pick(sharpness.base[live])
        + scores.max() * sharpness.top_slope
        + cosines * sharpness.cosine_slope
    )
    return scores * power.op("Clip", *LOG_SHARPNESS_RANGE).op("Exp")


def _discriminant(x: Value, readout: Discriminant, live: Array) -> Value:
    h = _expanded(x, readout.expansion)
    linear = h.op("Slice", h.whole(0), h.whole(readout.expansion.linear), h.whole(1))
    scores = h @ readout.weights[live].T + readout.bias[live]
    return _sharp(scores, linear, readout.headings, readout.sharpness, live)


def _linear(x: Value, readout: Linear, live: Array) -> Value:
    basis, wide = readout.features, x.cast(np.float64)
    if isinstance(basis, Expansion):
        h = _expanded(x, basis).cast(np.float64)
    elif isinstance(basis, Affine):
        h = (wide - basis.origin) @ basis.matrix.T
    elif isinstance(basis, Projection):
        h = (wide @ basis.weights.T).op("Max", 0) if basis.law else wide
    else:
        assert basis is unit_rows
        h = _unit(wide)
    bias = np.broadcast_to(readout.bias, len(readout.weights))
    return ((h @ readout.weights[live].T + bias[live]) * readout.sharpness).cast(np.float32)


def _gaussians(x: Value, readout: gaussians.Gaussians) -> Value:
    classes, rank, width = readout.axes.shape
    rotated = _projections(x, readout.expansion) * readout.expansion.unit_scale
    z = (rotated - readout.origin) @ readout.whitener.T
    along = (z @ readout.axes.reshape(-1, width).T).reshape(0, classes, rank)
    along -= np.einsum("crw,cw->cr", readout.axes, readout.means)
    distances = (z * z).sum() - z @ (2 * readout.means.T) + np.square(readout.means).sum(axis=1)
    scores = (
        (distances - (along * along).sum(keep=False)) * readout.shrinks + readout.volumes
    ) / -readout.reach

    count = min(gaussians.RIVALS, classes)
    rivals = scores.best(count)
    first = scores.op("GatherElements", rivals, axis=1)
    weights = ((first * gaussians.RIVAL_SHARPNESS).op("Softmax") * gaussians.RIVAL_SCATTER).op(
        "Sqrt"
    )
    shared = (rivals.pick(readout.factors) * weights.reshape(0, count, 1, 1)).reshape(0, -1, width)
    across = shared.op("Transpose", perm=[0, 2, 1])
    offsets = z.reshape(0, 1, width) - rivals.pick(readout.means)
    distances = (offsets * offsets).sum(keep=False) - _quadratic(shared @ across, offsets @ across)
    share = gaussians.RUN_OFF_SHARE
    second = first * (1 - share) - distances * rivals.pick(readout.shrinks) * (
        share / readout.reach
    )
    scores = scores.op("ScatterElements", rivals, second + (first.max() - second.max()), axis=1)
    return _sharp(scores, rotated, readout.headings, readout.sharpness, np.arange(classes))


def _quadratic(matrix: Value, rows: Value) -> Value:
    """``r inverse(I + matrix) r'`` for each row, by conjugate gradients: ONNX has no solve."""
    residual = direction = rows
    norm = (rows * rows).sum()
    total = norm * 0
    for _ in range(GRADIENT_STEPS):
        image = direction + direction @ matrix
        step = norm / ((direction * image).sum() + 1e-30)
        total, residual = total + step * norm, residual - image * step
        previous, norm = norm, (residual * residual).sum()
        direction = residual + direction * (norm / (previous + 1e-30))
    return total.sum(keep=False)
