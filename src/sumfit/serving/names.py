"""Stream names as file names that are safe on any file system, and cannot collide on one."""

import re
from urllib.parse import unquote

from sumfit.errors import SumfitError, quoted

SUFFIX = ".sumfit"
MOST_BYTES = 200
_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)")


def file_name(name: object) -> str:
    """Everything but lower-case letters, digits, ``-`` and ``_`` is written as ``%XX``."""
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or "/" in name:
        raise SumfitError(
            f"A stream cannot be named {quoted(name)}. Give printable text with no /."
        )
    unsafe = rb"^." if _DEVICES.fullmatch(name) else rb"[^a-z0-9_-]"
    stem = re.sub(unsafe, lambda found: b"%%%02X" % found[0][0], name.encode()).decode()
    if len(stem) > MOST_BYTES:
        raise SumfitError(f"The stream name {quoted(name)} is too long. Shorten it.")
    return stem + SUFFIX


def stream_name(file: str) -> str | None:
    """The stream that a file holds, or None if no stream would be stored under that name."""
    name = unquote(file.removesuffix(SUFFIX))
    try:
        return name if file_name(name) == file else None
    except SumfitError:
        return None
