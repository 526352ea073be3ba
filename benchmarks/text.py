"""Text from CSV files through the commands."""

import argparse
import csv
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import DATA, header, row
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

import sumfit
from sumfit.encoders import MINILM
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import TEXT

SETS = {
    "TREC": "texts/trec/train.csv",
    "SST-2": "texts/sst2/train.csv",
    "issues": "texts/issues/train.csv",
    "Banking77": "banking77/train.csv",
    "Banking77 10-shot": "banking77/train-10shot.csv",
    "CLINC150 10-shot": "clinc150/train-10shot.csv",
    **{f"SIB {name}": f"texts/sib-{name}/train.csv" for name in ("deu", "zho", "rus")},
}


def command(*arguments: object) -> str:
    words = [sys.executable, "-m", "sumfit", *map(str, arguments)]
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


def rows_of(path: Path) -> tuple[list[str], list[str]]:
    with path.open(newline="", encoding="utf-8") as lines:
        rows = list(csv.DictReader(lines))
    texts = [r["text"] if "text" in r else f"{r['title']}\n{r['body']}" for r in rows]
    return texts, [[*r.values()][-1] for r in rows]


def accuracy(folder: Path) -> None:
    """Texts.

    From the CSV files, through the commands. Logistic regression gets the same embeddings, with C
    chosen on a held-out fifth. The SVM gets word and character n-grams, and wins where particular
    words decide. SIB is in German, Chinese and Russian.
    """
    rivals = "with MiniLM alone", "logistic regression", "TF-IDF and an SVM"
    header("%", "sumfit", "its calibration error", *rivals)
    for name, file in SETS.items():
        tables = DATA / file, (DATA / file).with_name("test.csv")
        train, test = (folder / f"{table.parent.name}-{table.stem}.npz" for table in tables)
        for table, embedded in zip(tables, (train, test), strict=True):
            if not embedded.exists():
                command("embed", table, "-o", embedded)
        command("learn", folder / name, train)
        found = json.loads(command("evaluate", folder / name, test, "--json"))
        fast: object = ""
        if not name.startswith("SIB"):
            command("learn", model := folder / f"{name}, fast", tables[0], "--backbone", MINILM)
            fast = 100 * json.loads(command("evaluate", model, tables[1], "--json"))["accuracy"]
        (X, y), fresh = ((np.load(path)["X"], np.load(path)["y"]) for path in (train, test))
        held = np.random.default_rng(0).permutation(len(y)) < len(y) // 5
        tried = (LogisticRegression(C=c, max_iter=300) for c in (1, 10, 100))
        rival = max(tried, key=lambda m: m.fit(X[~held], y[~held]).score(X[held], y[held]))
        words, letters = (
            TfidfVectorizer(analyzer=unit, ngram_range=sizes, sublinear_tf=True)
            for unit, sizes in [("word", (1, 2)), ("char_wb", (2, 4))]
        )
        svm = make_pipeline(make_union(words, letters), LinearSVC()).fit(*rows_of(tables[0]))
        theirs = rival.fit(X, y).score(*fresh), svm.score(*rows_of(tables[1]))
        ours = found["accuracy"], found["calibration_error"]
        row(name, *np.multiply(100, ours), fast, *np.multiply(100, theirs))


def names(folder: Path) -> None:
    """Classes from their names.

    The last two columns are means over three draws of the rows.
    """
    header("accuracy %", "names alone", "one row a class", "names and one row")
    for name in ("banking77", "clinc150"):
        (texts, labels), (queries, truth) = (
            rows_of(DATA / name / f) for f in ("train.csv", "test.csv")
        )
        x, classes = (
            Encoder.of(TEXT.default_encoder, TEXT, None).embed(queries, None, str),
            sorted(set(labels)),
        )
        found = []
        for rng in map(np.random.default_rng, range(3)):
            one = [texts[rng.choice(np.flatnonzero(np.equal(labels, label)))] for label in classes]
            model = sumfit.Classifier().fit(one, classes)
            found.append([model.score(x, truth), model.describe(classes).score(x, truth)])
        alone = sumfit.Classifier().describe(classes).score(x, truth)
        row(name, 100 * alone, *(100 * np.mean(found, axis=0)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, names)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](Path(scratch))
