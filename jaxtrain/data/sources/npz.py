"""NumPy and MATLAB files of images and labels, with the names that Keras and MedMNIST use."""

import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from jaxtrain.data.images import PixelArray, Scan, is_folder
from jaxtrain.data.labelled import LabelledImages, Source, encode, numbers
from jaxtrain.data.pixels import as_images
from jaxtrain.data.settings import SourceSettings
from jaxtrain.data.sources.splits import WHOLE, family, family_in, splits_among
from jaxtrain.data.text import clean
from jaxtrain.errors import UsageError, abridge

_USUAL = {
    "image_column": {"x", "images", "image", "imgs", "data", "source"},
    "label_column": {"y", "labels", "label", "targets", "target"},
    "group_column": {"groups", "group"},
}
_CLASSES = ("classes", "class_names", "label_names")
_MOST_CLASSES = 1_000_000


def detect(path: Path, settings: SourceSettings) -> Source:
    """One file, or a folder with an archive for each split."""
    if path.is_file():
        return _splits(path, WHOLE, settings) if path.suffix.lower() in (".npz", ".mat") else {}
    files = sorted(path.glob("[!.]*.npz"))
    if len(files) == 1 and not any(map(is_folder, Scan().entries(path))):
        return _splits(files[0], WHOLE, settings)
    splits = splits_among([file.stem for file in files])
    named = [(file, splits[file.stem]) for file in files if file.stem in splits]
    if len({split for _, split in named}) < len(named):
        raise UsageError(
            f"'{path}' has several .npz files of one split. Merge them, or give one of them as the "
            "source."
        )
    sources = (_splits(file, split, settings) for file, split in named)
    return {name: read for source in sources for name, read in source.items()}


@contextmanager
def _archive(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    if path.suffix.lower() == ".mat":
        from jaxtrain.data.array_files import read_named  # which imports this package

        yield read_named(path)
        return
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            yield archive
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"Cannot read '{path}': {error}. Write it with numpy.savez, from arrays of numbers "
            "or text."
        ) from None


def _splits(path: Path, default: str, settings: SourceSettings) -> Source:
    by_split: dict[str, list[str]] = {}
    with _archive(path) as archive:
        keys = list(archive)
    for key in keys:
        by_split.setdefault(family_in(key) or default, []).append(key)
    found = {
        split: [_choose(path, own, setting, getattr(settings, setting)) for setting in _USUAL]
        for split, own in by_split.items()
    }
    splits = {
        split: partial(_read, path, images, labels, groups, settings.bit_depth)
        for split, (images, labels, groups) in found.items()
        if images and labels
    }
    # An array without a split, such as `data_mean`, may stand beside those that have one.
    if not splits or any(any(found[split][:2]) for split in found.keys() - splits - {default}):
        raise UsageError(
            f"'{path}' has the arrays {abridge(keys, 8)}. Call them images and labels, or "
            "x_train, y_train, x_test and y_test, or name them in 'data.image_column' and "
            "'data.label_column'."
        )
    if settings.group_column not in (None, "-") and not any(key for *_, key in found.values()):
        raise UsageError(
            f"'data.group_column' names '{settings.group_column}', which is not an array in "
            f"'{path}'. It has: {abridge(keys, 12)}."
        )
    return splits


def _choose(path: Path, keys: Collection[str], setting: str, given: str | None) -> str | None:
    """Of one split's arrays, the one with a usual name, or else the only one with such a word."""
    names = {"_".join(_words(given))} if given else _USUAL[setting]
    found = [key for key in keys if "_".join(_words(key)) in names]
    if len(found) > 1:
        raise UsageError(
            f"'{path}' has the arrays {abridge(found)}, and each could hold the "
            f"{setting.removesuffix('_column')}s. Name one in 'data.{setting}'."
        )
    if not (found or given or setting == "group_column"):
        found = [key for key in keys if key not in _CLASSES and names.intersection(_words(key))]
    return found[0] if len(found) == 1 else None


def _words(key: str) -> list[str]:
    return [word for word in re.split(r"[\W_]+", key.lower()) if not family(word)]


def _read(
    path: Path, image_key: str, label_key: str, group_key: str | None, bit_depth: int | None
) -> LabelledImages:
    with _archive(path) as archive:
        pixels, labels = archive[image_key], archive[label_key]
        names = next((_texts(archive[key]) for key in _CLASSES if key in archive), [])
        groups = np.array(_texts(archive[group_key])) if group_key else None
    origin = f"{path}:{image_key}"
    images = PixelArray(as_images(pixels, origin, bit_depth), origin)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.shape[:1] != pixels.shape[:1] or labels.ndim > 2:
        raise UsageError(
            f"'{path}' has {len(pixels):,} images, but '{label_key}' has the shape {labels.shape}. "
            "Give each image one label, or one row of 0 and 1."
        )
    if groups is not None and len(groups) != len(pixels):
        raise UsageError(
            f"'{path}' has {len(pixels):,} images, but {len(groups):,} values in '{group_key}'. "
            "Give each image one group, or set 'data.group_column' to '-'."
        )
    if labels.dtype.kind in "SUO" and labels.ndim == 1:
        return LabelledImages(images, *encode(_texts(labels)), origin, groups=groups)

    limit = 2 if labels.ndim == 2 else len(names) or _MOST_CLASSES
    if labels.dtype.kind not in "biuf" or not np.isin(labels, np.arange(limit)).all():
        raise UsageError(f"'{path}:{label_key}' must hold whole numbers from 0 to {limit - 1:,}.")
    count = labels.shape[1] if labels.ndim == 2 else len(names) or int(labels.max()) + 1
    if names and len(set(names)) != count:
        raise UsageError(
            f"'{path}' has {count} classes, but {len(set(names))} different names for them. Give "
            "each class one name of its own."
        )
    labels = labels.astype(bool if labels.ndim == 2 else np.int32)
    classes = tuple(names) or numbers(count)
    return LabelledImages(images, labels, classes, origin, numbered=not names, groups=groups)


def _texts(array: np.ndarray) -> list[str]:
    """A MATLAB cell wraps each value in an array of its own."""
    values = (np.ravel(value)[0] if np.size(value) else "" for value in array.ravel())
    return [clean(v.decode(errors="replace") if isinstance(v, bytes) else str(v)) for v in values]
