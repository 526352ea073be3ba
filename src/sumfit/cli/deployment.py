"""The commands that put models to work elsewhere: released, served, copied or exported."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sumfit.cli import options
from sumfit.cli.files import change_model, open_model, save_outcome
from sumfit.data.labels import label_text
from sumfit.display import Report, counted, note, tracked
from sumfit.errors import SumfitError, require_extra
from sumfit.model import Outcome
from sumfit.model.answers import Predictor
from sumfit.model.model import Model
from sumfit.model.records import total_privacy
from sumfit.operations import privacy
from sumfit.storage import Location, copy_streams, redacted_address


def release(
    model: options.ModelPath,
    output: Annotated[str, Argument(metavar="NEW", help="The private model to write.")],
    epsilon: Annotated[float, Option(metavar="X", help="Lower is more private. 1 is strong.")],
    delta: Annotated[
        float, Option(metavar="X", help="Keep it under one over the number of people.")
    ] = 1e-5,
    classes: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="The labels, if they are public.  [default: chosen privately]"),
    ] = None,
    classes_file: Annotated[
        Path | None, Option(metavar="FILE", help="Or a text file with one on each line.")
    ] = None,
    rows_per_person: Annotated[
        int, Option(metavar="N", help="Protect anyone with up to this many rows.")
    ] = 1,
    width: Annotated[
        int | None,
        Option(metavar="N", help="Rows of the covariance to release.  [default: by the settings]"),
    ] = None,
) -> Report:
    """Write a differentially private model.

    MODEL is changed too, to record the privacy that this has spent.
    """
    from sumfit.data.opening import read_label_file  # which loads Arrow

    labels = list(map(label_text, options.split_names(classes)))
    labels += read_label_file(classes_file) if classes_file else []
    public = labels if classes is not None or classes_file else None
    target = Location.of(output)
    private = None

    def spend(source: Model) -> Outcome[Model]:
        """Make the private model, and return its source with the cost recorded."""
        nonlocal private
        done, private = privacy.release(source, epsilon, delta, public, rows_per_person, width)
        return done

    def check_target_is_new() -> None:
        if target.exists():
            raise SumfitError(f"{target} exists. Remove it first, or name another.")

    def hand_over() -> Outcome[Model]:
        """Return the private model to be saved, unless another has taken its place meanwhile."""
        check_target_is_new()
        assert private is not None
        return Outcome(private)

    # The cost is saved before the private model is, so first make sure that this can be written.
    check_target_is_new()
    target.place().edit(target.name, lambda: (None, None))
    facts = change_model(model, spend).facts
    written = save_outcome(output, hand_over)
    return Report(
        facts | written.facts,
        f"Wrote {target}, with {counted(len(facts['kept']), 'class')}, at "
        f"{_guarantee_in_words(total_privacy(written.model.metadata.spends) or {})}. "
        f"{Location.of(model)} has now {spending_in_words(facts['privacy'])}.",
    )


def _guarantee_in_words(privacy: dict[str, Any]) -> str:
    """Return a guarantee's epsilon and delta, and whom it protects."""
    rows = privacy["rows_per_person"]
    whom = "any one row" if rows == 1 else f"anyone with up to {rows:,} rows"
    return f"epsilon {privacy['epsilon']:.10g} and delta {privacy['delta']:.10g} for {whom}"


def spending_in_words(privacy: dict[str, Any]) -> str:
    """Return how much privacy an ordinary model has spent on the releases made from it."""
    releases = counted(len(privacy["releases"]), "release")
    return f"spent {_guarantee_in_words(privacy)}, in {releases}"


def protection_in_words(privacy: dict[str, Any]) -> str:
    """Return what a private model guarantees, which may be a merge of several releases."""
    if len(parts := privacy["releases"]) == 1:
        return _guarantee_in_words(privacy)
    weakest = privacy | {key: max(part[key] for part in parts) for key in ("epsilon", "delta")}
    return (
        f"{len(parts):,} releases, each with at most {_guarantee_in_words(weakest)}; for someone "
        f"who is in them all, epsilon {privacy['epsilon']:.10g} and delta {privacy['delta']:.10g}"
    )


def serve(
    store: Annotated[str, Argument(metavar="STORE", help="A folder, or postgresql://...")],
    port: Annotated[int, Option(metavar="N", min=0, max=65535)] = 8000,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but loopback needs a key.")
    ] = "127.0.0.1",
    workers: Annotated[int, Option(metavar="N", min=1, help="How many processes.")] = 1,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="SUMFIT_API_KEY", help="A key for everything.")
    ] = None,
    keys: Annotated[Path | None, Option(metavar="FILE", help="Limited keys, in TOML.")] = None,
    backbone: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="An encoder to run, or none. Repeat it for more.  [default: for texts]",
        ),
    ] = None,
    budget: Annotated[
        str, Option(metavar="SIZE", help="New streams' budget, and the cap.")
    ] = "16MiB",
    memory: Annotated[
        str, Option(metavar="NAME", help="The form of memory for new streams.")
    ] = "exact",
    cache: Annotated[
        str, Option(metavar="SIZE", help="Each worker's memory for readouts.")
    ] = "256MiB",
    max_streams: Annotated[
        int, Option(metavar="N", min=0, help="The most in the store.")
    ] = 100_000,
    request_memory: Annotated[
        str | None, Option(metavar="SIZE", help="The most for one request.  [default: 256MiB]")
    ] = None,
    timeout: Annotated[
        int, Option(metavar="SECONDS", min=1, help="For a stalled client, and for shutting down.")
    ] = 10,
    device: options.Device = None,
) -> None:
    """Serve a store's streams over HTTP."""
    require_extra("serve", "The server", "pydantic", "uvicorn", "prometheus_client", "psutil")
    from sumfit import server
    from sumfit.server.config import Config, Grant, read_grants

    grants = read_grants(keys) if keys else []
    grants += [] if api_key is None else [Grant.of(api_key)]
    backbones = [name for name in backbone if name != "none"] if backbone else None
    limits = max_streams, request_memory, timeout
    config = Config(store, backbones, budget, memory, cache, device, grants, *limits)
    server.serve(config, host, port, workers)


def copy(
    source: Annotated[str, Argument(metavar="FROM", help="A folder, or postgresql://...")],
    target: Annotated[str, Argument(metavar="TO", help="Likewise. It is created if need be.")],
    names: Annotated[
        list[str] | None, Argument(metavar="[NAME]...", help="By default all.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace streams that differ.")] = False,
    delete: Annotated[bool, Option("--delete", help="Remove streams that FROM lacks.")] = False,
) -> Report:
    """Copy streams from one store to another, as for a backup."""

    def with_progress(streams: Sequence[str]) -> Iterator[str]:
        return tracked(streams, "Copying", len(streams), lambda _: 1)

    done, notes = copy_streams(source, target, names, overwrite, delete, with_progress)
    for remark in notes:
        note(remark)
    copied = f"Copied {counted(done['copied'], 'stream')} to {redacted_address(target)}"
    others = f"{done['unchanged']:,} unchanged and {done['deleted']:,} deleted"
    return Report(done, f"{copied}; {others}.")


def export(
    model: options.ModelPath,
    output: Annotated[Path, Argument(metavar="FILE", help="The .onnx file to write.")],
) -> Report:
    """Write an ONNX graph from embeddings to probabilities."""
    if output.resolve() == Location.of(model).resolve():
        raise SumfitError(f"{output} is the model. Name a new file ending in .onnx.")
    opened = open_model(Model, model)
    Predictor.of(opened).export(output)
    facts = {"dim": opened.dim, "classes": opened.classes, "bytes": output.stat().st_size}
    words = f"Wrote {output}: {opened.dim} numbers in, {len(opened.classes)} probabilities out."
    return Report(facts, words)
