"""PSNR and SSIM at their edges. A recorded case has their usual values."""

import math

import numpy as np
import pytest

from jaxtrain.errors import UsageError
from jaxtrain.systems.neosr.metrics import MetricSettings, check_size, create_metrics

IMAGE = np.random.default_rng(0).integers(0, 256, (19, 24, 3), np.uint8)


def scores(output, target, **keys):
    metrics = create_metrics(MetricSettings.parse({"psnr": keys, "ssim": keys}))
    return {name: metric(output, target) for name, metric in metrics.items()}


def test_equal_images_score_best():
    assert scores(IMAGE, IMAGE) == {"psnr": math.inf, "ssim": pytest.approx(1)}


def test_a_negative_ssim_is_reported_as_it_is():
    assert -1 < scores(255 - IMAGE, IMAGE)["ssim"] < -0.9


def test_a_grey_image_is_its_own_luma():
    black = np.zeros((19, 19, 1), np.uint8)
    assert scores(black, black + 51, test_y_channel=True)["psnr"] == 10 * math.log10(25)


def test_metrics_can_be_turned_off():
    assert scores(IMAGE, IMAGE, enabled=False) == {}


def test_the_smallest_image_that_is_accepted_has_scores():
    check_size(MetricSettings(), "a.png", len(IMAGE))
    assert np.isfinite([*scores(IMAGE // 2, IMAGE).values()]).all()
    with pytest.raises(UsageError, match=r"'a\.png' has a side of 18 pixels, and ssim needs 19"):
        check_size(MetricSettings(), "a.png", len(IMAGE) - 1)


@pytest.mark.parametrize("output", [IMAGE[1:], IMAGE / 255])
def test_other_shapes_and_types_are_refused(output):
    with pytest.raises(ValueError, match="two uint8 images of one shape"):
        scores(output, IMAGE)
