"""Where models' bytes live, and replacing them atomically, durably and one writer at a time."""

import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol, TypeAlias, TypeVar
from unicodedata import normalize
from urllib.parse import unquote

from filelock import FileLock, Timeout

from sumfit.errors import QuotaError, SumfitError, format_size, quoted
from sumfit.storage.format import VERSION_BYTES, is_model

T = TypeVar("T")
PathLike: TypeAlias = str | os.PathLike[str]

SUFFIX = ".sumfit"
MOST_NAME_BYTES = 200
SHARING_SECONDS = 10.0 if os.name == "nt" else 0.0
"""Windows refuses to replace a file that is being read, and the reverse. This long is waited."""
SLOW_COUNT_SECONDS, TRUSTED_SECONDS = 0.002, 600
"""A count of streams that took the first of these times is reused for up to the second."""
LOCKS = ".sumfit-locks"
"""The hidden folder, beside the models, that holds their lock files and any clock for quotas."""
TICK_BYTES = 2**18
"""That clock is a file which gains a byte for each so many that a write adds."""
_WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)")


class Quota(NamedTuple):
    """The most that some streams may take together."""

    patterns: Sequence[str]
    """Names, or beginnings of names followed by ``*``."""
    streams: int | None = None
    bytes: int | None = None

    def applies_to(self, old_size: int | None, size: int) -> bool:
        """Return whether a write must be checked. One that adds nothing always passes."""
        is_new = old_size is None and self.streams is not None
        return is_new or (self.bytes is not None and size > (old_size or 0))

    def check(self, count: int, total: int, old_size: int | None, size: int) -> None:
        """Raise if a write would pass it, from ``count`` streams of ``total`` bytes before."""
        if old_size is None and self.streams is not None and count >= self.streams:
            raise QuotaError(
                f"The quota of {self.streams:,} streams is used up. Delete one, or have it raised."
            )
        if self.bytes is not None and total + size - (old_size or 0) > self.bytes:
            raise QuotaError(
                f"That would pass the quota of {format_size(self.bytes)}. Delete a stream, or have "
                "the quota raised."
            )


Usage: TypeAlias = Callable[[Quota], tuple[int, int]]
"""A function that returns how many streams a quota covers, and their bytes."""


class QuotaChecker:
    """Checks quotas, and spares a large store a count of its streams at each write.

    A place has a clock that ticks at least once for each new stream, and for each ``tick_bytes``
    that are added. While an earlier count and the ticks since are within the quota, so is the
    store. Files that are copied in by hand make no tick, so a count is trusted for a while only,
    and not at all if it was quick.
    """

    def __init__(self, tick_bytes: int) -> None:
        self._tick_bytes, self._counts = tick_bytes, dict[str, tuple[int, int, int, float]]()
        """By quota: its streams and their bytes, the clock at that count, and when it expires."""

    def check(
        self, quota: Quota, clock: int, usage: Usage, old_size: int | None, size: int
    ) -> None:
        """Raise if a write would pass the quota. Its caller keeps other such writes out."""
        count, total, counted_at, expiry = self._counts.get(str(quota), (0, 0, 0, 0.0))
        start, ticks = time.monotonic(), clock - counted_at
        if start < expiry and ticks >= 0:
            with suppress(QuotaError):
                return quota.check(count + ticks, total + ticks * self._tick_bytes, old_size, size)
        count, total = usage(quota)
        is_slow = time.monotonic() - start >= SLOW_COUNT_SECONDS
        self._counts[str(quota)] = count, total, clock, start + is_slow * TRUSTED_SECONDS
        return quota.check(count, total, old_size, size)


class Place(Protocol):
    """Named models, shared by any number of threads and processes. Readers never wait."""

    def read(self, name: str) -> bytes | None:
        """Return a model's bytes, or None if there is no such model."""

    def version(self, name: str) -> bytes | None:
        """Return ``version_of(read(name))``, but cheaply."""

    def edit(
        self,
        name: str,
        change: Callable[[], tuple[bytes | None, T]],
        quotas: Sequence[Quota] = (),
        afresh: bool = False,
    ) -> T:
        """Call ``change`` with other writers kept out, and return its result.

        It reads what it needs of the old model itself, and returns the new bytes, if any, and that
        result. If it raises, nothing has changed. Bytes that are written ``afresh`` use no part of
        the old ones, which may be damaged.
        """

    def delete(self, name: str) -> bool:
        """Remove a model, leaving no copy. Return whether there was one."""

    def names(self) -> list[str]:
        """Return the names of all the models, sorted."""


class Files:
    """Model files, named by their paths.

    ``waiting`` is called if a lock takes over a second, and may raise to give up.
    """

    def __init__(self, waiting: Callable[[], None] = lambda: None) -> None:
        self._waiting, self._quotas = waiting, QuotaChecker(TICK_BYTES)

    def path(self, name: PathLike) -> Path:
        return Path(name)

    def read(self, name: PathLike) -> bytes | None:
        """Return a file's bytes, or None. If it is no model, return only enough to tell that."""
        with suppress(FileNotFoundError), self._open(name) as file:
            opening = file.read(VERSION_BYTES)
            file.seek(0)
            return file.read() if is_model(opening) else opening
        return None

    def version(self, name: PathLike) -> bytes | None:
        """Return a file's first bytes, which hold its checksum, or None if there is no file."""
        with suppress(FileNotFoundError), self._open(name) as file:
            return file.read(VERSION_BYTES)
        return None

    def edit(
        self,
        name: PathLike,
        change: Callable[[], tuple[bytes | None, T]],
        quotas: Sequence[Quota] = (),
        afresh: bool = False,
    ) -> T:
        """Replace a file with the bytes that ``change`` gives, as ``Place.edit`` describes."""
        with self._locked(name) as draft:
            data, result = change()
            if data is not None:
                path = self.path(name)
                with self._within(quotas, path, len(data)), replacing(path, draft) as file:
                    file.write(data)
        return result

    def delete(self, name: PathLike) -> bool:
        """Remove a model's file and any draft of it. Return whether the file existed."""
        path = self.path(name)
        with self._locked(name) as draft:
            target, existed = path.resolve(), path.exists()
            draft.unlink(missing_ok=True)
            _when_not_in_use(lambda: target.unlink(missing_ok=True))
            path.unlink(missing_ok=True)  # if it was a link to the model
            _sync_folder(target.parent)
        return existed

    def _open(self, name: PathLike) -> BinaryIO:
        return _when_not_in_use(lambda: self.path(name).open("rb", buffering=0))

    @contextmanager
    def _within(self, quotas: Sequence[Quota], path: Path, size: int) -> Iterator[None]:
        """Raise if a file of this size would pass a quota. Hold other such writes off till exit."""
        old_size = path.stat().st_size if path.exists() else None
        clock = path.parent / LOCKS / "clock"
        quotas = [quota for quota in quotas if quota.applies_to(old_size, size)]
        with _lock_in(path.parent, "quotas") if quotas else nullcontext():
            if quotas and not clock.exists():
                self._quotas = QuotaChecker(TICK_BYTES)  # whose counts were by another clock
                clock.touch()
                clock.chmod(0o666)  # as the lock files are, for a folder that users share
            for quota in quotas:
                usage = partial(_usage, path.parent)
                self._quotas.check(quota, clock.stat().st_size, usage, old_size, size)
            yield
            if (added := size - (old_size or 0)) > 0 and clock.exists():
                with suppress(OSError), clock.open("ab") as file:  # the model is saved by now
                    file.write(b"." * -(-added // TICK_BYTES))

    @contextmanager
    def _locked(self, name: PathLike) -> Iterator[Path]:
        """Lock a model against other writers, and give the path for its draft.

        The next writer removes any draft that a crash leaves. Lock files stay, since removing one
        can let two writers in. So they are named by a short hash: a folder has at most 4,096, and
        none gives away the name of a deleted model.
        """
        target = _check_writable(self.path(name))
        code = sha256(os.fsencode(normalize("NFC", target.name).casefold())).hexdigest()[:3]
        lock = _lock_in(target.parent, code)
        try:
            lock.acquire(timeout=1, poll_interval=0.005)
        except Timeout:
            self._waiting()
            lock.acquire(poll_interval=0.02)
        try:
            yield target.with_name(f".{target.name}.tmp")
        finally:
            with suppress(OSError):  # the model may have changed by now
                lock.release()


class Folder(Files):
    """Models by name, under file names that are safe on any file system and cannot collide."""

    def __init__(self, root: PathLike, waiting: Callable[[], None] = lambda: None) -> None:
        super().__init__(waiting)
        self.root = Path(root).resolve()
        self.root.mkdir(parents=True, exist_ok=True)

    def path(self, name: PathLike) -> Path:
        """Return the path of a stream's file in the folder."""
        return self.root / file_name(name)

    def names(self) -> list[str]:
        """Return the names of the streams that have files in the folder, sorted."""
        found = (stream_name(path.name) for path in self.root.glob(f"*{SUFFIX}"))
        return sorted(name for name in found if name is not None)


def _lock_in(folder: Path, name: str) -> FileLock:
    """Return a lock that anyone who may write in the folder can take."""
    locks = folder / LOCKS
    with suppress(FileExistsError):
        locks.mkdir()
        with suppress(OSError, AttributeError):  # where there are no permissions, or no owners
            shutil.copymode(folder, locks)
            os.chown(locks, -1, folder.stat().st_gid)
            os.chown(locks, folder.stat().st_uid, -1)  # which only root may do, or need do
    return FileLock(locks / f"{name}.lock", mode=0o666)


def _usage(folder: Path, quota: Quota) -> tuple[int, int]:
    """Return how many streams in a folder a quota covers and, if it limits that, their bytes."""
    whole = {file_name(pattern) for pattern in quota.patterns if not pattern.endswith("*")}
    starts = tuple(_escaped(pattern[:-1]) for pattern in quota.patterns if pattern.endswith("*"))
    with os.scandir(folder) as entries:
        files = (entry for entry in entries if entry.name.endswith(SUFFIX))
        covered = [file for file in files if file.name.startswith(starts) or file.name in whole]
    total = 0
    for file in covered if quota.bytes is not None else []:
        with suppress(FileNotFoundError):  # it has just been deleted
            total += file.stat().st_size
    return len(covered), total


def _escaped(name: str, unsafe: bytes = rb"[^a-z0-9_-]") -> str:
    """Return the name with each ``unsafe`` byte written as ``%XX``."""
    return re.sub(unsafe, lambda found: b"%%%02X" % found[0][0], name.encode()).decode()


def file_name(name: object) -> str:
    """Return the name of a stream's file, or raise if no stream can have this name.

    Everything but lower-case letters, digits, ``-`` and ``_`` is written as ``%XX``.
    """
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or "/" in name:
        raise SumfitError(
            f"A stream cannot be named {quoted(name)}. Give printable text with no /."
        )
    stem = _escaped(name, rb"^.") if _WINDOWS_DEVICES.fullmatch(name) else _escaped(name)
    if len(stem) > MOST_NAME_BYTES:
        raise SumfitError(f"The stream name {quoted(name)} is too long. Shorten it.")
    return stem + SUFFIX


def check_stream_name(name: str) -> str:
    """Return the name, or raise if no stream can have it. The rule is the same in any place."""
    file_name(name)
    return name


def stream_name(file: str) -> str | None:
    """Return the stream that a file holds, or None if none would be stored under that name."""
    name = unquote(file.removesuffix(SUFFIX))
    try:
        return name if file_name(name) == file else None
    except SumfitError:
        return None


@contextmanager
def replacing(path: PathLike, draft: Path | None = None) -> Iterator[BinaryIO]:
    """Give a file to write, which then replaces the path. A crash leaves the old or the new.

    Nothing raises once the path has changed, so an error always means that the old is there.
    """
    target = _check_writable(Path(path))
    draft = draft or target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            _sync(file.fileno())
        _when_not_in_use(lambda: draft.replace(target))
    except BaseException as error:
        with suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError):
            error.filename = error.filename or str(path)
        raise
    _sync_folder(target.parent)


def _check_writable(path: Path) -> Path:
    """Raise if no file can be at the path. Return it with links followed, so that they stay."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise SumfitError(f"The folder of {path} does not exist. Create it, or name another path.")
    if target.is_dir():
        raise SumfitError(f"{path} is a folder. Name a file, such as {path / 'model.sumfit'}.")
    return target


def _when_not_in_use(action: Callable[[], T]) -> T:
    """Do something to a file, and try again for a while if Windows refuses because it is open."""
    deadline = time.monotonic() + SHARING_SECONDS
    while time.monotonic() < deadline:
        try:
            return action()
        except PermissionError:
            time.sleep(0.01)
    return action()


def _sync(descriptor: int) -> None:
    """Wait until an open file's data is on the disk itself."""
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's own cache
        import fcntl

        with suppress(OSError):  # which some file systems cannot flush
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync_folder(folder: Path) -> None:
    """Make a rename durable, where the system allows it. Windows and some file systems do not."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
