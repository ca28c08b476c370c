"""What makes converted models quick: fused attention, `remat`, and remembered graphs."""

import threading

import jax
import numpy as np
import pytest
import timm
import torch
from flax import nnx
from timm.models.swin_transformer import SwinTransformerBlock
from torch import nn

import jaxtrain
from jaxtrain.interop.graphs import phases
from jaxtrain.interop.graphs.blocks import split_into_blocks
from jaxtrain.interop.graphs.operators import attention
from jaxtrain.interop.graphs.proving import remembering


class Attending(nn.Module):
    """`function` gets the logits, and returns the weights."""

    def __init__(self, function):
        super().__init__()
        self.function, self.qkv = function, nn.Linear(4, 12)
        self.bias = nn.Parameter(torch.randn(2, 5, 5))

    def forward(self, x):
        q, k, v = self.qkv(x).view(len(x), 5, 3, 2, 2).permute(2, 0, 3, 1, 4)
        return (self.function(self, q @ k.transpose(-2, -1)) @ v).flatten(1)


@pytest.fixture
def fused(monkeypatch):
    """For each call of `attend`, the number of its projections and the extras that it got."""
    calls, attend = set(), attention.attend

    def watch(projections, **options):
        calls.add((len(projections), *(n for n in ("bias", "mask") if options[n] is not None)))
        return attend(projections, **options)

    monkeypatch.setattr(attention, "attend", watch)
    return calls


def reread(_, logits):
    return logits.softmax(-1) + logits.mean(-1, True)


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (lambda _, logits: (logits / 3).softmax(3), {(1,)}),
        (lambda net, logits: ((0.5 * logits + net.bias) * 3).softmax(-1), {(1, "bias")}),
        (lambda _, logits: logits.softmax(-2), set()),
        (lambda net, logits: (logits + net.bias * logits.detach()).softmax(-1), set()),
        (lambda _, logits: logits.view(-1, 2, 25).softmax(-1).view(-1, 2, 5, 5), set()),
        (reread, set()),
    ],
)
@pytest.mark.slow
def test_written_attention_is_fused_only_where_that_is_the_same(function, calls, fused):
    """The conversion's own proof compares the fused form with PyTorch."""
    jaxtrain.from_torch(Attending(function), torch.zeros(2, 5, 4))
    assert fused == calls


@pytest.mark.parametrize("by_function", [False, True])
@pytest.mark.slow
def test_swins_windows_keep_their_masks(by_function, fused):
    block = SwinTransformerBlock(8, (4, 6), num_heads=2, window_size=2, shift_size=1)
    block.attn.fused_attn = by_function
    jaxtrain.from_torch(block, torch.zeros(2, 4, 6, 8))
    assert fused == {(1, "bias", "mask")}


@pytest.mark.slow
def test_remat_keeps_the_gradients_and_the_statistics_in_less_memory():
    torch.manual_seed(0)
    module = timm.create_model(
        "test_resnet", num_classes=3, drop_path_rate=0.3, layers=(2, 2, 1, 1)
    )
    model = jaxtrain.from_torch(module, torch.zeros(4, 3, 32, 32))
    blocks = {name for name, _ in split_into_blocks(model.conversion.graphs[0].nodes)}
    assert {"layer1.0", "layer1.1", "layer4.0"} < blocks and "layer1" not in blocks
    images, found = np.random.default_rng(0).normal(size=(4, 32, 32, 3)).astype("f4"), []
    for remat in (False, True):
        model.remat = remat
        graph, params, rest = nnx.split(model, nnx.Param, ...)

        def loss(params, graph=graph, rest=rest):
            twin = nnx.merge(graph, params, rest, copy=True)
            return (twin(images) ** 2).sum(), nnx.state(twin, nnx.BatchStat)

        kept = jax.eval_shape(lambda params, f=loss: jax.vjp(f, params, has_aux=True)[1], params)
        results = jax.tree.leaves(jax.jit(jax.grad(loss, has_aux=True))(params))
        found.append((sum(a.size for a in jax.tree.leaves(kept)), results))
    (whole, expected), (small, results) = found
    assert small < 0.6 * whole  # The weights and the stem are kept either way.
    for ours, theirs in zip(results, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


class Changeable(nn.Module):
    def __init__(self, slope=0.1, late=1.0, act=nn.LeakyReLU):
        super().__init__()
        self.linear, self.act, self.late = nn.Linear(3, 2), act(slope), late

    def forward(self, x):
        return self.act(self.linear(x)) * (self.late if self.training and len(x) > 5 else 1.0)


def with_a_hook():
    module = Changeable()
    module.linear.register_forward_hook(lambda _, __, y: y.detach() + y)
    return module


@pytest.mark.parametrize(
    ("second", "is_converted"),
    [
        (Changeable, False),
        (lambda: Changeable(slope=0.2), True),
        (lambda: Changeable(late=2.0), True),
        (lambda: Changeable(act=nn.ELU), True),
        (with_a_hook, True),
    ],
)
@pytest.mark.slow
def test_a_graph_is_remembered_only_for_an_unchanged_module(second, is_converted, monkeypatch):
    jaxtrain.from_torch(Changeable(), x := torch.randn(8, 3))
    traces, trace = [], phases.trace
    monkeypatch.setattr(phases, "trace", lambda *all: traces.append(1) or trace(*all))
    model = jaxtrain.from_torch(module := second(), x)
    assert bool(traces) == is_converted
    np.testing.assert_allclose(model(x.numpy()), module(x).detach(), atol=1e-6)


def test_a_damaged_file_in_the_cache_costs_only_a_conversion(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    jaxtrain.from_torch(module := nn.Linear(3, 2), x := torch.randn(2, 3))
    cut, emptied = tmp_path.glob("jaxtrain/graphs/*")
    cut.write_bytes(cut.read_bytes()[:100])
    emptied.write_bytes(b"")
    model = jaxtrain.from_torch(module, x)
    np.testing.assert_allclose(model(x.numpy()), module(x).detach(), atol=1e-6)


def test_the_thread_that_exports_stays_alive(monkeypatch):
    """Torch 2.11 crashes in a later export if it has ended."""
    threads, export = [], torch.export.export

    def noting(*arguments, **options):
        threads.append(threading.current_thread())
        return export(*arguments, **options)

    monkeypatch.setattr(torch.export, "export", noting)
    monkeypatch.setattr(remembering, "recall", lambda place: None)
    jaxtrain.from_torch(nn.Linear(3, 2), torch.randn(2, 3))
    assert threads and all(thread.is_alive() for thread in threads)
