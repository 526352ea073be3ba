"""Finding an encoder's files, and telling whether its weights are the ones a model knew."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from sumfit.errors import SumfitError, quoted


def hub_file(name: str, file: str) -> Path:
    """A file of a Hugging Face model. Once it is in the cache, the network is not asked again."""
    try:
        cached = try_to_load_from_cache(name, file)
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, file))
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise unavailable(name, error) from error


def unavailable(name: str, error: Exception) -> SumfitError:
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return SumfitError(
        f"Cannot load the encoder {quoted(name)}: {reason.rstrip('.')}. Name a model on "
        "huggingface.co or a folder that holds one; the first use of a name needs the network."
    )


def fingerprint(weights: Iterable[Path]) -> str:
    sha = hashlib.sha256()
    for path in weights:
        with path.open("rb") as file:
            sha.update(hashlib.file_digest(file, "sha256").digest())
    return sha.hexdigest()[:16]
