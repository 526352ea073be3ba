"""The encoders' speed beside the fastest other runtimes, and the accuracy of images in 8 bits."""

import argparse
import csv
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import DATA, header, row, seconds
from huggingface_hub import hf_hub_download
from text import rows_of
from tokenizers import Tokenizer

import sumfit
from sumfit.encoders import DINOV2, FORMAT_1_TEXT, MINILM
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import IMAGE
from sumfit.encoders.origins import Origin
from sumfit.linalg import unit_rows


def python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def tables_of_texts(tokenizer_file: Path) -> dict[str, list[str]]:
    """Distinct texts of three lengths. The longest are pieces of issues that fill one window."""
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    issues = rows_of(DATA / "texts/issues/train.csv")[0]
    pieces = [
        " ".join(text[: found.offsets[125][0]].split())
        for text, found in zip(issues, tokenizer.encode_batch(issues), strict=True)
        if len(found) > 130
    ]
    titles = [t for part in ("train", "test") for t in rows_of(DATA / f"texts/jobs/{part}.csv")[0]]
    queries = rows_of(DATA / "banking77/train.csv")[0]
    sets = {"job titles": titles, "queries": queries, "issues": pieces}
    distinct = {name: list(dict.fromkeys(texts)) for name, texts in sets.items()}
    return {
        f"{len(texts):,} {name} of {np.mean(list(map(len, tokenizer.encode_batch(texts)))):.0f} "
        "tokens": texts
        for name, texts in distinct.items()
    }


def texts(folder: Path) -> None:
    """Text encoders.

    These are whole programs, from a CSV file to an `.npz`, in texts a second after the start. The
    peers run MiniLM in a bare script, so they start sooner, and finish first on small files. The
    stock graph's bits depend on the batch and the machine, and ours do not. It needs ctranslate2
    and the torch extra.
    """
    from ctranslate2.converters import TransformersConverter

    files = Origin.of(MINILM).folder()
    TransformersConverter(str(files)).convert(str(folder / "converted"), quantization="int8")
    table, output, tokenizer = folder / "rows.csv", folder / "rows.npz", files / "tokenizer.json"
    ours = partial(python, "-m", "sumfit", "embed", table, "-o", output, "--overwrite")

    def peer(runtime: str, weights: object) -> None:
        python(Path(__file__).with_name("peers.py"), runtime, weights, tokenizer, table, output)

    stock = hf_hub_download(FORMAT_1_TEXT, "onnx/model_quantized.onnx")
    ways = {
        "`sumfit embed`, MiniLM": partial(ours, "--backbone", MINILM),
        "ONNX Runtime's stock 8-bit graph": partial(peer, "onnx", stock),
        "CTranslate2, int8": partial(peer, "ctranslate2", folder / "converted"),
        "`sumfit embed`, the default pair": ours,
    }

    def times(rows: list[str]) -> np.ndarray:
        with table.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "label"), *((text, "a") for text in rows)])
        return np.min([list(map(seconds, ways.values())) for _ in range(3)], axis=0)

    sets, start = tables_of_texts(tokenizer), times(["one text", "and another"])
    rates = [len(rows) / (times(rows) - start) for rows in sets.values()]
    header("", "Start, s", *sets)
    for name, took, found in zip(ways, start, np.transpose(rates), strict=True):
        row(name, took, *(f"{rate:,.0f}" for rate in found))


def images(folder: Path) -> None:
    """Image encoders.

    On 400 of CIFAR-100's images in 10 classes, beside torch in float32. A quarter is learned at a
    time.
    """
    from sumfit.encoders.pretrained import load_on_torch

    paths = sorted((DATA / "cifar100-sample").glob("*/*/*.png"))
    y, folds = np.array([path.parent.name for path in paths]), np.arange(len(paths)) % 4
    header("Encoder", "Images a second", "on torch", "Accuracy %", "on torch", "Centred cosine")
    for name in (DINOV2, "google/vit-base-patch16-224"):
        ours = Encoder.of(name, IMAGE, None).network(None)
        rates, accuracies, centred = [], [], []
        for network in (ours, load_on_torch(ours.origin.folder(), "", False, "cpu")):
            found: list[np.ndarray] = []
            took = seconds(lambda: found.append(network.embed(IMAGE, paths, str)))  # noqa: B023
            x = found[0]
            # Each quarter in turn is learned, which leaves room for errors.
            fitted = (sumfit.Classifier().fit(x[folds == k], y[folds == k]) for k in range(4))
            scores = [model.score(x[folds != k], y[folds != k]) for k, model in enumerate(fitted)]
            rates.append(len(paths) / took)
            accuracies.append(100 * np.mean(scores))
            centred.append(unit_rows(x - x.mean(axis=0)))
        row(name, *rates, *accuracies, f"{np.prod(centred, axis=0).sum(axis=1).mean():.3f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (texts, images)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](Path(scratch))
