"""Encoders as torch trains them: which weights may change, and how a row is embedded and saved."""

from collections.abc import Sequence
from itertools import groupby
from math import log
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.nn.functional import normalize

from sumfit.core.arrays import Array
from sumfit.data.examples import Examples
from sumfit.encoders import pretrained
from sumfit.encoders.kinds import TEXT
from sumfit.encoders.networks import Origin, folder_of
from sumfit.encoders.texts import fields_of, windows_of
from sumfit.errors import SumfitError, quoted
from sumfit.hardware import check_device

ADAPTER_RANK = 16

LENGTH_STEP = 1.4
"""Texts whose lengths are within this factor are padded and run together."""


class Trainee(Protocol):
    weights: list[torch.nn.Parameter]
    """Those that are trained."""

    rate: float
    """A gentle learning rate for them."""

    def embed(self, rows: Array) -> torch.Tensor:
        """The rows at these positions. The frozen encoder may add more numbers after these."""

    def save(self, folder: Path) -> None: ...


def trainee_for(origin: Origin, rows: Examples, device: str, seed: int) -> Trainee:
    check_device(device)
    loaded = pretrained.load(folder_of(origin), origin.prompt, False, device)
    if isinstance(loaded, pretrained.Vision) and rows.kind is not TEXT:
        with torch.random.fork_rng(devices=[]):  # the adapters start at random
            torch.default_generator.manual_seed(seed)
            return ImageTrainee(loaded, rows)
    if isinstance(loaded, pretrained.Sentences) and loaded.kinds == (TEXT,) == (rows.kind,):
        return TextTrainee(loaded, rows)
    raise SumfitError(
        f"The encoder {quoted(origin.name)} cannot be adapted on {rows.kind.name}s. For texts, "
        "name one that reads only text, and for images one in transformers' format."
    )


class TextTrainee:
    """All the layers are trained. The tables of words are not, so that unseen words keep up."""

    def __init__(self, network: pretrained.Sentences, rows: Examples) -> None:
        self._model, self._prompt = network.model.eval(), network.prompt  # eval: no dropout
        for module in self._model.modules():
            if isinstance(module, torch.nn.Embedding):
                module.requires_grad_(False)
        self.weights = [own for own in self._model.parameters() if own.requires_grad]
        # 1e-4 suits MiniLM. The usual rates for BERT's base and large sizes are 5e-5 and 3e-5.
        self.rate = 1e-4 * min((1.1e7 / sum(own.numel() for own in self.weights)) ** 0.4, 1)
        self._starts = [
            [windows_of(field, network).passages[0][0] for field in fields_of(item)]
            for item in rows.inputs
        ]
        self._lengths = {
            text: len(network.tokens(text)) if network.window_tokens else len(text) // 4
            for own in self._starts
            for text in own
        }

    def embed(self, rows: Array) -> torch.Tensor:
        """The sum of each field's first window."""
        texts = sorted({text for row in rows for text in self._starts[row]})
        vectors: dict[str, torch.Tensor] = {}
        for _, alike in groupby(sorted(texts, key=self._size_class), self._size_class):
            group = list(alike)
            vectors |= dict(zip(group, self._run(group), strict=True))
        return torch.stack([sum(vectors[text] for text in self._starts[row]) for row in rows])

    def save(self, folder: Path) -> None:
        if self._prompt:  # which the encoder's old name may have been the only sign of
            self._model.prompts["classification"] = self._prompt
        self._model.save(str(folder), create_model_card=False)

    def _size_class(self, text: str) -> int:
        return int(log(self._lengths[text] + 8, LENGTH_STEP))

    def _run(self, texts: Sequence[str]) -> torch.Tensor:
        from sentence_transformers.util import batch_to_device

        tokens = self._model.preprocess(texts, prompt=self._prompt or None)
        found = self._model(batch_to_device(tokens, self._model.device))
        return normalize(found["sentence_embedding"])


class ImageTrainee:
    """The body stays frozen under low-rank adapters (LoRA), which are folded into it at the end."""

    rate = 5e-4

    def __init__(self, network: pretrained.Vision, rows: Examples) -> None:
        from peft import LoraConfig, get_peft_model

        self._network, self._rows = network, rows
        layers = [
            name
            for name, module in network.model.named_modules()
            if isinstance(module, torch.nn.Linear | torch.nn.Conv2d)
            and getattr(module, "groups", 1) == 1
            # Attention in a pooling head reads its layers' weights itself, and would skip adapters.
            and not {"text_model", "head", "pooler"}.intersection(name.split("."))
        ]
        config = LoraConfig(r=ADAPTER_RANK, lora_alpha=ADAPTER_RANK, target_modules=layers)
        self._adapted: Any = get_peft_model(network.model, config).eval()
        self.weights = [own for own in self._adapted.parameters() if own.requires_grad]

    def embed(self, rows: Array) -> torch.Tensor:
        items, network = [self._rows.inputs[row] for row in rows], self._network
        batches = pretrained.prefetched(
            items, lambda n: self._rows.where(rows[n]), network.prepared
        )
        return network.pooled([image for batch in batches for image in batch])

    def save(self, folder: Path) -> None:
        self._adapted.merge_and_unload().save_pretrained(folder)
        self._network.processor.save_pretrained(folder)
