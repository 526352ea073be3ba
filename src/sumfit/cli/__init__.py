"""The command line: the table of commands, their help, and running the one that is asked for.

A command is a function whose parameters Typer reads, and whose docstring is its help. To add one,
write it in a module of this folder, list it in ``COMMANDS``, and give it one of the ``EXAMPLES``.
Only the module of the command that runs is imported, so ``sumfit --help`` needs no NumPy. That
module imports at its top, except for what is slow to load and wanted by only some of its commands.
"""

import atexit
import gc
import io
import os
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated, Any

from typer import Exit, Option, Typer
from typer.core import TyperCommand, TyperGroup

from sumfit import __version__
from sumfit.cli.options import with_shared_flags
from sumfit.display import note
from sumfit.errors import SumfitError

COMMANDS = {
    "Start with no labels": {
        "label": ("labelling", "Label rows in the browser, while a model learns."),
        "describe": ("changes", "Say in words what the classes are."),
        "discover": ("predictions", "Find groups of inputs that fit no class."),
    },
    "Learn and predict": {
        "learn": ("changes", "Learn labelled rows, creating the model if it is new."),
        "predict": ("predictions", "Label inputs."),
        "explain": ("predictions", "Show the words that carried an answer."),
        "merge": ("changes", "Add other models to a model, creating it if it is new."),
    },
    "See how good a model is": {
        "evaluate": ("predictions", "Measure accuracy on labelled rows."),
        "estimate": ("predictions", "Give the accuracy to expect on inputs that have no labels."),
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
        "stream": ("studies", "Measure forgetting, task by task, for several methods."),
    },
}
"""By heading in the help, each command's module and summary. Under the command's name the module
has its function or, for a group such as ``labels``, a dict of its actions' functions."""

EXAMPLES = """
sumfit label topics.sumfit inbox.csv
sumfit describe topics.sumfit delivery billing="charges and invoices"
sumfit discover topics.sumfit inbox.csv
sumfit learn tickets.sumfit january.csv
sumfit merge tickets.sumfit north.sumfit south.sumfit
sumfit predict tickets.sumfit "where is my parcel?"
sumfit predict tickets.sumfit --input inbox.csv --output answers.csv
sumfit explain tickets.sumfit "I was charged twice"
sumfit evaluate tickets.sumfit held_out.csv --suspects
sumfit estimate tickets.sumfit inbox.csv
sumfit calibrate tickets.sumfit held_out.csv
sumfit info tickets.sumfit
sumfit history tickets.sumfit --plot history.png
sumfit correct tickets.sumfit "I want my money back" refund
sumfit labels list tickets.sumfit
sumfit labels rename tickets.sumfit app_bug bug
sumfit labels merge tickets.sumfit refund billing --into money
sumfit labels retire tickets.sumfit cancel_plan
sumfit labels prior tickets.sumfit refund=5
sumfit tasks list tickets.sumfit
sumfit tasks remove tickets.sumfit 2026-01
sumfit tasks prefer tickets.sumfit 2026-01=1 2026-02=3
sumfit tasks set tickets.sumfit --keep 6 --half-life 2
sumfit shrink tickets.sumfit --budget 1MiB
sumfit erase tickets.sumfit --id T-1042
sumfit erase tickets.sumfit "I am Jo, please call me"
sumfit forget tickets.sumfit mislabelled.csv
sumfit drop-ids tickets.sumfit
sumfit release tickets.sumfit private.sumfit --epsilon 1 --classes billing,delivery
sumfit serve models --port 8000
sumfit copy postgresql://db/models backup --overwrite
sumfit export tickets.sumfit tickets.onnx
sumfit pareto learn prices.sumfit north.csv south.csv --target price
sumfit pareto predict prices.sumfit new.csv
sumfit pareto evaluate prices.sumfit held_out.csv
sumfit pareto info prices.sumfit
sumfit pareto prefer prices.sumfit north=1 south=3
sumfit pareto front prices.sumfit --plot front.png
sumfit pareto minimax prices.sumfit --apply
sumfit pareto cap prices.sumfit north south=0.1
sumfit pareto remove prices.sumfit south
sumfit pareto merge prices.sumfit north.sumfit south.sumfit
sumfit pareto study --plot study.png
sumfit plan train.csv --budget 1MiB,16MiB
sumfit adapt encoder train.csv
sumfit embed photos -o photos.npz
sumfit stream train.csv test.csv --method exact,ranpac,joint --budget 4MiB
""".strip().splitlines()
"""Every command has at least one. The tests parse them all."""

FLAG_GROUPS = {
    "Which columns to read (found by themselves, and then remembered)": (
        "--text subject --text body --label queue",
        "--label --label-separator --labels-as-typed --text --image --features --number "
        "--category --date --ignore --embeddings",
    ),
    "Keeping in step with a file that changes": (
        "--id ticket --mirror",
        "--id --mirror --only-new --dry-run",
    ),
    "Tasks, which can be weighed or rolled back": (
        "--time-column created --period month --keep 12",
        "--task --task-column --time-column --period --keep --half-life",
    ),
    "The model's size and form": (
        "--memory compact --budget 1MiB",
        "--budget --method --width --gamma --seed",
    ),
    "The encoder": (
        "--backbone sentence-transformers/all-MiniLM-L6-v2",
        "--backbone --device",
    ),
    "Learning in shards": ("--like main.sumfit", "--like --cluster"),
    "If a file is misread": (
        "--delimiter ';' --decimal ','",
        "--encoding --delimiter --decimal --header --sheet --no-quoting",
    ),
}
"""By heading, an example and the flags. A command with only one of those lists it as its own."""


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


class Command(TyperCommand):
    """A command that groups its flags in the help, and refuses one that is repeated."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Raise if a flag of one value is given twice, where Typer would keep the last."""
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for flag in given:
            if given.count(flag) > 1 and not (flag.multiple or getattr(flag, "is_flag", False)):
                ctx.fail(f"{flag.opts[0]} is given twice, and takes one value. Give it once.")
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Return what follows the command's name in its line of usage."""
        return [*(argument.metavar for argument in self._of_type("argument")), "[FLAGS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the examples, the arguments, the command's own flags, and each group of flags."""
        _write_section(formatter, "For example", [], _examples_of(ctx.command_path))
        arguments = [(a.metavar, a.help) for a in self._of_type("argument") if a.help]
        _write_section(formatter, "Arguments", arguments)
        flags = [flag for flag in self._of_type("option") if not flag.hidden]
        own = {flag.opts[0]: flag.get_help_record(ctx) for flag in flags}
        spellings, sections = {name for flag in flags for name in flag.opts}, []
        for heading, (example, names) in FLAG_GROUPS.items():
            if len(found := [name for name in names.split() if name in own]) > 1:
                applies = all(word in spellings for word in example.split() if word[:2] == "--")
                rows = [own.pop(name) for name in found]
                sections.append((heading, rows, [f"For example: {example}"] if applies else []))
        for section in [("Flags", [*own.values()], []), *sections]:
            _write_section(formatter, *section)

    def _of_type(self, name: str) -> list[Any]:
        """Return the parameters that are an "argument", or those that are an "option"."""
        return [parameter for parameter in self.params if parameter.param_type_name == name]


class Group(TyperGroup):
    """Commands that the help lists under headings, each with an example."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Write each heading's commands, and the example of its first."""
        by_heading: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            heading = getattr(command, "rich_help_panel", None) or "Actions"
            by_heading.setdefault(heading, []).append((name, command.help or ""))
        for heading, rows in by_heading.items():
            example = _examples_of(f"{ctx.command_path} {rows[0][0]}")[0]
            _write_section(formatter, heading, rows, [f"For example: {example}"])


def _examples_of(command: str) -> list[str]:
    return [example for example in EXAMPLES if example.startswith(f"{command} ")]


def _write_section(
    formatter: Any, heading: str, rows: list[tuple[str, str]], lines: Iterable[str] = ()
) -> None:
    """Write a heading, a table of two columns, and lines that stay whole so as to be copied."""
    if rows or lines:
        with formatter.section(heading):
            if rows:
                formatter.write_dl(rows)
            formatter.write("".join(f"  {line}\n" for line in lines))
