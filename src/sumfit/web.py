"""What the server and the labelling page share: replies, errors, and keeping other sites out."""

import errno
import ipaddress
import json
import logging
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

from sumfit import errors
from sumfit.display import printable
from sumfit.errors import SumfitError

log = logging.getLogger("uvicorn.error")


class HttpError(Exception):
    """A refusal with a status of its own, and perhaps headers."""

    def __init__(self, status: int, message: str, **headers: str) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


class Reply(NamedTuple):
    """A response, ready to send."""

    body: bytes
    status: int = 200
    media_type: str = "application/json"
    headers: Mapping[str, str] = {}
    inputs: int = 0
    """How many inputs the request had, for the metrics."""

    @classmethod
    def of(cls, value: Any, inputs: int = 0) -> Self:
        """Return the successful reply that holds this value as JSON."""
        return cls(as_json(value), inputs=inputs)

    @classmethod
    def of_error(cls, error: BaseException) -> Self:
        """Return the reply for an error. Log one that is the server's or its store's fault."""
        status, message = _status_and_message(error)
        headers = error.headers if isinstance(error, HttpError) else {}
        if status in (429, 503):
            headers = {"retry-after": "1"}
        elif status == 401:
            headers = {"www-authenticate": "Bearer"}
        return cls(as_json({"detail": printable(message)}), status, headers=headers)


def as_json(value: Any) -> bytes:
    """Return a value as compact JSON. Raise if it has a number that is not finite."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


def _status_and_message(error: BaseException) -> tuple[int, str]:
    """Return the HTTP status of an error, and as much about it as a client may be told."""
    if isinstance(error, HttpError):
        return error.status, str(error)
    if isinstance(error, errors.BusyError):
        return 503, "Another process is writing to this stream. Retry later."
    if isinstance(error, errors.UnavailableError):  # whose own message may name hosts and users
        log.error("%s", error)
        return 503, "The store is not available. Retry, and a write with its idempotency key."
    if isinstance(error, SumfitError):
        statuses = {errors.NoStreamError: 404, errors.QuotaError: 403, errors.ServiceError: 502}
        return statuses.get(type(error), 422), str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        log.error("A write failed: the disk is full.")
        return 507, "The server's disk is full, and the stream is unchanged. Retry later."
    # The type and the frames only, since an exception's message may quote an input.
    log.error("%s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return 500, "The server failed. Its log says where."


def is_loopback(host: str) -> bool:
    """Return whether a host name or address can only be this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_local_request(headers: Mapping[str, str]) -> None:
    """Raise unless Host is loopback and any Origin matches it, which keeps web pages out."""
    host, origin = headers.get("host", ""), headers.get("origin")
    try:
        local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        local = False
    if not local or origin not in (None, f"http://{host}"):
        raise HttpError(
            403,
            "With no API keys, sumfit answers only programs on its own machine. Use a loopback "
            "address, or give `sumfit serve` a key.",
        )
