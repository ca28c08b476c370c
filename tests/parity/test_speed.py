"""The benchmark's baselines must do the same work as ours, on the same device."""

import copy
from pathlib import Path

import pytest
import torch
from spandrel.architectures.SwinIR import SwinIR

import jaxtrain
from parity.references.topomoe import create_model
from parity.speed.torch_attention import use_sdpa
from parity.speed.torch_update import TorchUpdate


def topomoe():
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "num_heads": 2}
    return create_model("topomoe", depths=(2, 2), widths=(4, 3), wiring_lambd=0.5, **sizes)


def swinir():
    sizes = {"img_size": 16, "window_size": 4, "embed_dim": 12, "depths": [2], "num_heads": [2]}
    return SwinIR(**sizes, upsampler="pixelshuffledirect", upscale=2, drop_path_rate=0.0)


@pytest.mark.parametrize("create", [topomoe, swinir])
def test_sdpa_gives_the_same_loss_and_gradients(create):
    torch.manual_seed(0)
    plain, images = create(), torch.rand(2, 3, 16, 16)
    for parameter in plain.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    fused = copy.deepcopy(plain)
    pairs = list(zip(plain.parameters(), fused.parameters(), strict=True))
    use_sdpa(fused)

    def loss(model):
        result = model(images)
        output, costs = result if isinstance(result, tuple) else (result, {})
        (total := sum(costs.values(), output.square().mean())).backward()
        return total.item()

    with torch.profiler.profile() as profile:
        ours = loss(fused)
    assert any("scaled_dot_product" in event.name for event in profile.events())
    assert ours == pytest.approx(loss(plain), rel=1e-5)
    theirs, ours = (torch.cat([pair[i].grad.flatten() for pair in pairs]) for i in (0, 1))
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_pytorch_does_not_fall_back_to_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    Path("device").write_text("cuda")
    with pytest.raises(jaxtrain.UsageError, match="would not compare"):
        TorchUpdate("span", Path.cwd(), compiled=False)
