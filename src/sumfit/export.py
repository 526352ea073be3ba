"""Writing a readout as an ONNX graph from embeddings to probabilities.

Each function here repeats in graph operators what one readout or feature map does in NumPy.
``tests/test_contract.py`` holds the two to the same answers.
"""

from collections.abc import Sequence
from functools import singledispatch
from math import asinh, log, sqrt

import numpy as np

from sumfit.errors import SumfitError
from sumfit.limits import MAX_TABLE_VALUE
from sumfit.linalg import Array, unit_rows
from sumfit.linalg.onnx_graph import Graph, Value
from sumfit.readouts import base, gaussians, table
from sumfit.readouts.base import CLEAR_LEAD, FeatureMap, Linear, Readout, Softened
from sumfit.readouts.gaussians import Gaussians
from sumfit.readouts.multilabel import LabelProbabilities
from sumfit.readouts.regression import CanonicalVariates
from sumfit.readouts.terms import TermFeatures
from sumfit.readouts.wide import Discriminant
from sumfit.sums import cells, expansion, wide_table
from sumfit.sums.cells import Term, term_of
from sumfit.sums.compact import Rotation
from sumfit.sums.expansion import PEAK, Expansion
from sumfit.sums.papers import Projection

GRADIENT_STEPS = 40
"""ONNX has no linear solve, so the run-off takes this many conjugate gradient steps."""
NOT_EXPORTED = (
    "An exported graph takes only numbers, and this model also reads categories, dates or text. "
    "Serve the model itself, or learn one from the columns of numbers."
)


def onnx_bytes(
    readout: Readout,
    dim: int,
    live: Array,
    sharpening: Sequence[float] | None,
    log_prior: Array,
    typicality_scale: Sequence[float] | None,
    even_odds: Array,
    activation: str,
    about: dict[str, str],
) -> bytes:
    """Return the ONNX file of a readout, with a last operator, and what ``Predictor`` adds."""
    graph = Graph()
    x = graph.input("embeddings", np.float32, "rows", dim)
    logits, typicality = scores_of(readout, x, live)
    if sharpening and len(live) > 1:
        lead = logits.op("GatherElements", logits.best(2), axis=1) @ [[1], [-1]]
        clear = (lead / CLEAR_LEAD).op("Tanh")
        logits *= (clear * (sharpening[1] - sharpening[0]) + sharpening[0]).op("Exp")
    chances = (logits + log_prior).op(activation)
    if typicality and typicality_scale:
        centre, spread = typicality_scale
        typicality = ((chances * typicality.cast(np.float32)).sum() - centre) / spread
        trust = (typicality - base.DISTRUSTED) / (base.TRUSTED - base.DISTRUSTED)
        trust = trust.clip(base.LEAST_TRUST, 1)
        chances = chances * trust + (trust - 1) * -even_odds
    return graph.serialise([chances.output("probabilities", "rows", len(live))], **about)


@singledispatch
def scores_of(readout: Readout, x: Value, live: Array) -> tuple[Value, Value | None]:
    """Return the logits of ``readout.read(x, live)`` in float32, and any typicality.

    Raises if it reads anything but numbers.
    """
    match readout:
        case Softened():
            logits, typicality = scores_of(readout.inner, x, live)
            return logits * readout.factor, typicality
        case Gaussians():
            h = features_of(readout.features, x)
            logits = _gaussian_scores(readout, h).columns(live) * readout.sharpness
            return logits, _typicality(readout.scope, h, live)
        case Discriminant():
            h = features_of(readout.expansion, x)
            scores = h @ readout.weights[live].T + readout.bias[live]
            if tail := readout.tail:
                bent = (scores * (tail.factors[live] * tail.bend / tail.unit)).op("Asinh")
                scores = bent * (tail.unit / asinh(tail.bend))
            return scores * readout.sharpness, _typicality(readout.scope, h, live)
        case Linear():
            bias = np.broadcast_to(readout.bias, len(readout.weights))
            h = features_of(readout.features, x).cast(np.float64)
            logits = (h @ readout.weights[live].T + bias[live]) * readout.sharpness
            return logits.cast(np.float32), readout.scope and _typicality(readout.scope, h, live)
        case table.LinearReadout():
            h, (weights, bias) = features_of(readout.features, x), readout.with_all_features
            logits = h @ weights[live].T + bias[live]
            return logits.cast(np.float32), _table_typicality(readout.canonical, h, live)
        case table.CurvedReadout():
            estimates = features_of(readout.features, x) @ readout.weights[live].T
            logs = _log_above_zero(estimates + readout.shares[live], readout.errors[live])
            return (logs * readout.power - readout.log_prior[live]).cast(np.float32), None
        case LabelProbabilities():
            scores = scores_of(readout.scores, x, live)[0].cast(np.float64)
            errors, powers = readout.errors[live], readout.powers[live]
            odds = _log_above_zero(scores, errors) - _log_above_zero(scores * -1 + 1, errors)
            return (odds * powers + scores * (powers == 0)).cast(np.float32), None
    raise SumfitError(NOT_EXPORTED)


def _typicality(known: base.Scope, h: Value, live: Array) -> Value:
    """Return the standard score of each row's cosine to each live class."""
    cosines = h[:, : known.unit_means.shape[1]].unit_rows() @ known.unit_means[live].T
    return (cosines - known.usual[live]) / known.spreads[live]


def _table_typicality(canonical: CanonicalVariates, h: Value, live: Array) -> Value:
    """Return each row's typicality, by its distance from the nearest class."""
    points = h @ canonical.directions.T
    nearest = (points @ canonical.centres[live].T + canonical.bias[live]).max()
    distances = ((points * points).sum() - nearest * 2).op("Max", 0)
    ratios = ((distances + 1) / (len(canonical.directions) + 1)).op("Log")
    climbed = ((ratios - table.FAR_RATIOS[:-1]) / np.diff(table.FAR_RATIOS)).clip(0, 1)
    return (climbed * np.diff(table.FAR_TYPICALITIES)).sum()


def features_of(features: FeatureMap, x: Value) -> Value:
    """Return ``features(x)`` as a value of the graph. A table's rows are numbers with no gaps."""
    x = x.cast(np.float64)
    match features:
        case Expansion():
            linear, hinges = features.activate(_projections(features, x))
            return linear.op("Concat", hinges, axis=1)
        case Rotation():
            return _projections(features.expansion, x) * features.scale
        case Projection():
            return (x @ features.weights.T).op("Max", 0) if features.law else x
        case TermFeatures():
            return (_terms(features, x) - features.origin) / features.scale
        case table.CentredFeatures():
            return (
                _wide_table_features(features.expansion, x) - features.origin
            ) / table.FEATURE_SCALE
    if features is unit_rows:
        return x.unit_rows()
    raise SumfitError(NOT_EXPORTED)


def _floor_log2(sizes: Value) -> Value:
    """Return ``floor(log2(sizes))``. A nudge puts an exact power of two on the right side."""
    return (sizes.op("Log") / log(2) + 1e-11).op("Floor")


def _projections(features: Expansion, x: Value) -> Value:
    """Return ``project(quantise(x))``, without ``frexp`` or sparse products, which ONNX lacks."""

    def to_integers(x: Value) -> Value:
        exponent = _floor_log2(abs(x).max().op("Max", 1e-200)) + 1
        return (x * x.like(2).op("Pow", x.like(expansion.MANTISSA_BITS) - exponent)).round()

    if features.dim > expansion.FOLDED_COLUMNS:
        sketch = expansion.count_sketch(features.dim, features.seed)
        shape = x.op("Shape", gives=np.int64)
        targets = x.graph.constant(sketch.indices, np.int64).op("Expand", shape)
        signed, zeros = to_integers(x) * sketch.data, x.max() * np.zeros(expansion.FOLDED_COLUMNS)
        x = zeros.op("ScatterElements", targets, signed, axis=1, reduction="add")
    whole = to_integers(x)
    norms = (whole * whole).sum().op("Max", 1).op("Sqrt")
    quantised = (whole * (x.like(expansion.ROW_DEVIATION * sqrt(features.linear)) / norms)).round()
    return quantised.cast(np.float32) @ features.weights.T


def _terms(features: TermFeatures, x: Value) -> Value:
    """Return the terms of a table. Raise for categories and dates."""
    keys, terms = features.keys, term_of(features.keys)
    if np.isin(terms, [Term.CATEGORY, Term.CALENDAR]).any():
        raise SumfitError(NOT_EXPORTED)
    values = x.columns(cells.column_of(keys))
    sizes = abs(values) + values.equals(0)
    exponents = _floor_log2(sizes)
    logs = ((exponents + sizes / sizes.like(2).op("Pow", exponents) - 1) * cells.LOG_STEPS).round()
    wholes = values.equals(cells.which_of(keys) - cells.LARGEST_WHOLE)
    measures = values * (terms == Term.VALUE) + logs * (terms == Term.LOG)
    squares = (values * values).clip(0, MAX_TABLE_VALUE)
    return measures + wholes * (terms == Term.WHOLE) - squares * features.slopes


def _wide_table_features(features: wide_table.TableExpansion, x: Value) -> Value:
    """Return a table's ramps, indicators and waves, in order. Raise for categories and dates."""
    encoder, waves = features.encoder, features.waves
    if (term_of(encoder.keys) != Term.GAP).any():
        raise SumfitError(NOT_EXPORTED)
    values = x.columns(encoder.owners)
    climbed = ((values - encoder.lows) / (encoder.highs - encoder.lows)).clip(0, 1)
    weights = waves.weights[:, np.searchsorted(encoder.ranked[0], encoder.owners)]
    turns = ((climbed * encoder.rises).round() @ weights.T + waves.phases) / wide_table.PERIOD
    heights = (abs(turns - turns.op("Floor") - 0.5) * 4 * PEAK + 0.5).op("Floor") - PEAK
    indicators = values.max() * np.zeros(len(encoder.keys))
    ramps = (climbed * PEAK).round()
    return ramps.op("Concat", indicators, heights, axis=1).columns(features.order)


def _log_above_zero(estimates: Value, errors: Array) -> Value:
    """Return ``log(above_zero(estimates, errors))``."""
    halves = estimates / 2
    return (halves + (halves * halves + errors**2).op("Sqrt") + 1e-300).op("Log")


def _gaussian_scores(readout: Gaussians, h: Value) -> Value:
    """Return every class's score for the features ``h``, after the run-off."""
    whitener, own = readout.whitener, readout.own
    z = (h - readout.origin) * (readout.pull * whitener.scale)
    if whitener.few_rows is None:
        z = z @ whitener.matrix.T
    else:
        z -= z @ whitener.few_rows.T @ whitener.matrix.T @ whitener.few_rows
    distances = (z * z).sum() - z @ (2 * readout.means.T) + readout.squared_lengths
    linear = distances * readout.shrinkage / -readout.reach
    if own is None:
        return linear
    for group in range(len(own.is_ready)):
        own.work_out(group)
    # Every class gets as many places for axes. Those that it lacks point at an axis of zeros.
    ranks, axes = np.diff(own.starts)[:, None], np.pad(own.axes, [(0, 1), (0, 0)])
    steps = np.arange(ranks.max())
    places = np.where(steps < ranks, own.starts[:-1, None] + steps, own.starts[-1])
    along = z @ axes.T - np.append(own.means_on_axes, 0)
    explained = (along * along).columns(places).sum(keep=False)
    gains = explained * readout.shrinkage - own.log_determinants
    listed = ((linear - linear.max() + readout.gap) / gaussians.FADE).clip(0, 1)
    usual = (gains * listed).sum() / listed.sum()
    scores = linear + (usual + listed * (gains - usual)) / readout.reach
    return run_off_of(readout, z, scores)


@singledispatch
def run_off_of(readout: Gaussians, z: Value, scores: Value) -> Value:
    """Return the scores with each row's best classes scored again among themselves."""
    assert readout.own is not None
    count, best = gaussians.RIVALS, scores.best(gaussians.RIVALS + 1)
    rivals, top = best[:, :count], scores.op("GatherElements", best, axis=1)
    first, floors = top[:, :count], top[:, count : count + 1].op("Max", top.max() - readout.gap)
    margins = (first - floors).op("Relu")
    shares = margins / (margins.sum() + 1e-30)
    weights = (shares * gaussians.RIVAL_SCATTER).op("Sqrt")
    changes = joint_scores(readout, readout.own.strongest, z, rivals, weights) - first
    changes = (changes - (changes * shares).sum()) * (margins / gaussians.FADE).clip(0, 1)
    return scores.op("ScatterElements", rivals, first + changes * gaussians.RUN_OFF_SHARE, axis=1)


def joint_scores(
    readout: Gaussians, directions: Sequence[Array], z: Value, rivals: Value, weights: Value
) -> Value:
    """Return the rivals' scores by ``joint_distances``, given every class's directions."""
    most, width = max(map(len, directions)), len(readout.origin)
    padded = [np.pad(rows, [(0, most - len(rows)), (0, 0)]) for rows in directions]
    stacked = (rivals.pick(padded) * weights.reshape(0, -1, 1, 1)).reshape(0, -1, width)
    offsets = z.reshape(0, 1, width) - rivals.pick(readout.means)
    across = stacked.op("Transpose", perm=[0, 2, 1])
    explained = _inverse_form(stacked @ across, offsets @ across)
    distances = (offsets * offsets).sum(keep=False) - explained
    return distances * rivals.pick(readout.shrinkage) / -readout.reach


def _inverse_form(matrix: Value, rows: Value) -> Value:
    """Return ``r inverse(I + matrix) r'`` for each row ``r``, by conjugate gradients."""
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
