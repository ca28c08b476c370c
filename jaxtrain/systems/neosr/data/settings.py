"""The settings that decide which pairs are read, and how patches are cut from them."""

from pathlib import Path
from typing import Any, Literal, Self

import pydantic

from jaxtrain.data.decoding import MAX_PIXELS
from jaxtrain.schema import Count, NonNegative, Operational, Options, Probability, Several, Size
from jaxtrain.settings import DataSettings

PHOTOS = "photos"


def _located(place: str | None) -> str | None:
    """A path in a form that means the same in every working directory."""
    return str(Path(place).expanduser().resolve()) if place else None


class ValSet(Options):
    """A named set of whole images. As text it is `NAME=GT`, `NAME=GT:LQ`, `NAME=:LQ` or `GT`."""

    name: str
    gt: str | None = None
    lq: str | None = None
    meta_info: str | None = None

    _locate = pydantic.field_validator("gt", "lq", "meta_info")(_located)

    @pydantic.model_serializer(mode="wrap")
    def _dump(self, dump: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A set is hashed whole into a run's name, and a key at its default must not change it."""
        return {key: value for key, value in dump(self).items() if value or key != "meta_info"}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _read(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        name, named, roots = value.partition("=")
        if not named or "/" in name:
            name, roots = "", value
        gt, _, lq = (part.strip() for part in roots.partition(":"))
        return {"name": name.strip() or Path(gt or lq).name, "gt": gt, "lq": lq}

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.gt or self.lq):
            raise ValueError(
                f"'data.val_sets' gives no folder for '{self.name}'. Write NAME=GT, NAME=GT:LQ "
                "or NAME=:LQ."
            )
        if not self.name.strip(". ") or "/" in self.name:
            raise ValueError(
                f"'data.val_sets' has a set called '{self.name}', which cannot name a folder of "
                "results. Rename it."
            )
        return self


class PairSettings(DataSettings):
    locations = ("source", "lq_source", "meta_info", "val_sets")
    source_keys = ("lq_source", "lq_template", "meta_info", "val_sets")

    source: str = PHOTOS
    """The targets: a folder, an LMDB or `photos`. Sub-folders of splits and of inputs are found."""
    layout: Literal["auto", "words", "flat"] = "auto"
    """Which sub-folders are splits, targets or inputs. `words` takes each with such a word in its
    name, and leaves out the others. `flat` takes none, and reads every image."""
    lq_source: str | None = None
    """The inputs, likewise. Without any, they are made by bicubic shrinking or `degradations`."""
    lq_template: str = "{}"
    """An input's name, where `{}` is its target's. Endings such as `x4` and `_LR` need none."""
    meta_info: str | None = None
    """A file that lists the targets to train on, one a line. All of them by default."""
    val_sets: Several[ValSet] = ()
    """Sets to validate on, in place of the source's: `NAME=GT`, `NAME=GT:LQ` or `NAME=:LQ`."""
    val_fraction: float = pydantic.Field(default=0.05, gt=0, lt=1)
    """The share of the images, up to 100, that is held out when there is no validation set."""
    split_seed: Count = 0
    """Decides that hold-out, and the images that a limit keeps."""
    val_samples: Size | None = None
    """A limit on the images of each validation set."""
    patch_size: Size = 64
    """The side of a training input, in its own pixels."""
    hflip: Probability = 0.5
    """The probability of a horizontal flip."""
    rotate: bool = True
    """Turn half of the patches upside down, and transpose half."""
    channels: Literal[1, 3] = 3
    """Whether images are read as grey or in colour. The networks follow it."""
    exif: bool = True
    """Turn photographs upright, as their EXIF data say."""
    bit_depth: int | None = pydantic.Field(default=None, ge=8, le=16)
    """The bits that 16-bit images hold, such as 10 or 12. Needed if they leave the top unused."""
    max_pixels: Operational[Size] = MAX_PIXELS
    """An image with more pixels is refused before it is decoded."""
    skip_broken: Operational[bool] = False
    """Skip and count the images that cannot be read, instead of stopping at the first."""
    cache_gib: Operational[NonNegative] = 1.0
    """Memory for decoded training images, in each process that loads them."""

    _locate = pydantic.field_validator("lq_source", "meta_info")(_located)

    @pydantic.field_validator("source")
    @classmethod
    def _locate_source(cls, place: str) -> str:
        return place if place == PHOTOS else _located(place) or ""

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.lq_template.count("{}") != 1:
            raise ValueError(
                f"'data.lq_template' is '{self.lq_template}'. It needs one {{}}, as in {{}}_small."
            )
        names = [entry.name for entry in self.val_sets]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(
                f"'data.val_sets' has two sets called '{twice[0]}'. Name each, as in NAME=GT."
            )
        return self
