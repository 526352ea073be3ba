"""Promises about the project as a whole: its layers, its docstrings and its saved files."""

import ast
import bz2
import inspect
import json
import re
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import numpy as np
import pytest
from helpers import load_sample

import sumfit
from sumfit.storage.format import decode, header_of

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "sumfit"
SAVED = Path(__file__).parent / "saved"


def imports_by_module():
    """Each module's imports from the project, wherever in the file they stand."""
    paths = {
        ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in SOURCE.rglob("*.py")
    }
    found = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module in paths:
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                found[module] |= {name if name in paths else node.module for name in inner}
    return found


def test_imports_point_one_way():
    page = (ROOT / "docs" / "contributing.md").read_text()
    layers = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", page, re.M)
    assert {path.parent.name for path in SOURCE.glob("*/__init__.py")} <= set(layers)
    imports = imports_by_module()
    del imports["sumfit"], imports["sumfit.__main__"]  # which name everything
    list(TopologicalSorter(imports).static_order())  # raises on a circle

    def layer(module):
        name = f"{module}.".split(".")[1]
        return layers.index(name) if name in layers else -1

    assert [(a, b) for a, own in imports.items() for b in own if layer(b) > layer(a)] == []


def test_no_folder_is_too_full_to_take_in():
    folders = Counter(path.parent for path in SOURCE.rglob("*.py"))
    assert max(folders.values()) <= 14


def test_learning_one_more_text_stays_within_a_few_files():
    model = sumfit.Classifier().fit(["where is my parcel?", "I was charged twice"], ["a", "b"])
    visited = set()
    sys.setprofile(lambda frame, event, _: visited.add(Path(frame.f_code.co_filename)))
    try:
        model.partial_fit(["I forgot my password"], ["c"])
    finally:
        sys.setprofile(None)
    package = Path(sumfit.__file__).parent
    network = package / "encoders" / "runtime"  # which a reader may take as given
    assert 0 < sum(p.is_relative_to(package) and p.parent != network for p in visited) <= 26


@pytest.mark.parametrize("name", [name for name in sumfit.__all__ if "Error" not in name])
def test_public_calls_document_their_arguments(name):
    public = getattr(sumfit, name)
    methods = inspect.getmembers(public, inspect.isfunction) if inspect.isclass(public) else []
    own = [f for n, f in methods if n[0] != "_" and f.__module__.startswith("sumfit.e")]
    for call in [public, *own] if name != "Loss" else []:
        text = inspect.getdoc(call)
        for argument in inspect.signature(call).parameters.keys() - {"self"}:
            assert re.search(rf"\b{argument}\b|are those of", text), (call, argument)


def saved_form(path):
    return header_of(path.read_bytes(), path.name)["fields"]["form"]


def contents(path):
    """Every value in a file, by where it stands. A later format may add more."""

    def flat(value, where):
        if not isinstance(value, dict):
            return {} if value is None else {where: value}
        return {k: v for key, inner in value.items() for k, v in flat(inner, (*where, key)).items()}

    fields, arrays = decode(path.read_bytes(), path.name)
    annex = json.loads(bz2.decompress(arrays.pop("annex").tobytes())) if "annex" in arrays else {}
    return flat(fields | {"annex": annex} | {k: v.tolist() for k, v in arrays.items()}, ())


@pytest.mark.parametrize("path", sorted(SAVED.glob("*/*.sumfit")), ids=lambda path: path.stem)
def test_a_file_of_each_released_format_opens_whole(path, tmp_path):
    """These files are never written again. Each holds rows of the kind made here."""
    model, expected = load_sample(path), json.loads(path.with_suffix(".json").read_text())
    y = np.arange(12) % 3
    X = (
        np.cos(np.outer(y + 1, np.arange(model.n_features_in_)))
        + np.sin(np.arange(12))[:, None] / 2
    )
    model.save(tmp_path / "again")
    old, new = (contents(file) for file in (path, tmp_path / "again"))
    assert old.items() <= new.items()
    found = model.predict(X).tolist()
    if getattr(model.model_, "multilabel", False):
        found = list(map(sorted, found))
    assert found == expected["predictions"] or np.allclose(found, expected["predictions"])
    if "digest" in expected and saved_form(path) != "columns":  # which becomes a table's form
        assert model.digest() == expected["digest"]
    if "confidences" in expected:  # a calibrated model keeps the readout that it was calibrated on
        assert np.allclose(model.predict_proba(X).max(axis=1), expected["confidences"], atol=1e-3)
    if expected.get("forgets"):  # the features of a row must be what they were
        assert not len(model.forget(X, y).classes_)
