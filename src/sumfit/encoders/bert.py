"""BERT and XLM-RoBERTa sentence encoders, run from their weights with no need for torch."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from sumfit.core.arrays import Array, unit_rows
from sumfit.encoders.bert_graph import BertGraph
from sumfit.encoders.hub import fingerprint, prompt_of, settings_in
from sumfit.encoders.kinds import TEXT, Kind, Where
from sumfit.encoders.texts import WINDOW_TOKENS, Token
from sumfit.hardware import cores, in_threads, onnx_session

WEIGHTS, WORDS = "model.safetensors", "embeddings.word_embeddings.weight"
BATCH_TOKENS, DEVICE_BATCH_TOKENS = 192, 16384
MOST_TOKENS = 512
"""Up to this many in a text, the graph's sums are exact."""


@dataclass(frozen=True)
class Layout:
    """All of an encoder's settings that bear on its embeddings."""

    layers: int
    heads: int
    epsilon: float
    first_position: int
    pools_first_token: bool
    lower_case: bool
    prompt: str

    @classmethod
    def of(cls, folder: Path, prompt: str) -> Self | None:
        """None for an encoder that this runtime cannot run."""
        config, modules = settings_in(folder, "config.json"), settings_in(folder, "modules.json")
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        pooling = (
            settings_in(folder / paths["Pooling"], "config.json") if "Pooling" in paths else {}
        )
        modes = [k[13:] for k, on in pooling.items() if k.startswith("pooling_mode_") and on]
        mode = pooling.get("pooling_mode") or "+".join(modes) or "mean"
        if not (
            config.get("model_type") in ("bert", "xlm-roberta")
            and config.get("hidden_act", "gelu") == "gelu"
            and config.get("position_embedding_type", "absolute") == "absolute"
            and not {"auto_map", "is_decoder"} & {key for key, value in config.items() if value}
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
    """The last layer as the model pools it and the mean of the middle one, each of equal length.

    The middle layer still knows a text's form, such as its question word, which the last has shed.
    """

    kinds: tuple[Kind, ...] = (TEXT,)

    def __init__(self, folder: Path, layout: Layout, device: str) -> None:
        self._layout, self._tensors = layout, _tensors(folder / WEIGHTS)
        words = settings_in(folder, "tokenizer.json")
        words = {
            k: words[k] for k in words.keys() - {"version", "padding", "truncation", "decoder"}
        }
        self.fingerprint = fingerprint([folder / WEIGHTS], [asdict(layout), words])
        self._positions = self._weight("embeddings.position_embeddings.weight")[
            layout.first_position :
        ]
        self._positions += self._weight("embeddings.token_type_embeddings.weight")[0]
        self._tokenizer = Tokenizer.from_str(json.dumps(words))
        unknown = words["model"].get("unk_token")
        self._unknown = (
            self._tokenizer.token_to_id(unknown) if unknown else words["model"].get("unk_id")
        )
        self.window_tokens: int | None = min(WINDOW_TOKENS, len(self._positions) * 3 // 4)
        self._graph = BertGraph(self._weight, layout.heads, layout.epsilon)
        graph, states = self._graph.build([layout.layers, -(-layout.layers // 2)])
        self._tensors = {WORDS: self._tensors[WORDS].copy()}  # so that the file is let go
        if device == "cpu":
            self.callers, self._batch_tokens = cores(), BATCH_TOKENS
            self._session = onnx_session(graph.serialise(states), threads=1, optimise=False)
        else:
            from sumfit.encoders.graph_on_torch import TorchSession

            self.callers, self._batch_tokens = 1, DEVICE_BATCH_TOKENS
            self._session = TorchSession(graph, states, device)

    def tokens(self, text: str) -> list[Token]:
        found = self._tokenizer.encode(text, add_special_tokens=False)
        return [
            Token(*place, n != self._unknown)
            for place, n in zip(found.offsets, found.ids, strict=True)
        ]

    def embed(self, kind: Kind, items: Sequence[str], where: Where) -> Array:
        """Each batch runs on one thread, which is faster than sharing the cores within one."""
        texts = (self._layout.prompt + text.strip() for text in items)
        texts = (text.lower() if self._layout.lower_case else text for text in texts)
        most = min(len(self._positions), MOST_TOKENS)
        tokens = [self._tokenizer.encode(text).ids[:most] or [0] for text in texts]
        order = sorted(range(len(tokens)), key=lambda row: -len(tokens[row]))
        batches = list(self._batches([tokens[row] for row in order]))
        return np.concatenate(in_threads(self._run, batches, self.callers))[np.argsort(order)]

    def _batches(self, longest_first: list[list[int]]) -> Iterator[list[list[int]]]:
        start = 0
        while start < len(longest_first):
            stop = start + max(self._batch_tokens // len(longest_first[start]), 1)
            yield longest_first[start:stop]
            start = stop

    def _run(self, texts: list[list[int]]) -> Array:
        lengths = np.array([len(ids) for ids in texts])
        starts = np.cumsum(lengths) - lengths
        tokens = self._weight(WORDS, np.concatenate(texts))
        tokens += self._positions[np.arange(len(tokens)) - starts.repeat(lengths)]
        last, middle = self._session.run(None, self._graph.feed(tokens, lengths))
        pooled = [np.add.reduceat(states, starts, dtype=np.float64) for states in (last, middle)]
        if self._layout.pools_first_token:
            pooled[0] = last[starts]
        return (np.hstack([unit_rows(half) for half in pooled]) * 0.5**0.5).astype(np.float32)

    def _weight(self, name: str, rows: Any = ...) -> Array:
        stored = self._tensors[name][rows]
        if stored.dtype == np.uint16:  # bfloat16 is the upper half of a float32
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32)


def _tensors(path: Path) -> dict[str, Array]:
    """By their names in ``BertModel``. The safetensors package cannot give NumPy a bfloat16."""
    try:
        safe_open(path, "numpy")
    except SafetensorError as error:
        raise ValueError(f"its {path.name} is damaged or incomplete ({error})") from None
    data = np.asarray(np.memmap(path, np.uint8, "r"))
    end = 8 + int(data[:8].view("<u8")[0])
    types, tensors = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}, {}
    for name, entry in json.loads(data[8:end].tobytes()).items():
        if entry.get("dtype") in types:
            name = re.sub(r"^(bert|roberta)\.", "", name)
            name = name.replace(".gamma", ".weight").replace(".beta", ".bias")
            own = data[end:][slice(*entry["data_offsets"])]
            tensors[name] = own.view(types[entry["dtype"]]).reshape(entry["shape"])
    return tensors
