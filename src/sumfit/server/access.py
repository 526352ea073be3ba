"""Who may do what: API keys, and the guard that keeps web pages off a server without any."""

import hmac
import ipaddress
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from sumfit.core.budget import parse_size
from sumfit.errors import SumfitError, whole_number
from sumfit.server.replies import HttpError
from sumfit.storage.places import Quota

LEAST_KEY_CHARS = 8


@dataclass(frozen=True)
class Grant:
    """``streams`` are names, or beginnings of names followed by ``*``."""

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
        if not (isinstance(key, str) and len(key) >= LEAST_KEY_CHARS and key.isascii()):
            raise SumfitError(f"An API key must be {LEAST_KEY_CHARS} or more ASCII characters.")
        if not (isinstance(streams, list | tuple) and all(isinstance(s, str) for s in streams)):
            raise SumfitError('A key\'s streams must be a list, such as ["acme", "team-*"].')
        if not isinstance(read_only, bool):
            raise SumfitError("A key's read_only must be true or false.")
        return cls(
            sha256(key.encode()).hexdigest(),
            streams,
            read_only,
            None if max_streams is None else whole_number("max_streams", max_streams, 0, 2**62),
            None if max_bytes is None else parse_size(max_bytes),
        )

    @property
    def quota(self) -> Quota:
        return Quota(self.streams, self.max_streams, self.max_bytes)

    def covers(self, name: str) -> bool:
        return any(name.startswith(s[:-1]) if s.endswith("*") else name == s for s in self.streams)

    def check(self, name: str, writes: bool) -> None:
        if not self.covers(name):
            raise HttpError(403, "This key is not for that stream. Use one that is.")
        if writes and self.read_only:
            raise HttpError(403, "This key may only read. Use one that may write.")


def read_grants(path: Path) -> list[Grant]:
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


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def grant_for(grants: Sequence[Grant], headers: Mapping[str, str]) -> Grant:
    if not grants:
        _check_local(headers)
        return Grant("")
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
    given_hash = sha256(given.encode()).hexdigest()
    for grant in grants:
        if hmac.compare_digest(grant.key_hash, given_hash):
            return grant
    raise HttpError(401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")


def _check_local(headers: Mapping[str, str]) -> None:
    """A browser names the page's site in Origin, or after DNS rebinding in Host."""
    host, origin = headers.get("host", ""), headers.get("origin")
    try:
        local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        local = False
    if not local or origin not in (None, f"http://{host}"):
        raise HttpError(
            403,
            "A server without API keys answers only programs on its own machine. Give it a key.",
        )
