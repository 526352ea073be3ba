"""The labelling page, in which a person labels a file while a model learns from each answer.

    page/ -> PageServer -> actions.py, views.py -> Project -> Journal, Learner

A decision is tried on the model, written to the ``Journal``, and only then acknowledged. The
model is saved a moment later. Since it follows from the journal, a ``Learner`` can always bring it
back into step. All that is slow is done in ``background.py``.

This file serves the page on loopback, where ``POST api/NAME`` calls a function with a JSON object.
Every path begins with the journal's secret, which keeps out the machine's other users.
"""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from inspect import signature
from pathlib import Path
from secrets import compare_digest, token_hex
from time import monotonic
from typing import Any

from sumfit.errors import SumfitError
from sumfit.labelling import actions, views
from sumfit.labelling.background import Questions
from sumfit.labelling.project import Project
from sumfit.limits import MAX_REQUEST_BYTES
from sumfit.web import HttpError, Reply, check_local_request

USUAL_PORT = 8377
"""The same port each time lets an open tab go on after a restart."""
CALLS: list[Callable[..., Any]] = [
    *(actions.add_labels, actions.answer, actions.label_rows, actions.skip, actions.keep),
    *(actions.ask_skipped_again, actions.revise, actions.undo),
    *(views.reasons, views.sure_rows, views.search, views.groups, views.doubts),
    *(views.results, views.export),
]
HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
_PAGE = Path(__file__).with_name("page")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_TYPES |= {".svg": "image/svg+xml"}


class PageServer(ThreadingHTTPServer):
    """Listens from the start, so that a port in use is refused before any slow work."""

    allow_reuse_address = sys.platform != "win32"  # where it would share a port that is in use
    request_queue_size = 64

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self._site, self._invitations = f"http://127.0.0.1:{self.server_port}", set[str]()
        self._files = {
            f"/{path.relative_to(_PAGE).as_posix()}": path
            for path in _PAGE.rglob("*")
            if path.suffix in _TYPES
        }

    @classmethod
    def on(cls, port: int | None) -> "PageServer":
        """Listen on this port, or raise. With none, take the usual one or else any that is free."""
        try:
            return cls(USUAL_PORT if port is None else port)
        except OSError as error:
            if port is None:
                return cls(0)
            raise SumfitError(f"Cannot use port {port}: {error.strerror}. Give another.") from None

    def show(self, project: Project, questions: Questions) -> None:
        """Take the project that the page is for."""

        def next_row(key: str | None = None, only_random: bool = False) -> dict[str, Any]:
            """Return the ``row`` to label next, which is that of this key if it is still open."""
            row = None if key is None else project.rows.positions.get(key)
            if row is None or not project.are_open()[row]:
                row = questions.next_row(only_random)
            return {"row": None if row is None else views.described(project, [row])[0]}

        self._project = project
        self._calls: dict[str, Callable[..., Any]] = {"status": lambda: None, "next_row": next_row}
        self._calls |= {call.__name__: partial(call, project) for call in CALLS}
        self._root = f"/{project.journal.secret}/"
        self.url = self._site + self._root

    def invitation(self) -> str:
        """Return an address that works only once, since others can see a browser's command."""
        self._invitations.add(path := f"/open/{token_hex(12)}")
        return self._site + path

    def _inner_path(self, path: str) -> str:
        """Return what follows the secret in a path, from its slash on. Raise if it lacks that."""
        if not compare_digest(path.encode()[: len(self._root)], self._root.encode()):
            raise HttpError(403, "This is not the page's address. Open the one in the terminal.")
        return path[len(self._root) - 1 :]

    def reply_to_get(self, path: str) -> Reply:
        """Return a file of the page, or a row's image."""
        if path in self._invitations or compare_digest(f"{path}/".encode(), self._root.encode()):
            self._invitations.discard(path)
            return Reply(b"", 303, headers={"location": self._root})
        path = self._inner_path(path)
        if path.startswith("/image/"):
            return views.image(self._project, path.removeprefix("/image/"))
        if (file := self._files.get("/index.html" if path == "/" else path)) is None:
            raise HttpError(404, "There is no such page.")
        return Reply(file.read_bytes(), media_type=f"{_TYPES[file.suffix]}; charset=utf-8")

    def reply_to_post(self, path: str, body: bytes) -> Reply:
        """Make a call. Unless its reply is a file, that also has the ``status``."""
        path = self._inner_path(path)
        if (call := self._calls.get(path.removeprefix("/api/"))) is None:
            raise HttpError(404, "There is no such call.")
        try:
            arguments = dict(json.loads(body))
            signature(call).bind(**arguments)
        except (ValueError, TypeError, RecursionError):
            raise HttpError(400, "The call is not understood. Reload the page.") from None
        if path != "/api/status":
            self._project.last_call = monotonic()
        found = call(**arguments)
        if isinstance(found, Reply):
            return found
        return Reply.of((found or {}) | {"status": self._project.status()})


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: PageServer

    def do_GET(self) -> None:
        self._send(lambda: self.server.reply_to_get(self.path.partition("?")[0]))

    def do_POST(self) -> None:
        self._send(lambda: self.server.reply_to_post(self.path, self._read_json()))

    def handle(self) -> None:
        with suppress(ConnectionError):  # as when a tab is closed
            super().handle()

    def log_message(self, *_: Any) -> None:
        """Log nothing, since the terminal is for remarks."""

    def _read_json(self) -> bytes:
        """Return the body. Another site's form cannot send one that is marked as JSON."""
        size = self.headers.get("content-length", "")
        if self.headers.get_content_type() != "application/json" or not size.isdecimal():
            raise HttpError(415, "The body is not marked as JSON. Send it as application/json.")
        if int(size) > MAX_REQUEST_BYTES:
            raise HttpError(413, "The request is too large. Send less at a time.")
        return self.rfile.read(int(size))

    def _send(self, make_reply: Callable[[], Reply]) -> None:
        headers = HEADERS
        try:
            check_local_request({name.lower(): value for name, value in self.headers.items()})
            reply = make_reply()
        except Exception as error:
            reply, headers = Reply.of_error(error), HEADERS | {"connection": "close"}
        self.send_response(reply.status)
        sizes = {"content-type": reply.media_type, "content-length": str(len(reply.body))}
        for name, value in {**headers, **reply.headers, **sizes}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.body)
