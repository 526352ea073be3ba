"""A running `sumfit label`, and a script that answers through the page's own calls."""

import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import httpx


class Page:
    """The command in a process of its own. Calling it makes one of the page's calls."""

    def __init__(self, model: object, data: Path, *flags: object, port: int = 0) -> None:
        self.command = [sys.executable, "-m", "sumfit", "label", model, data, *flags]
        self.command += ["--port", port, "--no-browser"]
        self.log = Path(f"{data}.log")

    def __enter__(self) -> Self:
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, self.command)), stdout=subprocess.PIPE, stderr=log, text=True
            )
        found = re.search(r"http://\S+", self.process.stdout.readline())
        assert found, self.log.read_text()
        self.url = found[0]
        self.http = httpx.Client(base_url=self.url, timeout=600, trust_env=False)
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.last_words = self.process.communicate()[0]
        self.http.close()

    def __call__(self, name: str, **values: Any) -> Any:
        reply = self.http.post(f"/api/{name}", json=values)
        assert reply.status_code == 200, reply.text
        return reply.json() if "json" in reply.headers["content-type"] else reply.content

    def wait_until_read(self) -> dict[str, Any]:
        """Return the status once every row is embedded, and the file's labels are learned."""
        while True:
            status = self("status")["status"]
            assert not status["problems"], status["problems"]
            if status["read"] == status["rows"] and not status["importing"]:
                return status
            time.sleep(0.1)

    def answer(self, count: int, truth: Callable[[dict], list], pause: float = 0) -> list[float]:
        """Answer so many rows, and return the seconds from each answer to the next row."""
        waits, found = [], self("next_row")
        for _ in range(count):
            time.sleep(pause)
            labels, known = truth(found["row"]), [k["label"] for k in found["status"]["labels"]]
            start, new = time.perf_counter(), [k for k in labels if k not in known]
            self("answer", key=found["row"]["key"], labels=labels, new=new)
            found = self("next_row")
            waits.append(time.perf_counter() - start)
        return waits
