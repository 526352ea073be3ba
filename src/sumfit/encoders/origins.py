"""What a backbone's name stands for, and what a model records in order to load it again.

A name is a model on the Hugging Face hub, a folder, or a service's ``address#model``. Settings for
images may follow it after a ``?``, and two names with a ``+`` between them make a pair.
"""

import re
from contextlib import suppress
from pathlib import Path
from textwrap import shorten
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl

import numpy as np

from sumfit.encoders import (
    PINNED,
    WEIGHTS,
    download,
    has_only_onnx_weights,
    settings_in,
    weight_files,
)
from sumfit.encoders.adapted import RECORD_FILE
from sumfit.encoders.service import address_and_model, is_service
from sumfit.errors import SumfitError, expect, quoted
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


MAX_NAME_BYTES = 400
E5_PROMPT = "query: "
HALF_FOLDERS = ("first", "second")
"""Where the folder of a pair keeps its two encoders."""


class Origin(NamedTuple):
    """All that it takes to load a network again."""

    name: str
    revision: str | None = None
    prompt: str = ""
    """The prompt of a model that needs one, and whose settings give none."""
    plain: bool = False
    """Whether it gives the model's own output, with no prompt, windows or middle layer, and is
    known by its weights alone. That suits vectors made elsewhere, and all models of format 1."""
    is_fine: bool | None = False
    """Whether our runtime takes two bytes for a number. With None, loading finds out."""
    preprocessing: Preprocessing | None = None
    """How images are prepared for our runtime. An image encoder with none runs on torch."""
    halves: tuple["Origin", ...] = ()
    """The two encoders of a pair."""

    @classmethod
    def of(cls, name: str, like: "Origin | None" = None) -> "Origin":
        """Return the origin that a new model records for the encoder of this name.

        If it is to take the place of a model's encoder, it is run ``like`` that one.
        """
        name, names_of_halves = _full_names(name)
        if like and like.name == name:
            return like
        if names_of_halves:
            likes = like.halves if like and like.halves else (None, None)
            return cls(name, halves=tuple(map(cls.of, names_of_halves, likes)))
        if is_service(name):
            return cls(name)
        origin = cls._of_files(name)
        if like and not like.halves and not is_service(like.name):
            origin = like._replace(name=name, revision=origin.revision)
        if options := _without_options(name)[1]:
            if origin.preprocessing is None:
                raise SumfitError(
                    f"The encoder {quoted(name)} takes no settings. Only a ViT or DINOv2 does, in "
                    "a model that began with them. Leave out the ? and what follows."
                )
            origin = origin._replace(preprocessing=origin.preprocessing.overridden(options))
        return origin

    @classmethod
    def _of_files(cls, name: str) -> Self:
        """Return the origin of one model on the hub or in a folder, as its files describe it."""
        folder, bare_name = cls(name).folder(), _without_options(name)[0]
        card = folder / "README.md"
        # The E5 family names its prompt only in prose, and a copy may have another name.
        is_e5 = re.search(r"(^|[-_])e5([-_]|$)", Path(name).name.lower()) or (
            card.is_file() and b'start with "query: "' in card.read_bytes()
        )
        is_adapted = (folder / RECORD_FILE).is_file()  # then its settings state the prompt
        return cls(
            name,
            revision=None if Path(bare_name).is_dir() else folder.name,
            prompt=E5_PROMPT if is_e5 and not is_adapted else "",
            plain=has_only_onnx_weights(folder),
            is_fine=False if name in PINNED else None,
            preprocessing=Preprocessing.in_folder(folder),
        )

    @property
    def is_joined(self) -> bool:
        """Whether it is a pair that is named ``a+b``, and has no folder of its own."""
        return self.name == "+".join(half.name for half in self.halves)

    @property
    def addresses(self) -> list[str]:
        """The addresses of the services that running it would call."""
        names = (origin.name for origin in self.halves or [self])
        return [address_and_model(name)[0] for name in names if is_service(name)]

    def folder(self) -> Path:
        """Return the folder that holds the encoder's files, and download them if need be."""
        name = _without_options(self.name)[0]
        folder = Path(name)
        if folder.is_absolute() and not folder.is_dir():
            raise SumfitError(
                f"There is no encoder at {name}. If its folder has moved, give that as the "
                "backbone (backbone=, --backbone)."
            )
        try:
            if not folder.is_dir():
                folder = download(name, self.revision, self.plain)
            if not weight_files(folder):
                raise FileNotFoundError("the folder has no weights")
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            remedy = (
                "Name a model on huggingface.co, whose first use needs the network, or give a "
                "folder that holds a copy as the backbone."
            )
            remedy = remedy if folder.is_dir() else f"Nor is it a folder. {remedy}"
            raise load_error(name, error, remedy) from error
        return folder

    def record(self) -> dict[str, Any]:
        """Return what a file keeps of it beside its name, ready for JSON."""
        if self.halves:  # whose names follow from the pair's
            return {"halves" if self.is_joined else "folders": [h.record() for h in self.halves]}
        given = {"revision": self.revision, "fine": self.is_fine, "pixels": self.preprocessing}
        record: dict[str, Any] = {key: value for key, value in given.items() if value}
        return record if self.plain else record | {"prompt": self.prompt}

    @classmethod
    def from_record(cls, name: Any, record: Any) -> "Origin":
        """Return the origin that a file records under this name, and check each value."""
        expect(type(name) is str and len(name.encode()) <= MAX_NAME_BYTES, "an encoder's name")
        if halves := record.get("halves") or record.get("folders"):
            names = name.split("+") if "halves" in record else _half_folders(name)
            expect(len(names) == len(halves) == 2, "two encoders in a pair")
            origin = cls(name, halves=tuple(map(cls.from_record, names, halves)))
            expect(not any(half.halves for half in origin.halves), "no pair in a pair")
            return origin
        revision, prompt = record.get("revision"), record.get("prompt", "")
        expect(revision is None or re.fullmatch("[0-9a-f]{40}", revision), "a revision")
        expect(prompt in ("", E5_PROMPT), "a prompt")
        pixels = Preprocessing.of(*record["pixels"]) if "pixels" in record else None
        plain, is_fine = "prompt" not in record, "fine" in record
        return cls(name, revision, prompt, plain, is_fine, pixels)


def _full_names(given: str) -> tuple[str, list[str]]:
    """Return a backbone's name with its folders' whole paths, and its halves' if it is a pair."""
    name, options = _without_options(given)
    halves: list[str] = []
    if Path(name).is_dir():
        name = str(Path(name).resolve())
        halves = _half_folders(name) if all(Path(h).is_dir() for h in _half_folders(name)) else []
        name += f"?{options}" * bool(options)
    elif "+" in given:
        sides = [_full_names(side.strip()) for side in given.split("+") if side.strip()]
        halves = [side for side, inner in sides if not inner]
        if (name := "+".join(halves)).count("+") != 1 or given.count("+") != 1:
            raise SumfitError(
                f"The backbone {quoted(given)} is no folder, nor two encoders with a + between "
                "them. Neither may be a pair itself, or have a + in its path."
            )
    else:
        name = given
        if is_service(name) or "#" in name:
            address_and_model(name)  # which checks it, before any message can show it
    if max(len(n.encode()) for n in (name, *halves)) > MAX_NAME_BYTES:
        raise SumfitError(
            f"The backbone's name {quoted(name)} is over {MAX_NAME_BYTES} bytes long. "
            "Move its folder to a shorter path."
        )
    return name, halves


def _without_options(name: str) -> tuple[str, str]:
    """Split a name from the settings at its end, such as ``?size=112``."""
    found = re.fullmatch(r"(.+)\?([^?/\\+]+)", name)
    return (found[1], found[2]) if found and not Path(name).is_dir() else (name, "")


def _half_folders(name: str) -> list[str]:
    return [str(Path(name, half)) for half in HALF_FOLDERS]


def load_error(name: str, cause: Exception, remedy: str) -> SumfitError:
    """Return the error for an encoder that cannot be loaded, with its cause on one short line."""
    reason = shorten(str(cause).partition("\n\n")[0], 400).rstrip(".") or type(cause).__name__
    return SumfitError(f"Cannot load the encoder {quoted(name)}: {reason}. {remedy}")
