"""The manual: its links, its examples, its generated pages and its length."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import record
import reference
from helpers import TICKETS

import sumfit

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
GUIDES = sorted(DOCS.glob("guides/*.md"))
LINKS = re.compile(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)')
BLOCKS = re.compile(r"```(python|console)\n(.*?)```", re.S)
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in LINKS.findall(page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], anchor


def steps_in(block):
    """Each command of a console block, with the output that is shown for it."""
    return [step.split("\n", 1) for step in re.split(r"^\$ ", block, flags=re.M)[1:]]


def check_output(command, shown, printed):
    """Dots stand for anything. Decimals may differ a little between machines."""
    parts = re.split(r"(?<![\d./])(\d+\.\d+)", shown.strip())
    words = (re.sub(r"(\\ )+", " +", re.escape(p).replace(r"\.\.\.", ".*?")) for p in parts[::2])
    found = re.fullmatch(r"(\d[\d.]*)".join(words), printed.strip(), re.S)
    assert found, (command, printed)
    numbers = pytest.approx(list(map(float, parts[1::2])), rel=0.02, abs=0.01)
    assert list(map(float, found.groups())) == numbers, (command, printed)


def run_in_shell(steps):
    with socket.create_server(("127.0.0.1", 0)) as free:
        script = "\necho @@\n".join(command for command, _ in steps)
        script = "trap 'kill $(jobs -p)' ERR\n" + script.replace("8000", str(free.getsockname()[1]))
    env = os.environ | {"PATH": PATH}
    run = subprocess.run(["bash", "-ec", script], env=env, capture_output=True, text=True)
    return run.stdout.split("@@\n")


def run_until_it_speaks(command):
    env = os.environ | {"PATH": PATH, "BROWSER": "true"}
    with subprocess.Popen(shlex.split(command), env=env, stdout=subprocess.PIPE, text=True) as run:
        line = run.stdout.readline()
        run.send_signal(signal.SIGTERM)
        run.communicate()
    assert run.returncode == 0
    return line


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCKS.search(p.read_text())], ids=name_of)
def test_examples_run_and_print_what_they_show(page, cli, tmp_path):
    if "`torch` extra, and takes" in " ".join(page.read_text().split()):
        pytest.importorskip("torch")
    for file in TICKETS.glob("*.csv"):  # and no model that a reader has left there
        shutil.copy(file, tmp_path)
    blocks, names = BLOCKS.findall(page.read_text()), {}
    consoles = "".join(block for language, block in blocks if language == "console")
    needs_shell = not all(command.startswith("sumfit ") for command, _ in steps_in(consoles))
    for language, block in blocks:
        if language == "python":
            exec(block, names)
            cli.capsys.readouterr()
        for command, shown in steps_in(block) if language == "console" and not needs_shell else []:
            words = shlex.split(command)[1:]
            printed = run_until_it_speaks(command) if words[0] == "label" else cli(*words)
            check_output(command, shown, printed)
    if needs_shell:  # all in one, since a server runs on from one block to the next
        steps = steps_in(consoles)
        for (command, shown), printed in zip(steps, run_in_shell(steps), strict=True):
            check_output(command, shown, printed)


def test_every_guide_has_an_example_and_every_page_is_in_the_site():
    assert all(BLOCKS.search(guide.read_text()) for guide in GUIDES)
    listed = re.findall(r'"([\w/-]+\.md)"', (ROOT / "zensical.toml").read_text())
    assert sorted(DOCS / name for name in listed) == PAGES[1:]


def test_the_generated_pages_are_current():
    for path, text in reference.pages().items():
        assert path.read_text() == text, "Run python scripts/reference.py."
    for file in record.PAGES:
        assert (record.FOLDER / file).read_text() == record.page(file, {}), "Run record.py."


def test_the_manual_stays_short():
    by_hand = [page for page in PAGES if not page.read_text().startswith("<!-- Written by")]
    assert sum(len(page.read_text().split()) for page in by_hand) <= 20_000
    assert sum(len(page.read_text().split()) for page in GUIDES) <= 9_000


def test_the_version_is_one_everywhere():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert version == sumfit.__version__
