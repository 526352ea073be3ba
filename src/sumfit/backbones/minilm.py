"""The default text encoder: all-MiniLM-L6-v2 on ONNX Runtime, with no need for torch."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from sumfit.backbones.hub import fingerprint, hub_file
from sumfit.backbones.threads import cores
from sumfit.core.arrays import Array

MOST_TOKENS = 256  # where sentence-transformers cuts a text for this model
BATCH_TOKENS = 384
SLACK_TOKENS = 12  # about what one more call to the network costs


class MiniLM:
    """Mean-pooled unit vectors, whose bits depend on the text alone.

    Texts are batched with others of the same token count, so none is padded, and each batch runs
    on one thread. That is also faster than sharing the cores within a batch.
    """

    kinds: tuple[str, ...] = ("text",)

    def __init__(self, name: str) -> None:
        weights = hub_file(name, "onnx/model.onnx")
        self.fingerprint = fingerprint([weights])
        self._tokenizer = Tokenizer.from_file(str(hub_file(name, "tokenizer.json")))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(MOST_TOKENS)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        onnxruntime.disable_telemetry_events()
        self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])

    def embed(
        self, kind: str, items: Sequence[str], place: Callable[[int], str], exact: bool = True
    ) -> Array:
        tokens = [self._tokenizer.encode(text).ids for text in items]
        batches = _batches([len(ids) for ids in tokens], 0 if exact else SLACK_TOKENS)
        work = [[tokens[row] for row in rows] for rows in batches]
        parts = list(
            map(self._run, work) if len(work) == 1 else _pool(os.getpid()).map(self._run, work)
        )
        return np.concatenate(parts)[np.argsort(np.concatenate(batches))]

    def _run(self, tokens: list[list[int]]) -> Array:
        mask = np.arange(len(tokens[0])) < np.array([len(ids) for ids in tokens])[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(tokens)
        feed = {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": 0 * ids,
        }
        pooled = (self._session.run(None, feed)[0] * mask[:, :, None]).sum(axis=1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def _batches(lengths: list[int], slack: int) -> list[list[int]]:
    """Rows, longest first, in batches that need at most ``slack`` tokens of padding in all."""
    size = min(BATCH_TOKENS, max(sum(lengths) // cores() + slack, 1))
    batches: list[list[int]] = []
    longest = padding = 0
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        padding += longest - lengths[row]
        if not batches or padding > slack or longest * (len(batches[-1]) + 1) > size:
            batches.append([])
            longest, padding = lengths[row], 0
        batches[-1].append(row)
    return batches


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(cores())
