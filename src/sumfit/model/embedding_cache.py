"""Embeddings kept in an SQLite file, so that no input goes through its encoder twice."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from threading import Lock

import numpy as np

from sumfit.data import Examples
from sumfit.encoders.encoder import Encoder
from sumfit.errors import SumfitError
from sumfit.linalg import Array
from sumfit.model.ids import input_hashes


def embedding_ids(contents: Array, encoder: Encoder) -> Array:
    """Return the IDs under which an encoder's embeddings are kept, given the inputs' hashes."""
    name = sha256(json.dumps(encoder.record(), sort_keys=True).encode()).digest()
    return contents ^ int.from_bytes(name[:7])


class EmbeddingCache:
    """An open file, which no other process can use meanwhile. Threads may share it."""

    FORMAT = 1
    SCHEMA = "CREATE TABLE embeddings (id INTEGER PRIMARY KEY, vector BLOB);"
    NOUN, IF_IN_USE = "cache", "Wait for the other command, or name another file."
    IF_OTHER = "Name a new file."

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, Lock()
        if not path.exists():
            path.touch(0o600)  # since it is as sensitive as the data
        self._database = sqlite3.connect(path, timeout=1, check_same_thread=False)
        with self._transaction() as database:
            database.executescript(
                "PRAGMA page_size = 32768; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;"
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;"
            )
            count_tables = "SELECT count(*) FROM sqlite_master WHERE type = 'table'"
            if database.execute(count_tables).fetchone() == (0,):
                version = f"PRAGMA user_version = {self.FORMAT};"
                database.executescript(f"BEGIN; {self.SCHEMA} {version} COMMIT;")
            found = [
                database.execute(q).fetchone()[0] for q in ("PRAGMA user_version", count_tables)
            ]
            if found != [self.FORMAT, self.SCHEMA.count("CREATE TABLE")]:
                raise SumfitError(
                    f"{path} is not a {self.NOUN} of this release of sumfit. Upgrade, or move it "
                    "away."
                )

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def embed(self, batch: Examples, encoder: Encoder, device: str | None) -> Array:
        """Return a batch's embeddings. Those that are not here yet are made, and kept."""
        contents = input_hashes(batch, np.zeros(len(batch), np.int64), batch.columns)
        ids = embedding_ids(contents, encoder).tolist()
        if missing := [row for row, vector in enumerate(self._vectors(ids)) if vector is None]:
            self.add([ids[row] for row in missing], batch.take(missing), encoder, device)
        return self.read(ids)

    def add(
        self, ids: Sequence[int], batch: Examples, encoder: Encoder, device: str | None
    ) -> None:
        """Embed a batch and keep it. An ID's first embedding stays, since a service's vary."""
        x = encoder.embed(batch.inputs, device, batch.where).astype("<f4")
        with self._transaction() as database:
            insert = "INSERT OR IGNORE INTO embeddings VALUES (?, ?)"
            database.executemany(insert, zip(ids, (row.tobytes() for row in x), strict=True))

    def read(self, ids: Sequence[int]) -> Array:
        """Return the embeddings of one or more IDs, all of which are here."""
        data = b"".join(filter(None, self._vectors(ids)))
        return np.frombuffer(data, "<f4").reshape(len(ids), -1)

    def keep_only(self, ids: set[int]) -> set[int]:
        """Delete all embeddings but those of these IDs, and return the IDs of those left."""
        with self._transaction() as database:
            known = {id_ for (id_,) in database.execute("SELECT id FROM embeddings")}
            database.executemany("DELETE FROM embeddings WHERE id = ?", zip(known - ids))
        return known & ids

    def _vectors(self, ids: Sequence[int]) -> Iterator[bytes | None]:
        """Yield each ID's embedding, or None. Other threads get their turns in between."""
        for id_ in ids:
            with self._transaction() as database:
                select = "SELECT vector FROM embeddings WHERE id = ?"
                found = database.execute(select, (id_,)).fetchone()
            yield found and found[0]

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Give the database to one thread, and commit. Raise an error that names the remedy."""
        try:
            with self._lock, self._database:
                yield self._database
        except sqlite3.Error as error:
            if (cause := getattr(error, "sqlite_errorname", "")) == "SQLITE_NOTADB":
                raise SumfitError(f"{self.path} is not a {self.NOUN}. {self.IF_OTHER}") from None
            if cause == "SQLITE_BUSY":
                raise SumfitError(f"{self.path} is in use. {self.IF_IN_USE}") from None
            raise SumfitError(
                f"Cannot use {self.path}: {error}. Check its name and the disk, or restore it."
            ) from None
