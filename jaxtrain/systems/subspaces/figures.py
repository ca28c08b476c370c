"""The kernel picture, and the contact sheet of a query."""

import math
import textwrap
from collections.abc import Sequence
from itertools import compress

import numpy as np
from matplotlib.figure import Figure

from jaxtrain.results.captions import caption
from jaxtrain.systems.subspaces.minterms import squared_kernel
from jaxtrain.systems.subspaces.sampler import group_by_minterm
from jaxtrain.systems.subspaces.settings import Kernel

_COLUMNS = 8
_VERDICTS = {None: ("black", ""), True: ("tab:green", "  ✓"), False: ("tab:red", "  ✗")}


def minterm_name(labels: np.ndarray, classes: Sequence[str]) -> str:
    return ", ".join(compress(classes, labels)) or "(none)"


def minterm_kernel(
    embeddings: np.ndarray, labels: np.ndarray, classes: Sequence[str], kernel: Kernel
) -> Figure:
    """The squared kernel of rows in minterm order. Training brightens its diagonal blocks."""
    distinct, members = group_by_minterm(labels)
    squares = squared_kernel(embeddings[np.concatenate(members)], kernel)
    figure = Figure(figsize=(9, 6.6), layout="constrained")
    axes = figure.subplots()
    shown = axes.imshow(squares, cmap="gray", vmin=0, vmax=1, interpolation="antialiased")
    unit = "squared cosine" if kernel == "linear" else "squared gaussian kernel"
    figure.colorbar(shown, ax=axes, label=unit, shrink=0.8)

    sizes = np.array([len(rows) for rows in members])
    named = np.flatnonzero(sizes >= len(labels) / 40)  # the names of thinner blocks would overlap
    names = [caption(minterm_name(distinct[index], classes), 36) for index in named]
    axes.set_yticks((np.cumsum(sizes) - sizes / 2 - 0.5)[named], names, parse_math=False)
    axes.set(title="Minterm kernel", xlabel=f"{len(labels)} images in {len(sizes)} minterms")
    return figure


def contact_sheet(
    title: str,
    images: Sequence[np.ndarray],
    names: Sequence[str],
    scores: Sequence[float],
    matches: Sequence[bool | None],
) -> Figure:
    """Images in the order of their rank. A match of None is unknown."""
    rows = math.ceil(len(images) / _COLUMNS)
    figure = Figure(figsize=(1.35 * _COLUMNS, 1.65 * rows + 0.7), layout="constrained")
    figure.suptitle("\n".join(textwrap.fill(t, 100) for t in title.split("\n")), parse_math=False)
    for rank, (image, name, score, match) in enumerate(
        zip(images, names, scores, matches, strict=True), start=1
    ):
        color, mark = _VERDICTS[match]
        axes = figure.add_subplot(rows, _COLUMNS, rank, xticks=[], yticks=[])
        axes.imshow(np.broadcast_to(image, (*image.shape[:2], 3)))
        axes.set_title(f"{rank}.  {score:.3f}{mark}", fontsize=9, color=color)
        axes.set_xlabel(caption(name.rpartition("/")[2], 20), fontsize=7, parse_math=False)
        axes.spines[:].set(color=color, linewidth=0 if match is None else 2)
    return figure
