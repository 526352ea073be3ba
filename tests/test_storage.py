import errno
import json
import os
import resource
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import blobs, kept_files, reloaded, saved
from hypothesis import given, settings
from hypothesis import strategies as st

import sumfit
from sumfit import Classifier, ModelFileError, ParetoRegressor, SumfitError
from sumfit.linalg.state import State, pack, unpack
from sumfit.storage import places
from sumfit.storage.format import encode

X, Y = blobs()


def test_a_file_has_the_bytes_that_the_safetensors_library_writes():
    arrays = {"b": np.ones((2, 3)).T, "a": np.arange(3, dtype="u1"), "é": np.ones(0, ">f4")}
    data = encode(State({"name": 'a "é"\n'}, arrays))
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
    tensors = safetensors.numpy.load(data)
    assert all(np.array_equal(tensors[name], array) for name, array in arrays.items())
    assert data == safetensors.numpy.save(tensors, metadata)


@settings(max_examples=60)
@given(st.integers(0, 60), st.sampled_from([1, 7, 8, 100, 70_001]), st.integers(-(2**40), 2**40))
def test_packing_is_lossless_and_of_the_promised_size(bits, count, least):
    values = least + np.random.default_rng(bits).integers(2**bits, size=(count, 1))
    packing, data = pack(values)
    assert data.nbytes == State({}, {"values": values}).stored_bytes()
    assert np.array_equal(unpack(packing, data), values)


@pytest.mark.parametrize("dim", [5, 80])
def test_loaded_equals_saved(dim):
    X, y = blobs(dim=dim)
    model = Classifier(budget=100_000, seed=3).fit(X, y)
    twin = reloaded(model)
    assert twin.get_params() == model.get_params()
    assert np.array_equal(twin.predict_proba(X), model.predict_proba(X))


def test_the_file_is_plain_safetensors(tmp_path):
    Classifier(width=80).fit(X, Y).save(tmp_path / "m")
    assert json.loads(safetensors.numpy.load_file(tmp_path / "m")["labels"].tobytes())[0] == "c0"


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda data: b"", "empty or truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\0", "bytes added"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        (lambda data: data.replace(b'seed\\":0', b'seed\\":1'), "checksum"),
        (lambda data: data.replace(b'version\\":3', b'version\\":9'), "version 9.*Upgrade"),
        (lambda data: b"text,label\nhello,greeting\n", "not a sumfit model"),
        (lambda data: safetensors.numpy.save({"w": np.ones(9)}), "not a sumfit model"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, spoil, why):
    path = tmp_path / "bad.sumfit"
    path.write_bytes(spoil(saved(Classifier(width=80).fit(X, Y))))
    with pytest.raises(ModelFileError, match=f"bad.sumfit.*{why}"):
        sumfit.load(path)


def test_a_save_that_fails_midway_leaves_the_old_model(tmp_path):
    path = tmp_path / "m"
    old = Classifier(width=80).fit(X, Y).save(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    new = Classifier(memory="wide", width=2000).fit(X, Y)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match=str(path)):
            new.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sumfit.load(path).digest() == old.digest()
    assert kept_files(tmp_path) == ["m"]


def test_saving_keeps_permissions_and_links(tmp_path):
    path, link = tmp_path / "m", tmp_path / "link"
    model = Classifier(width=80).fit(X, Y).save(path)
    path.chmod(0o600)
    link.symlink_to(path)
    model.partial_fit(X, Y).save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert sumfit.load(path).digest() == model.digest()


def test_processes_learning_into_one_file_all_count(tmp_path):
    X, y = blobs(8000)
    runs = []
    for part in range(4):
        np.savez(tmp_path / f"{part}.npz", X=X[part::4], y=y[part::4])
        command = [sys.executable, "-m", "sumfit", "learn", "m", f"{part}.npz", "--budget", "1MiB"]
        threads = {"OMP_NUM_THREADS": str(1 + part % 2)}
        runs.append(subprocess.Popen(command, cwd=tmp_path, env=os.environ | threads))
    assert [run.wait() for run in runs] == [0] * 4
    assert (tmp_path / "m").read_bytes() == saved(Classifier(budget="1MiB").fit(X, y))


def test_the_lock_admits_one_writer_and_its_file_is_never_replaced(tmp_path):
    inside, most, locks = [], [], set()

    def change():
        inside.append(None)
        time.sleep(0)
        most.append(len(inside))
        locks.update((path.name, path.stat().st_ino) for path in tmp_path.glob("*/*"))
        return None, inside.pop()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: places.Files().edit(tmp_path / "m", change), range(500)))
    assert max(most) == 1
    assert locks == {(path.name, path.stat().st_ino) for path in tmp_path.glob("*/*")}
    assert len(locks) == 1


def test_many_models_leave_one_hidden_entry_which_all_the_folders_writers_may_use(tmp_path):
    tmp_path.chmod(0o1777)
    if os.geteuid() == 0:  # as when a container writes in a user's folder
        os.chown(tmp_path, 1234, 5678)
    quotas = [places.Quota(["*"], streams=9)]
    for name in "abcdefg":
        places.Files().edit(tmp_path / name, lambda: (b"model", None), quotas)
    (hidden,) = tmp_path.glob(".*")
    for field in ("st_mode", "st_uid", "st_gid"):
        assert getattr(hidden.stat(), field) == getattr(tmp_path.stat(), field)


@pytest.mark.parametrize("start", [Classifier(width=80), ParetoRegressor()], ids=repr)
def test_saving_does_not_undo_a_change_made_since_loading(tmp_path, start):
    path, y = tmp_path / "m", np.arange(len(X)) % 2
    (tmp_path / "link").symlink_to(path)
    first = start.fit(X, y).save(path).save(path)
    stale, fresh = sumfit.load(tmp_path / "link"), sumfit.load(path)
    fresh.partial_fit(X[:5] + 1, y[:5]).save(path).partial_fit(X[:5] + 2, y[:5]).save(path)
    for model in (stale, first):
        with pytest.raises(SumfitError, match="has changed since"):
            model.save(path)
    assert path.read_bytes() == saved(fresh)
    stale.save(tmp_path / "other").save(path, force=True)
    assert path.read_bytes() == saved(stale)
    loaded = sumfit.load(path)
    path.unlink()
    with pytest.raises(SumfitError, match="has changed since"):
        loaded.save(path)
    first.save(path)  # as a checkpoint does, once the last has been moved away
    fresh.fit(X[:50], y[:50]).save(path)  # a new model replaces a file, as it always does


def test_a_save_waits_for_a_reader_where_open_files_cannot_be_replaced(tmp_path, monkeypatch):
    """As on Windows, which these tests do not run on."""
    refusals, replace = [PermissionError(errno.EACCES, "in use")] * 3, Path.replace

    def replace_once_free(draft, target):
        if refusals:
            raise refusals.pop()
        return replace(draft, target)

    monkeypatch.setattr(places, "SHARING_SECONDS", 10)
    monkeypatch.setattr(Path, "replace", replace_once_free)
    model = Classifier(width=80).fit(X, Y).save(tmp_path / "m")
    assert (refusals, sumfit.load(tmp_path / "m").digest()) == ([], model.digest())


def test_a_save_flushes_the_drive_on_macos(tmp_path, monkeypatch):
    model, commands = Classifier(width=80).fit(X, Y), []
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", lambda descriptor, command: commands.append(command))
    monkeypatch.setattr(sys, "platform", "darwin")
    with places.replacing(tmp_path / "m") as file:
        file.write(model.model_.to_bytes())
    assert commands == [51, 51]  # the file, and then its folder


def test_a_save_does_not_raise_once_the_file_has_changed(tmp_path, monkeypatch):
    def fsync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "this file system cannot sync a folder")

    monkeypatch.setattr(os, "fsync", fsync_files_only)
    model = Classifier(width=80).fit(X, Y).save(tmp_path / "m")
    assert sumfit.load(tmp_path / "m").digest() == model.digest()
