"""The command ``label``, which opens the labelling page."""

import signal
import sys
import webbrowser
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from glob import escape
from pathlib import Path
from threading import Thread
from typing import Annotated

from threadpoolctl import threadpool_limits
from typer import Argument, Option

from sumfit.cli import files, options
from sumfit.cli.options import DataFlags, ModelPath
from sumfit.display import counted, note, say
from sumfit.errors import SumfitError, listed
from sumfit.labelling import USUAL_PORT, PageServer
from sumfit.labelling.background import Background, Questions
from sumfit.labelling.journal import Journal
from sumfit.labelling.project import Project, journal_path
from sumfit.labelling.rows import Rows
from sumfit.model.model import Model
from sumfit.storage import Location


def label(
    model: ModelPath,
    data: Annotated[
        Path, Argument(metavar="DATA", help="A table, or a folder of images or texts.")
    ],
    flags: DataFlags,
    port: Annotated[
        int | None,
        Option(metavar="N", min=0, max=65535, help=f"[default: {USUAL_PORT}, or any that is free]"),
    ] = None,
    no_browser: Annotated[
        bool, Option("--no-browser", help="Only print the page's address.")
    ] = False,
    budget: options.Budget = None,
    method: options.Method = None,
    embeddings: options.Embeddings = None,
    id_column: options.IdColumn = None,
) -> None:
    """Label rows in the browser, while a model learns."""
    opening = open_project(model, data, flags, method, budget, embeddings, id_column)
    with PageServer.on(port) as server, opening as project:
        server.show(project, questions := Questions(project))
        total = len(project.rows.order)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        sys.setswitchinterval(0.001)  # so that no thread keeps a person's call waiting for long
        # Idle BLAS threads would spin against the encoder.
        with threadpool_limits(1), Background(project, questions), suppress(KeyboardInterrupt):
            say(f"Label {counted(total, 'row')} at {server.url} (Ctrl-C stops).")
            sys.stdout.flush()
            if not no_browser:  # in a thread, since a terminal's browser would not return
                Thread(target=webbrowser.open, args=[server.invitation()], daemon=True).start()
            server.serve_forever()
        project.finish()
    labelled, classes = int(project.is_labelled.sum()), len(project.model.classes)
    saved = f" {project.where} has {counted(classes, 'label')}." if classes else ""
    say(f"Labelled so far: {labelled:,} of {total:,}.{saved} To go on, run this again.")


@contextmanager
def open_project(
    model: str,
    data: Path,
    flags: DataFlags,
    method: str | None = None,
    budget: str | None = None,
    embeddings: bool | None = None,
    id_column: str | None = None,
) -> Iterator[Project]:
    """Read the data, with the labels that some rows may have, and hold its journal."""
    if str(data) == "-" or data.is_fifo():
        raise SumfitError("Answers are kept beside the data, so save that as a file first.")

    def open_model() -> Model:
        opened = files.open_or_start(model, flags, method, None, budget=budget)
        return opened.with_asked_columns(files.numbers_read_as(embeddings))

    where, before = Location.of(model), open_model()
    dataset = files.open_data(
        [data],
        flags,
        before,
        labelled=bool(flags.label),
        partly_labelled=True,
        uses_extra_columns=before.uses_extra_columns,
        id_column=files.id_column_for(before, id_column),
    )
    rows = Rows(dataset, before)
    if len(rows.header or ()) > 1 and not rows.label_columns:
        note(f"{rows.name}: no column of labels. If it has one, name that with --label.")
    with closing(_open_journal(data, where)) as journal:
        yield Project(rows, journal, where, open_model, cache(note))  # which says each remark once


def _open_journal(data: Path, where: Location) -> Journal:
    """Open the journal, and say where it is. Beside a new one, name those for other models."""
    path = journal_path(data, where)
    others = [other.name for other in path.parent.glob(f"{escape(data.resolve().name)}.*.sqlite")]
    if others and not path.exists():
        note(
            f"Answers for other models are in {listed(others)}. If one is this model's, from "
            f"before it was moved, stop and rename that to {path.name}."
        )
    note(f"Answers are kept in {path}, which is as sensitive as the data.")
    return Journal(path)
