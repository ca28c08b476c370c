"""The names that splits go by."""

import re
from collections.abc import Collection

from jaxtrain.errors import UsageError, abridge

WHOLE = "all"
"""The one split of a source that has none."""

FAMILIES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing", "t10k"),
}
_USUAL = re.compile(
    r"\d+|of|v|x|y|gt|(data|meta|metadata|dataset|set|split|list|file|image|img|label|annotation)s?"
)


def family(name: str) -> str | None:
    """`train`, `val` or `test`, for any spelling of them."""
    return next((key for key, names in FAMILIES.items() if name.lower() in names), None)


def family_in(name: str) -> str | None:
    """The same for a word in a name, such as `train_labels`."""
    return next(filter(None, map(family, re.split(r"[\W_]+", name))), None)


def splits_among(names: Collection[str]) -> dict[str, str]:
    """The split of each name that stands for one. `steam train` and `test tubes` do not.

    Beside its split, such a name has only usual words, as `train_images` does, or the same words
    as another split's name, as `seg_train` and `seg_test` do.
    """
    worded = {name: (split, _rest(name)) for name in names if (split := family_in(name))}
    return {
        name: split
        for name, (split, rest) in worded.items()
        if not rest or any(other != split and same == rest for other, same in worded.values())
    }


def _rest(name: str) -> list[str]:
    return [word for word in _words(name) if not (family(word) or _USUAL.fullmatch(word))]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", name.lower().replace("t10k", "test"))


def find_split(wanted: str, available: Collection[str]) -> str | None:
    """The name in `available` that `wanted` stands for."""
    if wanted in available:
        return wanted
    names = (wanted.lower(), *FAMILIES.get(family(wanted) or "", ()))
    if wanted == "val":  # a data set with a single held-out split often calls it `test`
        names += FAMILIES["test"]
    by_lower_case = {name.lower(): name for name in available}
    return next((by_lower_case[name] for name in names if name in by_lower_case), None)


def choose_split(wanted: str, available: Collection[str], origin: object) -> str:
    if found := find_split(wanted, available):
        return found
    raise UsageError(
        f"'{origin}' has no split '{wanted}'. It has: {abridge(sorted(available), 8) or 'none'}. "
        "Set 'data.train_split' and 'data.val_split' to its splits."
    )


def origin_of(source: object, split: str) -> str:
    """What messages call a split that has no file or folder of its own."""
    return str(source) if split == WHOLE else f"{source}#{split}"
