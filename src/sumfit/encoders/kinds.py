"""The kinds of input. Each recognises, checks and decodes its inputs, and names a default encoder.

Other code asks a kind what to do with its inputs, and not which kind it is.
"""

import io
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import numpy as np
from scipy import sparse

from sumfit.encoders import DINOV2, E5, MINILM
from sumfit.encoders.texts import all_fields, fields_of
from sumfit.errors import SumfitError, UnreadableImageError, quoted
from sumfit.limits import MAX_COLUMNS, MAX_IMAGE_PIXELS, MAX_TABLE_VALUE
from sumfit.linalg import Matrix, random_uniform

Where: TypeAlias = Callable[[int], str]
"""A function that names a row of a batch for a message, as in ``train.csv line 7``."""


class Kind:
    """A kind of input. Each subclass has one instance, so kinds are compared with ``is``."""

    name: ClassVar[str]
    """Its name in messages and model files, and the role of the table column that holds it."""
    default_encoder: ClassVar[str | None] = None
    """The encoder that a new model takes. It is None for inputs that no named encoder reads."""
    chunk_rows: ClassVar[int] = 16384
    """The most rows of a file to pass on at a time."""
    is_slow: ClassVar[bool] = False
    """Whether even one input takes long to embed on a CPU."""

    def samples(self) -> list[Any]:
        """Return some fixed and varied inputs, to try an encoder on. A pair's bits rest on them."""
        return []

    def check(self, inputs: Any, where: Where, names: Sequence[str] | None = None) -> None:
        """Raise if an input cannot be embedded. ``names`` are the columns, if there are any."""

    def check_files(self, inputs: Any, where: Where) -> None:
        """Raise if an input names a file that cannot be read, ahead of a job that takes long."""

    def check_learnable(self, inputs: Any, where: Where) -> None:
        """Raise if an input could be predicted, but is a mistake in labelled data."""

    def check_argument(self, argument: str) -> None:
        """Raise if a word on the command line is not meant as one input of this kind."""

    def from_cell(self, cell: str, folder: Path) -> Any:
        """Return the input that a cell stands for, in a table that lies in this folder."""
        return cell

    def shown(self, item: Any) -> str:
        """Return an input as a report shows it."""
        return str(item)

    def chars(self, item: Any) -> int:
        """Return how many characters of text an input holds."""
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a kind by its name, so that it stays the only instance."""
        return kind_named, (self.name,)


class Texts(Kind):
    """An input is a string, or a tuple of strings that are its fields."""

    name = "text"
    default_encoder = f"{E5}+{MINILM}"
    chunk_rows = 4096

    def samples(self) -> list[Any]:
        return [
            *("the river froze in early winter", "please send the signed form", "engine oil"),
            *("who painted this?", "prices rose again", "a quiet little garden", "senior nurse"),
            *("my brother plays football", "the file will not open", "boil the rice first"),
            *("we met at the station", "the court heard both sides", "how far is the moon"),
            *("turn the music down", "wolves hunt at night", "school starts on monday"),
            *("a long and bitter war", "wool socks, size nine", "she laughed and left", "thanks"),
            *("take two tablets a day", "the bridge is closed", "votes were counted twice"),
            *("cells divide and grow", "an old song about rain", "can we move the meeting?"),
            *("prime numbers", "the hotel has a pool", "he never wrote back", "copper wire"),
            *("farmers fear a dry summer", "this chapter covers verbs"),
        ]

    def check(self, inputs: Any, where: Where, names: Sequence[str] | None = None) -> None:
        for row, item in enumerate(inputs):
            several = isinstance(item, tuple)
            for place, text in enumerate(all_fields(item)):
                if isinstance(text, str) and is_unicode(text):
                    continue
                field = f", field {quoted(names[place]) if names else place}," if several else ""
                fault = (
                    "is not valid Unicode. Decode it with its own encoding"
                    if isinstance(text, str)
                    else f"is {quoted(text)}, not a text. Fill it in, or leave it out"
                )
                raise SumfitError(f"The input at {where(row)}{field} {fault}.")

    def check_learnable(self, inputs: Any, where: Where) -> None:
        for row, item in enumerate(inputs):
            if all(isinstance(text, str) and not text.strip() for text in all_fields(item)):
                raise SumfitError(
                    f"The text at {where(row)} is blank. Fill it in or remove the row."
                )

    def shown(self, item: Any) -> str:
        return " | ".join(fields_of(item))

    def chars(self, item: Any) -> int:
        return sum(map(len, fields_of(item)))

    def check_argument(self, argument: str) -> None:
        named = re.fullmatch(r".{1,60}\.\w{3,7}", argument) and Path(argument).is_file()
        if named and IMAGE.is_file_name(argument):
            raise SumfitError(f"{argument} is an image, and this model reads texts. Give a text.")
        if named or argument == "-":
            raise SumfitError(
                f"{argument} looks like a file. To read its rows, give --input {argument}."
            )


class Images(Kind):
    """An input is a path, a PIL image, an array of pixels, or the bytes of an image file."""

    name = "image"
    default_encoder = DINOV2
    chunk_rows = 128
    is_slow = True

    # This leaves out the formats that Pillow hands to other programs, such as EPS.
    FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM")

    # HEIC cannot be decoded, but is listed so that such photos are refused rather than passed over.
    SUFFIXES = (
        *(".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff"),
        *(".webp", ".avif", ".ppm", ".pgm", ".heic"),
    )

    def samples(self) -> list[Any]:
        patterns = (random_uniform(n, "image", n, 3 * n) for n in (2, 3, 5, 8, 16, 32))
        return [(256 * p).astype(np.uint8).reshape(len(p), -1, 3) for p in patterns]

    def is_file_name(self, name: object) -> bool:
        """Return whether this names an image file, by its suffix."""
        return str(name).lower().endswith(self.SUFFIXES)

    def is_object(self, item: object) -> bool:
        """Return whether this Python object is one image by its type: a path or a PIL image."""
        return isinstance(item, os.PathLike) or self.is_decoded(item)

    def is_decoded(self, item: object) -> bool:
        """Return whether this is a PIL image, without importing PIL."""
        return hasattr(item, "getbands")

    def is_pixels(self, item: object) -> bool:
        """Return whether this is an array of bytes: height by width, then any channels."""
        return isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.ndim in (2, 3)

    @contextmanager
    def opened(self, item: Any, where: str) -> Iterator[Any]:
        """Yield an input as a PIL image with only its header read. Any failure names the input."""
        pillow, is_path = _import_pillow(), isinstance(item, str | os.PathLike)
        name = f"The image {item}" if is_path else f"The image at {where}"
        too_large = SumfitError(f"{name} has over {MAX_IMAGE_PIXELS:,} pixels. Scale it down.")
        try:
            if isinstance(item, pillow.Image):
                source = nullcontext(item)  # the caller's own image is not closed
            elif isinstance(item, np.ndarray):
                source = pillow.fromarray(item)
            else:
                file = io.BytesIO(item) if isinstance(item, bytes) else item
                source = pillow.open(file, formats=self.FORMATS)
            with source as image:
                if image.width * image.height > MAX_IMAGE_PIXELS:
                    raise too_large
                yield image
        except SumfitError:
            raise
        except pillow.DecompressionBombError:
            raise too_large from None
        except FileNotFoundError:
            message = f"{name}, named at {where}, does not exist. Check the path."
            raise UnreadableImageError(message) from None
        except Exception as error:  # each of Pillow's decoders fails in its own way
            is_unknown = isinstance(error, pillow.UnidentifiedImageError)
            raise UnreadableImageError(
                f"{name} cannot be read ({'not a known format' if is_unknown else error}). Replace "
                "it with a JPEG or PNG, or remove it."
            ) from None

    def decoded(self, item: Any, where: str) -> Any:
        """Return an input as an upright PIL image in RGB, the way a viewer would show it."""
        from PIL import Image, ImageOps

        with self.opened(item, where) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I") or image.mode == "F":  # convert would clip these to white
                levels = np.asarray(image, np.float32)
                white = 65535 if image.mode.startswith("I;16") or levels.max() > 255 else 255
                scale = 255 if image.mode == "F" and levels.max() <= 1 else 255 / white
                image = Image.fromarray(np.rint(np.clip(levels * scale, 0, 255)).astype(np.uint8))
            if image.has_transparency_data:
                background = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(background, image.convert("RGBA"))
            return image.convert("RGB")

    def check_files(self, inputs: Any, where: Where) -> None:
        for row, path in enumerate(inputs):
            with self.opened(path, where(row)):
                pass

    def from_cell(self, cell: str, folder: Path) -> Any:
        return folder / cell.strip().replace("\\", "/")

    def check_argument(self, argument: str) -> None:
        if Path(argument).is_dir():
            raise SumfitError(
                f"{argument} is a folder. To read its images, give --input {argument}."
            )


class Vectors(Kind):
    """The inputs are a dense or sparse array: raw columns, or an encoder's embeddings."""

    name = "vector"

    def check(self, inputs: Any, where: Where, names: Sequence[str] | None = None) -> None:
        if not 0 < inputs.shape[1] <= MAX_COLUMNS:
            raise SumfitError(
                f"The input at {where(0)} has {inputs.shape[1]:,} columns. "
                f"It must have from 1 to {MAX_COLUMNS:,}."
            )
        _check_entries(inputs, np.isinf, where, names, "Correct it or remove the row")


class Cells(Kind):
    """The inputs are a table's rows, with categories or dates coded among their numbers."""

    name = "columns"


class Anything(Kind):
    """An input is whatever the function that a user gave as the backbone takes."""

    name = "any"


TEXT, IMAGE, VECTOR, CELLS, ANY = Texts(), Images(), Vectors(), Cells(), Anything()

COLUMN_KINDS: dict[str, Kind] = {kind.name: kind for kind in (TEXT, IMAGE)}
"""The kinds that one column of a table can hold, and that an encoder can read."""


def kind_of(items: list[Any], reads: Kind | None) -> Kind | None:
    """Return the kind of input that one column of Python values holds, or None for numbers.

    ``reads`` is the kind that the model's encoder takes, if it has one.
    """
    one_of_each_type = {type(item): item for item in items}.values()
    if any(map(IMAGE.is_object, one_of_each_type)):
        return IMAGE
    if reads and items:
        return reads
    if not any(isinstance(item, str) for item in one_of_each_type):
        return None
    if not all(map(IMAGE.is_file_name, items)):
        return TEXT
    # A sentence may end in ".png" too.
    return IMAGE if any(" " not in i or os.path.isfile(i) for i in items) else TEXT  # noqa: PTH113


def check_no_gaps(x: Matrix, where: Where, names: Sequence[str] | None = None) -> None:
    """Raise if the rows hold a NaN."""
    remedy = "Fill it in. Gaps need a new model that reads raw columns (--raw; columns='raw')"
    _check_entries(x, np.isnan, where, names, remedy)


def check_cell_sizes(x: Matrix, where: Where, names: Sequence[str] | None) -> None:
    """Raise if the rows hold a number that is too large for a table's sums."""
    remedy = f"The limit is {MAX_TABLE_VALUE:g}. Rescale it, or empty it if it stands for a gap"
    limit = np.float64(MAX_TABLE_VALUE)
    _check_entries(x, lambda values: np.abs(values) > limit, where, names, remedy)


def _check_entries(
    x: Matrix,
    is_wrong: Callable[[Any], Any],
    where: Where,
    names: Sequence[str] | None,
    remedy: str,
) -> None:
    """Raise if ``is_wrong`` holds for any entry, and name the first one's row and column."""
    if not is_wrong(x.data if sparse.issparse(x) else x).any():
        return
    entries = sparse.coo_array(x.astype(np.float64))
    first = np.flatnonzero(is_wrong(entries.data))[0]
    row, column = int(entries.row[first]), int(entries.col[first])
    value = f"{entries.data[first]:.3g}".replace("nan", "NaN").replace("inf", "infinity")
    raise SumfitError(
        f"The input has {value} at {where(row)}, column "
        f"{quoted(names[column]) if names else column}. {remedy}."
    )


def is_unicode(text: str) -> bool:
    """Return whether a text is free of the lone surrogates that wrongly decoded bytes leave."""
    return text.isascii() or text == text.encode(errors="replace").decode()


def kind_named(name: str) -> Kind:
    """Return the one instance of the kind that has this name."""
    return {kind.name: kind for kind in (TEXT, IMAGE, VECTOR, CELLS, ANY)}[name]


@cache
def _import_pillow() -> Any:
    """Return ``PIL.Image`` with its warning of large images off, since our limit is the lower."""
    from PIL import Image

    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    return Image
