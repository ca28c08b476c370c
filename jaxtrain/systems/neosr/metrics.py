"""PSNR, SSIM and DISTS of one pair of 8-bit images, by the conventions of neosr and BasicSR.

SSIM is from Wang, Bovik, Sheikh and Simoncelli (2004).
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from jaxtyping import UInt8
from scipy import ndimage

from jaxtrain.errors import UsageError
from jaxtrain.schema import Count, Operational, Options
from jaxtrain.systems.neosr.losses.colour import BT601_LUMA
from jaxtrain.systems.neosr.losses.filtering import gaussian
from jaxtrain.systems.neosr.losses.settings import ALPHA_BETA, VGG16
from jaxtrain.systems.neosr.losses.tiled_dists import Levels, TiledDists

Image = UInt8[np.ndarray, "height width channels"]
Metric = Callable[[Image, Image], float]

_SSIM_WINDOW = gaussian(11, 1.5)


class ScoreSettings(Options):
    enabled: Operational[bool] = True
    """Whether validation computes this metric."""
    crop_border: Operational[Count] = 4
    """The number of pixels that are cropped from each edge of both images before this metric is
    computed."""
    test_y_channel: Operational[bool] = False
    """Whether this metric compares only the Y (luma) channel of YCbCr, as most papers do, instead
    of the three RGB channels."""


class DistsScoreSettings(ScoreSettings):
    enabled: Operational[bool] = False
    """Whether validation computes DISTS, a perceptual distance for which lower is better."""
    crop_border: Operational[Count] = 0
    """The number of pixels that are cropped from each edge of both images before DISTS is
    computed."""
    pretrained: Operational[str] = VGG16
    """The weights of the VGG16 network that the DISTS metric uses, as a file or
    `hf://OWNER/NAME`."""
    alpha_beta: Operational[str] = ALPHA_BETA
    """The learned channel weights `alpha` and `beta` of the DISTS metric, as a file or
    `hf://OWNER/NAME/FILE`."""


class MetricSettings(Options):
    psnr: ScoreSettings = ScoreSettings()
    ssim: ScoreSettings = ScoreSettings()
    dists: DistsScoreSettings = DistsScoreSettings()


def create_metrics(settings: MetricSettings) -> dict[str, Metric]:
    """A function of (output, target) for each metric that is on. DISTS's weights load now."""
    metrics: dict[str, Metric] = {}
    if settings.psnr.enabled:
        metrics["psnr"] = partial(_score, "psnr", _psnr, settings.psnr)
    if settings.ssim.enabled:
        metrics["ssim"] = partial(_score, "ssim", _ssim, settings.ssim)
    if settings.dists.enabled:
        dists = TiledDists(settings.dists.pretrained, settings.dists.alpha_beta)
        metrics["dists"] = partial(_score, "dists", dists, settings.dists)
    return metrics


def check_size(settings: MetricSettings, file: str, side: int) -> None:
    """Refuse a target whose shorter side leaves a metric nothing to compare."""
    for name, own in settings:
        least = 2 * own.crop_border + (len(_SSIM_WINDOW) if name == "ssim" else 1)
        if own.enabled and side < least:
            raise UsageError(
                f"'{file}' has a side of {side} pixels, and {name} needs {least} or more. Remove "
                f"the image, lower 'metrics.{name}.crop_border', or turn 'metrics.{name}.enabled' "
                "off."
            )


def _score(
    name: str,
    compare: Callable[[Levels, Levels], float],
    settings: ScoreSettings,
    output: np.ndarray,
    target: np.ndarray,
) -> float:
    if output.shape != target.shape or not output.dtype == target.dtype == np.uint8:
        raise ValueError(
            f"{name} takes two uint8 images of one shape, not {output.dtype} {output.shape} and "
            f"{target.dtype} {target.shape}."
        )
    (height, width, _), border = target.shape, settings.crop_border

    def levels(image: Image) -> Levels:
        image = image[border : height - border, border : width - border]
        if settings.test_y_channel and image.shape[-1] == 3:
            return (16 + image @ BT601_LUMA / 255).astype(np.float32)[..., None]
        return image.astype(np.float32)

    return compare(levels(output), levels(target))


def _psnr(output: Levels, target: Levels) -> float:
    error = np.mean(np.square(output - target), dtype=np.float64)
    return 10 * math.log10(255**2 / error) if error else math.inf


def _ssim(output: Levels, target: Levels) -> float:
    c1, c2, reach = (0.01 * 255) ** 2, (0.03 * 255) ** 2, len(_SSIM_WINDOW) // 2

    def local_mean(plane: np.ndarray) -> np.ndarray:
        plane = ndimage.correlate1d(plane, _SSIM_WINDOW, axis=0)[reach:-reach]
        return ndimage.correlate1d(plane, _SSIM_WINDOW, axis=1)[:, reach:-reach]

    scores = []
    for channel in range(target.shape[-1]):
        x, y = (image[..., channel].astype(np.float64) for image in (output, target))
        mean_x, mean_y = local_mean(x), local_mean(y)
        squares, cross = mean_x**2 + mean_y**2, mean_x * mean_y
        variances, covariance = local_mean(x * x + y * y) - squares, local_mean(x * y) - cross
        similarity = (2 * cross + c1) / (squares + c1) * (2 * covariance + c2) / (variances + c2)
        scores.append(similarity.mean())
    return float(np.mean(scores))
