"""What to do with unlabelled inputs: which to label next, and which form classes that are lacking.

Both read the inputs once, a block at a time, and keep only a ``Pool`` of those that matter most.
Both work on a model that has learned nothing, where all inputs matter alike.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from sumfit.data import Examples, pieces_of
from sumfit.errors import whole_number
from sumfit.linalg import Array, Matrix, dense, inner, unit_rows
from sumfit.model.answers import PREDICT_ROWS, Answers, Predictor
from sumfit.model.model import Model
from sumfit.operations.starting import settled_by
from sumfit.sums import table_of
from sumfit.sums.expansion import Expansion

CHOICE_ROWS, DISCOVERY_ROWS = 2048, 4096
MOST_PICKS = CHOICE_ROWS // 2
"""More picks than this are simply the least sure, since so many are varied as they come."""
SHOWN_MEMBERS = 3
CELL_WEIGHT = 0.1
"""Beside an embedding, cells do little more than tell apart inputs that have the same one."""
# The rest were chosen on held-out training rows of six sets of texts.
REACH = 0.4
"""Likeness falls ``e`` times at this share of the mean squared distance between inputs."""
UNFAMILIAR_SHARE, ATYPICAL, ATYPICAL_GROUP = 0.15, ndtri(0.05), -1.0
"""Groups are made of this least familiar share of the pool, and of any under this typicality.
A group is kept if its mean typicality is under the last."""
CLUSTER_ROWS, GROUP_SLACK = 25, 0.15
"""A group may vary as k-means clusters of so many inputs do, and this share of the way to all."""
LEAST_MEMBERS = 4


class Pool(NamedTuple):
    """Distinct inputs, those that matter most first."""

    rows: Array
    """Their positions among all the inputs."""
    prints: Array
    embeddings: Array
    cells: Array
    """Either the embeddings or the cells may have no columns."""
    names: Array
    """What a report shows of each."""
    priorities: Array
    """The lowest matters most."""
    typicality: Array
    guesses: Array

    @classmethod
    def joined(cls, pools: list[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*pools, strict=True)))

    @classmethod
    def best_of(cls, pools: list[Self], size: int) -> Self:
        """Return the ``size`` distinct inputs that matter most. Of copies, the earliest stays."""
        joined = cls.joined(pools)
        distinct = np.unique(joined.prints, return_index=True)[1]
        return joined.take(distinct[np.argsort(joined.priorities[distinct], kind="stable")][:size])

    def take(self, places: Array) -> Self:
        return type(self)(*(part[places] for part in self))

    def points(self) -> Array:
        """Return the inputs as points to compare: unit embeddings, and each cell's rank."""
        columns = zip(np.sort(self.cells, axis=0).T, self.cells.T, strict=True)
        ranks = [order.searchsorted(c) + order.searchsorted(c, "right") for order, c in columns]
        scale = CELL_WEIGHT / len(self.rows) / max(len(ranks), 1) ** 0.5
        return np.column_stack([self.embeddings, *(scale * r for r in ranks)]).astype(np.float32)


def worth_labelling(
    model: Model,
    batches: Iterable[Examples],
    count: int = 10,
    abstain: float | None = None,
    taken: Sequence[int] = (),
) -> dict[str, Any]:
    """Return the ``rows`` of up to ``count`` varied inputs that the model is unsure of.

    None is a copy of another or of a learned row, or one to ``abstain`` on. Inputs that the model
    has learned steer the choice away from their like. So do those at the positions ``taken``,
    which are about to be labelled.
    """

    def margins(answers: Answers) -> Array:
        return np.where(answers.withheld(abstain, None), np.inf, answers.margins())

    count = whole_number("count", count, 1, 2**62)
    pool, learned = _pools_of(model, batches, margins, max(CHOICE_ROWS, count), taken)
    if pool is None or count >= len(pool.rows) or count > MOST_PICKS:
        return {"rows": [] if pool is None else pool.rows[:count].tolist()}
    points = Pool.joined([pool, learned] if learned else [pool]).points()
    doubts = 1 - pool.priorities * _can_be_unsure(model) + 1e-6
    picks = _covering(
        points[: len(doubts)], points[len(doubts) :], doubts.astype(np.float32), count
    )
    return {"rows": pool.rows[picks].tolist()}


def _covering(points: Array, learned: Array, doubts: Array, count: int) -> list[int]:
    """Return the points that in turn cover the most doubt, as uncertainty herding does.

    With the likeness ``k(i, j) = exp(-|x_i - x_j|^2 / r)``, a point's cover ``c_j`` is its greatest
    likeness to one that is learned or picked. The next pick ``i`` has the greatest gain,
    ``sum_j doubt_j * max(k(i, j) - c_j, 0)``. See arXiv:2412.20644.
    """
    reach = REACH * 2 * float(points.var(axis=0).sum()) + 1e-12
    cover = _likeness(learned, points, reach).max(axis=0, initial=0)
    likeness, picks = _likeness(points, points, reach), list[int]()
    gains = np.einsum("ij,j->i", np.maximum(likeness, cover), doubts)  # plus a constant
    for _ in range(count):
        picks.append(pick := int(gains.argmax()))
        nearer = np.flatnonzero(likeness[pick] > cover)
        old, new = cover[nearer, None], likeness[pick, nearer, None]
        gains -= np.einsum("ji,j->i", likeness[nearer].clip(old, new) - old, doubts[nearer])
        cover[nearer], gains[pick] = new[:, 0], -np.inf
    return picks


def _likeness(first: Array, second: Array, reach: float) -> Array:
    """Return ``exp(-|a - b|^2 / reach)`` for each pair of points."""
    exponents = inner(first, second)
    exponents -= np.square(first).sum(axis=1, keepdims=True) / 2
    exponents -= np.square(second).sum(axis=1) / 2
    exponents *= 2 / reach
    return np.exp(np.minimum(exponents, 0, out=exponents), out=exponents)


def discover(model: Model, batches: Iterable[Examples], count: int = 10) -> dict[str, Any]:
    """Return up to ``count`` ``groups`` of inputs that fit no class, by size times tightness.

    A group's tightness is the share of all the inputs' variance that it lacks.
    """
    from sklearn.cluster import KMeans  # which is slow to import

    count = whole_number("count", count, 1, 2**62)
    pool, _ = _pools_of(model, batches, lambda answers: answers.familiarity, DISCOVERY_ROWS)
    if pool is None or len(pool.rows) < LEAST_MEMBERS:
        return {"groups": []}
    points, share = pool.points(), UNFAMILIAR_SHARE if model.classes else 1
    variance, clusters = float(points.var(axis=0, ddof=1).sum()), len(points) // CLUSTER_ROWS + 1
    k_means = KMeans(clusters, n_init=1, max_iter=10, random_state=0).fit(points)
    within = k_means.inertia_ / (len(points) - clusters)
    is_stranger = (np.arange(len(points)) < share * len(points)) | (pool.typicality < ATYPICAL)
    pool, points, groups = pool.take(is_stranger), points[is_stranger], []
    for members in _linked(points, within + GROUP_SLACK * (variance - within)):
        offsets = np.square(points[members] - points[members].mean(axis=0)).sum(axis=1)
        group = pool.take(members[np.argsort(offsets, kind="stable")])
        if not group.typicality.mean() > ATYPICAL_GROUP:  # or is not known
            groups.append(_group_facts(group, 1 - offsets.sum() / (len(members) - 1) / variance))
    groups.sort(key=lambda group: -len(group["rows"]) * group["tightness"])
    return {"groups": groups[:count]}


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


def _group_facts(group: Pool, tightness: float) -> dict[str, Any]:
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


def _pools_of(
    model: Model,
    batches: Iterable[Examples],
    priority: Callable[[Answers], Array],
    size: int,
    taken: Sequence[int] = (),
) -> tuple[Pool | None, Pool | None]:
    """Return the ``size`` new inputs of lowest finite priority, and likewise learned ones, if any.

    Ties, as in a model with no classes, go by a hash. That makes a fair sample in any order.
    """
    pools, start = dict[bool, Pool](), 0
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
        is_learned = model.ledger.lists(prints, model.multilabel) | np.isin(rows, taken)
        is_usable = np.isfinite(priorities) & ~piece.are_blank()
        for learned in set(is_learned[is_usable].tolist()):
            parts = pools.get(learned), new.take(is_usable & (is_learned == learned))
            pools[learned] = Pool.best_of([*filter(None, parts)], size)
    return pools.get(False), pools.get(True)


def _embeddings_and_cells(model: Model, x: Matrix) -> tuple[Array, Array]:
    """Split embedded rows. Embeddings get unit length, and very wide ones are folded."""
    table = table_of(model.sums)
    cells = dense(x[:, : table.dim if table else 0])
    if not (dim := model.dim - cells.shape[1]):
        return cells[:, :0], cells
    return unit_rows(Expansion(dim, 1, 0).quantise(x[:, -dim:])).astype(np.float16), cells
