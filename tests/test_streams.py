from pathlib import Path

import numpy as np
import pytest
from helpers import blobs

import sumfit
from sumfit import Classifier, SumfitError
from sumfit.evaluation.comparison import Run

TRAIN, TEST = blobs(600, classes=7, noise=2), blobs(150, classes=7, seed=1, noise=2)


def test_the_figures_follow_their_definitions():
    run = Run(
        np.array([[0.9, np.nan, np.nan], [1, 0.8, np.nan], [0.5, 0.7, 1]]),
        np.array([1, 1, 2]),
        0,
        0,
    )
    assert run.curve == pytest.approx([0.9, 0.9, 0.8])
    assert run.final_accuracy == pytest.approx(0.8)
    assert run.average_incremental_accuracy == pytest.approx(2.6 / 3)
    assert run.forgetting == pytest.approx(0.3)


def test_the_matrix_is_that_of_models_fitted_on_the_tasks_so_far():
    found = sumfit.stream(*TRAIN, *TEST, {"mine": Classifier(width=90)}, tasks=3, seeds=2)
    assert found.tasks[0] != found.tasks[1]
    tasks = found.tasks[1]
    for last in range(3):
        rows = np.isin(TRAIN[1], np.concatenate(tasks[: last + 1]))
        right = (
            Classifier(width=90, seed=1).fit(TRAIN[0][rows], TRAIN[1][rows]).predict(TEST[0])
            == TEST[1]
        )
        expected = [right[np.isin(TEST[1], task)].mean() for task in tasks[: last + 1]]
        assert found.runs["mine"][1].matrix[last, : last + 1] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("split", "sizes"),
    [
        ({"tasks": 3}, [2, 2, 3]),
        ({"base": 4, "increment": 2}, [4, 2, 1]),
        ({"base": 3, "tasks": 3}, [3, 2, 2]),
        ({"increment": 1}, [1] * 7),
    ],
)
def test_splits_and_references(split, sizes):
    found = sumfit.stream(*TRAIN, *TEST, ["exact:budget=64KiB", "sgd", "joint"], seeds=1, **split)
    assert [len(task) for task in found.tasks[0]] == sizes
    exact, sgd, joint = (runs[0] for runs in found.runs.values())
    assert sgd.forgetting > 0.05 > max(exact.forgetting, joint.forgetting)
    assert min(exact.final_accuracy, joint.final_accuracy) > 0.9
    assert 32 * 1024 < exact.state_bytes <= 64 * 1024


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({"tasks": 8}, "from 1 to 7"),
        ({"tasks": 2, "increment": 2}, "not both"),
        ({"methods": ["ranpack"]}, "no method"),
        ({"methods": ["ranpac:size=9"]}, "has no size"),
        ({"task_train": TRAIN[1]}, "every test row"),
    ],
)
def test_a_stream_that_makes_no_sense_is_refused(arguments, why):
    with pytest.raises(SumfitError, match=why):
        sumfit.stream(*TRAIN, *TEST, **arguments)


def test_the_command_takes_tasks_from_a_column(cli):
    for name, seed in [("train.csv", 0), ("test.csv", 1)]:
        X, y = blobs(60, 2, classes=2, seed=seed, noise=0.1)
        rows = [
            f"{a},{b},{label},{['south', 'north'][n // 30]}\n"
            for n, ((a, b), label) in enumerate(zip(X, y, strict=True))
        ]
        Path(name).write_text("a,b,label,site\n" + "".join(rows))
    found = cli.json("stream", "train.csv", "test.csv", "--task-column", "site", "--plot", "p.png")
    assert found["tasks"] == [[["south"], ["north"]]] * 3
    assert found["methods"]["exact"]["runs"][0]["accuracy_matrix"] == [[1], [1, 1]]
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_takes_both_splits_from_one_file(cli):
    np.savez("e.npz", X_train=TRAIN[0], y_train=TRAIN[1], X_test=TEST[0], y_test=TEST[1])
    shown = cli("stream", "e.npz", "--method", "acil:width=50,ranpac-ncm", "--seeds", 1, "--matrix")
    assert "7 tasks" in shown
    assert shown.count("ranpac-ncm") == 2
