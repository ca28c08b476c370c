"""Pictures of generated samples."""

import math

import numpy as np
from einops import rearrange
from matplotlib.figure import Figure
from PIL import Image

from jaxtrain.errors import UsageError

_COLUMNS = 8


def comparison(fake: np.ndarray, real: np.ndarray) -> Figure:
    """Generated samples above real ones, on one scale. Vectors are drawn as curves."""
    figure = Figure(figsize=(10, 5.8), layout="constrained")
    low, high = min(fake.min(), real.min()), max(fake.max(), real.max())
    panels = figure.subplots(2, sharex=True, sharey=True)
    for axes, title, samples in zip(panels, ("Generated", "Real"), (fake, real), strict=True):
        axes.set_title(title)
        if samples.ndim == 2:
            axes.plot(samples.T, linewidth=0.8, alpha=0.7)
            axes.set(xlabel="element", ylabel="normalised value")
        else:
            axes.imshow(sheet(samples, low, high, _COLUMNS).convert("RGB"), interpolation="nearest")
            axes.set_axis_off()
    return figure


def sheet(samples: np.ndarray, low: float, high: float, columns: int | None = None) -> Image.Image:
    """Samples side by side. Three channels are colours; of any other number, the first is shown."""
    if samples.ndim < 3:
        raise UsageError("These samples are vectors, not pictures. Write them as .npz or .mat.")
    planes = samples.reshape(len(samples), -1, *samples.shape[-2:])
    planes = planes if samples.shape[1:-2] == (3,) else planes[:, :1]
    pixels = np.rint(255 * np.clip((planes - low) / (high - low or 1), 0, 1)).astype(np.uint8)
    columns = min(columns or math.ceil(math.sqrt(len(pixels))), len(pixels))
    widths = (0, -len(pixels) % columns), (0, 0), (1, 1), (1, 1)
    framed = np.pad(pixels, widths, constant_values=128)
    grid = rearrange(framed, "(rows columns) c h w -> (rows h) (columns w) c", columns=columns)
    return Image.fromarray(grid[..., 0] if grid.shape[-1] == 1 else grid)
