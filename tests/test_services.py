"""Embedding services, against a stand-in on loopback that keeps to the API's documented limits."""

import base64
import json
import os
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
from helpers import TICKETS, blobs, reloaded, saved, texts_and_labels
from servers import Server

import sumfit
from sumfit import Classifier, ServiceError, SumfitError
from sumfit.encoders import MINILM, networks
from sumfit.linalg.state import State
from sumfit.storage.format import decode, encode

X, Y = texts_and_labels(TICKETS / "january.csv")
KEY = "sk-very-secret"


class StandIn(ThreadingHTTPServer):
    """A text's embedding is the sum of a random vector for each word. Answers come reversed."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}/v1"
        self.name, self.requests = f"{self.address}#words", []
        self.weights, self.noise, self.most_texts = 0, 0.0, 2048
        self.failures = {}  # by the number of the request: a status, a body and headers

    def embedding(self, text):
        seeds = ([self.weights, zlib.crc32(word.encode())] for word in text.lower().split())
        vector = sum(np.random.default_rng(seed).normal(size=96) for seed in seeds)
        noise = np.random.default_rng(len(self.requests)).normal(size=96) * self.noise
        return (vector / np.linalg.norm(vector) + noise).astype("<f4")

    def answer(self, body):
        texts = body["input"]
        if len(self.requests) in self.failures:
            return self.failures[len(self.requests)]
        if len(texts) > self.most_texts:
            return 413, {"error": {"message": "too many inputs"}}, {}
        sizes = [len(text.encode()) for text in texts]
        assert min(sizes) > 0 and max(sizes) <= 8192 and sum(sizes) <= 300_000
        vectors = (base64.b64encode(self.embedding(text)).decode() for text in texts)
        data = [{"index": n, "embedding": vector} for n, vector in enumerate(vectors)]
        return 200, {"data": data[::-1]}, {}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.path == "/v1/embeddings"
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((time.monotonic(), str(self.headers), body))
        status, content, headers = self.server.answer(body)
        self.send_response(status)
        for header in (headers | {"content-type": "application/json"}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setenv("SUMFIT_SERVICE_KEY", KEY)
    with StandIn() as running:
        Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()
    networks.forget_loaded()


@pytest.mark.parametrize("most_texts", [2048, 5])
def test_a_model_is_that_of_the_services_vectors(service, most_texts):
    service.most_texts = most_texts
    model = Classifier(service.name).fit(X, Y)
    vectors = [service.embedding(text) for text in X]
    assert np.allclose(model.predict_proba(X), Classifier().fit(vectors, Y).predict_proba(vectors))
    assert model.describe({"weather": "rain snow"}).predict(["snow"]) == ["weather"]
    assert max(model.explain("the snow")["words"], key=lambda w: w["weight"])["word"] == "snow"


def test_requests_keep_to_the_apis_limits(service):
    wide = [f"{n} " + "\U0001f600 " * 126 for n in range(600)]
    texts = ["", " \n", "a" + " " * 9000 + "b", "x" * 50_000, *wide]
    assert len(Classifier(service.name).fit(X, Y).predict(texts)) == len(texts)


def test_it_waits_as_long_as_it_is_told(service):
    service.failures = {1: (429, {}, {"retry-after": "1"})}
    Classifier(service.name).fit(X, Y)
    assert service.requests[1][0] - service.requests[0][0] >= 1


@pytest.mark.parametrize(
    ("failure", "why"),
    [
        (
            (401, {"error": {"message": f"Wrong key: {KEY}."}}, {}),
            r"answered 401 \(Wrong key: \.\.\.",
        ),
        ((307, {}, {"location": "/elsewhere"}), "answered 307"),
        ((200, {"data": [{"index": 0, "embedding": [1.0]}]}, {}), "an embedding for each"),
        ((200, "a web page", {}), "an embedding for each"),
    ],
)
def test_a_failure_midway_changes_nothing_and_shows_no_key(service, failure, why):
    model = Classifier(service.name).fit(X, Y)
    before, service.failures = saved(model), {len(service.requests) + 3: failure}
    with pytest.raises(ServiceError, match=why) as refusal:
        model.partial_fit([f"text {n}" for n in range(2000)], ["new"] * 2000)
    assert saved(model) == before and KEY not in f"{refusal.value} {before}"
    assert all(f"Bearer {KEY}" in headers for _, headers, _ in service.requests)


def test_openais_own_key_goes_to_no_other_service(service, monkeypatch):
    monkeypatch.delenv("SUMFIT_SERVICE_KEY")
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway: {KEY}")
    Classifier(service.name).fit(X, Y)
    assert KEY not in str(service.requests)


@pytest.mark.parametrize("key", [f"Bearer {KEY}", f"{KEY}\nmore", f"{KEY}\u200b"])
def test_a_badly_pasted_key_is_refused_unseen(service, monkeypatch, key):
    monkeypatch.setenv("SUMFIT_SERVICE_KEY", key)
    with pytest.raises(ServiceError, match=r"^The service's key has a space[^-]*$"):
        Classifier(service.name).fit(X, Y)


@pytest.mark.parametrize("form", ["http://me:{}@HOST#m", "http://HOST?key={}#m", "http://HOST/{}"])
@pytest.mark.parametrize("beside", ["", f"{MINILM}+", "a+b+"])
def test_an_address_that_may_hold_a_secret_is_refused_unseen(service, form, beside):
    name = beside + form.format(KEY).replace("HOST", service.address.removeprefix("http://"))
    with pytest.raises(SumfitError, match="no password or query") as refusal:
        Classifier(name).fit(X, Y)
    assert KEY not in str(refusal.value) and not service.requests


@pytest.mark.parametrize("beside", ["", f"{MINILM}+"])
def test_an_address_in_a_file_is_not_called_unless_it_is_given(service, cli, monkeypatch, beside):
    name, table = beside + service.name, TICKETS / "february.csv"
    cli("learn", "m", TICKETS / "january.csv", "--backbone", name)
    cli("embed", table, "-o", "e.npz", "--backbone", name)
    service.requests.clear()
    cli("learn", "from-embeddings", "e.npz")
    cli("merge", "merged", "m")
    for command in [
        *(["predict", model, "hello"] for model in ("m", "merged", "from-embeddings")),
        *(["learn", "m", table], ["learn", "shard", table, "--like", "m"]),
        *(["describe", "m", "weather"], ["explain", "m", "hello"], ["erase", "m", "hello"]),
        ["embed", table, "-o", "again.npz", "--like", "m"],
    ]:
        assert "not called unless you give it" in cli.refusal(*command)
    with pytest.raises(SumfitError, match="not called unless"):
        Classifier.like(sumfit.load("m")).fit(X, Y)
    assert sumfit.load("m").backbone is None and not service.requests
    answer = cli("predict", "m", X[0], "--backbone", name)
    monkeypatch.setenv("SUMFIT_SERVICES", f"http://127.0.0.1:1/v1, {service.address}/embeddings")
    assert sumfit.load("m").backbone == name
    assert cli("predict", "m", X[0]) == answer and Y[0] in answer


@pytest.mark.parametrize("kind", ["text", "image", "vector", "any"])
@pytest.mark.parametrize("beside", ["", f"{MINILM}+"])
def test_no_record_passes_an_address_off_as_the_users_choice(service, tmp_path, kind, beside):
    fields, arrays = decode(saved(Classifier().fit(*blobs())), "m")
    encoder = {"name": beside + service.name, "kind": kind, "fingerprint": "0"}
    encoder["probe"] = [[], [1.0] * 16]
    (tmp_path / "m").write_bytes(encode(State(fields | {"encoder": encoder}, arrays)))
    assert sumfit.load(tmp_path / "m").backbone is None


def test_a_changed_model_is_noticed_and_rounding_noise_is_not(service, monkeypatch):
    monkeypatch.setenv("SUMFIT_SERVICES", service.address)
    service.noise = 2e-3
    model = Classifier(service.name).fit(X, Y)
    model.merge(Classifier(service.name).fit(["rain"], ["weather"]))
    assert reloaded(model).predict(X).tolist() == Y
    service.weights = 1
    for known in (model, reloaded(model)):
        with pytest.raises(ServiceError, match="now gives other embeddings"):
            known.predict(X)
    with pytest.raises(SumfitError, match="different encoders"):
        model.merge(Classifier(service.name).fit(X, Y))


def test_erasing_says_that_noise_hides_rows_and_their_embeddings_find_them(service, cli):
    service.noise, table = 1e-3, TICKETS / "january.csv"
    cli("embed", table, "-o", "e.npz", "--backbone", service.name)
    cli("learn", "m", "e.npz")
    before = Path("m").read_bytes()
    for command in (["erase", "m", X[0]], ["forget", "m", table]):
        assert "from call to call" in cli.refusal(*command, "--backbone", service.name)
    assert Path("m").read_bytes() == before
    assert cli.json("erase", "m", "--input", "e.npz")["erased"] == len(X)


def test_a_store_and_a_server_call_only_the_service_that_they_were_given(service, tmp_path):
    store, again = (sumfit.Store(tmp_path / "streams", backbone=service.name) for _ in range(2))
    store["ours"].partial_fit(X, Y)
    assert again["ours"].predict(X[:1]) == Y[:1]
    other = saved(Classifier(f"{service.address}#other").fit(X, Y))
    with (
        Server(tmp_path / "streams", "--backbone", service.name, env=os.environ) as server,
        server.client() as http,
    ):
        rows = {"inputs": X, "labels": Y}
        assert http.post("/streams/new/learn", json=rows).json()["rows"] == len(X)
        assert http.get("/streams/new").json()["digest"] == store["ours"].digest()
        asked = {"inputs": X[:1], "explain": True}
        assert http.post("/streams/ours/predict", json=asked).json()["predictions"][0][
            "explanation"
        ]
        service.requests.clear()
        assert "this server runs" in http.put("/streams/other/model", content=other).text
        assert not service.requests
        service.failures = {1: (401, {"error": KEY}, {})}
        reply = http.post("/streams/ours/predict", json={"inputs": X[:1]})
        assert reply.status_code == 502 and KEY not in reply.text + server.log.read_text()
