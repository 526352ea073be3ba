"""Integers in the fewest bits that hold their range."""

from math import prod
from typing import NamedTuple

import numpy as np

from sumfit.core.arrays import Array
from sumfit.errors import expect

_BLOCK = 2**16  # values packed at a time, to stay in the cache


class Packing(NamedTuple):
    """How an array is stored.

    Values less ``least`` are padded to a multiple of eight: first one plane for each whole byte,
    then one for each remaining bit, least significant first.
    """

    shape: tuple[int, ...]
    least: int
    bits: int

    @property
    def nbytes(self) -> int:
        return self.bits * -(-prod(self.shape) // 8)


def pack(values: Array) -> tuple[Packing, Array]:
    flat = values.ravel()
    least, most = (int(flat.min()), int(flat.max())) if flat.size else (0, 0)
    packing = Packing(values.shape, least, max(1, (most - least).bit_length()))
    data = np.zeros(packing.nbytes, np.uint8)
    byte_planes, bit_planes = _planes(data, packing.bits)
    for start in range(0, flat.size, _BLOCK):
        block = (flat[start : start + _BLOCK].astype(np.int64) - least).astype("<u8")
        digits = block.view(np.uint8).reshape(-1, 8)
        for place, plane in enumerate(byte_planes):
            plane[start : start + len(block)] = digits[:, place]
        top = digits[:, min(len(byte_planes), 7)].copy()
        for place, plane in enumerate(bit_planes):
            packed = np.packbits(top & (1 << place), bitorder="little")
            plane[start // 8 : start // 8 + len(packed)] = packed
    return packing, data


def unpack(packing: Packing, data: Array) -> Array:
    count = prod(packing.shape)
    expect(1 <= packing.bits <= 62 and abs(packing.least) < 2**62, "integers that fit 64 bits")
    expect(data.dtype == np.uint8 and data.shape == (packing.nbytes,), "all values")
    small = abs(packing.least) + 2**packing.bits < 2**31
    values = np.zeros(-(-count // 8) * 8, "<i4" if small else "<i8")
    byte_planes, bit_planes = _planes(data, packing.bits)
    for start in range(0, count, _BLOCK):
        block = values[start : start + _BLOCK]
        digits = block.view(np.uint8).reshape(len(block), -1)
        for place, plane in enumerate(byte_planes):
            digits[:, place] = plane[start : start + _BLOCK]
        top = np.zeros(len(block), np.uint8)
        for place, plane in enumerate(bit_planes):
            bits = np.unpackbits(plane[start // 8 : (start + _BLOCK) // 8], bitorder="little")
            top |= bits * np.uint8(1 << place)
        digits[:, len(byte_planes)] = top
        block += packing.least
    return values[:count].reshape(packing.shape)


def _planes(data: Array, bits: int) -> tuple[Array, Array]:
    octets = len(data) // bits
    whole = bits // 8 * 8 * octets
    return data[:whole].reshape(bits // 8, 8 * octets), data[whole:].reshape(bits % 8, octets)
