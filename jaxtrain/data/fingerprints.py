"""Recognising a split's images later, wherever they have moved to.

Each image has a hash of its name and label, which costs no reading. As many as a fixed budget
allows also have a hash of their content: all of a small split, and a sample of a large one.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from jaxtrain.data.images import Images
from jaxtrain.data.joining import locate
from jaxtrain.data.text import clean

_BUDGET = 2**29
"""The bytes that are read of one split."""
_CHUNK = 2**13
_LEAST_COST = 2**12
_THREADS = 16


@dataclass(frozen=True)
class Fingerprints:
    names: np.ndarray
    contents: np.ndarray
    """0 where the image was not read."""
    place: str = ""
    """The folder or file of the first image."""
    shrinking: int = 0
    """How a pack has shrunk the images. To a score they stay the same, but not to a resume."""

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        empty = np.zeros(0, np.uint64)
        names = np.concatenate([empty, *(part.names for part in parts)])
        contents = np.concatenate([empty, *(part.contents for part in parts)])
        return replace(parts[0], names=names, contents=contents) if parts else cls(empty, empty)

    @property
    def is_read(self) -> np.ndarray:
        return self.contents != 0

    def without(self, other: Self) -> Self:
        kept = ~np.isin(self.names ^ self.contents, other.names ^ other.contents)
        return type(self)(self.names[kept], self.contents[kept])

    def among(self, other: Self) -> tuple[np.ndarray, float]:
        """Which of these images `other` has, and the estimated share that went undetected."""
        is_read, others = self.is_read, other.is_read
        found = np.isin(self.contents, other.contents[others])
        if is_read.all() and others.all():
            return found, 0.0
        # Every data set has a `1.png`, so names count only if those that were read bear them out.
        compared = is_read & np.isin(self.names, other.names[others])
        if 2 * found[compared].sum() > compared.sum():
            return found | (np.isin(self.names, other.names) & ~compared), 0.0
        if not found.any():
            return found, 0.0
        return found, float(found[is_read].mean() / others.mean() - found.mean())


@runtime_checkable
class Identifiable(Protocol):
    def fingerprints(self) -> Fingerprints:
        """One for each sample, in order. Those of any further files, such as inputs, follow."""
        ...


def identify(examples: Sized) -> Fingerprints:
    """Examples that cannot say what they are, are only counted."""
    if isinstance(examples, Identifiable):
        return examples.fingerprints()
    count = len(examples)
    return Fingerprints(np.arange(count, dtype=np.uint64), np.zeros(count, np.uint64))


def fingerprint(images: Images, labels: np.ndarray | None = None) -> Fingerprints:
    count = len(images)
    if not count:
        return Fingerprints.join([])
    tags: Any = repeat(b"", count) if labels is None else map(_label_bytes, labels)
    hashes = (_hash(_own_name(images.name(i)), tag) for i, tag in enumerate(tags))
    names = np.fromiter(hashes, np.uint64, count)

    # The lowest names, so that two splits read the same of the images that they share.
    origin, position = locate(images, 0)
    first = None if hasattr(origin, "content_hash") else origin[position]
    is_file = first is None or isinstance(first, str)
    whole = [] if is_file else [first] if isinstance(first, bytes) else _parts(first)
    cost = 3 * _CHUNK if is_file else sum(map(len, whole))
    chosen = np.sort(np.argsort(names, kind="stable")[: _BUDGET // max(cost, _LEAST_COST) + 1])

    def read(indices: np.ndarray) -> list[int]:
        return [content_hash(images, index) for index in indices.tolist()]

    contents = np.zeros(count, np.uint64)
    # Threads hide the latency of a network's file system. Other sources may not be safe in them.
    with ThreadPoolExecutor(_THREADS if is_file else 1) as pool:
        blocks = pool.map(read, np.array_split(chosen, _THREADS))
        contents[chosen] = np.array([value for block in blocks for value in block], np.uint64)
    name = images.name(0)
    place = name.rpartition("#" if "#" in name else "/")[0]
    return Fingerprints(names, contents, place, getattr(origin, "shrinking", 0))


def content_hash(images: Images, index: int) -> int:
    """The same for a file, for its bytes, and for its copy of any size in a pack.

    Images that can give it without reading one whole have a method of this name.
    """
    images, index = locate(images, index)
    if hasattr(images, "content_hash"):
        return images.content_hash(index)
    return hash_stored(images[index])


def hash_stored(stored: Any) -> int:
    return _hash(*_parts(stored))


def hash_span(descriptor: int, offset: int, size: int) -> int:
    """Of an image that lies inside an open file."""
    return _hash(b"%d" % size, *(os.pread(descriptor, n, offset + at) for at, n in _spans(size)))


def _own_name(name: str) -> bytes:
    """A file's name or a record's number."""
    return clean(name.rpartition("/")[2].rpartition("#")[2]).encode(errors="surrogateescape")


def _label_bytes(label: np.ndarray) -> bytes:
    return np.packbits(label).tobytes() if label.ndim else b"/%d" % label


def _parts(stored: Any) -> list[bytes]:
    if isinstance(stored, str):
        return _file_parts(stored)
    if isinstance(stored, Mapping):
        return [part for name in sorted(stored) for part in _parts(stored[name])]
    if isinstance(stored, bytes | memoryview):
        return [b"%d" % len(stored), *(bytes(stored[at : at + n]) for at, n in _spans(len(stored)))]
    return [np.asarray(stored).tobytes()]


def _spans(size: int) -> list[tuple[int, int]]:
    """The offsets and lengths of a file's start, middle and end."""
    if size <= 3 * _CHUNK:
        return [(0, size)]
    return [(start, _CHUNK) for start in (0, (size - _CHUNK) // 2, size - _CHUNK)]


def _file_parts(path: str) -> list[bytes]:
    try:
        with open(path, "rb", buffering=0, opener=_without_waiting) as file:
            size = os.fstat(file.fileno()).st_size
            parts = [os.pread(file.fileno(), length, at) for at, length in _spans(size)]
    except OSError:  # which the decoder reports
        size, parts = 0, []
    # Files that are empty or missing are no copies of each other.
    return [b"%d" % size, *parts] if size else [_own_name(path)]


def _without_waiting(path: str, flags: int) -> int:
    """A pipe with the name of an image would block."""
    return os.open(path, flags | os.O_NONBLOCK)


def _hash(*parts: bytes) -> int:
    digest = hashlib.sha1(b"".join(parts), usedforsecurity=False).digest()
    return int.from_bytes(digest[:8]) or 1
