"""What to do with unlabelled inputs: which to label next, and which form classes that are lacking.

Both read the inputs once, a block at a time, and keep only a ``Pool`` of those that matter most.
Both work on a model that has learned nothing, where all inputs matter alike.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from sumfit.data.examples import Examples, pieces_of
from sumfit.errors import whole_number
from sumfit.linalg import Array, Matrix, dense, inner, unit_rows
from sumfit.model.answers import PREDICT_ROWS, Answers, Predictor
from sumfit.model.model import Model
from sumfit.operations.starting import settled_by
from sumfit.sums import table_of
from sumfit.sums.expansion import Expansion

POOL_ROWS = 4096
MOST_PICKS = POOL_ROWS // 4
"""More picks than this are not clustered, since so many are varied as they come."""
SHOWN_MEMBERS = 3
CELL_WEIGHT = 0.1
"""Beside an embedding, cells do little more than tell apart inputs that have the same one."""
# The rest were chosen on held-out training rows of six sets of texts.
CANDIDATES_TO_A_PICK = 10
"""An input weighs ``e`` times less for each so many less sure inputs, times the picks."""
UNFAMILIAR_SHARE, ATYPICAL, ATYPICAL_GROUP = 0.15, ndtri(0.05), -1.0
"""Groups are made of this least familiar share of the pool, and of any under this typicality.
A group is kept if its mean typicality is under the last."""
CLUSTER_ROWS, GROUP_SLACK = 25, 0.15
"""A group may vary as k-means clusters of so many inputs do, and this share of the way to all."""
LEAST_MEMBERS = 4


class Pool(NamedTuple):
    """Distinct inputs that the model has not learned, those that matter most first."""

    rows: Array
    """Their positions among all the inputs."""
    prints: Array
    embeddings: Array
    cells: Array
    """Of these two, an input may have no columns of either."""
    names: Array
    """What a report shows of each."""
    priorities: Array
    """The lowest matters most."""
    typicality: Array
    guesses: Array

    @classmethod
    def best_of(cls, pools: list[Self], size: int) -> Self:
        """Return the ``size`` distinct inputs that matter most. Of copies, the earliest stays."""
        joined = cls(*map(np.concatenate, zip(*pools, strict=True)))
        distinct = np.unique(joined.prints, return_index=True)[1]
        return joined.take(distinct[np.argsort(joined.priorities[distinct], kind="stable")][:size])

    def take(self, places: Array) -> Self:
        return type(self)(*(part[places] for part in self))

    def points(self) -> Array:
        """Return the inputs as points to cluster: unit embeddings, and each cell's rank."""
        columns = zip(np.sort(self.cells, axis=0).T, self.cells.T, strict=True)
        ranks = [order.searchsorted(c) + order.searchsorted(c, "right") for order, c in columns]
        scale = CELL_WEIGHT / len(self.rows) / max(len(ranks), 1) ** 0.5
        return np.column_stack([self.embeddings, *(scale * r for r in ranks)]).astype(np.float32)


def worth_labelling(
    model: Model, batches: Iterable[Examples], count: int = 10, abstain: float | None = None
) -> dict[str, Any]:
    """Return the ``rows`` of up to ``count`` varied inputs that the model is unsure of.

    The inputs are clustered by k-means, weighing more the closer their two best labels are, and
    each cluster gives one. None is a copy of another or of a learned row, or one to ``abstain`` on.
    """

    def margins(answers: Answers) -> Array:
        return np.where(answers.withheld(abstain, None), np.inf, answers.margins())

    count = whole_number("count", count, 1, 2**62)
    pool = _pool_of(model, batches, margins, max(POOL_ROWS, count))
    if pool is None or count >= len(pool.rows) or count > MOST_PICKS:
        return {"rows": [] if pool is None else pool.rows[:count].tolist()}
    ranks = np.arange(len(pool.rows)) * _can_be_unsure(model)
    weights, points = np.exp(-ranks / (CANDIDATES_TO_A_PICK * count)) + 1e-6, pool.points()
    clusters = _k_means(points, count, weights)
    distances = np.square(points - clusters.cluster_centers_[clusters.labels_]).sum(axis=1)
    order = np.argsort((distances + 1e-9) / weights, kind="stable")
    picks = order[np.unique(clusters.labels_[order], return_index=True)[1]]
    return {"rows": pool.rows[np.sort(picks)].tolist()}


def discover(model: Model, batches: Iterable[Examples], count: int = 10) -> dict[str, Any]:
    """Return up to ``count`` ``groups`` of inputs that fit no class, by size times tightness.

    A group's tightness is the share of all the inputs' variance that it lacks.
    """
    count = whole_number("count", count, 1, 2**62)
    pool = _pool_of(model, batches, lambda answers: answers.familiarity, POOL_ROWS)
    if pool is None or len(pool.rows) < LEAST_MEMBERS:
        return {"groups": []}
    points, share = pool.points(), UNFAMILIAR_SHARE if model.classes else 1
    variance, clusters = float(points.var(axis=0, ddof=1).sum()), len(points) // CLUSTER_ROWS + 1
    within = _k_means(points, clusters).inertia_ / (len(points) - clusters)
    is_stranger = (np.arange(len(points)) < share * len(points)) | (pool.typicality < ATYPICAL)
    pool, points, groups = pool.take(is_stranger), points[is_stranger], []
    for members in _linked(points, within + GROUP_SLACK * (variance - within)):
        offsets = np.square(points[members] - points[members].mean(axis=0)).sum(axis=1)
        group = pool.take(members[np.argsort(offsets, kind="stable")])
        if not group.typicality.mean() > ATYPICAL_GROUP:  # or is not known
            groups.append(_described(group, 1 - offsets.sum() / (len(members) - 1) / variance))
    groups.sort(key=lambda group: -len(group["rows"]) * group["tightness"])
    return {"groups": groups[:count]}


def _k_means(points: Array, count: int, weights: Array | None = None) -> Any:
    """Return scikit-learn's clusters of the points."""
    from sklearn.cluster import KMeans  # which is slow to import

    return KMeans(count, n_init=1, max_iter=10, random_state=0).fit(points, None, weights)


def _linked(points: Array, variance: float) -> list[Array]:
    """Return the members of each group that average linkage finds, with about this variance."""
    from scipy.cluster.hierarchy import fcluster, linkage  # which are slow to import
    from scipy.spatial.distance import squareform

    if len(points) < LEAST_MEMBERS:
        return []
    products = inner(points, points)
    distances = (products.diagonal()[:, None] + products.diagonal()) / 2 - products
    tree = linkage(squareform(distances.clip(0), checks=False), "average")
    numbers = fcluster(tree, variance, "distance")
    large = np.flatnonzero(np.bincount(numbers) >= LEAST_MEMBERS)
    return [np.flatnonzero(numbers == number) for number in large]


def _described(group: Pool, tightness: float) -> dict[str, Any]:
    """Return, for JSON, a group whose most typical members come first."""
    return {
        "rows": group.rows.tolist(),
        "examples": group.names[:SHOWN_MEMBERS].tolist(),
        "tightness": float(tightness),
        "taken_for": Counter(group.guesses.tolist()).most_common(1)[0][0],
    }


def _can_be_unsure(model: Model) -> bool:
    """Return whether the model has answers to choose among."""
    return len(model.classes) > (0 if model.multilabel else 1)


def _pool_of(
    model: Model, batches: Iterable[Examples], priority: Callable[[Answers], Array], size: int
) -> Pool | None:
    """Return the ``size`` inputs of lowest finite priority, or None if there are none.

    Ties, as in a model with no classes, go by a hash. That makes a fair sample in any order.
    """
    pool, start = None, 0
    for piece in pieces_of(filter(len, batches), PREDICT_ROWS):
        model = settled_by(model, piece) if model.blank else model
        x, unknown = model.embed(piece), np.full(len(piece), np.nan)
        prints = model.sums.prepare(x)[1]
        priorities, typicality, guesses = np.zeros(len(piece)), unknown, np.full(len(piece), None)
        if model.classes:
            answers = Predictor.of(model).answer_vectors(x, piece.where)
            priorities, guesses = priority(answers), answers.classes[answers.logits.argmax(axis=1)]
            typicality = unknown if answers.typicality is None else answers.typicality
        names = np.array(list(map(piece.shown, range(len(piece)))), object)
        rows, start = start + np.arange(len(piece)), start + len(piece)
        embeddings, cells = _embeddings_and_cells(model, x)
        new = Pool(rows, prints, embeddings, cells, names, priorities, typicality, guesses)
        is_useless = model.ledger.lists(prints, model.multilabel) | np.isinf(priorities)
        if piece.beside is None:  # a blank text cannot be learned
            is_useless |= [not name.strip() for name in names]
        new = new.take(~is_useless)
        pool = Pool.best_of([pool, new] if pool else [new], size)
    return pool if pool and len(pool.rows) else None


def _embeddings_and_cells(model: Model, x: Matrix) -> tuple[Array, Array]:
    """Split embedded rows. Embeddings get unit length, and very wide ones are folded."""
    table = table_of(model.sums)
    cells = dense(x[:, : table.dim if table else 0])
    if not (dim := model.dim - cells.shape[1]):
        return cells[:, :0], cells
    return unit_rows(Expansion(dim, 1, 0).quantise(x[:, -dim:])).astype(np.float16), cells
