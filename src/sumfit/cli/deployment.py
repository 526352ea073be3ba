"""The commands that put models to work elsewhere."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sumfit.cli import options
from sumfit.cli.model_files import open_model
from sumfit.cli.screen import result
from sumfit.errors import SumfitError, require_extra


def serve(
    folder: Annotated[Path, Argument(metavar="DIR", help="The folder of streams.")],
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
            metavar="NAME", help="One for texts and one for images, or none.  [default: for texts]"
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
    device: options.Device = None,
) -> None:
    """Serve a folder of streams over HTTP."""
    require_extra("serve", "The server", "fastapi", "uvicorn", "prometheus_client")
    from sumfit import server
    from sumfit.server import access
    from sumfit.server.service import Config

    grants = access.read_grants(keys) if keys else []
    grants += [] if api_key is None else [access.Grant.of(api_key)]
    backbones = [name for name in backbone if name != "none"] if backbone else None
    server.serve(
        Config(str(folder), backbones, budget, memory, cache, device, grants), host, port, workers
    )


def export(
    model: options.ModelPath,
    output: Annotated[Path, Argument(metavar="FILE", help="The .onnx file to write.")],
    as_json: options.Json = False,
) -> None:
    """Write an ONNX graph from embeddings to probabilities."""
    from sumfit.model.answers import Predictor
    from sumfit.model.model import Model

    if output.resolve() == model.resolve():
        raise SumfitError(f"{output} is the model. Name a new file ending in .onnx.")
    opened = open_model(Model, model)
    Predictor.of(opened).export(output)
    facts = {"dim": opened.dim, "classes": opened.classes, "bytes": output.stat().st_size}
    result(
        facts,
        as_json,
        f"Wrote {output}: {opened.dim} numbers in, {len(opened.classes)} probabilities out.",
    )
