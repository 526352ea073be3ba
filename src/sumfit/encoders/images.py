"""Decoding an image to upright RGB, the way a viewer would show it."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from sumfit.errors import SumfitError
from sumfit.limits import MAX_IMAGE_PIXELS

# Not the formats that Pillow hands to other programs, as it does EPS.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM")

# Our own limit is the lower, and is an error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@contextmanager
def opened(item: Any, where: str) -> Iterator[Image.Image]:
    """A path, a file's bytes, an array or a PIL image, with only its header read."""
    name = f"The image {item}" if isinstance(item, str | os.PathLike) else f"The image at {where}"
    too_large = SumfitError(f"{name} has over {MAX_IMAGE_PIXELS:,} pixels. Scale it down.")
    try:
        with _source(item) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise too_large
            yield image
    except SumfitError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except FileNotFoundError:
        raise SumfitError(f"{name}, named at {where}, does not exist. Check the path.") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        reason = "not a known format" if isinstance(error, UnidentifiedImageError) else error
        raise SumfitError(
            f"{name} cannot be read ({reason}). Replace it with a JPEG or PNG, or remove it."
        ) from None


def decoded(item: Any, where: str) -> Image.Image:
    with opened(item, where) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I") or image.mode == "F":  # converting would clip them to white
            levels = np.asarray(image, np.float32)
            white = 65535 if image.mode.startswith("I;16") or levels.max() > 255 else 255
            scale = 255 if image.mode == "F" and levels.max() <= 1 else 255 / white
            image = Image.fromarray(np.rint(np.clip(levels * scale, 0, 255)).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return image.convert("RGB")


def _source(item: Any) -> Any:
    if isinstance(item, Image.Image):
        return nullcontext(item)
    if isinstance(item, np.ndarray):
        return Image.fromarray(item)
    return Image.open(io.BytesIO(item) if isinstance(item, bytes) else item, formats=FORMATS)
