"""Figures, drawn without pyplot so that no window or global state is touched."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import combinations
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from sumfit.display import printable
from sumfit.errors import SumfitError, format_size
from sumfit.linalg import Array
from sumfit.storage.places import PathLike

SUFFIXES = (".png", ".svg", ".pdf", ".jpg")

Facts = Mapping[str, Any]
"""A result as ``--json`` prints it."""


def check_plot_path(path: PathLike) -> None:
    """Raise unless the path names an image file in a folder that exists."""
    if Path(path).suffix.lower() not in SUFFIXES or not Path(path).parent.is_dir():
        raise SumfitError(
            f"Cannot draw to {path}. Name a file in a folder that exists, ending in one of "
            f"{', '.join(SUFFIXES)}."
        )


@contextmanager
def drawing(path: PathLike, width: float, height: float) -> Iterator[Figure]:
    """Give a figure of this size in inches to draw on, and then save it to the path."""
    check_plot_path(path)
    style = {
        "text.parse_math": False,  # users' labels stay text
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
    }
    with rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height), dpi=120, layout="constrained")
        yield figure
        figure.savefig(path)


def _caption(value: object, most: int = 32) -> str:
    """Return a user's label as printable text of at ``most`` so many characters."""
    text = printable(value)
    return text if len(text) <= most else text[: most - 1] + "…"


def stream_plot(
    curves: Mapping[str, list[Array]],
    matrix_of: Callable[[str], Array],
    measure: str,
    path: PathLike,
) -> None:
    """Draw each method's curve with its range over seeds, and its matrix."""
    scale, name = (100, "accuracy (%)") if measure == "accuracy" else (1, measure.replace("-", " "))
    most = 100 if measure == "accuracy" else max(np.nanmax(matrix_of(title)) for title in curves)
    columns = min(len(curves), 4)
    rows = ceil(len(curves) / columns)
    with drawing(path, max(8, 2.6 * columns), 4 + 2.6 * rows) as figure:
        top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=[4, 2.6 * rows]).flat
        axes, grid = top.subplots(), bottom.subplots(rows, columns, squeeze=False)
        for (title, runs), cell in zip(curves.items(), grid.flat, strict=False):
            values, matrix = scale * np.array(runs), scale * matrix_of(title)
            steps = np.arange(1, values.shape[1] + 1)
            axes.plot(steps, values.mean(axis=0), marker=".", label=_caption(title))
            axes.fill_between(steps, values.min(axis=0), values.max(axis=0), alpha=0.15)
            extent = 0.5, matrix.shape[1] + 0.5, len(steps) + 0.5, 0.5
            image = cell.imshow(matrix, vmin=0, vmax=most, extent=extent, aspect="auto")
            is_shared = matrix.shape[1] < len(steps)
            cell.set(xlabel="all test rows" if is_shared else "tested on task", ylabel="after task")
            cell.set_title(_caption(title), fontsize="medium")
            for axis in (cell.xaxis, cell.yaxis):
                axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        for unused in grid.flat[len(curves) :]:
            unused.set_visible(False)
        axes.set(xlabel="tasks learned", ylabel=f"{name} on all rows tested")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
        bottom.colorbar(image, ax=grid, label=name, shrink=0.8)


def conflicts_plot(found: Mapping[str, Mapping[str, Facts]], path: PathLike) -> None:
    """Draw, for each problem, each task's loss and forgetting, and what each method costs."""
    with drawing(path, 4.2 * len(found), 9) as figure:
        grid = figure.subplots(3, len(found), squeeze=False)
        for (problem, methods), (top, middle, costs) in zip(found.items(), grid.T, strict=True):
            for (title, each), marker in zip(methods.items(), "os^x", strict=True):
                tasks = np.arange(1, len(each["losses"]) + 1)
                style: Any = {"marker": marker, "linestyle": "--" if marker == "x" else "-"}
                top.plot(tasks, each["losses"], label=title, **style)
                middle.plot(tasks, each["forgetting"], **style)
                costs.plot(each["state_bytes"], 1000 * each["seconds_a_task"], marker, markersize=9)
            top.set(title=problem, ylabel="loss after the last task")
            middle.set(ylabel="forgetting")
            for axes in (top, middle):
                axes.set(xlabel="task")
                axes.xaxis.set_major_locator(MaxNLocator(integer=True))
                axes.grid(alpha=0.3)
            costs.set(ylabel="milliseconds a task", ylim=(0, 1.1 * costs.get_ylim()[1]))
            size_axis(costs, "kept between tasks")
            costs.xaxis.set_major_locator(LogLocator(16))
        figure.legend(*top.get_legend_handles_labels(), loc="outside upper center", ncols=4)


def front_plot(
    points: Sequence[Facts], now: Facts, tasks: list[Any], figure_name: str, path: PathLike
) -> None:
    """Draw the Pareto front for each pair of tasks, with the model's own point marked."""
    pairs = list(combinations(tasks, 2))
    columns = min(len(pairs), 3)
    rows = ceil(len(pairs) / columns)
    with drawing(path, 1.5 + 4.5 * columns, 4.5 * rows) as figure:
        grid = figure.subplots(rows, columns, squeeze=False)
        for (first, second), axes in zip(pairs, grid.flat, strict=False):
            x, y = ([point["forgetting"][task] for point in points] for task in (first, second))
            if len(tasks) == 2:
                axes.plot(x, y, color="0.7", zorder=1)
            shares = [point["preferences"][first] for point in points]
            dots = axes.scatter(x, y, c=shares, s=18, vmin=0, vmax=1)
            here = now["forgetting"]
            axes.plot(here[first], here[second], "r*", markersize=14, label="this model")
            axes.set_xlabel(f"{figure_name}: {_caption(first)}")
            axes.set_ylabel(f"{figure_name}: {_caption(second)}")
            axes.grid(alpha=0.3)
            figure.colorbar(dots, label=f"preference for {_caption(first)}")
        grid[0, 0].legend()
        for unused in grid.flat[len(pairs) :]:
            unused.set_visible(False)


def size_axis(axes: Axes, label: str) -> None:
    """Make the x axis a logarithmic one of sizes in bytes."""
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda size, _: format_size(size))
    axes.xaxis.set_major_locator(LogLocator(4 if np.ptp(np.log2(axes.get_xlim())) > 5 else 2))
    axes.minorticks_off()
    axes.set_xlabel(label)
    axes.grid(alpha=0.3)


def plan_plot(trials: Sequence[Facts], best: Facts, path: PathLike) -> None:
    """Draw each memory's accuracy against its file's size, and against its peak memory."""
    sizes = {"file_bytes": "saved file", "peak_bytes": "peak working memory"}
    with drawing(path, 10, 4) as figure:
        grid = figure.subplots(1, 2, sharey=True, squeeze=False)
        for axes, size in zip(grid.flat, sizes, strict=True):
            for memory in dict.fromkeys(trial["memory"] for trial in trials):
                tried = [trial for trial in trials if trial["memory"] == memory]
                percent = [100 * trial["accuracy"] for trial in tried]
                axes.plot([trial[size] for trial in tried], percent, "o-", label=memory)
            axes.plot(best[size], 100 * best["accuracy"], "r*", markersize=16, label="recommended")
            size_axis(axes, sizes[size])
        figure.axes[0].set_ylabel("held-out accuracy (%)")
        figure.axes[0].legend()


def report_plot(report: Facts, path: PathLike) -> None:
    """Draw the weakest classes, the commonest confusions, and accuracy by confidence."""
    weakest = sorted(report["classes"].items(), key=lambda item: item[1]["f1"])[:15]
    bins, pairs = report["reliability"], report["confused"]
    with drawing(path, 16 if bins else 12, 5) as figure:
        classes, confusions, *rest = figure.subplots(1, 3 if bins else 2, squeeze=False).flat
        classes.barh(range(len(weakest)), [figures["f1"] for _, figures in weakest])
        classes.set_yticks(range(len(weakest)), [_caption(label) for label, _ in weakest])
        classes.set(title="Weakest classes", xlabel="F1", xlim=(0, 1))
        confusions.barh(range(len(pairs)), [pair["rows"] for pair in pairs], color="C1")
        names = [f"{_caption(pair['label'])}\n→ {_caption(pair['predicted'])}" for pair in pairs]
        confusions.set_yticks(range(len(pairs)), names, fontsize="small")
        confusions.set(title="Most confused", xlabel="rows")
        confusions.xaxis.set_major_locator(MaxNLocator(integer=True))
        for axes in (classes, confusions):
            axes.invert_yaxis()
        for axes in rest:
            x, y, rows = ([b[key] for b in bins] for key in ("confidence", "accuracy", "rows"))
            axes.plot([0, 1], [0, 1], color="0.7")
            axes.scatter(x, y, 10 + 300 * np.array(rows) / report["rows"], "C2", zorder=2)
            axes.set(title="Calibration (area: rows)", xlabel="confidence", ylabel="accuracy")


def history_plot(tasks: Sequence[Facts], path: PathLike) -> None:
    """Draw each task's accuracy and confidence, what was unfamiliar or new, and what moved."""
    steps = np.arange(len(tasks))
    with drawing(path, 9, 7) as figure:
        top, middle, bottom = figure.subplots(3, 1, sharex=True, height_ratios=[3, 2, 2])
        panels = {top: ("accuracy", "confidence"), middle: ("unfamiliar", "new_labels")}
        for axes, names in panels.items():
            for name in names:
                percent = 100 * np.array([task[name] for task in tasks], float)
                axes.plot(steps, percent, marker=".", label=name.replace("_", " "))
            axes.set(ylabel="% of rows tested", ylim=np.clip(axes.get_ylim(), [-0.5, 10], 100.5))
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
            axes.grid(alpha=0.3)
        top.set_title("Each task's rows, answered before they were learned")
        moved = [len(task["moved"]) for task in tasks]
        bottom.bar(steps, moved, color="C3")
        bottom.set(ylabel="classes that moved", ylim=(0, max([*moved, 1]) * 1.1))
        bottom.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        latest = [move for task in tasks[::-1] for move in task["moved"]][:7]
        lines = "\n".join(_caption(move["label"], 24) for move in latest)
        legend = f"latest:\n{lines}" if lines else ""
        bottom.text(1.02, 1, legend, transform=bottom.transAxes, va="top", size="small")
        shown = steps[:: len(steps) // 24 + 1]
        labels = [_caption(tasks[step]["task"], 16) for step in shown]
        bottom.set_xticks(shown, labels, rotation=45, ha="right")
