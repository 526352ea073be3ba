"""The labelling page, answered by a script through its own calls."""

import argparse
import csv
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import embedded, header, row
from pages import Page
from serving import banking

import sumfit
from sumfit.encoders.kinds import TEXT

POOL, RUNS, SIZES = 2000, 20, (100, 400)


def write_texts(path: Path, texts: list[str]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text"], *zip(texts)])
    return path


def saved_with(path: Path, rows: int) -> sumfit.Classifier:
    while not path.exists() or (model := sumfit.load(path)).model_.rows != rows:
        time.sleep(0.2)
    return model


def accuracy(folder: Path) -> None:
    """The labelling page.

    A script answers through the page's own calls, with no pause. It starts Banking77 from its
    labels' names, with a pool of 2,000, 20 times. The answers include the random rows. "Held"
    counts the runs whose range had the true accuracy.
    """
    (texts, labels), found = banking("train"), []
    test = embedded("banking77/test.csv", TEXT.default_encoder)
    truth = dict(zip(texts, labels, strict=True))
    for run in range(RUNS):
        pool = np.random.default_rng(run).permutation(len(texts))[:POOL]
        data, model = (
            write_texts(folder / f"{run}.csv", [texts[n] for n in pool]),
            folder / f"m{run}",
        )
        with Page(model, data) as page:
            page.wait_until_read()
            page("add_labels", labels=[[name, ""] for name in sorted(set(labels))])
            for size, count in zip(SIZES, np.diff([0, *SIZES]), strict=True):
                page.answer(count, lambda shown: [truth[shown["texts"][0][1]]])
                shown, true = page("results")["accuracy"], saved_with(model, size).score(*test)
                found.append([true, shown["accuracy"], shown["low"], shown["high"]])
    header("Answers", "Accuracy %", "worst", "Shown", "Interval's width", f"Held, of {RUNS}")
    for size, runs in zip(SIZES, np.reshape(found, (RUNS, -1, 4)).swapaxes(0, 1), strict=True):
        true, shown, low, high = 100 * runs.T
        held = int(np.sum((low <= true) & (true <= high)))
        row(size, true.mean(), true.min(), shown.mean(), np.mean(high - low), held)


def scale(folder: Path) -> None:
    """The labelling page.

    It opens 100,000 texts, and a script answers. The first table is the time from an answer to the
    next row.
    """
    (texts, labels), rng = banking("train"), np.random.default_rng(0)
    words = [word for text in texts for word in text.split()]
    truth = {
        " ".join([texts[at], words[first], words[second]]).strip(): labels[at]
        for at, first, second in rng.integers(
            [len(texts), len(words), len(words)], size=(100_000, 3)
        )
    }
    data, start = write_texts(folder / "rows.csv", list(truth)), time.perf_counter()
    with Page(folder / "model", data) as page:
        page("next_row")
        print(f"The first of {len(truth):,} rows came after {time.perf_counter() - start:.1f} s.\n")
        page("add_labels", labels=[[name, ""] for name in sorted(set(labels))])
        header("Answers", "Median ms", "95th percentile")
        for when in ("while embedding", "once all are embedded"):
            for pause in (0.5, 0):
                waits = page.answer(200, lambda shown: [truth[shown["texts"][0][1]]], pause)
                title = f"{'two a second' if pause else 'with no pause'}, {when}"
                row(title, *(round(1000 * t) for t in np.quantile(waits, [0.5, 0.95])))
            page.wait_until_read()
        print()
        header("Call", "Seconds")
        for name, values in [
            *((name, {}) for name in ("sure_rows", "groups", "doubts", "results")),
            ("search", {"words": "card"}),
            *(("export", {"form": form}) for form in ("csv", "xlsx")),
        ]:
            start = time.perf_counter()
            page(name, **values)
            row(" ".join([name, *values.values()]), time.perf_counter() - start)
        status = Path(f"/proc/{page.process.pid}/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
    size = next(folder.glob("*.sqlite")).stat().st_size / 2**20
    print(f"\nMemory peaked at {peak:,.0f} MiB, and the journal takes {size:,.0f} MiB.")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](Path(scratch))
