"""How commands open and change model files, for classifiers and Pareto models alike."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sumfit.cli.options import InputFlags
from sumfit.cli.screen import note, result
from sumfit.errors import SumfitError
from sumfit.plaintext import counted

if TYPE_CHECKING:
    from sumfit.model.model import Model
    from sumfit.model.shell import M, Outcome


def open_model(kind: "type[M]", path: Path, flags: InputFlags | None = None) -> "M":
    from sumfit.storage.places import Files

    data = Files().read(path)
    if data is None:
        raise SumfitError(f"There is no model {path}. Check the path, or make one with learn.")
    flags = flags or InputFlags()
    return kind.from_bytes(data, str(path), flags.device).with_backbone(flags.backbone)


def starting_model(
    path: Path,
    flags: InputFlags,
    method: str | None,
    like: Path | None = None,
    must_exist: bool = False,
    **asked: Any,
) -> "Model":
    """The classifier at ``path``, or else a new one, under the settings that were asked for.

    One that exists must suit ``like``, and a new one takes after it.
    """
    from sumfit.core.forms import Settings
    from sumfit.model.model import Model
    from sumfit.model.starting import without_rows

    if path.exists() or must_exist:
        model = open_model(Model, path, flags)
        if like:
            model.check_addable(open_model(Model, like), "use --like for")
    elif like:
        model = without_rows(open_model(Model, like, flags))
    else:
        settings = Settings.of().overridden(method, **asked)
        return Model(settings=settings, backbone=flags.backbone, device=flags.device)
    return model.with_settings(model.settings.overridden(method, **asked))


def save_outcome(path: Path, work: "Callable[[], Outcome[M]]") -> "Outcome[M]":
    """Do the work and save its model, with other writers kept out from start to end.

    The outcome gains the fact ``bytes``, and its notes are printed.
    """
    from sumfit.storage.places import Files

    def change() -> "tuple[bytes, Outcome[M]]":
        outcome = work()
        data = outcome.model.to_bytes()
        return data, replace(outcome, facts=outcome.facts | {"bytes": len(data)})

    files = Files(lambda: note(f"Waiting for another process to finish with {path} ..."))
    outcome = files.edit(path, change)
    for remark in outcome.notes:
        note(remark)
    return outcome


def merge_files(
    kind: "type[M]", path: Path, shards: list[Path], merge: "Callable[[M, M], Outcome[M]]"
) -> "Outcome[M]":
    """Merge shards into the model at ``path``, which the first becomes if there is none."""
    from sumfit.data.opening import check_distinct
    from sumfit.model.shell import Outcome

    def work() -> "Outcome[M]":
        first, *others = [path, *shards] if path.exists() else shards
        model = open_model(kind, first)
        notes: list[Any] = []
        for shard in others:
            other = open_model(kind, shard)
            try:
                merged = merge(model, other)
            except SumfitError as error:
                raise SumfitError(f"{first} and {shard}: {error}") from None
            model, notes = merged.model, [*notes, *(f"{shard}: {text}" for text in merged.notes)]
        return Outcome(model, {"merged": len(shards)}, notes)

    check_distinct([path, *shards])
    return save_outcome(path, work)


def change_model(
    path: Path, operation: "Callable[[Model], Outcome[Model]]", flags: InputFlags | None = None
) -> "Outcome[Model]":
    from sumfit.model.model import Model

    return save_outcome(path, lambda: operation(open_model(Model, path, flags)))


def report_change(path: Path, outcome: "Outcome[Model]", as_json: bool, done: str) -> None:
    from sumfit.core.budget import format_size
    from sumfit.model.facts import outline

    facts = outcome.facts | outline(outcome.model)
    tasks = "" if outcome.model.learned.is_plain else f" and {counted(len(facts['tasks']), 'task')}"
    result(
        facts,
        as_json,
        f"{done}. {path} now has {counted(facts['rows'], 'row')} in "
        f"{counted(len(facts['classes']), 'class')}{tasks}, at width {facts['width']:,}, "
        f"in {format_size(facts['bytes'])}.",
    )
