"""The commands that study a file of inputs with no labels: ``estimate`` and ``discover``."""

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from sumfit.cli.files import open_data, open_model, open_or_blank, with_progress
from sumfit.cli.management import estimate_in_words
from sumfit.cli.options import DataPaths, InputFlags, ModelPath
from sumfit.display import Report, counted
from sumfit.errors import quoted
from sumfit.model.model import Model
from sumfit.operations import estimating, labelling

SHOWN_CHARS = 96


def estimate(model: ModelPath, data: DataPaths, flags: InputFlags) -> Report:
    """Give the accuracy to expect on inputs that have no labels."""
    opened = open_model(Model, model, flags)
    rows = open_data(data, flags, opened, split="test", labelled=False)
    found = estimating.estimate(opened, with_progress(rows, "Predicting"))
    if found["why_not"]:
        return Report(found, f"There is no estimate, since {found['why_not']}.")
    words = estimate_in_words(f"these {counted(rows.rows, 'input')}", **found)
    return Report(found, f"The estimate is {words}.")


def discover(
    model: ModelPath,
    data: DataPaths,
    flags: InputFlags,
    top: Annotated[int, Option(metavar="N", min=1, help="The most groups to show.")] = 10,
) -> Report:
    """Find groups of inputs that fit no class."""
    opened = open_or_blank(model, flags)
    rows = open_data(data, flags, opened, split="test", labelled=False)
    found = labelling.discover(opened, with_progress(rows, "Reading"), top)
    none = "No group stands out: the inputs fit the classes, or are unlike each other."
    return Report(found, _group_lines(found["groups"]) if found["groups"] else none)


def _group_lines(groups: list[dict[str, Any]]) -> Iterator[str]:
    """Yield each group's size and present label, with its most typical members below."""
    for number, group in enumerate(groups, 1):
        label = group["taken_for"]
        taken_for = "" if label is None else f", now taken for {quoted(label)}"
        yield f"{number}. {counted(len(group['rows']), 'input')}{taken_for}"
        yield from (f"     {' '.join(text.split())[:SHOWN_CHARS]}" for text in group["examples"])
