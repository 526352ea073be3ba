"""A real server on loopback, and writers that retry while it is killed."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from threading import Event
from typing import Any, Self

import httpx
import numpy as np

import sumfit


class Server:
    def __init__(self, folder: Path, *flags: object, **popen: Any) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url, self.log, self._popen = (
            f"http://127.0.0.1:{self.port}",
            folder.with_suffix(".log"),
            popen,
        )
        self._command = [
            sys.executable,
            "-m",
            "sumfit",
            "serve",
            folder,
            "--port",
            self.port,
            *flags,
        ]

    def __enter__(self) -> Self:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                list(map(str, self._command)),
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self._popen,
            )
        with self.client() as client:
            for _ in range(2400):
                with suppress(httpx.TransportError):
                    client.get("/health")
                    return self
                if self.process.poll() is not None:
                    break
                time.sleep(0.05)
        self.__exit__()
        raise RuntimeError(f"The server did not start: {self.log.read_text()}")

    def __exit__(self, *error: object) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def client(self, **headers: str) -> httpx.Client:
        return httpx.Client(
            base_url=self.url, headers=headers, timeout=120, trust_env=False, verify=False
        )


def write_through_kills(folder: Path, kills: int, *flags: object) -> tuple[bool, int, int]:
    """Whether 8 writers' batches each count once, how many there were, and the replays."""
    server = Server(folder, "--backbone", "none", "--budget", "1MiB", *flags).__enter__()
    done, deadline = Event(), time.monotonic() + 60 + 20 * kills

    def writer(number: int) -> list[tuple[Any, bool]]:
        rng, sent = np.random.default_rng(number), []
        with server.client() as client:
            for batch in count():
                body = {
                    "inputs": rng.normal(size=(5, 70)).tolist(),
                    "labels": rng.integers(9, size=5).tolist(),
                }
                reply = None
                while reply is None and time.monotonic() < deadline:
                    try:
                        reply = client.post(
                            "/streams/s/learn",
                            json=body,
                            headers={"Idempotency-Key": f"{number}-{batch}"},
                        )
                    except httpx.TransportError:
                        time.sleep(0.05)
                assert reply is not None, "the server never came back"
                sent.append((body, reply.raise_for_status().json()["replayed"]))
                if done.is_set():
                    break
        return sent

    try:
        with ThreadPoolExecutor(8) as pool:
            writers = [pool.submit(writer, number) for number in range(8)]
            try:
                for pause in np.random.default_rng(0).uniform(0.05, 0.5, kills):
                    time.sleep(pause)
                    server.__exit__()
                    server.__enter__()
            finally:
                done.set()
            sent = [batch for future in writers for batch in future.result()]
    finally:
        server.__exit__()
    X, y = (np.concatenate([body[key] for body, _ in sent]) for key in ("inputs", "labels"))
    same = sumfit.Store(folder)["s"].digest() == sumfit.Classifier(budget="1MiB").fit(X, y).digest()
    return same, len(sent), sum(replayed for _, replayed in sent)
