"""Learning on Dask: each worker sums its own rows, and only summaries travel."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from sumfit.data import Examples, Reading
from sumfit.data.arguments import examples_of
from sumfit.data.columns import used_columns
from sumfit.data.labels import is_several, labels_of, printed_list
from sumfit.data.opening import Dataset, check_distinct
from sumfit.data.parsing import column_from, days_of
from sumfit.data.source import ReadOptions, choose_columns, task_columns
from sumfit.encoders.kinds import COLUMN_KINDS
from sumfit.errors import SumfitError, listed, quoted, require_extra
from sumfit.model import Outcome
from sumfit.model.ids import ids_of
from sumfit.model.ledger import Ledger
from sumfit.model.model import Model
from sumfit.model.tasks import tasks_of
from sumfit.operations import learning, merging
from sumfit.operations.differences import Differences, Listing
from sumfit.operations.starting import settled_by, without_rows
from sumfit.operations.syncing import Choices, NewRows, learn_by_id, nothing_learned, unless_empty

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
    id_column: str | None = None,
    mirror: bool = False,
    only_new: bool = False,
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
        id_column: The column of IDs. A row replaces the one that has its ID. By default it is the
            one that the model last had.
        mirror: Also remove the rows whose IDs are not in the data.
        only_new: With no IDs, pass over the inputs that the model has.
        labels_as_typed: In files, accept labels that look like IDs or differ only in case.
        force: Learn a file even if the model has most of its rows, or let a mirror remove most.

    Returns:
        The estimator.
    """

    def operation(model: Model) -> Outcome[Model]:
        columns = choose_columns(
            model.columns, label=label, text=text, image=image, features=features
        )
        columns |= task_columns(model.columns, task, task_column, time_column)
        ids = id_column or model.columns.get("id")
        choices = Choices(task, labels_as_typed, force, mirror, only_new)
        if hasattr(data, "to_delayed"):
            columns |= {"id": ids} if ids else {}
            return _learn_frame(model, data, columns, cluster, replace(choices, as_typed=True))
        paths = [Path(data)] if isinstance(data, str | os.PathLike) else list(map(Path, data))
        kinds = model.asked_columns if isinstance(model.asked_columns, Mapping) else {}
        options = ReadOptions(columns, kinds, model.blank, model.uses_extra_columns, id_column=ids)
        return learn_files(model, paths, options.as_recorded(model.columns), cluster, choices)

    estimator._change(operation, creates=True)
    return estimator


def learn_files(
    model: Model,
    paths: list[Path],
    options: ReadOptions,
    cluster: Any,
    choices: Choices,
    advance: Callable[[int], None] = lambda files: None,
) -> Outcome[Model]:
    """Learn each file on a worker, as ``syncing.learn`` would. Call ``advance`` as each ends."""
    if not paths or Path("-") in paths:
        raise SumfitError("A cluster learns from files that its workers can open. Name some.")
    check_distinct(paths)
    with connected(cluster) as client:
        submit, blank = partial(client.submit, pure=False), without_rows(model)
        first = submit(_open_first_file, paths[0].absolute(), options)
        options = submit(itemgetter(0), first).result()
        if model.blank:
            blank = _start_on_worker(client, blank, [submit(itemgetter(1), first)]).model
        opened = options, model.labels, choices.as_typed
        files = {str(path): partial(Dataset, [path.absolute()], *opened) for path in paths}
        job = _Job(client, blank, files, choices, advance)
        return job.learn(model, has_ids=options.id_column is not None)


def _learn_frame(
    model: Model, frame: Any, columns: dict[str, Any], cluster: Any, choices: Choices
) -> Outcome[Model]:
    """Learn each partition of a Dask data frame on a worker. ``columns`` are those chosen."""
    label = columns.get("label")
    targets: dict[str, Any] = {
        role: columns[role] for role in ("id", "task", "time") if role in columns
    }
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
        batches = dict(enumerate(read_parts(start.model, start.model.columns)))
        parts.clear()  # so that each partition is freed once it is summed
        if start.model.blank:
            raise SumfitError("The data has no rows. Give some.")
        outcome = _Job(client, start.model, batches, choices).learn(model, "id" in targets)
    return replace(outcome, notes=[*start.notes, *outcome.notes])


@dataclass
class _Job:
    """Rows on the workers, and the model with no rows from which each one's shard starts."""

    client: Any
    blank: Model
    sources: dict[Any, Any]
    """By a file's name, the function that opens it. Or by number, the future of a partition."""
    choices: Choices
    advance: Callable[[int], None] = lambda files: None

    def learn(self, model: Model, has_ids: bool) -> Outcome[Model]:
        """Learn the rows, or with IDs those that differ from the model's."""
        settled = self.blank if model.blank else model
        self.choices.check(settled, has_ids)
        if not has_ids:
            done = self._summed(model, model.ledger if self.choices.only_new else None)
            return replace(done, is_dry_run=self.choices.dry_run)
        submit, shared = partial(self.client.submit, pure=False), (self.blank, model.labels[:1])
        futures = [submit(_listing_of, source, *shared) for source in self.sources.values()]
        if not (listing := Listing.joined(self.client.gather(futures))).batches:
            raise SumfitError("The data has no rows. Give some.")
        return learn_by_id(model, settled, listing, self._summed, self.choices)

    def _summed(self, model: Model, choice: Differences | Ledger | None) -> Outcome[Model]:
        """Sum the chosen rows of each source into a shard, and add all those to the model."""
        submit, names = partial(self.client.submit, pure=False), list(self.sources)
        task = learning.default_task(model, self.choices.task)
        shared = self.blank, task, choice and self.client.scatter([choice], hash=False)[0]
        shards = [submit(_learn_shard, self.sources.pop(name), *shared) for name in names]
        file_ledgers = {
            name: submit(attrgetter("model.ledger"), shard)
            for name, shard in zip(names, shards, strict=True)
            if isinstance(name, str)
        }
        total, ledger = _merge_in_tree(self.client, shards), Ledger() if choice else model.ledger
        ledger_bytes = model.budget_plan(model.tasks).ledger_bytes()
        for name in list(file_ledgers):
            file_ledger = file_ledgers.pop(name).result()
            if not (self.choices.force or isinstance(choice, Differences)):
                learning.check_not_learned(ledger, file_ledger, name)
            ledger = ledger.plus(file_ledger).thinned(ledger_bytes, len(model.labels))
            self.advance(1)
        if (summed := total.result()).model.rows:
            done = merging.learn_shard(model, summed, as_typed=self.choices.as_typed)
        elif summed.facts["unchanged"]:
            done = nothing_learned(model)
        else:
            raise SumfitError("The data has no rows. Give some.")
        passed = {"unchanged": summed.facts["unchanged"]} if isinstance(choice, Ledger) else {}
        return replace(done, facts=done.facts | passed)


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


def _batches_in(source: Any) -> Iterable[Examples]:
    """Return the batches of a file, given the function that opens it, or of a partition."""
    return source() if callable(source) else [source] if source else []


def _listing_of(source: Any, blank: Model, labels: Sequence[Any]) -> Listing:
    """Return what is compared of a source's rows, for a model with labels like these."""
    batches = _batches_in(source)
    ids_left_out = batches.ids_left_out if isinstance(batches, Dataset) else []
    return Listing.of(blank, batches, labels, ids_left_out)


def _read_partition(
    part: Any, number: int, reading: Reading, targets: Mapping[str, Any], multilabel: bool
) -> Examples | None:
    """Return a partition as a batch, or None if it is empty. Its last columns are ``targets``."""
    if not len(part):
        return None
    examples = examples_of(part.iloc[:, : -len(targets)], reading)
    labels, source = labels_of(part.iloc[:, -1]), f"partition {number} row"
    tasks = part.iloc[:, -2] if targets.keys() & {"task", "time"} else None
    if "time" in targets:
        where = f"{source} {{}}".format
        tasks = days_of(column_from(tasks, where), "", where)
    return replace(
        examples,
        labels=list(map(_original_label, labels)) if multilabel else labels,
        tasks=tasks_of(tasks, len(part)),
        ids=ids_of(part.iloc[:, -len(targets)]) if "id" in targets else None,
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


def _learn_shard(
    source: Any, blank: Model, task: Any, choice: Differences | Ledger | None
) -> Outcome[Model]:
    """Return a shard of a source's rows: all, or the wanted ones, or those that a ledger lacks.

    A backbone that is a function is left out: it need not travel, nor be compared with its copies.
    """
    rows: Any = _batches_in(source)
    if isinstance(choice, Differences):
        rows = choice.rows_to_learn(blank, rows)
    elif choice:
        rows = NewRows(blank, choice, rows)
    shard, cut = replace(blank, is_shard=True), 0
    if batches := unless_empty(rows):
        coming = getattr(rows, "coming", None)
        done = learning.learn(shard, batches, as_typed=True, task=task, coming=coming)
        shard, cut = done.model, done.facts["cut"]
    encoder = shard.encoder and replace(shard.encoder, function=None)
    facts = {"cut": cut, "unchanged": getattr(rows, "passed", 0)}
    return Outcome(replace(shard, encoder=encoder, backbone=None), facts)


def _merge(*shards: Outcome[Model]) -> Outcome[Model]:
    """Return the sum of the shards, and of their counts."""
    models = [shard.model for shard in shards if shard.model.rows] or [shards[0].model]
    total = reduce(lambda a, b: merging.merge(a, b, force=True).model, models)
    return Outcome(total, {name: sum(s.facts[name] for s in shards) for name in shards[0].facts})
