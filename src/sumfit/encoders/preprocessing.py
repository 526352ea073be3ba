"""How an image becomes the pixels that a ViT reads: by its checkpoint, or as the user says."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl

import numpy as np

from sumfit.encoders.hub import WEIGHTS, settings_in
from sumfit.errors import SumfitError, quoted
from sumfit.linalg import Array

INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic")
"""In the order of Pillow's numbers for them."""
TIMM_VITS = re.compile(r"vit_(tiny|small|base|large)_patch\d+_(\d+|dinov2)")


class Preprocessing(NamedTuple):
    """An image is cropped and resized to a square, and becomes ``(pixel / 255 - mean) / std``."""

    size: int
    crop: float | None
    """The share of its shorter side that is kept, about the centre. With None it is stretched."""
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, size: Any, crop: Any, interpolation: Any, mean: Any, std: Any) -> Self:
        """Return the settings in their usual types. Raise ValueError if one is out of range."""
        crop = None if crop in (None, "none") else float(crop)
        mean, std = (tuple(np.broadcast_to(np.array(n, float), 3).tolist()) for n in (mean, std))
        is_in_range = 0 < int(size) <= 2048 and (crop is None or 0.1 <= crop <= 1)
        is_scale = all(abs(m) <= 10 and 1e-3 <= s <= 10 for m, s in zip(mean, std, strict=True))
        if not (is_in_range and is_scale and interpolation in INTERPOLATIONS):
            raise ValueError("a setting for images is out of range")
        return cls(int(size), crop, interpolation, mean, std)

    @classmethod
    def in_folder(cls, folder: Path) -> Self | None:
        """Return a checkpoint's settings, or None unless it is a ViT that needs no torch."""
        config = settings_in(folder, "config.json")
        if not (folder / WEIGHTS).is_file() or (folder / "modules.json").exists():
            return None
        with suppress(KeyError, IndexError, TypeError, ValueError):  # torch may know such settings
            if TIMM_VITS.fullmatch(config.get("architecture", "")):
                return cls._of_timm(config)
            if config.get("model_type") in ("vit", "dinov2"):
                return cls._of_transformers(config, settings_in(folder, "preprocessor_config.json"))
        return None

    @classmethod
    def _of_timm(cls, config: Any) -> Self | None:
        given = config["pretrained_cfg"]
        if config.get("global_pool", "token") != "token" or config.get("model_args"):
            return None
        crop = given["crop_pct"] if given.get("crop_mode", "center") == "center" else None
        return cls.of(
            given["input_size"][1], crop, *map(given.get, ["interpolation", "mean", "std"])
        )

    @classmethod
    def _of_transformers(cls, config: Any, given: Any) -> Self | None:
        usual = {"hidden_act": "gelu", "qkv_bias": True, "num_channels": 3, "use_swiglu_ffn": False}
        usual |= {"auto_map": None, "do_resize": True, "do_rescale": True, "do_normalize": True}
        usual |= {"rescale_factor": 1 / 255}
        if any((config | given).get(name, value) != value for name, value in usual.items()):
            return None
        size, crop = given["size"], None
        if given.get("do_center_crop"):
            size, crop = given["crop_size"], given["crop_size"]["height"] / size["shortest_edge"]
        (side,) = {size} if isinstance(size, int) else {size["height"], size["width"]}
        interpolation = INTERPOLATIONS[given.get("resample", 2)]
        return cls.of(side, crop, interpolation, given["image_mean"], given["image_std"])

    def overridden(self, options: str) -> Self:
        """Return it with the changes that follow a backbone's name, such as ``size=112&crop=1``."""
        try:
            pairs = parse_qsl(options, keep_blank_values=True, strict_parsing=True)
            asked = {name: value.split(",") if "," in value else value for name, value in pairs}
            return self.of(**self._asdict() | asked)
        except (TypeError, ValueError):
            raise SumfitError(
                f"Cannot read the backbone's settings {quoted(options)}. Give any of size=224, "
                "crop=0.9 or crop=none, interpolation=bicubic, mean=0.5 and std=0.2,0.3,0.2, with "
                "& between them."
            ) from None

    def pixels(self, image: Any) -> Array:
        """Return a PIL image's bytes, as ``(size, size, 3)``."""
        box = None
        if self.crop:  # as if it were resized to whole pixels, and then cropped
            sides = np.array(image.size)
            resized = sides * int(self.size / self.crop + 1e-6) // sides.min()
            corner = (resized - self.size) // 2
            box = (*(corner * sides / resized), *((corner + self.size) * sides / resized))
        filter_number = INTERPOLATIONS.index(self.interpolation)
        return np.asarray(image.resize((self.size, self.size), filter_number, box))
