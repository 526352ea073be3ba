import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from helpers import TICKETS
from hypothesis import HealthCheck, settings
from servers import Database, postgres_programs

from sumfit.cli import main

ROOT = Path(__file__).parents[1]

settings.register_profile(
    "quick",
    max_examples=15,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("SUMFIT_DATA", ROOT.parent / "shared" / "data")).resolve()
    if not folder.is_dir():
        pytest.skip(f"no public data at {folder}; set SUMFIT_DATA")
    return folder


@pytest.fixture(scope="session")
def tickets():
    return TICKETS


@pytest.fixture(scope="session")
def database():
    if postgres_programs() is None:
        pytest.skip("no PostgreSQL is installed: initdb is not on the PATH")
    with Database() as running:
        yield running


@pytest.fixture(params=["folder", "postgres"])
def address(request, tmp_path):
    """That of an empty store, of each kind."""
    if request.param == "folder":
        return str(tmp_path / "models")
    return request.getfixturevalue("database").new_store()


@dataclass
class Outcome:
    code: int
    out: str
    err: str


class Cli:
    """Runs commands in this process, where an exception that escapes fails the test."""

    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, *arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code, *self.capsys.readouterr())

    def __call__(self, *arguments):
        outcome = self.run(*arguments)
        assert outcome.code == 0, outcome.err
        return outcome.out

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json"))

    def refusal(self, *arguments):
        outcome = self.run(*arguments)
        assert outcome.code == 1, outcome
        return outcome.err


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cli(capsys)
