"""A request as a job, the store that jobs work on, and calling the table of operations."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sumfit.errors import BusyError, QuotaError, SumfitError, format_size
from sumfit.model.model import Model
from sumfit.operations import (
    OPERATIONS,
    Access,
    AnyModel,
    Data,
)
from sumfit.server.config import RECEIPT_BUDGETS, Config, Grant, OfferedEncoders
from sumfit.server.messages import BODIES, Answered
from sumfit.store.shared import SharedModels
from sumfit.sums import Settings
from sumfit.web import Reply


class Job(NamedTuple):
    """A request that has been let in, and whose body is not yet parsed."""

    route: str
    access: Access
    grant: Grant
    stream: str = ""
    body: bytes = b""
    idempotency_key: str | None = None
    force: bool = False

    def parsed_body(self) -> Any:
        """Return the body as its route's message, or None if the route takes no JSON."""
        return BODIES[self.route].parse(self.body) if self.route in BODIES else None


class ServedStore(SharedModels):
    """A store with a server's settings and encoders, which never waits long for another writer."""

    def __init__(
        self,
        config: Config,
        offered: OfferedEncoders,
        cache: int,
        before_saving: Callable[[], None] = lambda: None,
    ) -> None:
        self.offered, self.budget, self._announce_save = offered, config.budget_bytes, before_saving
        super().__init__(config.store, None, self.budget, config.memory, 0, config.device, cache)

    def check_budget(self, settings: Settings) -> Settings:
        """Return the settings, or raise if they pass the cap. A private model's have no budget."""
        if not settings.is_private and not 0 < (settings.budget or 0) <= self.budget:
            raise SumfitError(
                f"This server takes models with a budget of up to {format_size(self.budget)}. "
                "Give such a budget, or shrink the model."
            )
        return settings

    def check_receipts(self, model: Model, before: int = 0) -> None:
        """Raise if a model's receipts have grown past the cap from the bytes that they took."""
        if model.receipts.bytes > max(cap := RECEIPT_BUDGETS * self.budget, before):
            raise QuotaError(
                f"This server keeps at most {format_size(cap)} of receipts in a stream. Erase some "
                "rows, learn without IDs, or start the server with a larger budget."
            )

    def _before_saving(self) -> None:
        """Tell the server that a write is about to be committed."""
        self._announce_save()

    def _on_long_wait(self) -> None:
        """Give up on a stream that another writer has, so that this process can serve others."""
        raise BusyError("Another writer has the stream.")


def call_operation(name: str, model: AnyModel, body: Any) -> Any:
    """Call an operation of the table on a model, with the rows and arguments in a body."""
    operation = OPERATIONS[name]
    function = operation.function_for(model)
    if isinstance(body, Answered):
        body.check_answers(model)
    arguments = body.values_given(operation.arguments) if body else {}
    if operation.data is Data.NONE:
        return function(model, **arguments)
    rows = body.inputs and [body.examples(model.reading)]
    return function(model, rows, **arguments)


def or_error_reply(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return a call's result or, if it raises, the reply for that. So one job fails no other."""
    try:
        return function(*arguments)
    except Exception as error:
        return Reply.of_error(error)
