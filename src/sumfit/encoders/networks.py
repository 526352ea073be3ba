"""What a loaded encoder offers, and loading a named one into the runtime that suits it."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any, Protocol

from sumfit.encoders import hub
from sumfit.encoders.adapted import RECORD_FILE, TrainingRecord
from sumfit.encoders.kinds import Kind, Where
from sumfit.encoders.origins import Origin, load_error
from sumfit.encoders.pair import Pair, own_output
from sumfit.encoders.service import Service, check_may_call
from sumfit.encoders.texts import Tokenising
from sumfit.errors import SumfitError, quoted, require_extra
from sumfit.hardware import check_device, exact_device, uses_torch
from sumfit.linalg import Array, unit_rows

LEAST_AGREEMENT = 0.975
"""One byte for a number is enough if it leaves the embeddings at this centred cosine to those from
two. BERT's base size reaches 0.985, and XLM-RoBERTa's has about 0.95."""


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
    from sumfit.encoders.runtime.bert import Bert, BertSettings
    from sumfit.encoders.runtime.minilm import MiniLM
    from sumfit.encoders.runtime.transformer import Arithmetic
    from sumfit.encoders.runtime.vit import Vit

    folder, arithmetic = origin.folder(), Arithmetic(exact_device(device), bool(origin.is_fine))
    network: Any
    if hub.has_only_onnx_weights(folder):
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
        network.fingerprint = hub.fingerprint([], ["fine", network.fingerprint])
    network.origin = origin
    return _with_training(network, folder)


def _with_training(network: Network, folder: Path | None) -> Network:
    """Return a network with any record of its training that its folder holds."""
    network.training = TrainingRecord.in_folder(folder) if folder else None
    if folder and network.training:  # so that the record cannot be lost unnoticed
        network.fingerprint = hub.fingerprint([folder / RECORD_FILE], network.fingerprint)
    return network
