import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, kept_files, saved, texts_and_labels
from huggingface_hub.constants import HF_HUB_CACHE

import sumfit
from sumfit import Classifier
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import TEXT

SMALL = ("--budget", "256KiB")


def test_the_main_job(cli, tickets):
    cli("learn", "m", tickets / "january.csv", "--text", "text", "--label", "topic", *SMALL)
    assert cli.json("learn", "m", tickets / "february.csv")["new_classes"] == [
        "app_bug",
        "cancel_plan",
    ]
    (prediction,) = cli.json("predict", "m", "my parcel is late", "--top", 3)["predictions"]
    assert prediction["label"] == "delivery"
    assert len(prediction["top"]) == 3
    assert "delivery" in cli("predict", "m", "my parcel is late")
    assert len(cli.json("predict", "m", "--input", tickets / "held_out.csv")["predictions"]) == 12
    assert cli.json("evaluate", "m", tickets / "held_out.csv")["accuracy"] > 0.8
    info = cli.json("info", "m")
    assert (info["rows"], info["classes"]["login"]) == (48, 8)
    assert info["columns"] == {"text": "text", "label": "topic"}
    rows = texts_and_labels(tickets / "january.csv", tickets / "february.csv")
    assert info["digest"] == Classifier(budget="256KiB").fit(*rows).digest()
    assert info["digest"] in cli("info", "m")


def test_merge_forget_and_shrink_keep_the_laws(cli, tickets):
    first, second = tickets / "january.csv", tickets / "february.csv"
    cli("learn", "a", first, "--width", 500)
    cli("learn", "b", second, "--width", 500)
    cli("learn", "joint", second, first, "--width", 500)
    cli("merge", "merged", "a", "b")
    cli("merge", "b", "a")
    assert Path("merged").read_bytes() == Path("b").read_bytes() == Path("joint").read_bytes()
    cli("forget", "merged", second)
    assert Path("merged").read_bytes() == Path("a").read_bytes()
    assert "february.csv line 2: it was never learned" in cli.refusal("forget", "merged", second)
    cli("shrink", "a", "--budget", "64KiB", "-o", "shrunk")
    cli("learn", "small", first, "--budget", "64KiB")
    assert Path("shrunk").read_bytes() == Path("small").read_bytes()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
def test_npz_gives_the_model_that_python_does(cli, save, order):
    X, y = blobs(2500)
    y = np.unique(y, return_inverse=True)[1]
    save("e.npz", X_train=np.asarray(X, order=order), y_train=y, X_test=X[:7], y_test=y[:7])
    cli("learn", "m", "e.npz", *SMALL)
    assert Path("m").read_bytes() == saved(Classifier(budget="256KiB").fit(X, y))
    assert cli.json("evaluate", "m", "e.npz")["rows"] == 7


def test_memory_does_not_grow_with_the_file(cli):
    def peak(rows):
        X, y = blobs(rows, 200)
        np.savez("e.npz", X=X, y=y)
        tracemalloc.start()
        cli("learn", f"m{rows}", "e.npz", "--budget", "64KiB")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(200_000) < 1.2 * peak(70_000)


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["learn", "m", "absent.csv"], "absent.csv does not exist"),
        (["learn", "rows.csv", "m"], "rows.csv is not a sumfit model"),
        (["learn", "m", "m"], "m is a model, not data"),
        (["learn", "m", "rows.csv", "./rows.csv"], "named twice"),
        (["learn", "m", "rows.csv", "--text", "body"], "no column 'body'. Its columns are 'text'"),
        (["learn", "m", "rows.csv", "--seed", "1"], "seed is 0, not 1"),
        (["learn", "m", "rows.csv", "--budget", "64KiB"], "shrink"),
        (["learn", "m", "rows.csv", "--width", "64"], "cannot change"),
        (["learn", "m", "rows.csv", "renamed.csv"], "renamed.csv has no column"),
        (["learn", "m", "e.npz"], "does not say which encoder"),
        (["learn", "new", "rows.csv", "--budget", "1KiB"], "least that would do"),
        (["learn", "new", "rows.csv", "--budget", "big"], "not a size"),
        (["learn", "new", "rows.csv", "--method", "exact:seed=1", "--seed", "2"], "given twice"),
        (["learn", "new", "pickled.npz"], "pickled objects"),
        (["learn", "new", "cut.npz"], "cut.npz is not a readable .npz"),
        (["learn", "absent/m", "rows.csv"], "folder of absent/m does not exist"),
        (["learn", ".", "rows.csv"], "is a folder"),
        (["predict", "absent", "hello"], "no model absent"),
        (["predict", "m", "hello", "-i", "rows.csv"], "either"),
        (["evaluate", "m", "e.npz"], "80 features"),
        (["predict", "m", "rows.csv"], "give --input rows.csv"),
        (["merge", "m", "copy"], "count twice"),
        (["merge", "m", "narrow"], "narrow the model for good"),
        (["merge", "m", "m"], "named twice"),
        (["merge", "m", "vectors"], "different encoders"),
        (["shrink", "m", "--budget", "64KiB", "-o", "rows.csv"], "rows.csv exists"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(cli, arguments, why):
    Path("rows.csv").write_text("text,label\nhello there,a\ngoodbye now,b\n")
    Path("renamed.csv").write_text("body,kind\nhello there,a\n")
    X, y = blobs(20)
    np.savez("e.npz", X=X, y=y)
    np.savez("pickled.npz", X=X, y=y.astype(object))
    Path("cut.npz").write_bytes(Path("e.npz").read_bytes()[:-50])
    cli("learn", "m", "rows.csv", *SMALL)
    Path("copy").write_bytes(Path("m").read_bytes())
    Classifier(budget="64KiB").fit(["something else"], ["c"]).save("narrow")
    cli("learn", "vectors", "e.npz", *SMALL)
    before = {path: path.read_bytes() for path in Path().glob("[!.]*")}
    assert why in cli.refusal(*arguments)
    assert {path: path.read_bytes() for path in Path().glob("[!.]*")} == before


def test_labels_reach_the_terminal_as_text(cli):
    Classifier().fit([[0], [1]], ["[red]a", "\x1b[2Jb"]).save("m")
    shown = cli("info", "m")
    assert "[red]a" in shown
    assert "\\x1b[2Jb" in shown


def test_a_pipe_is_read_as_a_file(tmp_path):
    command = [sys.executable, "-m", "sumfit", "learn", tmp_path / "m", "-"]
    subprocess.run(command, input=b"x;y\n1,5;a\n2,5;b\n", check=True)
    assert sumfit.load(tmp_path / "m").predict([[1.4]]) == ["a"]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "sumfit", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "typer" in imports
    assert "numpy" not in imports


@pytest.mark.parametrize("command", ["info", "predict", "export", "pareto info"])
def test_a_command_imports_no_slow_library_before_it_needs_one(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "sumfit", *command.split(), "--help"]
    imports = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    assert not [name for name in ("pyarrow", "sklearn", "matplotlib") if name in imports]


@pytest.mark.parametrize("rows", [200, 20_000], ids=["fingerprints", "a sample of them"])
@pytest.mark.parametrize("memory", ["exact", "compact"])
def test_a_file_is_not_learned_twice_unless_that_is_meant(cli, memory, rows):
    X, y = blobs(rows)
    half, flags = rows // 2, ["--memory", memory, "--budget", "64KiB"]
    for name, part in [("a", slice(half)), ("b", slice(half, None)), ("copy", slice(half))]:
        np.savez(f"{name}.npz", X=X[part][::-1], y=y[part][::-1])
    assert "every row of copy.npz" in cli.refusal("learn", "m", "a.npz", "copy.npz", *flags)
    cli("learn", "m", "a.npz", *flags)
    cli("learn", "m", "b.npz")
    before = Path("m").read_bytes()
    assert "every row of a.npz" in cli.refusal("learn", "m", "a.npz")
    assert Path("m").read_bytes() == before
    np.savez("grown.npz", X=np.vstack([X, X[:half] + 1]), y=[*y, *y[:half]])
    assert "% of the inputs of grown.npz" in cli.refusal("learn", "m", "grown.npz")
    assert cli.json("learn", "m", "a.npz", "--force")["rows"] == rows + half


def test_a_run_leaves_only_the_model(tmp_path, tickets):
    Encoder.of(TEXT.default_encoder, TEXT, None)  # so that its files are in the cache
    folders = {name: str(tmp_path) for name in ("HOME", "XDG_CACHE_HOME", "HF_HOME", "TMPDIR")}
    # ONNX Runtime keeps quiet by itself where it takes the machine for a CI runner.
    env = {"PATH": os.environ["PATH"], "HF_HUB_CACHE": HF_HUB_CACHE, **folders}
    command = [sys.executable, "-m", "sumfit", "learn", "m", tickets / "january.csv", *SMALL]
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
    assert kept_files(tmp_path) == ["m"]


def test_a_large_file_is_opened_once_to_look_and_once_for_each_pass(cli, monkeypatch):
    X, y = blobs(3000, 20)
    pd.DataFrame(X).add_prefix("x").assign(label=y).to_csv("t.csv", index=False)
    opened, real = [], Path.open
    monkeypatch.setattr(Path, "open", lambda p, *a, **k: opened.append(p.name) or real(p, *a, **k))
    assert cli.json("learn", "m", "t.csv")["rows"] == 3000
    assert opened.count("t.csv") == 4  # the passes sample its columns, check it and learn it
