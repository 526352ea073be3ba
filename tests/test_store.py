"""What every store must do, in a folder and in PostgreSQL alike."""

import bz2
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Event, Lock

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from helpers import blobs, kept_files, saved
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.base import BaseEstimator

from sumfit import Classifier, NoStreamError, Store, SumfitError, UnavailableError
from sumfit.errors import QuotaError
from sumfit.model import Outcome
from sumfit.storage import places
from sumfit.storage.places import Quota, file_name, stream_name
from sumfit.storage.postgres import Postgres
from sumfit.store.shared import Change, SaveQueue

X, Y = blobs(240)


@pytest.fixture
def store(address):
    return Store(address, budget="128KiB")


def test_a_stream_is_an_ordinary_model_that_others_may_change(cli, store, address):
    stream = store["acme"].partial_fit(X[:100], Y[:100])
    twin = Classifier(budget="128KiB").fit(X[:100], Y[:100])
    assert store.read("acme") == saved(twin)
    assert np.array_equal(stream.predict_proba(X), twin.predict_proba(X))
    assert "secret" not in cli("labels", "rename", f"{address}#acme", "c0", "first")
    assert "first" in stream.predict(X)
    store["copy"].merge(stream).forget(X[:100][Y[:100] == "c1"], ["c1"] * sum(Y[:100] == "c1"))
    assert (list(store), len(store["copy"].classes_)) == (["acme", "copy"], 4)


@settings(max_examples=200)
@given(
    st.text() | st.sampled_from(["..", "../x", "a/b", "C:\\x", "con", "%61", ".a.sumfit.lock", "A"])
)
def test_any_name_is_safe_or_refused(name):
    try:
        file = file_name(name)
    except SumfitError:
        assert not (name.strip() and name.isprintable() and len(name) < 17 and "/" not in name)
    else:
        assert stream_name(file) == name
        assert set(file.removesuffix(".sumfit")) <= set(
            "abcdefghijklmnopqrstuvwxyz0123456789_-%ABCDEF"
        )
        assert file.lower() != file_name(name.lower()).lower() or name == name.lower()


def test_deleting_leaves_nothing(tmp_path):
    store = Store(tmp_path)
    store["acme"].partial_fit(X, Y).predict(X)
    (tmp_path / ".acme.sumfit.tmp").write_bytes(b"what a crash left")
    del store["acme"]
    for call in [
        lambda: store["acme"].predict(X),
        lambda: store["acme"].forget(X, Y),
        lambda: store.delete("acme"),
    ]:
        with pytest.raises(NoStreamError):
            call()
    assert (kept_files(tmp_path), store.cache.nbytes) == ([], 0)


def test_the_cache_is_bounded_and_holds_no_sums(tmp_path):
    store = Store(tmp_path, budget="1MiB", cache="1MiB")
    for name in "abcdefgh":
        store[name].partial_fit(X, Y).predict(X[:1])
        assert 0 < store.cache.nbytes <= 2**20
    assert store.cached("g") and store.cached("h") and not store.cached("a")


def test_threads_and_retries_count_each_batch_once(store, address):
    def write(batch):
        rows = slice(batch % 24 * 10, batch % 24 * 10 + 10)
        Store(address, budget="128KiB")["s"].partial_fit(
            X[rows], Y[rows], idempotency_key=f"k{batch % 24}"
        )

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(48)))
    assert store["s"].digest() == Classifier(budget="128KiB").fit(X, Y).digest()


def test_a_key_cannot_be_reused_for_other_rows(store):
    store["s"].partial_fit(X[:9], Y[:9], idempotency_key=1)
    assert (
        store["s"].partial_fit(X[:9].tolist(), iter(Y[:9]), idempotency_key=1).info()["rows"] == 9
    )
    with pytest.raises(SumfitError, match="another request"):
        store["s"].partial_fit(X[9:18], Y[:9], idempotency_key=1)


def test_a_retry_is_known_however_its_arguments_are_given(store):
    other = Classifier(budget="128KiB").fit(X[100:], Y[100:])
    stream = store["s"].partial_fit(X[:100], Y[:100], idempotency_key="a")
    stream.partial_fit(y=list(Y[:100]), X=pd.DataFrame(X[:100]), classes=None, idempotency_key="a")
    stream.merge(other=other, idempotency_key="b").merge(other, False, idempotency_key="b")
    stream.set_prior({"c0": 1, "c1": 2}, idempotency_key="c")
    stream.set_prior(prior={"c1": 2, "c0": 1}, idempotency_key="c")
    assert stream.digest() == Classifier(budget="128KiB").fit(X, Y).digest()
    assert store["copy"].merge(other=stream).digest() == stream.digest()
    assert [stream.erase(X[:3], idempotency_key="d") for _ in range(2)] == [3, None]


def test_a_retry_is_known_by_its_images_pixels(tmp_path):
    def colours(images):
        return [np.asarray(image).mean(axis=(0, 1)) for image in images]

    def images(*names):
        return [Image.new("RGB", (8, 8), name) for name in names]

    stream = Store(tmp_path, backbone=colours)["s"]
    for _ in range(2):
        stream.partial_fit(images("red", "blue"), ["warm", "cold"], idempotency_key=1)
    assert stream.info()["rows"] == 2
    with pytest.raises(SumfitError, match="another request"):
        stream.partial_fit(images("red", "navy"), ["warm", "cold"], idempotency_key=1)


def test_a_stream_has_every_method_of_a_classifier(store):
    inherited = {*dir(BaseEstimator), "fit", "like", "feature_names_in_", "n_features_in_"}
    offered = {name for name in dir(Classifier) if name[0] != "_" and "_request" not in name}
    assert offered - inherited <= set(dir(store["s"]))


def test_keys_are_kept_for_the_stated_number_of_writes_within_the_budget(store):
    kept = 128 * 1024 // 2560
    for key in [*range(kept), 0]:
        store["s"].partial_fit(X[:1], Y[:1], idempotency_key=str(key))
    assert store["s"].info()["rows"] == kept
    for key in [kept, 0]:
        store["s"].partial_fit(X[:1], Y[:1], idempotency_key=str(key))
    assert store["s"].info()["rows"] == kept + 2
    assert len(store.read("s")) <= 128 * 1024


@pytest.mark.parametrize(
    "name", ["Acme Ltd", "a'; DROP TABLE sumfit_streams; --", "100%_", "日本#1"]
)
def test_a_stream_comes_and_goes_under_any_name(cli, store, address, name):
    store[name].partial_fit(X, Y).predict(X[:1])
    assert (list(store), name in store, "a/b" in store, "\0" in store) == (
        [name],
        True,
        False,
        False,
    )
    assert cli.json("info", f"{address}#{name.replace('%', '%25')}")["rows"] == 240
    assert store[name].load().digest() == store[name].digest()
    Store(address).delete(name)
    with pytest.raises(NoStreamError):
        store[name].predict(X)
    assert len(store) == 0


def test_a_read_sees_the_last_write_of_any_other_store(store, address):
    other = Store(address)
    for n in range(5):
        writer, reader = (store, other)[:: 1 if n % 2 == 0 else -1]
        writer["s"].partial_fit(X[f"c{n}" == Y], Y[f"c{n}" == Y])
        assert set(reader["s"].predict(X[f"c{n}" == Y])) == {f"c{n}"}


def test_writes_that_wait_share_a_save_and_fail_alone(store):
    store["s"].partial_fit(X[:40], Y[:40])
    saves, edit, release = [], store.place.edit, Event()

    def slow_edit(*arguments):
        saves.append(release.wait())
        return edit(*arguments)

    store.place.edit = slow_edit
    with ThreadPoolExecutor(8) as pool:
        good = [pool.submit(store["s"].partial_fit, X[n::5][8:], Y[n::5][8:]) for n in range(5)]
        bad = pool.submit(store["s"].forget, X + 1, Y)
        time.sleep(0.5)
        release.set()
    assert "never learned" in str(bad.exception()) and not any(f.exception() for f in good)
    assert len(saves) <= 2
    assert store["s"].digest() == Classifier(budget="128KiB").fit(X, Y).digest()


@pytest.mark.parametrize("limit", ["streams", "bytes"])
def test_a_large_store_is_not_counted_for_each_new_stream(address, monkeypatch, limit):
    monkeypatch.setattr(places, "SLOW_COUNT_SECONDS", 0)
    monkeypatch.setattr(places, "TICK_BYTES", 1000)
    model, counts = Classifier(width=2).fit(X[:2], Y[:2]).model_, []
    for owner in (places, Postgres):
        usage = owner._usage
        monkeypatch.setattr(owner, "_usage", lambda *given, f=usage: counts.append(1) or f(*given))
    quotas = [Quota(["*"], **{limit: 20 * (len(model.to_bytes()) if limit == "bytes" else 1)})]
    put, one, other = (
        [Change(lambda _: Outcome(model), model.settings)],
        Store(address),
        Store(address),
    )
    for n in range(4):
        one.apply(f"a{n}", put, quotas)
    assert len(counts) == (4 if limit == "bytes" and isinstance(one.place, Postgres) else 1)
    for n in range(15):  # by another writer, which has no quota
        other.apply(f"b{n}", put)
    one.apply("last", put, quotas)
    with pytest.raises(QuotaError):
        one.apply("too many", put, quotas)
    other.delete("b0")
    one.apply("in its place", put, quotas)
    assert len(one) == 20


def test_quotas_hold_among_concurrent_writers(store, address):
    model = Classifier(budget="128KiB").fit(X, Y).model_
    size, put = len(model.to_bytes()), [Change(lambda _: Outcome(model), store.settings)]

    def admitted(name, quota):
        try:
            return bool(Store(address).apply(name, put, [quota]))
        except QuotaError:
            return False

    assert admitted("other", Quota(["other"], 1))
    for start, quota in [("A ", Quota(["A *"], streams=3)), ("b", Quota(["b*"], bytes=3 * size))]:
        with ThreadPoolExecutor(6) as pool:
            assert sum(pool.map(admitted, [f"{start}{n}" for n in range(6)], [quota] * 6)) == 3
    assert admitted("other", Quota(["*"], 1, 1))  # since it adds nothing


def test_copying_is_the_backup_and_the_restore(cli, store, address):
    for name in ("a", "B"):
        store[name].partial_fit(X, Y, idempotency_key="first")
    assert cli.json("copy", address, "backup")["copied"] == 2
    store["a"].forget(X[:9], Y[:9])
    del store["B"]
    assert "--overwrite" in cli.refusal("copy", address, "backup")
    cli("copy", "backup", address, "--overwrite")
    assert [
        store[name].partial_fit(X, Y, idempotency_key="first").info()["rows"] for name in store
    ] == [240] * 2
    del store["B"]
    found = cli.json("copy", address, "backup", "--delete")
    assert (found["unchanged"], found["deleted"], list(Store("backup"))) == (1, 1, ["a"])
    good = store.read("a")
    Store("backup").path("a").write_bytes(good[:100] + good[101:])
    assert "damaged" in cli.refusal("copy", "backup", address, "--overwrite")
    assert store.read("a") == good
    cli("copy", address, "backup", "--overwrite")  # which mends the backup
    assert Store("backup").read("a") == good
    assert "no folder" in cli.refusal("copy", "nowhere", address, "--delete")


def test_a_readout_larger_than_the_cache_is_solved_once(tmp_path):
    store = Store(tmp_path, cache="100KiB")
    store["small"].partial_fit(X[:, :3], Y).predict(X[:1, :3])
    store["large"].partial_fit(*blobs(600, classes=30)).predict(X[:1])
    assert store.cached("large") and store.cached("small")


@pytest.mark.filterwarnings("ignore:Some of its inputs|No task with a preference")
def test_a_retry_of_a_call_made_under_the_last_release_is_known(tmp_path):
    """Models hold these digests, so no name or order of arguments that went into one may change."""
    x, y = [[n % 5, n % 7, n] for n in range(40)], ["abcd"[n % 4] for n in range(40)]
    shard = Classifier(columns="embeddings").fit([[9, 9, 99], [8, 8, 88]], ["a", "b"])
    rows, texts = Store(tmp_path, columns="embeddings")["rows"], Store(tmp_path)["texts"]
    for stream, method, arguments, named, digest in [
        (rows, "partial_fit", [x[:20], y[:20]], {}, "f56c74cb4a49458026b4a80c"),
        (
            rows,
            "partial_fit",
            [np.array(x[20:]), y[20:]],
            {"task": "late"},
            "ea80430c66e047180f9a887f",
        ),
        (rows, "merge", [shard], {}, "4930d7b2471938d159cae635"),
        (rows, "subtract", [shard], {"force": True}, "a72493f9da332fdae11c0845"),
        (rows, "forget", [x[:1], y[:1]], {}, "e91d19e361fcbcae8ececfe5"),
        (rows, "erase", [x[1:2]], {}, "9deb9451cd846e48a126211a"),
        (rows, "correct", [[[1, 2, 3]], ["b"]], {}, "e1f8089df1d2727c03d62952"),
        (rows, "undo_correction", [[[1, 2, 3]], ["b"]], {}, "3a9c636f7296e8014021f01a"),
        (rows, "calibrate", [np.array(x) + 0.5], {}, "e33485b03c74eed27ec04cfd"),
        (rows, "rename_label", ["a", "e"], {}, "b38ec8af5570854caba170e5"),
        (rows, "merge_labels", [["b", "c"], "f"], {}, "277998bbeb8ca7c365c74a49"),
        (rows, "retire_label", ["d"], {}, "b6afab67780fe13e998b1882"),
        (rows, "set_prior", [{"e": 2}], {}, "281856ac20fd9b8ba4cfaae3"),
        (rows, "set_preferences", [{"late": 1}], {}, "2f17db8c6a395cf06e16c46a"),
        (rows, "set_params", [], {"keep": 3, "half_life": None}, "fcf6a92b928626c235945683"),
        (rows, "remove_task", ["late"], {}, "4b115a40bd9af4d31d4b13f6"),
        (rows, "shrink", ["1MiB"], {}, "549c3e12f522fa0a65271eda"),
        (texts, "describe", [["login", "billing"]], {}, "90a9d8a906fe96384e4dd7f0"),
    ]:
        call = partial(getattr(stream, method), *arguments, **named)
        call(idempotency_key=f"{method}{len(named)}")
        data = stream.path.read_bytes()
        keys = json.loads(bz2.decompress(safetensors.numpy.load(data)["annex"].tobytes()))["keys"]
        assert keys[-1] == digest, method
        call(idempotency_key=f"{method}{len(named)}")
        assert stream.path.read_bytes() == data, method


@pytest.mark.filterwarnings("ignore:Expired")
def test_no_call_that_only_reads_changes_a_stream(store, address, tmp_path):
    for task in range(3):
        store["s"].partial_fit(X[task::3], Y[task::3], task=task)
    store["s"].calibrate(*blobs(60, seed=1))
    data = store.read("s")
    other = Store(address, budget="64KiB", memory="compact", keep=1)  # all only for new streams
    for stream in (store["s"], other["s"]):
        for method in ("predict", "predict_proba", "decision_function", "top_k", "predict_sets"):
            getattr(stream, method)(X)
        stream.out_of_scope(X), stream.worth_labelling(X), stream.score(X, Y), stream.suspects(X, Y)
        stream.history(), stream.estimate(), stream.info(), stream.digest()
        stream.export(tmp_path / "graph.onnx").save(tmp_path / "copy", force=True)
        stream.load().set_params(keep=1).partial_fit(X + 1, Y)
        assert store.read("s") == saved(stream) == data
    with pytest.raises(NoStreamError):
        store["none"].predict(X)
    assert list(store) == ["s"]


def test_a_write_that_is_interrupted_as_it_waits_does_not_count():
    queue = SaveQueue(Lock())
    with pytest.raises(KeyboardInterrupt), queue.joined("interrupted"):
        raise KeyboardInterrupt
    with queue.joined("first") as first, queue.joined("second") as second:
        assert list(queue.batches_up_to(first)) == [[first, second]]
        assert list(queue.batches_up_to(second)) == []
    assert isinstance(second.result, UnavailableError)  # since nothing has told how its save went


def test_a_prediction_does_not_change_how_sure_an_adapted_stream_is(tmp_path):
    shutil.copy(Path(__file__).parent / "saved" / "2" / "adapted.sumfit", tmp_path)
    stream = Store(tmp_path)["adapted"]
    x = blobs(12, stream.info()["dim"])[0]
    before = stream.load().predict_proba(x)
    assert np.array_equal(stream.predict_proba(x), before)
    assert np.array_equal(stream.load().predict_proba(x), before)
