"""What is particular to a store in PostgreSQL. test_store.py has what it shares with a folder."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psycopg
import pytest
from helpers import blobs
from servers import Server, free_port, write_through_kills

from sumfit import Classifier, Store, SumfitError, UnavailableError
from sumfit.storage.postgres import MOST_PIECE, cut_into_pieces

X, Y = blobs(6000, 200, classes=60)


def run(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        found = connection.execute(statement)
        return found.fetchall() if found.description else None


@pytest.mark.parametrize("data", [b"x", bytes(200_000), b"\xa7\x35" * 9000, X.tobytes()], ids=len)
def test_pieces_make_up_the_whole(data):
    pieces = cut_into_pieces(data)
    assert (
        b"".join(pieces) == data
        and 0 < min(map(len, pieces)) <= max(map(len, pieces)) <= 2 * MOST_PIECE
    )


def test_a_write_stores_only_what_it_touched_and_leaves_nothing_behind(database):
    store = Store(url := database.new_store())
    store["s"].partial_fit(X, Y)
    before = dict(run(url, "SELECT hash, length(data) FROM sumfit_pieces"))
    store["s"].partial_fit(X[:1] + 1, Y[:1])
    after = dict(run(url, "SELECT hash, length(data) FROM sumfit_pieces"))
    assert sum(after.values()) == len(store.read("s"))
    assert sum(after[key] for key in after.keys() - before.keys()) < 0.1 * sum(after.values())
    del store["s"]
    assert run(url, "SELECT count(*) FROM sumfit_pieces") == [(0,)]


def test_the_schema_is_made_once_and_a_newer_one_is_refused(database):
    url = database.new_store()
    with ThreadPoolExecutor(4) as pool:
        assert [len(store) for store in pool.map(Store, [url] * 4)] == [0] * 4
    run(url, "UPDATE sumfit_schema SET version = 99")
    with pytest.raises(SumfitError, match=r"version 99.*Upgrade"):
        Store(url)


def test_a_bad_address_is_explained_without_its_password(cli, tmp_path):
    for url, why in [
        (f"postgresql://me:hunter2@127.0.0.1:{free_port()}/db#s", "not available"),
        ("postgresql://me:hunter2%zz@127.0.0.1/db#s", "Cannot read the database's address"),
        ("postgresql://me:hunter2@127.0.0.1/db", "Name the stream"),
        ("postgresql://127.0.0.1/db?password=a@hunter2", "Name the stream"),
        ("postgresql://me:hunter2#1@127.0.0.1/db#s", "%23"),
    ]:
        refusal = cli.refusal("info", url)
        assert why in refusal and "hunter2" not in refusal
    with pytest.raises(SumfitError, match="Give a folder"):
        Store("mysql://me@127.0.0.1/db")
    assert not list(tmp_path.iterdir())


def test_a_server_outlives_its_database(database):
    url, row = database.new_store(), {"inputs": X[:1].tolist()}
    store = Store(url)
    store["s"].partial_fit(X[:200], Y[:200])
    with Server(url, "--backbone", "none") as server, server.client() as http:
        assert http.post("/streams/s/predict", json=row).status_code == 200
        database.kill()
        try:
            for path, body in [("predict", row), ("learn", row | {"labels": ["c0"]})]:
                reply = http.post(f"/streams/s/{path}", json=body)
                assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
            assert http.get("/health").status_code == 200
            with pytest.raises(UnavailableError):
                "s" in store  # noqa: B015
        finally:
            database.start()
        assert http.post("/streams/s/learn", json=row | {"labels": ["c0"]}).json()["rows"] == 201
        assert "secret" not in server.log.read_text()
    twin = Classifier().fit(np.vstack([X[:200], X[:1]]), [*Y[:200], "c0"])
    assert store["s"].digest() == twin.digest()


def test_replicas_and_their_database_may_be_killed(database):
    same, batches, _ = write_through_kills(database.new_store(), 3, 2, database)
    assert same and batches >= 8


def test_users_with_schemas_of_their_own_take_turns(database):
    url = database.new_store()
    stores = [Store(url)]
    run(url, "CREATE ROLE app LOGIN SUPERUSER; CREATE SCHEMA app")
    stores.append(Store(url.replace("sumfit:", "app:")))
    with ThreadPoolExecutor(2) as pool:
        for n in range(20):
            pool.submit(stores[n % 2]["s"].partial_fit, X[n::200], Y[n::200])
    assert stores[0]["s"].tasks_ == {"(unnamed)": 600}


def test_a_restore_mends_damaged_pieces(cli, database):
    Store(url := database.new_store())["s"].partial_fit(X[:200], Y[:200])
    cli("copy", url, "backup")
    run(url, "UPDATE sumfit_pieces SET data = data || 'x' WHERE length(data) > 9000")
    assert "damaged" in cli.refusal("info", f"{url}#s")
    cli("copy", "backup", url, "--overwrite")
    assert cli.json("info", f"{url}#s")["rows"] == 200


def test_locked_tables_are_not_waited_for_without_end(database):
    store = Store(url := database.new_store())
    with psycopg.connect(url) as other:
        other.execute("LOCK TABLE sumfit_streams")
        with pytest.raises(UnavailableError, match="lock timeout"):
            len(store)
    assert len(store) == 0
