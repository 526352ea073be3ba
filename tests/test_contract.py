"""What every form of memory must do. A form in ``FORMS`` is tested here with no further step."""

import json
import pickle
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import onnx
import pytest
from helpers import blobs, random_batches, reloaded, saved
from sklearn.base import clone
from sklearn.utils.estimator_checks import estimator_checks_generator

import sumfit
from sumfit import SumfitError
from sumfit.core import forms
from sumfit.core.forms import Settings, methods
from sumfit.core.forms.beside import TextAndTable
from sumfit.core.forms.plain_columns import ColumnSums
from sumfit.core.forms.ranpac import ClassMeans
from sumfit.core.summary import BUDGET, Option
from sumfit.estimators.classifiers import classifier_for
from sumfit.hardware import onnx_session


def estimator(method, columns=None):
    width = 150 if "width" in methods()[method].options else None
    model = classifier_for(Settings.of(method, width=width))
    return model.set_params(columns=columns) if "columns" in model.get_params() else model


def form_of(method, dim):
    return type(estimator(method).fit(*blobs(100, dim)).model_.summary)


# A method and a number of columns that lead to each form.
CASES = {form_of(method, dim): (method, dim) for dim in (12, 80) for method in methods()}


@pytest.fixture(params=CASES, ids=lambda form: form.__name__)
def form(request):
    return request.param


@pytest.fixture
def new(form, rows):
    """A form that takes something from its first rows keeps the laws among models that share it."""
    first = estimator(CASES[form][0]).fit(*rows)
    if first.model_.summary.frozen:
        return lambda: sumfit.Classifier.like(first)
    return lambda: estimator(CASES[form][0])


@pytest.fixture
def rows(form):
    return blobs(400, CASES[form][1], classes=6, noise=CASES[form][1] ** 0.5 / 8)


def same_model(form, found, expected, X):
    """To the byte if the form promises that, and otherwise in its counts and nearly all answers."""
    if "same bytes in any order" in form.laws:
        return saved(found) == saved(expected)
    counts = [dict(zip(m.classes_, m.class_count_, strict=True)) for m in (found, expected)]
    return counts[0] == counts[1] and np.mean(found.predict(X) == expected.predict(X)) > 0.95


def test_every_form_is_reached():
    """Of the others, one is only in format 1, one needs named columns, and one cannot learn."""
    assert set(CASES) == set(forms.FORMS) - {ColumnSums, TextAndTable, forms.PrivateMeans}


@pytest.mark.parametrize(
    ("form", "model", "check"),
    [
        pytest.param(form, model, check, id=f"{form.__name__}-{check.func.__name__}")
        for form, (method, dim) in CASES.items()
        for model, check in estimator_checks_generator(
            estimator(method, "embeddings" if dim == 80 else None)
        )
    ],
)
def test_scikit_learns_checks(form, model, check):
    assert type(clone(model).fit(np.eye(3), [0, 1, 2]).model_.summary) is form
    check(model)


def test_it_learns_in_any_batches_and_shards(form, new, rows):
    X, y = rows
    model = new()
    for number, batch in enumerate(random_batches(300, np.random.default_rng(4), most=8)):
        shard = new().fit(X[batch], y[batch])
        model = reloaded(
            model.merge(shard) if number % 2 else model.partial_fit(X[batch], y[batch])
        )
    assert same_model(form, model, new().fit(X[:300], y[:300]), X)
    assert model.score(X[300:], y[300:]) > 0.85


def test_a_file_or_pickle_is_the_same_model(new, rows):
    model = new().fit(*rows)
    for twin in (reloaded(model), pickle.loads(pickle.dumps(model))):
        assert (saved(twin), twin.digest()) == (saved(model), model.digest())
        assert np.allclose(twin.predict_proba(rows[0]), model.predict_proba(rows[0]), 0, 1e-9)


def test_it_fits_a_budget_or_has_none(new, rows):
    model = new().fit(*rows)
    if "budget" in model.get_params():
        assert len(saved(model.shrink("28KiB").partial_fit(*rows))) <= 28 * 1024
    else:
        assert not hasattr(model, "shrink")


def test_an_answer_does_not_depend_on_its_batch(new, rows):
    X, y = rows
    model = new().fit(X, y)
    singly = np.vstack([model.decision_function(X[[row]]) for row in range(100)])
    assert np.allclose(singly, model.decision_function(X)[:100], rtol=0, atol=1e-8)


def test_it_removes_rows_or_refuses_to(form, new, rows):
    X, y = rows
    shard = new().fit(X[300:], y[300:])
    for remove in [
        lambda model: model.forget(X[300:], y[300:]),
        lambda model: model.erase(X[300:]),
        lambda model: model.subtract(shard),
    ]:
        model = new().fit(X, y)
        if form.can_forget:
            remove(model)
            assert same_model(form, model, new().fit(X[:300], y[:300]), X)
        else:
            with pytest.raises(SumfitError, match="too little of each row"):
                remove(model)


def test_it_refuses_a_shard_twice(new, rows):
    X, y = rows
    shard = new().fit(X[300:], y[300:])
    model = new().fit(X[:300], y[:300]).merge(shard)
    with pytest.raises(SumfitError, match="count twice"):
        model.merge(shard)
    assert model.merge(shard, force=True).class_count_.sum() == 500


def test_its_labels_can_be_edited(form, new, rows):
    X, y = rows
    model = new().fit(X, y).rename_label("c0", "z").merge_labels(["c1", "c2"], "c3")
    renamed = [{"c0": "z", "c1": "c3", "c2": "c3"}.get(label, label) for label in y]
    assert same_model(form, model, new().fit(X, renamed), X)
    assert "z" not in reloaded(model.retire_label("z")).predict(X)


def test_a_correction_holds(new, rows):
    X, y = rows
    wrong = ["c1" if y[-1] == "c0" else "c0"]
    assert reloaded(new().fit(X[:-1], y[:-1]).correct(X[-1:], wrong)).predict(X[-1:]) == wrong


def test_it_takes_several_labels_or_refuses_to(form, rows):
    X, y = rows
    lists = [[label, "all"] for label in y]
    new = partial(estimator, CASES[form][0])
    if form.can_multilabel or form.multilabel_method:
        assert reloaded(new().fit(X, lists)).score(X, lists) > 0.9
    else:
        with pytest.raises(SumfitError, match="several labels"):
            new().fit(X, lists)


def test_its_export_agrees_with_it(new, rows, tmp_path):
    X, y, path = rows[0].astype(np.float32), rows[1], tmp_path / "m.onnx"
    X[-1], X[-2, 0] = 0, 64
    model = new().fit(X[:200], y[:200])
    for change in [
        lambda: model,
        lambda: model.set_prior({"c0": 3, "c1": 1}).calibrate(X[200:300], y[200:300]),
        lambda: model.retire_label("c1"),
    ]:
        change().export(path)
        onnx.checker.check_model(path, full_check=True)
        session = onnx_session(path, 1)
        about = session.get_modelmeta().custom_metadata_map
        assert json.loads(about["classes"]) == model.classes_.tolist()
        found = session.run(None, {"embeddings": X[300:]})[0]
        assert np.allclose(found, model.predict_proba(X[300:]), atol=2e-4)


def test_a_new_form_with_an_option_of_its_own_reaches_every_front_end(cli, monkeypatch):
    @dataclass(frozen=True, eq=False)
    class Flavoured(ClassMeans):
        form = method = "flavoured"
        options: ClassVar = {"budget": BUDGET, "flavour": Option(1, int)}

    monkeypatch.setattr(forms, "FORMS", [*forms.FORMS, Flavoured])
    X, y = blobs()
    np.savez("e.npz", X=X, y=y)
    cli("learn", "m", "e.npz", "--memory", "flavoured:flavour=3")
    stream = sumfit.Store("store", memory="flavoured:flavour=3")["s"].partial_fit(X, y)
    model = sumfit.load("m")
    assert saved(clone(model).fit(X, y)) == saved(model) == stream.path.read_bytes()
    with pytest.raises(SumfitError, match="different flavours: 3 and 1"):
        model.merge(sumfit.Classifier(memory="flavoured").fit(X, y))
    cli("export", "m", "m.onnx")
    assert "flavoured" in cli("plan", "e.npz", "--budget", "64KiB")
