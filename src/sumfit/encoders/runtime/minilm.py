"""The text encoder of models in format 1: all-MiniLM-L6-v2 from its ONNX file, in float32."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from sumfit.encoders.hub import ONNX_WEIGHTS, fingerprint
from sumfit.encoders.kinds import TEXT, Kind, Where
from sumfit.hardware import cores, in_threads, onnx_session
from sumfit.linalg import Array, blocks

FINGERPRINT = "f20836c7c3629dc4"
MOST_TOKENS = 256  # where sentence-transformers cuts a text for this model
BATCH_TOKENS = 384


class MiniLM:
    """A ``Network`` of mean-pooled unit vectors, whose bits do not depend on the batch.

    Texts are batched with others of the same token count, so none is padded.
    """

    kinds = (TEXT,)
    window_tokens = None

    def __init__(self, folder: Path) -> None:
        self.fingerprint = fingerprint([folder / ONNX_WEIGHTS])
        if self.fingerprint != FINGERPRINT:
            raise ValueError("it has only ONNX weights, and needs model.safetensors")
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(MOST_TOKENS)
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
