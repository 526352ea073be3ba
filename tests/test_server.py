"""The real server, on loopback."""

import base64
import bz2
import io
import json
import re
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import GERMAN, blobs, saved, texts_and_labels
from PIL import Image
from servers import Server, write_through_kills

import sumfit
from sumfit import Classifier
from sumfit.linalg.state import State
from sumfit.operations import NEEDS_NO_STREAM, OPERATIONS, READS, Data
from sumfit.storage.format import encode

X, Y = blobs(100)
ROWS = {"inputs": X.tolist(), "labels": Y.tolist()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "streams"


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--budget", "512KiB") as running:
        yield running


@pytest.fixture
def http(server):
    with server.client() as client:
        yield client


def post(http, path, **body):
    reply = http.post(f"/streams/{path}", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_the_life_of_a_stream(http, tickets, folder, server):
    texts, labels = texts_and_labels(tickets / "january.csv")
    assert post(http, "Acme Ltd/learn", inputs=texts, labels=labels)["rows"] == 32
    twin = Classifier(budget="512KiB").fit(texts, labels)
    assert http.get("/streams/Acme Ltd/model").content == saved(twin)
    (answer,) = post(http, "Acme Ltd/predict", inputs=["my parcel is late"])["predictions"]
    assert (answer["label"], answer["confidence"]) == pytest.approx(
        twin.top_k(["my parcel is late"], 1)[0][0]
    )
    post(http, "Acme Ltd/correct", inputs=["my parcel is late"], labels=["refund"])
    assert (
        post(http, "Acme Ltd/predict", inputs=["my parcel is late"])["predictions"][0]["label"]
        == "refund"
    )
    post(http, "Acme Ltd/correct", inputs=["my parcel is late"], labels=["refund"], undo=True)
    post(http, "Acme Ltd/forget", inputs=texts[:3], labels=labels[:3])
    assert (
        http.get("/streams/Acme Ltd").json()["digest"]
        == twin.forget(texts[:3], labels[:3]).digest()
    )
    post(http, "Acme Ltd/labels/rename", old="login", new="account")
    post(http, "Acme Ltd/labels/merge", labels=["refund", "billing"], into="money")
    assert post(http, "Acme Ltd/labels/retire", labels=["delivery"])["erased"]
    assert http.get("/streams/Acme Ltd/labels").json()["classes"] == {"account": 8, "money": 16}
    files = [server.log, *filter(Path.is_file, folder.rglob("*"))]
    assert not any(b"parcel" in path.read_bytes() for path in files)
    assert "Acme Ltd" in http.get("/streams").json()["streams"]
    assert http.delete("/streams/Acme Ltd").status_code == 200
    assert http.post("/streams/Acme Ltd/predict", json={"inputs": ["hi"]}).status_code == 404
    assert not list(folder.glob("*cme*"))
    assert "/streams/{name}/learn" in http.get("/openapi.json").json()["paths"]


def test_concurrent_requests_share_batches_and_get_their_own_answers(server, http, tickets):
    texts, labels = texts_and_labels(tickets / "january.csv")
    post(http, "busy/learn", inputs=texts, labels=labels, memory="compact")

    def counts():
        return np.array(
            re.findall(r"sumfit_batch_rows_(?:count|sum) (\S+)", http.get("/metrics").text), float
        )

    before = counts()
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda text: post(http, "busy/predict", inputs=[text]), texts * 4))
    assert [reply["predictions"][0]["label"] for reply in replies] == labels * 4
    batches, rows = counts() - before
    assert batches < rows == 128


def test_fields_descriptions_and_explanations(http, tickets):
    texts, labels = texts_and_labels(tickets / "january.csv")
    rows = [{"subject": text, "body": "Thank you" if n else None} for n, text in enumerate(texts)]
    assert post(http, "mail/describe", descriptions=["login", "delivery"])["rows"] == 0
    assert (
        post(http, "mail/predict", inputs=["late parcel"])["predictions"][0]["label"] == "delivery"
    )
    post(http, "mail/learn", inputs=rows, labels=labels)
    twin = Classifier(budget="512KiB").describe(["login", "delivery"]).partial_fit(rows, labels)
    assert http.get("/streams/mail/model").content == saved(twin)
    row = {"subject": "Help", "body": "I forgot my password"}
    (answer,) = post(http, "mail/predict", inputs=[row], explain=True)["predictions"]
    assert (
        answer["explanation"]["words"][0]["word"]
        == twin.explain(row)["words"][0]["word"]
        == "password"
    )
    for body in [{"inputs": [row | {"id": "7"}]}, {"inputs": ["hi"] * 17, "explain": True}]:
        assert http.post("/streams/mail/predict", json=body).status_code == 422


def test_the_default_server_has_an_encoder_for_each_language_and_format(http, folder, tickets):
    german = {"inputs": list(GERMAN), "labels": list(GERMAN.values())}
    assert "multilingual" in post(http, "de/learn", **german)["notes"][0]
    assert (
        post(http, "de/predict", inputs=["Где моя посылка?"])["predictions"][0]["label"]
        == "delivery"
    )
    post(http, "en/learn", inputs=["where is my parcel?"], labels=["delivery"])
    assert "not English" in http.post("/streams/en/learn", json=german).json()["detail"]
    assert "not English" in post(http, "en/predict", inputs=german["inputs"])["notes"][0]
    old = (Path(__file__).parent / "saved" / "1" / "texts" / "default.sumfit").read_bytes()
    (folder / "old.sumfit").write_bytes(old)
    assert http.post("/streams/uploaded/merge", content=old).status_code == 200
    for name in ("old", "uploaded"):
        assert post(http, f"{name}/erase", inputs=["I was charged twice"])["erased"] == 1
        assert (
            post(http, f"{name}/predict", inputs=["late parcel"])["predictions"][0]["label"]
            == "delivery"
        )


def test_a_key_counts_a_write_once_and_cannot_be_reused(server):
    with server.client(**{"Idempotency-Key": "k1"}) as http:
        replies = [post(http, "once/learn", **ROWS) for _ in range(2)]
        assert [(r["rows"], r["replayed"]) for r in replies] == [(100, False), (100, True)]
        assert http.post("/streams/once/forget", json=ROWS).status_code == 422


def test_the_command_line_and_the_server_share_a_store(cli, http, folder):
    post(http, "shared/learn", **ROWS)
    post(http, "shared/predict", inputs=ROWS["inputs"][:1])
    cli("labels", "rename", folder / "shared.sumfit", Y[0], "renamed")
    assert (
        post(http, "shared/predict", inputs=ROWS["inputs"][:1])["predictions"][0]["label"]
        == "renamed"
    )


def test_uploads_merge_but_bring_no_encoder(http, folder, tmp_path):
    shards = [Classifier(budget="512KiB").fit(X[part::2], Y[part::2]) for part in range(2)]
    for shard in shards:
        assert (
            http.post("/streams/up/merge", content=saved(shard.set_prior("observed"))).status_code
            == 200
        )
    assert http.get("/streams/up").json()["prior"] == "observed"
    assert http.get("/streams/up").json()["digest"] == shards[0].merge(shards[1]).digest()
    fields, arrays = shards[1].model_.state()
    annex = np.frombuffer(bz2.compress(b'{"corrections": [[["c0"], 7, 1]]}'), np.uint8)
    foreign = {"name": str(tmp_path), "kind": "text", "fingerprint": "0"}
    for name, upload, why in [
        ("up", saved(shards[1]), "count twice"),
        ("bad", encode(State(fields | {"encoder": foreign}, arrays)), "this server runs"),
        ("bad", encode(State(fields, arrays | {"counts": 0 * arrays["counts"]})), "damaged"),
        ("up", encode(State(fields, arrays | {"annex": annex})), "damaged"),
        ("bad", saved(Classifier(width=80).fit(X, Y)), "budget of up to 512 KiB"),
        ("bad", b"not a model at all, just some words that go on", "not a sumfit model"),
    ]:
        reply = http.post(f"/streams/{name}/merge", content=upload)
        assert (reply.status_code, why in reply.text) == (422, True), reply.text
    (folder / "placed.sumfit").write_bytes(encode(State(fields | {"encoder": foreign}, arrays)))
    assert "this server runs" in http.post("/streams/placed/predict", json={"inputs": ["hi"]}).text
    assert "bad" not in sumfit.Store(folder)
    assert http.get("/streams/up").json()["digest"] == shards[0].digest()


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ('{"inputs": "ab", "labels": ["a", "b"]}', "body.inputs"),
        ('{"inputs": ["a"], "labels": ["a", "b"]}', "1 inputs but 2 labels"),
        ('{"inputs": ["a"], "labels": [null]}', "body.labels.0: A label is"),
        ('{"inputs": ["\\ud800"], "labels": ["a"]}', "nicode"),
        ('{"inputs": [[1, Infinity]], "labels": ["a"]}', "infinity at row 0"),
        ('{"inputs": [[1], [1, 2]], "labels": ["a", "b"]}', "differ in length"),
        ('{"inputs": ["a", "b"], "labels": ["Yes", "yes"]}', "differ only in case"),
        ('{"inputs": ["a"], "labels": ["a"], "budget": "1GiB"}', "up to 512 KiB"),
        ('{"inputs": ["a"], "labels": ["a"], "backbone": "other"}', "no text encoder 'other'"),
        ('{"inputs": [{"image": "aGk="}], "labels": ["a"]}', "row 0 cannot be read"),
        ('{"inputs": [{"image": "UDYgMSAxIDI1NSBhYmM="}], "labels": ["a"]}', "no image encoder"),
        ('{"inputs": [{"image": "UDYgNTAwMCA1MDAwIDI1NSA="}], "labels": ["a"]}', "Scale it down"),
        (
            '{"inputs": [{"a": 1}, {"a": {"b": 1}}], "labels": [1, 2]}',
            "body.inputs.1.a: Inputs are",
        ),
        ("{", "JSON"),
    ],
)
def test_a_bad_request_is_explained_and_leaves_nothing(http, folder, body, why):
    reply = http.post(
        "/streams/none/learn", content=body, headers={"Content-Type": "application/json"}
    )
    assert (reply.status_code, why in reply.json()["detail"]) == (422, True), reply.text
    assert not list(folder.glob("*none*"))


def test_requests_are_capped(http):
    assert http.post("/streams/s/merge", content=bytes(3_000_000)).status_code == 413
    assert http.post("/streams/s/merge", content=iter([bytes(300_000)] * 10)).status_code == 413
    assert http.post("/streams/s/predict", json={"inputs": ["a"] * 10_001}).status_code == 422


@pytest.mark.parametrize(
    "headers", [{"Origin": "https://site.example"}, {"Origin": "null"}, {"Host": "site.example"}]
)
def test_a_web_page_cannot_reach_a_server_without_keys(http, headers):
    assert http.post("/streams/page/learn", json=ROWS, headers=headers).status_code == 403


def test_other_addresses_need_a_key(cli, monkeypatch):
    monkeypatch.delenv("SUMFIT_API_KEY", raising=False)
    monkeypatch.setattr("uvicorn.run", None)  # so that a broken guard cannot listen
    assert "needs an API key" in cli.refusal("serve", "streams", "--host", "0.0.0.0")
    Path("keys.toml").write_text('[[keys]]\nkey = "long-enough"\nreadonly = true\n')
    assert "not a list of keys" in cli.refusal("serve", "streams", "--keys", "keys.toml")


def test_keys_workers_and_a_full_disk(tmp_path):
    keys = tmp_path / "keys.toml"
    keys.write_text(
        '[[keys]]\nkey = "team-key"\nstreams = ["team-*"]\n'
        '[[keys]]\nkey = "read-key"\nread_only = true\n'
        '[[keys]]\nkey = "backup-key"\nread_only = true\ndownload = true\n'
    )
    flags = "--keys", keys, "--api-key", "root-key", "--backbone", "none", "--workers", 2

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    with Server(tmp_path / "streams", *flags, preexec_fn=small_disk) as server:

        def status(key, method, path, **more):
            with server.client(Authorization=f"Bearer {key}") as http:
                return http.request(method, path, **more)

        small = ROWS | {"budget": "64KiB"}
        for key, name, code in [
            ("wrong", "x", 401),
            ("team-key", "x", 403),
            ("read-key", "x", 403),
            ("root-key", "x", 200),
            ("team-key", "team-a", 200),
        ]:
            assert status(key, "POST", f"/streams/{name}/learn", json=small).status_code == code
        assert status("team-key", "GET", "/streams").json() == {"streams": ["team-a"]}
        assert status("team-key", "GET", "/streams/x/model").status_code == 403
        for key, code in [("read-key", 403), ("backup-key", 200), ("root-key", 200)]:
            assert status(key, "GET", "/streams/x/model").status_code == code
        assert status("read-key", "DELETE", "/streams/x").status_code == 403
        assert (
            status(
                "read-key", "POST", "/streams/x/predict", json={"inputs": ROWS["inputs"]}
            ).status_code
            == 200
        )
        assert "sumfit_inputs_total 300.0" in status("read-key", "GET", "/metrics").text

        model = Classifier(memory="compact").fit(X, Y).save(tmp_path / "streams" / "full.sumfit")
        more = dict(zip(ROWS, (part.tolist() for part in blobs(5000, classes=100)), strict=True))
        assert status("root-key", "POST", "/streams/full/learn", json=more).status_code == 507
        assert status("root-key", "GET", "/streams/full").json()["digest"] == model.digest()
        assert not list((tmp_path / "streams").glob(".*.tmp"))


def test_images_come_as_bytes_and_never_as_paths(tmp_path):
    pytest.importorskip("transformers", reason="needs the torch extra")

    def encoded(colour):
        file = io.BytesIO()
        Image.new("RGB", (32, 32), colour).save(file, "PNG")
        return {"image": base64.b64encode(file.getvalue()).decode()}

    Image.new("RGB", (32, 32)).save(tmp_path / "local.png")
    with (
        Server(tmp_path / "streams", "--backbone", "facebook/dinov2-small") as server,
        server.client() as http,
    ):
        post(http, "s/learn", inputs=[encoded("red"), encoded("blue")], labels=["red", "blue"])
        assert (
            post(http, "s/predict", inputs=[encoded("blue")])["predictions"][0]["label"] == "blue"
        )
        for item, why in [
            (str(tmp_path / "local.png"), "this model reads image"),
            ({"image": "aGk="}, "row 0 cannot be read"),
        ]:
            assert why in http.post("/streams/s/predict", json={"inputs": [item]}).text


def test_writers_that_retry_through_kills_count_once(tmp_path):
    same, batches, _ = write_through_kills(tmp_path / "streams", 4)
    assert same
    assert batches >= 8


def test_records_are_read_as_a_table(http):
    rows = [
        {"id": n, "spend": None if n == 3 else n * 1.5, "plan": "ab"[n % 2], "member": n > 9}
        for n in range(20)
    ]
    labels, kinds = [row["plan"].upper() for row in rows], {"spend": "category"}
    assert (
        "Left out as IDs or lists: 'id'"
        in post(http, "t/learn", inputs=rows, labels=labels)["notes"][0]
    )
    with pytest.warns(UserWarning, match="IDs"):
        assert http.get("/streams/t/model").content == saved(
            Classifier(budget="512KiB").fit(rows, labels)
        )
    found = post(http, "t/predict", inputs=[{"plan": "b"}, {"plan": "A", "spend": "3"}])
    assert [answer["label"] for answer in found["predictions"]] == ["B", "A"]
    assert post(http, "t/erase", inputs=rows[:2])["erased"] == 2
    refused = http.post(
        "/streams/t/learn", json={"inputs": rows, "labels": labels, "columns": kinds}
    )
    assert "cannot change" in refused.json()["detail"]
    tickets = [{"body": "My parcel is late", "tier": tier} for tier in ("free", "vip")] * 3
    post(http, "mixed/learn", inputs=tickets, labels=["queue", "desk"] * 3)
    assert post(http, "mixed/predict", inputs=tickets[1:2])["predictions"][0]["label"] == "desk"


def test_tasks_history_and_evaluation(http):
    twin, times = Classifier(budget="512KiB", keep=3, period="month"), []
    for month in range(1, 5):
        X, y = blobs(100, seed=month, noise=3)
        times = [f"2026-0{month}-0{n % 9 + 1}T12:00:00Z" for n in range(100)]
        rows, rules = {"inputs": X.tolist(), "labels": y.tolist()}, {"keep": 3, "period": "month"}
        post(http, "months/learn", **rows, task=times, **(rules if month == 1 else {}))
        twin.partial_fit(X, y, task=times)
    assert http.get("/streams/months/history").json()["history"] == twin.history()
    post(http, "months/tasks/set", half_life=1, keep=None)
    post(http, "months/tasks/prefer", preferences={"2026-03": 1, "2026-04": 1})
    found = http.get("/streams/months/tasks").json()
    assert (found["keep"], found["period"]) == (None, "month")
    assert list(found["preferences"].values()) == pytest.approx([0, 1 / 3, 2 / 3])
    post(http, "months/tasks/prefer", preferences=None)
    assert post(http, "months/tasks/remove", task="2026-04")["removed"] == 100
    twin.set_params(keep=None, half_life=1).remove_task("2026-04")
    assert http.get("/streams/months").json()["digest"] == twin.digest()
    found = post(http, "months/evaluate", **rows, suspects=2)
    assert found["accuracy"] == twin.score(X, y)
    assert [s["row"] for s in found["suspects"]] == [s["row"] for s in twin.suspects(X, y, 2)]
    assert http.post("/streams/months/tasks/remove", json={"task": "may"}).status_code == 422


def test_a_retry_of_a_request_made_under_the_last_release_is_known(http):
    """Models hold these digests, so no name of a route that went into one may change."""
    x, y = [[n % 5, n % 7, n] for n in range(40)], ["abcd"[n % 4] for n in range(40)]
    upload = (Path(__file__).parent / "saved" / "2" / "table_tasks.sumfit").read_bytes()
    late = {"inputs": x[20:], "labels": y[20:], "task": "late"}
    for path, body, digest in [
        (
            "rows/learn",
            {"inputs": x[:20], "labels": y[:20], "columns": "embeddings"},
            "fccb82d68172a145db6b0f6e",
        ),
        ("rows/learn", late, "8882a45610c966774f0655dd"),
        ("rows/forget", {"inputs": x[:1], "labels": y[:1]}, "b103f660463f6f8af9896929"),
        ("rows/erase", {"inputs": x[1:2]}, "f7e8c32075872faf5ec63275"),
        ("rows/correct", {"inputs": [[1, 2, 3]], "labels": ["b"]}, "58400d7158b9eea71e25ca7b"),
        ("rows/calibrate", {"inputs": (np.array(x) + 0.5).tolist()}, "ecc360ac294b7bb297fd2390"),
        ("rows/labels/rename", {"old": "a", "new": "e"}, "6c13281970ef31de37ba1b85"),
        ("rows/labels/merge", {"labels": ["b", "c"], "into": "f"}, "9b96502672798c0622f893a7"),
        ("rows/labels/retire", {"labels": ["d"]}, "0b464594c0efc53e0ab00c9f"),
        ("rows/labels/prior", {"prior": {"e": 2}}, "0c008447cabc78da793a088d"),
        ("rows/tasks/prefer", {"preferences": {"late": 1}}, "5f425c3639157c441b6ea837"),
        ("rows/tasks/set", {"keep": 3}, "fc4363b87f2ccbb401a33198"),
        ("rows/tasks/remove", {"task": "late"}, "1f8cf7bb7bc262102e6828fd"),
        ("texts/describe", {"descriptions": ["login", "billing"]}, "ff635064576ddf5c360862fc"),
        ("merged/merge", upload, "1c1c3d4fdc0b8c1cc4de1ca0"),
        ("restored/model", upload, "410ec0aa909629637cde7250"),
    ]:
        method = "PUT" if path.endswith("model") else "POST"
        sent = {"content": body} if body is upload else {"json": body}
        key = {"Idempotency-Key": f"{path}{body is late}"}
        replies = [http.request(method, f"/streams/{path}", headers=key, **sent) for _ in range(2)]
        assert [reply.json().get("replayed") for reply in replies] == [False, True], replies[0].text
        data = http.get(f"/streams/{path.partition('/')[0]}/model").content
        keys = json.loads(bz2.decompress(safetensors.numpy.load(data)["annex"].tobytes()))["keys"]
        assert keys[-1] == digest, path


def test_no_request_that_only_reads_changes_a_stream(http, folder):
    post(http, "read/learn", **ROWS, task=[n % 3 for n in range(100)])
    data = (folder / "read.sumfit").read_bytes()
    bodies = {Data.INPUTS: {"inputs": ROWS["inputs"][:2]}, Data.LABELLED: ROWS | {"suspects": 3}}
    for operation in OPERATIONS.values():
        if READS in operation.access:
            method, _, path = operation.route.partition(" ")
            absent = 200 if NEEDS_NO_STREAM in operation.access else 404
            for stream, status in [("read", 200), ("unread", absent)]:
                body = bodies.get(operation.data)
                reply = http.request(method, f"/streams/{stream}{path}", json=body)
                assert reply.status_code == status, reply.text
    assert [path.read_bytes() for path in folder.glob("*read*")] == [data]
    post(http, "read/labels/prior", prior="balanced")  # which saves the model that is in memory
    twin = Classifier(budget="512KiB").fit(X, Y, task=[n % 3 for n in range(100)])
    assert (folder / "read.sumfit").read_bytes() == saved(twin.set_prior("balanced"))


def test_from_unlabelled_inputs_to_answers_at_a_precision(http, tickets):
    texts = texts_and_labels(tickets / "january.csv")[0]
    picks = post(http, "loop/worth-labelling", inputs=texts, count=4)["rows"]
    assert picks == Classifier().worth_labelling(texts, 4).tolist()
    rows, labels = (part.tolist() for part in blobs(1200, classes=6, noise=2.5))
    post(http, "loop/learn", inputs=rows[:200], labels=labels[:200])
    post(http, "loop/calibrate", inputs=rows[200:800], labels=labels[200:800])
    twin = Classifier(budget="512KiB").fit(rows[:200], labels[:200])
    twin.calibrate(rows[200:800], labels[200:800])
    answers = post(http, "loop/predict", inputs=rows[800:], precision=0.98)["predictions"]
    assert [a["label"] for a in answers] == twin.predict(rows[800:], precision=0.98).tolist()
    assert post(http, "loop/estimate", inputs=rows[800:]) == pytest.approx(
        twin.estimate(rows[800:])
    )
    strangers = blobs(60, classes=3, noise=0.3)[0].tolist()
    groups = post(http, "loop/discover", inputs=strangers)["groups"]
    assert (
        [group["rows"] for group in groups] == [g["rows"] for g in twin.discover(strangers)] != []
    )


def test_a_time_that_no_period_can_hold_is_refused_with_a_remedy(http, folder):
    body = ROWS | {"task": "0001-01-01T00:00:00+14:00", "period": "month"}
    reply = http.post("/streams/ancient/learn", json=body)
    assert reply.status_code == 422, reply.text
    assert re.search(r"(task|time).*\. [A-Z].+\.$", reply.json()["detail"])  # a cause, a remedy
    assert not list(folder.glob("*ancient*"))


def test_a_wrong_path_or_method_is_explained(http):
    for path in ("/nothing", "/streams/s/nothing", "/streams//learn"):
        reply = http.get(path)
        assert (reply.status_code, "/docs lists the routes" in reply.text) == (404, True)
    reply = http.post("/streams/s/model")
    assert (reply.status_code, reply.headers["Allow"]) == (405, "GET, PUT, HEAD")
    assert (http.head("/health").status_code, http.head("/health").content) == (200, b"")
    assert "streams" in http.get("/streams/", follow_redirects=True).json()


def test_posted_vectors_can_name_their_encoder(http):
    post(http, "named/learn", **ROWS, encoder="maker/small")
    file, inputs = http.get("/streams/named/model").content, ROWS["inputs"]
    assert http.put("/streams/copy/model", content=file).is_success
    for stream in ("named", "copy"):
        assert "notes" not in post(http, f"{stream}/predict", inputs=inputs, encoder="maker/small")
        for route, body in [("learn", ROWS), ("predict", {"inputs": inputs})]:
            reply = http.post(f"/streams/{stream}/{route}", json=body | {"encoder": "maker/large"})
            assert reply.status_code == 422 and "model's encoder is maker/small" in reply.text
    post(http, "unnamed/learn", **ROWS)
    post(http, "unnamed/predict", inputs=inputs, encoder="maker/small")
    found = post(http, "named/predict", inputs=X[:, ::-1].tolist())
    assert "unlike every class" in found["notes"][0]
    assert np.mean([answer["confidence"] for answer in found["predictions"]]) < 0.3
    assert http.post("/streams/named/predict", json={"inputs": ["a text"]}).status_code == 422


def test_a_default_server_answers_for_models_of_the_former_default(http, folder):
    old = Path(__file__).parent / "saved" / "2" / "texts" / "rows.sumfit"
    (folder / "former.sumfit").write_bytes(old.read_bytes())
    (answer,) = post(http, "former/predict", inputs=["I forgot my password"])["predictions"]
    assert answer["label"] == "login"


def test_workers_do_not_load_torch_for_the_servers_device(tmp_path):
    """Importing it would be charged to the request."""
    pytest.importorskip("torch", reason="needs the torch extra")
    flags = "--device", "cpu:0", "--request-memory", "64MiB", "--budget", "1MiB"
    with Server(tmp_path, *flags) as running, running.client() as http:
        assert post(http, "a/learn", inputs=["late parcel", "bill"], labels=[0, 1])["rows"] == 2
        assert post(http, "a/predict", inputs=["my parcel"])["predictions"][0]["label"] == 0
