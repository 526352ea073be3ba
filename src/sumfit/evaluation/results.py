"""What a study found, and its tables for a terminal, a spreadsheet or a paper.

With T tasks, ``A[i, j]`` is the accuracy or the loss on task j after learning task i, of shape
(T, T), and ``n[j]`` is the number of task j's test rows. Then::

    curve[i]   = sum(n[j] A[i, j] for j <= i) / sum(n[j] for j <= i)
    forgetting = mean(max(A[i, j] for j <= i < last) - A[last, j] for j < last)

A loss forgets by rising from its least. If all tasks share their test rows, A has one column.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from io import StringIO
from math import floor, log10
from pathlib import Path
from typing import Any

import numpy as np

from sumfit.display import printable, table
from sumfit.errors import SumfitError, format_size, listed, quoted
from sumfit.linalg import Array
from sumfit.storage.places import PathLike, replacing
from sumfit.writing import write_csv

ACCURACY, LOG_LOSS, SQUARED_ERROR = MEASURES = ("accuracy", "log-loss", "squared-error")
STYLES = {".csv": "csv", ".md": "markdown", ".tex": "latex", ".json": "json"}
"""The style in which results are saved, by the file's suffix."""
_ACCURACY_TITLES = {
    "final_accuracy": "final %",
    "balanced_accuracy": "balanced %",
    "average_incremental_accuracy": "average %",
    "forgetting": "forgetting",
}
_LOSS_TITLES = {
    "final_loss": "final loss",
    "average_incremental_loss": "average loss",
    "forgetting": "forgetting",
}


@dataclass(frozen=True, eq=False)
class Run:
    """One method's figures for one seed. ``matrix`` is A, and is NaN where nothing was tested."""

    matrix: Array
    test_rows: Array
    state_bytes: int | None
    seconds: float
    balanced_accuracy: float | None = None
    """The mean over the classes of their final accuracy. None if the matrix holds losses."""

    @property
    def is_loss(self) -> bool:
        return self.balanced_accuracy is None

    @property
    def curve(self) -> Array:
        """After each task, the accuracy or the loss on all the rows that were tested."""
        tested = ~np.isnan(self.matrix) @ self.test_rows
        return np.nansum(self.matrix * self.test_rows, axis=1) / tested

    @property
    def final_accuracy(self) -> float:
        """The figure on all the test rows after the last task."""
        return float(self.curve[-1])

    @property
    def average_incremental_accuracy(self) -> float:
        """The mean, over the tasks, of the figure on all tasks so far."""
        return float(self.curve.mean())

    final_loss, average_incremental_loss = final_accuracy, average_incremental_accuracy

    @property
    def forgetting(self) -> float:
        """The earlier tasks' mean decline from their best, or 0 if there are none."""
        if len(self.matrix) == 1:
            return 0.0
        merit = (-self.matrix if self.is_loss else self.matrix)[:, ~np.isnan(self.matrix[-2])]
        return float((np.nanmax(merit[:-1], axis=0) - merit[-1]).mean())

    def figures(self) -> dict[str, Any]:
        """Return its single numbers by name."""
        names = [*(_LOSS_TITLES if self.is_loss else _ACCURACY_TITLES), "state_bytes", "seconds"]
        return {name: getattr(self, name) for name in names}

    def to_dict(self) -> dict[str, Any]:
        """Return the figures, the matrix and the curve, ready for JSON."""
        rows = [row[~np.isnan(row)].tolist() for row in self.matrix]
        matrix = "loss_matrix" if self.is_loss else "accuracy_matrix"
        return self.figures() | {matrix: rows, "curve": self.curve.tolist()}


@dataclass(frozen=True, eq=False)
class StreamResult:
    """What a study found: each method's run for each seed, and what each seed's tasks held."""

    runs: dict[str, list[Run]]
    tasks: list[list[list[Any]]]
    adaptations: list[dict[str, Any]]
    """If the encoder was adapted, what ``sumfit.adapt`` reported for each first task."""
    setup: dict[str, Any]
    """What it takes to repeat the study: the ``version``, ``encoder``, ``seeds`` and the rest."""
    budgets: dict[str, int | None]
    failures: dict[str, str]
    """Why each method that has no runs failed."""

    def to_dict(self) -> dict[str, Any]:
        """Return the setup, and each method's means, sample deviations (``std``) and ``runs``."""
        methods = {}
        for title, runs in self.runs.items():
            values = {name: [run.figures()[name] for run in runs] for name in runs[0].figures()}
            known = {name: each for name, each in values.items() if None not in each}
            spread = {n: float(np.std(v, ddof=1)) for n, v in known.items() if len(runs) > 1}
            methods[title] = {
                **dict.fromkeys(values),
                **{name: float(np.mean(each)) for name, each in known.items()},
                "budget": self.budgets.get(title),
                "std": dict.fromkeys(values) | spread,
                "runs": [run.to_dict() for run in runs],
            }
        found = {"methods": methods, "tasks": self.tasks, "adaptations": self.adaptations}
        return self.setup | found | {"failures": self.failures}

    def matrix(self, method: str) -> Array:
        """Return the method's matrix of accuracies or losses, averaged over seeds."""
        return np.mean([run.matrix for run in self.runs[method]], axis=0)

    def table(self, style: str = "text") -> str:
        """Return the figures as ``text``, ``markdown`` or ``latex``, or each run's as ``csv``."""
        if style == "csv":
            write_csv(self._every_run(), text := StringIO())
            return text.getvalue().rstrip("\n")
        if style not in _LAYOUTS:
            raise SumfitError(
                f"There is no style {quoted(style)}. Use {listed([*_LAYOUTS, 'csv'])}."
            )
        header, *rows = self._summary()
        return "\n".join(_LAYOUTS[style](header, rows))

    def save(self, path: PathLike) -> None:
        """Write the results to a ``.csv``, ``.md``, ``.tex`` or ``.json`` file."""
        if not (style := STYLES.get(Path(path).suffix.lower())):
            raise SumfitError(f"Cannot write results to {path}. Name a file in {listed(STYLES)}.")
        text = json.dumps(self.to_dict()) if style == "json" else self.table(style)
        with replacing(Path(path)) as file:
            file.write(f"{text}\n".encode())

    def plot(self, path: PathLike) -> None:
        """Draw the curves and the matrices to an image file."""
        from sumfit.evaluation.plots import stream_plot

        curves = {title: [run.curve for run in runs] for title, runs in self.runs.items()}
        stream_plot(curves, self.matrix, self.setup["measure"], path)

    def __str__(self) -> str:
        return self.table()

    def _summary(self) -> Iterator[list[str]]:
        """Yield the header, and then the cells of each method."""
        is_loss = self.setup["measure"] != ACCURACY
        titles = _LOSS_TITLES if is_loss else _ACCURACY_TITLES
        yield ["method", *titles.values(), "state", "time"]
        for title, means in self.to_dict()["methods"].items():
            cells = (_with_deviation(means[n], means["std"][n], is_loss) for n in titles)
            size, budget = means["state_bytes"], means["budget"]
            state = "unknown" if size is None else format_size(size)
            over = ", over budget" if size and budget and size > budget else ""
            yield [title, *cells, state + over, f"{means['seconds']:.2f} s"]

    def _every_run(self) -> Iterator[list[Any]]:
        """Yield the header, and then the figures of each method for each seed."""
        yield ["method", "budget", "seed", *next(iter(self.runs.values()))[0].figures()]
        for title, runs in self.runs.items():
            for seed, run in zip(self.setup["seeds"], runs, strict=True):
                yield [title, self.budgets.get(title), seed, *run.figures().values()]


def _with_deviation(mean: float, deviation: float | None, is_loss: bool) -> str:
    """Return a figure for a table: a percentage, or a loss to four digits."""
    scale, decimals = (1, 3 - floor(log10(abs(mean) or 1))) if is_loss else (100, 1)
    values = [mean] if deviation is None else [mean, deviation]
    return " ± ".join(f"{scale * value:.{max(decimals, 0)}f}" for value in values)


def _markdown(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    def line(cells: list[str]) -> str:
        texts = (re.sub(r"[\\`*_|<>\[\]&]", r"\\\g<0>", printable(cell)) for cell in cells)
        return f"| {' | '.join(texts)} |"

    yield from (line(header), "|---|" + "--:|" * (len(header) - 1), *map(line, rows))


_LATEX_TEXT = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"±": r"$\pm$", "[": "{[}", "]": "{]}", "<": "$<$", ">": "$>$", "|": "$|$", "*": "{*}"}
)


def _latex(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    """Yield a ``tabular`` with the rules of the booktabs package."""

    def line(cells: list[str]) -> str:
        return " & ".join(printable(cell).translate(_LATEX_TEXT) for cell in cells) + r" \\"

    yield rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
    yield from (r"\toprule", line(header), r"\midrule", *map(line, rows), r"\bottomrule")
    yield r"\end{tabular}"


_LAYOUTS: dict[str, Any] = {"text": table, "markdown": _markdown, "latex": _latex}
