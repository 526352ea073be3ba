"""What a server is started with."""

from collections.abc import Sequence
from dataclasses import dataclass

from sumfit.core.budget import parse_size
from sumfit.server.access import Grant


@dataclass(frozen=True)
class Config:
    store: str
    """A folder or a database."""

    backbones: Sequence[str] | None = None
    """None stands for the defaults."""

    budget: int | str = "16MiB"
    memory: str = "exact"
    cache: int | str = "256MiB"
    device: str | None = None
    grants: Sequence[Grant] = ()
    max_streams: int = 100_000
    request_memory: int | str | None = None
    timeout: int = 10
    """How long a client may stall, and how long requests get to finish at shutdown."""

    @property
    def budget_bytes(self) -> int:
        return parse_size(self.budget)

    @property
    def helper_bytes(self) -> int:
        """The most that a helper process keeps between requests."""
        return 2 * self.request_bytes + parse_size(self.cache) // 2

    @property
    def request_bytes(self) -> int:
        """How much a request may add to the memory of the process that works on it."""
        if self.request_memory is None:
            return max(256 * 2**20, 16 * self.budget_bytes)
        return parse_size(self.request_memory)
