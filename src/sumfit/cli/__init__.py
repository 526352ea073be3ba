"""The command line: the table of commands, and running the one that is asked for.

A command is a function whose parameters Typer reads, and whose docstring is its help. To add one,
write it in a module of this folder, list it in ``COMMANDS``, and give it an example in ``help.py``.
Only the module of the command that runs is imported, so ``sumfit --help`` needs no NumPy. That
module imports at its top, except for what is slow to load and wanted by only some of its commands.
"""

import atexit
import gc
import io
import os
import sys
from importlib import import_module
from typing import Annotated

from typer import Exit, Option, Typer

from sumfit import __version__
from sumfit.cli.help import Command, Group
from sumfit.cli.options import with_shared_flags
from sumfit.display import note
from sumfit.errors import SumfitError

COMMANDS = {
    "Start with no labels": {
        "label": ("labelling", "Label rows in the browser, while a model learns."),
        "describe": ("changes", "Say in words what the classes are."),
        "discover": ("unlabelled", "Find groups of inputs that fit no class."),
    },
    "Learn and predict": {
        "learn": ("changes", "Learn labelled rows, creating the model if it is new."),
        "predict": ("predictions", "Label inputs."),
        "explain": ("predictions", "Show the words that carried an answer."),
        "merge": ("changes", "Add other models to a model, creating it if it is new."),
    },
    "See how good a model is": {
        "evaluate": ("predictions", "Measure accuracy on labelled rows."),
        "estimate": ("unlabelled", "Give the accuracy to expect on inputs that have no labels."),
        "calibrate": ("changes", "Tune confidence on held-out rows."),
        "history": ("management", "Show how the model did on each task, and what moved."),
        "info": ("management", "Show what a model has learned, and how it was made."),
    },
    "Revise a model": {
        "correct": ("changes", "Give an input, and inputs like it, the right label."),
        "labels": ("management", "List, rename, merge, retire and weigh labels."),
        "tasks": ("management", "List, roll back and weigh tasks."),
        "shrink": ("changes", "Lower the budget, as if it had always been that low."),
    },
    "Remove and protect data": {
        "erase": ("changes", "Remove every trace of some inputs, or rows by their IDs."),
        "forget": ("changes", "Unlearn labelled rows, as if they had never been seen."),
        "drop-ids": ("changes", "Remove the receipts of rows with IDs, and keep the rows."),
        "release": ("deployment", "Write a differentially private model."),
    },
    "Put models to work": {
        "serve": ("deployment", "Serve a store's streams over HTTP."),
        "copy": ("deployment", "Copy streams from one store to another, as for a backup."),
        "export": ("deployment", "Write an ONNX graph from embeddings to probabilities."),
    },
    "Predict numbers": {
        "pareto": ("pareto", "Fit a regression, or one model to tasks that conflict."),
    },
    "Prepare and compare": {
        "plan": ("studies", "Recommend a memory and a budget for your own data."),
        "adapt": ("studies", "Train an encoder on your rows, to use as --backbone."),
        "embed": ("studies", "Write embeddings once, to use in place of the data."),
        "stream": ("comparison", "Measure forgetting, task by task, for several methods."),
    },
}
"""By heading in the help, each command's module and summary. Under the command's name the module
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
        application(chosen)(arguments, prog_name="sumfit")
    except SumfitError as error:
        note(f"error: {error}")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        reason = error.strerror or error
        note(f"error: {place}{reason}. Check the path, its permissions and the disk.")
    except MemoryError:
        note("error: There is not enough memory. Give a smaller budget or width.")
    sys.exit(1)


def application(chosen: str | None) -> Typer:
    """Return a Typer application that can run the chosen command, and only lists the others."""
    app = Typer(
        cls=Group,
        no_args_is_help=True,
        rich_markup_mode=None,
        add_completion=False,
        pretty_exceptions_enable=False,  # they would print local variables, users' text among them
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for heading, commands in COMMANDS.items():
        for name, (module, summary) in commands.items():
            if name == chosen:
                _add_command(app, name, module, summary)
            else:
                app.command(name, help=summary, rich_help_panel=heading)(lambda: None)
    return app


def _add_command(app: Typer, name: str, module: str, summary: str) -> None:
    """Import a command, or a group of actions, and add it to the application."""
    command = getattr(import_module(f"sumfit.cli.{module}"), name.replace("-", "_"))
    if callable(command):
        app.command(name, cls=Command)(with_shared_flags(command))
        return
    group = Typer(name=name, cls=Group, help=summary, no_args_is_help=True)
    for action, function in command.items():
        group.command(action, cls=Command)(with_shared_flags(function))
    app.add_typer(group)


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
    """Models that keep learning without keeping their data. Every command has its own --help."""


def _with_default_action(arguments: list[str]) -> list[str]:
    """Return the arguments, with ``tasks MODEL`` read as ``tasks list MODEL``."""
    model = arguments[1] if len(arguments) > 1 and arguments[0] == "tasks" else ""
    if "#" in model or "://" in model or os.path.isfile(model):  # noqa: PTH113, which never raises
        return ["tasks", "list", *arguments[1:]]
    return arguments
