"""scikit-learn's two sample photographs, which need no download.

They are by danielbuechele and vultilion on Flickr, under CC BY 2.0.
"""

from pathlib import Path

from jaxtrain.systems.neosr.data.pairs import Listing, Pair
from jaxtrain.systems.neosr.data.stores import Pixels

SPLITS = ("train", "val")

_HELD_OUT_ROWS = 128


def list_photos(split: str) -> Listing:
    """The top of each photograph for `train`, and the two halves of its bottom for `val`."""
    from sklearn.datasets import load_sample_images  # slow to import

    photos, parts = load_sample_images(), {}
    for file, pixels in zip(photos.filenames, photos.images, strict=True):
        name, middle = Path(file).stem, pixels.shape[1] // 2
        if split == "train":
            parts[name] = pixels[:-_HELD_OUT_ROWS]
        else:
            parts[f"{name}_left"] = pixels[-_HELD_OUT_ROWS:, :middle]
            parts[f"{name}_right"] = pixels[-_HELD_OUT_ROWS:, middle:]
    return Listing([Pair(name, Pixels(f"photos#{name}", a), None) for name, a in parts.items()])
