"""A file whose checksum is valid may still hold anything. It opens and works, or is refused."""

import bz2
import copy
import json
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from helpers import load_sample

import sumfit
from sumfit import ModelFileError, SumfitError
from sumfit.linalg.state import State
from sumfit.operations.reports import info
from sumfit.storage.format import decode, digest, encode

SAMPLES = sorted((Path(__file__).parent / "saved").glob("*/*.sumfit"))
ODD = [None, True, -1, 0, 1, 7, 2**40, 2**70, 0.5, -1e300, "", "x", "\ud800", [], [1], [[]], {}]
ODD += [{"x": 1}, float("nan"), float("inf"), ["x", "x"], "exact", "columns", "text", "any"]


def altered_json(value, rng):
    """One thing changed, removed or repeated, at any depth."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return copy.deepcopy(ODD[rng.integers(len(ODD))])
    keys = list(value) if isinstance(value, dict) else range(len(value))
    value, key, choice = copy.copy(value), keys[rng.integers(len(keys))], rng.random()
    if choice < 0.1:
        del value[key]
    elif choice < 0.2 and isinstance(value, list):
        value.append(value[key])
    else:
        value[key] = altered_json(value[key], rng)
    return value


def altered_array(array, rng):
    changed = array.copy()
    if array.size:
        huge = {"f": 1e30, "i": 2**30}.get(array.dtype.kind, 255)
        changed.flat[rng.integers(array.size)] = rng.choice([0, 1, huge])
    choices = [changed, changed, array[:-1], array[::-1], array.ravel(), array[None], array * 0]
    choices += [np.concatenate([array, array]), array.astype(np.float32), array.astype(np.int8)]
    choices += [-array, array * np.nan] if array.dtype.kind != "u" else []
    return choices[rng.integers(len(choices))]


def altered(state, rng):
    fields, arrays = state.fields, dict(state.arrays)
    texts = [name for name in ("labels", "tasks", "retired", "names", "annex") if name in arrays]
    choice = rng.random()
    if choice < 0.3:
        fields = altered_json(fields, rng)
    elif choice < 0.65:
        name = rng.choice([*texts, texts[-1]])
        unzip, rezip = (bz2.decompress, bz2.compress) if name == "annex" else (bytes, bytes)
        text = json.dumps(altered_json(json.loads(unzip(arrays[name].tobytes())), rng))
        arrays[name] = np.frombuffer(rezip(text.encode()), np.uint8)
    elif choice < 0.7:
        del arrays[rng.choice(list(arrays))]
    else:
        name = rng.choice(list(arrays))
        arrays[name] = altered_array(arrays[name], rng)
    return State(fields, arrays)


def uses(path, good):
    """Calls on the altered model, and on a good one that it is merged into."""
    model = sumfit.load(path)
    X = np.cos(np.outer(np.arange(1, 25), np.arange(model.n_features_in_)))
    y = np.resize(good.predict(X[:, :1].repeat(good.n_features_in_, 1)), len(X)).tolist()
    yield lambda: model.predict(X)
    yield lambda: copy.copy(model).partial_fit(X, y)
    yield lambda: copy.copy(good).merge(model, force=True)
    if hasattr(model, "forgetting"):
        yield model.forgetting
        return
    yield lambda: json.dumps(info(model.model_), allow_nan=False)
    yield lambda: (model.predict_sets(X), model.predict(X, abstain=0.1))
    yield lambda: copy.copy(model).partial_fit(X, y).forget(X, y, force=True)
    yield lambda: copy.copy(model).correct(X[:1], y[:1])
    yield lambda: json.dumps(model.history(), allow_nan=False)
    yield lambda: copy.copy(model).remove_task([*model.tasks_, "none"][0])
    yield lambda: copy.copy(model).retire_label([*model.classes_, "none"][0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_an_altered_file_is_refused_or_works(sample, tmp_path):
    state, good = decode(sample.read_bytes(), "sample"), load_sample(sample)
    rng, path, refused = np.random.default_rng(int(digest(state)[:8], 16)), tmp_path / "m", 0
    for _ in range(int(os.environ.get("SUMFIT_ALTERATIONS", 150))):
        try:
            path.write_bytes(encode(altered(state, rng)))
        except UnicodeError:  # the writer itself refuses a lone surrogate in the header
            continue
        try:
            calls = list(uses(path, good))
        except ModelFileError:
            refused += 1
            continue
        for call in calls:
            result = None
            with suppress(SumfitError):
                result = call()
            if hasattr(result, "model_"):  # what an operation gives can be saved and opened
                type(result.model_).from_bytes(result.model_.to_bytes(), "the result")
    assert refused > 50
