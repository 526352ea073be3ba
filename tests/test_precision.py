"""Answering only so far as a precision can be kept."""

import warnings

import numpy as np
import pytest
from helpers import blobs, reloaded
from scipy.stats import binomtest

from sumfit import Classifier, SumfitError
from sumfit.model.records import ErrorCounts


@pytest.mark.parametrize("overconfidence", [0.5, 1, 3])
@pytest.mark.parametrize(("size", "wanted"), [(150, 0.8), (500, 0.95), (3000, 0.97)])
def test_the_precision_holds_for_nine_samples_in_ten(overconfidence, size, wanted):
    """Doubts are uniform up to 0.3, so the errors up to a doubt have a known rate."""
    failures, answered = [], []
    for rng in map(np.random.default_rng, range(300)):
        doubts = rng.uniform(0, 0.3, size) ** 2 / 0.3
        counts = ErrorCounts.of(1 - doubts, rng.random(size) > overconfidence * doubts)
        most = min(counts.most_doubt(wanted), 0.3)
        failures.append(overconfidence * most / 3 > 1 - wanted)
        answered.append(counts.share_answered(wanted))
    assert binomtest(int(sum(failures)), 300, 0.1, "greater").pvalue > 0.01
    possible = min(((1 - wanted) * 10 / overconfidence) ** 0.5, 1)
    assert overconfidence > 1 or np.mean(answered) > 0.55 * possible


def test_tied_confidences_are_answered_all_or_none():
    counts = ErrorCounts.of(np.ones(200), np.arange(200) < 180)
    assert (counts.share_answered(0.8), counts.share_answered(0.9)) == (1, 0)


@pytest.mark.parametrize("dim", [12, 80], ids=["table", "embeddings"])
def test_a_model_answers_most_and_keeps_its_precision(dim):
    X, y = blobs(6000, dim, classes=10, noise=3.3 if dim > 64 else 1.3)
    model = reloaded(Classifier().fit(X[:500], y[:500]).calibrate(X[500:2000], y[500:2000]))
    answers = model.predict(X[2000:], precision=0.95)
    answered = np.not_equal(answers, None)
    assert model.score(X[2000:], y[2000:]) < 0.9 and answered.mean() > 0.3
    assert 0.945 < np.mean(answers[answered] == y[2000:][answered]) < 0.98
    confidence = model.predict_proba(X[2000:]).max(axis=1)
    assert confidence[answered].min() > confidence[~answered].max()


def test_several_labels_must_all_be_right():
    rng = np.random.default_rng(0)
    present = rng.random((5000, 3)) < 0.4
    X = present @ rng.normal(size=(3, 80)) + 2.5 * rng.normal(size=(5000, 80))
    y = [np.flatnonzero(row).tolist() for row in present]
    model = Classifier(width=200).fit(X[:1000], y[:1000]).calibrate(X[1000:2500], y[1000:2500])
    pairs = zip(model.predict(X[2500:], precision=0.95), y[2500:], strict=True)
    right = [sorted(answer) == truth for answer, truth in pairs if answer is not None]
    assert 500 < len(right) < 2000 and np.mean(right) > 0.945


def test_too_small_a_sample_is_told_how_many_rows_it_needs():
    X, y = blobs(20_000, classes=10, noise=3.3)
    model = Classifier().fit(X[:500], y[:500])
    for calibrate in (lambda: None, lambda: model.calibrate(X[500:700], y[500:700])):
        calibrate()
        with pytest.raises(SumfitError, match="at least 230 rows"):
            model.predict(X[:5], precision=0.99)
    with pytest.warns(UserWarning, match=r"calibrate on about [\d,]+ rows") as caught:
        assert set(model.predict(X[-100:], precision=0.985)) == {None}
    needed = 500 + 3 * int(str(caught[0].message).split()[-2].replace(",", ""))
    with warnings.catch_warnings(action="error"):
        assert any(model.calibrate(X[500:needed], y[500:needed]).predict(X[-100:], precision=0.985))
    with pytest.raises(SumfitError, match="between 0 and 1"):
        model.predict(X[:5], precision=95)


def test_no_promise_outlasts_what_it_rests_on():
    X, y = blobs(2000, classes=10)
    known = (y != "c9") & (np.arange(2000) < 1000)
    model = (
        Classifier().fit(X[known][:400], y[known][:400]).calibrate(X[known][400:], y[known][400:])
    )
    with pytest.warns(UserWarning, match="no answer at a precision"):
        model.partial_fit(X[y == "c9"][:40], ["c9"] * 40)
    assert set(model.predict(X[1000:], precision=0.9)) == {None, *np.unique(y[known])}
    assert any(model.calibrate(X[1000:1500]).predict(X[1500:], precision=0.9))
    with pytest.warns(UserWarning, match="depend on the prior"):
        model.set_prior("balanced")
    with pytest.raises(SumfitError, match="needs a labelled sample"):
        model.predict(X, precision=0.9)


def test_the_commands_show_what_can_be_automated_and_then_do_it(cli):
    X, y = blobs(2500, classes=10, noise=3.3)
    np.savez("train.npz", X=X[:500], y=y[:500])
    np.savez("test.npz", X=X[500:], y=y[500:])
    cli("learn", "m", "train.npz")
    model = Classifier().fit(X[:500], y[:500])
    right = (model.predict(X[500:]) == y[500:])[
        np.argsort(-model.predict_proba(X[500:]).max(axis=1))
    ]
    found = cli.json("evaluate", "m", "test.npz")["automation"]
    for wanted, figures in zip((0.9, 0.95, 0.99), found, strict=True):
        most = max(n for n in range(1, 2001) if right[:n].mean() >= wanted)
        assert (figures["precision"], figures["share"]) == (wanted, most / 2000)
        assert figures["promised"] < figures["share"]
    assert "with a guarantee" in cli("evaluate", "m", "test.npz")
    assert "--precision" in cli("calibrate", "m", "test.npz")
    answers = cli.json("predict", "m", "-i", "test.npz", "--precision", 0.95)["predictions"]
    answered = np.mean([answer["label"] is not None for answer in answers])
    assert answered == pytest.approx(found[1]["promised"], abs=0.05)
    assert "not sure enough" in cli("predict", "m", "-i", "test.npz", "--precision", 0.95)
