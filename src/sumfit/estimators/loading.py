"""Opening a saved model as the estimator that wrote it."""

import errno
import os
from typing import Any

from sumfit.encoders.encoder import BackboneSpec
from sumfit.estimators.classifiers import classifier_for
from sumfit.estimators.pareto import ParetoClassifier, ParetoRegressor
from sumfit.model.model import Model
from sumfit.operations import AnyModel, any_model_from
from sumfit.pareto.bounds import Loss
from sumfit.storage.format import decode, version_of
from sumfit.storage.places import Files, PathLike


def load(
    path: PathLike,
    backbone: BackboneSpec | None = None,
    device: str | None = None,
    basis: Any = None,
    loss: Loss | None = None,
) -> Any:
    """Open a model file. It holds no code, so anything that was code must be passed again.

    Args:
        path: A file that ``save`` or a command wrote.
        backbone: The model's encoder, if that is a function, a service or a folder that has moved.
        device: Where torch does its work, such as ``"cuda"``.
        basis: A Pareto model's transformer, if it is not of a kind that a file can hold.
        loss: A Pareto model's own loss, if it is to learn more.

    Returns:
        An estimator of the class that saved it.
    """
    data = Files().read(path)
    if data is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
    model = any_model_from(decode(data, str(path)), str(path), device)
    estimator = estimator_for(model, basis, loss)
    return estimator._adopt(model.with_backbone(backbone), path, version_of(data))


def estimator_for(model: AnyModel, basis: Any = None, loss: Loss | None = None) -> Any:
    """Return a new estimator whose parameters are a model's settings."""
    if isinstance(model, Model):
        return classifier_for(model.settings, model.rules)
    given: dict[str, Any] = model.settings.record() | ({"loss": loss} if loss else {})
    given["basis"] = model.space.basis.with_transformer(basis) if given["basis"] else None
    return (ParetoClassifier if given.pop("classifies") else ParetoRegressor)(**given)
