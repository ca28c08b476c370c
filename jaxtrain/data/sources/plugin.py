"""A source of the user's own: a function that gives `(images, labels)` for each split."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from jaxtrain.data.decoding import Stored
from jaxtrain.data.labelled import LabelledImages, Source, encode, encode_sets, numbers
from jaxtrain.data.sources.rows import Rows
from jaxtrain.errors import UsageError
from jaxtrain.plugins import import_plugin


def open_named(name: str) -> Source:
    function = import_plugin(name)
    splits = function() if callable(function) else None
    if not isinstance(splits, Mapping) or not all(map(_is_pair, splits.values())):
        raise UsageError(
            f"As 'data.source', '{name}' must be a function that returns a dict such as "
            '{"train": (images, labels)}, with as many labels as images.'
        )
    return {split: partial(_read, f"{name}/{split}", *pair) for split, pair in splits.items()}


def _is_pair(value: Any) -> bool:
    sized = isinstance(value, tuple | list) and all(hasattr(part, "__len__") for part in value)
    return sized and len(value) == 2 and len(value[0]) == len(value[1])


def _read(origin: str, items: Sequence[Any], given: Sequence[Any]) -> LabelledImages:
    images = Rows(items, _image, origin)
    if all(isinstance(label, str) for label in given):
        return LabelledImages(images, *encode(given), origin)
    if all(isinstance(row, list | tuple | set) and all(map(_is_text, row)) for row in given):
        return LabelledImages(images, *encode_sets(given), origin)
    if all(isinstance(label, int | np.integer) and label >= 0 for label in given):
        labels = np.asarray(given, np.int32)
        return LabelledImages(images, labels, numbers(labels.max() + 1), origin, numbered=True)
    raise UsageError(
        f"The labels of '{origin}' must all be names, all be numbers from 0, or all be lists of "
        "names."
    )


def _image(item: Any) -> Stored:
    if isinstance(item, str | bytes | os.PathLike):
        return os.fspath(item)
    if isinstance(item, Image.Image) and item.mode in ("P", "PA", "CMYK"):
        item = item.convert("RGBA")  # as an array it would pass for grey, or for RGBA
    pixels = np.asarray(item)
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels


def _is_text(value: Any) -> bool:
    return isinstance(value, str)
