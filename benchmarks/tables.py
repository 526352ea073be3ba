"""Tables beside scikit-learn: accuracy, columns of noise, bases, and a million rows."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from common import DATA, calibration_error, header, row, run_part, seconds
from sklearn import datasets
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from speed import MEASURED

from sumfit import Classifier, ParetoRegressor

LABELS = {"adult": "class", "letter": "lettr", "churn": "Exited"}
LABELS |= {"housing": "ocean_proximity", "penguins": "species"}
IDS = ["RowNumber", "CustomerId"]


def split(name: str, validation: bool) -> list[pd.DataFrame]:
    train, test = (pd.read_csv(DATA / "tables" / name / f"{n}.csv") for n in ("train", "test"))
    return train_test_split(train, random_state=0) if validation else [train, test]


def logistic():
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )
    return make_pipeline(columns, LogisticRegression(max_iter=2000))


def by_hand(table: pd.DataFrame) -> pd.DataFrame:
    """As scikit-learn needs it. sumfit gets each table as it is."""
    table = table.drop(columns=IDS, errors="ignore")
    return table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))


def scored(label: str, train: pd.DataFrame, test: pd.DataFrame) -> Iterator[str]:
    rivals = [logistic(), HistGradientBoostingClassifier(random_state=0)]
    for model, rival in zip([Classifier(), Classifier(memory="wide")], rivals, strict=True):
        for own, prepared in [(model, pd.DataFrame), (rival, by_hand)]:
            X, X_test = (prepared(table.drop(columns=label)) for table in (train, test))
            chances = own.fit(X, train[label]).predict_proba(X_test)
            right = own.classes_[chances.argmax(axis=1)] == test[label].to_numpy()
            yield f"{100 * right.mean():.1f} ({calibration_error(chances, right):.1f})"


def with_noise(tables: list[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """With 100 flags that are on in up to 1% of the rows, and a time that is later in the test."""
    rng = np.random.default_rng(0)
    rates = rng.uniform(0.001, 0.01, 100)
    for later, table in enumerate(tables):
        flags = pd.DataFrame(rng.random((len(table), 100)) < rates, table.index).astype(int)
        time = 1.7e9 + 3e7 * later + rng.integers(3e7, size=len(table))
        yield table.join(flags.add_prefix("flag_")).assign(time=time)


def accuracy(validation: bool) -> None:
    """Tables.

    sumfit gets each table as it is. scikit-learn gets it without its ID columns, and logistic
    regression gets it standardised and one-hot. The noise is 100 rare flags and a Unix time.
    """
    titles = ["default", "logistic regression", "wide", "gradient boosting", "largest class"]
    header("accuracy % (calibration error)", *titles)
    cases = [(name, name, split(name, validation)) for name in LABELS]
    noisy = [
        (f"{n}, with noise", n, [*with_noise(split(n, validation))]) for n in ("adult", "churn")
    ]
    for title, name, (train, test) in cases + noisy:
        largest = (test[LABELS[name]] == train[LABELS[name]].mode()[0]).mean()
        row(title, *scored(LABELS[name], train, test), 100 * largest)


def small(validation: bool) -> None:
    """Small tables.

    These are scikit-learn's own. They have no other rows, so they also had a say in the constants.
    """
    names = ["iris", "wine", "breast_cancer", "digits"]
    loaded = [getattr(datasets, f"load_{name}")(return_X_y=True, as_frame=True) for name in names]
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    header("accuracy %, 5 folds", *names)
    models = {
        "default": Classifier(),
        "wide": Classifier(memory="wide"),
        "logistic regression": logistic(),
    }
    for title, model in models.items():
        row(title, *(100 * cross_val_score(model, X, y, cv=folds).mean() for X, y in loaded))


def bases(validation: bool) -> None:
    """Regression on a basis.

    The default ridge is beside exact least squares.
    """
    names = [None, "fourier:500", "radial:500", "poly:3"]
    X, y = datasets.load_diabetes(return_X_y=True)
    housing = [
        (t.drop(columns="median_house_value"), t.median_house_value)
        for t in split("housing", validation)
    ]
    cases = {"housing": housing, "diabetes, 300 rows": [(X[:300], y[:300]), (X[300:], y[300:])]}
    header("test R²", *(name or "linear" for name in names))
    for title, (train, test) in cases.items():
        for ridge, note in [(None, ""), (0, ", `ridge=0`")]:
            found = (ParetoRegressor(name, ridge).fit(*train).score(*test) for name in names)
            row(title + note, *(f"{score:.2f}" for score in found))


def mixed_table(rows: int) -> pd.DataFrame:
    """Eight floats, three counts, five categories, two flags, a date, and a float with gaps."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.lognormal(size=(rows, 8))).add_prefix("amount")
    for n, most in enumerate([5, 30, 1000]):
        table[f"count{n}"] = rng.integers(most, size=rows)
    for n, kinds in enumerate([2, 5, 12, 30, 100]):
        table[f"kind{n}"] = np.array([f"kind {k}" for k in range(kinds)])[
            rng.integers(kinds, size=rows)
        ]
    table["member"], table["active"] = rng.random((2, rows)) < 0.3
    table["joined"] = pd.to_datetime(rng.integers(1.5e9, 1.7e9, rows), unit="s")
    table["score"] = np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows))
    lean = np.log(table.amount0) + table.count0 / 2 + (table.kind1 == "kind 1") + table.member
    return table.assign(label=np.where(lean + rng.logistic(size=rows) > 2, "left", "stayed"))


def speed(validation: bool) -> None:
    """Tables.

    sumfit learns 20 mixed columns from Parquet. Gradient boosting starts from a data frame in
    memory.
    """
    header("rows", "`sumfit learn`", "its memory", "gradient boosting's `fit`")
    for rows in (250_000, 1_000_000, 4_000_000):
        table = mixed_table(rows)
        with TemporaryDirectory() as folder:
            table.to_parquet(path := Path(folder, "table.parquet"))
            command = [
                sys.executable,
                "-c",
                MEASURED,
                json.dumps([["learn", f"{folder}/m", str(path)]]),
            ]
            done = subprocess.run(command, capture_output=True, text=True, check=True)
        taken, memory = map(float, done.stdout.splitlines()[-1].split())
        y, X = table.pop("label"), by_hand(table.assign(joined=table.joined.astype("int64")))
        theirs = seconds(lambda X=X, y=y: HistGradientBoostingClassifier(random_state=0).fit(X, y))
        row(f"{rows:,}", f"{taken:.1f} s", f"{memory / 2**20:.0f} MiB", f"{theirs:.1f} s")


if __name__ == "__main__":
    run_part(__doc__, accuracy, small, bases, speed)
