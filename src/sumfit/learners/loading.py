"""Opening a saved model as the estimator that wrote it."""

from dataclasses import asdict, replace
from typing import Any

from sumfit.backbones.encoder import BackboneSpec, Encoder
from sumfit.core.pareto.losses import Loss
from sumfit.learners.classifier import Classifier
from sumfit.learners.estimator import StreamEstimator
from sumfit.learners.learning import with_backbone
from sumfit.learners.model import Model
from sumfit.learners.papers import ABLATIONS, ACIL, RanPAC
from sumfit.learners.pareto.estimators import ParetoClassifier, ParetoRegressor
from sumfit.learners.pareto.model import ParetoModel
from sumfit.learners.settings import Settings
from sumfit.storage.files import PathLike, read


def load(
    path: PathLike,
    backbone: BackboneSpec | None = None,
    device: str | None = None,
    basis: Any = None,
    loss: Loss | None = None,
) -> Any:
    """Open a model file.

    A file holds no code, so pass again a ``backbone`` that was a function (or a folder that has
    since moved), and a Pareto model's own ``loss`` or unusual ``basis``.
    """
    state = read(path)
    if state.fields.get("learner") != "pareto":
        model = replace(Model.from_state(state, str(path)), device=device)
        return estimator_of(with_backbone(model, backbone))
    pareto = ParetoModel.from_state(state, str(path))
    settings: dict[str, Any] = pareto.settings.record() | ({"loss": loss} if loss else {})
    kind = ParetoClassifier if settings.pop("classifies") else ParetoRegressor
    space = pareto.space
    fixed = space.basis.given(basis) if space.basis.name else None
    estimator = kind(fixed, backbone=backbone or _spec(space.encoder), device=device, **settings)
    estimator.model_ = estimator._adopted(pareto)
    return estimator


def _spec(encoder: Encoder | None) -> BackboneSpec | None:
    if encoder is None:
        return None
    return encoder.function if encoder.kind == "any" else encoder.name


def estimator_of(model: Model) -> StreamEstimator:
    estimator = estimator_for(model.settings)
    estimator.set_params(device=model.device, backbone=_spec(model.encoder))
    estimator.model_ = model
    return estimator


def estimator_for(settings: Settings) -> StreamEstimator:
    """An estimator that has learned nothing yet."""
    given = {name: value for name, value in asdict(settings).items() if value is not None}
    method = given.pop("method")
    for ablation, name in ABLATIONS.items():
        if name == method:
            return RanPAC(ablation=ablation, **given)
    return ACIL(**given) if method == "acil" else Classifier(memory=method, **given)
