"""The accelerator's code, on torch's CPU device and on CUDA where there is one."""

import pickle
from functools import partial

import numpy as np
import pytest
from helpers import blobs, saved

import sumfit
from sumfit import Classifier, SumfitError
from sumfit.model.answers import readout_of

torch = pytest.importorskip("torch", reason="needs the torch extra")
devices = pytest.mark.parametrize("device", ["cpu:0", *["cuda"] * torch.cuda.is_available()])


@devices
@pytest.mark.parametrize("dim", [70, 500])
@pytest.mark.parametrize("memory", ["exact", "wide"])
def test_a_device_gives_the_same_file_and_answers(device, dim, memory, tmp_path):
    make = partial(Classifier, budget="64KiB", memory=memory)
    X, y = blobs(1500, dim, noise=3)
    X[0] = 1e3 * (np.arange(dim) == 3)  # the largest entry that a row can have
    host, there = (make(device=d) for d in (None, device))
    for model in (host, there):
        model.partial_fit(X[:300], y[:300]).partial_fit(X[300:301], y[300:301]).predict(X[:1])
        model.forget(X[100:250], y[100:250]).merge(make().fit(X[301:], y[301:]))
    if memory == "wide":
        factor = next(iter(readout_of(there.model_).tried.values())).cholesky.root
        assert factor.device.type == torch.device(device).type
    assert saved(there) == saved(host) == saved(pickle.loads(pickle.dumps(there)))
    assert saved(make().merge(there)) == saved(host)
    host.save(tmp_path / "m")
    assert np.allclose(
        sumfit.load(tmp_path / "m", device=device).predict_proba(X),
        host.predict_proba(X),
        atol=1e-4,
    )
    assert saved(there.set_params(device=None).partial_fit(X, y)) == saved(host.partial_fit(X, y))


@devices
def test_the_default_text_encoder_runs_on_a_device_as_the_same_encoder(device):
    model = Classifier(width=400, device=device).fit(["I lost my card"], ["card"])
    model.merge(Classifier(width=400).fit(["Where is my parcel?"], ["parcel"]))
    assert model.predict(["my card is gone"]) == ["card"]


def test_an_unknown_device_is_refused():
    with pytest.raises(SumfitError, match="device 'banana'"):
        Classifier(width=80, device="banana").fit(*blobs())


def test_a_device_without_exact_arithmetic_leaves_that_to_the_cpu(monkeypatch):
    monkeypatch.setattr("sumfit.linalg.gram.check_device", lambda device: None)  # no Mac here
    X, y = blobs()
    assert saved(Classifier(device="mps").fit(X, y)) == saved(Classifier().fit(X, y))
