import csv
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import sumfit

TICKETS = Path(__file__).parents[1] / "examples" / "tickets"
RIGHTLY_LABELLED = [TICKETS / f"{name}.csv" for name in ("february", "held_out", "january")]
LABELLED = [*RIGHTLY_LABELLED, TICKETS / "mislabelled.csv"]
GERMAN = {
    "Mein Paket ist immer noch nicht angekommen": "delivery",
    "Wann wird meine Bestellung geliefert?": "delivery",
    "Mir wurde der Betrag zweimal abgebucht": "billing",
    "Die Rechnung ist viel zu hoch": "billing",
}


def blobs(rows=200, dim=80, classes=5, seed=0, noise=1.0):
    """Gaussian classes. Their centres depend on the shape alone, so seeds give fresh rows."""
    centres = np.random.default_rng([dim, classes]).normal(size=(classes, dim))
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(rows) % classes)
    return centres[y] + noise * rng.normal(size=(rows, dim)), np.array([f"c{c}" for c in y])


def saved(model):
    with TemporaryDirectory() as folder:
        model.save(Path(folder, "m"))
        return Path(folder, "m").read_bytes()


def reloaded(model):
    with TemporaryDirectory() as folder:
        model.save(Path(folder, "m"))
        return sumfit.load(Path(folder, "m"))


def random_batches(rows, rng, most=6):
    cuts = np.sort(rng.choice(np.arange(1, rows), rng.integers(most), replace=False))
    return np.split(rng.permutation(rows), cuts)


def texts_and_labels(*paths):
    rows = [row for path in paths for row in list(csv.reader(path.read_text().splitlines()))[1:]]
    return [text for text, _ in rows], [label for _, label in rows]


def features(data, name):
    with np.load(next((data / "features").glob(f"{name}*"))) as arrays:
        return [arrays[key] for key in ("X_train", "y_train", "X_test", "y_test")]


def kept_files(folder):
    """The names of all that is under a folder, but for the empty and nameless lock files."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return sorted(
        p.name for p in paths if p.stat().st_size or not p.match(".sumfit-locks/???.lock")
    )


def load_sample(path):
    """A file of ``tests/saved``. One of them was learned through this function."""

    def same(x):
        return x

    return sumfit.load(path, backbone=same if path.stem == "function" else None)
