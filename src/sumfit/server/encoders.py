"""Which encoders a server runs. No request or stream can make it load any other."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import TEXT, Kind
from sumfit.encoders.networks import FORMAT_1_TEXT, Network, Origin, fingerprints, local_network
from sumfit.encoders.texts import MULTILINGUAL
from sumfit.errors import SumfitError, listed, quoted


class Offer(NamedTuple):
    """The encoders that new streams may take, by kind of input. The first is the default."""

    names: Mapping[Kind, Sequence[str]]
    chooses: bool
    """Whether, with none named, the first texts' language picks one."""

    def backbone_for(self, kind: Kind, asked: str | None) -> str | None:
        """What a new stream of this kind of input is started with."""
        own = self.names.get(kind, ())
        if asked is not None and asked not in own:
            raise SumfitError(
                f"This server has no {kind.name} encoder {quoted(asked)}. Leave the backbone out, "
                f"or name one that it runs: {listed(own) or 'none'}."
            )
        if kind.default_encoder and not own:
            raise SumfitError(
                f"This server has no {kind.name} encoder. Start it with one as --backbone."
            )
        return asked or (own[0] if own and not self.chooses else None)


class Encoders:
    """Those that it was started with, which are loaded at once.

    With none named, that is the defaults for text. All but the English one are loaded on first use.
    """

    def __init__(self, names: Sequence[str] | None, device: str | None) -> None:
        given = [TEXT.default_encoder] if names is None else names
        loaded = [Encoder.of(name, None, device) for name in given]
        by_kind: dict[Kind, list[str]] = {}
        for encoder in loaded:
            by_kind.setdefault(encoder.kind, []).append(encoder.name)
        if names is None:
            by_kind[TEXT] += [MULTILINGUAL, FORMAT_1_TEXT]
        self.offer, self._device = Offer(by_kind, names is None), device
        self._names = [name for own in by_kind.values() for name in own]
        self._origins = [encoder.origin for encoder in loaded]
        self._networks = {(e.origin, e.fingerprint): e.network(device) for e in loaded}

    def network(self, origin: Origin, fingerprint: str | None) -> Network:
        """The one of this origin if that is served, or else a served copy of it."""
        if known := self._networks.get((origin, fingerprint or "")):
            return known
        found = self._find(origin, fingerprint)
        if fingerprint is None or fingerprint in fingerprints(found):
            self._networks[origin, fingerprint or ""] = found
        return found

    def _find(self, origin: Origin, fingerprint: str | None) -> Network:
        if origin.name in self._names:
            return local_network(origin, self._device)
        copies = [origin._replace(name=own.name, revision=own.revision) for own in self._origins]
        if self.offer.chooses and origin.plain:
            copies = [Origin(FORMAT_1_TEXT, plain=True)]
        for copy in copies:
            with suppress(SumfitError):
                if fingerprint in fingerprints(found := local_network(copy, self._device)):
                    return found
        raise SumfitError(
            f"The model's encoder is {quoted(origin.name)}, and this server runs "
            f"{listed(self._names) or 'none'}. Start it with that one as --backbone."
        )
