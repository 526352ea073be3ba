"""What a server is started with: its settings, its API keys, and the encoders that it runs."""

import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, Self

from sumfit.encoders import FORMAT_1_TEXT, MINILM, MULTILINGUAL
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import TEXT, Kind
from sumfit.encoders.networks import Network, fingerprints, local_network
from sumfit.encoders.origins import Origin
from sumfit.errors import SumfitError, listed, parse_size, quoted, whole_number
from sumfit.storage.places import Quota

RECEIPT_BUDGETS = 4
"""A stream's receipts may take this many times the server's budget."""


@dataclass(frozen=True)
class Config:
    """The options of ``sumfit serve``."""

    store: str
    """The folder or the database that holds the streams."""
    backbones: Sequence[str] | None = None
    """The names of the encoders to run, or None for the defaults."""
    budget: int | str = "16MiB"
    memory: str = "exact"
    cache: int | str = "256MiB"
    device: str | None = None
    grants: "Sequence[Grant]" = ()
    max_streams: int = 100_000
    request_memory: int | str | None = None
    timeout: int = 10
    """How long a client may stall, and how long requests get to finish at shutdown."""

    @property
    def budget_bytes(self) -> int:
        """Return the budget of a new stream, which is also the cap on any."""
        return parse_size(self.budget)

    @property
    def upload_bytes(self) -> int:
        """Return the size of the largest model file, which has receipts on top of its budget."""
        return (1 + RECEIPT_BUDGETS) * self.budget_bytes

    @property
    def worker_bytes(self) -> int:
        """Return the most memory that a worker process may keep between requests."""
        return 2 * self.request_bytes + parse_size(self.cache) // 2

    @property
    def request_bytes(self) -> int:
        """Return how much a request may add to the memory of the process that works on it."""
        if self.request_memory is None:
            return max(256 * 2**20, 16 * self.budget_bytes)
        return parse_size(self.request_memory)


class OfferedEncoders(NamedTuple):
    """The encoders that new streams may take, by kind of input. The first is the default."""

    names: Mapping[Kind, Sequence[str]]
    by_language: bool
    """Whether, if a stream names none, the language of its first texts picks one."""

    def choose(self, kind: Kind, asked: str | None) -> str | None:
        """Return a new stream's backbone, or None to let its rows pick. Raise if none is served."""
        served = self.names.get(kind, ())
        if asked is not None and asked not in served:
            raise SumfitError(
                f"This server has no {kind.name} encoder {quoted(asked)}. Leave the backbone out, "
                f"or name one that it runs: {listed(served) or 'none'}."
            )
        if kind.default_encoder and not served:
            raise SumfitError(
                f"This server has no {kind.name} encoder. Start it with one as --backbone, and "
                "repeat that flag for each other encoder that it is to run."
            )
        return asked or (served[0] if served and not self.by_language else None)


class Encoders:
    """The encoders that a server runs. No request or stream can make it load any other.

    Those that are named are loaded at once. With none named it runs the defaults for text, and
    loads all but the English pair on first use.
    """

    def __init__(self, names: Sequence[str] | None, device: str | None) -> None:
        given = [TEXT.default_encoder] if names is None else names
        loaded = [Encoder.of(name, None, device) for name in given]
        by_kind: dict[Kind, list[str]] = {}
        for encoder in loaded:
            by_kind.setdefault(encoder.kind, []).append(encoder.name)
        if names is None:
            by_kind[TEXT] += [MINILM, MULTILINGUAL, FORMAT_1_TEXT]
        self.offered, self._device = OfferedEncoders(by_kind, names is None), device
        self._names = [name for served in by_kind.values() for name in served]
        self._origins = [origin for e in loaded for origin in (e.origin, *e.origin.halves)]
        self._networks = {(e.origin, e.fingerprint): e.network(device) for e in loaded}

    def network(self, origin: Origin, fingerprint: str | None) -> Network:
        """Return the loaded network for a model's encoder, or raise if it is not served."""
        if known := self._networks.get((origin, fingerprint or "")):
            return known
        found = self._load(origin, fingerprint)
        if fingerprint is None or fingerprint in fingerprints(found):
            self._networks[origin, fingerprint or ""] = found
        return found

    def _load(self, origin: Origin, fingerprint: str | None) -> Network:
        """Load the served network of this name or fingerprint. Raise if there is none."""
        settings = {None, *(served.preprocessing for served in self._origins)}
        is_offered = all(o.preprocessing in settings for o in origin.halves or [origin])
        if origin.name in self._names and is_offered:
            return local_network(origin, self._device)
        names = [served.name for served in self._origins] if is_offered else []
        for name in [FORMAT_1_TEXT] if self.offered.by_language and origin.plain else names:
            with suppress(SumfitError):
                found = local_network(Origin.of(name, like=origin), self._device)
                if fingerprint in fingerprints(found):
                    return found
        raise SumfitError(
            f"The model's encoder is {quoted(origin.name)}, and this server runs "
            f"{listed(self._names) or 'none'}. Start it with a --backbone for each encoder."
        )


MIN_API_KEY_CHARS = 8


@dataclass(frozen=True)
class Grant:
    """What one API key may do. ``streams`` are names, or beginnings of names and then ``*``."""

    key_hash: str
    streams: Sequence[str] = ("*",)
    read_only: bool = False
    max_streams: int | None = None
    max_bytes: int | None = None
    download: bool = True
    """Whether it may fetch a model's file, which is as sensitive as its rows."""

    @classmethod
    def of(
        cls,
        key: object,
        streams: object = ("*",),
        read_only: object = False,
        max_streams: object = None,
        max_bytes: object = None,
        download: object = None,
    ) -> Self:
        """Check a key and its limits as the user wrote them, and return their grant."""
        if not (isinstance(key, str) and len(key) >= MIN_API_KEY_CHARS and key.isascii()):
            raise SumfitError(f"An API key must be {MIN_API_KEY_CHARS} or more ASCII characters.")
        if not (isinstance(streams, list | tuple) and all(isinstance(s, str) for s in streams)):
            raise SumfitError('A key\'s streams must be a list, such as ["acme", "team-*"].')
        download = not read_only if download is None else download
        if not (isinstance(read_only, bool) and isinstance(download, bool)):
            raise SumfitError("A key's read_only and download must be true or false.")
        return cls(
            hash_of_key(key),
            streams,
            read_only,
            None if max_streams is None else whole_number("max_streams", max_streams, 0, 2**62),
            None if max_bytes is None else parse_size(max_bytes),
            download,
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
            "and, if wanted, streams, read_only, download, max_streams and max_bytes."
        )
    return grants
