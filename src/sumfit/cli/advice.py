"""What a person is told after learning: the accuracy to expect, and what to do next."""

import shlex
from collections.abc import Iterator
from contextlib import suppress

from sumfit.errors import SumfitError, listed
from sumfit.model import solving
from sumfit.model.model import Model
from sumfit.readouts import estimates_accuracy
from sumfit.storage import Location

SMALL_CLASS_ROWS = 5
"""Classes that have fewer rows than this are named."""
ROUGH_ESTIMATE_ROWS = 200
"""From fewer rows, an estimate's three standard errors can be over 10 points."""


def after_learning(path: str, model: Model) -> Iterator[str]:
    """Yield the accuracy to expect of a classifier that has just learned, and what to do next."""
    if len(model.classes) < 2:
        yield f"Next, give it rows of other classes: sumfit learn {_for_a_shell(path)} FILE"
        return
    yield _accuracy_to_expect(model)
    counts, few = zip(model.classes, model.class_counts, strict=True), SMALL_CLASS_ROWS
    if small := [label for label, rows in counts if rows < few]:
        yield f"More rows would help the classes that have under {few}: {listed(small, 4)}."
    yield from next_commands("sumfit", path, "--input FILE")


def next_commands(program: str, path: str, inputs: str) -> list[str]:
    """Return how to test a model and use it. ``inputs`` is how ``predict`` is given a file."""
    name = _for_a_shell(path)
    return [
        f"To test it on rows that it has not learned: {program} evaluate {name} FILE",
        f"To use it: {program} predict {name} {inputs}",
    ]


def _for_a_shell(path: str) -> str:
    """Return a model's path as one word of a command, less any database's password."""
    return shlex.quote(str(Location.of(path)))


def _accuracy_to_expect(model: Model) -> str:
    """Return a model's estimate in words. The model is saved by now, so this never raises."""
    found = None
    if estimates_accuracy(model.sums):  # which spares the other forms a solve
        with suppress(SumfitError):
            found = solving.estimate(model)
    if not found or found.accuracy is None:
        return "It cannot tell its own accuracy."
    if found.like_chance:
        return "So far it expects to do no better than always giving the commonest label."
    is_rough = model.rows < ROUGH_ESTIMATE_ROWS
    doubt = ", but from so few rows that is only a rough guess" if is_rough else ""
    return f"It expects to get about {min(found.accuracy, 0.99):.0%} of new rows right{doubt}."
