"""Timeouts for clients that send or read too slowly, which Uvicorn has none for."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sumfit.server.replies import Reply

LEAST_RATE = 2**15
"""In bytes a second. Each of this many that a client sends earns it one more second."""

_TOO_SLOW = Reply.of({"detail": "The request was sent too slowly. Send it again."}).body


class TimedProtocol(HttpToolsProtocol):
    """A client may stall for as long as Uvicorn's ``timeout_graceful_shutdown``."""

    _timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None
    _deadline: float | None = None
    """For the request that is being received, if there is one."""

    @property
    def _patience(self) -> float:
        return self.config.timeout_graceful_shutdown or 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_clock()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._timer, self._write_timer)):
            timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._deadline is None:
            self._start_clock()
        else:
            latest = self.loop.time() + self._patience
            self._deadline = min(self._deadline + len(data) / LEAST_RATE, latest)
        super().data_received(data)

    def on_message_complete(self) -> None:
        self._deadline = None
        super().on_message_complete()

    def pause_writing(self) -> None:
        self._write_timer = self.loop.call_later(self._patience, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()
        super().resume_writing()

    def _start_clock(self) -> None:
        self._deadline = self.loop.time() + self._patience
        self._timer = self._timer or self.loop.call_later(self._patience, self._look)

    def _look(self) -> None:
        self._timer = None
        if self._deadline is None:
            return
        if self.loop.time() < self._deadline:
            self._timer = self.loop.call_later(self._deadline - self.loop.time() + 0.01, self._look)
            return
        if self.cycle and not self.cycle.response_started:
            head = b"HTTP/1.1 408 Request Timeout\r\nContent-Type: application/json\r\n"
            self.transport.write(
                b"%sContent-Length: %d\r\n\r\n%s" % (head, len(_TOO_SLOW), _TOO_SLOW)
            )
        self.transport.abort()
