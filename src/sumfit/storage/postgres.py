"""Models in PostgreSQL, each as pieces of its file, so that a write stores only what it changed."""

import errno
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict

from sumfit.errors import SumfitError, UnavailableError
from sumfit.storage.format import version_of
from sumfit.storage.places import Quota, QuotaChecker, check_stream_name

T = TypeVar("T")

MIGRATIONS = [
    """
    CREATE TABLE sumfit_streams (
        name text COLLATE "C" PRIMARY KEY,
        version bytea NOT NULL,
        size bigint NOT NULL,
        hashes bytea NOT NULL
    );
    CREATE TABLE sumfit_pieces (
        stream text COLLATE "C" REFERENCES sumfit_streams ON DELETE CASCADE,
        hash bytea,
        data bytea NOT NULL,
        PRIMARY KEY (stream, hash)
    );
    ALTER TABLE sumfit_streams ALTER hashes SET STORAGE EXTERNAL;
    ALTER TABLE sumfit_pieces ALTER data SET STORAGE EXTERNAL
    """
]
"""The schema's version is how many of these have run. Never change one: add another."""
HASH_BYTES = 16
LEAST_PIECE, MOST_PIECE = 2**11, 2**16

DEFAULTS = {
    "connect_timeout": "5",
    "application_name": "sumfit",
    "target_session_attrs": "read-write",  # a standby could answer from before a write
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "30000",
}
"""These give way to the address, and to libpq's variables."""
SILENT_SECONDS = 30
"""A server that says nothing for this long has hung. No lock is waited for as long at a time."""

# Each setting is for one transaction, since behind a pooler the next may be another client's.
_TABLE_PATIENCE = "SELECT set_config('lock_timeout', '5s', true)"
"""Tables that something else has locked for longer count as not available."""
_BEGIN = """
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL tcp_keepalives_idle = 10; SET LOCAL tcp_keepalives_interval = 5;
    SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0;
    SELECT set_config('transaction_timeout', '0', true)
    WHERE current_setting('transaction_timeout', true) IS NOT NULL;
    SELECT set_config('synchronous_commit', 'on', true)
    WHERE current_setting('synchronous_commit') = 'off'
"""
"""The locks of a host that vanishes are soon let go, a write may take as long as its rows do, and
it is on disk when it is answered."""
_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended('sumfit/' || %s, 0))"
_SCHEMA_LOCK, _QUOTA_LOCK = "/schema", "/quotas"  # no stream has a / in its name


def settings_in(address: str) -> dict[str, Any]:
    """Return what libpq reads in an address. Raise if any of a password may be in another part."""
    with suppress(psycopg.Error, UnicodeError):  # whose message may quote the password
        given: dict[str, Any] = conninfo_to_dict(address.strip().removeprefix("jdbc:"))
        shown = given.get("host", "") + given.get("dbname", "")
        if not set(shown) & set("@;=") and set(given.get("port", "")) <= set("0123456789,"):
            return given
    raise SumfitError(
        "Cannot read the database's address. Write it as "
        "postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with %XX for special characters."
    )


class _Connection(psycopg.Connection[Any]):
    """A connection that gives up on a server that has hung, though its host still answers."""

    def wait(self, gen: PQGen[T], *arguments: Any, **keywords: Any) -> T:
        def watched() -> PQGen[T]:
            ready, heard = None, time.monotonic()
            while time.monotonic() - heard < SILENT_SECONDS:
                try:
                    ready = yield gen.send(ready)  # type: ignore[arg-type]
                except StopIteration as done:
                    return done.value
                heard = time.monotonic() if ready else heard
            self.close()
            raise psycopg.OperationalError(f"it has not answered for {SILENT_SECONDS} seconds")

        return super().wait(watched(), *arguments, **keywords)


class Postgres:
    """A place for models. ``waiting`` is as in ``Files``. The tables are made on first use."""

    def __init__(self, url: str, waiting: Callable[[], None] = lambda: None) -> None:
        chosen = {
            o.keyword.decode() for o in psycopg.pq.Conninfo.get_defaults() if o.val != o.compiled
        }
        self._settings: dict[str, Any] = {
            key: value for key, value in DEFAULTS.items() if key not in chosen
        }
        self._settings |= settings_in(url) | {"client_encoding": "utf8"}
        self._waiting, self._writing = waiting, threading.local()
        self._quotas = QuotaChecker(2**62)  # a transaction may add any number of bytes
        self._idle: dict[int, list[_Connection]] = {}
        """By process, since one that is forked must not use its parent's."""

        weakref.finalize(self, _close, self._idle)
        self._migrate()

    def read(self, name: str) -> bytes | None:
        """Return a stream's file, joined from its pieces, or None if there is no such stream."""
        rows = self._query(  # in one statement, so that no write can come between the two
            "SELECT NULL, hashes FROM sumfit_streams WHERE name = %s "
            "UNION ALL SELECT hash, data FROM sumfit_pieces WHERE stream = %s",
            [name, name],
        )
        pieces = dict(rows)
        # A missing piece shows as damage when the model is opened.
        order = _split_hashes(pieces.get(None, b""))
        return b"".join(pieces.get(key, b"") for key in order) if rows else None

    def version(self, name: str) -> bytes | None:
        """Return a stream's version without reading its pieces, or None if there is none."""
        check_stream_name(name)
        rows = self._query("SELECT version FROM sumfit_streams WHERE name = %s", [name])
        return rows[0][0] if rows else None

    def edit(
        self,
        name: str,
        change: Callable[[], tuple[bytes | None, T]],
        quotas: Sequence[Quota] = (),
        afresh: bool = False,
    ) -> T:
        """Store the bytes that ``change`` gives, in one transaction, as ``Place.edit`` says."""
        with self._transaction(check_stream_name(name), self._waiting):
            data, result = change()
            if data is not None:
                self._write(name, data, quotas, afresh)
        return result

    def delete(self, name: str) -> bool:
        """Remove a stream and its pieces. Return whether there was one."""
        with self._transaction(check_stream_name(name), self._waiting):
            deleted = self._query("DELETE FROM sumfit_streams WHERE name = %s RETURNING 1", [name])
        return bool(deleted)

    def names(self) -> list[str]:
        """Return the names of all the streams, sorted."""
        return sorted(name for (name,) in self._query("SELECT name FROM sumfit_streams"))

    def _write(self, name: str, data: bytes, quotas: Sequence[Quota], afresh: bool) -> None:
        """Check the quotas and store a file's new pieces, in this thread's transaction."""
        connection, pieces = self._writing.connection, cut_into_pieces(data)
        hashes = [sha256(piece).digest()[:HASH_BYTES] for piece in pieces]
        old = self._query("SELECT size, hashes FROM sumfit_streams WHERE name = %s", [name])
        old_size, old_hashes = old[0] if old else (None, b"")
        for quota in quotas:
            if quota.applies_to(old_size, len(data)):
                connection.execute(_LOCK, [_QUOTA_LOCK])
                ((clock,),) = self._query("SELECT txid_current()")  # which each write advances
                self._quotas.check(quota, clock, self._usage, old_size, len(data))
        connection.execute(
            "INSERT INTO sumfit_streams VALUES (%s, %b, %s, %b) ON CONFLICT (name) DO UPDATE "
            "SET version = excluded.version, size = excluded.size, hashes = excluded.hashes",
            [name, version_of(data), len(data), b"".join(hashes)],
        )
        by_hash = dict(zip(hashes, pieces, strict=True))
        kept = set() if afresh else by_hash.keys() & _split_hashes(old_hashes)
        connection.execute(
            "DELETE FROM sumfit_pieces WHERE stream = %s AND hash <> ALL(%b)", [name, list(kept)]
        )
        with connection.cursor().copy("COPY sumfit_pieces FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types(["text", "bytea", "bytea"])
            for key in by_hash.keys() - kept:
                copy.write_row([name, key, by_hash[key]])

    def _usage(self, quota: Quota) -> tuple[int, int]:
        """Return how many streams match a quota's patterns, and their bytes."""
        patterns = quota.patterns
        tests = ["starts_with(name, %s)" if p.endswith("*") else "name = %s" for p in patterns]
        return self._query(
            "SELECT count(*), coalesce(sum(size), 0)::bigint FROM sumfit_streams WHERE "
            + " OR ".join(tests),
            [pattern.removesuffix("*") for pattern in patterns],
        )[0]

    def _migrate(self) -> None:
        """Create or upgrade the tables. Raise if they are those of a newer release."""
        with self._transaction(_SCHEMA_LOCK, lambda: None) as connection:
            if self._query("SELECT to_regclass('sumfit_schema')") == [(None,)]:
                connection.execute("CREATE TABLE sumfit_schema AS SELECT 0 AS version")
            ((version,),) = self._query("SELECT version FROM sumfit_schema")
            if version > len(MIGRATIONS):
                raise SumfitError(
                    f"The database has version {version} of sumfit's tables, and this sumfit knows "
                    f"only version {len(MIGRATIONS)}. Upgrade sumfit."
                )
            for step in MIGRATIONS[version:]:
                connection.execute(f"{step}; UPDATE sumfit_schema SET version = version + 1")

    def _query(self, statement: str, values: Sequence[Any] = ()) -> list[Any]:
        """Return the rows of a statement, run in this thread's transaction if it has one."""
        if connection := getattr(self._writing, "connection", None):
            return connection.execute(statement, values, binary=True).fetchall()

        def fetch(connection: _Connection) -> list[Any]:
            with connection.pipeline():  # which makes one transaction of them, in one round trip
                connection.execute(_TABLE_PATIENCE)
                cursor = connection.execute(statement, values, binary=True)
            return cursor.fetchall()

        with self._started(fetch) as rows:
            return rows

    @contextmanager
    def _transaction(self, lock: str, waiting: Callable[[], None]) -> Iterator[psycopg.Connection]:
        """Run a transaction under the named lock. Call ``waiting`` if that takes over a second."""
        with self._started(lambda connection: connection.execute(_BEGIN)) as cursor:
            connection = self._writing.connection = cursor.connection
            try:
                if not _try_to_lock(connection, lock, "1s"):
                    waiting()
                    while not _try_to_lock(connection, lock, "20s"):
                        pass
                yield connection
                connection.execute("COMMIT")
            except BaseException:
                with suppress(psycopg.Error):
                    connection.execute("ROLLBACK")
                raise
            finally:
                self._writing.connection = None

    @contextmanager
    def _started(self, start: Callable[[_Connection], T]) -> Iterator[T]:
        """Borrow a connection, and yield what ``start`` gives on it. Pass over dead idle ones.

        After any other failure all are closed, as their server may have hung or turned read-only.
        """
        idle, connection = self._idle.setdefault(os.getpid(), []), None
        try:
            while True:
                is_new, connection = self._connection(idle)
                try:
                    started = start(connection)
                    break
                except psycopg.Error:
                    if is_new or not connection.broken:
                        raise
            yield started
        except psycopg.Error as error:
            if connection:
                connection.close()
            _close(self._idle)
            raise _explained(error) from None
        finally:
            if connection and not connection.info.transaction_status:
                idle.append(connection)

    def _connection(self, idle: list[_Connection]) -> tuple[bool, _Connection]:
        """Take an idle connection or make one. Return whether it is new, and the connection."""
        with suppress(IndexError):
            return False, idle.pop()
        return True, _Connection.connect(autocommit=True, prepare_threshold=None, **self._settings)


def _try_to_lock(connection: psycopg.Connection, lock: str, patience: str) -> bool:
    """Wait up to ``patience`` for the named lock, and return whether it was taken."""
    connection.execute(f"SAVEPOINT waiting; SET LOCAL lock_timeout = '{patience}'")
    try:
        connection.execute(_LOCK, [lock])
    except psycopg.errors.LockNotAvailable:
        connection.execute("ROLLBACK TO waiting; RELEASE waiting")
        return False
    connection.execute(f"{_TABLE_PATIENCE}; RELEASE waiting")
    return True


def cut_into_pieces(data: bytes) -> list[memoryview]:
    """Cut a file into pieces wherever two bytes have a certain pattern, about every 16 KiB.

    So the cuts move with the content, and a record that grows leaves the later pieces as they were.
    """
    values, cuts = np.frombuffer(data, np.uint8), [0]
    marks = np.flatnonzero(values[:-1] == 0xA7)
    for end in [*marks[values[marks + 1] % 64 == 0x35].tolist(), len(data)]:
        cuts += range(cuts[-1] + MOST_PIECE, end, MOST_PIECE)
        if end - cuts[-1] >= LEAST_PIECE or end == len(data):
            cuts.append(end)
    return [memoryview(data)[start:end] for start, end in pairwise(cuts)]


def _split_hashes(hashes: bytes) -> list[bytes]:
    """Return the hashes of a file's pieces, which are stored end to end."""
    return [hashes[start : start + HASH_BYTES] for start in range(0, len(hashes), HASH_BYTES)]


def _explained(error: psycopg.Error) -> Exception:
    """Return the error to raise for one of the database's, with a cause and a remedy."""
    reason = " ".join(str(error).split())[:300].rstrip(".?")
    if isinstance(error, psycopg.errors.DiskFull):
        return OSError(errno.ENOSPC, "The database's disk is full")
    if isinstance(error, psycopg.OperationalError | psycopg.InternalError):
        remedy = "A write that was cut off may have counted, so retry with its idempotency key."
        if reason.startswith("connection failed"):
            remedy = "Check its address and password, and that the database exists, or retry."
        return UnavailableError(f"The database is not available: {reason}. {remedy}")
    return UnavailableError(
        f"The database refused: {reason}. Give a user who may create and change tables there."
    )


def _close(idle: dict[int, list[_Connection]]) -> None:
    """Close the idle connections that this process made."""
    with suppress(KeyError, IndexError):
        while True:  # other threads may take some meanwhile
            idle[os.getpid()].pop().close()
