"""Encoders that run on torch: sentence-transformers and transformers models."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from PIL import Image

from sumfit.core.arrays import Array
from sumfit.hardware import check_device, cores
from sumfit.inputs.hub import fingerprint, unavailable
from sumfit.inputs.images import decoded
from sumfit.inputs.kinds import IMAGE, TEXT, Kind, Where

BATCH_TEXTS = 64
BATCH_IMAGES = 16
MOST_ASPECT = 8


def load(name: str, device: str) -> "Sentences | Vision":
    check_device(device)
    transformers.logging.set_verbosity_error()  # heads that go unused are reported as warnings
    transformers.logging.disable_progress_bar()
    try:
        if _sees_images(name):
            return Vision(name, device)
        return Sentences(name, device)
    except Exception as error:  # hub, file and architecture errors have no common base
        raise unavailable(name, error) from error


def _sees_images(name: str) -> bool:
    if Path(name, "modules.json").exists():
        return False
    settings, _ = transformers.PreTrainedConfig.get_config_dict(name)
    return any(key in settings for key in ("vision_config", "image_size", "num_channels"))


class _OnTorch:
    callers = 1  # torch has threads of its own

    def length(self, item: Any) -> int:
        return 16  # torch sorts and pads a batch itself, so all inputs may go together


class Sentences(_OnTorch):
    """A sentence-transformers model. Any other text model gets mean pooling."""

    def __init__(self, name: str, device: str) -> None:
        from sentence_transformers import SentenceTransformer

        self._model = SentenceTransformer(name, device=device).float()
        tokenizer = self._model.tokenizer
        if getattr(tokenizer, "pad_token", "") is None:
            tokenizer.pad_token = tokenizer.eos_token
        known = self._model.modalities
        self.kinds: tuple[Kind, ...] = tuple(kind for kind in (IMAGE, TEXT) if kind.name in known)
        self.fingerprint = fingerprint(_weight_files(name))

    def embed(self, kind: Kind, items: Sequence[Any], where: Where, exact: bool = True) -> Array:
        batches = [list(items)] if kind is TEXT else _prefetched(items, where, lambda image: image)
        return np.concatenate([self._model.encode(b, batch_size=BATCH_TEXTS) for b in batches])


class Vision(_OnTorch):
    """The class token of a transformer, the pooled map of a convolutional net, or CLIP's vector."""

    def __init__(self, name: str, device: str) -> None:
        self._name, self._device = name, device
        # Pinned, because torchvision resizes differently, and is picked whenever it is installed.
        self._processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
        self._model = model.to(device).eval().requires_grad_(False)
        self._paired = hasattr(model, "get_text_features")
        self.kinds: tuple[Kind, ...] = (IMAGE, TEXT) if self._paired else (IMAGE,)
        self.fingerprint = "pil-" + fingerprint(_weight_files(name))

    def embed(self, kind: Kind, items: Sequence[Any], where: Where, exact: bool = True) -> Array:
        if kind is TEXT:
            return self._texts(items)
        # On the CPU one image at a time is as fast, and its bits then depend on no other.
        size = 1 if self._device == "cpu" else BATCH_IMAGES
        return np.concatenate(
            [
                self._pooled(pixels.to(self._device)).cpu().numpy()
                for batch in _prefetched(items, where, self._pixels)
                for pixels in torch.from_numpy(np.stack(batch)).split(size)
            ]
        )

    def _pixels(self, image: Image.Image) -> Array:
        # The processor scales the short side up before it crops, which a thin strip would abuse.
        width, height = (min(side, MOST_ASPECT * min(image.size)) for side in image.size)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        centre = image.crop((left, top, left + width, top + height))
        return self._processor(centre, return_tensors="np")["pixel_values"][0]

    def _pooled(self, pixels: torch.Tensor) -> torch.Tensor:
        if self._paired:
            return self._model.get_image_features(pixel_values=pixels).pooler_output
        hidden = self._model(pixel_values=pixels).last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        # Not the pooler's output: a classifier's checkpoint leaves that layer random.
        has_class_token = hasattr(getattr(self._model, "embeddings", None), "cls_token")
        return hidden[:, 0] if has_class_token else hidden.mean(1)

    def _texts(self, texts: Sequence[str]) -> Array:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self._name)
        length = self._model.config.text_config.max_position_embeddings
        vectors = []
        for start in range(0, len(texts), BATCH_TEXTS):
            batch = list(texts[start : start + BATCH_TEXTS])
            tokens = tokenizer(
                batch, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
            )
            vectors.append(self._model.get_text_features(**tokens.to(self._device)).pooler_output)
        return torch.cat(vectors).cpu().numpy()


def _prefetched(
    items: Sequence[Any], where: Where, prepare: Callable[[Image.Image], Any]
) -> Iterator[list[Any]]:
    """Batches of prepared images. Threads decode the next while the caller encodes this one."""
    with ThreadPoolExecutor(min(cores(), 8)) as pool:
        ready: Iterator[Any] | None = None
        for start in range(0, len(items), BATCH_IMAGES):
            rows = range(start, min(start + BATCH_IMAGES, len(items)))
            coming = pool.map(lambda row: prepare(decoded(items[row], where(row))), rows)
            if ready:
                yield list(ready)
            ready = coming
        if ready:
            yield list(ready)


def _weight_files(name: str) -> list[Path]:
    """The files of a model that has just been loaded, so is on disk."""
    cached = (try_to_load_from_cache(name, file) for file in ("config.json", "modules.json"))
    folder = Path(name) if Path(name).is_dir() else Path(next(filter(_is_path, cached))).parent
    return sorted(folder.rglob("*.safetensors")) or sorted(folder.rglob("pytorch_model*.bin"))


def _is_path(cached: Any) -> TypeGuard[str]:
    return isinstance(cached, str)
