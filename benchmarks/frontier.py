"""Accuracy against saved bytes for each form of memory. Results are cached in the output folder."""

import argparse
import json
import warnings
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import forms
import numpy as np
from common import SETS, Split, batches, header, load, row

import sumfit
from sumfit.errors import format_size
from sumfit.evaluation.plots import drawing, size_axis

BUDGETS = [2**power for power in range(18, 27, 2)]
ARRIVALS = {"whole": "classes arrive whole", "mixed": "100 mixed batches"}


class Form(NamedTuple):
    make: Callable[[int, int, int, int], Any]
    ordered: bool
    """Whether the order of arrival can change the result."""

    largest: int = BUDGETS[-1]
    """The largest budget tried. Past it a form stops growing, or takes hours."""


FORMS = {
    "per-class factors (compact)": Form(
        lambda b, *_: sumfit.Classifier(budget=b, memory="compact"), True, 2**22
    ),
    "per-class sums (exact)": Form(lambda budget, *_: sumfit.Classifier(budget=budget), False),
    "dense Gram (wide)": Form(lambda b, *_: sumfit.Classifier(budget=b, memory="wide"), False),
    "factors and a narrow Gram": Form(forms.FactorsAndGram, True, 2**24),
    "quantised Cholesky": Form(forms.QuantisedCholesky, True, 2**22),
    "low rank plus diagonal": Form(forms.Sketch, True, 2**22),
    "block-diagonal": Form(forms.BlockDiagonal, False),
    "diagonal": Form(forms.Diagonal, False, 2**22),
    "RanPAC": Form(forms.ranpac, True),
    "stored embeddings (keeps data)": Form(forms.Neighbours, False),
}


def measure(form: Form, data: Split, budget: int, arrival: str) -> tuple[int, float] | None:
    model = form.make(budget, data.X.shape[1], len(data.y), len(set(data.y)))
    try:
        for rows in batches(data.y, arrival):
            model.partial_fit(data.X[rows], data.y[rows])
    except sumfit.BudgetError:
        return None
    return forms.saved_bytes(model), 100 * float((model.predict(data.X_test) == data.y_test).mean())


def run(cache: Path) -> dict[str, Any]:
    found = json.loads(cache.read_text()) if cache.exists() else {}
    data = {name: load(name) for name in SETS}
    for budget, (title, form), name, arrival in product(BUDGETS, FORMS.items(), SETS, ARRIVALS):
        key = f"{title}/{name}/{budget}/"
        if budget <= form.largest and key + arrival not in found:
            again = form.ordered or arrival == "whole"
            found[key + arrival] = (
                measure(form, data[name], budget, arrival) if again else found[key + "whole"]
            )
            cache.write_text(json.dumps(found))
    return found


def plot(found: dict[str, Any], path: Path) -> None:
    with drawing(path, 14, 8) as figure:
        grid = figure.subplots(2, len(SETS), sharex=True, sharey="col")
        for axes, (arrival, name) in zip(grid.flat, product(ARRIVALS, SETS), strict=True):
            best = 0.0
            for number, title in enumerate(FORMS):
                points = np.array(
                    [p for b in BUDGETS if (p := found.get(f"{title}/{name}/{b}/{arrival}"))]
                )
                style = {"linewidth": 2.8 if number < 3 else 1.1, "zorder": 9 - min(number, 3)}
                axes.plot(*points.T, ".--" if "keeps data" in title else ".-", label=title, **style)
                best = max(best, points[:, 1].max())
            axes.set(title=f"{name}: {ARRIVALS[arrival]}", ylim=(best - 11, best + 0.8))
            size_axis(axes, "saved file" if arrival == "mixed" else "")
            axes.tick_params(labelsize="small")
        for axes in grid[:, 0]:
            axes.set_ylabel("accuracy (%)")
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    warnings.simplefilter("ignore")  # small budgets say that they drop fingerprints
    folder.mkdir(parents=True, exist_ok=True)
    found = run(folder / "frontier.json")
    plot(found, folder / "frontier.png")
    header("Form", *map(format_size, BUDGETS))
    for title in FORMS:
        cells = []
        for budget in BUDGETS:
            points = [
                [found.get(f"{title}/{name}/{budget}/{a}") for name in SETS] for a in ARRIVALS
            ]
            means = [f"{np.mean(own, axis=0)[1]:.1f}" for own in points if all(own)]
            cells.append(" / ".join(means[: 1 + FORMS[title].ordered]))
        row(title, *cells)


if __name__ == "__main__":
    main()
