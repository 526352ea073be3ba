"""Images in a folder, labelled by the folder that each is under."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from sumfit.data.examples import Examples
from sumfit.data.source import ReadOptions, Source, chunked, label_text
from sumfit.encoders.kinds import IMAGE
from sumfit.errors import SumfitError, listed, quoted

_SPLITS = {"train", "test", "val", "valid", "validation"}


class FolderSource(Source):
    """A folder for each class. A folder with only images in it is one class."""

    def __init__(self, folder: Path, options: ReadOptions) -> None:
        self.name, self.notes, self._folder = str(folder), [], folder
        if options.columns.keys() & {"task", "time"}:
            raise SumfitError(f"{folder} has no column of tasks. Name its task with --task.")
        self._labelled = options.labelled
        strays, classes, loose, nested = Counter[str](), set(), [], False
        for path in _files(folder):
            parts = path.relative_to(folder).parts
            if not IMAGE.is_file_name(path):
                strays[path.suffix.lower() or path.name] += 1
            elif len(parts) == 1:
                loose.append(path)
            else:
                classes.add(parts[0])
                nested |= len(parts) > 2
        if not classes and not loose:
            raise SumfitError(
                f"{folder} holds no images. Name a folder of them, or a table's file."
            )
        if strays:
            self.notes.append(
                f"{folder}: passed over {strays.total():,} not images: {listed(strays)}"
            )
        if not options.labelled:
            return
        if classes and loose:
            raise SumfitError(f"{loose[0]} is in no class's folder. Move it into one, or away.")
        if nested and classes <= _SPLITS:
            raise SumfitError(
                f"{folder} holds the splits {listed(sorted(classes))}, not classes. Name one."
            )
        if loose:
            self.notes.append(
                f"{folder}: all images are of the class {quoted(self._label(loose[0]))}"
            )

    def __iter__(self) -> Iterator[Examples]:
        for paths in chunked(filter(IMAGE.is_file_name, _files(self._folder)), IMAGE.chunk_rows):
            labels = [self._label(path) for path in paths] if self._labelled else None
            yield Examples(
                IMAGE, paths, labels, typed=False, file=self.name, source="file", numbers=paths
            )

    def _label(self, path: Path) -> str:
        parts = path.relative_to(self._folder).parts
        return label_text(parts[0] if len(parts) > 1 else Path(os.path.abspath(path.parent)).name)  # noqa: PTH100


def _files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """In order, following links but not loops, and without the files that systems hide."""
    if folder.resolve() in above:
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in {"__MACOSX", "@eaDir"}:
            continue
        if path.is_dir():
            yield from _files(path, above | {folder.resolve()})
        else:
            yield path
