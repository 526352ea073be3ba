"""Promises about the project as a whole: its layers, its docs and its saved files."""

import ast
import json
import re
from pathlib import Path

import numpy as np
import pytest

import sumfit

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAVED = Path(__file__).parent / "saved"


def test_each_package_imports_only_from_those_above_it():
    layers = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs" / "method.md").read_text(), re.M)
    source = ROOT / "src" / "sumfit"
    assert set(layers) == {path.parent.name for path in source.glob("*/__init__.py")}
    for path in source.glob("*/**/*.py"):
        below = layers[layers.index(path.relative_to(source).parts[0]) + 1 :]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not any(node.module.startswith(f"sumfit.{name}") for name in below), path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_working_links_and_examples(page, tmp_path, monkeypatch):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [title.lower().replace(" ", "-") for title in titles], anchor
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)), {})


@pytest.mark.parametrize("path", sorted(SAVED.glob("*/*.sumfit")), ids=lambda path: path.stem)
def test_a_file_of_each_released_format_opens_whole(path, tmp_path):
    """These files are never written again. Each holds rows of the kind made here."""
    model, expected = sumfit.load(path), json.loads(path.with_suffix(".json").read_text())
    y = np.arange(12) % 3
    X = (
        np.cos(np.outer(y + 1, np.arange(model.n_features_in_)))
        + np.sin(np.arange(12))[:, None] / 2
    )
    model.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()
    found = [sorted(p) if isinstance(p, list) else p for p in model.predict(X).tolist()]
    assert np.allclose(found, expected["predictions"])
    if "digest" in expected:
        assert model.digest() == expected["digest"]
    if expected.get("forgets"):  # the features of a row must be what they were
        assert not len(model.forget(X, y).classes_)
