"""Exports of unusual shapes. ``test_contract.py`` exports every form."""

import json

import numpy as np
import onnx
import pytest
from helpers import blobs

from sumfit import Classifier
from sumfit.hardware import onnx_session


def exported(path, X):
    onnx.checker.check_model(path, full_check=True)
    session = onnx_session(path, 1)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    return session.run(None, {"embeddings": X})[0], classes


@pytest.mark.filterwarnings("ignore:.*not erasure")
@pytest.mark.parametrize(
    ("model", "dim", "classes"),
    [
        (Classifier(width=70), 100, 2),
        (Classifier(width=200), 5000, 3),
        (Classifier(memory="compact"), 80, 2),
    ],
)
def test_the_graph_agrees_with_predict_proba(tmp_path, model, dim, classes):
    X, y = blobs(600, dim, classes, noise=dim**0.3)
    X = X.astype(np.float32)
    X[-1], X[-2, 0] = 0, 64

    def agrees():
        chances, labels = exported(
            model.export(tmp_path / "m.onnx") and tmp_path / "m.onnx", X[400:]
        )
        return labels == model.classes_.tolist() and np.allclose(
            chances, model.predict_proba(X[400:]), atol=2e-4
        )

    model.fit(X[:200], y[:200])
    assert agrees()
    model.set_prior({"c0": 3, "c1": 1}).calibrate(X[200:400], y[200:400])
    assert agrees()
    model.retire_label("c1")
    assert agrees()


def test_the_command_exports_a_multi_label_model(cli):
    X, y = blobs()
    model = Classifier(width=200).fit(X, [[label, "all"] for label in y]).save("m")
    cli("export", "m", "m.onnx")
    X = X.astype(np.float32)
    assert np.allclose(exported("m.onnx", X)[0], model.predict_proba(X), atol=1e-4)
