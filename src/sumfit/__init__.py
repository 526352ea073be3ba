"""Models that keep learning without keeping their data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sumfit.errors import BudgetError, ModelFileError, NoStreamError, SumfitError

if TYPE_CHECKING:
    from sumfit.cluster.learning import learn_on_cluster
    from sumfit.core.pareto.losses import Huber, Logistic, Loss, Squared
    from sumfit.evaluation.streams import stream
    from sumfit.learners.classifier import Classifier
    from sumfit.learners.loading import load
    from sumfit.learners.papers import ACIL, RanPAC
    from sumfit.learners.pareto.estimators import ParetoClassifier, ParetoRegressor
    from sumfit.serving.store import Store

__version__ = "0.1.0"
__all__ = [
    "ACIL",
    "BudgetError",
    "Classifier",
    "Huber",
    "Logistic",
    "Loss",
    "ModelFileError",
    "NoStreamError",
    "ParetoClassifier",
    "ParetoRegressor",
    "RanPAC",
    "Squared",
    "Store",
    "SumfitError",
    "learn_on_cluster",
    "load",
    "stream",
]

# Imported on first use, so that the command line starts without scikit-learn.
_HOMES = {
    "Classifier": "learners.classifier",
    "load": "learners.loading",
    "learn_on_cluster": "cluster.learning",
    "Store": "serving.store",
    **dict.fromkeys(["ParetoClassifier", "ParetoRegressor"], "learners.pareto.estimators"),
    **dict.fromkeys(["Huber", "Logistic", "Loss", "Squared"], "core.pareto.losses"),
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
