"""Frozen encoders. All share this file, which finds an encoder's files, reads and hashes them."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

E5, MINILM = "intfloat/e5-small-v2", "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
DINOV2 = "facebook/dinov2-small"
FORMAT_1_TEXT = "Xenova/all-MiniLM-L6-v2"
"""The default text encoder of models in format 1."""
PINNED = {
    E5: "ffb93f3bd4047442299a41ebb6fa998a38507c52",
    MINILM: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    MULTILINGUAL: "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
    DINOV2: "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    FORMAT_1_TEXT: "751bff37182d3f1213fa05d7196b954e230abad9",
}
"""The revisions of the defaults, so that models made at different times can be merged."""

WEIGHTS, ONNX_WEIGHTS = "model.safetensors", "onnx/model.onnx"
WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin", ONNX_WEIGHTS)
"""The files that may hold weights, in order of preference."""

USUAL_FILES = [
    "model.safetensors",
    "config.json",
    "tokenizer.json",
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
]
PROMPTS_FILE = "config_sentence_transformers.json"
"""No default has prompts in it, and E5 lacks the file."""
SETTING_PATTERNS = ("*.json", "*.txt", "*.model")


def download(name: str, revision: str | None, as_cached: bool = False) -> Path:
    """Return the folder of a model on the hub, which is called only if the cache lacks the model.

    Unless the model is taken ``as_cached``, the cache must show that it has all its settings.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    # The usual case is found without the hub's client, which takes long to import.
    revision = revision or PINNED.get(name)
    needed = USUAL_FILES if revision in PINNED.values() else [*USUAL_FILES, PROMPTS_FILE]
    pinned = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots", str(revision))
    if all((pinned / file).exists() for file in needed):
        return pinned
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    def snapshot(only_cache: bool) -> Path:
        """Return a folder with the model's settings and the best of its formats of weights."""
        for pattern in WEIGHT_PATTERNS:
            wanted = [*SETTING_PATTERNS, pattern, f"[0-9]_*/{pattern}"]
            found = snapshot_download(
                name, revision=revision, allow_patterns=wanted, local_files_only=only_cache
            )
            if weight_files(Path(found)):
                return Path(found)
        raise FileNotFoundError("it has no weights, or they are not in the cache")

    with suppress(FileNotFoundError, errors.CachedRepoTreeNotFoundError):
        folder = snapshot(only_cache=True)
        signs = ("modules.json", "preprocessor_config.json", ONNX_WEIGHTS)
        if not as_cached and not any((folder / file).exists() for file in signs):
            # Another program may have fetched just the network. With this list, that was checked.
            get_cached_repo_tree(name, revision=folder.name)
        return folder
    return snapshot(only_cache=False)


def module_folders(folder: Path) -> list[Path]:
    """Return an encoder's folder, and the folder of each of its sentence-transformers modules."""
    paths = ("", *(module["path"] for module in settings_in(folder, "modules.json")))
    return [folder / path for path in dict.fromkeys(paths)]


def weight_files(folder: Path) -> list[Path]:
    """Return the files of an encoder's weights, in the best format that each module has."""
    files: list[Path] = []
    for module in module_folders(folder):
        by_format = (sorted(module.glob(pattern)) for pattern in WEIGHT_PATTERNS)
        files += next(filter(None, by_format), [])
    return files


def has_only_onnx_weights(folder: Path) -> bool:
    return weight_files(folder) == [folder / ONNX_WEIGHTS]


def settings_in(folder: Path, file: str) -> Any:
    """Return the content of a JSON file, or an empty dict if there is no such file."""
    try:
        return json.loads((folder / file).read_bytes()) if (folder / file).is_file() else {}
    except ValueError as error:
        raise ValueError(f"its {file} is damaged or incomplete ({error})") from None


def prompt_of(folder: Path, otherwise: str) -> str:
    """Return the words that an encoder's settings put before a text that is to be classified."""
    settings = settings_in(folder, PROMPTS_FILE)
    prompts = {name.lower(): text for name, text in (settings.get("prompts") or {}).items()}
    names = (str(settings.get("default_prompt_name")).lower(), "classification", "query")
    return next((prompts[name] for name in names if prompts.get(name)), otherwise)


def fingerprint(files: Iterable[Path], settings: Any = None) -> str:
    """Return a short hash of the files' bytes, and of the settings' values however spelled."""
    sha = hashlib.sha256(json.dumps(settings, sort_keys=True).encode() if settings else b"")
    for path in files:
        with path.open("rb") as file:
            sha.update(hashlib.file_digest(file, "sha256").digest())
    return sha.hexdigest()[:16]
