"""Keeping the files that validation has, and their copies, out of training."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from jaxtrain.systems.neosr.data.pairs import Listing, Pair
from jaxtrain.systems.neosr.data.stores import Item, Pixels


def without_validation(listing: Listing, validated: Sequence[Pair], *, are_named: bool) -> Listing:
    """Targets are compared by their bytes, so a copy under another name is found too.

    A set that the user has named may be the whole of training, which can only be on purpose.
    """
    by_mark = defaultdict(list)
    for pair in validated:
        if pair.gt and (mark := _mark(pair.gt)):
            by_mark[mark].append(pair.gt)
    if not by_mark:
        return listing
    kept, shared = [], []
    for pair in listing.pairs:
        alike = by_mark.get(mark, []) if pair.gt and (mark := _mark(pair.gt)) else []
        if pair.gt and (twins := [v for v in alike if _content(v) == _content(pair.gt)]):
            shared.append(f"'{pair.gt.label}', which is '{twins[0].label}' in validation")
        else:
            kept.append(pair)
    if not shared:
        return listing
    if not kept and are_named:
        return replace(
            listing, notes=[*listing.notes, "The run validates on its own training images."]
        )
    if not kept:
        problem = (
            f"Validation has every training image, such as {shared[0]}, so its scores would be too "
            "optimistic. Validate on other images, or set --config.data.allow_overlap."
        )
        return replace(listing, problems=[*listing.problems, problem])
    note = (
        f"Training leaves out {len(shared):,} images that are also validation images, such as "
        f"{shared[0]}."
    )
    return Listing(kept, [*listing.notes, note], listing.problems)


def _mark(item: Item) -> int | None:
    """It spares reading nearly all files whole."""
    return None if isinstance(item, Pixels) else item.content_hash()


def _content(item: Item) -> object:
    stored = item.stored()
    with suppress(OSError):  # measuring names the cause
        return Path(stored).read_bytes() if isinstance(stored, str) else stored
    return object()
