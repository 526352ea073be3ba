"""Private releases. Their noise cannot be seeded, so each bound here fails once in a million."""

import bz2
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import blobs, features, reloaded, saved, texts_and_labels
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from servers import Server

import sumfit
from sumfit import Classifier, SumfitError
from sumfit.hardware import onnx_session
from sumfit.model.records import Spend
from sumfit.operations.privacy import Noise, greatest_length, greatest_products
from sumfit.operations.reports import info
from sumfit.storage.format import decode
from sumfit.sums.expansion import Expansion

pytestmark = pytest.mark.filterwarnings(
    "ignore:Left out|The model has no|The labels look|Each task has|The classes have|Save the"
)

X, Y = blobs(4000, 70, 4, noise=3)
FRESH, TRUTH = blobs(1000, 70, 4, seed=1, noise=3)
CLASSES = ["c0", "c1", "c2", "c3"]


@pytest.fixture(scope="module")
def released():
    return Classifier().fit(X, Y).release(4, classes=CLASSES)


def extreme_rows(expansion, rng):
    """Those that the basis stretches most, that round badly, or that strain the arithmetic."""
    dim, basis = expansion.dim, expansion.weights.astype(float)
    stretched = np.linalg.svd(basis)[2][: max(dim // 20, 1)]
    signs = rng.choice([-1.0, 1.0], (200, dim))
    halves = np.linalg.lstsq(basis, (signs * rng.choice([4.501, 5.501], (200, dim))).T)[0].T
    rows = [rng.normal(size=(200, len(stretched))) @ stretched, halves, signs, basis, np.eye(dim)]
    rows += [rng.standard_cauchy((200, dim)), 1e300 * signs, 5e-324 * signs, np.zeros((1, dim))]
    return np.vstack(rows)


def each_as_a_class(rows, memory, seed=0):
    """What each row adds to the sums, and the most that the memory says a row can."""
    width, labels = rows.shape[1] * (memory == "wide"), range(len(rows))
    model = Classifier(memory=memory, width=width, seed=seed, columns="embeddings")
    sums = model.fit(rows, list(labels)).model_.sums
    added = sums.tally.sums if memory == "wide" else [c.sums for c in sums.classes.values()]
    return np.array(added, float), greatest_length(sums, sums.expansion)


@pytest.mark.parametrize("memory", ["exact", "wide"])
@given(st.sampled_from([1, 2, 3, 8, 65, 100, 128, 384]), st.integers(0, 2**32))
def test_no_row_moves_the_sums_by_more_than_the_sensitivity(memory, dim, seed):
    rows = extreme_rows(Expansion(dim, dim, seed), np.random.default_rng(seed))
    h, bound = each_as_a_class(rows, memory, seed)
    lengths = np.linalg.norm(h, axis=1)
    assert 0.8 * bound < lengths.max() <= bound
    for row in h[np.argsort(np.square(h * h).sum(axis=1) + lengths**4)[-5:]]:
        assert np.linalg.norm(np.triu(np.outer(row, row))) <= greatest_products(bound)


@pytest.mark.parametrize("dim", [8, 100, 384])
def test_the_cap_on_length_leaves_ordinary_rows_as_they_are(dim):
    rows = blobs(2000, dim)[0]
    assert np.array_equal(each_as_a_class(rows, "exact")[0], Expansion(dim, dim, 0)(rows))


def test_a_row_past_the_cap_keeps_nearly_its_length():
    expansion = Expansion(384, 384, 0)
    rows = extreme_rows(expansion, np.random.default_rng(0))
    is_long = np.linalg.norm(expansion(rows), axis=1) > expansion.length_cap
    lengths = np.linalg.norm(each_as_a_class(rows[is_long], "exact")[0], axis=1)
    assert len(lengths) > 100 and np.median(lengths) > 0.95 * expansion.length_cap


def gaussian_delta(epsilon, shift):
    """The exact curve of a Gaussian that one person shifts by this many deviations."""
    tails = stats.norm.cdf(np.array([shift, -shift]) / 2 - epsilon / shift)
    return tails[0] - np.exp(epsilon) * tails[1]


@pytest.mark.parametrize("memory", ["exact", "wide"])
@pytest.mark.parametrize(("epsilon", "rows"), [(0.1, 1), (3, 1), (20, 5)])
def test_what_a_person_changes_is_within_the_guarantee(monkeypatch, memory, epsilon, rows):
    """Over every draw that a release makes, for the worst person that can be found."""
    expansion, draws, added = Expansion(70, 70, 0), [], Noise.added
    extremes = extreme_rows(expansion, np.random.default_rng(0))
    worst = extremes[[np.linalg.norm(each_as_a_class(extremes, memory)[0], axis=1).argmax()] * rows]

    def watched(self, values, *how):
        noisy = added(self, values, *how)
        errors = (noisy.values - values).ravel() / noisy.deviation
        low, high = stats.chi2.ppf([1e-8, 1 - 1e-8], len(errors))
        assert low < np.square(errors).sum() < high or len(errors) < 10
        draws.append((values, noisy.deviation))
        return noisy

    monkeypatch.setattr(Noise, "added", watched)
    model = Classifier(memory=memory, budget="2MiB").fit(X[:2000], Y[:2000], task="a")
    model.partial_fit(X[2000:], Y[2000:], task="b").release(epsilon, 1e-5, CLASSES, rows, 70)
    model.partial_fit(worst, ["c0"] * rows, task="a").release(epsilon, 1e-5, CLASSES, rows, 70)
    pairs = zip(draws[:3], draws[3:], strict=True)
    shift = np.linalg.norm([np.linalg.norm(a - b) / scale for (a, scale), (b, _) in pairs])
    assert gaussian_delta(epsilon, shift) <= 1e-5 < gaussian_delta(epsilon, 1.4 * shift)


@pytest.mark.parametrize(("epsilon", "rows"), [(1, 1), (1, 4), (8, 1), (66, 1), (1000, 1)])
def test_the_threshold_for_labels_keeps_to_its_share(epsilon, rows):
    noise = Noise(Spend.of(epsilon, 1e-5, rows), selects_labels=True)
    whole = noise.left
    labels, counts, threshold = noise.selected({"rare": rows, "common": 10_000}, 0.1)
    assert labels == ["common"] and abs(counts.values[0] - 10_000) < 6 * counts.deviation
    assert (rows / counts.deviation) ** 2 / 2 == pytest.approx(whole - noise.left)
    draws = np.arange(-1000, 1000)
    odds = stats.norm.pdf(draws, scale=counts.deviation)
    assert rows * odds[draws + rows >= threshold].sum() / odds.sum() <= 5e-7
    assert epsilon > 100 or gaussian_delta(epsilon, (2 * whole) ** 0.5) <= 9.5e-6


def test_a_membership_test_that_always_succeeds_on_the_source_stays_within_the_bound():
    x, y = blobs(60, 16, 2)
    planted, trials = np.random.default_rng(5).normal(size=(1, 16)), 250
    without = Classifier(columns="embeddings").fit(x, y)
    holding = Classifier(columns="embeddings").fit(x, y).partial_fit(planted, ["planted"])
    direction = without.model_.sums.expansion(planted)[0]
    assert holding.predict(planted) == ["planted"] != without.predict(planted)

    def least_epsilon(epsilon, trials):
        """That the best threshold on the class's mean shows, at a confidence of 1 - 1e-8."""
        scores = []
        for source in (holding, without):
            copies = (Classifier(columns="embeddings").merge(source) for _ in range(trials))
            made = (
                own.release(epsilon, classes=["c0", "c1", "planted"], width=0) for own in copies
            )
            scores.append([own.model_.sums.means.values[2] @ direction for own in made])
        hits, false = (np.greater.outer(own, np.sort(scores[1])).sum(axis=0) for own in scores)
        low = stats.beta.ppf(1e-8, hits.clip(1e-9), trials - hits + 1)
        high = stats.beta.ppf(1 - 1e-8, false + 1, trials - false)
        return np.log(((low - 1e-5) / high).max().clip(1e-9))

    assert least_epsilon(1, trials) <= 1 < least_epsilon(500, 120)
    assert all("planted" not in holding.release(8).classes_ for _ in range(5))


def all_but_the_noise(model):
    fields, arrays = decode(saved(model), "the release")
    annex = json.loads(bz2.decompress(arrays.pop("annex").tobytes()))
    annex["spends"] = [spend[1:] for spend in annex["spends"]]
    texts = {name: arrays[name].tobytes() for name in ("labels", "retired")}
    return fields, annex, texts, {name: array.shape for name, array in arrays.items()}


def test_nothing_else_of_the_data_reaches_the_file(tickets):
    texts, labels = texts_and_labels(tickets / "january.csv", tickets / "february.csv")
    classes = sorted({*labels, "unused"})
    plain = Classifier(budget="4MiB").fit(texts[:9], labels[:9])
    busy = Classifier(budget="4MiB", keep=2).fit(texts[::2], labels[::2], task="a secret")
    busy.partial_fit(["my name is Jo"], ["rare illness"], task="another")
    busy.describe({labels[0]: "words of mine"}).set_prior(dict.fromkeys(labels, 2.0))
    busy.calibrate(texts[1::2])
    with pytest.warns(UserWarning, match="Descriptions") as said:
        one, other = (model.release(1, classes=classes) for model in (plain, busy))
    assert all_but_the_noise(one) == all_but_the_noise(other)
    assert any("not listed: 'rare illness'" in str(note.message) for note in said)
    assert (
        one.predict(texts[:1])[0] in classes
        and one.digest() != plain.release(1, classes=classes).digest()
    )


def test_the_width_of_a_release_is_not_that_of_its_source():
    x, y = blobs(30_000, 100, 12)
    sources = [Classifier(budget="96KiB").fit(x[:rows], y[:rows]) for rows in (1500, 30_000)]
    assert sources[0].width_ > sources[1].width_
    digest = sources[0].digest()
    one, other = (source.release(100, classes=source.classes_) for source in sources)
    assert sources[0].digest() == digest
    assert all_but_the_noise(one) == all_but_the_noise(other)
    assert 0 < len(one.model_.sums.covariance.values) <= sources[1].width_
    with pytest.raises(SumfitError, match="is narrower"):
        sources[1].release(100, classes=["c0", "c1"])
    assert info(sources[1].model_)["privacy"]["epsilon"] == 100  # the refusal cost nothing


def test_what_the_bound_does_not_cover_is_refused(released):
    x, y = X[:300], Y[:300]
    clear, right = blobs(150, 70, 4, noise=0.3)
    outgrown = Classifier(budget="32KiB").fit(clear[:20], right[:20])
    listed = len(outgrown.correct(clear[20:], right[20:]).model_.metadata.corrections)
    outgrown.undo_correction(clear[-listed:], right[-listed:])
    for model, why in [
        (Classifier().fit(x, y).correct(x[:1], ["c9"]), "a correction counts"),
        (
            Classifier(budget="32KiB").fit(X[-9:], Y[-9:]).merge(reloaded(outgrown), force=True),
            "too old to undo",
        ),
        (Classifier().fit(x, [[label] for label in y]), "all its labels"),
        (Classifier().fit(x[:, :5], y), "no bounds"),
        (Classifier(memory="wide").fit(x[:, :5], y), "no bounds"),
        (Classifier(memory="compact").fit(x, y), "lacks exact sums"),
        (sumfit.ACIL(100).fit(x, y), "lacks exact sums"),
        (Classifier(half_life=1).fit(x, y, task=np.arange(300) % 2), "weights depend"),
        (reloaded(released), "already private"),
    ]:
        before = saved(model)
        with pytest.raises(SumfitError, match=why):
            model.release(1)
        assert saved(model) == before


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ({"epsilon": 0}, "epsilon is 0"),
        ({"epsilon": float("nan")}, "epsilon is nan"),
        ({"epsilon": 1, "delta": 0.5}, "delta is 0.5"),
        ({"epsilon": 1, "rows_per_person": 0}, "rows per person"),
        ({"epsilon": 1, "classes": "c0"}, "single value"),
        ({"epsilon": 1, "classes": ["C0"]}, "none of the classes"),
        ({"epsilon": 1, "delta": 1e-12, "rows_per_person": 5000}, "so small a delta"),
        ({"epsilon": 0.01}, "No class is large enough"),
    ],
)
def test_a_bad_request_is_named(how, why):
    with pytest.raises(SumfitError, match=why):
        Classifier().fit(X[:200], Y[:200]).release(**how)


def test_a_release_answers_sensibly_and_exports(released, tmp_path):
    chances, accuracy = released.predict_proba(FRESH), released.score(FRESH, TRUTH)
    assert accuracy > Classifier().fit(X, Y).score(FRESH, TRUTH) - 0.04
    assert abs(chances.max(axis=1).mean() - accuracy) < 0.1
    assert np.allclose(released.class_count_, 1000, rtol=0.1)
    assert np.array_equal(reloaded(released).predict_proba(FRESH), chances)
    released.export(tmp_path / "m.onnx")
    graph = onnx_session(tmp_path / "m.onnx", 1).run(None, {"embeddings": FRESH.astype("f4")})
    assert np.allclose(graph[0], chances, atol=0.02)


@pytest.mark.parametrize(("rows", "classes"), [(6, 3), (900, 3), (3000, 60)])
def test_a_release_of_noise_says_so_and_is_unsure(rows, classes):
    x, y = blobs(rows, 70, classes)
    with pytest.warns(UserWarning, match="mostly noise"):
        made = [Classifier().fit(x, y).release(0.01, classes=set(y)) for _ in range(20)]
    assert np.mean([own.predict_proba(x).max(axis=1) for own in made]) < 1.6 / classes + 0.1


def test_copies_are_pointed_out_and_the_record_outlasts_the_rows(tmp_path):
    model = Classifier().describe(["delivery", "billing"])
    model.partial_fit(["where is it?"] * 3, ["delivery"] * 3, task="a").save(tmp_path / "m")
    with pytest.warns(UserWarning) as said:
        model.release(1, classes=["delivery"], rows_per_person=2)
    for words in ("learned 3 times", "Save the model again"):
        assert any(words in str(note.message) for note in said)
    model.remove_task("a").partial_fit(["late and costly"], [["delivery", "billing"]])
    assert info(model.model_)["privacy"]["epsilon"] == 1


def test_a_release_cannot_learn_but_its_labels_can_change(released):
    model = reloaded(released)
    for change in (model.partial_fit, model.correct, model.forget):
        with pytest.raises(SumfitError, match="A private model cannot"):
            change(X[:1], Y[:1])
    with pytest.raises(SumfitError, match="Release that too"):
        model.merge(Classifier().fit(X, Y), force=True)
    with pytest.warns(UserWarning) as said:
        model.calibrate(FRESH, TRUTH)
    assert any("no noise covers" in str(note.message) for note in said)
    model.rename_label("c0", "z").merge_labels(["c1", "c2"], "both").retire_label("c3")
    kept = TRUTH != "c3"
    assert reloaded(model).score(FRESH[kept], np.where(TRUTH[kept] == "c0", "z", "both")) > 0.8


def test_releases_of_different_sites_merge_into_a_better_one():
    x, y = blobs(4800, 70, 12, noise=1.5)
    test, classes, merged = blobs(1000, 70, 12, 1, 1.5), np.unique(y), Classifier()
    sites = [Classifier().fit(x[n::8], y[n::8]).release(1, classes=classes) for n in range(8)]
    for site in sites:
        merged.merge(site)
    accuracy = merged.score(*test)
    assert accuracy > np.mean([site.score(*test) for site in sites]) + 0.05
    backwards = reloaded(sites[-1])
    for site in sites[-2::-1]:
        backwards.merge(site)
    assert np.allclose(backwards.predict_proba(test[0]), merged.predict_proba(test[0]), atol=1e-3)
    with pytest.raises(SumfitError, match="already has a release"):
        merged.merge(sites[3], force=True)
    merged.merge(Classifier().fit(x[:50], y[:50]).release(0.02, classes=classes))
    assert reloaded(merged).score(*test) > accuracy - 0.02  # a useless one does no harm


def test_the_commands_record_what_is_spent_on_both(cli):
    np.savez("rows.npz", X=X[:3001], y=[*Y[:3000], "one, alone"])
    cli("learn", "m", "rows.npz")
    digest = cli.json("info", "m")["digest"]
    outcome = cli.run("release", "m", "a", "--epsilon", 2, "--rows-per-person", 3)
    assert "too small to keep" in outcome.err and "'one, alone'" in outcome.err
    Path("labels.txt").write_text("\r\n".join([*CLASSES, "", " one, alone "]), "utf-16")
    found = cli.json("release", "m", "b", "--epsilon", 1, "--classes-file", "labels.txt")
    assert found["kept"] == [*CLASSES, "one, alone"]
    assert "a exists" in cli.refusal("release", "m", "a", "--epsilon", 1)
    cli.refusal("release", "m", "no/such/folder", "--epsilon", 1)
    assert "spent epsilon 3 and delta 2e-05 for any one row, in 2 releases" in cli("info", "m")
    assert "epsilon 2 and delta 1e-05 for anyone with up to 3 rows" in cli("info", "a")
    assert cli.json("info", "m")["digest"] == digest
    cli("merge", "both", "a", "b")
    assert "who is in them all, epsilon 3" in cli("info", "both")
    assert cli.json("evaluate", "both", "rows.npz")["accuracy"] > 0.8
    assert "cannot learn rows" in cli.refusal("learn", "a", "rows.npz")


def test_a_stream_records_its_releases_and_a_server_serves_them(tmp_path):
    store = sumfit.Store(tmp_path / "streams")
    stream = store["site"].partial_fit(X, Y)
    one, other = (stream.release(2, classes=CLASSES) for _ in range(2))
    assert sumfit.Store(tmp_path / "streams")["site"].info()["privacy"]["epsilon"] == 4
    with Server(tmp_path / "streams") as server, server.client() as http:
        http.put("/streams/shared/model", content=saved(one)).raise_for_status()
        http.post("/streams/shared/merge", content=saved(other)).raise_for_status()
        found = http.post("/streams/shared/predict", json={"inputs": FRESH[:50].tolist()}).json()
        body = {"inputs": X[:1].tolist(), "labels": ["c0"]}
        assert "private model" in http.post("/streams/shared/learn", json=body).json()["detail"]
    assert [own["label"] for own in found["predictions"]] == list(
        one.merge(other).predict(FRESH[:50])
    )
    assert store["copy"].merge(one).info()["private"]


@pytest.mark.parametrize(("epsilon", "least"), [(1, 0.72), (8, 0.84)])
def test_accuracy_on_real_embeddings(data, epsilon, least):
    x, y, *test = features(data, "banking77")
    assert Classifier().fit(x, y).release(epsilon, classes=set(y)).score(*test) > least
