"""What a model says about inputs: solving it into a predictor, and that predictor's answers."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from sumfit.data.examples import Examples, Reading
from sumfit.data.labels import label_array
from sumfit.encoders.adapted import ALIKE_BY_CHANCE, ALIKE_SHARE
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import TEXT, Kind, Where
from sumfit.encoders.texts import Languages
from sumfit.errors import SumfitError, fraction, whole_number
from sumfit.export import onnx_bytes
from sumfit.linalg import Array, Matrix, softmax
from sumfit.model.model import Model, Solved
from sumfit.model.records import Calibration
from sumfit.readouts import solve
from sumfit.readouts.base import NO_ESTIMATE, Estimate, Readout, log_prior, sharpened
from sumfit.storage.migrations import FORMER_SOLVERS
from sumfit.storage.places import PathLike, replacing
from sumfit.sums.base import Label, Targets, label_set, sum_by_label

PREDICT_ROWS = 1024
"""How many rows are embedded and scored at a time."""
PIECE_SCORES = 2**20
"""Fewer are, if that keeps the rows times the classes to this."""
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
        sums[name] = sums[name].update(*_description_rows(model), 1, model.kernel_device)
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


def _description_rows(model: Model) -> tuple[Matrix, Targets]:
    """Return each description as a prepared row, and their labels. The embeddings are kept."""
    labels, texts = zip(*sorted(model.metadata.descriptions.items()), strict=True)
    if model.description_rows[0] != (texts, model.encoder):
        x = model.embed(Examples(TEXT, list(texts), source="description"))
        object.__setattr__(model, "description_rows", ((texts, model.encoder), x))
    return model.sums.prepare(model.description_rows[1])[0], Targets.of(labels)


def class_log_prior(model: Model) -> Array:
    """Return what the prior, and the weights of the tasks, add to each class's logit."""
    counts, weights = model.class_counts.clip(1), model.weights
    if weights is None:
        return log_prior(model.prior, model.classes, counts)
    gains, logits = (
        sum_by_label(values, model.tally.labels, model.labels)[model.live]
        for values in weights.class_effects(model.learned.counts_by_task())
    )
    return log_prior(model.prior, model.classes, counts * gains.clip(1)) + logits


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
    flattery = max(found.accuracy - model.adaptation.accuracy, 0) * _exposed_share(model)
    return found._replace(accuracy=found.accuracy - flattery)


def on_present_readout(model: Model) -> Model:
    """Return the model without any calibration that ties it to a former readout."""
    calibration = model.metadata.calibration
    is_tied = calibration and calibration.former_solver
    return model.with_metadata(calibration=None) if is_tied else model


def _exposed_share(model: Model) -> float:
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
        readout = readout_of(model)
        if model.adaptation:
            readout = readout.softened(model.adaptation.lead, _exposed_share(model))
        return cls(
            readout=readout,
            classes=label_array(model.classes),
            live=model.live,
            log_prior=class_log_prior(model),
            multilabel=model.multilabel,
            calibration=model.metadata.calibration,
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
    def piece_rows(self) -> int:
        """The number of rows to embed and score at a time."""
        return min(PREDICT_ROWS, PIECE_SCORES // len(self.classes))

    def without_cache(self) -> Self:
        return replace(self, readout=self.readout.without_cache())

    def answers(self, examples: Examples) -> "Answers":
        """Embed and score inputs."""
        return self._answers(map(self.embed, examples.pieces(self.piece_rows)), examples.where)

    def embed(self, examples: Examples) -> Matrix:
        if self.takes_cells:
            examples.check_sizes()
        return examples.embed(self.encoder, self.device, self.columns, self.dim, self.takes_cells)

    def answer_vectors(self, x: Matrix, where: Where = "row {}".format) -> "Answers":
        """Score rows that are already embedded."""
        return self._answers([x], where)

    def _answers(self, pieces: Iterable[Matrix], where: Where) -> "Answers":
        """Score pieces of embedded rows. ``where`` names a row for an error."""
        parts = [self.readout.read(x, self.live) for x in pieces]
        evidence = np.concatenate([np.zeros((0, len(self.live))), *(part.logits for part in parts)])
        familiarity = np.concatenate([[], *(part.familiarity for part in parts)])
        if not np.isfinite(familiarity).all():
            place = where(int(np.isfinite(familiarity).argmin()))
            raise SumfitError(f"The numbers at {place} are too large to score. Correct them.")
        logits = sharpened(evidence, self.sharpening) if self.sharpening else evidence
        kind = MultiLabelAnswers if self.multilabel else Answers
        return kind(self, evidence, logits + self.log_prior, familiarity)

    def notes_on(self, examples: Examples) -> list[str]:
        """Return what the user should know of these inputs. They are answered all the same."""
        return list(filter(None, [examples.language_complaint(self.encoder, Languages())]))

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
        data = onnx_bytes(
            self.readout, self.dim, self.live, self.sharpening, self.log_prior, last, about
        )
        with replacing(path) as file:
            file.write(data)


@dataclass(frozen=True, eq=False)
class Answers:
    """A predictor's scores for some inputs, read as one label to each."""

    predictor: Predictor
    evidence: Array
    """The readout's logits, before any calibration or prior."""
    logits: Array
    familiarity: Array
    """Higher for inputs that are more like those learned."""

    @property
    def classes(self) -> Array:
        return self.predictor.classes

    def take(self, rows: slice) -> Self:
        parts = self.evidence[rows], self.logits[rows], self.familiarity[rows]
        return type(self)(self.predictor, *parts)

    def best(self) -> Array:
        """Return each input's likeliest label."""
        return self.classes[self.logits.argmax(axis=1)]

    def label_sets(self) -> list[set[Label]]:
        """Return each input's answer as a set of labels, whether it has one or several."""
        return list(map(label_set, self.best().tolist()))

    def leads(self) -> Array:
        """Return the logits, less the thresholds that a multi-label model gives its labels at."""
        return self.logits - self.predictor.readout.thresholds(self.predictor.live)

    def probabilities(self) -> Array:
        return softmax(self.logits)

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

    def abstains(self, lose: float) -> Array:
        """Return a mask of the inputs that seem out of scope. Raise unless it is calibrated.

        The threshold loses the share ``lose`` of the inputs that are in scope.
        """
        if self.predictor.calibration is None:
            raise SumfitError(
                f"Abstaining needs a sample of in-scope inputs, labelled or not. {_CALIBRATE}"
            )
        known = self.predictor.calibration.familiarities
        threshold = known.below(fraction("share to lose", lose))
        if threshold == -np.inf:
            raise SumfitError(
                f"A calibration sample of {known.size:,} inputs cannot resolve {lose:g}."
                f" Calibrate on {1 / lose:,.0f} or more, or accept a larger share."
            )
        return self.familiarity < threshold

    def margins(self) -> Array:
        """Return how far each answer is from changing. Labelling the smallest teaches the most."""
        chances = np.sort(np.pad(self.probabilities(), [(0, 0), (1, 0)]), axis=1)
        return chances[:, -1] - chances[:, -2]

    def records(
        self, top: int, abstain: float | None, coverage: float | None
    ) -> list[dict[str, Any]]:
        """Return the answers as plain values for JSON. One that abstains has no label."""
        skipped = np.zeros(len(self.evidence), bool) if abstain is None else self.abstains(abstain)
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
        return np.fromiter(self._ranked(self.leads() > 0), object, len(self.evidence))

    def probabilities(self) -> Array:
        return _sigmoid(self.logits)

    def confidence(self) -> Array:
        return self.probability_of(self.leads() > 0)

    def probability_of(self, chosen: Array) -> Array:
        chances = self.probabilities()
        return np.where(chosen, chances, 1 - chances).prod(axis=1)

    def sets(self, coverage: float) -> list[list[Label]]:
        raise SumfitError("A multi-label model has no prediction sets. Use its probabilities.")

    def margins(self) -> Array:
        return np.abs(np.tanh(self.leads() / 2)).min(axis=1)

    def _answer_fields(self, answer: Any, confidence: float) -> dict[str, Any]:
        return {"labels": answer}


def _sigmoid(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0, -logits))
