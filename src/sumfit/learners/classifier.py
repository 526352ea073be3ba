"""The classifier for growing label sets in a byte budget."""

from typing import Self

from sumfit.backbones.encoder import BackboneSpec
from sumfit.errors import SumfitError, listed, quoted
from sumfit.learners import learning
from sumfit.learners.estimator import StreamEstimator
from sumfit.learners.settings import MEMORIES, Settings


class Classifier(StreamEstimator):
    """Learns classes as they come, from running sums, and keeps no example.

    Parameters
    ----------
    backbone:
        The encoder for texts or images: a model's name, a folder, or a function from a list of
        inputs to rows of numbers. None picks the default for the input. Rows of numbers need none.
    budget:
        The most that the saved file may take, in bytes or as text such as ``"1MiB"``.
    width:
        Fixes the number of features. The budget then does not apply.
    memory:
        ``"exact"`` merges and forgets to the byte. ``"compact"`` is more accurate in a small
        budget and erases labels, but cannot forget rows.
    seed:
        Picks the random features. Only models of one seed can be merged.
    device:
        Where torch does its work, such as ``"cuda"``.
    """

    def __init__(
        self,
        backbone: BackboneSpec | None = None,
        budget: int | str = "16MiB",
        width: int | None = None,
        memory: str = "exact",
        seed: int = 0,
        device: str | None = None,
    ) -> None:
        self.backbone = backbone
        self.budget = budget
        self.width = width
        self.memory = memory
        self.seed = seed
        self.device = device

    def shrink(self, budget: int | str) -> Self:
        """Become the model that had this smaller budget all along."""
        self.model_ = learning.shrink(self._model(), budget)
        self.budget, self.width = budget, None
        return self

    def _settings(self) -> Settings:
        if self.memory not in MEMORIES:
            raise SumfitError(
                f"There is no memory {quoted(self.memory)}. Use one of {listed(MEMORIES)}."
            )
        return Settings.of(self.memory, self.seed, budget=self.budget, width=self.width)
