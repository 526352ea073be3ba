"""Writing an encoder's folder, so that it is either whole or not there."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from sumfit.encoders.hub import weight_files
from sumfit.encoders.networks import forget_loaded
from sumfit.errors import SumfitError

DRAFT = ".adapting"


@contextmanager
def reserved(folder: Path) -> Iterator[None]:
    """Make sure of an empty folder ahead of the work. One that is new goes if it stays empty."""
    _check_is_free(folder)
    is_new = not folder.exists()
    folder.mkdir(exist_ok=True)
    try:
        TemporaryFile(dir=folder).close()
        yield
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _check_is_free(folder: Path) -> None:
    if (folder / DRAFT).exists():
        raise SumfitError(
            f"{folder / DRAFT} is from another run. If that was cut off, remove it, and try again."
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SumfitError(
            f"{folder} exists, and models may depend on what it holds. Name a new folder."
        )


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Gives a hidden folder, whose files move into this one if all goes well."""
    _check_is_free(folder)
    (draft := folder / DRAFT).mkdir()
    try:
        yield draft
        forget_loaded()
        weights = weight_files(draft)
        for path in weights:  # which safetensors lets only their owner read
            path.chmod(draft.stat().st_mode & 0o666)
        for path in sorted(draft.iterdir(), key=weights.__contains__):  # it loads only when whole
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
