"""Reading a model file, and replacing one atomically, durably and one writer at a time."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from threading import get_ident
from typing import BinaryIO, TypeAlias

from filelock import FileLock, Timeout

from sumfit.core.summary import State
from sumfit.errors import SumfitError
from sumfit.storage.format import CHECKSUM_END, OPENING_BYTES, check_opening, decode, encode

PathLike: TypeAlias = str | os.PathLike[str]

_holders: set[tuple[int, int, Path]] = set()


def read(path: PathLike, name: str | None = None) -> State:
    with Path(path).open("rb", buffering=0) as file:
        check_opening(file.read(OPENING_BYTES), name or str(path))
        file.seek(0)
        return decode(file.readall(), name or str(path))


def version(path: PathLike) -> bytes:
    """Bytes that differ whenever the content does: they hold the checksum. A timestamp may not."""
    with Path(path).open("rb", buffering=0) as file:
        return file.read(CHECKSUM_END)


def remove(path: PathLike) -> bool:
    """Remove a model and any draft of it. False if there was no model."""
    target = Path(path).resolve()
    with locked(path):
        existed = target.exists()
        for file in (_beside(target, "tmp"), target, Path(path)):
            file.unlink(missing_ok=True)
        _sync_folder(target.parent)
    return existed


@contextmanager
def locked(path: PathLike, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Keep other writers out, from reading a model to replacing it. It may be nested."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise SumfitError(f"The folder of {path} does not exist. Create it, or name another path.")
    if target.is_dir():
        raise SumfitError(f"{path} is a folder. Name a file, such as {Path(path, 'model.sumfit')}.")
    file, holder = _beside(target, "lock"), (os.getpid(), get_ident(), target)
    if holder in _holders:
        yield
        return
    with _acquired(file, waiting):
        _holders.add(holder)
        try:
            yield
        finally:
            _holders.remove(holder)
            with suppress(OSError):  # Windows removes it on release instead
                file.unlink()


def _acquired(file: Path, waiting: Callable[[], None]) -> AbstractContextManager[object]:
    """Each holder removes the file as it leaves, so a lock on a removed file is no lock."""
    while True:
        descriptors: list[int] = []
        lock = FileLock(file, on_acquired=descriptors.append)
        try:
            held = lock.acquire(timeout=1, poll_interval=0.005)
        except Timeout:
            waiting()
            held = lock.acquire(poll_interval=0.02)
        if os.fstat(descriptors[-1]).st_nlink:
            return held
        lock.release()


def write(path: PathLike, state: State) -> None:
    data = encode(state)
    with replacing(path) as file:
        file.write(data)


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file to write to. After a crash at any point, the path holds the old or the new, whole."""
    target = Path(path).resolve()  # so that a symbolic link keeps pointing at the model
    with locked(path):
        # One fixed name, safe under the lock: what a crash leaves, the next save removes.
        draft = _beside(target, "tmp")
        try:
            draft.unlink(missing_ok=True)
            with draft.open("xb") as file:
                with suppress(FileNotFoundError):
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        except OSError as error:
            error.filename = error.filename or str(path)
            raise
        finally:
            draft.unlink(missing_ok=True)
        _sync_folder(target.parent)


def _beside(target: Path, suffix: str) -> Path:
    return target.with_name(f".{target.name}.{suffix}")


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
