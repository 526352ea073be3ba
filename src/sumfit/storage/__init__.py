"""Where models are kept: the addresses of stores and of their streams, and copying between them."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

from sumfit.errors import ModelFileError, SumfitError, listed, quoted, require_extra
from sumfit.storage.format import decode, version_of
from sumfit.storage.places import SUFFIX, Files, Folder, PathLike, Place, stream_name

_DATABASE = re.compile(
    r"\s*(?:(?:jdbc:)?postgres(?:ql)?://"  # a URL
    r"|(?:\w+\s*=\s*\S+\s+)*(?:host|hostaddr|dbname|service)\s*="  # libpq's keywords,
    r"(?:[^/\\]*$|\s*\S+\s+\w+\s*=)"  # unless that is one part of a path
    r"|[\w.-]{2,}:[^/\\]+@"  # a URL that lacks its scheme
    r"|.*\b(?:password|pwd)\s*=)",  # or anything else that must not become a folder's name
    re.IGNORECASE | re.DOTALL,
)


def is_database(address: PathLike) -> bool:
    """Return whether an address is meant for PostgreSQL. Raise if it is some other URL."""
    if _DATABASE.match(text := os.fspath(address)):
        require_extra("postgres", "A store in PostgreSQL", "psycopg")
        return True
    if scheme := re.match(r"[\w+:]{2,}://|postgres(ql)?:/", text):
        raise SumfitError(
            f"A model cannot be kept at {quoted(scheme[0])}. Give a folder or a file, or a text "
            "that starts with postgresql://."
        )
    return False


def place_at(address: PathLike, waiting: Callable[[], None] = lambda: None) -> Place:
    """Open a database or a folder, which is made if need be. ``waiting`` is as in ``Files``."""
    if not is_database(address):
        if Path(address).is_file():
            raise SumfitError(f"{address} is a file, and a store is a folder of models. Name one.")
        return Folder(address, waiting)
    from sumfit.storage.postgres import Postgres

    return Postgres(os.fspath(address), waiting)


def notes_on_strays(place: Place) -> list[str]:
    """Return a remark on each model in a folder whose file's name is no stream's."""
    files = sorted(place.root.glob(f"*{SUFFIX}")) if isinstance(place, Folder) else []
    remedy = "To make it a stream, name it in lower-case letters, digits, - and _."
    return [f"{f.name!r} is passed over. {remedy}" for f in files if stream_name(f.name) is None]


def redacted_address(address: PathLike) -> str:
    """Return an address that is safe to show: without any user, password or options."""
    if not is_database(address):
        return os.fspath(address)
    from sumfit.storage.postgres import settings_in

    given = settings_in(os.fspath(address))
    host = ":".join(given[key] for key in ("host", "port") if key in given)
    return f"postgresql://{host}/{given.get('dbname', '')}"


class Location(NamedTuple):
    """A model's file, or a stream written as ``STORE#NAME``."""

    name: str
    store: str | None = None

    @classmethod
    def of(cls, text: str) -> Self:
        """Parse what a user typed. Raise if it could be meant as a file or as a stream."""
        if is_database(text):
            store, _, name = text.partition("#")
            is_cut = "@" in name and ("/" in name or ("@" not in store and store.count("/") < 3))
            if is_cut or re.search(r"[\s&]\w+=", name) or not is_database(store):
                raise SumfitError(
                    "The database's password has a # in it. Write that as %23 in a URL, or give "
                    "the password in PGPASSWORD."
                )
            if not name:
                raise SumfitError(f"Name the stream too, as in {redacted_address(store)}#acme.")
            return cls(unquote(name), store)
        name = Path(text).name.partition("#")[2]  # since a folder on the way may have a # too
        if (store := text.removesuffix(f"#{name}")) in ("", text):
            return cls(text)
        is_store, is_file = Path(store).is_dir(), Path(text).exists()
        if is_store and is_file:
            raise SumfitError(
                f"{text} is a file, and also names a stream in the folder {store}. Rename the file."
            )
        if not (is_store or is_file or text.endswith(SUFFIX)):
            raise SumfitError(
                f"There is no store {store}. Make that folder first. If {text} is meant as a file, "
                f"end its name in {SUFFIX}."
            )
        return cls(unquote(name), store) if is_store else cls(text)

    def place(self, waiting: Callable[[], None] = lambda: None) -> Any:
        """Open the place that holds the model under ``name``. ``waiting`` is as in ``Files``."""
        return Files(waiting) if self.store is None else place_at(self.store, waiting)

    def exists(self) -> bool:
        return self.place().version(self.name) is not None

    def resolve(self) -> object:
        """Return a value that is equal for any two locations that are plainly one model."""
        if self.store and is_database(self.store):
            return self
        return self.place().path(self.name).resolve()

    def __str__(self) -> str:
        return self.name if self.store is None else f"{redacted_address(self.store)}#{self.name}"


def copy_streams(
    source: str,
    target: str,
    names: Sequence[str] | None,
    overwrite: bool,
    delete: bool,
    track: Callable[[Sequence[str]], Iterable[str]] = iter,
) -> tuple[dict[str, Any], list[str]]:
    """Copy the named streams, or all, between two stores. Return counts, and notes for the user.

    What is already the same is passed over, so a copy that was cut short can be run again.
    ``track`` wraps the names to show progress.
    """
    if not is_database(source) and not Path(source).is_dir():
        raise SumfitError(f"There is no folder {source}. Name a store's folder or database.")
    if names and delete:
        raise SumfitError("Give names or --delete, not both.")
    origin = place_at(source)
    present = origin.names()
    if not present or (missing := set(names or ()) - set(present)):
        lacks = f"stream {listed(sorted(missing))}" if present else "streams"
        raise SumfitError(f"{redacted_address(source)} has no {lacks}. Check what is to be copied.")
    destination, chosen = place_at(target), list(dict.fromkeys(names or present))
    existing = {} if overwrite else {name: destination.version(name) for name in chosen}
    if differing := [name for name, old in existing.items() if old and old != origin.version(name)]:
        raise _differs(target, differing)

    def replacement(name: str, data: bytes) -> tuple[bytes, None]:
        """Check again under the target's lock, since a writer may have come between."""
        if not overwrite and destination.version(name) not in (None, version_of(data)):
            raise _differs(target, [name])
        return data, None

    copied, unchanged, damaged = 0, 0, []
    for name in track(chosen):
        if (data := origin.read(name)) is None:  # it has been deleted meanwhile
            continue
        try:
            decode(data, name)  # so that damage never replaces a good copy
        except ModelFileError:
            damaged.append(name)
            continue
        if destination.read(name) == data:
            unchanged += 1
            continue
        destination.edit(name, partial(replacement, name, data), afresh=True)
        copied += 1
    if damaged:
        raise SumfitError(
            f"In {redacted_address(source)}, {listed(damaged)} cannot be opened: damaged, or from "
            "a newer sumfit. Restore or delete those. The other streams were copied."
        )
    extra = [] if names else sorted(set(destination.names()) - set(origin.names()))
    deleted = sum(map(destination.delete, extra)) if delete else 0
    notes = notes_on_strays(origin)
    if extra and delete:
        notes.append(f"Deleted from {redacted_address(target)}: {listed(extra, 100)}.")
    elif extra:
        notes.append(
            f"Only {redacted_address(target)} has {listed(extra)}. --delete removes those."
        )
    counts = {"copied": copied, "unchanged": unchanged, "deleted": deleted}
    return counts | {"only_in_target": [] if delete else extra}, notes


def _differs(address: str, names: list[str]) -> SumfitError:
    """Return the error for streams that a copy would overwrite."""
    return SumfitError(
        f"{redacted_address(address)} already has {listed(names)}, with other content. To replace "
        "them, pass --overwrite."
    )
