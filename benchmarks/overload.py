"""What the heaviest requests do to a server's memory, its health check and a neighbour."""

import json
import socket
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

import httpx
import numpy as np
from common import header, load, row, seconds
from servers import Server
from serving import banking

import sumfit

SECONDS = 6
"""Each load is kept up for this long, and its last requests are then seen to their end."""

Load = Callable[[Server, Event], Counter[object]]


def repeated(path: str, body: object, clients: int = 1) -> Load:
    """``{n}`` in the path is the client's number, and ``{m}`` is new for each request."""
    content, serial = json.dumps(body, separators=(",", ":")).encode(), count()

    def run(server: Server, stop: Event) -> Counter[object]:
        def client(number: int) -> list[object]:
            found: list[object] = []
            with server.client() as http, suppress(httpx.TransportError):
                while not stop.is_set():
                    own = f"/streams/{path}".format(n=number, m=next(serial))
                    found.append(http.post(own, content=content).status_code)
            return found

        with ThreadPoolExecutor(clients) as pool:
            return Counter(status for own in pool.map(client, range(clients)) for status in own)

    return run


def stalled(server: Server, stop: Event) -> Counter[object]:
    with ExitStack() as stack:
        for number in range(40):
            line = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            head = f"POST /streams/up{number}/learn HTTP/1.1\r\nHost: 127.0.0.1\r\n"
            line.sendall(f"{head}Content-Length: 16000000\r\n\r\n".encode() + bytes(15_000_000))
        stop.wait()
    return Counter()


def loads(store: sumfit.Store) -> dict[str, Load]:
    rng, data, (texts, labels) = np.random.default_rng(0), load("Banking77"), banking("train")
    store["neighbour"].partial_fit(texts[:300], [label[0] for label in labels[:300]])
    sumfit.Classifier(memory="wide").fit(data.X, data.y).save(store.path("wide0"))
    for number in range(1, 4):
        store.path(f"wide{number}").write_bytes(store.read("wide0"))
    many = sumfit.Classifier(columns="embeddings")
    many.fit(rng.normal(size=(10_000, 96)), np.arange(10_000)).save(store.path("many"))
    wrong = {
        "inputs": data.X_test[::30][:100].tolist(),
        "labels": data.y_test[::-30][:100].tolist(),
    }
    small = {"inputs": [[n % 7 for n in range(65)]], "labels": ["a"], "memory": "wide"}
    table = {"inputs": rng.normal(size=(200, 1400)).round(6).tolist(), "labels": [0, 1] * 100}
    return {
        "1 MB of null labels": repeated("a/learn", {"inputs": ["a"], "labels": [None] * 200_000}),
        "15 MB of null vectors": repeated("a/learn", {"inputs": [None] * 3_000_000, "labels": [1]}),
        "15 MB of empty lists": repeated("a/learn", {"inputs": [[[]] * 5_000_000], "labels": [1]}),
        "10,000 inputs against 10,000 classes": repeated(
            "many/predict", {"inputs": rng.normal(size=(10_000, 96)).round(2).tolist()}
        ),
        "a readout larger than the cache": repeated("many/predict", {"inputs": [[1.0] * 96]}),
        "64 texts of 100,000 characters": repeated(
            "text/learn",
            {"inputs": [" ".join(texts[n:])[:100_000] for n in range(64)], "labels": [0, 1] * 32},
        ),
        "four times 100 corrections": repeated("wide{n}/correct", wrong, 4),
        "a table of 1,400 columns": repeated("table/learn", table | {"columns": "raw"}),
        "40 stalled uploads": stalled,
        "8 clients creating streams": repeated(
            "new{m}/learn", small | {"columns": "embeddings"}, 8
        ),
        "32 clients predicting on one stream": repeated(
            "wide0/predict", {"inputs": wrong["inputs"][:1]}, 32
        ),
    }


def beside(server: Server, job: Load | None) -> tuple[list[float], str]:
    """Added memory, the slowest health check and the neighbour's latencies. Also the statuses."""
    with server.client() as http:  # so that what the neighbour needs is loaded
        http.post("/streams/neighbour/predict", json={"inputs": ["hello"]})
    stop, health, sizes, (texts, _) = Event(), [], [server.resident_bytes()], banking("test")

    finished = Event()

    def watch() -> None:
        with server.client() as http:
            while not finished.wait(0.05):
                health.append(seconds(lambda: http.get("/health")))
                sizes.append(server.resident_bytes())

    def timed(path: str, text: str, **more: object) -> float:
        body = {"inputs": [text], **more}
        return seconds(lambda: http.post(path, json=body).raise_for_status())

    with ThreadPoolExecutor(2) as pool, server.client() as http:
        running = pool.submit(job, server, stop) if job else None
        pool.submit(watch)
        reads, writes, end = [], [], time.monotonic() + (SECONDS if job else 2)
        for text in texts[job is not None :: 2]:
            reads.append(timed("/streams/neighbour/predict", text))
            writes.append(timed("/streams/writer/learn", text, labels=["c"]))
            if time.monotonic() > end:
                break
        stop.set()
        statuses = running.result() if running else {}
        finished.set()
    latencies = [np.quantile(own, share) for own in (reads, writes) for share in (0.5, 0.95)]
    figures = [(max(sizes) - sizes[0]) / 2**20, 1000 * max(health), *latencies]
    return figures, ", ".join(map(str, sorted(statuses))) or "cut off"


def main(only: list[str]) -> None:
    """Overload.

    Each load is kept up beside a neighbour that predicts and learns one text at a time. Memory is
    that of all the server's processes. The last two columns give the median and the 95th
    percentile, as multiples of those on an idle server.
    """
    warnings.simplefilter("ignore")
    with TemporaryDirectory() as folder:
        store = sumfit.Store(folder)
        header(
            "Load",
            "Answered",
            "Added MiB",
            "Slowest `/health`, ms",
            "Neighbour's prediction",
            "its write",
        )
        for title, job in loads(store).items():
            if only and not any(word in title for word in only):
                continue
            store.path("writer").write_bytes(store.read("neighbour"))
            flags = ["--cache", "6MiB"] if "cache" in title else []
            with Server(Path(folder), *flags) as server:
                idle = beside(server, None)[0][2:]
                (added, health, *latencies), statuses = beside(server, job)
            ratios = np.divide(latencies, idle).reshape(2, 2)
            row(
                title,
                statuses,
                round(added),
                round(health),
                *(f"{a:.1f}, {b:.1f}" for a, b in ratios),
            )
        print(
            f"\nIdle, a prediction takes {1000 * idle[0]:.0f} ms and a write {1000 * idle[2]:.0f}."
        )


if __name__ == "__main__":
    main(sys.argv[1:])
