"""All that serves only files of earlier formats. ``upgrade`` runs on every file that is loaded.

A calibration holds only for the readout that it was made on, and its sample is gone. So a model
that was calibrated on a former readout is marked with one of ``FORMER_SOLVERS``, and is solved by
that until its calibration is replaced or dropped. Those readouts' constants can never change.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import sqrt
from typing import Any, Self

import numpy as np
from scipy import linalg

from sumfit.errors import expect, whole_number
from sumfit.export import features_of, joint_scores, run_off_of, scores_of
from sumfit.limits import MAX_COLUMNS
from sumfit.linalg import Array, Matrix, inner, softmax
from sumfit.linalg.gram import triangle_size
from sumfit.linalg.onnx_graph import Value
from sumfit.linalg.state import State, from_json, to_json
from sumfit.readouts import multilabel, pooled, solve
from sumfit.readouts.base import Linear, Readout, Scores
from sumfit.readouts.covariance import SharedCovariance, distance_shrinkage
from sumfit.readouts.gaussians import ClassAxes, Gaussians, joint_distances
from sumfit.readouts.terms import TermFeatures
from sumfit.readouts.wide import Discriminant, Whitening, lightest_penalty
from sumfit.sums.base import Tally
from sumfit.sums.cells import CategoryCounts, Plan, Term, term_keys
from sumfit.sums.compact import ClassFactors, Rotation
from sumfit.sums.exact import ClassSums
from sumfit.sums.table import UNIT, TermSums, from_bytes
from sumfit.sums.wide import WideSums

Json = dict[str, Any]

MOST_PLAIN_COLUMNS = 64
FORMER_CATEGORY = "category:none is a gap"
VALUES_ONLY = Plan(5, has_squares=False)
"""The widest plan of a table that needs no sums of logarithms or of whole numbers."""
# The constants of format 1's readouts.
LABEL_THRESHOLD, LABEL_SHARPNESS = 0.39, 14.0
COMPACT_RIDGE, COMPACT_PULL = 0.35, 0.9
COMPACT_DAMPING, COMPACT_CLASS_SHARE, COMPACT_PRIOR_ROWS = 0.45, 0.55, 5
RIVALS, RIVAL_RANK, RIVAL_SCATTER, RIVAL_SHARPNESS, RUN_OFF_SHARE = 3, 32, 2.5, 5.0, 0.65
COMPACT_BASE, COMPACT_BY_SMALL_CLASSES, COMPACT_BY_CLASS = 3.26, 1.33, -1.98
COMPACT_SLOPES = 0.27, 0
WIDE_BASE, WIDE_BY_REACH, WIDE_BY_CLASS, WIDE_SLOPES = 1.82, 0.22, -0.51, (-0.32, -0.37)
POWER_RANGE = (0.5, 4.0)


def upgrade(state: State, version: int) -> State:
    """Return the state of a file of this format version, as the present format would hold it."""
    if state.fields.get("learner") == "pareto" and version < 3:
        return _upgraded_pareto(state, version)
    if state.fields.get("learner") != "classifier":
        return state
    saved = from_json(state.arrays["annex"], compressed=True)
    fields, arrays, metadata = dict(state.fields), dict(state.arrays), {"prior": "balanced"} | saved
    if version == 1:
        _upgrade_format_1(fields, arrays, metadata)
    if fields["form"] == "columns":
        _upgrade_plain_columns(fields, arrays, metadata)
    if version == 2:
        _upgrade_small_classes(fields, arrays)
        if "columns" in metadata:
            metadata["columns"] = dict(metadata["columns"])  # a copy, so that a change shows
            _mark_former_categories(metadata["columns"])
    if metadata != saved:
        arrays["annex"] = to_json(metadata, compressed=True)
    return State(fields, arrays)


def _upgraded_pareto(state: State, version: int) -> State:
    """Return a Pareto model's state with ``spreads``: rows that weigh alike, and no misfits."""
    names, arrays = from_json(state.arrays["names"]), dict(state.arrays)
    outputs = whole_number("number of outputs", state.fields["shape"]["outputs"], 1, MAX_COLUMNS)
    for task in (f"task.{number}" for number in range(len(names["tasks"]))):
        _, mass, rows = arrays[f"{task}.figures"][:3].tolist()
        arrays[f"{task}.spreads"] = np.append([mass / sqrt(rows), rows], np.zeros(outputs))
    if version == 2:
        _mark_former_categories(names["columns"], names.get("notations", ()))
    return State(state.fields, arrays | {"names": to_json(names)})


def _upgrade_format_1(fields: Json, arrays: dict[str, Array], metadata: Json) -> None:
    """Write out, in place, what format 1 leaves unsaid. Its method "exact" is now "wide"."""
    is_wide = fields["form"] == "exact" or fields["multilabel"]
    if fields["settings"]["method"] == "exact" and is_wide:
        fields["settings"] = fields["settings"] | {"method": "wide"}
    labels, counts = len(from_json(arrays["labels"])), arrays["counts"].tolist()
    rows = counts[-1] if len(counts) > labels else sum(counts)
    if "familiarities" in metadata:  # the model is taken to be as it was when it was calibrated
        classes = labels - len(from_json(arrays["retired"]))
        metadata |= {"calibrated": [rows, classes, []], "untuned": True}
    if "ledger" in arrays:
        fields["ledger_bound"] = 2**32
        corrected = sum(weight for _, _, weight in metadata.get("corrections", ()))
        if len(arrays["ledger"]) - (labels + 1) + corrected < rows:
            metadata["lost_corrections"] = True


def _upgrade_small_classes(fields: Json, arrays: dict[str, Array]) -> None:
    """Drop, in place, the rows of each class of exact memory that its first rows determine."""
    tasks = {f"task.{n}.": task for n, task in enumerate(fields.get("tasks", ()))} or {"": fields}
    for prefix, task in tasks.items():
        form, saved = task["summary"].get("text", (fields["form"], task["summary"]))
        if form == ClassSums.form:
            part = {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
            numbers = tuple(range(len(part["counts"])))  # which stand in for the labels
            sums = ClassSums.from_state(State(saved, part), numbers, fields["settings"])
            # Adding a class to sums that lack it finds the fewest rows for it.
            small = sums.without_classes(numbers).add(sums).state().arrays
            arrays |= {prefix + name: array for name, array in small.items()}


def _mark_former_categories(columns: Json, notations: Any = ()) -> None:
    """Mark, in place, the columns of categories as ones that take such words as "none" for gaps."""
    if "kinds" in columns:
        columns["kinds"] = [FORMER_CATEGORY if k == "category" else k for k in columns["kinds"]]
    for kinds, _ in notations:
        kinds |= {name: FORMER_CATEGORY for name, kind in kinds.items() if kind == "category"}


def _upgrade_plain_columns(fields: Json, arrays: dict[str, Array], metadata: Json) -> None:
    """Convert, in place, exact sums of a few raw columns to the table form with values as terms."""
    state, saved = State(fields, arrays), fields["summary"]
    labels = tuple(from_json(arrays["labels"]))
    dim = whole_number("number of columns", saved["dim"], 1, MOST_PLAIN_COLUMNS)

    def integers(name: str, count: int) -> Array:
        rows, shift = state.array(name, np.uint8, count, None), saved["shifts"][name]
        expect(type(shift) is int, "a shift")
        return from_bytes(np.full(count, shift), np.full(count, rows.shape[1]), rows.ravel())

    counts = state.array("counts", int, len(labels) + 1).astype(np.int64)
    class_sums = integers("sums", len(labels) * dim).reshape(len(labels), dim)
    tally = Tally(labels, counts[:-1], class_sums, int(counts[-1]), integers("total", dim))
    products, upper = np.zeros((dim, dim), object), np.triu_indices(dim)
    products[upper] = products.T[upper] = integers("products", triangle_size(dim))
    keys = term_keys(np.arange(dim), Term.VALUE)
    counted = CategoryCounts.empty(tally)
    sums = TermSums(dim, VALUES_ONLY, keys, tally, products, products.diagonal(), counted)
    sums.check_possible()
    table = sums.in_terms(VALUES_ONLY, keys[sums.squares != 0]).state()
    del arrays["sums"], arrays["total"], arrays["products"]
    arrays |= table.arrays
    fields |= {"form": TermSums.form, "summary": table.fields}
    if metadata["prior"] == "default" and not fields["multilabel"]:
        metadata["prior"] = "tempered"
    if "familiarities" in metadata and "untuned" not in metadata:
        metadata["plain_columns"] = True


def _solve_as_before(
    tasks: Sequence[Any],
    weights: Array,
    several_labels: bool,
    device: str | None,
    earlier: Readout | None,
    tuned: bool,
) -> Readout:
    """Solve as plain columns were, and unless ``tuned`` with the fixed constants of format 1."""
    sums = pooled(tasks, weights)
    if isinstance(sums, TermSums) and sums.plan.resolution.paired >= sums.dim:
        return _plain_columns_readout(sums, several_labels, tuned)
    if type(sums) is WideSums and several_labels:
        return _untuned_labels(multilabel.LabelRegression.of_wide(sums, device))
    if type(sums) is WideSums:
        penalty = lightest_penalty(sums.diagonal().sum(), sums.tally)
        whitening = Whitening.of(sums, sums.gram(), penalty, device)
        reach, counts = whitening.centred[1].mean(), whitening.counts
        base = WIDE_BASE + WIDE_BY_REACH * np.log(reach * counts.sum())
        scores = Discriminant.of(sums, whitening, 1, 1.0, False, {})
        return _SharpenedByRow(scores, base + WIDE_BY_CLASS / np.sqrt(counts), *WIDE_SLOPES)
    if isinstance(sums, ClassFactors):
        counts, first = sums.tally.counts, _FormerGaussians.of_compact(sums)
        base = COMPACT_BASE + COMPACT_BY_SMALL_CLASSES * np.mean(1 / counts)
        return _SharpenedByRow(first, base + COMPACT_BY_CLASS / np.sqrt(counts), *COMPACT_SLOPES)
    return solve(tasks, weights, several_labels, device, earlier)


FORMER_SOLVERS = {
    "untuned": partial(_solve_as_before, tuned=False),
    "plain_columns": partial(_solve_as_before, tuned=True),
}
"""Functions like ``readouts.solve``, by the key that marks a calibration as made on them."""


def _untuned_labels(regression: multilabel.LabelRegression) -> Readout:
    """Solve for several labels at the lightest penalty, with one threshold and one sharpness."""
    ridges = multilabel.LabelRidges.of(regression, regression.lightest)
    bias = ridges.shares - LABEL_THRESHOLD - ridges.weights @ regression.mean
    return Linear(regression.features, ridges.weights, bias, LABEL_SHARPNESS)


def _plain_columns_readout(sums: TermSums, several_labels: bool, tuned: bool) -> Readout:
    """Solve a table on its values alone, by discriminant analysis or a ridge for each label."""
    keys, dim, copies = term_keys(np.arange(sums.dim), Term.VALUE), sums.dim, sums.copies
    values = sums.with_gaps_filled().in_terms(sums.plan, keys)
    tally, sizes = values.tally, values.tally.counts.astype(object)[:, None]
    origin = (tally.total / (tally.rows * UNIT)).astype(float)
    offsets = tally.sums * tally.rows - tally.total * sizes
    means = (offsets / (sizes * tally.rows * UNIT)).astype(float)
    scatter = values.products * tally.rows - np.outer(tally.total, tally.total)
    scatter = (scatter / (tally.rows * UNIT**2)).astype(float) / copies
    overall = np.where(scatter.diagonal() > 0, scatter.diagonal(), 1.0)
    tally = Tally(tally.labels, tally.counts / copies, means, round(tally.rows / copies), origin)
    if several_labels:
        scale = np.sqrt(overall)

        def divide(rows: Array, penalty: float) -> Array:
            penalised = scatter / np.outer(scale, scale) + penalty * np.eye(dim)
            return linalg.solve(penalised, rows.T, assume_a="pos").T

        features, lightest = TermFeatures(sums.plan, keys, origin, scale), 1 / tally.rows + 1e-9
        parts = np.zeros(dim), means / scale, tally, divide, lightest
        regression = multilabel.LabelRegression(features, *parts)
        return multilabel.solve(regression) if tuned else _untuned_labels(regression)

    # The covariance is shrunk towards its diagonal, so that units do not matter. A column that has
    # not varied within a class borrows from its overall variance.
    freedom, within = max(tally.rows - len(means), 0), scatter - (means.T * tally.counts) @ means
    varies, borrowed = within.diagonal() > 1e-13 * overall, overall / tally.rows / (freedom + 1)
    scale = np.sqrt(np.where(varies, within.diagonal() / max(freedom, 1), borrowed))
    prior_rows = sqrt(dim) + 1e-6 * freedom
    covariance = within / np.outer(scale, scale) + prior_rows * np.eye(dim)
    root = linalg.cholesky(covariance / (freedom + prior_rows), lower=True)
    whitener = linalg.solve_triangular(root, np.eye(dim), lower=True)
    centres, features = means / scale @ whitener.T, TermFeatures(sums.plan, keys, origin, scale)
    linear = Linear(features, centres @ whitener, -np.square(centres).sum(axis=1) / 2)
    return _WhitenedDiscriminant(linear, whitener)


@dataclass(frozen=True, eq=False)
class _FormerGaussians(Gaussians):
    """Gaussians with no shortlist, and with scatters damped where all rows together vary little."""

    gap = 1e9

    undamped: Sequence[Array] = ()
    """Each class's first whitened directions, for the run-off."""

    @classmethod
    def of_compact(cls, sums: ClassFactors) -> Self:
        classes = [stats.scatter for stats in sums.classes.values()]
        shared = SharedCovariance.of(classes, True, None)
        whitener, factor = shared.whitener(COMPACT_RIDGE), np.vstack([c.factor for c in classes])
        readout = cls.of(Rotation(sums.expansion), shared, whitener, 1, COMPACT_PULL)
        variances, axes = linalg.eigh(inner(factor.T, factor.T) / shared.freedom)
        total = variances + shared.rest + np.square(inner(shared.means, axes.T)).mean(axis=0)
        damping = inner(axes * (total / (total + COMPACT_DAMPING * total.mean())), axes)
        damped = [replace(c, factor=inner(c.factor, damping.astype(np.float32))) for c in classes]
        scales = np.sqrt(1 / (shared.distinct + COMPACT_PRIOR_ROWS), dtype=np.float32)
        own = ClassAxes(damped, whitener, readout.means, scales * COMPACT_CLASS_SHARE**0.5)
        firsts = (c.factor[:RIVAL_RANK] if len(c.factor) else c.leading() for c in classes)
        undamped = [whitener(rows) * scale for rows, scale in zip(firsts, scales, strict=True)]
        shrinkage = distance_shrinkage(shared.distinct, among=None)
        return replace(readout, own=readout.own and own, shrinkage=shrinkage, undamped=undamped)

    def _run_off(self, own: ClassAxes, z: Array, scores: Array) -> None:
        """Rescore each row's best classes in place. The row's top score stays what it was."""
        for row, rivals in enumerate(np.argsort(-scores, axis=1)[:, :RIVALS]):
            first = scores[row, rivals]
            weights = np.sqrt(RIVAL_SCATTER * softmax(RIVAL_SHARPNESS * first[None])[0])
            parts = [self.undamped[c] * weight for c, weight in zip(rivals, weights, strict=True)]
            distances = joint_distances(z[row] - self.means[rivals], np.concatenate(parts))
            joint = distances * self.shrinkage[rivals] / -self.reach
            second = first + RUN_OFF_SHARE * (joint - first)
            scores[row, rivals] = second + first.max() - second.max()


@dataclass(frozen=True, eq=False)
class _WhitenedDiscriminant(Readout):
    """A linear discriminant to which a row is familiar by its distance from the nearest class."""

    linear: Linear
    whitener: Array

    def read(self, x: Matrix, live: Array) -> Scores:
        logits, best, _ = self.linear.read(x, live)
        length = np.square(inner(self.linear.features(x), self.whitener)).sum(axis=1)
        return Scores(logits, best - length / 2)


@dataclass(frozen=True, eq=False)
class _SharpenedByRow(Readout):
    """Scores times ``exp(base[best] + top_slope top + cosine_slope cosine)``.

    ``best`` is the winning class, ``top`` its score, and ``cosine`` that of the row to its mean.
    """

    scores: Discriminant | Gaussians
    base: Array
    top_slope: float
    cosine_slope: float

    def read(self, x: Matrix, live: Array) -> Scores:
        scores, familiarity, _ = self.scores.read(x, live)
        top = scores.max(axis=1)
        cosine = familiarity - top  # in wide memory, which alone has a slope for it
        power = self.base[live[scores.argmax(axis=1)]] + self.top_slope * top
        power = np.clip(power + self.cosine_slope * cosine, *POWER_RANGE)
        return Scores(scores * np.exp(power)[:, None], familiarity)


@run_off_of.register
def _export_run_off(readout: _FormerGaussians, z: Value, scores: Value) -> Value:
    rivals = scores.best(min(RIVALS, len(readout.means)))
    first = scores.op("GatherElements", rivals, axis=1)
    weights = ((first * RIVAL_SHARPNESS).op("Softmax") * RIVAL_SCATTER).op("Sqrt")
    joint = joint_scores(readout, readout.undamped, z, rivals, weights)
    second = first + (joint - first) * RUN_OFF_SHARE
    return scores.op("ScatterElements", rivals, second + (first.max() - second.max()), axis=1)


@scores_of.register
def _export_whitened(readout: _WhitenedDiscriminant, x: Value, live: Array) -> tuple[Value, None]:
    return scores_of(readout.linear, x, live)[0], None


@scores_of.register
def _export_sharpened(readout: _SharpenedByRow, x: Value, live: Array) -> tuple[Value, None]:
    scores = scores_of(readout.scores, x, live)[0]
    best = scores.best(1)
    power = best.pick(readout.base[live]) + scores.max() * readout.top_slope
    if isinstance(wide := readout.scores, Discriminant):
        rows = features_of(wide.expansion, x)[:, : wide.expansion.linear].unit_rows()
        cosine = (rows * best.reshape(-1).pick(wide.scope.unit_means[live])).sum()
        power += cosine * readout.cosine_slope
    return scores * power.clip(*POWER_RANGE).op("Exp"), None
