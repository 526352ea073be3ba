"""The life of a helper process: it takes jobs from the server, and borrows its encoders."""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from sumfit.core.arrays import Array, blocks
from sumfit.encoders.adapted import TrainingRecord
from sumfit.encoders.kinds import TEXT, Kind, Where
from sumfit.encoders.networks import Network, Origin, take_networks_from
from sumfit.encoders.texts import Token
from sumfit.errors import BusyError
from sumfit.server import handlers
from sumfit.server.config import Config
from sumfit.server.encoders import Offer
from sumfit.server.handlers import Call, ServedStore
from sumfit.server.replies import Reply
from sumfit.server.routes import ROUTES
from sumfit.storage.places import Quota

CACHE_SHARE = 0.25
"""Of the server's cache, for each helper."""

LENT_TEXTS = 64
"""How many are embedded at one asking."""

DONE, BUSY, FAILED, ASK, SAVING = range(5)
"""What a helper's message is: a job's result, that it must wait, the reply for its error, a
question for an encoder, or that it is about to save. It waits for an answer to the last two."""


def answer(store: ServedStore, route: str, call: Call) -> Reply:
    return ROUTES[route].handler(store, call)


def write(
    store: ServedStore, calls: Sequence[tuple[str, Call]], quotas: Sequence[Quota]
) -> list[Reply]:
    return handlers.write(store, [(r, ROUTES[r].handler, call) for r, call in calls], quotas)


def solve(store: ServedStore, name: str) -> Any:
    return store.solved(name)


def streams(store: ServedStore, grant: Any) -> Reply:
    return Reply.of({"streams": list(filter(grant.covers, store))})


def take_jobs(server: Connection, config: Config, offer: Offer, yields: bool) -> None:
    """Until the server goes. One that ``yields`` runs only when others leave it a core."""
    for number in (signal.SIGINT, signal.SIGTERM):  # the server says when to stop
        signal.signal(number, signal.SIG_IGN)
    if yields and hasattr(os, "nice"):
        os.nice(15)
    threadpool_limits(1, "blas")  # requests are the parallel work here
    take_networks_from(lru_cache(64)(lambda *known: BorrowedNetwork(server, *known)))
    store = None

    def announce_save() -> None:
        server.send((SAVING, None))
        server.recv()

    with suppress(EOFError, ConnectionError):
        while True:
            job, *arguments = server.recv()
            try:
                store = ServedStore(config, offer, CACHE_SHARE) if store is None else store
                store.on_saving = announce_save
                server.send((DONE, job(store, *arguments)))
            except BusyError:
                server.send((BUSY, None))
            except Exception as error:
                server.send((FAILED, Reply.of_error(error)))
            del arguments


class BorrowedNetwork:
    """An encoder that runs in the server's own process, so that there is one copy of it."""

    callers = 1
    kinds: tuple[Kind, ...]
    fingerprint: str
    window_tokens: int | None
    training: TrainingRecord | None

    def __init__(self, server: Connection, origin: Origin, fingerprint: str | None) -> None:
        self._server, self._known = server, (origin, fingerprint)
        vars(self).update(self._ask("facts"))

    def tokens(self, text: str) -> list[Token]:
        return list(map(Token._make, self._ask("tokens", text)))

    def embed(self, kind: Kind, items: Sequence[Any], where: Where) -> Array:
        if kind is TEXT:  # which cannot fail, so no place need be named
            asked = ((items[some], "") for some in blocks(len(items), LENT_TEXTS))
        else:
            asked = (([item], where(row)) for row, item in enumerate(items))
        return np.concatenate([self._ask("embed", kind, *part) for part in asked])

    def _ask(self, *question: Any) -> Any:
        self._server.send((ASK, (*self._known, *question)))
        if isinstance(found := self._server.recv(), Exception):
            raise found
        return found


def lent(network: Network, question: str, *arguments: Any) -> Any:
    """The server's side of ``BorrowedNetwork``."""
    if question == "tokens":
        return list(map(tuple, network.tokens(*arguments)))
    if question == "embed":
        kind, items, place = arguments
        return network.embed(kind, items, lambda _: place)
    names = "kinds", "fingerprint", "fingerprint_with_hidden", "window_tokens", "training"
    return {name: getattr(network, name) for name in names if hasattr(network, name)}
