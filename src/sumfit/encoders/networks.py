"""What a loaded encoder offers, and loading a named one into the runtime that suits it."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from threading import Lock
from typing import Any, Protocol

import numpy as np

from sumfit.encoders import fingerprint, has_only_onnx_weights
from sumfit.encoders.adapted import RECORD_FILE, TrainingRecord
from sumfit.encoders.kinds import TEXT, Kind, Where
from sumfit.encoders.origins import Origin, load_error
from sumfit.encoders.service import Service, check_may_call
from sumfit.encoders.texts import Tokenising
from sumfit.errors import SumfitError, quoted, require_extra
from sumfit.hardware import check_device, exact_device, uses_torch
from sumfit.linalg import Array, unit_rows

LEAST_AGREEMENT = 0.975
"""One byte for a number is enough if it leaves the embeddings at this centred cosine to those from
two. BERT's base size reaches 0.985, and XLM-RoBERTa's has about 0.95."""

CROWDED = 0.5
"""Vectors lie close to one point if the mean cosine between them is over this."""


class Network(Tokenising, Protocol):
    """A loaded encoder, in any runtime."""

    origin: Origin
    """Its origin, with nothing left for loading to find out."""
    kinds: tuple[Kind, ...]
    """The kinds of input that it reads. The first is taken if nothing shows which is meant."""
    fingerprint: str
    """A hash of all that decides its embeddings."""
    training: TrainingRecord | None
    """What it records of its training, if it was adapted."""

    def embed(self, kind: Kind, items: Sequence[Any], where: Where) -> Array:
        """Return a row of numbers for each item. A text comes as one window."""


def fingerprints(network: Network) -> set[str]:
    """Return each hash that a saved model may know this network by."""
    return {network.fingerprint, getattr(network, "fingerprint_with_hidden", network.fingerprint)}


_loading = Lock()
_source: Callable[[Origin, str | None], Network] | None = None


def take_networks_from(source: Callable[[Origin, str | None], Network]) -> None:
    """Make ``find_network`` ask this function for the rest of the process, and load none itself.

    A server does so to keep to the encoders that it was given.
    """
    global _source
    _source = source


def find_network(
    origin: Origin, device: str | None, fingerprint: str | None = None, is_given: bool = True
) -> Network:
    """Return the network of this origin. By a model's ``fingerprint``, a server may find a copy.

    Raise if it is a service that only a file names, unless the user or the operator allows it.
    """
    if _source:
        return _source(origin, fingerprint)
    if not is_given:
        check_may_call(origin.addresses, origin.name)
    return local_network(origin, device)


def local_network(origin: Origin, device: str | None) -> Network:
    """Return the network from this process's cache, which all models share, or else load it."""
    device = str(device) if uses_torch(device) else "cpu"
    if device != "cpu":
        check_device(device)
    with _loading:
        return _load(origin, device)


def forget_loaded() -> None:
    """Empty the cache of networks. That closes their files, and lets a rewritten folder be seen."""
    _load.cache_clear()


@lru_cache(maxsize=8)
def _load(origin: Origin, device: str) -> Network:
    """Load a network into the first runtime that can run it."""
    try:
        if origin.halves:
            halves = [_load(half, device) for half in origin.halves]
            network: Any = Pair(halves)
            network.origin = origin._replace(halves=tuple(half.origin for half in halves))
            return _with_training(network, None if origin.is_joined else Path(origin.name))
        if origin.addresses:
            network = Service(origin.name)
            network.origin = origin
            return _with_training(network, None)
        if origin.is_fine is None:
            return _load_fine_enough(origin, device)
        return _load_files(origin, device)
    except SumfitError:
        raise
    except Exception as error:  # file and architecture errors have no common base
        remedy = "Copy or download it again, or name another."
        raise load_error(origin.name, error, remedy) from error


def _load_fine_enough(origin: Origin, device: str) -> Network:
    """Load a network with one byte for a number or, if that harms its embeddings, with two."""
    coarse = _load(origin._replace(is_fine=False), device)
    if not getattr(coarse, "computes_in_bytes", False):
        return coarse
    fine, kind = _load_files(origin._replace(is_fine=True), device), coarse.kinds[0]
    found = (own_output(network, kind, kind.samples(), str) for network in (coarse, fine))
    rough, exact = (unit_rows(x - x.mean(axis=0)) for x in found)
    return coarse if (rough * exact).sum(axis=1).mean() >= LEAST_AGREEMENT else fine


def _load_files(origin: Origin, device: str) -> Network:
    """Load one network from the hub's cache or from a folder."""
    from sumfit.encoders.runtime import Arithmetic
    from sumfit.encoders.runtime.bert import Bert, BertSettings, MiniLM
    from sumfit.encoders.runtime.vit import Vit

    folder, arithmetic = origin.folder(), Arithmetic(exact_device(device), bool(origin.is_fine))
    network: Any
    if has_only_onnx_weights(folder):
        network = MiniLM(folder)
    elif origin.preprocessing:
        network = Vit(folder, origin.preprocessing, arithmetic)
    elif not origin.plain and (settings := BertSettings.in_folder(folder, origin.prompt)):
        network = Bert(folder, settings, arithmetic)
    else:
        needing = f"The encoder {quoted(origin.name)}"
        require_extra("torch", needing, "torch", "sentence_transformers")
        from sumfit.encoders.pretrained import load_on_torch

        network = load_on_torch(folder, origin.prompt, origin.plain, device)
    if origin.is_fine:
        network.fingerprint = fingerprint([], ["fine", network.fingerprint])
    network.origin = origin
    return _with_training(network, folder)


def _with_training(network: Network, folder: Path | None) -> Network:
    """Return a network with any record of its training that its folder holds."""
    network.training = TrainingRecord.in_folder(folder) if folder else None
    if folder and network.training:  # so that the record cannot be lost unnoticed
        network.fingerprint = fingerprint([folder / RECORD_FILE], network.fingerprint)
    return network


class Pair:
    """A ``Network`` of two others. The one with the shorter windows cuts texts for both.

    With ``unit(v) = v / |v|``, and ``a`` and ``b`` their own outputs::

        half(a)   = unit(unit(a) - offset)
        embedding = [half(a), half(b)] / sqrt(2)

    Some text encoders, such as E5, put all their vectors close to one point, and beside another
    they would then count for little. So such an encoder's offset is the mean of ``unit(a)`` over
    some fixed sentences. That of any other is zero.
    """

    def __init__(self, halves: Sequence[Any]) -> None:
        self._halves, (first, second) = halves, halves
        self.kinds = tuple(kind for kind in first.kinds if kind in second.kinds)
        if not self.kinds:
            raise ValueError("one of its halves reads texts, and the other images")
        if first.training or second.training:
            raise ValueError("one of its halves is adapted, and only a whole pair may be")
        self.fingerprint = fingerprint([], [first.fingerprint, second.fingerprint])
        cutter = min(halves, key=lambda half: half.window_tokens or np.inf)
        self.window_tokens = cutter.window_tokens
        if self.window_tokens:
            self.token_starts, self.unknown_words = cutter.token_starts, cutter.unknown_words

    def embed(self, kind: Kind, items: Sequence[Any], where: Where) -> Array:
        """Return the embedding of each window or image."""
        offsets = self.offsets if kind is TEXT else (0, 0)
        parts = (own_output(half, kind, items, where) for half in self._halves)
        halves = [unit_rows(part - offset) for part, offset in zip(parts, offsets, strict=True)]
        return (np.hstack(halves) * 0.5**0.5).astype(np.float32)

    @cached_property
    def offsets(self) -> list[Array]:
        """What is taken from each half's unit vectors of texts."""
        means = [own_output(h, TEXT, TEXT.samples(), str).mean(axis=0) for h in self._halves]
        return [mean * (np.square(mean).sum() > CROWDED) for mean in means]


def own_output(network: Any, kind: Kind, items: Sequence[Any], where: Where) -> Array:
    """Return a network's embeddings at unit length, without any middle layer that it adds."""
    return unit_rows(network.embed(kind, items, where)[:, : getattr(network, "own_width", None)])
