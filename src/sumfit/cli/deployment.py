"""The commands that put models to work elsewhere."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sumfit.cli import options
from sumfit.cli.model_files import located, open_model
from sumfit.cli.screen import note, result, tracked
from sumfit.display import counted
from sumfit.errors import SumfitError, listed, require_extra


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
    require_extra("serve", "The server", "starlette", "uvicorn", "prometheus_client", "psutil")
    from sumfit import server
    from sumfit.server import access
    from sumfit.server.config import Config

    grants = access.read_grants(keys) if keys else []
    grants += [] if api_key is None else [access.Grant.of(api_key)]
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
    as_json: options.Json = False,
) -> None:
    """Copy streams from one store to another, as for a backup."""
    from sumfit.storage.addresses import shown_address
    from sumfit.storage.copying import copy_streams

    done = copy_streams(
        source,
        target,
        names,
        overwrite,
        delete,
        lambda own: tracked(own, "Copying", len(own), lambda _: 1),
    )
    if extra := done["only_in_target"]:
        note(f"Only {shown_address(target)} has {listed(extra)}. --delete removes those.")
    said = f"Copied {counted(done['copied'], 'stream')} to {shown_address(target)}"
    result(
        done, as_json, f"{said}; {done['unchanged']:,} unchanged and {done['deleted']:,} deleted."
    )


def export(
    model: options.ModelPath,
    output: Annotated[Path, Argument(metavar="FILE", help="The .onnx file to write.")],
    as_json: options.Json = False,
) -> None:
    """Write an ONNX graph from embeddings to probabilities."""
    from sumfit.model.answers import Predictor
    from sumfit.model.model import Model

    if output.resolve() == located(model).resolve():
        raise SumfitError(f"{output} is the model. Name a new file ending in .onnx.")
    opened = open_model(Model, model)
    Predictor.of(opened).export(output)
    facts = {"dim": opened.dim, "classes": opened.classes, "bytes": output.stat().st_size}
    result(
        facts,
        as_json,
        f"Wrote {output}: {opened.dim} numbers in, {len(opened.classes)} probabilities out.",
    )
