"""Inputs that are unlike every class, judged from the sums alone."""

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, features, reloaded, texts_and_labels
from scipy.special import softmax
from sklearn.datasets import load_iris

from sumfit import ACIL, Classifier, SumfitError
from sumfit.linalg import unit_rows
from sumfit.model.answers import readout_of

memories = pytest.mark.parametrize("memory", ["exact", "compact", "wide"])
WEATHER = ["what's the weather like in Paris"]


def lost(model, X, share=0.05):
    return np.equal(model.predict(X, abstain=share), None).mean()


@pytest.mark.parametrize("memory", ["exact", "compact"])
@pytest.mark.parametrize("rows", [6, 60])
def test_the_sums_tell_the_cosines_that_new_rows_will_have(memory, rows):
    X, y = blobs(20 * rows + 4000, classes=20)
    X *= np.linspace(0.5, 2, 80)
    learned = np.concatenate([np.flatnonzero(y == label)[:rows] for label in np.unique(y)])
    model = Classifier(memory=memory).fit(X[learned], y[learned])
    means = unit_rows(unit_rows(X[learned]).reshape(20, rows, -1).mean(axis=1))
    X, own = np.delete(X, learned, 0), model.classes_.searchsorted(np.delete(y, learned))
    cosines = (unit_rows(X) * means[own]).sum(axis=1)
    scope = readout_of(model.model_).scope
    assert scope.usual[own].mean() == pytest.approx(cosines.mean(), abs=0.01)
    assert scope.spreads.mean() == pytest.approx((cosines - scope.usual[own]).std(), rel=0.35)


@memories
@pytest.mark.parametrize("classes", [2, 10])
def test_real_strangers_get_low_confidence_and_no_label_with_no_sample(data, memory, classes):
    X, y, X_test, y_test = features(data, "banking77")
    strangers = np.load(data / "features" / "clinc150-minilm.npz")["X_oos"]
    labels = np.random.default_rng(0).choice(np.unique(y), classes, replace=False)
    rows = np.concatenate([np.flatnonzero(y == label)[::7][:10] for label in labels])
    model, inside = Classifier(memory=memory).fit(X[rows], y[rows]), np.isin(y_test, labels)
    assert (model.predict_proba(strangers).max(axis=1) >= 0.8).mean() <= 0.02
    assert lost(model, strangers) > 0.95 and lost(model, X_test[inside]) < 0.15
    confidence = model.predict_proba(X_test[inside]).max(axis=1).mean()
    assert confidence == pytest.approx(model.score(X_test[inside], y_test[inside]), abs=0.06)


def test_names_alone_doubt_a_stranger_and_not_their_own():
    model = Classifier().describe(["lost card", "money transfer"])
    stranger, own = model.predict_proba([*WEATHER, "I have lost my card"]).max(axis=1)
    assert stranger < 0.7 and own > 0.9
    assert model.predict([*WEATHER, "I have lost my card"], abstain=0.05).tolist() == [
        None,
        "lost card",
    ]


def test_a_release_doubts_strangers_too():
    model = (
        Classifier().fit(*blobs(3000, noise=0.7)).release(4.0, classes=[f"c{n}" for n in range(5)])
    )
    assert lost(model, blobs(200, classes=7)[0]) > 0.95
    assert lost(model, blobs(500, seed=1, noise=0.7)[0]) < 0.1


def test_a_table_doubts_a_row_far_from_all_and_not_its_own():
    X, y = load_iris(return_X_y=True)
    model = Classifier().fit(X[::2], y[::2])
    assert model.predict_proba([[5, 3, 100, 2]]).max() < 0.4
    assert lost(model, [[5, 3, 100, 2]]) == 1 and lost(model, X[1::2]) < 0.1


@memories
@pytest.mark.parametrize("classes", [2, 5])
def test_doubt_changes_no_order_of_labels(memory, classes):
    model = Classifier(memory=memory, width=80).fit(*blobs(classes=classes))
    X = np.vstack([blobs(50, classes=classes, seed=1)[0], blobs(50, classes=9)[0]])
    chances, logits = model.predict_proba(X), model.decision_function(X)
    assert chances[50:].max(axis=1).mean() < 1 / classes + 0.25 and np.allclose(
        chances.sum(axis=1), 1
    )
    assert np.array_equal(model.classes_[chances.argmax(axis=1)], model.predict(X))
    logits = np.column_stack([0 * logits, logits]) if classes == 2 else logits
    assert np.allclose(softmax(logits, axis=1), chances)


@memories
def test_copies_do_not_make_a_class_seem_tight(memory):
    X, y = blobs(15)
    model = Classifier(memory=memory, width=400 if memory == "wide" else None)
    assert lost(model.fit(np.tile(X, (20, 1)), np.tile(y, 20)), blobs(seed=1)[0]) < 0.2


def test_a_sample_teaches_that_far_inputs_are_in_scope():
    model, X = Classifier().fit(*blobs(noise=0.5)), blobs(900, seed=1, noise=1.5)[0]
    assert model.predict_proba(X).max(axis=1).mean() < 0.4 and lost(model, X) > 0.9
    model = reloaded(model.calibrate(X[:300]))
    assert model.predict_proba(X[300:]).max(axis=1).mean() > 0.95
    assert lost(model, X[300:]) == pytest.approx(0.05, abs=0.03)


def test_a_sample_without_labels_moves_the_scope_of_one_that_had_them():
    model = Classifier().fit(*blobs(noise=0.5)).calibrate(*blobs(seed=2, noise=0.5))
    X = blobs(900, seed=1, noise=1.5)[0]
    assert model.estimate(X)["accuracy"] is None
    assert model.calibrate(X[:300]).estimate(X[300:])["accuracy"] > 0.95


def test_a_column_that_says_nothing_of_the_label_may_drift():
    rng = np.random.default_rng(0)
    y, days = rng.integers(2, size=3000), pd.date_range("2024-01-01", periods=3000, freq="6h")
    X = pd.DataFrame({"size": rng.normal(size=3000) + 4 * y, "day": days})
    model = Classifier().fit(X[:500], y[:500])
    assert model.predict_proba(X[2000:]).max(axis=1).mean() > 0.9 and lost(model, X[2000:]) < 0.15


def test_a_rare_class_of_extreme_values_keeps_its_confidence():
    rng = np.random.default_rng(0)
    y = rng.random(20_000) < 0.02
    X = rng.normal(size=(20_000, 8)) * np.where(y, 5, 1)[:, None] + 6 * y[:, None]
    model = Classifier().fit(X[::2], y[::2])
    assert model.predict_proba(X[1::2][y[1::2]]).max(axis=1).mean() > 0.95


def test_columns_that_decide_vouch_for_an_odd_embedding():
    (X, y), odd = blobs(600, classes=3), blobs(600, classes=7)[0]
    amounts = 10.0 * np.unique(y, return_inverse=True)[1] + X[:, 0]

    def confidence(column):
        rows = [
            [{"embedding": e.tolist(), "amount": a} for e, a in zip(x, column, strict=True)]
            for x in (X, odd)
        ]
        return Classifier().fit(rows[0], y).predict_proba(rows[1]).max(axis=1).mean()

    assert confidence(amounts) > 0.95 and confidence(np.roll(amounts, 1)) < 0.45


@pytest.mark.parametrize("memory", ["exact", "wide"])
def test_a_corrected_input_is_in_scope_however_odd(memory):
    model, odd = Classifier(memory=memory, width=80).fit(*blobs()), blobs(1, classes=7)[0]
    assert lost(model, odd) == 1
    assert reloaded(model.correct(odd, ["c1"])).predict(odd, abstain=0.05) == ["c1"]
    assert lost(model.undo_correction(odd, ["c1"]), odd) == 1


@memories
def test_a_flood_of_copies_costs_the_other_inputs_no_confidence(memory):
    X, y = blobs(100)
    rows = np.append(np.arange(100), np.unique(y, return_index=True)[1].repeat(100))
    model = Classifier(memory=memory).fit(X[rows], y[rows])
    assert model.predict_proba(blobs(seed=1)[0]).max(axis=1).mean() > 0.9


def test_the_commands_abstain_with_no_sample(cli, tickets):
    cli("learn", "m", tickets / "january.csv")
    texts = [*WEATHER, *texts_and_labels(tickets / "held_out.csv")[0][:1]]
    found = cli.json("predict", "m", *texts, "--abstain", 0.05)["predictions"]
    assert [answer["label"] is None for answer in found] == [True, False]


def test_a_model_whose_sums_cannot_tell_asks_for_a_sample():
    with pytest.raises(SumfitError, match="needs a sample"):
        ACIL(width=50).fit(*blobs()).predict(blobs()[0], abstain=0.05)
