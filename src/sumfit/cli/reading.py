"""The flags that say how to read data, declared once for every command that reads any."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from functools import wraps
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from sumfit.cli import options
from sumfit.cli.screen import note, tracked
from sumfit.errors import SumfitError, quoted

if TYPE_CHECKING:
    from sumfit.core.summary import State
    from sumfit.data.source import Reading, Source
    from sumfit.learners.examples import Examples
    from sumfit.learners.model import Model


@dataclass(frozen=True)
class FileFlags:
    encoding: options.Encoding = None
    delimiter: options.Delimiter = None
    decimal: options.Decimal = None
    sheet: options.Sheet = None
    no_quoting: options.NoQuoting = False

    def reading(self, **more: Any) -> "Reading":
        from sumfit.data.source import Reading

        return Reading(
            **{flag.name: getattr(self, flag.name) for flag in fields(FileFlags)}, **more
        )


@dataclass(frozen=True)
class InputFlags(FileFlags):
    text: options.Text = None
    image: options.Image = None
    features: options.Features = None

    def columns(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """The columns that the flags name, and for other roles those recorded."""
        spelled = {name.casefold(): name for name in recorded.get("features", [])}
        features = [spelled.get(name.casefold(), name) for name in names_in(self.features)]
        inputs = {"text": self.text, "image": self.image, "features": features}
        inputs = {role: name for role, name in inputs.items() if name}
        if len(inputs) > 1:
            raise SumfitError("Give only one of --text, --image and --features.")
        own = {role: recorded[role] for role in ("text", "image", "features") if role in recorded}
        label = getattr(self, "label", None) or recorded.get("label")
        return (inputs or own) | ({"label": label} if label else {})

    def for_classifier(
        self,
        model: "Model | None",
        split: str = "train",
        labelled: bool = True,
        task: str | None = None,
    ) -> "Reading":
        recorded = model.columns if model else {}
        columns = self.columns(recorded) | ({"task": task} if task else {})
        separator = getattr(self, "separator", None) or recorded.get("separator")
        return self.reading(columns=columns, labelled=labelled, split=split, separator=separator)


@dataclass(frozen=True)
class DataFlags(InputFlags):
    label: options.Label = None
    separator: options.Separator = None
    labels_as_typed: options.AsTyped = False


def names_in(given: str | None) -> list[str]:
    return [name.strip() for name in given.split(",")] if given else []


def weights_in(given: list[str]) -> dict[str, float]:
    pairs = {}
    for text in given:
        name, _, number = text.rpartition("=")
        try:
            pairs[name] = float(number if name and name not in pairs else "")
        except ValueError:
            raise SumfitError(
                f"Cannot read {quoted(text)}. Give each name once, as red=0.5."
            ) from None
    return pairs


def typed_inputs(model: "Model", inputs: list[str]) -> "Examples":
    from sumfit.learners.examples import Examples

    kind = "image" if model.reads == "image" else "text"
    for text in inputs:
        if not text.strip() or (kind == "image" and Path(text).is_dir()):
            raise SumfitError(f"{quoted(text)} is blank or a folder. For a folder, give --input.")
    for text in inputs if kind == "text" else []:
        if text == "-" or (re.fullmatch(r".{1,60}\.\w{3,7}", text) and Path(text).is_file()):
            raise SumfitError(f"{text} looks like a file. To read its rows, give --input {text}.")
    return Examples(kind, inputs, source="argument", numbers=range(1, len(inputs) + 1))


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of a command's ``flags`` dataclass as options of the command."""
    parameters = dict(inspect.signature(command).parameters)
    group = parameters.pop("flags").annotation
    own = sorted(
        inspect.signature(group).parameters.values(), key=lambda p: hasattr(FileFlags, p.name)
    )
    shown = [p.replace(kind=p.KEYWORD_ONLY) for p in [*parameters.values(), *own]]

    @wraps(command)
    def run(**arguments: Any) -> None:
        command(flags=group(**{p.name: arguments.pop(p.name) for p in own}), **arguments)

    run.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in shown}
    return run


class Data:
    """Sources that have been opened and checked in full, with their columns reported."""

    def __init__(
        self,
        paths: list[Path],
        reading: "Reading",
        known: tuple[Any, ...] = (),
        as_typed: bool = True,
    ) -> None:
        from sumfit.data.opening import open_source
        from sumfit.data.survey import survey

        check_distinct(paths)
        self.sources: list[Source] = []
        for path in paths:
            self.sources.append(open_source(path, reading))
            # Later files must have the columns that were found in the first.
            reading = replace(reading, columns={**reading.columns, **self.sources[-1].roles})
            for remark in self.sources[-1].notes:
                note(remark)
        found = survey(self.sources, known, as_typed, learning=reading.split == "train")
        self.rows, self.labels = found.rows, found.labels

    @classmethod
    def of(
        cls,
        paths: list[Path],
        flags: InputFlags,
        model: "Model | None",
        split: str = "train",
        labelled: bool = True,
        task: str | None = None,
    ) -> Self:
        """Data for a classifier, read by the flags and the columns that it recorded."""
        reading = flags.for_classifier(model, split, labelled, task)
        return cls(
            paths, reading, model.labels if model else (), getattr(flags, "labels_as_typed", False)
        )

    def parts(self, doing: str) -> Iterator["Examples"]:
        return tracked(chain(*self.sources), self.rows, doing)


def check_output(path: Path, suffixes: tuple[str, ...], overwrite: bool) -> None:
    if path.suffix.lower() not in suffixes:
        raise SumfitError(
            f"Cannot write that to {path}. Name a file ending in {' or '.join(suffixes)}."
        )
    if path.exists() and not overwrite:
        raise SumfitError(f"{path} exists. Name a new file, or pass --overwrite.")


def check_distinct(paths: list[Path]) -> None:
    resolved = [path.resolve() for path in paths]
    for path, place in zip(paths, resolved, strict=True):
        if resolved.count(place) > 1:
            raise SumfitError(
                f"{path} is named twice, so its rows would count twice. Name it once."
            )


def open_model(path: Path, device: str | None = None, backbone: str | None = None) -> "Model":
    from sumfit.learners.learning import with_backbone
    from sumfit.learners.model import Model

    return with_backbone(
        replace(Model.from_state(read_state(path), str(path)), device=device), backbone
    )


def read_state(path: Path) -> "State":
    from sumfit.storage.files import read

    if not path.exists():
        raise SumfitError(f"There is no model {path}. Check the path, or make one with learn.")
    return read(path)


def editing(path: Path) -> AbstractContextManager[None]:
    """Hold a model's lock, and say so if that takes waiting."""
    from sumfit.storage.files import locked

    return locked(path, lambda: note(f"Waiting for another process to finish with {path} ..."))
