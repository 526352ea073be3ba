"""Time each kind of work on a torch device beside the CPU, and check that the two agree.

python benchmarks/devices.py cuda
"""

import csv
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import transformers
from common import DATA, header, row, seconds
from PIL import Image

from sumfit import Classifier
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import IMAGE, TEXT, Kind
from sumfit.hardware import cores

Job = Callable[[str | None], Any]


def compare(name: str, job: Job, device: str) -> None:
    """Print a job's time on the CPU and on the device, and how far its results differ."""
    here, there = job(None), job(device)  # which also loads what each needs
    times = [seconds(lambda on=on: job(on), 2) for on in (None, device)]
    same = np.array_equal(here, there)
    gap = (
        "none" if same else "DIGEST" if isinstance(here, str) else f"{abs(here - there).max():.0e}"
    )
    row(name, *(f"{time:.3g}" for time in times), times[0] / times[1], gap)


def embedding(name: str | None, kind: Kind, items: list[Any]) -> Job:
    encoder = Encoder.of(name or kind.default_encoder, kind, None)
    return lambda device: encoder.embed(items, device, str)


def blobs(rows: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    y, centres = rng.integers(classes, size=rows), rng.standard_normal((classes, 768), np.float32)
    return 0.1 * centres[y] + rng.standard_normal((rows, 768), np.float32), y


def main(device: str) -> None:
    with (DATA / "banking77" / "train.csv").open(newline="", encoding="utf-8") as lines:
        texts = [record["text"] for record in csv.DictReader(lines)]
    long = [" ".join(texts[start : start + 8]) for start in range(2000)]
    header("Seconds", f"{cores()} cores", device, "Times as fast", "Largest difference")
    compare(f"embed {len(texts):,} short texts", embedding(None, TEXT, texts), device)
    compare("embed 2,000 texts of about 110 tokens", embedding(None, TEXT, long), device)
    compare("embed one text", embedding(None, TEXT, texts[:1]), device)
    with tempfile.TemporaryDirectory() as folder:  # speed does not depend on the weights
        transformers.ViTModel(transformers.ViTConfig()).save_pretrained(folder)
        transformers.ViTImageProcessorPil().save_pretrained(folder)
        pixels = np.random.default_rng(0).integers(256, size=(128, 224, 224, 3), dtype=np.uint8)
        images = [Image.fromarray(image) for image in pixels]
        compare("embed 128 images, ViT-B/16", embedding(folder, IMAGE, images), device)
    X, y = blobs(100_000, 100)
    for memory in ("exact", "wide"):

        def fit(on: str | None, memory: str = memory) -> Classifier:
            return Classifier(memory=memory, device=on).fit(X, y)

        compare(f"learn 100,000 rows, {memory}", lambda on: fit(on).digest(), device)
    compare("learn them and solve, wide", lambda on: fit(on).predict_proba(X[:100]), device)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1])
