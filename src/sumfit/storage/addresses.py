"""Addresses of stores and of the models in them, as users type those."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

from sumfit.errors import SumfitError, quoted, require_extra
from sumfit.storage.places import Files, Folder, PathLike, Place


def is_database(address: PathLike) -> bool:
    """Return whether an address is that of a PostgreSQL database."""
    return os.fspath(address).startswith(("postgresql://", "postgres://"))


def place_at(address: PathLike, waiting: Callable[[], None] = lambda: None) -> Place:
    """Open a database or a folder, which is made if need be. ``waiting`` is as in ``Files``."""
    if is_database(address):
        require_extra("postgres", "A store in PostgreSQL", "psycopg")
        from sumfit.storage.postgres import Postgres

        return Postgres(os.fspath(address), waiting)
    if scheme := re.match(r"[\w+]{2,}://|postgres(ql)?:/", os.fspath(address)):
        raise SumfitError(
            f"A store cannot be at {quoted(scheme[0])}. Give a folder, or a text that starts with "
            "postgresql://."
        )
    return Folder(address, waiting)


def shown_address(address: PathLike) -> str:
    """Return an address that is safe to show: without any user, password or options."""
    text = os.fspath(address)
    return re.sub("://.*@", "://", re.sub(r"\?\w+=.*", "", text)) if is_database(text) else text


class Location(NamedTuple):
    """A model's file, or a stream written as ``STORE#NAME``."""

    name: str
    store: str | None = None

    @classmethod
    def of(cls, text: str) -> Self:
        """Parse what a user typed. It is a file unless a database or a folder stands before a #."""
        store, mark, name = text.partition("#")
        if is_database(text):
            if "@" in name and ("/" in name or ("@" not in store and store.count("/") < 3)):
                raise SumfitError("The database's password has a # in it. Write that as %23.")
            if not name:
                raise SumfitError(f"Name the stream too, as in {shown_address(store)}#acme.")
            return cls(unquote(name), store)
        is_stream = mark and store and Path(store).is_dir() and not Path(text).exists()
        return cls(unquote(name), store) if is_stream else cls(text)

    def place(self, waiting: Callable[[], None] = lambda: None) -> Any:
        """Open the place that holds the model under ``name``. ``waiting`` is as in ``Files``."""
        return Files(waiting) if self.store is None else place_at(self.store, waiting)

    def exists(self) -> bool:
        """Return whether there is a model here."""
        return self.place().version(self.name) is not None

    def resolve(self) -> object:
        """Return a value that is equal for any two locations that are plainly one model."""
        if self.store and is_database(self.store):
            return self
        return self.place().path(self.name).resolve()

    def __str__(self) -> str:
        return self.name if self.store is None else f"{shown_address(self.store)}#{self.name}"
