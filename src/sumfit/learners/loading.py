"""Opening a saved model as the estimator that wrote it."""

from dataclasses import replace
from typing import Any

from sumfit.backbones.encoder import BackboneSpec
from sumfit.core.budget import DEFAULT_BUDGET
from sumfit.learners.classifier import Classifier
from sumfit.learners.estimator import StreamEstimator
from sumfit.learners.learning import with_backbone
from sumfit.learners.model import Model
from sumfit.storage.files import PathLike, read


def load(path: PathLike, backbone: BackboneSpec | None = None, device: str | None = None) -> Any:
    """Open a model file.

    ``backbone`` is needed only if the model's was a function, or a folder that has since moved.
    """
    model = replace(Model.from_state(read(path), str(path)), device=device)
    return estimator_of(with_backbone(model, backbone))


def estimator_of(model: Model) -> StreamEstimator:
    settings, encoder = model.settings, model.encoder
    backbone = (encoder.function if encoder.kind == "any" else encoder.name) if encoder else None
    estimator = Classifier(
        backbone,
        settings.budget or DEFAULT_BUDGET,
        settings.width,
        settings.method,
        settings.seed,
        model.device,
    )
    estimator.model_ = model
    return estimator
