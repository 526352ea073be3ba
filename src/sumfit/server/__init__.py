"""The HTTP server, and running it in one or more worker processes."""

import json
import os
import sys
from dataclasses import asdict
from tempfile import TemporaryDirectory
from typing import Any

import uvicorn
from threadpoolctl import threadpool_limits

from sumfit.errors import SumfitError
from sumfit.server.access import Grant, is_loopback
from sumfit.server.encoders import Encoders
from sumfit.server.routes import create_app
from sumfit.server.service import SHARED_FOLDER, Config
from sumfit.storage.places import SUFFIX, stream_name

_CONFIG = "SUMFIT_SERVER_CONFIG"


def serve(config: Config, host: str, port: int, workers: int) -> None:
    if not config.grants and not is_loopback(host):
        raise SumfitError(
            f"Listening on {host or 'every address'} needs an API key, since other machines could "
            "connect. Set SUMFIT_API_KEY or give --keys, or leave --host out."
        )
    store = config.store()
    Encoders(config.backbones, config.device)  # a mistake is reported once, before any worker
    for path in store.folder.glob(f"*{SUFFIX}"):
        if stream_name(path.name) is None:
            print(f"{path.name!r} is not served: its name needs %XX escapes.", file=sys.stderr)
    os.environ[_CONFIG] = json.dumps(asdict(config))
    with TemporaryDirectory(prefix="sumfit-metrics-") as folder:
        if workers > 1:
            os.environ[SHARED_FOLDER] = folder
        # No access log: it would hold stream names, and whatever a client put in a query.
        uvicorn.run(
            f"{__name__}:worker_app",
            factory=True,
            host=host,
            port=port,
            workers=workers,
            access_log=False,
        )


def worker_app() -> Any:
    # Requests are the parallel work here, and idle BLAS threads would spin against the encoder.
    threadpool_limits(1, "blas")
    saved = json.loads(os.environ[_CONFIG])
    return create_app(Config(**saved | {"grants": [Grant(**grant) for grant in saved["grants"]]}))
