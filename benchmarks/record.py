"""Run benchmarks, and write the manual's pages of figures from what they print.

A benchmark's docstring gives its heading and its method. Those that are not named keep the figures
that the page has. Time nothing on a machine that is busy, and keep a page to one machine.
"""

import argparse
import ast
import re
import subprocess
import sys
from inspect import cleandoc
from pathlib import Path

HERE = Path(__file__).parent
FOLDER = HERE.parent / "docs" / "how"
NOTICE = "<!-- Written by benchmarks/record.py. Change the benchmarks, and not this page. -->"

ACCURACY = """# Accuracy

All with one set of defaults, on the test rows of public [data](studies.md#data). With 1,000 test
rows or fewer, a figure is uncertain by about a point. Calibration error is in points, over 15 bins.

The constants were chosen on held-out training rows of these same sets (`--validation` scores such
rows), starting from prototypes that had seen their test rows. Expect a little less on other data:
[`sumfit plan`](../guides/budget.md) measures yours."""

SPEED = """# Speed

All on one idle virtual machine with 2 cores of an AMD EPYC (Zen 5), which has AVX-512 and VNNI.
Cores with only AVX2 take three to four times as long. Times vary between runs, so compare them only
within a table. There are no GPU figures: `python benchmarks/devices.py cuda` would give them."""

PAGES = {
    "accuracy.md": (
        ACCURACY,
        "text:accuracy text:names tables:accuracy tables:small accuracy:forms accuracy:rivals "
        "accuracy:rare accuracy:awkward labelling:tails trust:main labelling:strangers "
        "labelling:precision labelling:loop labelling:names labelling:discover page:accuracy "
        "drift:drift drift:steady drift:expiry privacy:accuracy privacy:opacus privacy:sites "
        "tables:bases pareto:ridge pareto:classes pareto:sequence papers:accuracy",
    ),
    "speed.md": (
        SPEED,
        "speed:rivals speed:lessons speed:streams speed:memories speed:scale tables:speed "
        "speed:text encoders:texts encoders:images labelling:scale page:scale serving:ids "
        "drift:importing serving:load serving:writes serving:sizing overload:main serving:kills "
        "papers:speed",
    ),
}
"""Each page's opening, and its benchmarks as ``script:function``."""


def command(name: str) -> list[str]:
    script, part = name.split(":")
    return [f"benchmarks/{script}.py", *([] if part == "main" else [part])]


def opening(name: str) -> str:
    """Return a section's heading, method and command."""
    script, part = name.split(":")
    functions = ast.parse((HERE / f"{script}.py").read_text()).body
    (text,) = (ast.get_docstring(f) for f in functions if getattr(f, "name", "") == part)
    heading, _, method = cleandoc(text or "").partition("\n\n")
    return f"## {heading.rstrip('.')}\n\n{method}\n\n{run_line(name)}"


def run_line(name: str) -> str:
    return f"`python {' '.join(command(name))}`\n\n"


def measure(name: str) -> str:
    """Return what a benchmark prints, with a blank line after each table."""
    words = [sys.executable, *command(name)]
    done = subprocess.run(words, cwd=HERE.parent, check=True, stdout=subprocess.PIPE, text=True)
    return re.sub(r"(?m)^(\|.*\n)(?=[^|\n])", r"\1\n", done.stdout).strip()


def page(file: str, measured: dict[str, str]) -> str:
    """Return a page with the figures that were measured, and otherwise those that it has."""
    start, names = PAGES[file]
    former = (FOLDER / file).read_text() if (FOLDER / file).exists() else ""
    sections = [NOTICE, start]
    for name in names.split():
        kept = former.partition(run_line(name))[2].partition("\n## ")[0].strip()
        if figures := measured.get(name, kept):
            sections.append(opening(name) + figures)
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    files = {name: file for file, (_, names) in PAGES.items() for name in names.split()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCRIPT:FUNCTION", help=" ".join(files))
    for name in parser.parse_args().names:
        (FOLDER / files[name]).write_text(page(files[name], {name: measure(name)}))
    for file in PAGES:
        (FOLDER / file).write_text(page(file, {}))
