"""The command line: the table of commands, and running the one that is asked for.

A command is a function whose parameters Typer reads, and whose docstring is its help. To add one,
write it in a module of this folder and list it in ``COMMANDS``. Only the module of the command that
runs is imported, so ``sumfit --help`` needs no NumPy. That module imports what it needs at its top,
except for what is slow to load and wanted by only some of its commands.
"""

import atexit
import gc
import io
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option, Typer
from typer.core import TyperCommand

from sumfit import __version__
from sumfit.cli.options import with_shared_flags
from sumfit.display import note
from sumfit.errors import SumfitError

COMMANDS = {
    "label": ("labelling", "Label rows in the browser, while a model learns from each answer."),
    "learn": ("changes", "Learn labelled rows, creating the model if it is new."),
    "predict": ("predictions", "Label inputs."),
    "describe": ("changes", "Say in words what classes are, creating the model if it is new."),
    "explain": ("predictions", "Show the words that carried an answer against the runner-up."),
    "evaluate": ("predictions", "Measure accuracy on labelled rows."),
    "estimate": ("unlabelled", "Give the accuracy to expect on inputs that have no labels."),
    "discover": ("unlabelled", "Find groups of inputs that fit no class."),
    "info": ("management", "Show what a model has learned, and how it was made."),
    "history": ("management", "Show how the model did on each task, and what moved."),
    "forget": ("changes", "Unlearn labelled rows, as if they had never been seen."),
    "erase": ("changes", "Remove every trace of some inputs, or the rows that have some IDs."),
    "drop-ids": ("changes", "Remove the receipts of rows with IDs, and keep the rows."),
    "merge": ("changes", "Add other models to a model, creating it if it is new."),
    "shrink": ("changes", "Lower the budget, as if it had always been that low."),
    "correct": ("changes", "Give an input, and inputs like it, the right label."),
    "calibrate": ("changes", "Tune confidence, precision, sets and abstention on held-out rows."),
    "adapt": ("studies", "Train an encoder on your rows, for models to use as --backbone."),
    "embed": ("studies", "Write embeddings once, to use in place of the data."),
    "stream": ("comparison", "Measure forgetting, task by task, for several methods."),
    "plan": ("studies", "Recommend a memory and a budget for your own data."),
    "release": (
        "deployment",
        "Write a differentially private model, and record its cost in MODEL.",
    ),
    "serve": ("deployment", "Serve a store's streams over HTTP."),
    "copy": ("deployment", "Copy streams from one store to another, as for a backup."),
    "export": ("deployment", "Write an ONNX graph from embeddings to probabilities."),
    "labels": ("management", "List and change labels."),
    "tasks": ("management", "List, remove and weigh tasks."),
    "pareto": ("pareto", "Fit tasks that conflict."),
}
"""Each command's module and summary, in the order of the help. Under the command's name the module
has its function or, for a group such as ``labels``, a dict of its actions' functions."""


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit. A refusal is printed as one line, with the exit status 1."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    gc.set_threshold(10_000)  # or looking for cycles takes a fifth of a short command,
    atexit.register(gc.freeze)  # first among the imports, and again on the way out
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may be outside the locale
    arguments = _with_default_action(sys.argv[1:] if arguments is None else arguments)
    chosen = next((word for word in arguments if not word.startswith("-")), None)
    try:
        _application(chosen)(arguments, prog_name="sumfit")
    except SumfitError as error:
        note(f"error: {error}")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        reason = error.strerror or error
        note(f"error: {place}{reason}. Check the path, its permissions and the disk.")
    except MemoryError:
        note("error: There is not enough memory. Give a smaller budget or width.")
    sys.exit(1)


def _application(chosen: str | None) -> Typer:
    """Return a Typer application that can run the chosen command, and only lists the others."""
    app = Typer(
        no_args_is_help=True,
        rich_markup_mode=None,
        add_completion=False,
        pretty_exceptions_enable=False,  # they would print local variables, users' text among them
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name, (module, summary) in COMMANDS.items():
        if name != chosen:
            app.command(name, help=summary)(lambda: None)
            continue
        command = getattr(import_module(f"sumfit.cli.{module}"), name.replace("-", "_"))
        if callable(command):
            app.command(name, cls=_StrictCommand)(with_shared_flags(command))
            continue
        group = Typer(name=name, help=summary, no_args_is_help=True)
        for action, function in command.items():
            group.command(action, cls=_StrictCommand)(with_shared_flags(function))
        app.add_typer(group)
    return app


class _StrictCommand(TyperCommand):
    """A command that refuses a repeated flag, of which Typer would silently keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse as usual, after checking that no flag of one value is given twice."""
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for flag in given:
            if given.count(flag) > 1 and not (flag.multiple or getattr(flag, "is_flag", False)):
                ctx.fail(f"{flag.opts[0]} is given twice, and takes one value. Give it once.")
        return super().parse_args(ctx, args)


def _exit_with_version(asked: bool) -> None:
    """Print the version and exit, if ``--version`` was given."""
    if asked:
        print(f"sumfit {__version__}")
        raise Exit


def _root(
    version: Annotated[
        bool, Option("--version", callback=_exit_with_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Models that keep learning without keeping their data."""


def _with_default_action(arguments: list[str]) -> list[str]:
    """Return the arguments, with ``tasks MODEL`` read as ``tasks list MODEL``."""
    model = arguments[1] if len(arguments) > 1 and arguments[0] == "tasks" else ""
    if "#" in model or "://" in model or Path(model).is_file():
        return ["tasks", "list", *arguments[1:]]
    return arguments
