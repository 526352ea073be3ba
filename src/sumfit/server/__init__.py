"""The HTTP server, and running it in one or more worker processes."""

import json
import os
import sys
from dataclasses import asdict
from tempfile import TemporaryDirectory
from typing import Any

import uvicorn
from threadpoolctl import threadpool_limits

from sumfit.core.budget import parse_size
from sumfit.core.forms import Settings
from sumfit.errors import SumfitError
from sumfit.server.access import Grant, is_loopback
from sumfit.server.config import Config
from sumfit.server.connections import TimedProtocol
from sumfit.server.encoders import Encoders
from sumfit.server.metrics import SHARED_FOLDER
from sumfit.storage.addresses import place_at
from sumfit.storage.places import SUFFIX, Folder, stream_name

_CONFIG = "SUMFIT_SERVER_CONFIG"


def serve(config: Config, host: str, port: int, workers: int) -> None:
    if not config.grants and not is_loopback(host):
        raise SumfitError(
            f"Listening on {host or 'every address'} needs an API key, since other machines could "
            "connect. Set SUMFIT_API_KEY or give --keys, or leave --host out."
        )
    # A mistake is reported once, before any worker starts.
    Settings.of(config.memory, budget=config.budget)
    for size in (config.cache, config.request_bytes):
        parse_size(size)
    place = place_at(config.store)
    Encoders(config.backbones, config.device)
    for path in place.root.glob(f"*{SUFFIX}") if isinstance(place, Folder) else []:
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
            http=TimedProtocol,
            timeout_graceful_shutdown=config.timeout,
        )


def worker_app() -> Any:
    from sumfit.server.app import create_app  # which the helper processes have no need of

    # Requests are the parallel work here, and idle BLAS threads would spin against the encoder.
    threadpool_limits(1, "blas")
    sys.setswitchinterval(0.001)  # so that no thread keeps the event loop waiting for long
    saved = json.loads(os.environ[_CONFIG])
    return create_app(Config(**saved | {"grants": [Grant(**grant) for grant in saved["grants"]]}))
