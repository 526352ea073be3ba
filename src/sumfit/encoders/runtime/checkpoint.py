"""Reading a network's weights from its ``model.safetensors``."""

import json
import re
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from sumfit.encoders.runtime.transformer import Affine
from sumfit.linalg import Array

TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}


class Checkpoint:
    """A file's float tensors, memory-mapped, by their names in a network with no head.

    The safetensors package only checks the file, since it cannot give NumPy a bfloat16.
    """

    def __init__(self, path: Path) -> None:
        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            raise ValueError(f"its {path.name} is damaged or incomplete ({error})") from None
        data = np.asarray(np.memmap(path, np.uint8, "r"))
        header_end, self.tensors = 8 + int(data[:8].view("<u8")[0]), dict[str, Array]()
        for name, entry in json.loads(data[8:header_end].tobytes()).items():
            if entry.get("dtype") in TYPES:
                name = re.sub(r"^(bert|roberta|vit|dinov2)\.", "", name)
                name = name.replace(".gamma", ".weight").replace(".beta", ".bias")
                stored = data[header_end:][slice(*entry["data_offsets"])]
                self.tensors[name] = stored.view(TYPES[entry["dtype"]]).reshape(entry["shape"])

    def stored(self, name: str, *shape: int) -> Array:
        """Return a tensor as it lies in the file. Raise unless it is there, in any shape given."""
        if name not in self.tensors:
            raise ValueError(f"its weights lack {name}, so it is another kind of network")
        if shape and self.tensors[name].shape != shape:
            raise ValueError(f"its {name} has the shape {self.tensors[name].shape}, not {shape}")
        return self.tensors[name]

    def weight(self, name: str, *shape: int) -> Array:
        """Return a float32 copy of a tensor."""
        return as_float32(self.stored(name, *shape))

    def affine(self, *names: str) -> Affine:
        """Return the weight and bias of a module, or of several one above the other."""
        weights = np.concatenate([self.weight(f"{name}.weight") for name in names])
        rows = len(weights) // len(names)
        return Affine(weights, np.concatenate([self.weight(f"{n}.bias", rows) for n in names]))


def as_float32(stored: Array) -> Array:
    """Return a float32 copy of a tensor. One of uint16 holds bfloat16, a float32's upper half."""
    if stored.dtype == np.uint16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)
