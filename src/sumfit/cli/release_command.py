"""The command that makes a private model, and how a guarantee is put in words."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sumfit.cli import options
from sumfit.cli.model_files import located, open_model, save_outcome
from sumfit.cli.screen import result
from sumfit.display import counted
from sumfit.errors import SumfitError

if TYPE_CHECKING:
    from sumfit.model.model import Model
    from sumfit.model.shell import Outcome


def release(
    model: options.ModelPath,
    output: Annotated[str, Argument(metavar="NEW", help="The private model to write.")],
    epsilon: Annotated[float, Option(metavar="X", help="Lower is more private. 1 is strong.")],
    delta: Annotated[
        float, Option(metavar="X", help="Keep it under one over the number of people.")
    ] = 1e-5,
    classes: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="The labels, if they are public.  [default: chosen privately]"),
    ] = None,
    classes_file: Annotated[
        Path | None, Option(metavar="FILE", help="Or a text file with one on each line.")
    ] = None,
    rows_per_person: Annotated[
        int, Option(metavar="N", help="Protect anyone with up to this many rows.")
    ] = 1,
    width: Annotated[
        int | None,
        Option(metavar="N", help="Rows of the covariance to release.  [default: by the settings]"),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a differentially private model, and record its cost in MODEL."""
    from sumfit.data.opening import labels_in
    from sumfit.data.source import label_text
    from sumfit.model import releasing
    from sumfit.model.model import Model
    from sumfit.model.shell import Outcome
    from sumfit.model.spending import spent

    labels = list(map(label_text, options.names_in(classes)))
    labels += labels_in(classes_file) if classes_file else []
    public = labels if classes is not None or classes_file else None
    made: list[Model] = []

    def draw() -> "Outcome[Model]":
        source = open_model(Model, model)
        done, released = releasing.release(source, epsilon, delta, public, rows_per_person, width)
        made.append(released)
        return done

    def check_is_new() -> None:
        if located(output).exists():
            raise SumfitError(f"{located(output)} exists. Remove it first, or name another.")

    def hand_over() -> "Outcome[Model]":
        check_is_new()
        return Outcome(made[-1])

    check_is_new()
    located(output).place().edit(located(output).name, lambda: (None, None))  # so it is writable
    facts = save_outcome(model, draw).facts
    facts["bytes"] = save_outcome(output, hand_over).facts["bytes"]
    result(
        facts,
        as_json,
        f"Wrote {located(output)}, with {counted(len(facts['kept']), 'class')}, at "
        f"{guarantee(spent(made[-1].annex.spends) or {})}. "
        f"{located(model)} has now {spending(facts['privacy'])}.",
    )


def guarantee(figures: dict[str, Any]) -> str:
    rows = figures["rows_per_person"]
    whose = "any one row" if rows == 1 else f"anyone with up to {rows:,} rows"
    return f"epsilon {figures['epsilon']:.10g} and delta {figures['delta']:.10g} for {whose}"


def spending(privacy: dict[str, Any]) -> str:
    """Of a model that is not private itself."""
    return f"spent {guarantee(privacy)}, in {counted(len(privacy['releases']), 'release')}"


def protection(privacy: dict[str, Any]) -> str:
    """Of a private model."""
    if len(parts := privacy["releases"]) == 1:
        return guarantee(privacy)
    weakest = privacy | {key: max(part[key] for part in parts) for key in ("epsilon", "delta")}
    return (
        f"{len(parts):,} releases, each with at most {guarantee(weakest)}; for someone who is in "
        f"them all, epsilon {privacy['epsilon']:.10g} and delta {privacy['delta']:.10g}"
    )
