"""Three sites fit an exact, a private and a Pareto classifier over Flower, sharing no rows.

Run with no arguments, it starts a server and three client processes on loopback, and compares
what they reach with the models of all the rows. Sites that do not trust the server would send
only the private release.
"""

import os

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # Flower reads this as it is imported
os.environ.setdefault("FLWR_LOG_LEVEL", "ERROR")

import socket
import subprocess
import sys
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import flwr
import numpy as np
from flwr.common import Code, FitIns, FitRes, Parameters, Status

import sumfit

SITES, ROUNDS, CLASSES, EPSILON = 3, 25, range(8), 2.0


def embeddings(site: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Each site has its own mix of classes."""
    rng = np.random.default_rng([site, seed])
    y = rng.integers(2 * site, 2 * site + 4, size=300)
    return np.random.default_rng(99).normal(size=(8, 100))[y] + rng.normal(size=(300, 100)), y


def table(site: int) -> tuple[np.ndarray, np.ndarray]:
    """The sites disagree about the first column."""
    rng = np.random.default_rng(site)
    X = rng.normal(size=(300, 3))
    return X, X @ [site - 1, 1, 0.5] + rng.logistic(size=300) > 0


def classifier() -> sumfit.Classifier:
    return sumfit.Classifier(budget="256KiB")


def as_bytes(model: sumfit.Classifier) -> bytes:
    with TemporaryDirectory() as folder:
        model.save(Path(folder, "model"))
        return Path(folder, "model").read_bytes()


def opened(data: bytes) -> sumfit.Classifier:
    with TemporaryDirectory() as folder:
        Path(folder, "model").write_bytes(data)
        return sumfit.load(Path(folder, "model"))


class Site(flwr.client.Client):
    def __init__(self, number: int) -> None:
        self.number = number

    def fit(self, ins: FitIns) -> FitRes:
        X, y = table(self.number)
        news = ins.parameters.tensors[0] if ins.parameters.tensors else None
        client = sumfit.ParetoClassifier()
        messages = [client.client_step(X, y, task=self.number, broadcast=news, refine=True)]
        if news is None:  # sums need only one round
            shard = classifier().fit(*embeddings(self.number))
            messages += map(as_bytes, [shard, shard.release(EPSILON, classes=CLASSES)])
        return FitRes(Status(Code.OK, ""), Parameters(messages, "sumfit"), 0, {})  # no exact count


class Summing(flwr.server.strategy.FedAvg):
    """Adds the sites' summaries. They travel as bytes: averaging would not keep them exact."""

    def __init__(self) -> None:
        everyone = {"min_fit_clients": SITES, "min_available_clients": SITES}
        super().__init__(
            fraction_evaluate=0, initial_parameters=Parameters([], "sumfit"), **everyone
        )
        self.exact, self.pareto = classifier(), sumfit.ParetoClassifier()
        self.private, self.releases = sumfit.Classifier(), []

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
        if failures:
            raise RuntimeError(f"Round {server_round} lost {len(failures)} sites.")
        replies = [reply.parameters.tensors for _, reply in results]
        self.pareto.server_step(messages[0] for messages in replies)
        for _, shard, release in replies if server_round == 1 else []:
            self.exact.merge(opened(shard))
            self.releases.append(opened(release))
            self.private.merge(self.releases[-1])
        return Parameters([self.pareto.broadcast()], "sumfit"), {}


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    sites = [subprocess.Popen([sys.executable, __file__, address, str(n)]) for n in range(SITES)]
    strategy, config = Summing(), flwr.server.ServerConfig(ROUNDS, round_timeout=120)
    try:
        flwr.server.start_server(server_address=address, strategy=strategy, config=config)
    finally:
        for site in sites:
            site.terminate()

    def pooled(rows_of: Any) -> list[np.ndarray]:
        return [np.concatenate(part) for part in zip(*map(rows_of, range(SITES)), strict=True)]

    same = strategy.exact.digest() == classifier().fit(*pooled(embeddings)).digest()
    gap = np.abs(strategy.pareto.coef_ - sumfit.ParetoClassifier().fit(*pooled(table)).coef_).max()
    print(
        f"Exact classifier: the digest is {'the same as' if same else 'NOT'} the centralised one."
    )
    print(f"Pareto classifier: the weights are within {gap:.0e} of the centralised ones.")
    fresh = pooled(lambda site: embeddings(site, seed=1))
    merged, alone = strategy.private.score(*fresh), max(r.score(*fresh) for r in strategy.releases)
    print(f"Private classifier: {merged:.0%} right, where the best site's release has {alone:.0%}.")
    sys.exit(0 if same and gap < 1e-6 and merged > alone else 1)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        warnings.filterwarnings(
            "ignore", "The model has no rows of"
        )  # each site lacks some classes
        client = Site(int(sys.argv[2]))
        flwr.client.start_client(
            server_address=sys.argv[1], client=client, max_retries=20, max_wait_time=60
        )
