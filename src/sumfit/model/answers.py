"""What a model says about inputs."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from sumfit.core.arrays import Array, Matrix, softmax
from sumfit.core.graph import Graph
from sumfit.core.readout import CLEAR_LEAD, Readout, sharpened
from sumfit.core.tally import Label
from sumfit.data.examples import Examples, Reading
from sumfit.data.labels import label_array
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import Kind, Where
from sumfit.encoders.texts import Languages
from sumfit.errors import SumfitError, fraction, whole_number
from sumfit.model.annex import Calibration
from sumfit.model.model import Model
from sumfit.storage.places import PathLike, replacing

PREDICT_ROWS = 1024
"""How many rows are embedded and scored at a time."""

PIECE_SCORES = 2**20
"""Or fewer, so that there are at most this many rows times classes."""

_CALIBRATE = "Give one to calibrate first, and again after the model has changed much."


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
        return cls(
            readout=model.honest_readout(),
            classes=label_array(model.classes),
            live=model.live,
            log_prior=model.log_prior,
            multilabel=model.multilabel,
            calibration=model.annex.calibration,
            encoder=model.encoder,
            device=model.device,
            columns=model.columns,
            dim=model.dim,
            takes_cells=model.takes_cells,
        )

    @property
    def reads(self) -> Kind | None:
        return self.encoder.kind if self.encoder else None

    @property
    def reading(self) -> Reading:
        return Reading(self.reads, self.columns, is_new=False)

    @property
    def sharpening(self) -> Sequence[float] | None:
        return (self.calibration and self.calibration.sharpening) or self.readout.sharpening

    @property
    def piece_rows(self) -> int:
        return min(PREDICT_ROWS, PIECE_SCORES // len(self.classes))

    def without_cache(self) -> Self:
        return replace(self, readout=self.readout.without_cache())

    def answers(self, examples: Examples) -> "Answers":
        return self._answers(map(self.embed, examples.pieces(self.piece_rows)), examples.where)

    def embed(self, examples: Examples) -> Matrix:
        if self.takes_cells:
            examples.check_sizes()
        return examples.embed(self.encoder, self.device, self.columns, self.dim, self.takes_cells)

    def answer_vectors(self, x: Matrix, where: Where = "row {}".format) -> "Answers":
        """For rows that the model has embedded."""
        return self._answers([x], where)

    def _answers(self, pieces: Iterable[Matrix], where: Where) -> "Answers":
        parts = [self.readout.read(x, self.live) for x in pieces]
        evidence = np.concatenate([np.zeros((0, len(self.live))), *(part.logits for part in parts)])
        familiarity = np.concatenate([[], *(part.familiarity for part in parts)])
        if not np.isfinite(familiarity).all():
            place = where(int(np.isfinite(familiarity).argmin()))
            raise SumfitError(f"The numbers at {place} are too large to score. Correct them.")
        logits = sharpened(evidence, self.sharpening) if self.sharpening else evidence
        return Answers(self, evidence, logits + self.log_prior, familiarity)

    def notes_on(self, examples: Examples) -> list[str]:
        """What the user should know of these inputs. They are answered all the same."""
        return list(filter(None, [examples.language_complaint(self.encoder, Languages())]))

    def export(self, path: PathLike) -> None:
        """Write what ``answers`` does to embeddings as an ONNX graph."""
        if Path(path).suffix != ".onnx":  # which also keeps it from replacing a model
            raise SumfitError(f"Cannot export to {path}. Name a file ending in .onnx.")
        graph = Graph()
        logits = self.readout.export(
            graph.input("embeddings", np.float32, "rows", self.dim), self.live
        )
        if (powers := self.sharpening) and len(self.live) > 1:
            lead = logits.op("GatherElements", logits.best(2), axis=1) @ [[1], [-1]]
            logits *= ((lead / CLEAR_LEAD).op("Tanh") * (powers[1] - powers[0]) + powers[0]).op(
                "Exp"
            )
        chances = (logits + self.log_prior).op("Sigmoid" if self.multilabel else "Softmax")
        about = {
            "classes": json.dumps(self.classes.tolist()),
            "encoder": json.dumps(self.encoder and self.encoder.name),
            "features": json.dumps(self.columns.get("features")),
        }
        if self.multilabel:
            least = np.exp(-np.logaddexp(0, -self.readout.thresholds(self.live)))
            about["thresholds"] = json.dumps(least.tolist())
        with replacing(path) as file:
            file.write(
                graph.serialise([chances.output("probabilities", "rows", len(self.live))], **about)
            )


@dataclass(frozen=True, eq=False)
class Answers:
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
        """Each input's label or, in a multi-label model, its list of labels."""
        if not self.predictor.multilabel:
            return self.classes[self.logits.argmax(axis=1)]
        return np.fromiter(self._ranked(self.leads() > 0), object, len(self.evidence))

    def leads(self) -> Array:
        """The logits, less the thresholds that a multi-label model gives its labels at."""
        return self.logits - self.predictor.readout.thresholds(self.predictor.live)

    def probabilities(self) -> Array:
        if self.predictor.multilabel:
            return np.exp(-np.logaddexp(0, -self.logits))
        return softmax(self.logits)

    def confidence(self) -> Array:
        """The probability that each answer is right, in all its labels."""
        chances = self.probabilities()
        if self.predictor.multilabel:
            return np.where(self.leads() > 0, chances, 1 - chances).prod(axis=1)
        return chances.max(axis=1)

    def top(self, k: int) -> list[list[tuple[Label, float]]]:
        """Each input's ``k`` likeliest labels with their probabilities, best first."""
        k = whole_number("number of top labels", k, 1, 2**31)
        if k == 1:
            order = self.logits.argmax(axis=1)[:, None]
        else:
            order = np.argsort(-self.logits, axis=1, kind="stable")[:, :k]
        chances = np.take_along_axis(self.probabilities(), order, axis=1)
        rows = zip(self.classes[order].tolist(), chances.tolist(), strict=True)
        return [list(zip(labels, row, strict=True)) for labels, row in rows]

    def sets(self, coverage: float) -> list[list[Label]]:
        """Split conformal prediction sets.

        They always hold the likeliest label, and any class that came after the calibration: the
        sample says nothing of how often such a class is missed.
        """
        if self.predictor.multilabel:
            raise SumfitError("A multi-label model has no prediction sets. Use its probabilities.")
        known = self.predictor.calibration
        if known is None or known.truths is None:
            raise SumfitError(f"Prediction sets need a labelled sample. {_CALIBRATE}")
        chances = self.probabilities()
        least = np.minimum(
            known.truths.below(1 - fraction("coverage", coverage)), chances.max(axis=1)
        )
        chosen = chances >= least[:, None]
        chosen[:, known.newer_positions] = True
        return self._ranked(chosen)

    def abstains(self, lose: float) -> Array:
        """Which inputs are less familiar than all but this share of in-scope input."""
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
        """How far each answer is from changing. Labelling the smallest teaches the most."""
        if self.predictor.multilabel:
            return np.abs(np.tanh(self.leads() / 2)).min(axis=1)
        chances = np.sort(np.pad(self.probabilities(), [(0, 0), (1, 0)]), axis=1)
        return chances[:, -1] - chances[:, -2]

    def records(
        self, top: int, abstain: float | None, coverage: float | None
    ) -> list[dict[str, Any]]:
        """Plain values for JSON. An input that is abstained on has no label."""
        skipped = np.zeros(len(self.evidence), bool) if abstain is None else self.abstains(abstain)
        sets = None if coverage is None else self.sets(coverage)
        records = []
        for row, (best, ranked) in enumerate(zip(self.best().tolist(), self.top(top), strict=True)):
            answer = None if skipped[row] else best
            record = (
                {"labels": answer}
                if self.predictor.multilabel
                else {"label": answer, "confidence": ranked[0][1]}
            )
            record["top"] = [{"label": label, "confidence": chance} for label, chance in ranked]
            record["out_of_scope"] = -float(self.familiarity[row])
            records.append(record if sets is None else record | {"set": sets[row]})
        return records

    def _ranked(self, chosen: Array) -> list[list[Label]]:
        classes, orders = self.classes, np.argsort(-self.logits, axis=1, kind="stable")
        return [
            classes[order[own[order]]].tolist() for order, own in zip(orders, chosen, strict=True)
        ]
