"""The figures of a task stream."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.budget import format_size
from sumfit.plaintext import aligned
from sumfit.storage.places import PathLike

FIGURES = ("final_accuracy", "average_incremental_accuracy", "forgetting", "state_bytes", "seconds")


@dataclass(frozen=True, eq=False)
class Run:
    """``matrix[i, j]`` is the accuracy on task j after learning task i, and NaN for j > i."""

    matrix: Array
    test_rows: Array
    state_bytes: int
    seconds: float

    @property
    def curve(self) -> Array:
        """After each task, the accuracy on the test rows of all tasks so far."""
        return np.nansum(self.matrix * self.test_rows, axis=1) / np.cumsum(self.test_rows)

    @property
    def final_accuracy(self) -> float:
        return float(self.curve[-1])

    @property
    def average_incremental_accuracy(self) -> float:
        return float(self.curve.mean())

    @property
    def forgetting(self) -> float:
        """A task's best earlier accuracy less its final one, averaged over all but the last."""
        if len(self.matrix) == 1:
            return 0.0
        return float((np.nanmax(self.matrix[:-1, :-1], axis=0) - self.matrix[-1, :-1]).mean())

    def to_dict(self) -> dict[str, Any]:
        rows = [row[: task + 1].tolist() for task, row in enumerate(self.matrix)]
        figures = {name: getattr(self, name) for name in FIGURES}
        return figures | {"accuracy_matrix": rows, "curve": self.curve.tolist()}


@dataclass(frozen=True, eq=False)
class StreamResult:
    """For each method a run for each seed, and for each seed what each task held."""

    runs: dict[str, list[Run]]
    tasks: list[list[list[Any]]]

    def to_dict(self) -> dict[str, Any]:
        """Each method's means over seeds, their deviations under ``std``, and its ``runs``."""
        methods = {}
        for title, runs in self.runs.items():
            values = {name: [getattr(run, name) for run in runs] for name in FIGURES}
            methods[title] = {
                **{name: float(np.mean(each)) for name, each in values.items()},
                "std": {name: float(np.std(each)) for name, each in values.items()},
                "runs": [run.to_dict() for run in runs],
            }
        return {"methods": methods, "tasks": self.tasks}

    def matrix(self, method: str) -> Array:
        """The method's accuracy matrix, averaged over seeds."""
        return np.mean([run.matrix for run in self.runs[method]], axis=0)

    def table(self) -> str:
        rows = [
            [
                title,
                *(f"{100 * means[n]:.1f} ± {100 * means['std'][n]:.1f}" for n in FIGURES[:3]),
                format_size(means["state_bytes"]),
                f"{means['seconds']:.2f} s",
            ]
            for title, means in self.to_dict()["methods"].items()
        ]
        return aligned(["method", "final %", "average %", "forgetting", "state", "time"], rows)

    def plot(self, path: PathLike) -> None:
        """Draw the accuracy curves and matrices to an image file."""
        from sumfit.evaluation.plots import stream_plot

        stream_plot(
            {title: [run.curve for run in runs] for title, runs in self.runs.items()},
            self.matrix,
            path,
        )

    def __str__(self) -> str:
        return self.table()
