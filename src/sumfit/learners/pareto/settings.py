"""The choices that a Pareto model is made with."""

from dataclasses import dataclass, field
from math import inf
from numbers import Real
from typing import Any, Self

from sumfit.core.pareto.losses import Huber, Logistic, Loss, Squared
from sumfit.errors import SumfitError, quoted

ANCHORS = ("joint", "own")


@dataclass(frozen=True)
class ParetoSettings:
    classifies: bool
    loss_name: str
    ridge: float
    decay: float
    anchor: str
    own_loss: Loss | None = field(default=None, compare=False)
    """A user's loss, which a file cannot hold."""

    @classmethod
    def of(
        cls, classifies: bool, loss: Any, ridge: Any = 0.0, decay: Any = 1.0, anchor: Any = "joint"
    ) -> Self:
        if anchor not in ANCHORS:
            raise SumfitError(f"There is no anchor {quoted(anchor)}. Use 'joint' or 'own'.")
        if not (isinstance(decay, Real) and 0 < float(decay) <= 1):
            raise SumfitError(f"The decay is {quoted(decay)}. Give a number above 0, up to 1.")
        name = _name_of(loss)
        if name == "logistic" and not classifies:
            raise SumfitError("The logistic loss is for classes. Use ParetoClassifier.")
        own = loss if name.startswith("custom:") and not isinstance(loss, str) else None
        return cls(classifies, name, non_negative("ridge", ridge), float(decay), anchor, own)

    @property
    def exact(self) -> bool:
        """Whether the quadratics are the losses themselves, and not bounds on them."""
        return self.loss_name == "squared"

    @property
    def loss(self) -> Loss:
        loss = self.own_loss or _built_in(self.loss_name)
        if loss is None:
            raise SumfitError(
                f"This model's loss is {self.loss_name!r}, which a file cannot hold. To learn "
                "more, open it with sumfit.load(path, loss=that_loss)."
            )
        return loss

    def record(self) -> dict[str, Any]:
        return {
            "classifies": self.classifies,
            "loss": self.loss_name,
            "ridge": self.ridge,
            "decay": self.decay,
            "anchor": self.anchor,
        }


def non_negative(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) < inf):
        raise SumfitError(f"The {name} is {quoted(value)}. Give a finite number, zero or more.")
    return float(value)


def _built_in(name: str) -> Loss | None:
    kind, colon, delta = name.partition(":")
    if kind == "huber":
        try:
            return Huber(float(delta) if colon else 1.0)
        except ValueError:
            return None
    return {"squared": Squared(), "logistic": Logistic()}.get(name)  # type: ignore[return-value]


def _name_of(loss: Any) -> str:
    if isinstance(loss, str) and loss.startswith("custom:"):
        return loss
    found = _built_in(loss) if isinstance(loss, str) else loss
    if not isinstance(found, Loss):
        raise SumfitError(
            f"There is no loss {quoted(loss)}. Use squared, logistic, huber:DELTA with a positive "
            "delta, or in Python an object with value, gradient and curvature methods."
        )
    if type(found) is Huber:
        return f"huber:{float(found.delta)!r}"
    name = type(found).__name__
    return name.lower() if type(found) in (Squared, Logistic) else f"custom:{name}"
