"""BERT and XLM-RoBERTa sentence encoders, run from their weights with no need for torch.

A window's embedding is ``[unit(last), unit(middle)] / sqrt(2)``. ``last`` is the last layer as the
model pools it, and ``middle`` the mean of the middle layer over the tokens. The middle layer still
knows a text's form, such as its question word, which the last has shed.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from sumfit.encoders.bert_graph import GELU_ZERO, SIGNED_ZERO, BertGraph, TorchSession
from sumfit.encoders.hub import fingerprint, prompt_of, settings_in
from sumfit.encoders.kinds import TEXT, Kind, Where
from sumfit.encoders.texts import WINDOW_TOKENS, Token
from sumfit.hardware import cores, in_threads, onnx_session
from sumfit.linalg import Array, unit_rows

WEIGHTS = "model.safetensors"
BATCH_TOKENS, DEVICE_BATCH_TOKENS = 192, 16384
MOST_TOKENS = 512
"""Up to this many in a text, the graph's sums are exact."""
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
    """A ``Network`` that tokenises texts, runs the graph of ``bert_graph``, and pools."""

    kinds = (TEXT,)

    def __init__(self, folder: Path, settings: BertSettings, device: str) -> None:
        self._settings, tensors = settings, _map_tensors(folder / WEIGHTS)
        stored = settings_in(folder, "tokenizer.json")
        tokenizer = {key: stored[key] for key in stored.keys() - IDLE_TOKENIZER_SETTINGS}
        self.fingerprint = fingerprint([folder / WEIGHTS], [asdict(settings), tokenizer])
        self._tokenizer = Tokenizer.from_str(json.dumps(tokenizer))
        self._unknown_id = tokenizer["model"].get("unk_id")
        if unknown := tokenizer["model"].get("unk_token"):
            self._unknown_id = self._tokenizer.token_to_id(unknown)

        def weight(name: str) -> Array:
            return _as_float32(tensors[name])

        # Copy, so that the memory map can close.
        self._words = tensors["embeddings.word_embeddings.weight"].copy()
        self._positions = weight("embeddings.position_embeddings.weight")[settings.first_position :]
        self._positions += weight("embeddings.token_type_embeddings.weight")[0]
        self.window_tokens = min(WINDOW_TOKENS, len(self._positions) * 3 // 4)
        last_and_middle = [settings.layers, -(-settings.layers // 2)]
        graph, states = BertGraph(weight, settings.heads, settings.epsilon).build(last_and_middle)
        if device == "cpu":
            self._threads, self._batch_tokens = cores(), BATCH_TOKENS
            self._session = onnx_session(graph.serialise(states), threads=1, optimise=False)
        else:
            self._threads, self._batch_tokens = 1, DEVICE_BATCH_TOKENS
            self._session = TorchSession(graph, states, device)

    def tokens(self, text: str) -> list[Token]:
        """Return a text's tokens, without special ones."""
        found = self._tokenizer.encode(text, add_special_tokens=False)
        pairs = zip(found.offsets, found.ids, strict=True)
        return [Token(start, end, n != self._unknown_id) for (start, end), n in pairs]

    def embed(self, kind: Kind, items: Sequence[str], where: Where) -> Array:
        """Return each window's embedding. Windows of like length are batched together.

        Each batch runs on one thread, which is faster than sharing the cores within one.
        """
        ids = [self._token_ids(text) for text in items]
        if len(ids) == 1:
            return self._embed_batch(ids)
        order = sorted(range(len(ids)), key=lambda row: -len(ids[row]))
        batches, start, ends = [], 0, [0, *accumulate(len(ids[row]) for row in order)]
        while start < len(order):
            # Only attention pads texts to the longest, so padded they may have twice the tokens.
            padded = start + 2 * self._batch_tokens // len(ids[order[start]])
            unpadded = bisect_right(ends, ends[start] + self._batch_tokens) - 1
            stop = max(min(padded, unpadded), start + 1)
            batches.append([ids[row] for row in order[start:stop]])
            start = stop
        parts = in_threads(self._embed_batch, batches, self._threads)
        return np.concatenate(parts)[np.argsort(order)]

    def _token_ids(self, text: str) -> list[int]:
        """Return the tokens that the network reads of a text, with the prompt and special ones."""
        text = self._settings.prompt + text.strip()
        ids = self._tokenizer.encode(text.lower() if self._settings.lower_case else text).ids
        return ids[: min(len(self._positions), MOST_TOKENS)] or [0]

    def _embed_batch(self, ids: list[list[int]]) -> Array:
        """Return the embeddings of the texts with these tokens, from one run of the graph."""
        lengths = np.array([len(text) for text in ids])
        starts = np.cumsum(lengths) - lengths
        tokens = _as_float32(self._words[np.concatenate(ids)])
        tokens += self._positions[np.arange(len(tokens)) - starts.repeat(lengths)]
        last, middle = self._session.run(None, self._graph_inputs(tokens, lengths))
        pooled = [np.add.reduceat(states, starts, dtype=np.float64) for states in (last, middle)]
        if self._settings.pools_first_token:
            pooled[0] = last[starts]
        return (np.hstack([unit_rows(half) for half in pooled]) * 0.5**0.5).astype(np.float32)

    def _graph_inputs(self, tokens: Array, lengths: Array) -> dict[str, Array]:
        """Return the inputs that ``bert_graph`` lists, for texts with these numbers of tokens."""
        heads, is_token = self._settings.heads, np.arange(lengths.max()) < lengths[:, None]
        places = (np.cumsum(is_token).reshape(is_token.shape) - 1)[:, None]
        queries = places * 3 * heads + np.arange(heads)[:, None]
        return {
            "tokens": tokens,
            "queries": queries,
            "keys": queries + heads,
            "values": queries + 2 * heads,
            "mask": np.where(is_token, 0, -1e30).astype(np.float32)[:, None, None],
            "unpadded": np.arange(queries.size).reshape(queries.shape).swapaxes(1, 2)[is_token],
            **{f"zeros{z}": np.full(len(tokens), z, np.uint8) for z in (SIGNED_ZERO, GELU_ZERO)},
        }


def _map_tensors(path: Path) -> dict[str, Array]:
    """Return a file's float tensors, memory-mapped, by their names in ``BertModel``.

    The safetensors package only checks the file, since it cannot give NumPy a bfloat16.
    """
    try:
        safe_open(path, "numpy")
    except SafetensorError as error:
        raise ValueError(f"its {path.name} is damaged or incomplete ({error})") from None
    data = np.asarray(np.memmap(path, np.uint8, "r"))
    header_end = 8 + int(data[:8].view("<u8")[0])
    types, tensors = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}, {}
    for name, entry in json.loads(data[8:header_end].tobytes()).items():
        if entry.get("dtype") in types:
            name = re.sub(r"^(bert|roberta)\.", "", name)
            name = name.replace(".gamma", ".weight").replace(".beta", ".bias")
            stored = data[header_end:][slice(*entry["data_offsets"])]
            tensors[name] = stored.view(types[entry["dtype"]]).reshape(entry["shape"])
    return tensors


def _as_float32(stored: Array) -> Array:
    """Return a float32 copy of a tensor. One of uint16 holds bfloat16, a float32's upper half."""
    if stored.dtype == np.uint16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)
