"""The settings that decide which labelled images are read, and how."""

import re
from pathlib import Path

import pydantic

from jaxtrain.data.classes import read_classes
from jaxtrain.data.decoding import MAX_PIXELS
from jaxtrain.data.text import check_encoding
from jaxtrain.schema import Count, NonNegative, Operational, Several, Size
from jaxtrain.settings import DataSettings

IN_MEMORY = "<arrays>"
"""The start of the name of data that were passed to `jaxtrain.train`."""


def is_named(source: str) -> bool:
    """Whether a source is built in, catalogued or a `module:function`, and so is no path."""
    if re.fullmatch(r"[\w.]+:[\w.]+", source):
        return not Path(source).exists()
    return source == "digits" or source.startswith(("tfds/", "hfds/", IN_MEMORY))


class SourceSettings(DataSettings):
    locations = ("source", "join", "image_folder", "encoding")
    source_keys = ("join", "lengths", "split_by_folder")

    encoding: str | None = None
    """The encoding of tables and lists that are not UTF-8, such as `cp1252`."""
    classes: tuple[str, ...] | str | None = None
    """The names of the model's outputs, or a file with one a line. The data's by default."""
    join: Several[str] = ()
    """Further sources, whose splits follow those of `data.source`. Classes are matched by name."""
    lengths: Several[Size] = ()
    """Cut a source without splits into consecutive ones: (train, test) or (train, val, test)."""
    val_fraction: float = pydantic.Field(default=0.2, gt=0, lt=1)
    """The share of each class that is held out when the source has no validation split."""
    split_seed: Count = 0
    """Decides that hold-out, and the examples that a limit keeps."""
    train_samples: Size | None = None
    """A limit on the training split. The classes keep their proportions."""
    val_samples: Size | None = None
    """A limit on any other split, likewise."""
    image_column: str | None = None
    """The column of a table or data set that has the images. Detected by default."""
    label_column: str | None = None
    """Its column of labels, or several columns of 0 and 1 with commas between them. `-` takes
    the class folders although a table lies beside them."""
    split_column: str | None = None
    """The column of a table that names each row's split. `-` ignores a detected one."""
    split_by_folder: bool = True
    """In a table without that column, an image under a folder such as `test` is in that split."""
    ignore_splits: Several[str] = ()
    """Patterns for the splits of a table, other than train, val and test, that go unused."""
    group_column: str | None = None
    """Its column of groups, such as patients, which a hold-out keeps together. `-` likewise."""
    label_separator: str | None = None
    """What divides the labels in a cell, such as `space`. By default `;`, `|` or `,`."""
    image_folder: str | None = None
    """Where the images of a table are. The table's folder by default."""
    data_dir: Operational[str | None] = None
    """Where `tfds/` and `hfds/` data sets are kept. Each library's own folder by default."""
    exif: bool = True
    """Turn photographs upright, as their EXIF data say. timm and torchvision do not."""
    bit_depth: int | None = pydantic.Field(default=None, ge=8, le=16)
    """The bits that 16-bit images hold, such as 10 or 12. Needed if they leave the top unused."""
    max_pixels: Operational[Size] = MAX_PIXELS
    """An image with more pixels is refused before it is decoded."""
    skip_broken: Operational[bool] = False
    """Skip and count the images that cannot be read, instead of stopping at the first."""
    cache_gib: Operational[NonNegative] = 0.0
    """Memory for decoded images, for each split in each process that loads them."""

    _check_encoding = pydantic.field_validator("encoding")(check_encoding)

    @pydantic.field_validator("classes", mode="before")
    @classmethod
    def _read_classes(cls, value: object, info: pydantic.ValidationInfo) -> object:
        return read_classes(value, info.data.get("encoding"))

    @pydantic.field_validator("join")
    @classmethod
    def _locate_all(cls, places: tuple[str, ...]) -> tuple[str | None, ...]:
        return tuple(map(cls._locate, places))

    @pydantic.field_validator("lengths")
    @classmethod
    def _check_lengths(cls, lengths: tuple[int, ...]) -> tuple[int, ...]:
        if len(lengths) not in (0, 2, 3):
            raise ValueError(
                f"'data.lengths' is {lengths}. Give (train, test) or (train, val, test)."
            )
        return lengths

    @pydantic.field_validator("source", "image_folder", "data_dir")
    @classmethod
    def _locate(cls, place: str | None) -> str | None:
        """A path in a form that means the same in every working directory."""
        if not place or is_named(place):
            return place
        path = Path(place).expanduser()
        # A link to a table stays a link: the images are beside it, not beside its target.
        return str(path.parent.resolve() / path.name if path.is_file() else path.resolve())
