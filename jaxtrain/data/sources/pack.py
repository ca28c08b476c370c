"""A folder that `jaxtrain pack` wrote."""

from functools import partial
from pathlib import Path

from jaxtrain.data.labelled import LabelledImages, Source
from jaxtrain.data.pack_format import PackedImages, PartEntry, is_pack, open_pack
from jaxtrain.data.settings import SourceSettings
from jaxtrain.errors import UsageError


def detect(path: Path, settings: SourceSettings) -> Source:
    parts = open_pack(path) if is_pack(path) else {}
    return {name: partial(_read, path, name, part) for name, part in parts.items()}


def _read(folder: Path, split: str, part: PartEntry) -> LabelledImages:
    if part.classes is None:
        raise UsageError(
            f"The pack '{folder}' has no labels. Use it with the task it was made for."
        )
    images = PackedImages(folder, part)
    labels, groups = images.columns.pop("labels"), images.columns.pop("groups", None)
    data = LabelledImages(images, labels, part.classes, f"{folder}#{split}", part.numbered, groups)
    if side := images.short_side:
        return data.noting(f"The images of '{folder}' have a short side of at most {side} pixels.")
    return data
