"""Models that keep learning without keeping their data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sumfit.errors import BudgetError, ModelFileError, SumfitError

if TYPE_CHECKING:
    from sumfit.evaluation.streams import stream
    from sumfit.learners.classifier import Classifier
    from sumfit.learners.loading import load
    from sumfit.learners.papers import ACIL, RanPAC

__version__ = "0.1.0"
__all__ = [
    "ACIL",
    "BudgetError",
    "Classifier",
    "ModelFileError",
    "RanPAC",
    "SumfitError",
    "load",
    "stream",
]

# Imported on first use, so that the command line starts without scikit-learn.
_HOMES = {
    "Classifier": "learners.classifier",
    "load": "learners.loading",
    "ACIL": "learners.papers",
    "RanPAC": "learners.papers",
    "stream": "evaluation.streams",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sumfit' has no attribute {name!r}")
    return getattr(import_module(f"sumfit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
