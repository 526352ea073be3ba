"""Private releases beside DP-SGD on a linear head. That needs `pip install opacus`."""

import math
from itertools import product

import numpy as np
from common import SETS, TEXT_SETS, Split, calibration_error, header, load, row, run_part

import sumfit
from sumfit.linalg import unit_rows

DELTA, EPSILONS, REPEATS = 1e-5, (1, 8), 5
NAMES = [*SETS, *list(TEXT_SETS)[:2]]


def figures(model, split: Split) -> tuple[float, float]:
    right = model.predict(split.X_test) == split.y_test
    return 100 * right.mean(), calibration_error(model.predict_proba(split.X_test), right)


def accuracy(validation: bool) -> None:
    """Private releases.

    At delta 1e-5, with public labels, each figure is the mean of 5 releases. With private labels,
    and so no covariance, it is of one.
    """
    header("%", "epsilon", "accuracy", "calibration error", "labels private")
    for name in NAMES:
        split = load(name, validation)
        source = sumfit.Classifier().fit(split.X, split.y)
        for epsilon in EPSILONS:
            releases = (source.release(epsilon, DELTA, source.classes_) for _ in range(REPEATS))
            found = [figures(released, split) for released in releases]
            unlisted = figures(source.release(epsilon, DELTA), split)[0]
            row(name, epsilon, *np.mean(found, axis=0), unlisted)


def sites(validation: bool) -> None:
    """Releases from several sites.

    The rows are dealt to four sites, evenly or by class. Each adds its own noise, so a merge trails
    one release of all the rows.
    """
    header("accuracy %", "rows", "epsilon", "one site", "4 sites merged", "one release of all")
    for name, by_class, epsilon in product(["CLINC150", "CIFAR-100"], [False, True], EPSILONS):
        split = load(name, validation)
        classes, numbers = np.unique(split.y, return_inverse=True)
        site = (numbers if by_class else np.random.default_rng(0).permutation(len(numbers))) % 4
        parts = [*(site == n for n in range(4)), site >= 0]
        *own, whole = (
            sumfit.Classifier().fit(split.X[rows], split.y[rows]).release(epsilon, DELTA, classes)
            for rows in parts
        )
        merged = sumfit.Classifier()
        for released in own:
            merged.merge(released)
        found = (figures(model, split)[0] for model in (own[0], merged, whole))
        row(name, "by class" if by_class else "evenly", epsilon, *found)


def dp_sgd(split: Split, epsilon: float, rate: float, epochs: int = 20) -> float:
    import torch
    from opacus import PrivacyEngine

    classes, y = np.unique(split.y, return_inverse=True)
    X, X_test = (torch.tensor(unit_rows(x), dtype=torch.float32) for x in (split.X, split.X_test))
    head = torch.nn.Linear(X.shape[1], len(classes), bias=False)
    torch.nn.init.zeros_(head.weight)
    rows = torch.utils.data.TensorDataset(X, torch.tensor(y))
    head, optimiser, loss, batches = PrivacyEngine().make_private_with_epsilon(
        module=head,
        optimizer=torch.optim.SGD(head.parameters(), rate, momentum=0.9),
        criterion=torch.nn.CrossEntropyLoss(),
        data_loader=torch.utils.data.DataLoader(rows, math.ceil(len(y) / 5)),
        target_epsilon=epsilon,
        target_delta=DELTA,
        epochs=epochs,
        max_grad_norm=1.0,
        grad_sample_mode="ghost",
    )
    for _ in range(epochs):
        for x, labels in batches:
            optimiser.zero_grad()
            loss(head(x), labels).backward()
            optimiser.step()
    with torch.no_grad():
        return 100 * float(np.mean(classes[head(X_test).argmax(1)] == split.y_test))


def opacus(validation: bool) -> None:
    """DP-SGD on the same rows.

    This is Opacus, on a linear head for 20 epochs. It chooses its rate on held-out rows, at no
    charge to its privacy. It is mostly ahead, so prefer it if you have all the rows at once.
    """
    header("DP-SGD", "epsilon", "accuracy %", "rate")
    for name, epsilon in product(NAMES, EPSILONS):
        held = load(name, True)
        rate = max((2, 8, 32), key=lambda rate: dp_sgd(held, epsilon, rate))
        found = dp_sgd(load(name, validation), epsilon, rate)
        row(name, epsilon, found, rate)


if __name__ == "__main__":
    run_part(__doc__, accuracy, sites, opacus)
