"""The steps of ``cpu`` on a torch device, to the same bits. That file says what each returns.

Divisors are tensors, since CUDA multiplies by a plain number's reciprocal, which rounds otherwise.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sumfit.encoders.runtime import cpu
from sumfit.linalg import Array
from sumfit.linalg.gram import torch_inner


def placed(array: Array, device: str) -> Tensor:
    return torch.tensor(array, device=device)


def fetched(x: Tensor) -> Array:
    return x.cpu().numpy()


def integer_product(weights: Tensor, steps: Tensor, zero: int) -> Callable[[Tensor], Tensor]:
    shift = (128 - zero) * weights.sum(1, dtype=torch.int32)  # torch multiplies signed bytes
    return lambda codes: (torch_inner(codes.short() - 128, weights) + shift).float() * steps


def quantise(x: Tensor, zero: int, levels: int, least_peak: float) -> tuple[Tensor, Tensor]:
    peaks = (x.abs() if zero == cpu.SIGNED_ZERO else x).amax(1).clip(least_peak)
    scales = peaks / x.new_full((1,), levels)
    return cpu.byte(x, scales[:, None], zero), scales


def add(x: Tensor, y: Tensor, scales: Tensor, bias: Tensor) -> Tensor:
    return y * scales[:, None] + bias + x


def normalise(x: Tensor, gain: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    wide = x.double()
    sums = wide.sum(1, keepdim=True), wide.square().sum(1, keepdim=True)
    mean, factor = cpu.mean_and_factor(*sums, wide.new_full((1,), x.shape[1]), epsilon)
    return (x - mean.float()) * factor.float() * gain + bias


def activate(y: Tensor, scales: Tensor, bias: Tensor, is_close: bool) -> Tensor:
    return (cpu.close_gelu if is_close else cpu.gelu)(y * scales[:, None] + bias)


def attend(
    y: Tensor, scales: Tensor, bias: Tensor, rounders: Tensor, lengths: Tensor, heads: int
) -> Tensor:
    is_token = torch.arange(int(lengths.max()), device=y.device) < lengths[:, None]
    padded = y.new_zeros((*is_token.shape, y.shape[1]))
    padded[is_token] = y * scales[:, None] + bias - rounders
    # In float64, since a GPU may round the operands of a float32 product.
    queries, keys, values = padded.double().unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    scores = (queries @ keys.mT).float().masked_fill(~is_token[:, None, None], -torch.inf)
    odds = cpu.odds(scores, scores.amax(-1, keepdim=True))
    chances = cpu.chance(odds, odds.sum(-1, keepdim=True, dtype=torch.float64).float())
    return (chances.double() @ values).float().transpose(1, 2)[is_token].flatten(1)
