"""What the server answers with, and which status each error gets."""

import errno
import json
import logging
import traceback
from typing import Any, NamedTuple, Self

from sumfit.display import printable
from sumfit.errors import NoStreamError, QuotaError, SumfitError, UnavailableError

log = logging.getLogger("uvicorn.error")

STATUSES = {
    401: "The API key is missing or wrong.",
    403: "The key may not do this, or its quota is used up.",
    404: "There is no such stream.",
    408: "The request was sent too slowly.",
    413: "The request is too large, or would take too much memory.",
    422: "The input is refused, or an idempotency key was used for another request.",
    429: "Too many requests wait for this key or stream. See Retry-After.",
    503: "The server is overloaded, or cannot reach its store. See Retry-After.",
    507: "The disk is full, and the stream is unchanged.",
}


class HttpError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Reply(NamedTuple):
    body: bytes
    status: int = 200
    media_type: str = "application/json"
    inputs: int = 0
    """How many the request had, for the metrics."""

    @classmethod
    def of(cls, value: Any, status: int = 200, inputs: int = 0) -> Self:
        return cls(as_json(value), status, inputs=inputs)

    @classmethod
    def of_error(cls, error: BaseException) -> Self:
        status, message = _status_and_message(error)
        return cls.of({"detail": printable(message)}, status)

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}


def as_json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


def _status_and_message(error: BaseException) -> tuple[int, str]:
    if isinstance(error, HttpError):
        return error.status, str(error)
    if isinstance(error, UnavailableError):  # whose own message may name hosts and users
        log.error("%s", error)
        return 503, "The store is not available. Retry, and a write with its idempotency key."
    if isinstance(error, SumfitError):
        return {NoStreamError: 404, QuotaError: 403}.get(type(error), 422), str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        log.error("A write failed: the disk is full.")
        return 507, "The server's disk is full, and the stream is unchanged. Retry later."
    # The type and the frames only, since an exception's message may quote an input.
    log.error("%s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return 500, "The server failed. Its log says where."
