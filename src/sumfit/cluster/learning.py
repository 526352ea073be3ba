"""Learning on Dask: each worker sums its own rows, and only summaries travel."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from sumfit.backbones.encoder import BackboneSpec
from sumfit.data.opening import open_source
from sumfit.data.source import Reading
from sumfit.data.survey import survey
from sumfit.errors import SumfitError, listed, quoted, require_extra
from sumfit.learners import learning, merging
from sumfit.learners.annex import Annex
from sumfit.learners.labels import is_several
from sumfit.learners.model import Model

if TYPE_CHECKING:
    from sumfit.learners.estimator import StreamEstimator

Estimator = TypeVar("Estimator", bound="StreamEstimator")

FAN_IN = 4


def learn_on_cluster(
    estimator: Estimator,
    data: Any,
    cluster: Any = "local",
    *,
    text: str | None = None,
    image: str | None = None,
    features: Sequence[str] | None = None,
    label: str | None = None,
) -> Estimator:
    """``partial_fit`` on a list of files, or a Dask data frame, spread over a cluster.

    ``cluster`` is a Dask client, a scheduler's address, or ``"local"``. Files are read as the
    command line reads them, at the same paths on every worker. A data frame needs ``label``, and
    its input is all other columns unless one is named. A local cluster starts processes that import
    the calling script, so call it under ``if __name__ == "__main__":``.
    """
    model = estimator._so_far()
    inputs = {"text": text, "image": image, "features": features and list(features)}
    inputs = {role: name for role, name in inputs.items() if name}
    recorded = {
        role: name for role, name in model.columns.items() if role in ("text", "image", "features")
    }
    label = label or model.columns.get("label")
    columns = (inputs or recorded) | ({"label": label} if label else {})
    if hasattr(data, "to_delayed"):
        estimator.model_ = _learn_frame(model, data, columns, estimator.backbone, cluster)
    else:
        paths = [Path(data)] if isinstance(data, str | os.PathLike) else list(map(Path, data))
        reading = Reading(columns, separator=model.columns.get("separator"))
        estimator.model_ = learn_files(model, paths, reading, False, estimator.backbone, cluster)
    return estimator


def learn_files(
    model: Model,
    paths: list[Path],
    reading: Reading,
    as_typed: bool,
    backbone: BackboneSpec | None,
    cluster: Any,
    advance: Callable[[int], None] = lambda files: None,
) -> Model:
    if not paths or Path("-") in paths:
        raise SumfitError("A cluster learns from files that its workers can open. Name some.")
    paths = [path.absolute() for path in paths]
    with connected(cluster) as client:
        roles, several = client.submit(_layout, paths[0], reading, pure=False).result()
        model = model if model.summary else replace(model, multilabel=several)
        how = _blank(model), replace(reading, columns={**reading.columns, **roles}), model.labels
        shards = [
            client.submit(_file_shard, p, *how, as_typed, backbone, pure=False) for p in paths
        ]
        learned = _reduced(client, model, shards, advance)
    return learned if as_typed else learning.check_spelling(model, learned)


@contextmanager
def connected(cluster: Any) -> Iterator[Any]:
    require_extra("cluster", "Learning on a cluster", "distributed")
    from distributed import Client, LocalCluster

    if isinstance(cluster, Client):
        yield cluster
    elif cluster == "local":
        # Whoever reaches a scheduler can run code on it, and its web ports default to any address.
        private: dict[str, Any] = {
            "dashboard_address": "127.0.0.1:0",
            "worker_dashboard_address": None,
        }
        options = {
            "host": "127.0.0.1",
            "scheduler_kwargs": {"dashboard": False},
            "silence_logs": "CRITICAL",
        }
        with (
            LocalCluster(threads_per_worker=1, **private | options) as local,
            Client(local) as client,
        ):
            yield client
    else:
        try:
            client = Client(cluster, timeout=15)
        except (OSError, ValueError) as error:
            raise SumfitError(
                f"Cannot reach the scheduler {quoted(cluster)}: {error}. Check its address."
            ) from None
        with client:
            yield client


def _learn_frame(
    model: Model, frame: Any, columns: dict[str, Any], backbone: BackboneSpec | None, cluster: Any
) -> Model:
    label = columns.get("label")
    inputs = columns.get("features") or [
        columns[role] for role in ("text", "image") if role in columns
    ]
    inputs = inputs or [name for name in frame.columns if name != label]
    if missing := [name for name in [*inputs, label] if name not in frame.columns]:
        raise SumfitError(
            f"The data frame has no column {listed(missing)}. Name its label and input among "
            f"{listed(frame.columns)}."
        )
    with connected(cluster) as client:
        parts = client.compute(frame[[*inputs, label]].to_delayed())
        how = _blank(model), "image" in columns, backbone
        shards = [
            client.submit(_frame_shard, part, n, *how, pure=False) for n, part in enumerate(parts)
        ]
        del parts  # so that each partition is freed once it is summed
        return _reduced(client, model, shards, lambda parts: None)


def _blank(model: Model) -> Model:
    """What a worker needs of the model: its settings, encoder and columns, but not its sums."""
    return Model(
        model.settings,
        model.encoder,
        multilabel=model.multilabel,
        annex=Annex(model.columns),
        device=model.device,
    )


def _layout(path: Path, reading: Reading) -> tuple[dict[str, Any], bool]:
    """The first file settles the columns, and whether rows have several labels."""
    source = open_source(path, reading)
    labels = (label for part in islice(source, 1) for label in part.labels or [])
    return dict(source.roles), any(map(is_several, labels))


def _file_shard(
    path: Path,
    blank: Model,
    reading: Reading,
    known: tuple[Any, ...],
    as_typed: bool,
    backbone: Any,
) -> Model:
    source = open_source(path, reading)
    found = survey([source], known, as_typed, learning=True)
    learning.check_vouched(source.name, next(iter(source)), blank, backbone)
    return learning.learn(blank, source, backbone, found.labels)


def _frame_shard(
    frame: Any, number: int, blank: Model, images: bool, backbone: Any
) -> Model | None:
    from sumfit.learners.inputs import examples_of, labels_of

    if not len(frame):
        return None
    reads = "any" if callable(backbone) else "image" if images else blank.reads
    examples = examples_of(frame.iloc[:, :-1], reads)
    examples = replace(
        examples,
        labels=labels_of(frame.iloc[:, -1]),
        columns={**examples.columns, "label": frame.columns[-1]},
        source=f"partition {number} row",
    )
    return learning.learn(blank, [examples], backbone)


def _merged(*shards: Model | None) -> Model | None:
    total = None
    for shard in filter(None, shards):
        total = shard if total is None else merging.merge(total, shard)
    return total


def _reduced(client: Any, model: Model, shards: list[Any], advance: Callable[[int], None]) -> Model:
    """Merge in a tree on the workers. Dask recomputes whatever a dead worker held."""
    from distributed import as_completed

    level, finishing = shards, as_completed(shards)
    while len(level) > 1:
        level = [
            client.submit(_merged, *level[at : at + FAN_IN], pure=False)
            for at in range(0, len(level), FAN_IN)
        ]
    (root,) = level
    shards.clear()  # so that each is freed once it is merged
    for shard in finishing:
        if shard.status == "error":
            shard.result()
        advance(1)
    total = _merged(model if model.summary else None, root.result())
    if total is None:
        raise SumfitError("The data has no rows. Give some.")
    return total
