"""Hugging Face data sets, from the hub or from Parquet or Arrow files."""

import glob
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.decoding import Stored
from jaxtrain.data.labelled import LabelledImages, Source, encode, encode_sets, numbers
from jaxtrain.data.rows import Rows
from jaxtrain.data.settings import SourceSettings
from jaxtrain.data.sources.features import choose_feature
from jaxtrain.data.sources.splits import WHOLE, family, splits_among
from jaxtrain.data.text import clean
from jaxtrain.errors import UsageError


def detect(path: Path, settings: SourceSettings) -> Source:
    """Parquet files, whose names or folders give their splits, or what `save_to_disk` wrote."""
    if (path / "dataset_dict.json").is_file() or any(path.glob("data-00000-of-*.arrow")):
        with _library(path) as datasets:
            return _splits(datasets.load_from_disk(str(path)), str(path), settings)
    files = [path] if path.is_file() and path.suffix.lower() == ".parquet" else []
    if path.is_dir():
        nested = [e for e in path.iterdir() if e.name == "data" or family(e.name)]
        files = sorted(file for place in (path, *nested) for file in place.glob("[!.]*.parquet"))
    by_split: dict[str, list[str]] = {}
    # The hub's shards are called `train-00000-of-00002`, with or without a hash at the end.
    stems = {file: re.sub(r"-\d+-of-\d+.*", "", file.stem) for file in files}
    named = splits_among(set(stems.values()))
    for file in files:
        split = named.get(stems[file]) or family(file.parent.name)
        by_split.setdefault(split if split and file != path else WHOLE, []).append(str(file))

    def load(names: list[str]) -> Any:
        with _library(path) as datasets:
            patterns = list(map(glob.escape, names))
            return datasets.Dataset.from_parquet(patterns, cache_dir=settings.data_dir)

    return {
        split: partial(_read, partial(load, names), f"{path}:{split}", settings)
        for split, names in by_split.items()
    }


def open_named(name: str, settings: SourceSettings) -> Source:
    """`OWNER/NAME`, or `OWNER/NAME:CONFIG`. The library downloads what its cache lacks."""
    repository, _, config = name.partition(":")
    with _library(f"hfds/{name}") as datasets:
        loaded = datasets.load_dataset(repository, config or None, cache_dir=settings.data_dir)
    return _splits(loaded, f"hfds/{name}", settings)


@contextmanager
def _library(origin: object) -> Iterator[Any]:
    try:
        import datasets
    except ImportError:
        raise UsageError(
            f"'{origin}' needs Hugging Face datasets. "
            "Run `pip install '.[datasets]'` in jaxtrain's checkout."
        ) from None
    from huggingface_hub.errors import HTTPError

    # A RuntimeError is how it refuses a repository that has a loading script.
    refusals = OSError, ValueError, RuntimeError, HTTPError, datasets.exceptions.DatasetsError
    try:
        yield datasets
    except refusals as error:
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        raise UsageError(
            f"Cannot load '{origin}': {cause}. Check its name or its files. If it is on the "
            "Hugging Face Hub, also check your connection and login."
        ) from None


def _splits(loaded: Any, origin: str, settings: SourceSettings) -> Source:
    splits = loaded if isinstance(loaded, dict) else {WHOLE: loaded}
    return {
        str(name): partial(_read, partial(splits.get, name), f"{origin}:{name}", settings)
        for name in splits
    }


def _read(load: Callable[[], Any], origin: str, settings: SourceSettings) -> LabelledImages:
    rows = load()
    import datasets  # present, or `load` would have said so

    features = rows.features
    inner = {name: getattr(feature, "feature", feature) for name, feature in features.items()}

    def choose(setting: str, kind: type, usual: tuple[str, ...]) -> str:
        typed = [name for name, feature in inner.items() if isinstance(feature, kind)]
        fitting = typed or [name for name in usual if name in features]
        return choose_feature(setting, getattr(settings, setting), fitting, features, origin)

    image = choose("image_column", datasets.Image, ("image", "img"))
    label = choose("label_column", datasets.ClassLabel, ("label", "labels", "class"))
    values = rows.with_format("arrow")[label][:].to_pylist()
    rows = rows.select_columns([image])
    if isinstance(features[image], datasets.Image):  # our decoder treats them like all others
        rows = rows.cast_column(image, datasets.Image(decode=False))
    names = tuple(map(clean, getattr(inner[label], "names", None) or ()))
    several = inner[label] is not features[label]
    # Arrow maps its files into memory, so a pickled copy of the rows holds only their names.
    return _labelled(Rows(rows, partial(_image, image), origin), values, names, several)


def _image(column: str, row: dict[str, Any]) -> Stored:
    cell = row[column]
    return (cell["bytes"] or cell["path"] if isinstance(cell, dict) else cell) or b""


def _labelled(
    images: Rows, values: list[Any], names: tuple[str, ...], several: bool
) -> LabelledImages:
    """Each value is a class's name or number. With `several`, it is a list of those or of flags."""
    origin = images.origin
    flat = [value for cell in values for value in cell or ()] if several else values
    if not values or None in flat or -1 in flat:
        raise UsageError(f"'{origin}' has no images, or some without labels. Choose another split.")
    width = len(values[0] or ()) if several else 0
    if names:
        classes = names
    elif width > 1 and set(flat) <= {0, 1} and all(len(cell or ()) == width for cell in values):
        return LabelledImages(images, np.array(values, bool), numbers(width), origin, numbered=True)
    elif all(isinstance(value, int) and 0 <= value < 1_000_000 for value in flat):
        classes = numbers(max(flat, default=0) + 1)
    elif several:
        sets = [[clean(str(value)) for value in cell or ()] for cell in values]
        return LabelledImages(images, *encode_sets(sets), origin)
    else:
        return LabelledImages(images, *encode([clean(str(value)) for value in values]), origin)
    if several:
        values = [np.isin(np.arange(len(classes)), cell or ()) for cell in values]
    labels = np.array(values, bool if several else np.int32)
    return LabelledImages(images, labels, classes, origin, classes == numbers(len(classes)))
