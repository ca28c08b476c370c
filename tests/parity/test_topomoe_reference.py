"""Our PyTorch reference is held to the original's recorded numbers, as the JAX models are."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from parity.recorded import Case
from parity.references.topomoe import create_model, create_optimizer
from parity.report import relative_error
from tests.tiny import RECORDED

CASES = sorted(set(RECORDED.glob("topomoe/*.npz")) - {RECORDED / "topomoe/trajectory.npz"})


def tensors(case, group):
    return {name: torch.tensor(array) for name, array in case.tensors(group).items()}


def loss_of(model, images, labels):
    logits, costs = model(images)
    return cross_entropy(logits, labels) + sum(costs.values()), logits, costs


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_one_pass_matches_the_original(path):
    case = Case(path)
    model = create_model(case.meta["model"], **case.meta["options"]).eval()
    weights, inputs = tensors(case, "state_dict"), tensors(case, "inputs")
    assert list(model.state_dict()) == list(weights)
    for name, derived in model.named_buffers():
        assert relative_error(derived, weights[name]) < 1e-6
    model.load_state_dict(weights)

    loss, logits, costs = loss_of(model, inputs["image"], inputs["label"])
    loss.backward()
    ours = {"logits": logits, "loss": loss} | {f"losses.{k}": v for k, v in costs.items()}
    checks = case.check_outputs({name: value.detach() for name, value in ours.items()})
    checks = [c for c in checks if not c.name.endswith(("attn_entropy", "maps"))]
    checks.append(case.check_gradients({name: p.grad for name, p in model.named_parameters()}))
    assert [check for check in checks if not check.passed] == []

    names = {parameter: name for name, parameter in model.named_parameters()}
    decayed = create_optimizer(model).param_groups[0]["params"]
    assert {names[parameter] for parameter in decayed} == set(case.meta["decayed"])


def test_twenty_updates_match_the_original():
    case = Case(RECORDED / "topomoe/trajectory.npz")
    model, inputs = create_model("topomoe", **case.meta["options"]), tensors(case, "inputs")
    model.load_state_dict(tensors(case, "state_dict"))
    optimizer, losses = create_optimizer(model, weight_decay=0.5), []
    for rate, *batch in zip(case.expected["lr"], inputs["image"], inputs["label"], strict=True):
        for group in optimizer.param_groups:
            group["lr"] = float(rate)
        optimizer.zero_grad()
        loss, *_ = loss_of(model, *batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    assert relative_error(losses, case.expected["loss"]) < 1e-5
