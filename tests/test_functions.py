"""Users' own functions as backbones, and telling them apart."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
from helpers import reloaded

import sumfit
from sumfit import Classifier, ParetoRegressor, SumfitError


def letters(texts):
    return np.array([np.bincount(list(str(text).encode()), minlength=256) for text in texts])


class Mixer:
    def __init__(self, seed):
        self.weights = np.random.default_rng(seed).normal(size=(256, 70))

    def encode(self, texts):
        return letters(texts) @ self.weights

    __call__ = encode


def closure(seed):
    mixer = Mixer(seed)
    return lambda texts: mixer.encode(texts)


MAKERS = {
    "bound method": lambda seed: Mixer(seed).encode,
    "callable object": Mixer,
    "closure": closure,
    "partial": lambda seed: partial(Mixer.encode, Mixer(seed)),
}
INPUTS = {
    "texts": ["aa", "zz"],
    "arrays": np.array([[1.0, 1], [27, 9]]),
    "lists": [[1.0, 1], [27, 9]],
    "others": [{"id": 1}, {"id": 27}],
}


def test_a_function_as_backbone(tmp_path):
    Classifier(letters, width=300).fit(["aaa", "zzz"], ["a", "z"]).save(tmp_path / "m")
    assert sumfit.load(tmp_path / "m", backbone=letters).predict(["zz"]) == ["z"]
    with pytest.raises(SumfitError, match="backbone=that_function"):
        sumfit.load(tmp_path / "m").predict(["zz"])
    with pytest.raises(SumfitError, match="one row of numbers for each"):
        Classifier(len).fit(["a"], ["a"])


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("learner", [Classifier, ParetoRegressor])
def test_functions_of_one_name_merge_only_if_they_are_one_encoder(learner, maker, inputs):
    X = INPUTS[inputs]
    mine, twin, other = (
        learner(backbone=MAKERS[maker](seed)).fit(X, y)
        for seed, y in [(0, [0, 1]), (0, [2, 3]), (1, [2, 3])]
    )
    with pytest.raises(SumfitError, match=r"different encoders: .* and another"):
        mine.merge(other)
    assert len(deepcopy(mine).merge(twin).predict(X)) == 2


@pytest.mark.parametrize("inputs", ["texts", "arrays", "lists"])
def test_a_file_tells_its_function_from_another_of_the_same_name(tmp_path, inputs):
    X = INPUTS[inputs]
    mine = Classifier(Mixer(0).encode, width=99).fit(X, [0, 1]).save(tmp_path / "m")
    other = Classifier(Mixer(1).encode, width=99).fit(X, [2, 3])
    with pytest.raises(SumfitError, match="different encoders"):
        reloaded(mine).merge(reloaded(other))
    with pytest.raises(SumfitError, match="encode, not another encode"):
        sumfit.load(tmp_path / "m", backbone=Mixer(1).encode)
    rounded = Mixer(0)
    rounded.weights = rounded.weights.astype(np.float16)
    assert sumfit.load(tmp_path / "m", backbone=rounded.encode).score(X, [0, 1]) == 1


def test_a_function_that_is_random_or_fails_on_other_input_still_opens(tmp_path):
    def noisy(texts):
        return letters(texts) + np.random.default_rng().normal(size=(len(texts), 256)) / 9

    def picky(texts):
        return letters([{"a": "aaa", "z": "zzz"}[text] for text in texts])

    for function in (noisy, picky):
        Classifier(function, width=300).fit(["a", "z"], [0, 1]).save(tmp_path / "m")
        assert sumfit.load(tmp_path / "m", backbone=function).predict_proba(["z"]).shape == (1, 2)
