"""ACIL and RanPAC: accuracy over 10 tasks, and speed beside the papers' literal procedures."""

import argparse
from collections.abc import Callable

import numpy as np
from common import header, load, row, seconds

import sumfit
from sumfit.linalg import Array


def literal_ranpac_task(x: Array, y: Array, width: int) -> Array:
    """Seventeen LU solves to choose the penalty, and one more to use it."""
    rng = np.random.default_rng(0)
    h = np.maximum(x @ rng.normal(size=(x.shape[1], width)), 0)
    targets = (y[:, None] == np.unique(y)).astype(float)
    gram, sums = h.T @ h, h.T @ targets
    cut = len(y) * 4 // 5
    fit_gram, fit_sums = h[:cut].T @ h[:cut], h[:cut].T @ targets[:cut]
    errors = {}
    for penalty in 10.0 ** np.arange(-8, 9):
        weights = np.linalg.solve(fit_gram + penalty * np.eye(width), fit_sums)
        errors[penalty] = np.square(h[cut:] @ weights - targets[cut:]).mean()
    return np.linalg.solve(gram + min(errors, key=errors.__getitem__) * np.eye(width), sums)


def literal_acil_row(inverse: Array, weights: Array, h: Array, target: Array) -> Array:
    """The paper's two equations, multiplied from left to right."""
    gain = np.linalg.inv(np.eye(len(h)) + h @ inverse @ h.T)
    inverse = inverse - inverse @ h.T @ gain @ h @ inverse
    return weights + inverse @ h.T @ (target - h @ weights)


def accuracy() -> None:
    """ACIL and RanPAC beside their authors' code.

    Over 10 tasks on the same embeddings, that code scores 93.2, 69.7, 93.7 and 95.6, in the order
    of these rows.
    """
    header("Method", "Data", "Seeds", "Final accuracy %")
    for method, name, seeds in [
        ("ranpac:width=2009", "Banking77", 3),
        ("ranpac:width=1998", "CIFAR-100", 3),
        ("acil", "Banking77", 1),
        ("acil", "CLINC150", 1),
    ]:
        data = load(name)
        found = sumfit.stream(data.X, data.y, data.X_test, data.y_test, [method], seeds=seeds)
        row(method, name, seeds, 100 * found.to_dict()["methods"][method]["final_accuracy"])


def speed() -> None:
    """ACIL and RanPAC beside the papers' procedures.

    For RanPAC, one tridiagonal reduction on the smaller side replaces 17 LU solves. For ACIL, the
    products are ordered to cost `3 width^2`, and not `2 width^3`.
    """
    data = load("CIFAR-100")
    task = np.random.default_rng(0).permutation(
        np.flatnonzero(np.isin(data.y, np.unique(data.y)[:10]))
    )
    x, y = data.X[task].astype(float), data.y[task]
    header("Job, in float64", "Literal (s)", "sumfit (s)", "Ratio")

    def compare(job: str, literal: Callable[[], object], ours: float) -> None:
        theirs = seconds(literal)
        row(job, theirs, f"{ours:.3g}", f"{theirs / ours:.1f}")

    ours = seconds(lambda: sumfit.RanPAC().fit(x, y).predict(x[:1]))
    compare("RanPAC, 5,000 rows, width 10,000", lambda: literal_ranpac_task(x, y, 10_000), ours)

    acil = sumfit.ACIL().fit(x[:200], y[:200])
    rows = range(200, 330)  # enough to include the rewrites of the whole matrix
    ours = seconds(lambda: [acil.partial_fit(x[[n]], y[[n]]) for n in rows]) / len(rows)
    inverse = np.triu(acil.model_.sums.inverse())
    inverse += np.triu(inverse, 1).T
    state = inverse, acil.coef_.T, acil.transform(x[-1:]), y[-1:, None] == acil.classes_
    compare("ACIL, one row, width 8,192", lambda: literal_acil_row(*state), ours)


if __name__ == "__main__":
    parts = {"accuracy": accuracy, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
