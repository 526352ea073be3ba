"""Gradient descent on an encoder, under a cosine classifier that starts from the class means."""

from collections.abc import Iterator
from math import ceil

import numpy as np
import torch
from torch.nn.functional import cross_entropy, normalize

from sumfit.adaptation.trainees import Trainee
from sumfit.core.arrays import Array, dense, unit_rows
from sumfit.core.tally import Targets

# Chosen on held-out training rows of four sets of texts.
BATCH_ROWS = 32
SHARPNESS = 16.0
HEAD_RATE = 1e-3
WARM_UP = 0.1
"""The learning rate rises for this share of the steps, and then falls to zero."""

FEW_ROWS, MANY_ROWS, MOST_SMOOTHING = 100, 400, 0.1
"""From few rows to a class up to many, the rate doubles and smoothing sets in."""

LEAST_EPOCHS, MOST_EPOCHS, AMPLE_STEPS = 3, 10, 100


def usual_epochs(rows: int) -> int:
    return min(max(ceil(AMPLE_STEPS * BATCH_ROWS / rows), LEAST_EPOCHS), MOST_EPOCHS)


def batches_of(rows: Array, epochs: int, seed: int) -> list[Array]:
    shuffled, count = np.random.default_rng(seed).permutation, ceil(len(rows) / BATCH_ROWS)
    return [batch for _ in range(epochs) for batch in np.array_split(shuffled(rows), count)]


def train(trainee: Trainee, x: Array, targets: Targets, batches: list[Array]) -> Iterator[None]:
    """Yields after each batch. ``x`` has every row's embedding before the training.

    Since the classifier is good from the start, its first gradients do not wreck the encoder.
    Embeddings often share one large direction, so cosines are measured from the classes' centre.
    """
    with torch.no_grad():
        sample = trainee.embed(batches[0][:1])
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
