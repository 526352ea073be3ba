"""BERT and XLM-RoBERTa sentence encoders, run from their weights with no need for torch.

A window's embedding is ``[unit(last), unit(middle)] / sqrt(2)``. ``last`` is the last layer as the
model pools it, and ``middle`` the mean of the middle layer over the tokens. The middle layer still
knows a text's form, such as its question word, which the last has shed.
"""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import Self

import numpy as np
from tokenizers import Tokenizer

from sumfit.encoders import ONNX_WEIGHTS, WEIGHTS, fingerprint, prompt_of, settings_in
from sumfit.encoders.kinds import TEXT, Kind, Where
from sumfit.encoders.runtime import Arithmetic, Checkpoint, LayerWeights, Transformer, as_float32
from sumfit.encoders.runtime.cpu import sums_by_sequence
from sumfit.encoders.texts import WINDOW_TOKENS
from sumfit.hardware import cores, in_threads, onnx_session
from sumfit.linalg import Array, blocks, unit_rows

BATCH_TOKENS, DEVICE_BATCH_TOKENS = 384, 16384
MOST_TOKENS = 512
IDLE_TOKENIZER_SETTINGS = {"version", "padding", "truncation", "decoder"}
"""These have no bearing on an embedding."""


@dataclass(frozen=True)
class BertSettings:
    """An encoder's settings that bear on its embeddings. Its fingerprint hashes them by name."""

    layers: int
    heads: int
    epsilon: float
    first_position: int
    pools_first_token: bool
    lower_case: bool
    prompt: str

    @classmethod
    def in_folder(cls, folder: Path, prompt: str) -> Self | None:
        """Return the settings of the encoder in a folder, or None if this runtime cannot run it."""
        config, modules = settings_in(folder, "config.json"), settings_in(folder, "modules.json")
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        has_pooling = "Pooling" in paths
        pooling = settings_in(folder / paths["Pooling"], "config.json") if has_pooling else {}
        flag = "pooling_mode_"
        turned_on = [key for key, is_on in pooling.items() if is_on]
        modes = [key.removeprefix(flag) for key in turned_on if key.startswith(flag)]
        mode = pooling.get("pooling_mode") or "+".join(modes) or "mean"
        if not (
            config.get("model_type") in ("bert", "xlm-roberta")
            and config.get("hidden_act", "gelu") == "gelu"
            and config.get("position_embedding_type", "absolute") == "absolute"
            and not (config.get("auto_map") or config.get("is_decoder"))
            and all((folder / file).is_file() for file in (WEIGHTS, "tokenizer.json"))
            and paths.keys() <= {"Transformer", "Pooling", "Normalize"}
            and mode in ("mean", "mean_tokens", "cls", "cls_token")
            and pooling.get("include_prompt", True)
        ):
            return None
        return cls(
            layers=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            epsilon=config.get("layer_norm_eps", 1e-12),
            first_position=0 if config["model_type"] == "bert" else config["pad_token_id"] + 1,
            pools_first_token=mode.startswith("cls"),
            lower_case=settings_in(folder, "sentence_bert_config.json").get("do_lower_case", False),
            prompt=prompt_of(folder, prompt),
        )


class Bert:
    """A ``Network`` that tokenises texts, runs a ``Transformer`` on them, and pools."""

    kinds = (TEXT,)
    computes_in_bytes = True

    def __init__(self, folder: Path, settings: BertSettings, arithmetic: Arithmetic) -> None:
        file, stored = Checkpoint(folder / WEIGHTS), settings_in(folder, "tokenizer.json")
        tokenizer = {key: stored[key] for key in stored.keys() - IDLE_TOKENIZER_SETTINGS}
        with ThreadPoolExecutor(1) as aside:  # hashing and copying leave the interpreter free
            # Copy, so that the memory map can close.
            words = aside.submit(np.copy, file.stored("embeddings.word_embeddings.weight"))
            hashed = aside.submit(fingerprint, [folder / WEIGHTS], [asdict(settings), tokenizer])
            self._transformer = _transformer_in(file, settings, arithmetic)
            self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.fingerprint, self._words, self._settings = hashed.result(), words.result(), settings
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._unknown_id = tokenizer["model"].get("unk_id")
        if unknown := tokenizer["model"].get("unk_token"):
            self._unknown_id = self._tokenizer.token_to_id(unknown)

        positions = file.weight("embeddings.position_embeddings.weight")[settings.first_position :]
        self._positions = positions + file.weight("embeddings.token_type_embeddings.weight")[0]
        self.own_width = self._words.shape[1]
        self.window_tokens = min(WINDOW_TOKENS, len(self._positions) * 3 // 4)
        self._threads, self._batch_tokens = cores(), BATCH_TOKENS
        if arithmetic.device != "cpu":
            self._threads, self._batch_tokens = 1, DEVICE_BATCH_TOKENS

    def token_starts(self, text: str) -> list[int]:
        """Return where each of a text's tokens starts."""
        return [
            start for start, _ in self._tokenizer.encode(text, add_special_tokens=False).offsets
        ]

    def unknown_words(self, texts: Sequence[str]) -> list[str]:
        """Return for each text the words that the tokenizer lacks."""

        def words(text: str) -> str:
            found = self._tokenizer.encode(text, add_special_tokens=False)
            spans = zip(found.offsets, found.ids, strict=True)
            return " ".join(text[start:end] for (start, end), n in spans if n == self._unknown_id)

        # No token spans a space, and a batch has far fewer distinct words than words.
        distinct = list(set(" ".join(texts).split(" ")))
        encoded = self._tokenizer.encode_batch_fast(distinct, add_special_tokens=False)
        odd = {
            w for w, found in zip(distinct, encoded, strict=True) if self._unknown_id in found.ids
        }
        return ["" if odd.isdisjoint(text.split(" ")) else words(text) for text in texts]

    def embed(self, kind: Kind, items: Sequence[str], where: Where) -> Array:
        """Return each window's embedding. Windows of like length are batched together.

        Each batch runs on one thread, which is faster than sharing the cores within one.
        """
        ids = self._token_ids(items)
        order = sorted(range(len(ids)), key=lambda row: -len(ids[row]))  # since a GPU pads them
        ends = accumulate(len(ids[row]) for row in order)
        runs = groupby(zip(ends, order, strict=True), lambda end: end[0] // self._batch_tokens)
        batches = [[ids[row] for _, row in run] for _, run in runs]
        parts = in_threads(self._embed_batch, batches, self._threads)
        return np.concatenate(parts)[np.argsort(order)]

    def _token_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the tokens that the network reads of texts, with the prompt and special ones."""
        texts = [self._settings.prompt + text.strip() for text in texts]
        texts = [text.lower() for text in texts] if self._settings.lower_case else texts
        most = min(len(self._positions), MOST_TOKENS)
        return [found.ids[:most] or [0] for found in self._tokenizer.encode_batch_fast(texts)]

    def _embed_batch(self, ids: list[list[int]]) -> Array:
        """Return the embeddings of the texts with these tokens, from one pass."""
        lengths = np.array([len(text) for text in ids])
        starts = np.cumsum(lengths) - lengths
        tokens = as_float32(self._words[np.concatenate(ids)])
        tokens += self._positions[np.arange(len(tokens)) - starts.repeat(lengths)]
        last, middle = self._transformer.as_bert(tokens, lengths, -(-self._settings.layers // 2))
        pooled = [sums_by_sequence(states, lengths) for states in (last, middle)]
        if self._settings.pools_first_token:
            pooled[0] = last[starts]
        return (np.hstack([unit_rows(half) for half in pooled]) * 0.5**0.5).astype(np.float32)


def _transformer_in(
    file: Checkpoint, settings: BertSettings, arithmetic: Arithmetic
) -> Transformer:
    """Return a checkpoint's layers. Each begins with the norm that ended the one before."""
    norms = [f"encoder.layer.{n}.output.LayerNorm" for n in range(settings.layers)]
    norms.insert(0, "embeddings.LayerNorm")

    def weights_of(layer: int) -> LayerWeights:
        at = f"encoder.layer.{layer}."
        return LayerWeights(
            file.affine(norms[layer]),
            file.affine(*(f"{at}attention.self.{part}" for part in ("query", "key", "value"))),
            file.affine(f"{at}attention.output.dense"),
            file.affine(f"{at}attention.output.LayerNorm"),
            file.affine(f"{at}intermediate.dense"),
            file.affine(f"{at}output.dense"),
        )

    shape = settings.layers, settings.heads, settings.epsilon
    return Transformer(weights_of, file.affine(norms[-1]), *shape, arithmetic)


MINILM_FINGERPRINT = "f20836c7c3629dc4"
MINILM_TOKENS = 256  # where sentence-transformers cuts a text for this model


class MiniLM:
    """A ``Network`` of mean-pooled unit vectors, whose bits do not depend on the batch.

    Texts are batched with others of the same token count, so none is padded.
    """

    kinds = (TEXT,)
    window_tokens = None

    def __init__(self, folder: Path) -> None:
        self.fingerprint = fingerprint([folder / ONNX_WEIGHTS])
        if self.fingerprint != MINILM_FINGERPRINT:
            raise ValueError("it has only ONNX weights, and needs model.safetensors")
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(MINILM_TOKENS)
        self._session = onnx_session(folder / ONNX_WEIGHTS, threads=1)

    def embed(self, kind: Kind, items: Sequence[str], where: Where) -> Array:
        """Return the embedding of each text's start."""
        tokens, by_length = [self._tokenizer.encode(text).ids for text in items], defaultdict(list)
        for row, ids in enumerate(tokens):
            by_length[len(ids)].append(row)
        batches = [
            rows[block]
            for length, rows in sorted(by_length.items(), reverse=True)
            for block in blocks(len(rows), max(1, BATCH_TOKENS // length))
        ]
        jobs = [[tokens[row] for row in rows] for rows in batches]
        parts = in_threads(self._embed_batch, jobs, cores())
        return np.concatenate(parts)[np.argsort(np.concatenate(batches))]

    def _embed_batch(self, tokens: list[list[int]]) -> Array:
        """Return the embeddings of texts that have equally many tokens."""
        ids = np.array(tokens, np.int64)
        feed = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
        pooled = self._session.run(None, feed)[0].sum(axis=1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
