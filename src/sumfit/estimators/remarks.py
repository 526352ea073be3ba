"""An operation's notes as Python warnings."""

import sys
import warnings
from collections.abc import Sequence
from itertools import takewhile
from traceback import walk_stack

from sumfit.model.shell import M, Outcome


def warn_of(outcome: Outcome[M]) -> Outcome[M]:
    """Call it before the outcome takes effect, since warnings may be set to raise."""
    warn(outcome.notes)
    return outcome


def warn(notes: Sequence[str]) -> None:
    for note in notes:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
        ours = takewhile(lambda module: module.startswith("sumfit."), modules)
        warnings.warn(note, stacklevel=1 + len(list(ours)))  # so that it names the user's line
