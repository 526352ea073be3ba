"""The server's memory, throughput and latency, the cost of a write, and safety under kills."""

import argparse
import asyncio
import csv
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import httpx
import numpy as np
import psycopg
from common import DATA, header, row, seconds
from common import load as load_split
from servers import Database, Server, write_through_kills

import sumfit
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import TEXT


def banking(name: str) -> tuple[list[str], list[str]]:
    with (DATA / "banking77" / f"{name}.csv").open(newline="") as file:
        rows = list(csv.reader(file))[1:]
    rows = [rows[at] for at in np.random.default_rng(0).permutation(len(rows))]
    return [text for text, _ in rows], [label for _, label in rows]


def ask(port: int, requests: list[tuple[str, list[str]]], clients: int) -> tuple[float, str]:
    """Seconds in all, and the latencies. The client is bare sockets, since it shares the cores."""

    async def client(waiting: Iterator[tuple[str, list[str]]], latencies: list[float]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for name, texts in waiting:
            body, start = json.dumps({"inputs": texts}), perf_counter()
            head = f"POST /streams/{name}/predict HTTP/1.1\r\nHost: 127.0.0.1"
            head += "\r\nContent-Type: application/json"
            writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            reply = await reader.readuntil(b"\r\n\r\n")
            assert reply.startswith(b"HTTP/1.1 200"), reply
            await reader.readexactly(int(re.findall(rb"content-length: (\d+)", reply)[0]))
            latencies.append(1000 * (perf_counter() - start))
        writer.close()

    async def run() -> tuple[float, str]:
        waiting, latencies, start = iter(requests), [], perf_counter()
        await asyncio.gather(*(client(waiting, latencies) for _ in range(clients)))
        return perf_counter() - start, "{:.0f} / {:.0f}".format(
            *np.quantile(latencies, [0.5, 0.99])
        )

    return asyncio.run(run())


def load(folder: Path) -> None:
    """The server.

    One worker has streams of 20 classes on the default pair, and its clients share the two cores.
    One text to a request is slower, because each call to the encoder or the readout reads all its
    weights. So send several at a time where you can.
    """
    (texts, labels), (queries, _) = banking("train"), banking("test")
    twenty = sorted(set(labels))[:20]
    rows = [(text, label) for text, label in zip(texts, labels, strict=True) if label in twenty]
    store = sumfit.Store(folder)
    for memory, copies in [("compact", 200), ("exact", 20)]:
        sumfit.Classifier(memory=memory).fit(*zip(*rows, strict=True)).save(store.path(memory))
        for copy in range(copies):
            shutil.copy(store.path(memory), store.path(f"{memory}{copy}"))
    encoder = Encoder.of(TEXT.default_encoder, TEXT, None)
    bare = seconds(lambda: encoder.embed(queries, None, str), 2)
    print(f"The bare encoder does {len(queries) / bare:.0f} texts a second.\n")
    header(
        "Streams",
        "Clients",
        "Texts a request",
        "Share of bare throughput",
        "Median / 99th percentile, ms",
    )
    with Server(folder) as server:
        for memory, copies in [("compact", 200), ("exact", 20)]:
            cold = [(f"{memory}{copy}", [queries[copy]]) for copy in range(copies)]
            row(f"{copies:,} {memory}, cold", 1, 1, "", ask(server.port, cold, 1)[1])
            if memory == "compact":
                resident = server.resident_bytes()
            ask(server.port, cold[:8], 1)
            for clients, size in [(1, 1), (16, 1), (16, 8)]:
                starts = range(0, len(queries) if clients > 1 else 300, size)
                warm = [
                    (f"{memory}{n % 8}", queries[at : at + size]) for n, at in enumerate(starts)
                ]
                took, latency = ask(server.port, warm, clients)
                row(
                    f"8 {memory}, warm",
                    clients,
                    size,
                    f"{bare / took:.0%}" if clients > 1 else "",
                    latency,
                )
    print(f"\nResident memory after the 200 compact streams: {resident / 2**20:.0f} MiB.")


def kills(folder: Path) -> None:
    """Kills.

    Eight writers retry through kills, and each stream's digest is compared with that of learning
    each batch once.
    """
    header("Store", "Batches", "Replayed", "Each counts once")
    same, *counts = write_through_kills(folder, 50)
    row("a folder: one server, killed 50 times", *counts, same)
    with Database() as database:
        same, *counts = write_through_kills(database.new_store(), 50, 3, database)
    row("PostgreSQL: 3 replicas, killed 50 times, and the database 5", *counts, same)


def writes(folder: Path) -> None:
    """Writing to a store.

    One row goes into a `Store` stream that has all of Banking77. What PostgreSQL logs is a share of
    the model's bytes.
    """
    data, (texts, labels) = load_split("Banking77"), banking("train")
    header(
        "Stream",
        "Store",
        "Model, MiB",
        "Logged for a row",
        "Write, ms",
        "and the next prediction, ms",
    )
    with Database() as database:
        url = database.new_store()
        log = psycopg.connect(url, autocommit=True)

        for name, X, y in [("embeddings", data.X, data.y), ("texts", texts, labels)]:
            model = sumfit.Classifier().fit(X[30:], y[30:])
            for title, store in [
                ("folder", sumfit.Store(folder)),
                ("PostgreSQL", sumfit.Store(url)),
            ]:
                stream, times = store[name].merge(model), []
                start = logged_bytes(log)
                for n in range(30):
                    own = X[n : n + 1], y[n : n + 1]
                    steps = (
                        partial(stream.partial_fit, *own, idempotency_key=n),
                        partial(stream.predict, own[0]),
                    )
                    times.append(np.cumsum(list(map(seconds, steps))))
                size = len(store.read(name))
                share = (
                    f"{(logged_bytes(log) - start) / 30 / size:.1%}" if title != "folder" else ""
                )
                row(
                    name,
                    title,
                    size / 2**20,
                    share,
                    *(round(1000 * t) for t in np.median(times, axis=0)),
                )


def ids(folder: Path) -> None:
    """Rows by ID.

    Each text is a query of Banking77 with two more words. A quarter of the changed rows each are
    added, edited, relabelled and removed.
    """
    (texts, labels), rng, count = banking("train"), np.random.default_rng(0), 100_000
    words = [word for text in texts for word in text.split()]

    def made_up(number: int) -> list[Any]:
        at, more = rng.integers(len(texts)), rng.integers(len(words), size=2)
        return [f"T-{number}", " ".join([texts[at], *(words[n] for n in more)]), labels[at]]

    def learn(model: str, rows: list[list[Any]], *flags: str) -> tuple[float, int]:
        """Seconds, and the peak of memory in MiB."""
        with (folder / "rows.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["ticket", "text", "label"], *rows])
        command = [sys.executable, "-m", "sumfit", "learn", model, "rows.csv", *flags]
        start, child = perf_counter(), subprocess.Popen(command, cwd=folder, stdout=sys.stderr)
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        return perf_counter() - start, usage.ru_maxrss // 1024

    folder.mkdir()
    rows = list(map(made_up, range(count)))
    changed = [*map(made_up, range(250)), *([*r[:2], labels[0]] for r in rows[250:500])]
    changed += [*rows[750:], *map(made_up, range(count, count + 250))]
    header("100,000 texts", "Seconds", "Peak MiB", "File, MiB")
    for title, name, *how in [
        ("without IDs", "plain", rows),
        ("with IDs", "model", rows, "--id", "ticket"),
        ("again, with 1% changed", "model", changed, "--mirror"),
    ]:
        row(title, *learn(name, *how), (folder / name).stat().st_size / 2**20)
    with (
        Database() as database,
        psycopg.connect(url := database.new_store(), autocommit=True) as log,
    ):
        stream = sumfit.Store(url)["s"].merge(sumfit.load(folder / "model"))
        found = []
        for _ in range(3):
            log.execute("CHECKPOINT")  # so that each erasure also logs whole pages
            before = logged_bytes(log)
            took = seconds(partial(stream.erase, ids=[changed.pop()[0]]))
            found.append([took, (logged_bytes(log) - before) / len(stream.store.read("s"))])
    took, share = np.median(found, axis=0)
    print(f"Erasing one ID in PostgreSQL takes {took:.2f} s, and logs {share:.1%} of the bytes.")


def logged_bytes(database: psycopg.Connection) -> int:
    """How much has gone to the write-ahead log so far."""
    return int(database.execute("SELECT pg_current_wal_lsn() - '0/0'").fetchall()[0][0])


def sizing(folder: Path) -> None:
    """A store of 100,000 streams.

    Each request has one text, over HTTP. The streams that are timed have 20 classes and 1,000
    texts, and the others are tiny. A prediction is cold if its readout must be solved.
    """
    (texts, labels), count = banking("train"), 100_000
    twenty = sorted(set(labels))[:20]
    rows = [(text, label) for text, label in zip(texts, labels, strict=True) if label in twenty][
        :1000
    ]
    memories = {"exact": {}, "compact in 256KiB": {"memory": "compact", "budget": "256KiB"}}
    models = {
        title: sumfit.Classifier(**own).fit(*zip(*rows, strict=True))
        for title, own in memories.items()
    }
    header(
        "Store",
        "Memory",
        "File, MiB",
        "Readout, MiB",
        *(f"{job}, ms" for job in ("Cold", "Warm", "Write", "Create", "List")),
    )
    with Database() as database:
        url = database.new_store()
        for address in (folder, url):
            sumfit.Store(address)["tiny"].partial_fit([[0.0]], ["a"])
        tiny = sumfit.Store(folder).read("tiny")
        for n in range(count):
            (folder / f"s{n}.sumfit").write_bytes(tiny)
        with psycopg.connect(url) as copies:
            copies.execute(
                f"INSERT INTO sumfit_streams SELECT 's' || n, version, size, hashes "
                f"FROM sumfit_streams, generate_series(1, {count}) n"
            )
            copies.execute(
                "INSERT INTO sumfit_pieces SELECT name, hash, data "
                "FROM sumfit_streams, sumfit_pieces WHERE name <> 'tiny'"
            )
        os.sync()
        with psycopg.connect(url, autocommit=True) as settling:
            settling.execute("VACUUM ANALYZE")
            settling.execute("CHECKPOINT")
        for place, address in [("folder", folder), ("PostgreSQL", url)]:
            with Server(address, "--max-streams", 2 * count) as server, server.client() as http:
                for title, model in models.items():
                    row(place, title, *timings(http, address, title[0], model, texts[0]))


def timings(http: httpx.Client, address: Path | str, stem: str, model: Any, text: str) -> list[Any]:
    store, names = sumfit.Store(address), [f"{stem}{n}" for n in range(15)]
    for name in names:
        http.put(f"/streams/{name}/model", content=model.model_.to_bytes()).raise_for_status()

    def median(method: str, path: str, **body: Any) -> int:
        calls = (
            partial(http.request, method, path.format(name), json=body or None) for name in names
        )
        return round(
            1000
            * np.median([seconds(lambda call=call: call().raise_for_status()) for call in calls])
        )

    store[names[0]].predict([text])
    sizes = (f"{size / 2**20:.2f}" for size in (len(store.read(names[0])), store.cache.nbytes))
    reads = [median("POST", "/streams/{}/predict", inputs=[text]) for _ in range(2)]
    writes = [
        median("POST", path, inputs=[text], labels=["a"])
        for path in ("/streams/{}/learn", "/streams/new-{}/learn")
    ]
    return [*sizes, *reads, *writes, median("GET", "/streams")]


if __name__ == "__main__":
    parts = {"load": load, "kills": kills, "writes": writes, "ids": ids, "sizing": sizing}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](Path(scratch, "streams"))
