"""Opening a saved model as the estimator that wrote it."""

from dataclasses import asdict, replace
from typing import Any

from sumfit.backbones.encoder import BackboneSpec
from sumfit.learners.classifier import Classifier
from sumfit.learners.estimator import StreamEstimator
from sumfit.learners.learning import with_backbone
from sumfit.learners.model import Model
from sumfit.learners.papers import ABLATIONS, ACIL, RanPAC
from sumfit.learners.settings import Settings
from sumfit.storage.files import PathLike, read


def load(path: PathLike, backbone: BackboneSpec | None = None, device: str | None = None) -> Any:
    """Open a model file.

    ``backbone`` is needed only if the model's was a function, or a folder that has since moved.
    """
    model = replace(Model.from_state(read(path), str(path)), device=device)
    return estimator_of(with_backbone(model, backbone))


def estimator_of(model: Model) -> StreamEstimator:
    estimator = estimator_for(model.settings).set_params(device=model.device)
    if encoder := model.encoder:
        estimator.backbone = encoder.function if encoder.kind == "any" else encoder.name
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
