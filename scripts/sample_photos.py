"""Write sample images into the working directory, for following the guides without your own.

They are cut from scikit-learn's photographs (danielbuechele and vultilion on Flickr, CC BY 2.0).
"""

import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_sample_image

FOLDERS = "photos", "new_photos", "large_photos"


def tiles(photo: Image.Image, side: int) -> Iterator[Image.Image]:
    tops, lefts = range(0, photo.height - side + 1, side), range(0, photo.width - side + 1, side)
    for top, left in product(tops, lefts):
        yield photo.crop((left, top, left + side, top + side))


def save(image: Image.Image, name: str) -> None:
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image.save(name)


def main() -> None:
    if existing := [name for name in FOLDERS if Path(name).exists()]:
        print(f"error: '{existing[0]}' exists already. Use another folder.", file=sys.stderr)
        sys.exit(2)
    for subject, file in (("palace", "china.jpg"), ("flower", "flower.jpg")):
        photo = Image.fromarray(load_sample_image(file))
        for index, tile in enumerate(tiles(photo, 70)):
            is_new = index in (22, 31)
            save(tile, f"{'new_photos/' if is_new else f'photos/{subject}/'}{subject}_{index}.jpg")
        for index, tile in enumerate(tiles(photo, 212)):
            save(tile, f"large_photos/{subject}_{index}.png")
    print(f"Wrote the folders {', '.join(FOLDERS)}.")


if __name__ == "__main__":
    main()
