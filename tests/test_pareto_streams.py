"""Pareto models in a store and through the server, against the estimators."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import TICKETS, saved, texts_and_labels
from servers import Server

import sumfit
from sumfit import BudgetError, ParetoClassifier, ParetoRegressor, Store, SumfitError

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 3))
NORTH, SOUTH = X @ [1, 1, 0] + RNG.normal(size=120), X @ [1, -1, 0] + RNG.normal(size=120)
LABELS = np.array([*"abc"])[(X + RNG.normal(size=X.shape)).argmax(axis=1)]


def two_sites(model):
    return model.partial_fit(X, NORTH, task="north").partial_fit(X, SOUTH, task="south")


def test_a_stream_has_the_estimators_methods_and_bytes(address, tmp_path):
    stream = two_sites(Store(address).regressor("prices", basis="poly:2"))
    twin = two_sites(ParetoRegressor("poly:2"))
    for model in (stream, twin):
        model.set_preferences(model.best_under_caps("north", {"south": 2}))
    again = Store(address).regressor("prices")
    assert np.allclose(again.predict(X), twin.predict(X)) and np.allclose(again.coef_, twin.coef_)
    assert again.info()["forgetting"] == pytest.approx(twin.forgetting())
    assert saved(again.load()) == saved(twin)
    again.remove_task("north").save(tmp_path / "copy")
    assert np.allclose(stream.predict(X), sumfit.load(tmp_path / "copy").predict(X))
    assert stream.preferences_ == {"south": 1}
    assert abs(stream.set_params(ridge=1e6).coef_).max() < 1e-4 and stream.info()["penalised"]


def test_retries_count_once_and_threads_lose_nothing(tmp_path):
    stream, shard = Store(tmp_path).regressor("s"), ParetoRegressor().fit(X, SOUTH, task="south")
    for _ in range(2):
        stream.merge(shard, force=True, idempotency_key="merge")

    def learn(row):
        stream.partial_fit(X[[row]], NORTH[[row]], task="north", idempotency_key=row)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(learn, [*range(20)] * 2))
    assert Store(tmp_path).regressor("s").info()["rows"] == {"south": 120, "north": 20}
    with pytest.raises(SumfitError, match="another request"):
        stream.remove_task("south", idempotency_key="merge")


def test_each_kind_of_stream_refuses_the_others_calls(tmp_path):
    store = Store(tmp_path, budget="16KiB")
    store["labels"].partial_fit(X, LABELS)
    classifier = store.pareto_classifier("odds").partial_fit(X, LABELS)
    assert np.allclose(
        classifier.predict_proba(X), ParetoClassifier().fit(X, LABELS).predict_proba(X)
    )
    before = store.read("odds")
    for call, words in [
        (lambda: store["odds"].predict(X), "Open it with store.regressor"),
        (lambda: store["odds"].partial_fit(X, LABELS), "is a Pareto model"),
        (lambda: store.regressor("labels").predict(X), "is not a Pareto model"),
        (lambda: store.regressor("odds").partial_fit(X, NORTH), "predicts labels"),
        (lambda: store.regressor("odds").predict(X), "predicts labels"),
        (lambda: store.regressor("new", loss=sumfit.Huber()), "by name"),
    ]:
        with pytest.raises(SumfitError, match=words):
            call()
    with pytest.raises(BudgetError, match="budget is 16 KiB"):
        store.regressor("new", basis="fourier:200").partial_fit(X, NORTH)
    assert store.read("odds") == before and "new" not in store


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server") / "streams"
    with Server(folder, "--budget", "512KiB") as server, server.client() as client:
        yield client


def post(http, path, status=200, **body):
    reply = http.post(f"/streams/{path}", json=body)
    assert reply.status_code == status, reply.text
    return reply.json()


def values(http, stream, inputs):
    return [each["value"] for each in post(http, f"{stream}/predict", inputs=inputs)["predictions"]]


def test_a_regression_is_served(http):
    rows, tasks = X.tolist(), ["north"] * 120 + ["south"] * 120
    body = {"inputs": rows * 2, "targets": [*NORTH, *SOUTH], "task": tasks}
    replies = [
        http.post("/streams/r/learn", json=body, headers={"Idempotency-Key": "k"}).json()
        for _ in range(2)
    ]
    assert [(r["rows"], r["replayed"]) for r in replies] == [(240, False), (240, True)]
    twin = two_sites(ParetoRegressor()).set_preferences({"north": 3, "south": 1})
    post(http, "r/tasks/prefer", preferences={"north": 3, "south": 1})
    for count in (1, 120):  # which the server's own process answers, and a worker
        assert values(http, "r", rows[:count]) == pytest.approx(twin.predict(X[:count]))
    assert http.get("/streams/r/tasks").json()["losses"] == pytest.approx(twin.task_losses())
    assert http.get("/streams/r").json()["coef"][0] == pytest.approx(twin.coef_)
    found = post(http, "r/evaluate", inputs=rows, targets=NORTH.tolist())
    assert found["r2"] == pytest.approx(twin.score(X, NORTH))

    data = http.get("/streams/r/model").content
    assert http.put(
        "/streams/copy/model", content=data, headers={"Idempotency-Key": "p"}
    ).is_success
    assert post(http, "copy/tasks/remove", task="north")["tasks"] == {"south": 120}
    shard = saved(ParetoRegressor().fit(X, NORTH, task="east"))
    assert http.post("/streams/copy/merge", content=shard).json()["rows"] == 240
    assert http.delete("/streams/copy").is_success


def test_texts_records_and_classes_are_served(http):
    texts = texts_and_labels(TICKETS / "january.csv")[0]
    targets = [[len(text), text.count(" ")] for text in texts]
    post(http, "t/learn", inputs=texts, targets=targets)
    expected = ParetoRegressor().fit(texts, targets).predict(texts[:2])
    assert np.allclose(values(http, "t", texts[:2]), expected)

    records = [{"size": x[0], "plan": "plus" if x[1] > 0 else None} for x in X]
    post(http, "c/learn", inputs=records, labels=LABELS.tolist(), pareto={"ridge": 0.01})
    (answer,) = post(http, "c/predict", inputs=records[:1], top=3)["predictions"]
    chances = ParetoClassifier(ridge=0.01).fit(records, LABELS).predict_proba(records[:1])[0]
    assert [each["confidence"] for each in answer["top"]] == pytest.approx(sorted(chances)[::-1])
    assert post(http, "c/learn", inputs=records[:1], labels=["a"])["rows"] == 121


def test_a_request_for_the_other_kind_of_stream_changes_nothing(http):
    inputs, labels, targets = X[:9].tolist(), LABELS[:9].tolist(), NORTH[:9].tolist()
    post(http, "n/learn", inputs=inputs, targets=targets)
    post(http, "l/learn", inputs=inputs, labels=labels)
    before = [http.get(f"/streams/{name}/model").content for name in "nl"]
    for path, body, words in [
        ("n/learn", {"labels": labels}, "takes targets"),
        ("n/learn", {"targets": targets[:2]}, "Give each input one number"),
        ("n/learn", {"targets": targets, "ids": [*range(9)]}, "takes no 'ids'"),
        ("n/learn", {"targets": targets, "pareto": {"basis": "poly:2"}}, "cannot change"),
        ("n/forget", {"labels": labels}, "cannot do this"),
        ("n/discover", {}, "cannot do this"),
        ("n/predict", {"precision": 0.9}, "only inputs and top"),
        ("l/learn", {"targets": targets}, "takes labels"),
        ("l/learn", {"labels": labels, "pareto": {}}, "not a Pareto model"),
        ("l/learn", {}, "labels: Field required"),
    ]:
        assert words in post(http, path, 422, inputs=inputs, **body)["detail"]
    assert "cannot do this" in post(http, "n/describe", 422, descriptions=["a"])["detail"]
    assert "do not merge" in http.post("/streams/l/merge", content=before[0]).text
    assert [http.get(f"/streams/{name}/model").content for name in "nl"] == before
