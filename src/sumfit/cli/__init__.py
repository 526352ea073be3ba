"""The command line. Commands import what they need when they run, so that help is instant."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from sumfit import __version__
from sumfit.cli import (
    adapt_command,
    changes,
    deployment,
    pareto,
    predictions,
    release_command,
    reports,
    studies,
    task_commands,
    words,
)
from sumfit.cli.options import Commands
from sumfit.cli.screen import note
from sumfit.errors import SumfitError

app = Commands(
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, users' text among them
    context_settings={"help_option_names": ["-h", "--help"]},
)

for command in (
    changes.learn,
    predictions.predict,
    words.describe,
    words.explain,
    reports.evaluate,
    reports.info,
    task_commands.history,
    changes.forget,
    changes.erase,
    changes.merge,
    changes.shrink,
    changes.correct,
    changes.calibrate,
    adapt_command.adapt,
    studies.embed,
    studies.stream,
    studies.plan,
    release_command.release,
    deployment.serve,
    deployment.copy,
    deployment.export,
):
    app.command()(command)

app.add_typer(changes.labels, name="labels")
app.add_typer(task_commands.app, name="tasks")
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


def _names_a_model(argument: str) -> bool:
    return "#" in argument or "://" in argument or Path(argument).is_file()


def _model_after_action(arguments: list[str]) -> list[str]:
    """``labels MODEL [ACTION ...]`` reads like the other commands, so it is accepted too."""
    group, model, *rest = arguments
    if not rest or rest[0].startswith("-"):
        rest.insert(0, "list")
    return [group, rest[0], model, *rest[1:]]


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may be outside the locale
    arguments = sys.argv[1:] if arguments is None else arguments
    is_group = arguments[:1] in (["labels"], ["tasks"])
    if is_group and len(arguments) > 1 and _names_a_model(arguments[1]):
        arguments = _model_after_action(arguments)
    try:
        app(arguments, prog_name="sumfit")
    except SumfitError as error:
        note(f"error: {error}")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        reason = error.strerror or error
        note(f"error: {place}{reason}. Check the path, its permissions and the disk.")
    except MemoryError:
        note("error: There is not enough memory. Give a smaller budget or width.")
    sys.exit(1)
