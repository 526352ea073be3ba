"""Models that keep learning without keeping their data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sumfit.errors import (
    BudgetError,
    ModelFileError,
    NoStreamError,
    ServiceError,
    SumfitError,
    UnavailableError,
)

if TYPE_CHECKING:
    from sumfit.adapting import adapt
    from sumfit.cluster import learn_on_cluster
    from sumfit.estimators.classifiers import ACIL, Classifier, RanPAC
    from sumfit.estimators.loading import load
    from sumfit.estimators.pareto import ParetoClassifier, ParetoRegressor
    from sumfit.evaluation.comparison import stream
    from sumfit.pareto.bounds import Huber, Logistic, Loss, Squared
    from sumfit.store import Store

__version__ = "0.3.0"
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
    "ServiceError",
    "Squared",
    "Store",
    "SumfitError",
    "UnavailableError",
    "adapt",
    "learn_on_cluster",
    "load",
    "stream",
]

# Imported on first use, so that the command line starts without scikit-learn.
_HOMES = {
    **dict.fromkeys(["ACIL", "Classifier", "RanPAC"], "estimators.classifiers"),
    **dict.fromkeys(["ParetoClassifier", "ParetoRegressor"], "estimators.pareto"),
    **dict.fromkeys(["Huber", "Logistic", "Loss", "Squared"], "pareto.bounds"),
    "adapt": "adapting",
    "load": "estimators.loading",
    "learn_on_cluster": "cluster",
    "Store": "store",
    "stream": "evaluation.comparison",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sumfit' has no attribute {name!r}")
    return getattr(import_module(f"sumfit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
