"""The estimators as scikit-learn and its users meet them."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import RIGHTLY_LABELLED, blobs, reloaded, texts_and_labels
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import sumfit
from sumfit import Classifier, ParetoClassifier, ParetoRegressor, SumfitError


def expected_failures(estimator):
    if not isinstance(estimator, ParetoClassifier):
        return {}
    reason = "the anchor's search ends within 1e-7 of the optimum, and the check asks for 1e-9"
    return {
        f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")
    }


@parametrize_with_checks(
    [ParetoRegressor(), ParetoClassifier()], expected_failed_checks=expected_failures
)
def test_pareto_models_keep_scikit_learns_conventions(estimator, check):
    check(estimator)


def test_pipelines_and_searches_on_text():
    texts, labels = texts_and_labels(*RIGHTLY_LABELLED)
    search = GridSearchCV(Classifier(), {"budget": ["64KiB", "256KiB"]}, cv=2).fit(texts, labels)
    assert search.best_score_ > 0.7
    words = make_pipeline(
        TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4)), Classifier(width=500)
    )
    assert cross_val_score(words, texts, labels, cv=3).mean() > 0.45


@pytest.mark.parametrize(
    "labels", [[10, -3, 2**40], ["007", "NA", "né\0"], [True, False, True], ["1", "1e0", "01"]]
)
def test_labels_come_back_as_given(labels):
    X = np.eye(3, 80)
    predicted = reloaded(Classifier(width=100).fit(X, labels)).predict(X).tolist()
    assert [(type(label), label) for label in predicted] == [(type(x), x) for x in labels]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_named_columns_may_come_in_any_order(frame):
    X, y = blobs(60, 70)
    columns = {f"x{n}": X[:, n] for n in range(70)}
    model = reloaded(Classifier(width=100).fit(frame(columns), y))
    assert model.digest() == Classifier(width=100).fit(X, y).digest()
    assert np.array_equal(
        model.predict_proba(frame(dict(reversed(columns.items())))), model.predict_proba(X)
    )
    columns["other"] = columns.pop("x3")
    with pytest.raises(SumfitError, match=r"Missing: 'x3'\. Unknown: 'other'"):
        model.predict(frame(columns))


def test_texts_may_come_in_any_container(tickets):
    texts, labels = texts_and_labels(tickets / "february.csv")
    series = pd.Series(texts, index=range(99, 99 - len(texts), -1))
    containers = [texts, iter(texts), np.array(texts), series, pd.DataFrame({"t": series})]
    containers += [pl.Series(texts), pl.DataFrame({"t": texts}), [[text] for text in texts]]
    assert len({Classifier(width=400).fit(X, labels).digest() for X in containers}) == 1
    with pytest.raises(SumfitError, match="row 1 is nan, not a text"):
        Classifier().fit(pd.Series(["a text", None]), ["a", "b"])


def test_answers_agree_with_each_other():
    X, y = blobs(noise=4)
    model = Classifier(width=100).fit(X, y)
    chances, top = model.predict_proba(X), model.top_k(X, 99)
    assert [row[0][0] for row in top] == model.predict(X).tolist()
    assert np.array_equal([[p for _, p in row] for row in top], -np.sort(-chances))
    assert np.array_equal(model.decision_function(X).argmax(axis=1), chances.argmax(axis=1))
    assert model.predict([]).shape == (0,)


def test_numbers_too_large_to_score_are_refused():
    with pytest.raises(SumfitError, match=r"1e\+200 at row 1, column 0. The limit is 1e\+48"):
        Classifier().fit([[0], [1]], [0, 1]).predict([[0], [1e200]])
    earlier = sumfit.load(Path(__file__).parent / "saved" / "1" / "columns.sumfit")
    with pytest.raises(SumfitError, match=r"at row 1, column 0. The limit"):
        earlier.predict(np.outer([0, 1e200], np.ones(earlier.n_features_in_)))


def test_an_untrained_model_raises(tmp_path):
    for call in [
        lambda m: m.predict([[1]]),
        lambda m: m.save(tmp_path / "m"),
        lambda m: m.digest(),
    ]:
        with pytest.raises(NotFittedError):
            call(Classifier())
