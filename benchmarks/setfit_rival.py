"""SetFit on the same MiniLM body, in an environment of its own that has `setfit` installed."""

import argparse
import csv
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments

DATA = Path(os.environ.get("SUMFIT_DATA", Path(__file__).parents[2] / "shared" / "data"))
SETS = {"banking77": "banking77/train-10shot.csv", "issues": "texts/issues/train.csv"}


def rows_of(path: Path) -> dict[str, list[str]]:
    with path.open(newline="", encoding="utf-8") as lines:
        rows = list(csv.DictReader(lines))
    texts = [r["text"] if "text" in r else f"{r['title']}\n{r['body']}" for r in rows]
    return {"text": texts, "label": [[*r.values()][-1] for r in rows]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SETS)
    parser.add_argument("iterations", type=int, help="pairs of each kind to a row")
    given = parser.parse_args()
    path = DATA / SETS[given.name]
    train, test, start = rows_of(path), rows_of(path.with_name("test.csv")), perf_counter()
    model = SetFitModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    with TemporaryDirectory() as folder:
        how = TrainingArguments(
            folder, num_iterations=given.iterations, save_strategy="no", report_to="none"
        )
        Trainer(model, how, train_dataset=Dataset.from_dict(train)).train()
    seconds, right = perf_counter() - start, np.array(model.predict(test["text"])) == test["label"]
    print(f"| {given.name}, {given.iterations} | {100 * right.mean():.1f} | {seconds:.0f} s |")
