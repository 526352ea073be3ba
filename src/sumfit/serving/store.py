"""A folder of named models, which any number of threads and processes may share."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from sumfit.backbones.encoder import BackboneSpec
from sumfit.core.budget import parse_size
from sumfit.errors import KeyReusedError, NoStreamError, SumfitError, quoted
from sumfit.learners.answers import Predictor
from sumfit.learners.learning import with_backbone
from sumfit.learners.model import Model
from sumfit.learners.settings import Settings
from sumfit.serving.cache import PredictorCache
from sumfit.serving.names import SUFFIX, file_name, stream_name
from sumfit.storage import files

if TYPE_CHECKING:
    from sumfit.serving.stream import Stream


class Store:
    """``store["acme"]`` is a classifier that is saved after every change.

    Parameters
    ----------
    path:
        The folder, which is created if need be. Each stream is an ordinary model file in it.
    backbone, budget, memory, seed, device:
        As in ``Classifier``. The budget, memory and seed are those of new streams.
    cache:
        The most memory that solved readouts may take. Other streams take none.
    """

    def __init__(
        self,
        path: files.PathLike,
        backbone: BackboneSpec | None = None,
        budget: int | str = "16MiB",
        memory: str = "exact",
        seed: int = 0,
        device: str | None = None,
        cache: int | str = "256MiB",
    ) -> None:
        self.settings = Settings.of(memory, seed, budget=budget)
        self.backbone, self.device = backbone, device
        self.cache = PredictorCache(parse_size(cache))
        self.folder = Path(path).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)

    def __getitem__(self, name: str) -> "Stream":
        """The stream of this name. It comes to exist when it first learns."""
        from sumfit.serving.stream import Stream

        file_name(name)
        return Stream(self, name)

    def __delitem__(self, name: str) -> None:
        self.delete(name)

    def __contains__(self, name: str) -> bool:
        try:
            return self.path(name).is_file()
        except SumfitError:
            return False

    def __iter__(self) -> Iterator[str]:
        names = (stream_name(path.name) for path in self.folder.glob(f"*{SUFFIX}"))
        return iter(sorted(name for name in names if name is not None))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def path(self, name: str) -> Path:
        return self.folder / file_name(name)

    def delete(self, name: str) -> None:
        """Remove a stream's file, and any draft that a crash left."""
        self.cache.drop(name)
        if not files.remove(self.path(name)):
            raise self._missing(name)

    def model(self, name: str) -> Model:
        """The stream as it is on disk now."""
        try:
            model = Model.from_state(files.read(self.path(name), name), name)
        except FileNotFoundError:
            raise self._missing(name) from None
        model = replace(model, device=self.device)
        return with_backbone(model, self.backbone) if model.encoder else model

    def read_bytes(self, name: str) -> bytes:
        try:
            return self.path(name).read_bytes()
        except FileNotFoundError:
            raise self._missing(name) from None

    def cached(self, name: str) -> Predictor | None:
        """The stream's predictor if it is at hand and no one has changed the file since."""
        return self.cache.get(name, self._version(name))

    def predictor(self, name: str) -> Predictor:
        # The version is read first, so a write in between can only cause a needless miss.
        version = self._version(name)
        predictor = self.cache.get(name, version)
        if predictor is None:
            predictor = Predictor.of(self.model(name)).lean()
            self.cache.put(name, version, predictor)
        return predictor

    def update(
        self,
        name: str,
        change: Callable[[Model], Model],
        create: Settings | None = None,
        key: str | None = None,
        request: bytes = b"",
    ) -> tuple[Model, bool]:
        """Apply a change under the stream's lock. Returns the model, and whether it was a retry.

        A ``key`` is saved in the same file as the change, so the two survive or fail together.
        """
        with files.locked(self.path(name)):
            exists = name in self
            model = Model(create, device=self.device) if create and not exists else self.model(name)
            mark = _mark(key, request) if key is not None else None
            for seen in model.annex.keys if mark else ():
                if mark and seen[:16] == mark[:16]:
                    if seen != mark:
                        raise KeyReusedError(
                            f"The idempotency key {quoted(key)} was used for another request. "
                            "Retry with the same request, and give each new write a new key."
                        )
                    return model, True
            keys, model = model.annex.keys, change(model)
            annex = replace(model.annex, keys=(*keys, mark) if mark else keys)
            model = model.changed(lazily=True, annex=annex)
            model.save(self.path(name))
            self.cache.drop(name)
        return model, False

    def _version(self, name: str) -> bytes:
        try:
            return files.version(self.path(name))
        except FileNotFoundError:
            self.cache.drop(name)
            raise self._missing(name) from None

    @staticmethod
    def _missing(name: str) -> NoStreamError:
        return NoStreamError(f"There is no stream {quoted(name)}. It is created by learning.")


def _mark(key: str, request: bytes) -> str:
    """64 bits of the key, and 32 that tell a retry from another request under the same key."""
    salt = key.encode(errors="surrogatepass")
    return sha256(salt).hexdigest()[:16] + sha256(salt + request).hexdigest()[:8]
