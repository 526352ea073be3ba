"""Loading a named encoder into the runtime that suits it."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple, Protocol, Self

from sumfit.core.arrays import Array
from sumfit.encoders import hub
from sumfit.encoders.adapted import FILE, TrainingRecord
from sumfit.encoders.kinds import IMAGE, TEXT, Kind, Where
from sumfit.encoders.texts import MULTILINGUAL, Reader
from sumfit.errors import SumfitError, quoted, require_extra
from sumfit.hardware import check_device, exact_device, uses_torch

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


class Network(Reader, Protocol):
    """A loaded encoder."""

    kinds: tuple[Kind, ...]
    fingerprint: str
    callers: int
    """How many threads may call it at once."""

    training: TrainingRecord | None
    """If it was adapted."""

    def embed(self, kind: Kind, items: Sequence[Any], where: Where) -> Array: ...


def fingerprints(loaded: Network) -> set[str]:
    """Those that a model may know it by."""
    return {loaded.fingerprint, getattr(loaded, "fingerprint_with_hidden", loaded.fingerprint)}


class Origin(NamedTuple):
    """All that it takes to load a network again."""

    name: str
    """A model on the Hugging Face hub, or a folder."""

    revision: str | None = None
    prompt: str = ""
    """For a model that needs one, and whose settings give none."""

    plain: bool = False
    """Whether it gives the model's own output, with no prompt, windows or middle layer, and is
    known by its weights alone. That suits vectors made elsewhere, and all models of format 1."""

    @classmethod
    def of(cls, name: str) -> Self:
        """For a new model."""
        folder = folder_of(cls(name))
        card = folder / "README.md"
        # The E5 family names its prompt only in prose, and a copy may have another name.
        is_e5 = re.search(r"(^|[-_])e5([-_]|$)", Path(name).name.lower()) or (
            card.is_file() and b'start with "query: "' in card.read_bytes()
        )
        is_e5 = is_e5 and not (folder / FILE).is_file()  # an adapted encoder states its own
        revision = None if Path(name).is_dir() else folder.name
        return cls(name, revision, E5_PROMPT if is_e5 else "", _is_onnx(folder))


_loading = Lock()
_sources: list[Callable[[Origin, str | None], Network]] = []


def network(origin: Origin, device: str | None, fingerprint: str | None = None) -> Network:
    """``fingerprint`` is that of the network which a model has learned with."""
    return _sources[-1](origin, fingerprint) if _sources else local_network(origin, device)


def take_networks_from(source: Callable[[Origin, str | None], Network]) -> None:
    """For the rest of this process. So a server keeps to the encoders that it was given."""
    _sources.append(source)


def local_network(origin: Origin, device: str | None) -> Network:
    """Loaded on first use, and shared by all models of a process."""
    if uses_torch(device):
        check_device(str(device))
    with _loading:
        return _load(origin, str(device) if uses_torch(device) else "cpu")


@lru_cache(maxsize=4)
def _load(origin: Origin, device: str) -> Network:
    folder = folder_of(origin)
    try:
        loaded: Network = _in_its_runtime(folder, origin, device)
        loaded.training = TrainingRecord.in_folder(folder)
        if loaded.training:  # so that the record cannot be lost unnoticed
            loaded.fingerprint = hub.fingerprint([folder / FILE], loaded.fingerprint)
        return loaded
    except SumfitError:
        raise
    except Exception as error:  # file and architecture errors have no common base
        raise _unavailable(
            origin.name, error, "Copy or download it again, or name another."
        ) from error


def _in_its_runtime(folder: Path, origin: Origin, device: str) -> Any:
    from sumfit.encoders.bert import Bert, Layout
    from sumfit.encoders.minilm import MiniLM

    if _is_onnx(folder):
        return MiniLM(folder)
    if not origin.plain and (layout := Layout.of(folder, origin.prompt)):
        return Bert(folder, layout, exact_device(device))
    require_extra("torch", f"The encoder {quoted(origin.name)}", "torch", "sentence_transformers")
    from sumfit.encoders import pretrained

    return pretrained.load(folder, origin.prompt, origin.plain, device)


def forget_loaded() -> None:
    """After an encoder's folder was written, in case another had that name before."""
    _load.cache_clear()


def folder_of(origin: Origin) -> Path:
    name = origin.name
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise SumfitError(
            f"There is no encoder at {name}. If its folder has moved, give that as the backbone "
            "(backbone=, --backbone)."
        )
    try:
        folder = hub.folder_of(name, origin.revision or PINNED.get(name), origin.plain)
        if not hub.weight_files(folder):
            raise FileNotFoundError("the folder has no weights")
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        remedy = (
            "Name a model on huggingface.co, whose first use needs the network, or give a folder "
            "that holds a copy as the backbone."
        )
        raise _unavailable(name, error, remedy) from error
    return folder


def _is_onnx(folder: Path) -> bool:
    return hub.weight_files(folder) == [folder / hub.ONNX_WEIGHTS]


def _unavailable(name: str, error: Exception, remedy: str) -> SumfitError:
    reason = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
    return SumfitError(f"Cannot load the encoder {quoted(name)}: {reason}. {remedy}")
