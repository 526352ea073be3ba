"""How commands open and change model files, for classifiers and Pareto models alike."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sumfit.cli.options import InputFlags
from sumfit.cli.screen import note, result
from sumfit.display import counted
from sumfit.errors import SumfitError

if TYPE_CHECKING:
    from sumfit.model.model import Model
    from sumfit.model.shell import M, Outcome
    from sumfit.storage.addresses import Location


def located(path: str) -> "Location":
    """As a text, it is fit to show: an address loses its password."""
    from sumfit.storage.addresses import Location

    return Location.of(path)


def read_model(path: str) -> bytes:
    where = located(path)
    data = where.place().read(where.name)
    if data is None:
        raise SumfitError(f"There is no model {where}. Check the path, or make one with learn.")
    return data


def open_model(kind: "type[M]", path: str, flags: InputFlags | None = None) -> "M":
    flags = flags or InputFlags()
    model = kind.from_bytes(read_model(path), str(located(path)), flags.device)
    return model.with_backbone(flags.backbone)


def starting_model(
    path: str,
    flags: InputFlags,
    method: str | None,
    like: str | None = None,
    must_exist: bool = False,
    **asked: Any,
) -> "Model":
    """The classifier at ``path``, or else a new one, under the settings that were asked for.

    One that exists must suit ``like``, and a new one takes after it.
    """
    from sumfit.core.forms import Settings
    from sumfit.model.model import Model
    from sumfit.model.starting import without_rows

    if located(path).exists() or must_exist:
        model = open_model(Model, path, flags)
        if like:
            model.check_addable(open_model(Model, like), "use --like for")
    elif like:
        model = without_rows(open_model(Model, like, flags))
    else:
        settings = Settings.of().overridden(method, **asked)
        return Model(settings=settings, backbone=flags.backbone, device=flags.device)
    return model.with_settings(model.settings.overridden(method, **asked))


def save_outcome(path: str, work: "Callable[[], Outcome[M]]") -> "Outcome[M]":
    """Do the work and save its model, with other writers kept out from start to end.

    The outcome gains the fact ``bytes``, and its notes are printed.
    """

    def change() -> "tuple[bytes, Outcome[M]]":
        outcome = work()
        data = outcome.model.to_bytes()
        return data, replace(outcome, facts=outcome.facts | {"bytes": len(data)})

    where = located(path)
    place = where.place(lambda: note(f"Waiting for another process to finish with {where} ..."))
    outcome = place.edit(where.name, change)
    for remark in outcome.notes:
        note(remark)
    return outcome


def merge_files(
    kind: "type[M]", path: str, shards: list[str], merge: "Callable[[M, M], Outcome[M]]"
) -> "Outcome[M]":
    """Merge shards into the model at ``path``, which the first becomes if there is none."""
    from sumfit.data.opening import check_distinct
    from sumfit.model.shell import Outcome

    def work() -> "Outcome[M]":
        first, *others = [path, *shards] if located(path).exists() else shards
        model = open_model(kind, first)
        notes: list[Any] = []
        for shard in others:
            other = open_model(kind, shard)
            try:
                merged = merge(model, other)
            except SumfitError as error:
                raise SumfitError(f"{located(first)} and {located(shard)}: {error}") from None
            model, notes = (
                merged.model,
                [*notes, *(f"{located(shard)}: {text}" for text in merged.notes)],
            )
        return Outcome(model, {"merged": len(shards)}, notes)

    check_distinct(list(map(located, [path, *shards])))
    return save_outcome(path, work)


def change_model(
    path: str, operation: "Callable[[Model], Outcome[Model]]", flags: InputFlags | None = None
) -> "Outcome[Model]":
    from sumfit.model.model import Model

    return save_outcome(path, lambda: operation(open_model(Model, path, flags)))


def report_change(path: str, outcome: "Outcome[Model]", as_json: bool, done: str) -> None:
    from sumfit.core.budget import format_size
    from sumfit.model.facts import outline

    facts = outcome.facts | outline(outcome.model)
    tasks = "" if outcome.model.learned.is_plain else f" and {counted(len(facts['tasks']), 'task')}"
    about = "about " * outcome.model.is_private
    if count := facts.get("in_encoder"):
        done += f", but the encoder's weights still hold {counted(count, 'input')}"
    result(
        facts,
        as_json,
        f"{done}. {located(path)} now has {about}{counted(facts['rows'], 'row')} in "
        f"{counted(len(facts['classes']), 'class')}{tasks}, at width {facts['width']:,}, "
        f"in {format_size(facts['bytes'])}.",
    )
