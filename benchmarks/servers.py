"""Real servers and databases on loopback, and writers that retry while they are killed."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any, Self

import httpx
import numpy as np
import psutil
import psycopg

import sumfit


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def postgres_programs() -> Path | None:
    """The folder of PostgreSQL's programs: on the PATH, or where Debian keeps them."""
    found = [shutil.which("initdb"), *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    return next((Path(path).resolve().parent for path in found if path), None)


class Database:
    """A PostgreSQL cluster of its own, in a temporary folder."""

    def __init__(self) -> None:
        self.port, self._folder, self._names = free_port(), TemporaryDirectory(), count()
        self._as: dict[str, Any] = {"cwd": self._folder.name, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # which PostgreSQL refuses to run as
            shutil.chown(self._folder.name, "nobody")
            self._as["user"] = "nobody"

    def __enter__(self) -> Self:
        command = [f"{postgres_programs()}/initdb", "-D", "data", "-U", "sumfit", "-A", "trust"]
        subprocess.run([*command, "--no-sync", "-E", "UTF8"], check=True, **self._as)
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()
        self._folder.cleanup()

    def url(self, name: str) -> str:
        return f"postgresql://sumfit:secret@127.0.0.1:{self.port}/{name}"

    def new_store(self) -> str:
        """The address of an empty database."""
        name = f"store{next(self._names)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self) -> None:
        command = [f"{postgres_programs()}/postgres", "-D", "data", "-h", "127.0.0.1", "-k", ""]
        self.process = subprocess.Popen(
            [*command, "-p", str(self.port)], stderr=subprocess.DEVNULL, **self._as
        )
        for _ in range(1200):
            with suppress(psycopg.OperationalError), psycopg.connect(self.url("postgres")):
                return
            time.sleep(0.05)
        raise RuntimeError("PostgreSQL did not start.")

    def kill(self) -> None:
        """As a crash would: every process at once."""
        self.process.send_signal(signal.SIGSTOP)
        children = psutil.Process(self.process.pid).children()
        for process in children:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.kill()
        self.process.wait()
        for process in children:
            with suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)


class Server:
    def __init__(self, store: Path | str, *flags: object, **popen: Any) -> None:
        self.port, self._popen, self._scratch = free_port(), popen, TemporaryDirectory()
        self.url, self.log = f"http://127.0.0.1:{self.port}", Path(self._scratch.name, "log")
        self._command = [
            sys.executable,
            "-m",
            "sumfit",
            "serve",
            store,
            "--port",
            self.port,
            *flags,
        ]

    def resident_bytes(self) -> int:
        """Of all its processes."""
        total, main = 0, psutil.Process(self.process.pid)
        for process in [main, *main.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total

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


def write_through_kills(
    store: Path | str, kills: int, replicas: int = 1, database: Database | None = None
) -> tuple[bool, int, int]:
    """Whether 8 writers' batches each count once, how many there were, and the replays.

    They write to three streams, on any replica. The database is killed with every tenth replica.
    """
    servers = [Server(store, "--backbone", "none", "--budget", "1MiB") for _ in range(replicas)]
    done, deadline = Event(), time.monotonic() + 60 + 20 * kills

    def writer(number: int) -> list[tuple[str, Any, bool]]:
        rng, sent = np.random.default_rng(number), []
        with servers[0].client() as client:
            while not (sent and done.is_set()):
                X, y = rng.normal(size=(5, 70)), rng.integers(9, size=5)
                name, body = f"s{rng.integers(3)}", {"inputs": X.tolist(), "labels": y.tolist()}
                key, reply = {"Idempotency-Key": f"{number}-{len(sent)}"}, None
                while reply is None or reply.status_code == 503:
                    assert time.monotonic() < deadline, "the servers never came back"
                    time.sleep(0.05)
                    url = f"{servers[rng.integers(replicas)].url}/streams/{name}/learn"
                    with suppress(httpx.TransportError):
                        reply = client.post(url, json=body, headers=key)
                sent.append((name, body, reply.raise_for_status().json()["replayed"]))
        return sent

    with ExitStack() as running, ThreadPoolExecutor(8) as pool:
        for server in servers:
            running.enter_context(server)
        writers = [pool.submit(writer, number) for number in range(8)]
        try:
            for number, pause in enumerate(np.random.default_rng(0).uniform(0.05, 0.5, kills)):
                time.sleep(pause)
                if database and number % 10 == 1:
                    database.kill()
                    database.start()
                servers[number % replicas].__exit__()
                servers[number % replicas].__enter__()
        finally:
            done.set()
        sent = [batch for future in writers for batch in future.result()]

    def counts_once(name: str) -> bool:
        own = [body for stream, body, _ in sent if stream == name]
        X, y = (np.concatenate([body[key] for body in own]) for key in ("inputs", "labels"))
        once = sumfit.Classifier(budget="1MiB").fit(X, y)
        return sumfit.Store(store)[name].digest() == once.digest()

    with warnings.catch_warnings(action="ignore"):  # that random labels look like chance
        same = all(map(counts_once, {name for name, _, _ in sent}))
    return same, len(sent), sum(replayed for _, _, replayed in sent)
