"""MiniLM in other runtimes, as a program from a CSV file to an .npz. It imports nothing of sumfit.

Each runs as it is fastest here: texts sorted by length, and a batch to a thread on each core.
"""

import csv
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

BATCH_TOKENS, MOST_TOKENS = 384, 128
CORES = len(os.sched_getaffinity(0))
Network = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From padded token numbers and their mask, to the last layer."""


def onnx_runtime(file: str) -> Network:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)

    def run(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        return session.run(None, feed)[0]

    return run


def ctranslate2(folder: str) -> Network:
    import ctranslate2

    model = ctranslate2.Encoder(folder, compute_type="int8", inter_threads=CORES, intra_threads=1)

    def run(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        texts = [row[:length].tolist() for row, length in zip(ids, mask.sum(axis=1), strict=True)]
        return np.array(model.forward_batch(texts).last_hidden_state)

    return run


def embed(network: Network, tokenizer: Tokenizer, texts: list[str]) -> np.ndarray:
    ids = [found.ids for found in tokenizer.encode_batch_fast(texts)]
    order, batches = sorted(range(len(ids)), key=lambda row: -len(ids[row])), []
    start = 0
    while start < len(order):
        count = max(BATCH_TOKENS // len(ids[order[start]]), 1)
        batches.append([ids[row] for row in order[start : start + count]])
        start += count

    def pooled(batch: list[list[int]]) -> np.ndarray:
        padded = np.array([text + [0] * (len(batch[0]) - len(text)) for text in batch])
        mask = (padded > 0).astype(np.int64)
        total = np.einsum("btw,bt->bw", network(padded, mask), mask.astype(np.float32))
        return total / np.linalg.norm(total, axis=1, keepdims=True)

    with ThreadPoolExecutor(CORES) as pool:
        return np.concatenate(list(pool.map(pooled, batches)))[np.argsort(order)]


def main(runtime: str, weights: str, tokenizer_file: str, table: str, output: str) -> None:
    tokenizer = Tokenizer.from_file(tokenizer_file)
    tokenizer.no_padding()
    tokenizer.enable_truncation(MOST_TOKENS + 2)
    with Path(table).open(newline="", encoding="utf-8") as lines:
        texts, labels = zip(*list(csv.reader(lines))[1:], strict=True)
    network = {"onnx": onnx_runtime, "ctranslate2": ctranslate2}[runtime](weights)
    np.savez(output, X=embed(network, tokenizer, list(texts)), y=labels)


if __name__ == "__main__":
    main(*sys.argv[1:])
