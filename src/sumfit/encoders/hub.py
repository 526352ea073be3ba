"""Finding an encoder's files, and telling whether they are the ones that a model knew."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

ONNX_WEIGHTS = "onnx/model.onnx"
WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin", ONNX_WEIGHTS)
"""In order of preference."""

USUAL_FILES = [
    "model.safetensors",
    "config.json",
    "tokenizer.json",
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
]
SETTING_PATTERNS = ("*.json", "*.txt", "*.model")


def folder_of(name: str, revision: str | None, as_cached: bool = False) -> Path:
    """A folder, or that of a Hugging Face model. One that is in the cache never calls the hub.

    Unless it is taken ``as_cached``, the cache must show that it has all the model's settings.
    """
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub.constants import HF_HUB_CACHE

    # The usual case is found without the hub's client, which takes long to import.
    pinned = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots", str(revision))
    if all((pinned / file).exists() for file in USUAL_FILES):
        return pinned
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    def snapshot(cached: bool) -> Path:
        for pattern in WEIGHT_PATTERNS:
            wanted = [*SETTING_PATTERNS, pattern, f"[0-9]_*/{pattern}"]
            found = snapshot_download(
                name, revision=revision, allow_patterns=wanted, local_files_only=cached
            )
            if weight_files(Path(found)):
                return Path(found)
        raise FileNotFoundError("it has no weights, or they are not in the cache")

    with suppress(FileNotFoundError, errors.CachedRepoTreeNotFoundError):
        folder = snapshot(cached=True)
        signs = ("modules.json", "preprocessor_config.json", ONNX_WEIGHTS)
        if not as_cached and not any((folder / file).exists() for file in signs):
            # Another program may have fetched just the network. With this list, that was checked.
            get_cached_repo_tree(name, revision=folder.name)
        return folder
    return snapshot(cached=False)


def module_folders(folder: Path) -> list[Path]:
    """The model's own, and those of any sentence-transformers modules."""
    paths = ("", *(module["path"] for module in settings_in(folder, "modules.json")))
    return [folder / path for path in dict.fromkeys(paths)]


def weight_files(folder: Path) -> list[Path]:
    preferred = (
        next(filter(None, (sorted(own.glob(pattern)) for pattern in WEIGHT_PATTERNS)), [])
        for own in module_folders(folder)
    )
    return [path for paths in preferred for path in paths]


def settings_in(folder: Path, file: str) -> Any:
    """The content of a JSON file. One that is not there is empty."""
    try:
        return json.loads((folder / file).read_bytes()) if (folder / file).is_file() else {}
    except ValueError as error:
        raise ValueError(f"its {file} is damaged or incomplete ({error})") from None


def prompt_of(folder: Path, otherwise: str) -> str:
    """The words that a model's settings put before a text that is to be classified."""
    settings = settings_in(folder, "config_sentence_transformers.json")
    prompts = {name.lower(): text for name, text in (settings.get("prompts") or {}).items()}
    names = (str(settings.get("default_prompt_name")).lower(), "classification", "query")
    return next((prompts[name] for name in names if prompts.get(name)), otherwise)


def fingerprint(weights: Iterable[Path], settings: Any = None) -> str:
    """Settings count by their values, and not by how a file spells them."""
    sha = hashlib.sha256(json.dumps(settings, sort_keys=True).encode() if settings else b"")
    for path in weights:
        with path.open("rb") as file:
            sha.update(hashlib.file_digest(file, "sha256").digest())
    return sha.hexdigest()[:16]
