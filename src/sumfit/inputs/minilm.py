"""The default text encoder: all-MiniLM-L6-v2 on ONNX Runtime, with no need for torch."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tokenizers import Tokenizer

from sumfit.core.arrays import Array, blocks
from sumfit.hardware import cores, onnx_session
from sumfit.inputs.hub import fingerprint, hub_file
from sumfit.inputs.kinds import TEXT, Kind, Where

MOST_TOKENS = 256  # where sentence-transformers cuts a text for this model
BATCH_TOKENS = 384


class MiniLM:
    """Mean-pooled unit vectors, whose bits depend on the text alone.

    Texts are batched with others of the same token count, so none is padded, and each batch runs
    on one thread. That is also faster than sharing the cores within a batch.
    """

    kinds: tuple[Kind, ...] = (TEXT,)

    def __init__(self, name: str) -> None:
        weights = hub_file(name, "onnx/model.onnx")
        self.fingerprint, self.callers = fingerprint([weights]), cores()
        self._tokenizer = Tokenizer.from_file(str(hub_file(name, "tokenizer.json")))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(MOST_TOKENS)
        self._session = onnx_session(weights, threads=1)

    def embed(self, kind: Kind, items: Sequence[str], where: Where, exact: bool = True) -> Array:
        tokens = [self._tokenizer.encode(text).ids for text in items]
        if not exact:
            return self._run(tokens)
        by_length = defaultdict(list)
        for row, ids in enumerate(tokens):
            by_length[len(ids)].append(row)
        batches = [
            rows[block]
            for length, rows in sorted(by_length.items(), reverse=True)
            for block in blocks(len(rows), max(1, BATCH_TOKENS // length))
        ]
        with ThreadPoolExecutor(self.callers) as pool:
            parts = list(pool.map(lambda rows: self._run([tokens[row] for row in rows]), batches))
        return np.concatenate(parts)[np.argsort(np.concatenate(batches))]

    def length(self, item: str) -> int:
        return len(self._tokenizer.encode(item).ids)

    def _run(self, tokens: list[list[int]]) -> Array:
        lengths = np.array([len(ids) for ids in tokens])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(tokens)
        feed = {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": 0 * ids,
        }
        pooled = (self._session.run(None, feed)[0] * mask[:, :, None]).sum(axis=1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
