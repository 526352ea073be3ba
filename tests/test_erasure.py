"""No front end reports an input as gone while it is in the file.

The oracle is a list of the copies that were learned, and a model that learns just those.
"""

import bz2
import json
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import blobs, reloaded, saved
from servers import Server

import sumfit
from sumfit import Classifier, SumfitError

BUDGET = "64KiB"
X, Y = blobs(3000, classes=3)


class InPython:
    """Each front end's calls return the count that erase gave, and raise if they are refused."""

    def __init__(self, path):
        self.path, self.model = path, Classifier(budget=BUDGET)

    def __call__(self, call, *arguments, **named):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            answer = getattr(self.model, call)(*arguments, **named)
        self.notes = " ".join(str(warning.message) for warning in caught)
        self.model.save(self.path)
        return answer


class InStore(InPython):
    def __init__(self, path):
        self.path, self.model = path, sumfit.Store(path.parent / "store", budget=BUDGET)[path.name]


class OnCommandLine:
    def __init__(self, path, cli):
        self.path, self.cli = path, cli

    def __call__(self, call, *given, force=False):
        rows, shard = self.path.with_suffix(".npz"), self.path.with_suffix(".shard")
        if call == "merge":
            given[0].save(shard)
        elif isinstance(given[0], np.ndarray):
            np.savez(rows, **dict(zip("Xy", given, strict=False)))
        words = {
            "partial_fit": lambda: ["learn", self.path, rows, "--budget", BUDGET, "--force"],
            "forget": lambda: ["forget", self.path, rows],
            "erase": lambda: ["erase", self.path, rows],
            "correct": lambda: ["correct", self.path, "-i", rows, "--new-label"],
            "undo_correction": lambda: ["correct", self.path, "-i", rows, "--undo"],
            "merge": lambda: ["merge", self.path, shard],
            "rename_label": lambda: ["labels", "rename", self.path, *given],
            "merge_labels": lambda: ["labels", "merge", self.path, *given[0], "--into", given[1]],
            "retire_label": lambda: ["labels", "retire", self.path, *given],
            "set_prior": lambda: ["labels", "prior", self.path, *(f"{k}=2" for k in given[0])],
        }[call]()
        outcome = self.cli.run(*words, *["--force"] * force, "--json")
        if outcome.code:
            raise SumfitError(outcome.err)
        self.notes = outcome.err
        return json.loads(outcome.out).get("erased")


class OverHttp:
    def __init__(self, path, http):
        self.path, self.http, self.url = path, http, f"/streams/{path.parent.name}-{path.name}"

    def __call__(self, call, *given, force=False):
        route, keys, more = {
            "partial_fit": ("learn", ["inputs", "labels"], {}),
            "forget": ("forget", ["inputs", "labels"], {"force": force}),
            "erase": ("erase", ["inputs"], {"force": force}),
            "correct": ("correct", ["inputs", "labels"], {}),
            "undo_correction": ("correct", ["inputs", "labels"], {"undo": True}),
            "merge": ("merge", [], {}),
            "rename_label": ("labels/rename", ["old", "new"], {}),
            "merge_labels": ("labels/merge", ["labels", "into"], {}),
            "retire_label": ("labels/retire", [], {"labels": list(given)}),
            "set_prior": ("labels/prior", ["prior"], {}),
        }[call]
        if call == "merge":
            body = {"content": saved(given[0]), "params": {"force": force}}
        else:
            values = [v.tolist() if isinstance(v, np.ndarray) else v for v in given]
            body = {"json": dict(zip(keys, values, strict=False)) | more}
        reply = self.http.post(f"{self.url}/{route}", **body)
        if reply.status_code == 422:
            raise SumfitError(reply.text)
        self.notes = " ".join(reply.raise_for_status().json()["notes"])
        self.path.write_bytes(self.http.get(f"{self.url}/model").content)
        return reply.json().get("erased")


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server") / "streams"
    with Server(folder, "--backbone", "none", "--budget", BUDGET) as server, server.client() as own:
        yield own


@pytest.fixture(params=["python", "store", "commands", "http"])
def front_end(request, tmp_path, cli):
    return {
        "python": lambda name: InPython(tmp_path / name),
        "store": lambda name: InStore(tmp_path / name),
        "commands": lambda name: OnCommandLine(tmp_path / name, cli),
        "http": lambda name: OverHttp(tmp_path / name, request.getfixturevalue("http")),
    }[request.param]


def digest_of(rows, labels, width):
    return Classifier(width=width).fit(rows, labels).digest()


def names_in(path):
    arrays = safetensors.numpy.load_file(path)
    texts = [arrays["labels"].tobytes(), arrays["retired"].tobytes()]
    return b"".join([*texts, bz2.decompress(arrays["annex"].tobytes())]).decode()


class Oracle:
    """Runs random operations on three inputs, and tracks what the model must hold of them."""

    def __init__(self, run, dim, background, rng):
        self.run, self.rng, self.force = run, rng, background > 500
        self.rest = X[:background, :dim], Y[:background]
        self.inputs = blobs(30, classes=3, seed=1)[0][blobs(30, classes=3, seed=1)[1] == "c0"]
        self.inputs = self.inputs[:3, :dim]
        self.copies, self.corrections, self.shards = Counter(), {}, []
        run("partial_fit", *self.rest)

    def step(self):
        row, label = int(self.rng.integers(3)), str(self.rng.choice(["c1", "c2", "own1", "own2"]))
        actions = [self.learn, self.correct, self.forget] * 2
        actions += [self.undo, self.erase, self.merge, self.subtract, self.relabel, self.set_prior]
        before = self.run.path.read_bytes()
        try:
            self.rng.choice(actions)(row, label, self.inputs[[row]])
        except SumfitError:
            assert self.run.path.read_bytes() == before
        self.check()

    def labels_of(self, row):
        return [label for own, label in self.copies.elements() if own == row]

    def learn(self, row, label, x):
        self.run("partial_fit", x, [label])
        self.copies[row, label] += 1

    def merge(self, row, label, x):
        shard = Classifier(budget=BUDGET).fit(x, [label])
        self.run("merge", shard, force=True)
        self.copies[row, label] += 1
        self.shards.append((row, label, shard))

    def subtract(self, *_):
        if self.shards and isinstance(self.run, InPython):
            row, label, shard = self.shards.pop()
            if self.copies[row, label] or not self.force:
                self.run("subtract", shard, force=self.force)
                assert self.copies[row, label]
                assert row not in self.corrections
                self.copies[row, label] -= 1

    def correct(self, row, label, x):
        self.run("correct", x, [label])
        self.corrections[row] = label

    def undo(self, row, label, x):
        self.run("undo_correction", x, [self.corrections.get(row, label)])
        del self.corrections[row]

    def forget(self, row, label, x):
        # Force is a promise that the row was learned, or at least corrected, with this label.
        known = [*self.labels_of(row), *filter(None, [self.corrections.get(row)])]
        if self.force and not known:
            return
        label = str(self.rng.choice(known + [label] * (not self.force)))
        try:
            self.run("forget", x, [label], force=self.force)
        except SumfitError:
            assert label not in known or (self.force and label == self.corrections.get(row))
            raise
        assert label in known
        gone = [label] if self.copies[row, label] else self.labels_of(row)
        self.copies -= Counter((row, own) for own in gone)
        self.corrections.pop(row, None)
        if self.force:
            assert "cannot tell" in self.run.notes
        else:
            assert ("still in the model" in self.run.notes) == bool(self.labels_of(row))

    def erase(self, row, label, x):
        try:
            count = self.run("erase", x, force=True)
        except SumfitError:
            assert self.force
            raise
        assert count == len(self.labels_of(row)) + (row in self.corrections)
        self.copies -= Counter((row, own) for own in self.labels_of(row))
        self.corrections.pop(row, None)

    def relabel(self, row, label, x):
        old, new = self.rng.permutation(["own1", "own2"]).tolist()
        self.run(*(("rename_label", old, new) if row else ("merge_labels", [old], new)))
        renamed = ((own, new if k == old else k) for own, k in self.copies.elements())
        self.copies = Counter(renamed)
        self.corrections = {own: new if k == old else k for own, k in self.corrections.items()}

    def set_prior(self, row, label, x):
        self.run("set_prior", {label: 2.0, "c0": 2.0})

    def check(self):
        model = sumfit.load(self.run.path)
        present = {label for _, label in self.copies.elements()} | set(self.corrections.values())
        assert all((n in names_in(self.run.path)) == (n in present) for n in ("own1", "own2"))
        for row, label in self.corrections.items():
            model.undo_correction(self.inputs[[row]], [label])
        assert not model.model_.metadata.corrections
        copies = list(self.copies.elements())
        rows = np.vstack([self.rest[0], *(self.inputs[row] for row, _ in copies)])
        labels = [*self.rest[1], *(label for _, label in copies)]
        assert model.digest() == digest_of(rows, labels, model.width_)


@pytest.mark.parametrize("background", [60, 3000], ids=["fingerprints", "no fingerprints"])
@pytest.mark.parametrize("dim", [12, 80])
def test_random_operations_on_the_same_rows(front_end, dim, background):
    for seed in range(3):
        rng = np.random.default_rng([seed, dim, background])
        oracle = Oracle(front_end(f"m{seed}"), dim, background, rng)
        for _ in range(40):
            oracle.step()


@pytest.mark.parametrize("labels", [["c0"], ["c1"], ["c1", "c0"], ["c0", "c1"]])
def test_a_corrected_row_is_forgotten_under_either_label_or_both(front_end, labels):
    run, x = front_end("m"), X[100:][Y[100:] == "c0"][:1]
    run("partial_fit", X[:100], Y[:100])
    before = run.path.read_bytes()
    run("partial_fit", x, ["c0"])
    run("correct", x, ["c1"])
    run("forget", x.repeat(len(labels), axis=0), labels)
    assert run.path.read_bytes() == before


def test_without_fingerprints_a_row_and_its_correction_go_together_or_not_at_all():
    start = Classifier(budget=BUDGET).fit(X[:1000], Y[:1000])
    refused = 0
    for row in range(12):
        x, label, other = X[[row]], [Y[row]], ["c1" if Y[row] == "c0" else "c0"]
        expected = digest_of(np.delete(X[:1000], row, 0), np.delete(Y[:1000], row), start.width_)
        for corrected in (label, other):
            model = reloaded(start).correct(x, corrected).forget(x, label, force=True)
            assert model.digest() == expected
        try:
            model = reloaded(start).correct(x, other).forget(x, other, force=True)
            assert model.digest() == expected
        except SumfitError as refusal:
            assert "Undo the correction" in str(refusal)
            refused += 1
    assert 0 < refused < 12  # a row in the sample of fingerprints needs no guess


def test_erase_finds_every_correction_or_is_refused():
    model = Classifier(budget=BUDGET).fit(X[:100], Y[:100])
    before = saved(model)
    for row in range(100, 190):  # more than the annex's own share holds
        model.correct(X[[row]], ["c1" if row % 10 == 0 else Y[row]])
    emptied = reloaded(model)
    assert emptied.erase(X[100:190]) == 90
    assert saved(emptied) == before
    with pytest.warns(UserWarning, match="erase takes only IDs"):
        for row in range(190, 230):
            model.correct(X[[row]], [Y[row]])
    assert len(saved(model)) <= 64 * 1024
    with pytest.raises(SumfitError, match="Cannot find these inputs"):
        model.erase(X[100:190])


def test_subtract_says_when_copies_remain():
    shard = Classifier(width=99).fit(X[:10], Y[:10])
    model = Classifier(width=99).fit(X[:100], Y[:100]).merge(shard, force=True)
    with pytest.warns(UserWarning, match="still in the model") as caught:
        model.subtract(shard)
    assert caught[0].filename == __file__


def test_a_shard_cannot_be_subtracted_from_under_a_correction():
    shard = Classifier(width=99).fit(X[100:120], Y[100:120])
    model = Classifier(width=99).fit(X[:100], Y[:100]).merge(shard).correct(X[[100]], ["new"])
    with pytest.raises(SumfitError, match="have been corrected"):
        model.subtract(shard)


@pytest.mark.parametrize("dim", [12, 80])
def test_erasing_rows_with_several_labels_or_none(dim):
    rng, names = np.random.default_rng(0), np.array(list("abcde"))
    rows = X[rng.integers(20, size=100), :dim]
    labels = [names[rng.random(5) < 0.4].tolist() for _ in rows]
    model, kept = Classifier(width=99).fit(rows, labels), ~np.isin(rows[:, 0], X[:8, 0])
    assert model.erase(X[:8, :dim], force=True) == (~kept).sum()
    rest = [own for own, stays in zip(labels, kept, strict=True) if stays]
    assert saved(model) == saved(Classifier(width=99).fit(rows[kept], rest))


@pytest.mark.parametrize(("dim", "hidden"), [(12, True), (80, False)])
def test_erasing_a_retired_label_or_an_unknown_input(front_end, dim, hidden):
    run, own = front_end("m"), Y[:100] == "c0"
    run("partial_fit", X[:100, :dim], Y[:100])
    run("set_prior", {"c0": 2.0, "c1": 2.0})
    run("retire_label", "c0")
    assert ("c0" in names_in(run.path)) == hidden
    left = own.sum() if hidden else 0
    assert run("erase", np.vstack([X[:100][own], X[100:102]])[:, :dim]) == left
    assert f"no trace of {own.sum() + 2 - left} of the inputs" in run.notes
    assert "c0" not in names_in(run.path)


def test_erasing_texts_on_the_command_line(cli, tickets):
    cli("learn", "m", tickets / "january.csv", "--width", 500)
    before = Path("m").read_bytes()
    cli("learn", "m", tickets / "february.csv")
    cli("correct", "m", "Where is my invoice?", "delivery")
    assert "Erased 0 rows and 1 correction" in cli("erase", "m", "Where is my invoice?")
    assert "febuary.csv does not exist" in cli.refusal("erase", "m", "febuary.csv")
    assert cli.json("erase", "m", "--input", tickets / "february.csv")["copies"] == 16
    assert Path("m").read_bytes() == before
