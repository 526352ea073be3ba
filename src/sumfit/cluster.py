"""Learning on Dask: each worker sums its own rows, and only summaries travel."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from sumfit.data.arguments import examples_of
from sumfit.data.columns import IGNORE, TEXT_FIELD, all_kinds, names_in_role
from sumfit.data.examples import Examples
from sumfit.data.labels import is_several, labels_of, printed_list
from sumfit.data.opening import Dataset, check_distinct
from sumfit.data.parsing import column_from, days_of
from sumfit.data.source import ReadOptions, choose_columns, task_columns
from sumfit.encoders.kinds import COLUMN_KINDS
from sumfit.errors import SumfitError, listed, quoted, require_extra
from sumfit.model import learning
from sumfit.model.model import Model
from sumfit.model.shell import Outcome
from sumfit.model.starting import settled_by, without_rows
from sumfit.model.task_names import tasks_of

if TYPE_CHECKING:
    from sumfit.estimators.classifiers import IncrementalClassifier

Estimator = TypeVar("Estimator", bound="IncrementalClassifier")

FAN_IN = 4


def learn_on_cluster(
    estimator: Estimator,
    data: Any,
    cluster: Any = "local",
    *,
    text: str | Sequence[str] | None = None,
    image: str | None = None,
    features: Sequence[str] | None = None,
    label: str | None = None,
    task: Any = None,
    task_column: str | None = None,
    time_column: str | None = None,
    labels_as_typed: bool = False,
    force: bool = False,
) -> Estimator:
    """``partial_fit``, spread over a Dask cluster.

    Args:
        estimator: The classifier to add to.
        data: A list of files, which every worker sees at the same paths and reads as the command
            line does. Or a Dask data frame.
        cluster: A Dask client, a scheduler's address, or ``"local"``. A local cluster's processes
            import the calling script, so call this under ``if __name__ == "__main__":``.
        text, image, features: The column or columns of the input. In a data frame, that is by
            default all but the label.
        label: The column of labels, which a data frame needs.
        task, task_column, time_column: The task of all the rows, or the column of each row's task
            or time.
        labels_as_typed: In files, accept labels that look like IDs or differ only in case.
        force: Learn a file even if the model already has all its rows.

    Returns:
        The estimator.
    """

    def operation(model: Model) -> Outcome[Model]:
        columns = choose_columns(
            model.columns, label=label, text=text, image=image, features=features
        )
        columns |= task_columns(model.columns, task, task_column, time_column)
        if hasattr(data, "to_delayed"):
            return _learn_frame(model, data, columns, cluster, learning.default_task(model, task))
        paths = [Path(data)] if isinstance(data, str | os.PathLike) else list(map(Path, data))
        options = ReadOptions(
            columns,
            model.asked_columns if isinstance(model.asked_columns, Mapping) else {},
            is_new=model.blank,
            mixes=model.mixes,
        ).as_recorded(model.columns)
        guards: dict[str, Any] = {"as_typed": labels_as_typed, "force": force}
        return learn_files(model, paths, options, cluster, task=task, **guards)

    estimator._change(operation, creates=True)
    return estimator


def learn_files(
    model: Model,
    paths: list[Path],
    options: ReadOptions,
    cluster: Any,
    *,
    task: Any = None,
    as_typed: bool = False,
    force: bool = False,
    advance: Callable[[int], None] = lambda files: None,
) -> Outcome[Model]:
    """``learning.learn`` with each file on a worker. ``advance`` is called as each is done."""
    if not paths or Path("-") in paths:
        raise SumfitError("A cluster learns from files that its workers can open. Name some.")
    check_distinct(paths)
    with connected(cluster) as client:
        first = client.submit(_first_rows, paths[0].absolute(), options, pure=False)
        roles, blank = client.submit(itemgetter(0), first).result(), without_rows(model)
        if model.blank:
            blank = _settled(client, blank, [client.submit(itemgetter(1), first)])
        how = (
            blank,
            options.after(roles),
            model.labels,
            as_typed,
            learning.default_task(model, task),
        )
        shards = [client.submit(_file_shard, path.absolute(), *how, pure=False) for path in paths]
        ledgers = client.map(attrgetter("model.ledger"), shards, pure=False)
        root, ledger, notes = _merge_in_tree(client, shards), model.ledger, []
        most = model.allotment(model.tasks).ledger_share()
        for path in paths:
            own = ledgers.pop(0).result()
            notes += learning.check_not_learned(ledger, own, str(path), force)
            ledger = ledger.plus(own).thinned(most, len(model.labels))
            advance(1)
        outcome = learning.learn_shard(model, root.result(), as_typed=as_typed)
    return replace(outcome, notes=[*notes, *outcome.notes])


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
    model: Model, frame: Any, columns: dict[str, Any], cluster: Any, task: Any
) -> Outcome[Model]:
    label, role = columns.get("label"), next((r for r in COLUMN_KINDS if r in columns), None)
    inputs = [name for name, kind in all_kinds(columns).items() if kind != IGNORE]
    inputs = [columns["image"]] if role == "image" else inputs
    others = {own: columns[own] for own in ("task", "time") if own in columns} | {"label": label}
    inputs = inputs or [name for name in frame.columns if name not in others.values()]
    if missing := [name for name in [*inputs, *others.values()] if name not in frame.columns]:
        raise SumfitError(
            f"The data frame has no column {listed(missing)}. Name its label and input among "
            f"{listed(frame.columns)}."
        )
    with connected(cluster) as client:
        blank = without_rows(model)
        if model.blank:  # any one partition may happen to hold only single labels
            lists = client.map(_has_lists, client.compute(frame[label].to_delayed()), pure=False)
            blank = replace(blank, multilabel=any(client.gather(lists)))
        parts = client.compute(frame[[*inputs, *others.values()]].to_delayed())
        texts = dict.fromkeys(names_in_role(columns.get(TEXT_FIELD, [])), TEXT_FIELD)
        if model.blank:  # lazily, since the first partition that has rows settles all the others
            asked = blank.asked_columns if isinstance(blank.asked_columns, Mapping) else {}
            first = blank.with_asked_columns({**texts, **asked}) if texts else blank
            batches = (
                client.submit(_frame_rows, p, n, first, role, others, pure=False)
                for n, p in enumerate(parts)
            )
            blank = _settled(client, blank, batches)
        rows = [
            client.submit(_frame_rows, p, n, blank, role, others, pure=False)
            for n, p in enumerate(parts)
        ]
        shards = [client.submit(_frame_shard, own, blank, task, pure=False) for own in rows]
        del parts, rows  # so that each partition is freed once it is summed
        total = _merge_in_tree(client, shards).result()
    if total is None:
        raise SumfitError("The data has no rows. Give some.")
    return learning.learn_shard(model, total, as_typed=True)


def _settled(client: Any, blank: Model, batches: Iterable[Any]) -> Model:
    """Let the first batch that has rows choose the encoder, columns and form for all workers."""
    for rows in batches:
        if client.submit(bool, rows).result():
            found = client.submit(settled_by, blank, rows, pure=False).result()
            function = blank.backbone if callable(blank.backbone) else None
            encoder = found.encoder and replace(found.encoder, function=function)
            return replace(found, encoder=encoder, backbone=blank.backbone)
    return blank


def _first_rows(path: Path, options: ReadOptions) -> tuple[dict[str, Any], Examples | None]:
    """The first file's columns, which the others must have, and its first batch."""
    rows = Dataset([path], options)
    return dict(rows.sources[0].roles), next(iter(rows))


def _file_shard(
    path: Path,
    blank: Model,
    options: ReadOptions,
    known: tuple[Any, ...],
    as_typed: bool,
    task: Any,
) -> Outcome[Model]:
    rows = Dataset([path], options, known, as_typed)
    return _shard(blank, rows, task=task, coming=rows.coming)


def _frame_rows(
    frame: Any, number: int, blank: Model, role: str | None, others: Mapping[str, Any]
) -> Examples | None:
    """``others`` are the columns that are no input, by role."""
    if not len(frame):
        return None
    reading = blank.reading._replace(kind=blank.reads or COLUMN_KINDS.get(role or ""))
    examples = examples_of(frame.iloc[:, : -len(others)], reading)
    labels, source = labels_of(frame.iloc[:, -1]), f"partition {number} row"
    tasks = tasks_of(frame.iloc[:, -2], len(frame)) if "task" in others else None
    if "time" in others:
        where = f"{source} {{}}".format
        times = column_from(frame.iloc[:, -2], where)
        tasks = tasks_of(days_of(times, "", where), len(frame))
    return replace(
        examples,
        labels=list(map(_original_label, labels)) if blank.multilabel else labels,
        tasks=tasks,
        columns={**examples.columns, **{own: str(name) for own, name in others.items()}},
        source=source,
    )


def _frame_shard(rows: Examples | None, blank: Model, task: Any) -> Outcome[Model] | None:
    return _shard(blank, [rows], task=task) if rows else None


def _has_lists(labels: Any) -> bool:
    return any(is_several(_original_label(label)) for label in labels)


def _original_label(label: Any) -> Any:
    """Dask turns a column of lists into their printed text, unless it is told not to."""
    if not isinstance(label, str):
        return label
    if label[:1] + label[-1:] in ("()", "{}") and printed_list(f"[{label[1:-1]}]") is not None:
        raise SumfitError(
            f"The label {quoted(label)} looks like a tuple or set that Dask has turned into text. "
            "Give several labels as a list. If it is one label, rename it."
        )
    items = printed_list(label)
    return label if items is None else items


def _shard(blank: Model, batches: Iterable[Examples], **more: Any) -> Outcome[Model]:
    """A backbone that is a function need not travel back, nor be compared with its own copies."""
    done = learning.learn(replace(blank, is_shard=True), batches, as_typed=True, **more)
    encoder = done.model.encoder and replace(done.model.encoder, function=None)
    return replace(done, model=replace(done.model, encoder=encoder, backbone=None))


def _merge_in_tree(client: Any, shards: list[Any]) -> Any:
    """Merge on the workers, and empty the list so that each shard is freed once it is merged.

    Dask recomputes whatever a dead worker held.
    """
    while len(shards) > 1:
        groups = range(0, len(shards), FAN_IN)
        shards[:] = [client.submit(_merge, *shards[n : n + FAN_IN], pure=False) for n in groups]
    return shards.pop()


def _merge(*shards: Outcome[Model] | None) -> Outcome[Model] | None:
    present = [shard for shard in shards if shard]
    if not present:
        return None
    total = reduce(lambda a, b: learning.merge(a, b, force=True).model, (s.model for s in present))
    return Outcome(total, {"cut": sum(shard.facts["cut"] for shard in present)})
