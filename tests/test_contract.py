"""What every form of memory must do. A form in ``METHODS`` is tested here with no further step."""

import json
import pickle
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from helpers import blobs, random_batches, reloaded, saved
from sklearn.base import clone
from sklearn.utils.estimator_checks import estimator_checks_generator

import sumfit
from sumfit import SumfitError
from sumfit.estimators.classifiers import classifier_for
from sumfit.hardware import onnx_session
from sumfit.operations.reports import info
from sumfit.sums import (
    BUDGET,
    METHODS,
    TABLE_FORMS,
    Method,
    Option,
    Settings,
    TextAndTable,
    methods,
)
from sumfit.sums.papers import ClassMeans
from sumfit.sums.private import PrivateMeans
from sumfit.sums.wide_table import WideTableSums

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def estimator(method, columns=None):
    width = 150 if "width" in methods()[method].options else None
    model = classifier_for(Settings.of(method, width=width))
    return model.set_params(columns=columns) if "columns" in model.get_params() else model


def form_of(method, dim):
    return type(estimator(method).fit(*blobs(100, dim)).model_.sums)


# A method and a number of columns that lead to each form that an array can reach.
ON_ARRAYS = {form_of(method, dim): (method, dim) for dim in (12, 80) for method in methods()}
CASES = ON_ARRAYS | {TextAndTable: ("exact", 80), PrivateMeans: ("exact", 80)}


class Records(list):
    """Rows with named fields, which can be indexed as an array is."""

    def __getitem__(self, which):
        found = np.array([*self])[which]
        return found if isinstance(found, dict) else Records(found)


FORMS = [*(method.form for method in METHODS.values()), *TABLE_FORMS]


@pytest.fixture(params=FORMS, ids=lambda form: form.__name__)
def form(request):
    return request.param


@pytest.fixture
def rows(form):
    X, y = blobs(400, CASES[form][1], classes=6, noise=CASES[form][1] ** 0.5 / 8)
    if form is TextAndTable:
        X = Records({"v": x, "size": x[0], "shop": f"s{n % 3}"} for n, x in enumerate(X))
    return X, y


@pytest.fixture
def learned(form, rows):
    """Gives the function from rows to a model of this form.

    A form that takes something from its first rows keeps the laws among models that share it. A
    release is made with so little noise that it can be compared with another.
    """
    first = estimator(CASES[form][0]).fit(*rows)

    def learn(X, y):
        model = sumfit.Classifier.like(first) if form is WideTableSums else clone(first)
        model = model.fit(X, y)
        model = model.release(1000, classes=model.classes_) if form is PrivateMeans else model
        assert type(model.model_.sums) is form
        return model

    return learn


def same_model(form, found, expected, X):
    """To the byte if the form promises that, and otherwise in its counts and nearly all answers."""
    if "same bytes in any order" in form.laws:
        return saved(found) == saved(expected)
    noise = 2 if form is PrivateMeans else 0
    assert found.classes_.tolist() == expected.classes_.tolist()
    assert np.abs(found.class_count_ - expected.class_count_).max() <= noise
    return np.mean(found.predict(X) == expected.predict(X)) > 0.95


@pytest.mark.parametrize(
    ("form", "model", "check"),
    [
        pytest.param(form, model, check, id=f"{form.__name__}-{check.func.__name__}")
        for form, (method, dim) in ON_ARRAYS.items()
        for model, check in estimator_checks_generator(
            estimator(method, "embeddings" if dim == 80 else None)
        )
    ],
)
def test_scikit_learns_checks(form, model, check):
    assert type(clone(model).fit(np.eye(3), [0, 1, 2]).model_.sums) is form
    check(model)


def test_it_learns_in_any_batches_and_shards(form, learned, rows):
    X, y = rows
    first, *others = random_batches(300, np.random.default_rng(4), most=8)
    model = learned(X[first], y[first])
    for number, batch in enumerate(others):
        if number % 2 and form is not PrivateMeans:
            model = reloaded(model.partial_fit(X[batch], y[batch]))
        else:
            model = reloaded(model.merge(learned(X[batch], y[batch])))
    assert same_model(form, model, learned(X[:300], y[:300]), X)
    assert model.score(X[300:], y[300:]) > 0.85


def test_a_file_or_pickle_is_the_same_model(learned, rows):
    model = learned(*rows)
    for twin in (reloaded(model), pickle.loads(pickle.dumps(model))):
        assert (saved(twin), twin.digest()) == (saved(model), model.digest())
        assert np.allclose(twin.predict_proba(rows[0]), model.predict_proba(rows[0]), 0, 1e-9)


def test_it_fits_a_budget_or_has_none(form, learned, rows):
    model, kib = learned(*rows), 64 if form is TextAndTable else 28
    if form is PrivateMeans:
        with pytest.raises(SumfitError, match="has no budget"):
            model.shrink("28KiB")
    elif "budget" in model.get_params():
        assert len(saved(model.shrink(f"{kib}KiB").partial_fit(*rows))) <= kib * 1024
    else:
        assert not hasattr(model, "shrink")


def test_an_answer_does_not_depend_on_its_batch(learned, rows):
    X, y = rows
    model = learned(X, y)
    singly = np.vstack([model.decision_function(X[[row]]) for row in range(100)])
    assert np.allclose(singly, model.decision_function(X)[:100], rtol=0, atol=1e-8)


def test_it_removes_rows_or_refuses_to(form, learned, rows):
    X, y = rows
    shard = learned(X[300:], y[300:])
    for remove in [
        lambda model: model.forget(X[300:], y[300:]),
        lambda model: model.erase(X[300:]),
        lambda model: model.subtract(shard),
    ]:
        model = learned(X, y)
        if form.can_forget:
            remove(model)
            assert same_model(form, model, learned(X[:300], y[:300]), X)
        else:
            with pytest.raises(SumfitError, match=r"too little of each row|A private model cannot"):
                remove(model)


def test_it_refuses_a_shard_twice(form, learned, rows):
    X, y = rows
    shard = learned(X[300:], y[300:])
    model = learned(X[:300], y[:300]).merge(shard)
    with pytest.raises(SumfitError, match=r"count twice|already has a release"):
        model.merge(shard)
    assert form is PrivateMeans or model.merge(shard, force=True).class_count_.sum() == 500


def test_its_labels_can_be_edited(form, learned, rows):
    X, y = rows
    model = learned(X, y).rename_label("c0", "z").merge_labels(["c1", "c2"], "c3")
    renamed = [{"c0": "z", "c1": "c3", "c2": "c3"}.get(label, label) for label in y]
    assert same_model(form, model, learned(X, renamed), X)
    assert "z" not in reloaded(model.retire_label("z")).predict(X)


def test_a_correction_holds_or_is_refused(form, learned, rows):
    X, y = rows
    model, wrong = learned(X[:-1], y[:-1]), ["c1" if y[-1] == "c0" else "c0"]
    if form is PrivateMeans:
        with pytest.raises(SumfitError, match="cannot take corrections"):
            model.correct(X[-1:], wrong)
    else:
        assert reloaded(model.correct(X[-1:], wrong)).predict(X[-1:]) == wrong


def test_it_takes_several_labels_or_refuses_to(form, rows):
    X, y = rows
    lists, model = [[label, "all"] for label in y], estimator(CASES[form][0])
    if form is PrivateMeans:
        with pytest.raises(SumfitError, match="one label to a row"):
            model.fit(X, lists).release(1)
    elif "same bytes in any order" in form.laws:
        assert reloaded(model.fit(X, lists)).score(X, lists) > 0.9
    else:
        with pytest.raises(SumfitError, match="several labels"):
            model.fit(X, lists)


def test_no_call_that_reads_changes_it(learned, rows):
    X, y = rows
    model = learned(X, y).retire_label("c0")
    before = saved(model)
    for read in [model.predict, model.predict_proba, model.out_of_scope, model.worth_labelling]:
        read(X[:20])
    model.suspects(X[:20], y[:20]), model.discover(X), model.estimate(X[:20])
    assert info(model.model_)["estimate"] == model.estimate()
    assert saved(model) == before


def test_its_export_agrees_with_it_or_is_refused(form, learned, rows, tmp_path):
    if form is TextAndTable:
        with pytest.raises(SumfitError, match="takes only numbers"):
            learned(*rows).export(tmp_path / "m.onnx")
        return
    X, y, path = rows[0].astype(np.float32), rows[1], tmp_path / "m.onnx"
    X[-1], X[-2, 0] = 0, 64
    model = learned(X[:200], y[:200])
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
        form = "flavoured"

    options = {"budget": BUDGET, "flavour": Option(1, int)}
    monkeypatch.setitem(METHODS, "flavoured", Method(Flavoured, options))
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
