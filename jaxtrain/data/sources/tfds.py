"""TensorFlow Datasets. Reading array_record files needs no TensorFlow; preparing them does."""

import resource
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from jaxtrain.console import log, progress_bar
from jaxtrain.data.caching import cached
from jaxtrain.data.labelled import LabelledImages, Source, numbers
from jaxtrain.data.rows import RowFiles, Rows
from jaxtrain.data.settings import SourceSettings
from jaxtrain.data.sources.columns import choose_feature
from jaxtrain.errors import UsageError

_READ_AT_ONCE = 256
_WORTH_CACHING = 10_000


def detect(path: Path, settings: SourceSettings) -> Source:
    """Open `path` if it is the folder of one prepared version of a data set."""
    if not ((path / "dataset_info.json").is_file() and (path / "features.json").is_file()):
        return {}
    return _splits(_open_prepared(path), str(path), settings)


def open_named(name: str, settings: SourceSettings) -> Source:
    tfds, origin = _library(), f"tfds/{name}"
    try:
        builder = tfds.builder(name, data_dir=settings.data_dir)
    except (tfds.core.registered.DatasetNotFoundError, ValueError, ImportError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UsageError(
            f"Cannot open '{origin}': {cause} Check the name, and that 'data.data_dir' is the "
            "folder of your prepared data sets."
        ) from None
    if not builder.is_prepared():
        _prepare(builder, origin)
        # A builder that finds the work done by another process does not read the result.
        builder = _open_prepared(builder.data_dir)
    return _splits(builder, origin, settings)


def _library() -> Any:
    import tensorflow_datasets as tfds  # slow to import
    from tensorflow_datasets.core import visibility

    # An unknown name would otherwise be looked for in registers on the network.
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    return tfds


def _open_prepared(folder: str | Path) -> Any:
    from google.protobuf.json_format import ParseError

    try:
        return _library().builder_from_directory(folder)
    except (OSError, ValueError, ParseError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise UsageError(
            f"'{folder}' is not a complete TFDS data set: {cause}. Move it away, and prepare it "
            "again."
        ) from None


def _prepare(builder: Any, origin: str) -> None:
    if not find_spec("tensorflow"):
        raise UsageError(
            f"'{origin}' is not prepared in '{builder.data_dir}', and preparing it needs "
            "TensorFlow. Run `pip install '.[tensorflow]'` in jaxtrain's checkout, or set "
            "'data.data_dir' to a folder that has it in the array_record format."
        )
    log.info(f"Downloading '{origin}' and preparing it in '{builder.data_dir}'.")
    # The ready-made copies in Google's bucket are in another format.
    config = _library().download.DownloadConfig(try_download_gcs=False)
    with suppress(ImportError, RuntimeError):  # the latter if the caller uses TensorFlow already
        import tensorflow

        tensorflow.config.set_visible_devices([], "GPU")  # or it keeps all their memory
    try:
        with FileLock(f"{builder.data_dir}.lock"):  # a run's other processes wait, then reuse it
            builder.download_and_prepare(download_config=config, file_format="array_record")
    except Exception as error:  # its errors of downloads, checksums and archives share no base
        raise UsageError(f"Cannot prepare '{origin}': {error}") from error


def _splits(builder: Any, origin: str, settings: SourceSettings) -> Source:
    tfds, info = _library(), builder.info
    if tfds.core.FileFormat.ARRAY_RECORD not in info.available_file_formats():
        raise UsageError(
            f"'{builder.data_dir}' is not in the array_record format, which random access needs. "
            "Set 'data.data_dir' to another folder, to prepare it there."
        )

    def choose(setting: str, kind: type) -> str:
        features = dict(info.features.items())
        # A sequence of class labels is a set of labels.
        inner = {name: getattr(feature, "feature", feature) for name, feature in features.items()}
        fitting = [name for name, feature in inner.items() if isinstance(feature, kind)]
        return choose_feature(setting, getattr(settings, setting), fitting, fitting, origin)

    image = choose("image_column", tfds.features.Image)
    label = choose("label_column", tfds.features.ClassLabel)
    return {s: partial(_read, builder, s, image, label, f"{origin}/{s}") for s in info.splits}


def _read(builder: Any, split: str, image: str, label: str, origin: str) -> LabelledImages:
    tfds, features = _library(), builder.info.features
    _allow_open_files(sum(info.num_shards for info in builder.info.splits.values()))
    # Our decoder treats these images like all others.
    encoded = [name for name, kind in features.items() if isinstance(kind, tfds.features.Image)]
    records = builder.as_data_source(
        split=split,
        decoders={name: tfds.decode.SkipDecoding() for name in encoded},
        file_format="array_record",
    )
    classes = tuple(features[label].names)
    read = partial(_labels, records, label, len(classes))
    shards = [
        (p.filename, p.examples_in_shard) for p in builder.info.splits[split].file_instructions
    ]
    images = Rows(records, itemgetter(image), origin, RowFiles(shards))
    is_large = len(records) >= _WORTH_CACHING
    labels = (cached("labels", dict(shards), label, read) if is_large else read())["labels"]
    if labels.min() < 0:
        raise UsageError(f"'{origin}' has images without labels. Choose another split.")
    return LabelledImages(images, labels, classes, origin, classes == numbers(len(classes)))


def _allow_open_files(shards: int) -> None:
    """array_record keeps each shard open. ImageNet's 1,024 alone reach the usual soft limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * shards + 1024  # a split may be open for training and for evaluation
    if 0 <= soft < wanted:  # a negative limit is none
        allowed = wanted if hard < 0 else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


def _labels(records: Any, feature: str, classes: int) -> dict[str, np.ndarray]:
    """Labels lie between the images, so finding them reads the whole split."""
    values: list[Any] = []
    with progress_bar("Reading labels", len(records)) as show:
        for first in range(0, len(records), _READ_AT_ONCE):
            chunk = list(range(first, min(first + _READ_AT_ONCE, len(records))))
            values += [record[feature] for record in records.__getitems__(chunk)]
            show(len(values))
    if np.ndim(values[0]):  # TFDS writes no empty split
        values = [np.isin(np.arange(classes), names) for names in values]
    return {"labels": np.array(values)}
