from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, kept_files, saved
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.base import BaseEstimator

from sumfit import Classifier, NoStreamError, Store, SumfitError
from sumfit.storage.places import file_name, stream_name

X, Y = blobs(240)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "models", budget="128KiB")


def test_a_stream_is_an_ordinary_model_that_others_may_change(cli, store):
    stream = store["acme"].partial_fit(X[:100], Y[:100])
    twin = Classifier(budget="128KiB").fit(X[:100], Y[:100])
    assert stream.path.read_bytes() == saved(twin)
    assert np.array_equal(stream.predict_proba(X), twin.predict_proba(X))
    cli("labels", "rename", stream.path, "c0", "first")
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


def test_deleting_leaves_nothing(store):
    store["acme"].partial_fit(X, Y).predict(X)
    (store.folder / ".acme.sumfit.tmp").write_bytes(b"what a crash left")
    del store["acme"]
    for call in [
        lambda: store["acme"].predict(X),
        lambda: store["acme"].forget(X, Y),
        lambda: store.delete("acme"),
    ]:
        with pytest.raises(NoStreamError):
            call()
    assert (kept_files(store.folder), store.cache.nbytes) == ([], 0)


def test_the_cache_is_bounded_and_holds_no_sums(tmp_path):
    store = Store(tmp_path, budget="1MiB", cache="600KiB")
    for name in "abcdefgh":
        store[name].partial_fit(X, Y).predict(X[:1])
        assert 0 < store.cache.nbytes <= 600 * 1024
    assert store.cached("g") and store.cached("h") and not store.cached("a")


def test_threads_and_retries_count_each_batch_once(store):
    def write(batch):
        rows = slice(batch % 24 * 10, batch % 24 * 10 + 10)
        Store(store.folder, budget="128KiB")["s"].partial_fit(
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
    own = {name for name in dir(Classifier) if name[0] != "_" and "_request" not in name}
    assert own - inherited <= set(dir(store["s"]))


def test_keys_are_kept_for_the_stated_number_of_writes_within_the_budget(store):
    kept = 128 * 1024 // 2560
    for key in [*range(kept), 0]:
        store["s"].partial_fit(X[:1], Y[:1], idempotency_key=str(key))
    assert store["s"].info()["rows"] == kept
    for key in [kept, 0]:
        store["s"].partial_fit(X[:1], Y[:1], idempotency_key=str(key))
    assert store["s"].info()["rows"] == kept + 2
    assert store["s"].path.stat().st_size <= 128 * 1024
