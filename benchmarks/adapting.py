"""Adapting the encoder through the commands, with defaults, beside the frozen one."""

import argparse
import csv
import json
from pathlib import Path
from time import perf_counter

import numpy as np
from common import DATA, header, row
from PIL import Image
from sklearn.datasets import load_digits
from text import command

SETS = {
    "SST-2": "texts/sst2/train.csv",
    "TREC": "texts/trec/train.csv",
    "issues": "texts/issues/train.csv",
    "Banking77": "banking77/train.csv",
    "Banking77 10-shot": "banking77/train-10shot.csv",
    "digits": None,
}


def half_of_the_classes(train: Path, folder: Path) -> Path:
    with train.open(newline="", encoding="utf-8") as file:
        names, *rows = csv.reader(file)
    classes = np.random.default_rng(0).permutation(sorted({label for _, label in rows}))
    first = set(classes[: len(classes) // 2])
    with (folder / "half.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([names, *(own for own in rows if own[1] in first)])
    return folder / "half.csv"


def digit_images(folder: Path) -> tuple[Path, Path]:
    """Unlike the photographs that the default encoder knows. There are 300 to learn."""
    digits = load_digits()
    for n, at in enumerate(np.random.default_rng(0).permutation(len(digits.target))[:800]):
        place = folder / ("train" if n < 300 else "test") / str(digits.target[at])
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(15 * digits.images[at])).save(place / f"{n}.png")
    return folder / "train", folder / "test"


def tested(model: Path, train: Path, test: Path, *flags: object) -> tuple[list[object], float]:
    """Accuracy, calibration error and the estimate; and the seconds that learning took."""
    start = perf_counter()
    command("learn", model, train, *flags)
    seconds = perf_counter() - start
    found = json.loads(command("evaluate", model, test, "--json"))
    estimate = json.loads(command("info", model, "--json"))["estimate"]["accuracy"]
    shares = found["accuracy"], found["calibration_error"], estimate
    return ["none" if share is None else 100 * share for share in shares], seconds


def measure(name: str, folder: Path) -> None:
    folder.mkdir(parents=True)
    file = SETS[name]
    train, test = (
        (DATA / file, (DATA / file).with_name("test.csv")) if file else digit_images(folder)
    )
    first = half_of_the_classes(train, folder) if name == "Banking77" else train
    start = perf_counter()
    report = json.loads(command("adapt", folder / "encoder", first, "--json"))
    seconds = perf_counter() - start
    figures, learning = tested(folder / "adapted", train, test, "--backbone", folder / "encoder")
    held = f"{100 * report['before']:.1f}, {100 * report['after']:.1f}"
    row(name, held, *figures, f"{seconds:.0f} s", f"{learning:.0f} s")
    if not file:  # benchmarks/text.py has the others
        row(f"{name}, frozen", "", *tested(folder / "frozen", train, test)[0])
    if name == "TREC":
        other = DATA / SETS["Banking77 10-shot"], DATA / "banking77" / "test.csv"
        unrelated = tested(folder / "other", *other, "--backbone", folder / "encoder")[0]
        row("Banking77 10-shot on TREC's encoder", "", *unrelated)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one, for the encoders")
    parser.add_argument("names", nargs="*", default=list(SETS), metavar="SET")
    given = parser.parse_args()
    header("%", "held out", "accuracy", "calibration error", "estimate", "adapting", "learning")
    for own in given.names:
        measure(own, given.folder / own)
