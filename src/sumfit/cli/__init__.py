"""The command line. Commands import what they need when they run, so that help is instant."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from sumfit import __version__
from sumfit.cli import (
    evaluating,
    inspecting,
    learning,
    pareto,
    predicting,
    revising,
    serving,
    studying,
)
from sumfit.cli.screen import complain
from sumfit.errors import SumfitError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they would print local variables, users' text among them
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for command in (
    learning.learn,
    predicting.predict,
    evaluating.evaluate,
    inspecting.info,
    learning.forget,
    learning.merge,
    learning.shrink,
    revising.correct,
    evaluating.calibrate,
    studying.embed,
    studying.stream,
    studying.plan,
    serving.serve,
    serving.export,
):
    app.command()(command)


app.add_typer(revising.labels, name="labels")
app.add_typer(pareto.app, name="pareto")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"sumfit {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Models that keep learning without keeping their data."""


def _model_after_action(arguments: list[str]) -> list[str]:
    """``labels MODEL [ACTION ...]`` reads like the other commands, so it is accepted too."""
    labels, model, *rest = arguments
    if not rest or rest[0].startswith("-"):
        rest.insert(0, "list")
    return [labels, rest[0], model, *rest[1:]]


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may be outside the locale
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["labels"] and len(arguments) > 1 and Path(arguments[1]).is_file():
        arguments = _model_after_action(arguments)
    try:
        app(arguments, prog_name="sumfit")
    except SumfitError as error:
        complain(str(error))
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        complain(f"{place}{error.strerror or error}. Check the path, its permissions and the disk.")
    except MemoryError:
        complain("There is not enough memory. Give a smaller budget or width.")
    sys.exit(1)
