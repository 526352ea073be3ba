"""Many named models, which any number of threads and processes may share."""

from typing import Any

from sumfit.errors import SumfitError
from sumfit.pareto.model import ParetoSettings
from sumfit.storage.places import check_stream_name
from sumfit.store.shared import SharedModels
from sumfit.store.streams import ParetoStream, Stream


class Store(SharedModels):
    """``store["acme"]`` is a classifier that is saved after every change.

    ``store.regressor(name)`` and ``store.pareto_classifier(name)`` are Pareto models.

    Args:
        path: A folder, in which each stream is an ordinary model file, or a database as
            ``"postgresql://..."``. The folder or the tables are created if need be.
        backbone, device: As in ``Classifier``.
        budget, memory, seed, columns, keep, half_life, period: As in ``Classifier``, for new
            streams. The budget is also the most that a Pareto model may grow to.
        cache: The most memory that solved readouts may take. The sums of the streams that were
            last changed take half as much again. Other streams take none.
    """

    def __getitem__(self, name: str) -> "Stream":
        """Return the stream of this name. It comes to exist when it first learns."""
        return Stream(self, check_stream_name(name))

    def regressor(self, name: str, **parameters: Any) -> ParetoStream:
        """Return the stream of this ``name`` that predicts numbers, like a ``ParetoRegressor``.

        The ``parameters`` are its ``basis`` and ``loss`` by name, ``ridge``, ``decay`` and
        ``anchor``. They take effect when it learns, and those left out stay as they are.
        """
        return self._pareto_stream(name, parameters | {"classifies": False})

    def pareto_classifier(self, name: str, **parameters: Any) -> ParetoStream:
        """Return a stream like a ``ParetoClassifier``. The arguments are those of ``regressor``."""
        return self._pareto_stream(name, parameters | {"classifies": True})

    def _pareto_stream(self, name: str, parameters: dict[str, Any]) -> ParetoStream:
        settings = ParetoSettings.of(**parameters)
        if not all(
            isinstance(given, str | None) for given in (settings.given_basis, settings.given_loss)
        ):
            raise SumfitError("A store holds no code, so give the basis and the loss by name.")
        return ParetoStream(self, check_stream_name(name), parameters=parameters)
