"""The help, and what the commands tell a person to expect and to do."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import blobs
from typer.main import get_command

from sumfit.cli import COMMANDS, EXAMPLES, FLAG_GROUPS, application

SUMMARIES = {name: row[1] for group in COMMANDS.values() for name, row in group.items()}


def commands_by_path():
    """Every command and action, by the words that name it."""
    found = {}
    for name in SUMMARIES:
        command = get_command(application(name)).commands[name]
        actions = getattr(command, "commands", {"": command})
        found |= {f"sumfit {name} {action}".strip(): c for action, c in actions.items()}
    return found


def test_every_command_has_an_example_that_parses():
    commands = commands_by_path()
    for path, command in commands.items():
        examples = [example for example in EXAMPLES if example.startswith(f"{path} ")]
        assert examples, path
        for example in examples:
            command.make_context(path, shlex.split(example.removeprefix(path)))
    for example, _ in FLAG_GROUPS.values():
        commands["sumfit learn"].make_context("learn", ["m", "d.csv", *shlex.split(example)])


def test_the_help_lists_every_command_whole_under_a_heading(cli):
    sections = cli("--help").split("\n\n")
    for heading, commands in COMMANDS.items():
        (section,) = [" ".join(s.split()) for s in sections if s.startswith(heading)]
        assert all(f"{name} {SUMMARIES[name]}" in section for name in commands)
        assert "For example: sumfit" in section


@pytest.mark.parametrize("name", SUMMARIES)
def test_a_command_opens_its_help_with_its_summary(cli, name):
    assert cli(name, "--help").split("\n\n")[1].split() == SUMMARIES[name].split()


def test_the_help_lists_every_flag_and_groups_those_of_learn(cli):
    for path, command in commands_by_path().items():
        shown = cli(*path.split()[1:], "--help")
        flags = [
            p.opts[0] for p in command.params if p.param_type_name == "option" and not p.hidden
        ]
        assert all(flag in shown.replace(",", " ").split() for flag in flags), path
    sections = cli("learn", "--help").split("\n\n")
    (own,) = [section for section in sections if section.startswith("Flags")]
    assert [line.split()[0] for line in own.splitlines()[1:]] == ["--force", "--json"]
    assert sum("For example: --" in section for section in sections) == len(FLAG_GROUPS)


def test_learning_gives_the_accuracy_to_expect_and_commands_that_work(cli):
    X, y = blobs(300, dim=100, classes=3)
    y[:2] = 7
    np.savez("rows.npz", X=X, y=y)
    lines = cli("learn", "my model", "rows.npz", "--embeddings").splitlines()
    expected = cli.json("info", "my model")["estimate"]["accuracy"]
    assert lines[1].endswith(f"about {min(expected, 0.99):.0%} of new rows right.")
    assert lines[2].endswith("have under 5: '7'.")
    assert "width" not in lines[0]
    for line in lines[3], lines[4]:
        cli(*shlex.split(line.partition(": sumfit ")[2].replace("FILE", "rows.npz")))


def test_an_estimate_is_not_stated_more_firmly_than_the_rows_allow(cli):
    X, y = blobs(75, dim=100, classes=2)
    np.savez("few.npz", X=X, y=y)
    np.savez("noise.npz", X=np.random.default_rng(0).normal(size=X.shape), y=np.arange(75) < 8)
    assert "only a rough guess" in cli("learn", "a", "few.npz", "--embeddings")
    assert "no better than always" in cli("learn", "b", "noise.npz", "--embeddings")
    assert "cannot tell its own accuracy" in cli("learn", "c", "few.npz", "--raw")


def with_labels(labels):
    pd.DataFrame({"x": np.arange(len(labels)) % 7, "hours": labels}).to_csv("t.csv", index=False)
    return "learn", "m", "t.csv", "--label", "hours"


RNG = np.random.default_rng(0)
TENTHS, WHOLE = RNG.lognormal(2, 0.7, 600).round(1), RNG.lognormal(3, 0.7, 600).round()


@pytest.mark.parametrize(
    "labels",
    [TENTHS, [str(h).replace(".", ",") for h in TENTHS], RNG.integers(10**6, size=600)],
    ids=["fractions", "a decimal comma", "all different"],
)
def test_measurements_as_labels_are_refused_with_the_way_to_a_regression(cli, labels):
    assert "pareto learn --target" in cli.refusal(*with_labels(labels))
    assert not Path("m").exists()
    cli(*with_labels(labels), "--labels-as-typed")


@pytest.mark.parametrize(
    ("labels", "is_remarked_on"),
    [(WHOLE, True), (np.arange(600) % 77, False), (np.arange(600) % 9 / 2, False)],
    ids=["amounts or codes", "numbered classes", "stars"],
)
def test_other_numbers_are_classes(cli, labels, is_remarked_on):
    outcome = cli.run(*with_labels(labels))
    assert (outcome.code, "pareto learn --target" in outcome.err) == (0, is_remarked_on)


def test_numbered_labels_that_commas_join_are_offered_a_separator(cli):
    command = with_labels([f"{n % 9},{n % 5 + 1}" for n in range(200)])
    assert "--label-separator ','" in cli.refusal(*command)


def test_two_columns_of_labels_are_not_blamed_on_a_number(cli):
    Path("t.csv").write_text("x,queue,label\n1,emea,late\n2,us,lost\n")
    refusal = cli.refusal("learn", "m", "t.csv", "--label", "queue", "--label", "label")
    assert "t.csv line 2, column 'queue', is 'emea'" in refusal
    assert "learn a model for each" in refusal
    assert "number" not in refusal


def test_rows_with_no_labels_are_told_from_rows_with_no_header(cli):
    Path("t.csv").write_text("text\nwhere is my parcel?\nI was charged twice\n")
    refusal = cli.refusal("embed", "t.csv", "-o", "e.npz")
    assert "--no-labels" in refusal
    assert "--no-header" not in refusal
    Path("t.csv").write_text("where is my parcel?\nI was charged twice\n")
    assert "--no-header" in cli.refusal("embed", "t.csv", "-o", "e.npz")


def write_rows():
    pd.DataFrame({"x": [0.5, 1.5, 2.5, 3.5], "label": list("aabb")}).to_csv("d.csv", index=False)


def test_a_stream_is_never_taken_for_a_file_or_hidden_by_one(cli):
    write_rows()
    assert "There is no store models. Make that" in cli.refusal("learn", "models#acme", "d.csv")
    cli("learn", "models#2.sumfit", "d.csv")
    Path("models#2.sumfit").rename("models#acme")
    cli("info", "models#acme")
    Path("models").mkdir()
    assert "Rename the file" in cli.refusal("erase", "models#acme", "d.csv")


def test_a_folder_may_have_a_hash_in_its_name(cli):
    write_rows()
    for folder in ("C", "C#/sub"):
        Path(folder).mkdir(parents=True)
    for name, file in {"C#/m": "C#/m", "C#/sub#a": "C#/sub/a.sumfit"}.items():
        cli("learn", name, "d.csv")
        assert cli.json("info", name)["rows"] == 4 and Path(file).is_file()


def test_a_copy_names_what_it_deletes_and_what_it_passes_over(cli):
    write_rows()
    for folder, names in {"models": ["acme", "Stray"], "backup": ["old"]}.items():
        Path(folder).mkdir()
        for name in names:
            cli("learn", f"{folder}/{name}.sumfit", "d.csv")
    said = cli.run("copy", "models", "backup", "--delete").err
    assert "Deleted from backup: 'old'" in said and "'Stray.sumfit' is passed over" in said
    assert "a store is a folder" in cli.refusal("copy", "models", "d.csv")


def test_a_newcomers_slips_in_learning_get_their_remedy(cli):
    write_rows()
    said = cli.refusal("learn", "m", "d.csv", "--target", "x")
    assert "--label" in said and "pareto learn --target" in said
    assert "nothing will fade or expire" in cli.run("learn", "m", "d.csv", "--keep", "3").err
