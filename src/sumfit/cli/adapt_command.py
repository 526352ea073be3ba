"""The command that trains an encoder."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sumfit.cli import options
from sumfit.cli.options import DataFlags, with_flags
from sumfit.cli.screen import note, result, say
from sumfit.display import counted


@with_flags
def adapt(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="The new encoder's folder.")],
    data: Annotated[list[Path], Argument(metavar="DATA...", help="Labelled texts or images.")],
    flags: DataFlags,
    epochs: Annotated[
        int | None,
        Option(metavar="N", help="Passes over the rows.  [default: 3, or more for few rows]"),
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="Picks the rows that are held out.")] = 0,
    as_json: options.Json = False,
) -> None:
    """Train an encoder on your rows, for models to use as --backbone."""
    from sumfit.adaptation.adapting import adapt_encoder

    how: dict[str, Any] = {
        "backbone": flags.backbone,
        "epochs": epochs,
        "seed": seed,
        "device": flags.device,
    }
    report, notes = adapt_encoder(flags.dataset(data, None), folder, **how)
    for remark in notes:
        note(remark)
    result(report, as_json, outcome_of(report))
    if report["adapted"] and not as_json:
        say(f"Wrote the encoder. Start models with --backbone {folder}, and keep it unchanged.")
        rows = counted(report["rows"], "row")
        say(f"Its weights hold traces of {rows}, which forget and erase cannot reach.")


def outcome_of(report: dict[str, Any]) -> str:
    return (
        f"The {report['measure']} on {counted(report['held_out'], 'held-out row')} was "
        f"{report['before']:.1%} before training, and {report['after']:.1%} after."
    )
