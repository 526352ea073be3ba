"""Which encoders a server runs, and embedding a request's inputs ahead of the work on a stream."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from anyio import to_thread

from sumfit.errors import SumfitError, listed
from sumfit.inputs.encoder import Encoder, check_backbone, shown_name
from sumfit.inputs.examples import Examples
from sumfit.inputs.kinds import TEXT, Kind
from sumfit.inputs.languages import MULTILINGUAL
from sumfit.inputs.networks import FORMAT_1_TEXT, Origin
from sumfit.server.batcher import Batcher


class Encoders:
    """Those that it was started with, which are loaded at once, and no others.

    With none named, that is the defaults for text. All but the English one are loaded on first use.
    """

    def __init__(
        self, names: Sequence[str] | None, device: str | None, count: Callable[[int], Any] = int
    ) -> None:
        found = [
            Encoder.of(name, None, device)
            for name in ([TEXT.default_encoder] if names is None else names)
        ]
        self._names = {encoder.kind: [encoder.name] for encoder in found}
        if len(self._names) < len(found):
            raise SumfitError("Two backbones read the same kind of input. Give one for each kind.")
        self._are_defaults, self._device, self._count = names is None, device, count
        if self._are_defaults:
            self._names[TEXT] += [MULTILINGUAL, FORMAT_1_TEXT]
        self._reached: dict[tuple[Origin, Kind, str], Origin] = {}
        self._batchers: dict[Origin, Batcher] = {}

    def backbone_for(self, kind: Kind) -> str | None:
        """What a new stream of this kind of input is started with."""
        if kind.default_encoder and kind not in self._names:
            raise SumfitError(
                f"This server has no {kind.name} encoder. Start it with one as --backbone."
            )
        return None if self._are_defaults or kind not in self._names else self._names[kind][0]

    async def served(self, encoder: Encoder) -> Encoder:
        """A model's encoder as this server reaches it. Refuses one that it does not run."""
        key = encoder.origin, encoder.kind, encoder.fingerprint
        if key not in self._reached:
            self._reached[key] = await to_thread.run_sync(self._reach, encoder)
        return replace(encoder, origin=self._reached[key])

    async def embed(self, examples: Examples, served: Encoder) -> Examples:
        """The same inputs with their embeddings."""
        return replace(
            examples, encoder=served, embedded=await self._batchers[served.origin].embed(examples)
        )

    def _reach(self, encoder: Encoder) -> Origin:
        """The encoder's own name if that is served, or else a served copy of it."""
        names = self._names.get(encoder.kind, [])
        own = encoder if encoder.name in names else None
        if names and not own:
            with suppress(SumfitError):
                name = names[-1 if encoder.origin.plain else 0]
                own = check_backbone(encoder, name, self._device)
        if own is None:
            raise SumfitError(
                f"The model's encoder is {shown_name(encoder)}, and this server runs "
                f"{listed(chain(*self._names.values())) or 'none'}. Start it with that one as "
                "--backbone."
            )
        self._batchers.setdefault(own.origin, Batcher(own, self._device, self._count))
        return own.origin
