"""Models that keep learning without keeping their data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sumfit.errors import BudgetError, ModelFileError, SumfitError

if TYPE_CHECKING:
    from sumfit.learners.classifier import Classifier
    from sumfit.learners.loading import load

__version__ = "0.1.0"
__all__ = ["BudgetError", "Classifier", "ModelFileError", "SumfitError", "load"]

# Imported on first use, so that the command line starts without scikit-learn.
_HOMES = {
    "Classifier": "learners.classifier",
    "load": "learners.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sumfit' has no attribute {name!r}")
    return getattr(import_module(f"sumfit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
