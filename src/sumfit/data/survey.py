"""A quick pass over data before any of it is embedded, so that mistakes are refused at once."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from sumfit.core.classes import Label
from sumfit.data.source import Source
from sumfit.errors import SumfitError, listed
from sumfit.learners.examples import Examples, check_texts, check_vectors
from sumfit.learners.labels import flattened, is_several, variants
from sumfit.learners.learning import check_not_blank, labelled
from sumfit.learners.model import check_class_count


@dataclass(frozen=True)
class Survey:
    rows: int
    labels: Counter[Label]


def survey(
    sources: Iterable[Source], known: tuple[Label, ...], as_typed: bool, learning: bool
) -> Survey:
    """Check and count every row. ``as_typed`` accepts labels that look like mistakes."""
    rows = 0
    seen = Counter[Label]()
    multilabel = False
    for source in sources:
        before = rows
        for part in source:
            rows += len(part)
            if part.kind == "text":
                check_texts(part)
            elif part.kind == "image":
                _check_images(part)
            else:
                check_vectors(part.inputs, part)
            if part.labels is None:
                continue
            check_not_blank(part)
            several = multilabel or any(map(is_several, part.labels))
            own = labelled(part, known or tuple(seen), several).labels or []
            fresh = set(flattened(own)) - {*seen, *known}
            if not as_typed and (twins := variants({*known, *seen, *fresh}, fresh)):
                row = max(
                    next(r for r, ls in enumerate(own) if t in flattened([ls]))
                    for t in fresh & set(twins)
                )
                raise SumfitError(
                    f"The labels {listed(twins)} differ only in case, spacing or a dot, as at "
                    f"{part.place(row)}. Spell them one way, or pass --labels-as-typed if they are "
                    "two classes."
                )
            seen.update(flattened(own))
            multilabel = several
            new = len(set(seen) - set(known))
            if learning and not as_typed and rows >= 100 and new > 0.95 * rows:
                raise SumfitError(
                    f"{source.name} has {new:,} different labels in {rows:,} rows, so they look "
                    "like IDs. Name the right column with --label, or pass --labels-as-typed."
                )
            check_class_count(len(known) + new)
        if rows == before:
            raise SumfitError(f"{source.name} has no rows. Add some, or leave it out.")
    return Survey(rows, seen)


def _check_images(part: Examples) -> None:
    from sumfit.backbones.images import opened

    for row, path in enumerate(part.inputs):
        with opened(path, part.place(row)):
            pass
