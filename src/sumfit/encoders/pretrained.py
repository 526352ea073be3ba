"""Encoders that run on torch: sentence-transformers and transformers models."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from sumfit.encoders import fingerprint, module_folders, prompt_of, settings_in, weight_files
from sumfit.encoders.kinds import IMAGE, TEXT, Kind, Where
from sumfit.encoders.texts import WINDOW_TOKENS
from sumfit.errors import SumfitError
from sumfit.hardware import cores
from sumfit.linalg import Array, blocks

BATCH_TEXTS = 64
BATCH_IMAGES = 16
MOST_ASPECT = 8
"""A thinner image is cropped to this, since a processor first scales its short side up."""

SETTING_FILES = [
    "config",
    "modules",
    "preprocessor_config",
    "processor_config",
    "sentence_bert_config",
    "tokenizer",
    "tokenizer_config",
]
IDLE_SETTINGS = re.compile(
    r"_.*|.*_version|architectures|(torch_)?dtype|name_or_path|id2label|label2id|.*dropout.*"
)
"""The names of the settings that have no bearing on an embedding."""
UNUSED = re.compile(r"pooler\.|mask_token|num_batches_tracked")
"""The names of the weights that a checkpoint may lack, since no embedding reads them."""


def load_on_torch(folder: Path, prompt: str, plain: bool, device: str) -> "Sentences | Vision":
    """Load the encoder in a folder, and hash it. ``prompt`` and ``plain`` are an ``Origin``'s."""
    transformers.logging.set_verbosity_error()  # heads that go unused are reported as warnings
    transformers.logging.disable_progress_bar()
    config = settings_in(folder, "config.json")
    if "pretrained_cfg" in config and not plain:
        raise SumfitError(
            f"The encoder {config.get('architecture')} is in timm's format, of which sumfit runs "
            "only plain ViTs and DINOv2, and trains none. Name its transformers version, such as "
            "microsoft/resnet-50, or in Python give a function that runs it as the backbone."
        )
    reads_images = any(key in config for key in ("vision_config", "image_size", "num_channels"))
    prompt = "" if plain else prompt_of(folder, prompt)
    network: Sentences | Vision
    if reads_images and not (folder / "modules.json").exists():
        network, prefix = Vision(folder, device), "pil-"
    else:
        network, prefix = Sentences(folder, prompt, device), ""
    _check_is_as_saved(network.model, folder)
    if not plain:
        settings = [prompt, _settings_in_use(folder)]
        network.fingerprint = prefix + fingerprint(weight_files(folder), settings)
        return network
    found = sorted(folder.rglob("*.safetensors")) or sorted(folder.rglob("pytorch_model*.bin"))
    visible = [path for path in found if not path.name.startswith(".")]
    network.fingerprint, network.window_tokens = prefix + fingerprint(visible), None
    if visible != found:
        network.fingerprint_with_hidden = prefix + fingerprint(found)
    return network


def _check_is_as_saved(model: torch.nn.Module, folder: Path) -> None:
    """Raise if transformers has built another network than the one that the folder describes.

    It runs no code of a checkpoint's, so it takes its own class of that family. It then ignores
    settings that it does not know, and makes up any weights that it does not find.
    """
    inner = next((m for m in model.modules() if isinstance(m, transformers.PreTrainedModel)), None)
    if inner is None:
        return
    folder = Path(inner.name_or_path) if Path(inner.name_or_path).is_dir() else folder
    positions = settings_in(folder, "config.json").get("position_embedding_type", "absolute")
    if positions != getattr(type(inner.config)(), "position_embedding_type", "absolute"):
        raise ValueError(f"its positions are {positions}, which {type(inner).__name__} lacks")
    report = type(inner).from_pretrained(folder, dtype="auto", output_loading_info=True)[1]
    if missing := sorted(name for name in report["missing_keys"] if not UNUSED.search(name)):
        raise ValueError(f"its weights lack {missing[0]}, so it is another kind of network")


def _settings_in_use(folder: Path) -> list[Any]:
    """Return all of an encoder's settings that bear on its embeddings, for its fingerprint."""
    found = []
    for module in module_folders(folder):
        for name in SETTING_FILES:
            settings = settings_in(module, f"{name}.json")
            if isinstance(settings, dict):
                settings = {k: v for k, v in settings.items() if not IDLE_SETTINGS.fullmatch(k)}
            found.append(settings)
    if (folder / "tokenizer.json").exists():
        return found
    words = (path for p in ("vocab.*", "merges.txt", "[!.]*.model") for path in folder.glob(p))
    return [*found, fingerprint(sorted(words))]


@contextmanager
def _in_float32() -> Iterator[None]:
    """Turn off a GPU's rounding to TF32, or what it learned could not be forgotten on a CPU."""
    switches = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    earlier = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch, precision in zip(switches, earlier, strict=True):
            switch.fp32_precision = precision


class _OnTorch:
    """What each ``Network`` on torch shares: its fingerprint, and any tokenizer."""

    fingerprint: str
    fingerprint_with_hidden: str
    """Format 1 also hashed hidden files beside the weights, such as those that macOS leaves."""
    window_tokens: int | None = None
    _tokenizer: Any

    def token_starts(self, text: str) -> list[int]:
        """Return where each of a text's tokens starts."""
        return [start for (start, _), _ in self._spans(text)]

    def unknown_words(self, texts: Sequence[str]) -> list[str]:
        """Return for each text the words that the tokenizer lacks."""
        unknown = self._tokenizer.unk_token_id
        return [" ".join(t[a:b] for (a, b), n in self._spans(t) if n == unknown) for t in texts]

    def _spans(self, text: str) -> Iterator[tuple[tuple[int, int], int]]:
        """Return the span and the number of each of a text's tokens, without special ones."""
        found = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return zip(found["offset_mapping"], found["input_ids"], strict=True)

    def _set_tokenizer(self, tokenizer: Any, most_tokens: int) -> None:
        """Keep a tokenizer, and size the windows for a model that reads ``most_tokens``."""
        self._tokenizer = tokenizer
        if getattr(tokenizer, "is_fast", False):  # others cannot say where their tokens start
            self.window_tokens = min(WINDOW_TOKENS, most_tokens * 3 // 4)


class Sentences(_OnTorch):
    """A sentence-transformers model. Any other text model gets mean pooling."""

    def __init__(self, folder: Path, prompt: str, device: str) -> None:
        from sentence_transformers import SentenceTransformer

        self.model, self.prompt = SentenceTransformer(str(folder), device=device).float(), prompt
        tokenizer = self.model.tokenizer
        if getattr(tokenizer, "pad_token", "") is None:
            tokenizer.pad_token = tokenizer.eos_token
        known = self.model.modalities
        self.kinds: tuple[Kind, ...] = tuple(kind for kind in (IMAGE, TEXT) if kind.name in known)
        self._set_tokenizer(tokenizer, min(self.model.max_seq_length or 512, 512))

    @_in_float32()
    def embed(self, kind: Kind, items: Sequence[Any], where: Where) -> Array:
        """Return the embedding of each text or image."""
        if kind is TEXT:
            return self.model.encode(
                list(items), prompt=self.prompt or None, batch_size=BATCH_TEXTS
            )
        batches = decoded_batches(items, where, lambda image: image)
        return np.concatenate([self.model.encode(batch) for batch in batches])


class Vision(_OnTorch):
    """An image model of transformers. One that is paired with a text model, as CLIP, reads both."""

    def __init__(self, folder: Path, device: str) -> None:
        self._device = device
        # Pinned, because torchvision resizes differently, and is picked whenever it is installed.
        self.processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
        self.model = model.to(device).eval().requires_grad_(False)
        self._is_masked = hasattr(model.config, "mask_ratio")
        if self._is_masked:  # a masked autoencoder would hide most of the image, at random
            model.config.mask_ratio = 0.0
        self._is_paired = hasattr(model, "get_text_features")
        self.kinds: tuple[Kind, ...] = (IMAGE,)
        if self._is_paired and (folder / "tokenizer_config.json").exists():
            self.kinds = (IMAGE, TEXT)
            self._length = model.config.text_config.max_position_embeddings
            self._set_tokenizer(transformers.AutoTokenizer.from_pretrained(folder), self._length)

    @_in_float32()
    def embed(self, kind: Kind, items: Sequence[Any], where: Where) -> Array:
        """Return the embedding of each image or text."""
        if kind is TEXT:
            return self._embed_texts(items)
        # On the CPU one image at a time is as fast, and its bits then depend on no other.
        size = 1 if self._device == "cpu" else BATCH_IMAGES
        batches = decoded_batches(items, where, self.preprocess)
        parts = (batch[rows] for batch in batches for rows in blocks(len(batch), size))
        return np.concatenate([self.embed_batch(part).cpu().numpy() for part in parts])

    def preprocess(self, image: Image.Image) -> Mapping[str, torch.Tensor]:
        """Return the model's input tensors for one decoded image."""
        width, height = (min(side, MOST_ASPECT * min(image.size)) for side in image.size)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        cropped = image.crop((left, top, left + width, top + height))
        return self.processor(cropped, return_tensors="pt")

    def embed_batch(self, images: list[Mapping[str, torch.Tensor]]) -> torch.Tensor:
        """Return preprocessed images' class tokens, mean feature maps, or CLIP's vectors."""
        inputs = {k: torch.cat([image[k] for image in images]).to(self._device) for k in images[0]}
        if self._is_paired:
            return self.model.get_image_features(**inputs).pooler_output
        if self._is_masked:  # it shuffles the patches by this, which would change the last bits
            patches = self.model.embeddings.patch_embeddings.num_patches
            inputs["noise"] = torch.arange(patches, device=self._device).expand(len(images), -1)
        hidden = self.model(**inputs).last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        # Not the pooler's output: a classifier's checkpoint leaves that layer random.
        has_class_token = hasattr(getattr(self.model, "embeddings", None), "cls_token")
        return hidden[:, 0] if has_class_token else hidden.mean(1)

    def _embed_texts(self, texts: Sequence[str]) -> Array:
        """Return the vectors that a paired model gives these texts."""
        how = {"padding": "max_length", "truncation": True, "max_length": self._length}
        vectors = []
        for start in range(0, len(texts), BATCH_TEXTS):
            batch = list(texts[start : start + BATCH_TEXTS])
            tokens = self._tokenizer(batch, return_tensors="pt", **how)
            vectors.append(self.model.get_text_features(**tokens.to(self._device)).pooler_output)
        return torch.cat(vectors).cpu().numpy()


def decoded_batches(
    items: Sequence[Any], where: Where, prepare: Callable[[Image.Image], Any]
) -> Iterator[list[Any]]:
    """Yield batches of prepared images. Threads decode the next while the caller embeds one."""
    with ThreadPoolExecutor(min(cores(), 8)) as pool:
        ready: Iterator[Any] | None = None
        for start in range(0, len(items), BATCH_IMAGES):
            rows = range(start, min(start + BATCH_IMAGES, len(items)))
            coming = pool.map(lambda row: prepare(IMAGE.decoded(items[row], where(row))), rows)
            if ready:
                yield list(ready)
            ready = coming
        if ready:
            yield list(ready)
