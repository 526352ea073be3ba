"""What is particular to a store in PostgreSQL. test_store.py has what it shares with a folder."""

import os
import signal
import time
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


@pytest.mark.parametrize(
    "address",
    [
        "host=127.0.0.1 port={} password=hunter2",
        "jdbc:postgresql://127.0.0.1:{}/db?user=me&password=hunter2",
        "postgresql://me:a@hunter2@127.0.0.1:{}/db",
        "postgresql://me:a?hunter2@127.0.0.1:{}/db",
        "postgresql://me:hunter2/a@127.0.0.1:{}/db",
        "postgresql://me:1/hunter2@127.0.0.1:{}/db",
        "postgresql+psycopg://me:hunter2@127.0.0.1:{}/db",
        "me:hunter2@127.0.0.1:{}/db",
        "Host=127.0.0.1;Port={};Password=hunter2",
        "host=127.0.0.1;port={};password=hunter2",
        "host=127.0.0.1 password=a#hunter2 port={}",
    ],
)
def test_no_way_to_write_an_address_shows_its_password_or_makes_a_folder(cli, tmp_path, address):
    Store("streams")["s"].partial_fit(X[:9], Y[:9])
    address = address.format(free_port())
    for command in (["copy", "streams", address], ["info", f"{address}#s"], ["info", address]):
        assert "hunter2" not in cli.refusal(*command)
    assert [path.name for path in tmp_path.iterdir()] == ["streams"]


def test_libpqs_keywords_and_a_jdbc_address_name_a_store(cli, database):
    Store("user=42 seed=3")["s"].partial_fit(X[:9], Y[:9])  # which is only a folder
    name = database.new_store().rpartition("/")[2]
    keywords = f"host=127.0.0.1 port={database.port} dbname={name} user=sumfit password=hunter2"
    assert f"to postgresql://127.0.0.1:{database.port}/{name}" in cli(
        "copy", "user=42 seed=3", keywords
    )
    assert cli.json("info", f"jdbc:{database.url(name)}#s")["rows"] == 9


def test_settings_last_for_one_transaction_and_give_way_to_libpqs(database, monkeypatch):
    monkeypatch.setenv("PGAPPNAME", "theirs")
    url = database.new_store()
    for setting in ("statement_timeout", "idle_in_transaction_session_timeout"):
        run(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting} = '1s'")
    place = Store(url).place
    place.edit("s", lambda: (time.sleep(1.5) or b"a slow write" * 9, None))
    assert place.names() == ["s"]
    (connection,) = place._idle[os.getpid()]
    names = "lock_timeout", "statement_timeout", "application_name"
    assert [connection.execute(f"SHOW {n}").fetchone()[0] for n in names] == ["0", "1s", "theirs"]


def test_a_connection_that_has_turned_read_only_or_hung_is_given_up(database, monkeypatch):
    store = Store(database.new_store())
    idle = store.place._idle[os.getpid()]
    idle[0].execute("SET default_transaction_read_only = on")
    with pytest.raises(UnavailableError, match="read-only"):
        store["s"].partial_fit(X[:9], Y[:9])
    store["s"].partial_fit(X[:9], Y[:9])
    monkeypatch.setattr("sumfit.storage.postgres.SILENT_SECONDS", 0.5)
    os.kill(backend := idle[-1].info.backend_pid, signal.SIGSTOP)
    try:
        with pytest.raises(UnavailableError, match="has not answered"):
            len(store)
    finally:
        os.kill(backend, signal.SIGCONT)
    assert len(store) == 1
