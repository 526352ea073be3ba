"""Learning on Dask: each worker sums its own rows, and only summaries travel."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from sumfit.data.arguments import examples_of
from sumfit.data.columns import used_columns
from sumfit.data.examples import Examples, Reading
from sumfit.data.labels import is_several, labels_of, printed_list
from sumfit.data.opening import Dataset, check_distinct
from sumfit.data.parsing import column_from, days_of
from sumfit.data.source import ReadOptions, choose_columns, task_columns
from sumfit.encoders.kinds import COLUMN_KINDS
from sumfit.errors import SumfitError, listed, quoted, require_extra
from sumfit.model import Outcome
from sumfit.model.model import Model
from sumfit.model.tasks import tasks_of
from sumfit.operations import learning, merging
from sumfit.operations.starting import settled_by, without_rows

if TYPE_CHECKING:
    from sumfit.estimators.classifiers import IncrementalClassifier

Estimator = TypeVar("Estimator", bound="IncrementalClassifier")

FAN_IN = 4  # how many shards one job merges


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
    """Learn labelled rows as ``partial_fit`` does, spread over a Dask cluster.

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
        kinds = model.asked_columns if isinstance(model.asked_columns, Mapping) else {}
        options = ReadOptions(columns, kinds, model.blank, model.uses_extra_columns)
        options = options.as_recorded(model.columns)
        return learn_files(
            model, paths, options, cluster, task=task, as_typed=labels_as_typed, force=force
        )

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
    """Learn each file on a worker, as ``learning.learn`` would. Call ``advance`` as each ends."""
    if not paths or Path("-") in paths:
        raise SumfitError("A cluster learns from files that its workers can open. Name some.")
    check_distinct(paths)
    with connected(cluster) as client:
        submit, blank = partial(client.submit, pure=False), without_rows(model)
        first = submit(_open_first_file, paths[0].absolute(), options)
        options = submit(itemgetter(0), first).result()
        if model.blank:
            blank = _start_on_worker(client, blank, [submit(itemgetter(1), first)]).model
        shared = blank, options, model.labels, as_typed, learning.default_task(model, task)
        shards = [submit(_learn_file, path.absolute(), *shared) for path in paths]
        file_ledgers = client.map(attrgetter("model.ledger"), shards, pure=False)
        total, ledger, notes = _merge_in_tree(client, shards), model.ledger, []
        ledger_bytes = model.budget_plan(model.tasks).ledger_bytes()
        for path in paths:
            file_ledger = file_ledgers.pop(0).result()
            notes += learning.check_not_learned(ledger, file_ledger, str(path), force)
            ledger = ledger.plus(file_ledger).thinned(ledger_bytes, len(model.labels))
            advance(1)
        outcome = merging.learn_shard(model, total.result(), as_typed=as_typed)
    return replace(outcome, notes=[*notes, *outcome.notes])


def _learn_frame(
    model: Model, frame: Any, columns: dict[str, Any], cluster: Any, task: Any
) -> Outcome[Model]:
    """Learn each partition of a Dask data frame on a worker. ``columns`` are those chosen."""
    label = columns.get("label")
    targets: dict[str, Any] = {role: columns[role] for role in ("task", "time") if role in columns}
    targets["label"] = label
    inputs = used_columns(columns) or [n for n in frame.columns if n not in targets.values()]
    if missing := [name for name in [*inputs, *targets.values()] if name not in frame.columns]:
        raise SumfitError(
            f"The data frame has no column {listed(missing)}. Name its label and input among "
            f"{listed(frame.columns)}."
        )
    named_kind = next((kind for role, kind in COLUMN_KINDS.items() if role in columns), None)
    with connected(cluster) as client:
        submit, start = partial(client.submit, pure=False), Outcome(without_rows(model))
        parts = client.compute(frame[[*inputs, *targets.values()]].to_delayed())

        def read_parts(blank: Model, known: Mapping[str, Any]) -> Iterator[Any]:
            reading = blank.reading._replace(kind=blank.reads or named_kind, columns=known)
            for number, part in enumerate(parts):
                yield submit(_read_partition, part, number, reading, targets, blank.multilabel)

        if model.blank:  # any one partition may happen to hold only single labels
            lists = client.gather([submit(_has_label_lists, part, label) for part in parts])
            blank = replace(start.model, multilabel=any(lists))
            has_names = all(isinstance(name, str) for name in inputs)
            start = _start_on_worker(client, blank, read_parts(blank, columns if has_names else {}))
        shards = [
            submit(_learn_shard, start.model, [batch], task)
            for batch in read_parts(start.model, start.model.columns)
        ]
        parts.clear()  # so that each partition is freed once it is summed
        total = _merge_in_tree(client, shards).result()
    if total is None:
        raise SumfitError("The data has no rows. Give some.")
    outcome = merging.learn_shard(model, total, as_typed=True)
    return replace(outcome, notes=[*start.notes, *outcome.notes])


@contextmanager
def connected(cluster: Any) -> Iterator[Any]:
    """Yield the Dask client given, or one for an address or a local cluster. Raise if unreached."""
    require_extra("cluster", "Learning on a cluster", "distributed")
    from distributed import Client, LocalCluster

    if isinstance(cluster, Client):
        yield cluster
    elif cluster == "local":
        import dask

        # Dask sets these for its workers, such as OMP_NUM_THREADS, by setting them in this process.
        names = dask.config.get("distributed.nanny.pre-spawn-environ")
        before = {name: os.environ[name] for name in names if name in os.environ}
        # Whoever reaches a scheduler can run code on it, and its web ports default to any address.
        local = LocalCluster(
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address=None,
            scheduler_kwargs={"dashboard": False},
            silence_logs="CRITICAL",
        )
        try:
            with local, Client(local) as client:
                yield client
        finally:
            for name in names:
                os.environ.pop(name, None)
            os.environ.update(before)
    else:
        try:
            client = Client(cluster, timeout=15)
        except (OSError, ValueError) as error:
            raise SumfitError(
                f"Cannot reach the scheduler {quoted(cluster)}: {error}. Check its address."
            ) from None
        with client:
            yield client


def _start_on_worker(client: Any, blank: Model, batches: Iterable[Any]) -> Outcome[Model]:
    """Let the first batch that has rows choose the encoder, columns and form for all workers.

    ``batches`` are futures. The outcome has that batch's notes on how it was read.
    """
    for batch in batches:
        if client.submit(bool, batch).result():
            found = client.submit(settled_by, blank, batch, pure=False).result()
            function = blank.backbone if callable(blank.backbone) else None
            encoder = found.encoder and replace(found.encoder, function=function)
            notes = client.submit(attrgetter("notes"), batch).result()
            return Outcome(replace(found, encoder=encoder, backbone=blank.backbone), notes=notes)
    return Outcome(blank)


def _merge_in_tree(client: Any, shards: list[Any]) -> Any:
    """Merge on the workers, and empty the list so that each shard is freed once it is merged.

    Dask recomputes whatever a dead worker held.
    """
    while len(shards) > 1:
        groups = range(0, len(shards), FAN_IN)
        shards[:] = [client.submit(_merge, *shards[n : n + FAN_IN], pure=False) for n in groups]
    return shards.pop()


# The functions below run on the workers.


def _open_first_file(path: Path, options: ReadOptions) -> tuple[ReadOptions, Examples]:
    """Return the options that give every file this one's columns, and its first batch."""
    rows = Dataset([path], options)
    return options.after(rows.sources[0]), next(iter(rows))


def _learn_file(
    path: Path, blank: Model, options: ReadOptions, labels: Any, as_typed: bool, task: Any
) -> Outcome[Model] | None:
    """Return a shard of one file's rows. ``labels`` are those that the model has already."""
    rows = Dataset([path], options, labels, as_typed)
    return _learn_shard(blank, rows, task, coming=rows.coming)


def _read_partition(
    part: Any, number: int, reading: Reading, targets: Mapping[str, Any], multilabel: bool
) -> Examples | None:
    """Return a partition as a batch, or None if it is empty. Its last columns are ``targets``."""
    if not len(part):
        return None
    examples = examples_of(part.iloc[:, : -len(targets)], reading)
    labels, source = labels_of(part.iloc[:, -1]), f"partition {number} row"
    tasks = part.iloc[:, -2] if len(targets) > 1 else None
    if "time" in targets:
        where = f"{source} {{}}".format
        tasks = days_of(column_from(tasks, where), "", where)
    return replace(
        examples,
        labels=list(map(_original_label, labels)) if multilabel else labels,
        tasks=tasks_of(tasks, len(part)),
        columns={**examples.columns, **{role: str(name) for role, name in targets.items()}},
        source=source,
    )


def _has_label_lists(part: Any, label: str) -> bool:
    """Return whether any row of a partition has a list in its ``label`` column."""
    return any(is_several(_original_label(cell)) for cell in part[label])


def _original_label(label: Any) -> Any:
    """Return a label, or the list that Dask printed it from. Raise if it was a tuple or a set."""
    if not isinstance(label, str):
        return label
    if label[:1] + label[-1:] in ("()", "{}") and printed_list(f"[{label[1:-1]}]") is not None:
        raise SumfitError(
            f"The label {quoted(label)} looks like a tuple or set that Dask has turned into text. "
            "Give several labels as a list. If it is one label, rename it."
        )
    items = printed_list(label)
    return label if items is None else items


def _learn_shard(blank: Model, batches: Any, task: Any, **more: Any) -> Outcome[Model] | None:
    """Return a shard of the batches' rows, or None for an empty partition.

    A backbone that is a function is left out: it need not travel, nor be compared with its copies.
    """
    if batches == [None]:
        return None
    done = learning.learn(replace(blank, is_shard=True), batches, as_typed=True, task=task, **more)
    encoder = done.model.encoder and replace(done.model.encoder, function=None)
    return replace(done, model=replace(done.model, encoder=encoder, backbone=None))


def _merge(*shards: Outcome[Model] | None) -> Outcome[Model] | None:
    """Return the sum of the shards that have rows, or None if none has."""
    present = [shard for shard in shards if shard]
    if not present:
        return None
    total = reduce(lambda a, b: merging.merge(a, b, force=True).model, (s.model for s in present))
    return Outcome(total, {"cut": sum(shard.facts["cut"] for shard in present)})
