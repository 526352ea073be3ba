"""Gradient descent on an encoder, under a cosine classifier that starts from the class means.

For a row's embedding ``e``, of ``dim`` numbers, and ``unit(v) = v / |v|``::

    means   (classes, dim)   each class's mean of unit(e), before the training
    centre  (dim,)           the mean of those, which stays fixed
    head    (classes, dim)   starts as unit(means - centre), and is trained with the encoder

    logits = SHARPNESS unit(unit(e) - centre) . unit(head)

The loss is the cross-entropy of those logits. Since the classifier is good from the start, its
first gradients do not wreck the encoder. The centre is taken away because embeddings often share
one large direction.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from math import ceil, log
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn.functional import cross_entropy, normalize

from sumfit.encoders.kinds import TEXT, Kind, Where
from sumfit.encoders.networks import find_network
from sumfit.encoders.origins import HALF_FOLDERS, Origin
from sumfit.encoders.pretrained import Sentences, Vision, decoded_batches, load_on_torch
from sumfit.encoders.texts import Text, fields_of, windows_of
from sumfit.errors import SumfitError, quoted
from sumfit.hardware import check_device
from sumfit.linalg import Array, dense, unit_rows
from sumfit.sums.base import Targets

# These four were chosen on held-out training rows of four sets of texts.
BATCH_ROWS = 32
SHARPNESS = 16.0
HEAD_RATE = 1e-3
WARM_UP = 0.1
"""The learning rate rises for this share of the steps, and then falls to zero."""
FEW_ROWS, MANY_ROWS, MOST_SMOOTHING = 100, 400, 0.1
"""From few rows to a class up to many, the rate doubles and label smoothing sets in."""
LEAST_EPOCHS, MOST_EPOCHS, AMPLE_STEPS = 3, 10, 100

MINILM_RATE, MINILM_WEIGHTS, RATE_POWER = 1e-4, 1.1e7, 0.4
"""This rate suits MiniLM, which trains this many weights. For larger text encoders it falls by this
power of their size, to about the usual rates for BERT's base and large sizes, 5e-5 and 3e-5."""
ADAPTER_RANK, ADAPTER_RATE = 16, 5e-4

LENGTH_STEP, SPARE_TOKENS = 1.4, 8
"""Texts run together if their lengths, with these spare tokens, are within this factor."""


class Trainee(Protocol):
    """An encoder that torch can train, together with the rows to train it on."""

    weights: list[torch.nn.Parameter]
    """The weights that are trained."""
    rate: float
    """A gentle learning rate for them."""

    def embed(self, rows: Array) -> torch.Tensor:
        """Embed the rows at these positions. The frozen encoder may add further numbers."""

    def save(self, folder: Path) -> None:
        """Write the encoder as it now is, as a folder that a backbone can name."""


def usual_epochs(rows: int) -> int:
    """Return how many passes to make over this many rows: more, if that gives few steps."""
    return min(max(ceil(AMPLE_STEPS * BATCH_ROWS / rows), LEAST_EPOCHS), MOST_EPOCHS)


def shuffled_batches(rows: Array, epochs: int, seed: int) -> list[Array]:
    """Return the rows of each step of the training, shuffled anew for each epoch."""
    shuffled, count = np.random.default_rng(seed).permutation, ceil(len(rows) / BATCH_ROWS)
    return [batch for _ in range(epochs) for batch in np.array_split(shuffled(rows), count)]


def train(trainee: Trainee, x: Array, targets: Targets, batches: list[Array]) -> Iterator[None]:
    """Take a step for each batch, and yield after it. ``x`` has each row's frozen embedding."""
    with torch.no_grad():
        sample = trainee.embed(batches[0][:1])  # which shows the width, type and device
    seen = np.unique(np.concatenate(batches))
    sums = targets.sums(unit_rows(x[seen, : sample.shape[1]]), seen)[:-1]
    means = sums / targets.member[seen].sum(axis=0).clip(1)[:, None]
    centre = sample.new_tensor(means.mean(axis=0))
    head = torch.nn.Parameter(sample.new_tensor(unit_rows(means - means.mean(axis=0))))
    boldness = float(np.interp(len(seen) / len(means), [FEW_ROWS, MANY_ROWS], [0, 1]))
    rate, smoothing = trainee.rate * (1 + boldness), MOST_SMOOTHING * boldness
    groups = [{"params": trainee.weights, "lr": rate}, {"params": [head], "lr": HEAD_RATE}]
    optimiser, steps = torch.optim.AdamW(groups, fused=True), len(batches)

    def rate_share(step: int) -> float:
        """Return the share of the full learning rate that this step takes."""
        return min((step + 1) / (WARM_UP * steps), (1 - step / steps) / (1 - WARM_UP))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, rate_share)
    for rows in batches:
        wanted = normalize(sample.new_tensor(dense(targets.member[rows])), p=1)
        cosines = normalize(normalize(trainee.embed(rows)) - centre) @ normalize(head).T
        cross_entropy(SHARPNESS * cosines, wanted, label_smoothing=smoothing).backward()
        torch.nn.utils.clip_grad_norm_(trainee.weights, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        yield


def load_trainee(
    origin: Origin, kind: Kind, items: Sequence[Any], where: Where, device: str, seed: int
) -> Trainee:
    """Load a fresh copy of an encoder to train on these inputs, or raise if it cannot be."""
    check_device(device)
    if origin.halves:
        first = load_trainee(origin.halves[0], kind, items, where, device, seed)
        second = load_trainee(origin.halves[1], kind, [], where, "cpu", seed)
        pair: Any = find_network(origin, None)
        return PairTrainee(first, pair.offsets[0] if kind is TEXT else np.zeros(1), second)
    network = load_on_torch(origin.folder(), origin.prompt, False, device)
    if isinstance(network, Vision) and kind is not TEXT:
        with torch.random.fork_rng(devices=[]):  # the adapters start at random
            torch.default_generator.manual_seed(seed)
            return ImageTrainee(network, items, where)
    if isinstance(network, Sentences) and kind is TEXT and network.kinds == (TEXT,):
        return TextTrainee(network, items)
    raise SumfitError(
        f"The encoder {quoted(origin.name)} cannot be adapted on {kind.name}s. For texts, "
        "name one that reads only text, and for images one in transformers' format."
    )


class PairTrainee:
    """The first half is trained. The second stays as it is, and so keeps what other tasks need."""

    def __init__(self, first: Trainee, offset: Array, second: Trainee) -> None:
        self._first, self._offset, self._second = first, offset, second
        self.weights, self.rate = first.weights, first.rate

    def embed(self, rows: Array) -> torch.Tensor:
        """Embed the rows by the first half, less the offset that the pair takes from it."""
        vectors = normalize(self._first.embed(rows))
        return vectors - vectors.new_tensor(self._offset)

    def save(self, folder: Path) -> None:
        """Write both halves, so that the folder needs nothing else."""
        for half, name in zip((self._first, self._second), HALF_FOLDERS, strict=True):
            half.save(folder / name)


class TextTrainee:
    """All the layers are trained. The tables of words are not, so that unseen words keep up."""

    def __init__(self, network: Sentences, items: Sequence[Text]) -> None:
        self._model, self._prompt = network.model.eval(), network.prompt  # eval: no dropout
        for module in self._model.modules():
            if isinstance(module, torch.nn.Embedding):
                module.requires_grad_(False)
        self.weights = [tensor for tensor in self._model.parameters() if tensor.requires_grad]
        size = sum(tensor.numel() for tensor in self.weights)
        self.rate = MINILM_RATE * min((MINILM_WEIGHTS / size) ** RATE_POWER, 1)
        self._first_windows = [
            [windows_of(field, network).passages[0][0] for field in fields_of(item)]
            for item in items
        ]
        self._length_groups = {}
        for text in chain(*self._first_windows):
            tokens = len(network.token_starts(text)) if network.window_tokens else len(text) // 4
            self._length_groups[text] = int(log(tokens + SPARE_TOKENS, LENGTH_STEP))

    def embed(self, rows: Array) -> torch.Tensor:
        """Return for each row the sum of the unit embeddings of its fields' first windows."""
        from sentence_transformers.util import batch_to_device

        by_row = [self._first_windows[row] for row in rows]
        group_of = self._length_groups.__getitem__
        vectors: dict[str, torch.Tensor] = {}
        for _, group in groupby(sorted(sorted(set(chain(*by_row))), key=group_of), group_of):
            texts = list(group)
            tokens = self._model.preprocess(texts, prompt=self._prompt or None)
            found = self._model(batch_to_device(tokens, self._model.device))
            vectors |= dict(zip(texts, normalize(found["sentence_embedding"]), strict=True))
        return torch.stack([sum(vectors[text] for text in texts) for texts in by_row])

    def save(self, folder: Path) -> None:
        """Write the encoder with its prompt, of which its old name may have been the only sign."""
        if self._prompt:
            self._model.prompts["classification"] = self._prompt
        self._model.save(str(folder), create_model_card=False)


class ImageTrainee:
    """The body stays frozen under low-rank adapters (LoRA), which are folded into it at the end."""

    rate = ADAPTER_RATE

    def __init__(self, network: Vision, items: Sequence[Any], where: Where) -> None:
        from peft import LoraConfig, get_peft_model

        self._network, self._items, self._where = network, items, where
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
        self.weights = [tensor for tensor in self._adapted.parameters() if tensor.requires_grad]

    def embed(self, rows: Array) -> torch.Tensor:
        """Decode and embed the images at these positions."""
        items, network = [self._items[row] for row in rows], self._network
        batches = decoded_batches(items, lambda n: self._where(rows[n]), network.preprocess)
        return network.embed_batch(list(chain(*batches)))

    def save(self, folder: Path) -> None:
        """Fold the adapters into the weights, and write those with the image processor."""
        self._adapted.merge_and_unload().save_pretrained(folder)
        self._network.processor.save_pretrained(folder)
