import re

import jax
import numpy as np
import pytest
import torch

from jaxtrain.backends import compiler
from jaxtrain.backends.cpu import winograd
from jaxtrain.backends.cpu.rewriting import rewritten
from jaxtrain.training.devices.flops import count_flops
from tests import tiny

RNG = np.random.default_rng(0)


def gradients(stride, groups, padding=1, dilation=1, rewrite=rewritten):
    """Of half the sum of squares, inside a loop, in PyTorch's layouts."""

    def loss(images, kernel):
        out = jax.lax.conv_general_dilated(
            images,
            kernel,
            (stride, stride),
            [(padding, padding)] * 2,
            rhs_dilation=(dilation, dilation),
            feature_group_count=groups,
        )
        return (out**2).sum() / 2

    def each(images, kernel):
        return jax.lax.map(lambda x: jax.value_and_grad(loss, (0, 1))(x, kernel), images)

    return jax.jit(rewrite(each))


def assert_equals_pytorch(ours, images, kernel, *options):
    inputs = [torch.tensor(array, requires_grad=True) for array in (images, kernel)]
    loss = torch.conv2d(*inputs, None, *options).square().sum() / 2
    expected = [loss.detach(), *torch.autograd.grad(loss, inputs)]
    for found, wanted in zip(jax.tree.leaves(ours), expected, strict=True):
        error = np.linalg.norm(found[0] - wanted.numpy()) / np.linalg.norm(wanted)
        assert error < 8 * np.finfo(images.dtype).eps


@pytest.mark.parametrize(
    ("stride", "groups", "padding", "dilation", "size"),
    [
        *(
            (*case, (7, 10))
            for case in [(1, 4, 1, 1), (2, 4, 1, 1), (3, 4, 0, 2), (1, 1, 1, 1), (2, 2, 1, 1)]
        ),
        (1, 1, 1, 1, (2, 2)),
        (2, 2, 1, 1, (2, 3)),
    ],
)
def test_equals_pytorch(stride, groups, padding, dilation, size):
    images = RNG.standard_normal((2, 4, *size), np.float32)
    kernel = RNG.standard_normal((4, 4 // groups, 3, 3), np.float32)
    ours = gradients(stride, groups, padding, dilation)(images[None], kernel)
    assert_equals_pytorch(ours, images, kernel, stride, padding, dilation, groups)


@pytest.mark.parametrize(
    ("dtype", "side", "stride", "groups", "padding", "dilation"),
    [
        *(("float32", 1, *case, 1) for case in [(1, 1, 0), (2, 1, 0), (2, 2, 1)]),
        *(("float64", 3, *case) for case in [(1, 1, 1, 1), (2, 2, 1, 1), (3, 1, 0, 2)]),
    ],
)
def test_products_in_place_of_convolutions_equal_pytorch(
    dtype, side, stride, groups, padding, dilation
):
    images = RNG.standard_normal((2, 4, 7, 10), dtype)
    kernel = RNG.standard_normal((6, 4 // groups, side, side), dtype)
    with jax.enable_x64(dtype == "float64"):
        ours = jax.device_get(gradients(stride, groups, padding, dilation)(images[None], kernel))
    assert_equals_pytorch(ours, images, kernel, stride, padding, dilation, groups)


@pytest.mark.parametrize(("size", "padding"), [((8, 8), 1), ((7, 10), 1), ((6, 5), 0), ((4, 3), 3)])
def test_winograds_form_equals_pytorch(size, padding, monkeypatch):
    monkeypatch.setattr(winograd, "_FEWEST_CHANNELS", 4)
    monkeypatch.setattr(winograd, "_FEWEST_OUTPUTS", 4)
    images = RNG.standard_normal((2, 4, *size), np.float32)
    kernel = RNG.standard_normal((6, 4, 3, 3), np.float32)
    lowered = gradients(1, 1, padding).lower(images[None], kernel)
    assert "stablehlo.convolution" not in lowered.as_text()
    assert_equals_pytorch(lowered.compile()(images[None], kernel), images, kernel, 1, padding)


def convolutions(groups, rewrite=rewritten):
    shapes = np.zeros((1, 2, 4, 6, 6), np.float32), np.zeros((4, 4 // groups, 3, 3), np.float32)
    lowered = gradients(1, groups, rewrite=rewrite).lower(*shapes)
    return [line for line in lowered.as_text().splitlines() if "stablehlo.convolution" in line]


def test_only_the_fast_kernel_is_left_and_only_in_our_programs():
    assert not convolutions(4)
    dense = convolutions(1)
    assert len(dense) == 3
    assert all("[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]" in line for line in dense)
    assert len(convolutions(4, rewrite=lambda function: function)) == 3


def test_a_map_smaller_than_its_kernel_is_not_swapped_with_it():
    shapes = np.zeros((1, 2, 4, 2, 2), np.float32), np.zeros((4, 4, 3, 3), np.float32)
    ours, plain = (
        gradients(1, 1, rewrite=rewrite).lower(*shapes).compile().as_text()
        for rewrite in (rewritten, lambda function: function)
    )
    assert "rhs_reversal" in plain
    assert "rhs_reversal" not in ours


def test_a_depthwise_kernel_is_transposed_once_and_not_for_every_pixel():
    def convolve(images, kernel):
        numbers = "NHWC", "OIHW", "NHWC"
        return jax.lax.conv_general_dilated(
            images, kernel, (1, 1), "SAME", dimension_numbers=numbers, feature_group_count=16
        )

    shapes = np.zeros((2, 6, 6, 16), np.float32), np.zeros((16, 1, 3, 3), np.float32)
    text = jax.jit(rewritten(convolve)).lower(*shapes).compile(compiler._CPU).as_text()
    (taps,) = (part for part in text.split("\n\n") if " multiply(" in part)
    assert "f32[144]" in taps
    assert "f32[16,1,3,3]" not in taps


def test_the_train_step_gets_the_rewrites_unless_they_are_turned_off():
    batch = {"image": np.zeros((16, 16, 16, 1), np.uint8), "label": np.zeros(16, np.int32)}
    tuned, plain = (
        tiny.traced(tiny.program(tiny.config(tiny.DNW, cpu_tuning=on), devices=4), batch)
        for on in (True, False)
    )
    groups = r"(?:feature|batch)_group_count = (\d+)"
    assert set(re.findall(groups, tuned.lower().as_text())) == {"1"}
    assert set(re.findall(groups, plain.lower().as_text())) > {"1"}
    assert count_flops(tuned.jaxpr.jaxpr) == count_flops(plain.jaxpr.jaxpr) > 0
