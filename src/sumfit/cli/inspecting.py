"""The command that describes a model."""

import json
from typing import Any

from sumfit.cli import options
from sumfit.cli.reading import open_model
from sumfit.cli.screen import counted, say, table
from sumfit.errors import listed


def info(model: options.ModelPath, as_json: options.Json = False) -> None:
    """Show what a model has learned, and how it was made."""
    from sumfit.core.budget import format_size
    from sumfit.learners.facts import facts

    known: dict[str, Any] = facts(open_model(model)) | {"bytes": model.stat().st_size}
    if as_json:
        print(json.dumps(known))
        return
    budget = f"of a {format_size(known['budget'])} budget" if known["budget"] else "(no budget)"
    columns = [
        f"{role} {listed(names if role == 'features' else [names], 6)}"
        for role, names in known["columns"].items()
    ]
    lines = {
        "rows": f"{known['rows']:,}",
        "classes": f"{len(known['classes']):,}"
        + (f"; retired, not erased: {listed(known['retired'])}" if known["retired"] else ""),
        "size": f"{format_size(known['bytes'])} {budget}",
        "method": f"{known['method']}, width {known['width']:,}, seed {known['seed']}",
        "input": f"{known['input']}, {known['dim']:,} numbers a row",
        "encoder": known["encoder"] or "none",
        "columns": "; ".join(columns) or "none recorded",
        "laws": "; ".join(known["laws"]),
        "forget": known["forget"],
        "answers": "; ".join(_answering(known)),
        "digest": known["digest"],
    }
    table([], lines.items(), left=2)
    say()
    table(["label", "rows"], [(label, f"{rows:,}") for label, rows in known["classes"].items()])


def _answering(known: dict[str, Any]) -> list[str]:
    prior = known["prior"] if isinstance(known["prior"], str) else "given"
    parts = ["several labels" if known["multilabel"] else f"one label, {prior} prior"]
    if known["calibration_rows"]:
        parts.append(f"calibrated on {counted(known['calibration_rows'], 'row')}")
    if known["corrections"]:
        parts.append(f"{counted(known['corrections'], 'correction')} to undo")
    return parts
