"""What a model says: solving it into a predictor, and that predictor's answers."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy.special import ndtri

from sumfit.data import Examples, Reading
from sumfit.data.labels import label_array
from sumfit.encoders.adapted import ALIKE_BY_CHANCE, ALIKE_SHARE
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import TEXT, Kind, Where
from sumfit.encoders.texts import Languages
from sumfit.errors import SumfitError, fraction, whole_number
from sumfit.export import onnx_bytes
from sumfit.linalg import Array, Matrix, softmax
from sumfit.model.ledger import SHORT
from sumfit.model.model import Described, Model, Solved
from sumfit.model.records import Calibration, ErrorCounts, fewest_rows
from sumfit.model.tasks import RULED_OUT
from sumfit.readouts import solve
from sumfit.readouts.base import NO_ESTIMATE, Estimate, Readout, Scores, log_prior, sharpened, trust
from sumfit.storage.migrations import FORMER_SOLVERS
from sumfit.storage.places import PathLike, replacing
from sumfit.sums.base import Label, Sums, label_set, sum_by_label
from sumfit.sums.expansion import Expansion

PREDICT_ROWS = 1024
"""How many rows are embedded and scored at a time."""
PIECE_SCORES = 2**20
"""Fewer are, if that keeps the rows times the classes to this."""
STRANGE_INPUTS, STRANGE_SHARE = 5, 0.9
"""So many strangers among the inputs, and such a share of them, are worth a remark."""
_CALIBRATE = "Give one to calibrate first, and again after the model has changed much."


def readout_of(model: Model) -> Readout:
    """Return the readout, which is solved once and kept. Raise if the model has no classes."""
    if not model.classes:
        raise SumfitError("This model has no classes to predict. Give it labelled rows first.")
    if model.has_readout and model.solved:
        return model.solved.readout
    sums = {name: task.sums for name, task in model.learned.tasks.items()}
    if model.metadata.descriptions:
        name = model.heaviest_task
        sums[name] = _with_descriptions(model, sums[name])
    # By name, so that not even rounding depends on the order in which the tasks came.
    names, order = list(sums), np.argsort(list(map(str, sums)))
    weights = model.weights.for_solving() if model.weights else np.ones(len(order))
    calibration = model.metadata.calibration
    earlier = model.solved.readout if model.solved else None
    solver: Any = FORMER_SOLVERS.get((calibration and calibration.former_solver) or "", solve)
    try:
        tasks = [sums[names[n]] for n in order]
        readout = solver(tasks, weights[order], model.multilabel, model.kernel_device, earlier)
    except np.linalg.LinAlgError:
        raise SumfitError(
            "The model's sums cannot be solved, as happens when rows that were never learned "
            "are forgotten by force. Learn those rows back, or restore the model."
        ) from None
    object.__setattr__(model, "solved", Solved(model.readout_source, readout))
    return readout


def _with_descriptions(model: Model, sums: Sums) -> Sums:
    """Return the sums with each description as one more row. The model keeps what saves work."""
    labels, texts = zip(*sorted(model.metadata.descriptions.items()), strict=True)
    known = model.described
    if known is None or known.source != (labels, texts, model.encoder, sums.form):
        x = model.embed(Examples(TEXT, list(texts), source="description"))
        known = Described((labels, texts, model.encoder, sums.form), x, {})
        object.__setattr__(model, "described", known)
    return sums.with_extra_rows(known.embeddings, labels, model.kernel_device, known.cache)


def class_log_prior(model: Model) -> Array:
    """Return what the prior, and the weights of the tasks, add to each class's logit."""
    sizes, logits = class_sizes(model)
    return log_prior(model.prior, model.classes, sizes) + logits


def class_sizes(model: Model) -> tuple[Array, Array]:
    """Return each class's rows as a prior counts them, and what its tasks add to its logit."""
    counts, weights = model.class_counts.clip(1), model.weights
    if weights is None:
        return counts, np.zeros(len(counts))
    gains, logits = (
        sum_by_label(values, model.tally.labels, model.labels)[model.live]
        for values in weights.class_effects(model.learned.counts_by_task())
    )
    return counts * gains.clip(1), logits


def estimate(model: Model) -> Estimate:
    """Return the accuracy to expect on new rows like those learned, from the sums alone."""
    if not model.classes:
        return Estimate(None, "it has no classes")
    if model.settings.is_private:
        return Estimate(None, "a private model keeps too little of how rows vary")
    if model.multilabel or not model.settings.takes_tables:  # which spares a paper's head a solve
        return Estimate(None, NO_ESTIMATE)
    prior = np.full(len(model.labels), -np.inf)  # so that a retired label is never the answer
    prior[model.live] = class_log_prior(model)
    found = readout_of(on_present_readout(model)).estimate(prior)
    if found.accuracy is None or not model.adaptation:
        return found
    flattery = max(found.accuracy - model.adaptation.accuracy, 0) * exposed_share(model)
    return found._replace(accuracy=found.accuracy - flattery)


def on_present_readout(model: Model) -> Model:
    """Return the model without any calibration that ties it to a former readout."""
    calibration = model.metadata.calibration
    is_tied = calibration and calibration.former_solver
    return model.with_metadata(calibration=None) if is_tied else model


def exposed_share(model: Model) -> float:
    """Return the share of the rows like those the encoder was adapted on. For a release, 1."""
    if model.settings.is_private:  # a release does not know, and assumes the worst
        return 1.0
    tasks, weights = model.learned.tasks.values(), np.array([*model.row_weights.values()])
    entries = weights @ [max(task.sums.tally.counts.sum(), task.rows) for task in tasks]
    counts = [(task.ledger.trained, task.ledger.exposed.total()) for task in tasks]
    trained, exposed = weights @ counts / max(entries, 1e-300)
    alike = (exposed - ALIKE_BY_CHANCE) / (ALIKE_SHARE - ALIKE_BY_CHANCE)
    return float(min(max(trained, alike), 1))


@dataclass(frozen=True, eq=False)
class Predictor:
    """All of a model that predicting needs, which leaves out the sums."""

    readout: Readout
    classes: Array
    live: Array
    log_prior: Array
    multilabel: bool
    calibration: Calibration | None
    typicality_scale: Sequence[float] | None
    """The mean and the deviation of in-scope inputs' typicality, if those are known."""
    corrected: tuple[Expansion, Array] | None
    """The features that fingerprint an embedding, and the fingerprints of the corrected inputs."""
    encoder: Encoder | None
    device: str | None
    columns: Mapping[str, Any]
    dim: int
    takes_cells: bool

    @classmethod
    def of(cls, model: Model) -> Self:
        """Solve a model, once. It is made less sure where an adapted encoder has flattered it."""
        if "predictor" not in vars(model):
            vars(model)["predictor"] = cls._of(model)
        return vars(model)["predictor"]

    @classmethod
    def _of(cls, model: Model) -> Self:
        readout, calibration, flattered = readout_of(model), model.metadata.calibration, 0.0
        if model.adaptation:
            flattered = exposed_share(model)
            readout = readout.softened(model.adaptation.lead, flattered)
        standard = None if flattered else (0, 1)  # rows that trained an encoder lie too close
        prints = np.array([each.fingerprint % SHORT for each in model.metadata.corrections])
        features = getattr(model.sums, "expansion", None)
        return cls(
            readout=readout,
            classes=label_array(model.classes),
            live=model.live,
            log_prior=class_log_prior(model),
            multilabel=model.multilabel,
            calibration=calibration,
            typicality_scale=calibration.typicality if calibration else standard,
            corrected=(features, prints) if len(prints) and type(features) is Expansion else None,
            encoder=model.encoder,
            device=model.device,
            columns=model.columns,
            dim=model.dim,
            takes_cells=model.takes_cells,
        )

    @property
    def reads(self) -> Kind | None:
        """The kind of input that the encoder takes, if there is one."""
        return self.encoder.kind if self.encoder else None

    @property
    def reading(self) -> Reading:
        """What a front end must know to read inputs for it."""
        return Reading(self.reads, self.columns, is_new=False)

    @property
    def sharpening(self) -> Sequence[float] | None:
        """The powers for ``sharpened``: the calibration's, or else the readout's."""
        return (self.calibration and self.calibration.sharpening) or self.readout.sharpening

    @property
    def added_prior(self) -> Array:
        """What is added to the sharpened logits."""
        is_calibrated = self.calibration and self.calibration.sharpening
        return self.log_prior * (1 if is_calibrated else self.readout.prior_share)

    @property
    def even_odds(self) -> Array:
        """Equal probabilities for all the classes that the tasks' weights have not ruled out."""
        is_possible = self.log_prior > 0.75 * RULED_OUT
        return is_possible / is_possible.sum()

    @property
    def piece_rows(self) -> int:
        """The number of rows to embed and score at a time."""
        return min(PREDICT_ROWS, PIECE_SCORES // len(self.classes))

    def without_cache(self) -> Self:
        return replace(self, readout=self.readout.without_cache())

    def answers(self, examples: Examples) -> "Answers":
        """Embed and score inputs."""
        pieces = map(self.embed, examples.pieces(self.piece_rows))
        return self.answers_from(map(self.scores, pieces), examples.where)

    def embed(self, examples: Examples) -> Matrix:
        if self.takes_cells:
            examples.check_sizes()
        return examples.embed(self.encoder, self.device, self.columns, self.dim, self.takes_cells)

    def answer_vectors(self, x: Matrix, where: Where = "row {}".format) -> "Answers":
        """Score rows that are already embedded."""
        return self.answers_from([self.scores(x)], where)

    def scores(self, x: Matrix) -> Scores:
        """Return the readout's scores. An input that was corrected is typical, however odd."""
        scores = self.readout.read(x, self.live)
        if self.corrected and scores.typicality is not None:
            features, prints = self.corrected
            scores.typicality[np.isin(features.prepare(x)[1] % SHORT, prints)] = 0
        return scores

    def answers_from(self, pieces: Iterable[Scores], where: Where = "row {}".format) -> "Answers":
        """Adjust the readout's scores for some pieces of rows. ``where`` names a row at fault."""
        logits, familiarity, typicality = [np.zeros((0, len(self.live)))], [np.zeros(0)], []
        for piece in pieces:
            if not np.isfinite(piece.familiarity).all():
                place = where(sum(map(len, logits)) + int(np.isfinite(piece.familiarity).argmin()))
                raise SumfitError(f"The numbers at {place} are too large to score. Correct them.")
            evidence = sharpened(piece.logits, self.sharpening) if self.sharpening else piece.logits
            logits.append(evidence + self.added_prior)
            familiarity.append(piece.familiarity)
            if piece.typicality is not None and self.typicality_scale:
                centre, spread = self.typicality_scale
                among_likely = (softmax(logits[-1]) * piece.typicality).sum(axis=1)
                typicality.append((among_likely - centre) / spread)
        kind = MultiLabelAnswers if self.multilabel else Answers
        known = np.concatenate(typicality) if typicality else None
        return kind(self, np.concatenate(logits), np.concatenate(familiarity), known)

    def notes_on(self, examples: Examples, precision: float | None = None) -> list[str]:
        """Return what the user should know of these inputs, and of the precision asked for."""
        notes = list(filter(None, [examples.language_complaint(self.encoder, Languages())]))
        if precision is not None and self.most_doubt(precision) < 0:
            counts = self._error_counts(precision)
            needed = counts.rows_needed(precision)
            remedy = f"calibrate on about {needed:,} rows" if needed else "learn more rows"
            notes.append(
                f"No input is answered, since the calibration's {counts.size:,} rows do not show a "
                f"precision of {precision:g}. Ask for less, or {remedy}."
            )
        return notes

    def most_doubt(self, precision: float) -> float:
        """Return one less the confidence that this precision needs, or -1 if none is enough."""
        return self._error_counts(precision).most_doubt(precision)

    def _error_counts(self, precision: float) -> ErrorCounts:
        """Return the calibration's errors. Raise if it has too few rows to show this precision."""
        counts = self.calibration and self.calibration.errors
        needed = fewest_rows(fraction("precision", precision))
        if not counts or counts.size < needed:
            raise SumfitError(
                f"A precision of {precision:g} needs a labelled sample of at least {needed:,} "
                f"rows, and usually of about {10 * needed:,}. "
                + (f"Calibrate on more than {counts.size:,}." if counts else _CALIBRATE)
            )
        return counts

    def export(self, path: PathLike) -> None:
        """Write what ``answers`` does to embeddings as an ONNX graph."""
        if Path(path).suffix != ".onnx":  # which also keeps it from replacing a model
            raise SumfitError(f"Cannot export to {path}. Name a file ending in .onnx.")
        about = {
            "classes": json.dumps(self.classes.tolist()),
            "encoder": json.dumps(self.encoder and self.encoder.name),
            "features": json.dumps(self.columns.get("features")),
        }
        if self.multilabel:
            least = _sigmoid(self.readout.thresholds(self.live))
            about["thresholds"] = json.dumps(least.tolist())
        last = "Sigmoid" if self.multilabel else "Softmax"
        adjustments = self.sharpening, self.added_prior, self.typicality_scale, self.even_odds
        data = onnx_bytes(self.readout, self.dim, self.live, *adjustments, last, about)
        with replacing(path) as file:
            file.write(data)


@dataclass(frozen=True, eq=False)
class Answers:
    """A predictor's scores for some inputs, read as one label to each."""

    predictor: Predictor
    logits: Array
    familiarity: Array
    """Higher for inputs that are more like those learned."""
    typicality: Array | None
    """A standard score among the rows of each input's likely classes, if the sums can tell."""

    @property
    def classes(self) -> Array:
        return self.predictor.classes

    def take(self, rows: slice) -> Self:
        typicality = None if self.typicality is None else self.typicality[rows]
        return type(self)(self.predictor, self.logits[rows], self.familiarity[rows], typicality)

    def best(self) -> Array:
        """Return each input's likeliest label."""
        return self.classes[self.logits.argmax(axis=1)]

    def label_sets(self) -> list[set[Label]]:
        """Return each input's answer as a set of labels, whether it has one or several."""
        return list(map(label_set, self.best().tolist()))

    def are_right(self, labels: Sequence[Any]) -> Array:
        """Return whether each answer is the given label, or just the given labels."""
        pairs = zip(map(label_set, labels), self.label_sets(), strict=True)
        return np.array([truth == answer for truth, answer in pairs], bool)

    def trust(self) -> Array:
        """Return the share of its probabilities that each input keeps, for being typical."""
        return np.ones(len(self.logits)) if self.typicality is None else trust(self.typicality)

    def notes_on_vectors(self) -> list[str]:
        """Return a remark if embeddings are so strange that another encoder may have made them."""
        strange = np.count_nonzero(self.trust() < 0.5)
        if strange < max(STRANGE_INPUTS, STRANGE_SHARE * len(self.logits)):
            return []
        return [
            f"{strange:,} of these {len(self.logits):,} vectors are unlike every class. Check that "
            "they are by the encoder that made those learned."
        ]

    def decisions(self) -> Array:
        """Return the logits of the probabilities. Two classes share one, as in scikit-learn."""
        logits, is_evened = self.logits.copy(), self.trust() < 1
        logits[is_evened] = np.log(self.probabilities()[is_evened] + 1e-300)
        return logits[:, 1] - logits[:, 0] if len(self.classes) == 2 else logits

    def probabilities(self) -> Array:
        """Return them by input and class. They even out for an input that is unlike every class."""
        kept = self.trust()[:, None]
        return softmax(self.logits) * kept + (1 - kept) * self.predictor.even_odds

    def confidence(self) -> Array:
        """Return the probability that each answer is right, in all its labels."""
        return self.probabilities().max(axis=1)

    def probability_of(self, chosen: Array) -> Array:
        """Return each input's probability of having just the labels that a Boolean mask marks."""
        return (self.probabilities() * chosen).sum(axis=1)

    def top(self, k: int) -> list[list[tuple[Label, float]]]:
        """Return each input's ``k`` likeliest labels with their probabilities, best first."""
        k = whole_number("number of top labels", k, 1, 2**31)
        if k == 1:
            order = self.logits.argmax(axis=1)[:, None]
        else:
            order = np.argsort(-self.logits, axis=1, kind="stable")[:, :k]
        chances = np.take_along_axis(self.probabilities(), order, axis=1)
        rows = zip(self.classes[order].tolist(), chances.tolist(), strict=True)
        return [list(zip(labels, row, strict=True)) for labels, row in rows]

    def sets(self, coverage: float) -> list[list[Label]]:
        """Return split conformal prediction sets. Raise unless it is calibrated with labels.

        The share ``coverage`` of them hold the true label. All hold the likeliest, and any class
        that came after the calibration, since the sample says nothing of how often that is missed.
        """
        known = self.predictor.calibration
        if known is None or known.truths is None:
            raise SumfitError(f"Prediction sets need a labelled sample. {_CALIBRATE}")
        chances = self.probabilities()
        least = known.truths.below(1 - fraction("coverage", coverage))
        least = np.minimum(least, chances.max(axis=1))
        chosen = chances >= least[:, None]
        chosen[:, known.newer_positions] = True
        return self._ranked(chosen)

    def withheld(self, abstain: float | None, precision: float | None) -> Array:
        """Return a mask of the inputs that get no answer, under either limit that is given."""
        mask = np.zeros(len(self.logits), bool)
        if len(mask) and abstain is not None:
            mask |= self.out_of_scope(fraction("share to lose", abstain))
        if precision is not None:
            mask |= 1 - self.confidence() > self.predictor.most_doubt(precision)
            # The sample says nothing of the classes that came after it.
            newer = self.predictor.calibration.newer if self.predictor.calibration else frozenset()
            mask |= np.array([bool(newer & labels) for labels in self.label_sets()], bool)
        return mask

    def out_of_scope(self, lose: float) -> Array:
        """Return a mask of the inputs that seem out of scope, and of this share of those in scope.

        It goes by the calibration or else by the sums, and raises if neither can tell.
        """
        if self.predictor.calibration is None:
            if self.typicality is None:
                raise SumfitError(
                    "To abstain, this model needs a sample of in-scope inputs, labelled or "
                    f"not. {_CALIBRATE}"
                )
            return self.typicality < ndtri(lose)
        known = self.predictor.calibration.familiarities
        threshold = known.below(lose)
        if threshold == -np.inf:
            raise SumfitError(
                f"A calibration sample of {known.size:,} inputs cannot resolve {lose:g}."
                f" Calibrate on {1 / lose:,.0f} or more, or accept a larger share."
            )
        return self.familiarity < threshold

    def margins(self) -> Array:
        """Return how far each answer is from changing. Labelling the smallest teaches the most."""
        chances = np.sort(np.pad(softmax(self.logits), [(0, 0), (1, 0)]), axis=1)
        return chances[:, -1] - chances[:, -2]

    def records(
        self,
        top: int = 1,
        abstain: float | None = None,
        coverage: float | None = None,
        precision: float | None = None,
    ) -> list[dict[str, Any]]:
        """Return the answers as plain values for JSON. One that is withheld has no label."""
        skipped = self.withheld(abstain, precision)
        sets = None if coverage is None else self.sets(coverage)
        records = []
        for row, (best, ranked) in enumerate(zip(self.best().tolist(), self.top(top), strict=True)):
            record = self._answer_fields(None if skipped[row] else best, ranked[0][1])
            record["top"] = [{"label": label, "confidence": chance} for label, chance in ranked]
            record["out_of_scope"] = -float(self.familiarity[row])
            records.append(record if sets is None else record | {"set": sets[row]})
        return records

    def _answer_fields(self, answer: Any, confidence: float) -> dict[str, Any]:
        """Return the first fields of one input's record."""
        return {"label": answer, "confidence": confidence}

    def _ranked(self, chosen: Array) -> list[list[Label]]:
        """Return the labels that a Boolean mask marks for each input, the likeliest first."""
        orders = np.argsort(-self.logits, axis=1, kind="stable")
        rows = zip(orders, chosen, strict=True)
        return [self.classes[order[mask[order]]].tolist() for order, mask in rows]


class MultiLabelAnswers(Answers):
    """The answers of a model whose rows may each have several labels, or none."""

    def best(self) -> Array:
        """Return each input's labels that pass their thresholds, the likeliest first."""
        return np.fromiter(self._ranked(self.decisions() > 0), object, len(self.logits))

    def decisions(self) -> Array:
        """Return the logits, less the thresholds that the labels are given at."""
        return self.logits - self.predictor.readout.thresholds(self.predictor.live)

    def probabilities(self) -> Array:
        return _sigmoid(self.logits)

    def confidence(self) -> Array:
        return self.probability_of(self.decisions() > 0)

    def probability_of(self, chosen: Array) -> Array:
        chances = self.probabilities()
        return np.where(chosen, chances, 1 - chances).prod(axis=1)

    def sets(self, coverage: float) -> list[list[Label]]:
        raise SumfitError("A multi-label model has no prediction sets. Use its probabilities.")

    def margins(self) -> Array:
        return np.abs(np.tanh(self.decisions() / 2)).min(axis=1)

    def _answer_fields(self, answer: Any, confidence: float) -> dict[str, Any]:
        return {"labels": answer}


def _sigmoid(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0, -logits))
