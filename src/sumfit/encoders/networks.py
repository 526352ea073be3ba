"""What a loaded encoder offers, and loading a named one into the runtime that suits it."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple, Protocol, Self

from sumfit.encoders import hub
from sumfit.encoders.adapted import RECORD_FILE, TrainingRecord
from sumfit.encoders.kinds import IMAGE, TEXT, Kind, Where
from sumfit.encoders.texts import MULTILINGUAL, Tokenising
from sumfit.errors import SumfitError, quoted, require_extra
from sumfit.hardware import check_device, exact_device, uses_torch
from sumfit.linalg import Array

FORMAT_1_TEXT = "Xenova/all-MiniLM-L6-v2"
"""The default text encoder of models in format 1."""

PINNED = {
    TEXT.default_encoder: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    MULTILINGUAL: "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
    IMAGE.default_encoder: "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    FORMAT_1_TEXT: "751bff37182d3f1213fa05d7196b954e230abad9",
}
"""The revisions of the defaults, so that models made at different times can be merged."""
E5_PROMPT = "query: "


class Network(Tokenising, Protocol):
    """A loaded encoder, in any runtime."""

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


class Origin(NamedTuple):
    """All that it takes to load a network again."""

    name: str
    """A model on the Hugging Face hub, or a folder."""
    revision: str | None = None
    prompt: str = ""
    """The prompt of a model that needs one, and whose settings give none."""
    plain: bool = False
    """Whether it gives the model's own output, with no prompt, windows or middle layer, and is
    known by its weights alone. That suits vectors made elsewhere, and all models of format 1."""

    @classmethod
    def of(cls, name: str) -> Self:
        """Return the origin that a new model records for the encoder of this name."""
        folder = cls(name).folder()
        card = folder / "README.md"
        # The E5 family names its prompt only in prose, and a copy may have another name.
        is_e5 = re.search(r"(^|[-_])e5([-_]|$)", Path(name).name.lower()) or (
            card.is_file() and b'start with "query: "' in card.read_bytes()
        )
        is_adapted = (folder / RECORD_FILE).is_file()  # then its settings state the prompt
        prompt = E5_PROMPT if is_e5 and not is_adapted else ""
        revision = None if Path(name).is_dir() else folder.name
        return cls(name, revision, prompt, hub.has_only_onnx_weights(folder))

    def folder(self) -> Path:
        """Return the folder that holds the encoder's files, and download them if need be."""
        folder = Path(self.name)
        if folder.is_absolute() and not folder.is_dir():
            raise SumfitError(
                f"There is no encoder at {self.name}. If its folder has moved, give that as the "
                "backbone (backbone=, --backbone)."
            )
        try:
            if not folder.is_dir():
                folder = hub.download(self.name, self.revision or PINNED.get(self.name), self.plain)
            if not hub.weight_files(folder):
                raise FileNotFoundError("the folder has no weights")
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            remedy = (
                "Name a model on huggingface.co, whose first use needs the network, or give a "
                "folder that holds a copy as the backbone."
            )
            raise _load_error(self.name, error, remedy) from error
        return folder


_loading = Lock()
_source: Callable[[Origin, str | None], Network] | None = None


def take_networks_from(source: Callable[[Origin, str | None], Network]) -> None:
    """Make ``find_network`` ask this function for the rest of the process, and load none itself.

    A server does so to keep to the encoders that it was given.
    """
    global _source
    _source = source


def find_network(origin: Origin, device: str | None, fingerprint: str | None = None) -> Network:
    """Return the network of this origin. By a model's ``fingerprint``, a server may find a copy."""
    return _source(origin, fingerprint) if _source else local_network(origin, device)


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


@lru_cache(maxsize=4)
def _load(origin: Origin, device: str) -> Network:
    """Load a network into the first runtime that can run it."""
    from sumfit.encoders.bert import Bert, BertSettings
    from sumfit.encoders.minilm import MiniLM

    folder = origin.folder()
    network: Any
    try:
        if hub.has_only_onnx_weights(folder):
            network = MiniLM(folder)
        elif not origin.plain and (settings := BertSettings.in_folder(folder, origin.prompt)):
            network = Bert(folder, settings, exact_device(device))
        else:
            needing = f"The encoder {quoted(origin.name)}"
            require_extra("torch", needing, "torch", "sentence_transformers")
            from sumfit.encoders.pretrained import load_on_torch

            network = load_on_torch(folder, origin.prompt, origin.plain, device)
        network.training = TrainingRecord.in_folder(folder)
        if network.training:  # so that the record cannot be lost unnoticed
            network.fingerprint = hub.fingerprint([folder / RECORD_FILE], network.fingerprint)
        return network
    except SumfitError:
        raise
    except Exception as error:  # file and architecture errors have no common base
        remedy = "Copy or download it again, or name another."
        raise _load_error(origin.name, error, remedy) from error


def _load_error(name: str, cause: Exception, remedy: str) -> SumfitError:
    """Return the error for an encoder that cannot be loaded, with its cause on one short line."""
    reason = " ".join(str(cause).split())[:400].rstrip(".") or type(cause).__name__
    return SumfitError(f"Cannot load the encoder {quoted(name)}: {reason}. {remedy}")
