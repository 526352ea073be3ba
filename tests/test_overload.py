"""The server's limits, its fairness, and its description of itself."""

import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from threading import Event

import numpy as np
import psutil
import pytest
from helpers import GERMAN, blobs, saved
from servers import Server

import sumfit
from sumfit import Classifier
from sumfit.encoders import MULTILINGUAL
from sumfit.encoders.kinds import TEXT

X, Y = blobs(100)
ROWS = {"inputs": X.tolist(), "labels": Y.tolist()}
ONE = {"inputs": ROWS["inputs"][:1], "labels": ROWS["labels"][:1]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("streams")


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--backbone", "none", "--request-memory", "128MiB", "--timeout", 2) as up:
        yield up


@pytest.fixture
def http(server):
    with server.client() as client:
        yield client


def begun(server, path, length, sent=b""):
    """A connection on which a request has been started."""
    line = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    head = f"POST /streams/{path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {length}\r\n\r\n"
    line.sendall(head.encode() + sent)
    return line


def test_a_request_is_refused_for_its_first_fault_or_for_its_memory(http):
    for body, status in [
        ({"inputs": ["a"], "labels": [None] * 10_000}, 422),
        ({"inputs": [None] * 2_000_000, "labels": [1]}, 422),
        ({"inputs": [[[]] * 4_000_000], "labels": [1]}, 413),
        (ROWS, 200),
    ]:
        reply = http.post("/streams/heavy/learn", json=body)
        assert (reply.status_code, len(reply.content) < 1000) == (status, True), reply.text


def test_many_inputs_against_many_classes_fit_the_memory(http, folder):
    rows = np.random.default_rng(0).normal(size=(4000, 16)).round(2)
    model = Classifier(columns="embeddings").fit(rows, np.arange(4000)).save(folder / "many.sumfit")
    found = http.post("/streams/many/predict", json={"inputs": rows.tolist()}).json()
    assert [answer["label"] for answer in found["predictions"]] == model.predict(rows).tolist()


def test_streams_that_wait_for_a_lock_hold_up_no_other(server, http, folder):
    store, release, names = sumfit.Store(folder), Event(), [f"held{n}" for n in range(6)]
    with ThreadPoolExecutor(12) as pool:
        taken = {name: Event() for name in names}
        for name in names:
            pool.submit(store.place.edit, name, lambda n=name: (taken[n].set(), release.wait()))
            taken[name].wait()
        waiting = [pool.submit(http.post, f"/streams/{name}/learn", json=ONE) for name in names]
        try:
            assert http.post("/streams/free/learn", json=ONE).status_code == 200
            assert not any(sent.done() for sent in waiting)
        finally:
            release.set()
        assert [sent.result().json()["rows"] for sent in waiting] == [1] * 6


def test_concurrent_writes_each_get_their_own_answer(http):
    bodies = [{key: values[n::10] for key, values in ROWS.items()} for n in range(10)]
    bodies.insert(5, {"inputs": [[1.0]], "labels": ["c0", "c1"]})
    with ThreadPoolExecutor(11) as pool:
        replies = list(pool.map(lambda body: http.post("/streams/all/learn", json=body), bodies))
    assert replies.pop(5).status_code == 422
    assert sorted(reply.json()["rows"] for reply in replies) == list(range(10, 101, 10))
    assert http.get("/streams/all/model").content == saved(Classifier().fit(X, Y))


def test_stalled_clients_are_limited_and_then_cut_off(server, http):
    with ExitStack() as stack:
        lines = [begun(server, "slow/learn", 16_000_000, bytes(15_000_000)) for _ in range(3)]
        idle = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 30))
        answers = sorted(stack.enter_context(line).recv(4096) for line in lines)
        assert [answer[9:12] for answer in answers] == [b"408", b"408", b"429"]
        assert b"retry-after: 1" in answers[2]
        with suppress(ConnectionResetError):
            assert idle.recv(1) == b""
    assert http.post("/streams/slow/learn", json=ROWS).status_code == 200


def test_replies_that_are_not_read_are_limited_too(server, folder):
    Classifier(memory="wide").fit(X, Y).save(folder / "large.sumfit")
    with ExitStack() as stack:
        lines = [socket.create_connection(("127.0.0.1", server.port), 30) for _ in range(6)]
        for line in map(stack.enter_context, lines):
            line.sendall(b"GET /streams/large/model HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
        assert {line.recv(12)[9:] for line in lines} == {b"200", b"429"}


def test_a_restore_replaces_even_a_damaged_stream_and_counts_once(http, folder):
    backup, key = saved(Classifier().fit(X, Y)), {"Idempotency-Key": "restore"}
    (folder / "lost.sumfit").write_bytes(backup[:-1])
    assert http.put("/streams/lost/model", content=backup[:-1]).status_code == 422
    assert http.put("/streams/lost/model", content=backup).status_code == 200
    assert http.get("/streams/lost/model").content == backup
    for rows in (100, 101):
        assert http.put("/streams/lost/model", content=backup, headers=key).json()["rows"] == rows
        http.post("/streams/lost/learn", json=ONE)


def test_killed_workers_are_replaced(server, http):
    for process in psutil.Process(server.process.pid).children(recursive=True):
        if process.ppid() != server.process.pid:
            process.kill()
    statuses = [http.post("/streams/again/learn", json=ONE).status_code for _ in range(2)]
    assert statuses[1] == 200 and statuses[0] in (200, 503)


def test_quotas_dead_workers_and_shutdown(tmp_path):
    keys = tmp_path / "keys.toml"
    keys.write_text(
        '[[keys]]\nkey = "few-streams"\nstreams = ["a*"]\nmax_streams = 1\n'
        '[[keys]]\nkey = "few-bytes"\nstreams = ["b*"]\nmax_bytes = "12KiB"\n'
    )
    flags = "--keys", keys, "--api-key", "root-key", "--backbone", "none", "--max-streams", 3
    with Server(tmp_path / "streams", *flags, "--workers", 2, "--timeout", 1) as server:

        def call(key, method, path, body=None):
            with server.client(Authorization=f"Bearer {key}") as http:
                return http.request(method, path, json=body)

        for key, name, body, status in [
            ("few-streams", "a1", ROWS, 200),
            ("few-streams", "a2", ONE, 403),
            ("few-streams", "a1", ONE, 200),
            ("few-bytes", "b1", ONE, 200),
            ("few-bytes", "b1", ROWS, 403),
            ("root-key", "c1", ONE, 200),
            ("root-key", "c2", ONE, 403),
        ]:
            assert call(key, "POST", f"/streams/{name}/learn", body).status_code == status

        with ThreadPoolExecutor(8) as pool:
            send = partial(call, "few-bytes", "POST", "/streams/b1/learn")
            assert [reply.status_code for reply in pool.map(send, [ROWS, ONE] * 4)] == [
                403,
                200,
            ] * 4

        def cached():
            text = call("root-key", "GET", "/metrics").text
            return sum(map(float, re.findall(r"^sumfit_cache_bytes (\S+)", text, re.M)))

        call("root-key", "POST", "/streams/a1/predict", {"inputs": ONE["inputs"]})
        assert cached() > 0
        workers = [p for p in psutil.Process(server.process.pid).children() if p.children()]
        for worker in workers:
            worker.kill()
        psutil.wait_procs(workers)
        assert cached() == 0
        processes = psutil.Process(server.process.pid).children(recursive=True)
        with begun(server, "a1/learn", 1000):
            os.kill(server.process.pid, signal.SIGTERM)
            server.process.wait(60)
        alive = psutil.wait_procs(processes, 5)[1]
        assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_each_stream_has_its_own_encoder(tmp_path):
    english, german = TEXT.default_encoder, {"inputs": list(GERMAN), "labels": [*GERMAN.values()]}
    flags = "--backbone", english, "--backbone", MULTILINGUAL
    with Server(tmp_path, *flags) as server, server.client() as http:
        long = {
            "inputs": ["My parcel is late. " * 400, "I was charged twice"],
            "labels": ["a", "b"],
        }
        assert http.post("/streams/en/learn", json=long).json()["cut"] == 1
        assert http.get("/streams/en").json()["digest"] == Classifier().fit(*long.values()).digest()
        http.post("/streams/de/learn", json=german | {"backbone": MULTILINGUAL})
        assert [http.get(f"/streams/{s}").json()["encoder"] for s in ("en", "de")] == [
            english,
            MULTILINGUAL,
        ]
        found = http.post("/streams/de/predict", json={"inputs": ["Где моя посылка?"]}).json()
        assert found["predictions"][0]["label"] == "delivery"
        refusal = http.post("/streams/en/learn", json=german | {"backbone": MULTILINGUAL})
        assert "cannot change" in refusal.json()["detail"]


def test_the_description_is_true(server, http, tmp_path):
    """A body that fits the schema may still be refused, as for more labels than inputs."""
    http.post("/streams/real/learn", json={"inputs": [[0.0], [1.0]], "labels": ["a", "b"]})
    (tmp_path / "real").mkdir()
    (tmp_path / "real" / "schemathesis.toml").write_text('[parameters]\nname = "real"\n')
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--exclude-checks", "positive_data_acceptance", "--phases", "fuzzing"]
    command += ["--max-examples", os.environ.get("SUMFIT_EXAMPLES", "10"), "--seed", "0"]
    (tmp_path / "any").mkdir()
    for name in ("real", "any"):
        done = subprocess.run(
            command + ["--exclude-method", "DELETE"] * (name == "real"),
            cwd=tmp_path / name,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-6000:]
