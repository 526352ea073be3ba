"""Copying streams between stores. Each arrives whole, as it was at one moment."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sumfit.errors import ModelFileError, SumfitError, listed
from sumfit.storage.addresses import is_database, place_at, shown_address
from sumfit.storage.format import decode, version_of


def copy_streams(
    source: str,
    target: str,
    names: Sequence[str] | None,
    overwrite: bool,
    delete: bool,
    track: Callable[[Sequence[str]], Iterable[str]] = iter,
) -> dict[str, Any]:
    """Copy the named streams, or all, between the stores at two addresses, and return counts.

    What is already the same is passed over, so a copy that was cut short can be run again.
    ``track`` wraps the names to show progress.
    """
    if not is_database(source) and not Path(source).is_dir():
        raise SumfitError(f"There is no folder {source}. Name a store's folder or database.")
    if names and delete:
        raise SumfitError("Give names or --delete, not both.")
    origin = place_at(source)
    present = origin.names()
    if not present or (missing := set(names or ()) - set(present)):
        lacks = f"stream {listed(sorted(missing))}" if present else "streams"
        raise SumfitError(f"{shown_address(source)} has no {lacks}. Check what is to be copied.")
    destination, chosen = place_at(target), list(dict.fromkeys(names or present))
    existing = {} if overwrite else {name: destination.version(name) for name in chosen}
    if differing := [name for name, old in existing.items() if old and old != origin.version(name)]:
        raise _differs(target, differing)

    def replacement(name: str, data: bytes) -> tuple[bytes, None]:
        """Check again under the target's lock, since a writer may have come between."""
        if not overwrite and destination.version(name) not in (None, version_of(data)):
            raise _differs(target, [name])
        return data, None

    copied, unchanged, damaged = 0, 0, []
    for name in track(chosen):
        if (data := origin.read(name)) is None:  # it has been deleted meanwhile
            continue
        try:
            decode(data, name)  # so that damage never replaces a good copy
        except ModelFileError:
            damaged.append(name)
            continue
        if destination.read(name) == data:
            unchanged += 1
            continue
        destination.edit(name, partial(replacement, name, data), afresh=True)
        copied += 1
    if damaged:
        raise SumfitError(
            f"In {shown_address(source)}, {listed(damaged)} cannot be opened: damaged, or from a "
            "newer sumfit. Restore or delete those. The other streams were copied."
        )
    extra = [] if names else sorted(set(destination.names()) - set(origin.names()))
    deleted = sum(map(destination.delete, extra)) if delete else 0
    counts = {"copied": copied, "unchanged": unchanged, "deleted": deleted}
    return counts | {"only_in_target": [] if delete else extra}


def _differs(address: str, names: list[str]) -> SumfitError:
    """Return the error for streams that a copy would overwrite."""
    return SumfitError(
        f"{shown_address(address)} already has {listed(names)}, with other content. To replace "
        "them, pass --overwrite."
    )
