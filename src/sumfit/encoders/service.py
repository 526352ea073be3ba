"""An OpenAI-compatible ``/embeddings`` endpoint as an encoder, named ``http://host/v1#model``."""

import os
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from sumfit.encoders import fingerprint
from sumfit.encoders.kinds import TEXT, Kind, Where
from sumfit.encoders.texts import WINDOW_TOKENS
from sumfit.errors import ServiceError, SumfitError, quoted
from sumfit.linalg import Array

KEY_VARIABLE, ADDRESSES_VARIABLE = "SUMFIT_SERVICE_KEY", "SUMFIT_SERVICES"
OPENAI = "https://api.openai.com/v1"
"""The one address that ``OPENAI_API_KEY`` is sent to."""

_PIECE = re.compile(r"[A-Za-z]{1,6}|\S")
"""What stands in for a token, since a service's tokenizer is not known."""
BATCH_TEXTS = 256
"""The API takes 2,048 texts of 8,192 tokens, and 300,000 tokens in all. A token has at least a
byte, and this many windows have under 230,000 bytes."""
TOO_LARGE = (400, 413, 422)
"""Servers with lower limits refuse a batch with one of these."""
RETRIES, TIMEOUT_SECONDS = 5, 120


def is_service(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def address_and_model(name: str) -> tuple[str, str]:
    """Split a service's name. Raise, without showing it, if it could hold a secret."""
    address, _, model = name.partition("#")
    if not (
        model and re.fullmatch(r"https?://(\[[\w:]+\]|[\w.-]+)(:\d+)?(/[^@?\s]*)?", address, re.I)
    ):
        raise SumfitError(
            "Name a service by its address and its model, as in http://localhost:8080/v1#model, "
            f"with no password or query. A key goes in the environment variable {KEY_VARIABLE}."
        )
    return _plain_address(address), unquote(model)


def _plain_address(address: str) -> str:
    return address.partition("#")[0].rstrip("/").removesuffix("/embeddings")


def are_listed(addresses: Sequence[str]) -> bool:
    """Return whether the user's environment lists these addresses."""
    entries = re.split(r"[\s,]+", os.environ.get(ADDRESSES_VARIABLE, ""))
    return set(map(_plain_address, addresses)) <= set(map(_plain_address, entries))


def check_may_call(addresses: Sequence[str], name: str) -> None:
    """Raise unless the user's environment lists these addresses, which come from a file."""
    if not are_listed(addresses):
        raise SumfitError(
            f"This model sends its texts to the service {name!r}, and an address in a file is not "
            "called unless you give it too. If you trust it, give that as the backbone "
            f"(backbone=, --backbone), or list its address in {ADDRESSES_VARIABLE}."
        )


class Service:
    """A ``Network`` behind an address. The client retries, and waits as ``Retry-After`` says."""

    kinds = (TEXT,)
    window_tokens = WINDOW_TOKENS

    def __init__(self, name: str) -> None:
        import openai

        self._address, self._model = address_and_model(name)
        self.fingerprint = fingerprint([], ["service", self._model])
        self._client = openai.OpenAI(
            base_url=self._address,
            api_key=lambda: self._key() or "none",
            max_retries=RETRIES,
            timeout=TIMEOUT_SECONDS,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )
        if self._address != OPENAI:  # the client takes these from the environment
            self._client.organization = self._client.project = None
            self._client._custom_headers = {}

    def token_starts(self, text: str) -> list[int]:
        return [piece.start() for piece in _PIECE.finditer(text)]

    def unknown_words(self, texts: Sequence[str]) -> list[str]:
        return [""] * len(texts)

    def embed(self, kind: Kind, items: Sequence[str], where: Where) -> Array:
        """Return each window's embedding. A batch that is refused is halved, down to one text."""
        import openai

        self._key()  # which raises here, where the client cannot swallow that
        texts = [" ".join(text.split()) or "-" for text in items]  # the API takes no blank text
        vectors, size = list[Any](), BATCH_TEXTS
        while batch := texts[len(vectors) : len(vectors) + size]:
            try:
                vectors += self._request(batch)
            except openai.APIStatusError as error:
                if error.status_code not in TOO_LARGE or len(batch) == 1:
                    raise self._error(f"answered {error.status_code}", error.body) from None
                size = len(batch) // 2
            except openai.OpenAIError as error:
                raise self._error("cannot be reached", error.__cause__ or error) from None
        if len({len(vector) for vector in vectors}) > 1:
            raise self._error("gave embeddings of several sizes")
        return np.array(vectors)

    def _request(self, texts: list[str]) -> list[Array]:
        """Return the embeddings of one batch, in the order of its texts."""
        try:
            entries = self._client.embeddings.create(input=texts, model=self._model).data
            by_index = {entry.index: np.array(entry.embedding, np.float32) for entry in entries}
            vectors = [by_index[n] for n in range(len(texts))]
            if all(v.ndim == 1 and v.any() and np.isfinite(v).all() for v in vectors):
                return vectors
        except (AttributeError, KeyError, TypeError, ValueError):
            pass
        raise self._error("did not answer with an embedding for each text")

    def _key(self) -> str:
        """Return the key, if there is one. Raise unless it is one word, which can be hidden."""
        fallback = os.environ.get("OPENAI_API_KEY", "") if self._address == OPENAI else ""
        key = (os.environ.get(KEY_VARIABLE) or fallback).strip()
        if not re.fullmatch("[!-~]*", key):
            raise ServiceError("The service's key has a space or a hidden character. Remove that.")
        return key

    def _error(self, what: str, detail: Any = "") -> ServiceError:
        """Return the error for what the service did. Its own words may repeat the key."""
        words = str(detail.get("message", detail) if isinstance(detail, dict) else detail or "")
        key = self._key()
        words = " ".join("..." if key and (key in w or "***" in w) else w for w in words.split())
        return ServiceError(
            f"The service at {urlsplit(self._address).netloc} {what}"
            + (f" ({words[:300]})" if words else "")
            + f". Check its address, the model {quoted(self._model)} and the key in "
            f"{KEY_VARIABLE}, and try again. Nothing was changed."
        )
