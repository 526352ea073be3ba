"""A model described in plain values, for people and programs."""

from typing import Any

from sumfit.learners.model import Model


def outline(model: Model) -> dict[str, Any]:
    """What is cheap to tell."""
    return {
        "rows": model.learned.tally.rows,
        "classes": {k: count for k, count in model.counts().items() if k not in model.retired},
        "retired": sorted(model.retired),
        "width": model.learned.width,
    }


def facts(model: Model) -> dict[str, Any]:
    return outline(model) | {
        "method": model.settings.method,
        "budget": model.settings.budget,
        "seed": model.settings.seed,
        "dim": model.learned.dim,
        "encoder": model.encoder and model.encoder.name,
        "input": model.reads or "vector",
        "columns": model.annex.columns,
        "forget": _forget(model),
        "multilabel": model.multilabel,
        "prior": dict(prior)
        if isinstance(prior := model.annex.prior, list)
        else prior or "balanced",
        "calibration_rows": model.annex.familiarities.size if model.annex.familiarities else 0,
        "corrections": len({(c.label, c.fingerprint) for c in model.annex.corrections}),
        "laws": list(model.learned.laws),
        "digest": model.digest(),
    }


def _forget(model: Model) -> str:
    if not model.learned.unlearns:
        return "refused"
    return "checked" if model.ledger else "needs force"
