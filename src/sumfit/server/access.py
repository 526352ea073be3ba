"""API keys, and what each may do."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Self

from sumfit.core.budget import parse_size
from sumfit.errors import SumfitError, whole_number
from sumfit.storage.places import Quota

MIN_API_KEY_CHARS = 8


@dataclass(frozen=True)
class Grant:
    """What one API key may do. ``streams`` are names, or beginnings of names and then ``*``."""

    key_hash: str
    streams: Sequence[str] = ("*",)
    read_only: bool = False
    max_streams: int | None = None
    max_bytes: int | None = None

    @classmethod
    def of(
        cls,
        key: object,
        streams: object = ("*",),
        read_only: object = False,
        max_streams: object = None,
        max_bytes: object = None,
    ) -> Self:
        """Check a key and its limits as the user wrote them, and return their grant."""
        if not (isinstance(key, str) and len(key) >= MIN_API_KEY_CHARS and key.isascii()):
            raise SumfitError(f"An API key must be {MIN_API_KEY_CHARS} or more ASCII characters.")
        if not (isinstance(streams, list | tuple) and all(isinstance(s, str) for s in streams)):
            raise SumfitError('A key\'s streams must be a list, such as ["acme", "team-*"].')
        if not isinstance(read_only, bool):
            raise SumfitError("A key's read_only must be true or false.")
        return cls(
            hash_of_key(key),
            streams,
            read_only,
            None if max_streams is None else whole_number("max_streams", max_streams, 0, 2**62),
            None if max_bytes is None else parse_size(max_bytes),
        )

    @property
    def quota(self) -> Quota:
        """Return the most that the streams of this key may take together."""
        return Quota(self.streams, self.max_streams, self.max_bytes)

    def covers(self, name: str) -> bool:
        """Return whether the key is for the stream of this name."""
        return any(name.startswith(s[:-1]) if s.endswith("*") else name == s for s in self.streams)


def hash_of_key(key: str) -> str:
    """Return what the server keeps in place of an API key."""
    return sha256(key.encode()).hexdigest()


def read_grants(path: Path) -> list[Grant]:
    """Return the grants in a TOML file of keys."""
    try:
        grants = [Grant.of(**entry) for entry in tomllib.loads(path.read_text("utf-8-sig"))["keys"]]
    except SumfitError as error:
        raise SumfitError(f"{path}: {error}") from None
    except (KeyError, TypeError, ValueError):
        grants = []
    if not grants:
        raise SumfitError(
            f"{path} is not a list of keys. Write TOML with a [[keys]] table for each, holding key "
            "and, if wanted, streams, read_only, max_streams and max_bytes."
        )
    return grants
