from functools import partial

import jax
import numpy as np
import pytest
import torch

from jaxtrain.errors import UsageError
from jaxtrain.systems.neosr.mixing import MixSettings, draw_entries, mix

# Flat images, whose inputs are 0.1 brighter than their targets, show where a pixel came from.
GT = np.broadcast_to(np.float32([0.1, 0.3, 0.5, 0.7])[:, None, None, None], (4, 24, 24, 1))
LQ = GT[:, ::2, ::2] + np.float32(0.1)


def mixed(lq, gt, **settings):
    run = jax.jit(partial(mix, settings=MixSettings(**settings)))
    return [jax.device_get(run(lq, gt, jax.random.key(seed))) for seed in range(24)]


def shrunk(images):
    tensor = torch.tensor(images).movedim(-1, 1)
    return torch.nn.functional.interpolate(tensor, 12, mode="bicubic").movedim(1, -1).numpy()


@pytest.mark.parametrize("name", ["mixup", "cutmix", "resizemix"])
def test_inputs_are_mixed_with_inputs_as_targets_with_targets(name):
    results = mixed(LQ, GT, augmentation=name)
    assert any(not np.allclose(gt, GT) for _, gt in results)
    for lq, gt in results:
        np.testing.assert_allclose(lq, shrunk(gt) + 0.1, atol=1e-5)


def test_resizemix_fills_a_box_with_a_whole_image():
    gt = np.random.default_rng(0).random((1, 24, 24, 1), np.float32).repeat(4, 0)
    for _, result in mixed(LQ, gt, augmentation="resizemix")[:4]:
        rows, columns = (slice(a.min(), a.max() + 1) for a in np.nonzero(result != gt)[1:3])
        box = result[0, rows, columns, 0]
        whole = torch.tensor(gt[:1]).movedim(-1, 1)
        expected = torch.nn.functional.interpolate(whole, box.shape, mode="bicubic").clamp(0, 1)
        np.testing.assert_allclose(box, expected[0, 0], atol=1e-5)


def test_none_changes_nothing_and_cutblur_only_the_input():
    lq = np.random.default_rng(0).uniform(0.8, 1, LQ.shape).astype(np.float32)
    results = mixed(lq, GT, augmentation=("none", "cutblur", "mixup"), aug_prob=(1, 1, 0))
    assert all(np.array_equal(gt, GT) for _, gt in results)
    changed = [result for result, _ in results if not np.array_equal(result, lq)]
    assert 0 < len(changed) < len(results)
    assert any(np.isclose(result[0], 0.1).any() for result in changed)


def test_entries_are_drawn_by_their_weights():
    draw = jax.vmap(partial(draw_entries, weights={"a": 6, "b": 2, "c": 1, "d": 1}))
    drawn = np.array([*jax.jit(draw)(jax.random.split(jax.random.key(0), 8000)).values()])
    counts = drawn.sum(axis=0)
    np.testing.assert_allclose(np.bincount(counts) / 8000, [0, 0.7, 0.15, 0.15], atol=0.02)
    np.testing.assert_allclose(drawn[:, counts == 1].mean(1), [0.6, 0.2, 0.1, 0.1], atol=0.02)
    assert drawn[0, counts == 2].mean() > 0.85


def test_bad_settings():
    with pytest.raises(UsageError, match="2 weights for the 1 entries"):
        MixSettings.parse({"augmentation": "mixup", "aug_prob": (1, 1)})
    with pytest.raises(UsageError, match="has only one"):
        mix(LQ[:1], GT[:1], jax.random.key(0), MixSettings(augmentation="mixup"))
