"""What a classifier tells of itself, ready for JSON."""

from typing import Any

from sumfit.encoders.kinds import VECTOR
from sumfit.model.model import Model
from sumfit.model.spending import spent


def outline(model: Model) -> dict[str, Any]:
    """The facts that are cheap to tell."""
    return {
        "rows": model.rows,
        "classes": {k: count for k, count in model.counts.items() if k not in model.retired},
        "retired": sorted(model.retired),
        "width": model.summary.width,
        "tasks": model.tasks,
    }


def task_facts(model: Model) -> dict[str, Any]:
    """Each task's rows, share of the weight and width, and the rules."""
    widths = {name: model.learned.tasks[name].summary.width for name in model.tasks}
    by_task = {"tasks": model.tasks, "preferences": model.preferences, "widths": widths}
    return by_task | model.rules.record()


def info(model: Model) -> dict[str, Any]:
    calibration, estimate = model.annex.calibration, model.estimate()
    checks = "checked" if model.lists_every_row else "needs force"
    return outline(model) | {
        "method": model.settings.method,
        "budget": model.settings.budget,
        "seed": model.settings.options["seed"],
        **model.rules.record(),
        "dim": model.dim,
        "encoder": model.encoder and model.encoder.name,
        "adapted": model.adaptation
        and {"rows": model.adaptation.rows, "learned": model.ledger.trained > 0},
        "input": (model.reads or VECTOR).name,
        "numbers": model.numbers_are,
        "columns": model.columns,
        "forget": checks if model.summary.can_forget else "refused",
        "can_erase": model.summary.can_forget and model.finds_inputs,
        "multilabel": model.multilabel,
        "prior": model.prior,
        "estimate": estimate._asdict(),
        "descriptions": dict(model.annex.descriptions),
        "calibration_rows": calibration.familiarities.size if calibration else 0,
        "corrections": len({(c.label, c.fingerprint) for c in model.annex.corrections}),
        "private": model.is_private,
        "privacy": spent(model.annex.spends),
        "laws": list(model.summary.laws),
        "digest": model.digest(),
    }
