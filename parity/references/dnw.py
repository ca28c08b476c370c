"""The DNW models in plain PyTorch, written from their description.

They share no step with the JAX models: edges are chosen by sorting, nodes are updated in place,
and the solver is an unbounded loop.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from jaxtrain.systems.dnw.models import options as schemas


def _least(values: Tensor, count: int) -> Tensor:
    """Marks the `count` least magnitudes of each row."""
    order = values.detach().abs().argsort(dim=-1, stable=True)
    return torch.zeros_like(values, dtype=torch.bool).scatter(-1, order[..., :count], True)


class Graph(nn.Module):
    mask: Tensor

    def __init__(
        self, sources: int, targets: int, options: Any, rate: float, layered: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self.kind, self.rate = options.graph, rate
        self.rho = rate if options.rho == "gamma" else options.rho
        self.weight = nn.Conv2d(sources, targets, 1, bias=False).weight
        scores = torch.rand_like(self.weight) if self.kind == "random" else self.weight.detach()
        if self.kind == "random" and layered and options.setting == "static":
            inputs, group = layered
            for index, start in enumerate(range(inputs, sources, group), start=1):
                scores[: index * group, start : start + group] = 0
        if self.kind in ("random", "fine_tune"):
            self.register_buffer("mask", (~self._weak(scores) & (scores != 0)).float())
        elif self.kind == "dnw_no_update":
            self.register_buffer("mask", torch.ones_like(scores))

    def _weak(self, values: Tensor) -> Tensor:
        return _least(values.flatten(), int(self.rate * values.numel())).view_as(values)

    def edges(self) -> Tensor:
        weight = self.weight * self.mask if hasattr(self, "mask") else self.weight
        if self.kind == "dnw":
            return weight - (weight * self._weak(weight)).detach()
        if self.kind == "dnw_no_update":
            return weight * ~self._weak(weight)
        if self.kind not in ("td", "reg_td"):
            return weight
        by_row = _least(weight.flatten(1), int(self.rate * weight.shape[1])).view_as(weight)
        dropped = self._weak(weight) if self.kind == "td" else by_row
        if self.training:
            dropped &= torch.rand_like(weight) < self.rho
        return weight.abs() * ~dropped


def _depthwise(nodes: int, stride: int = 1, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(nodes, nodes, 3, stride, 1, groups=nodes, bias=bias)


def _some_filters(conv: nn.Conv2d, x: Tensor, start: int) -> Tensor:
    nodes = x.shape[1]
    return functional.conv2d(x, conv.weight[start : start + nodes], padding=1, groups=nodes)


def _add_from(x: Tensor, first: int, received: Tensor) -> Tensor:
    x = x.clone()
    x[:, first:] += received
    return x


class _Tiny(nn.Module):
    zeros: Tensor
    fc: nn.Linear

    def __init__(self, options: Any) -> None:
        super().__init__()
        inputs, half = options.downsample_dim, options.downsample_dim // 2
        side, self.options = options.img_size // 4, options
        self.register_buffer("zeros", torch.zeros(1, options.dim - inputs, side, side))
        self.downsample = nn.Sequential(
            nn.Conv2d(options.in_chans, half, 3, 2, 1),
            nn.BatchNorm2d(half),
            nn.ReLU(),
            _depthwise(half, 2, bias=True),
            nn.Conv2d(half, inputs, 1),
            nn.BatchNorm2d(inputs),
        )

    def evolve(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        x = torch.cat([self.downsample(images), self.zeros.expand(len(images), -1, -1, -1)], 1)
        near = slice(x.shape[2] // 2 - 2, x.shape[2] // 2)
        return self.fc(self.evolve(x)[:, -self.options.feature_dim :, near, near].mean((2, 3)))


def _add_core(module: nn.Module, options: Any) -> None:
    layered = options.downsample_dim, options.feature_dim
    module.conv = _depthwise(options.dim)
    module.graph = Graph(options.dim, options.dim, options, options.prune_rate, layered)


def _fire(core: Any, x: Tensor) -> Tensor:
    return core.norm(functional.conv2d(core.conv(x.relu()), core.graph.edges()))


class Static(_Tiny):
    conv: nn.Conv2d
    graph: Graph

    def __init__(self, options: schemas.StaticOptions) -> None:
        super().__init__(options)
        _add_core(self, options)
        self.fc = nn.Linear(options.feature_dim, options.num_classes)
        groups = pairwise(options.boundaries)
        self.norm = nn.ModuleList(nn.InstanceNorm2d(b - a, affine=True) for a, b in groups)

    def evolve(self, x: Tensor) -> Tensor:
        edges, options = self.graph.edges(), self.options
        for index in range(options.layers):
            start, stop = options.boundaries[index : index + 2]
            first = min(stop, options.dim - options.feature_dim)
            fired = _some_filters(self.conv, self.norm[index](x[:, start:stop]).relu(), start)
            x = _add_from(x, first, functional.conv2d(fired, edges[first:, start:stop]))
        return x


class DiscreteTime(_Tiny):
    def __init__(self, options: schemas.DiscreteTimeOptions) -> None:
        super().__init__(options)
        _add_core(self, options)
        self.norm = nn.InstanceNorm2d(options.dim, affine=True)
        self.fc = nn.Linear(options.feature_dim, options.num_classes)

    def evolve(self, x: Tensor) -> Tensor:
        for _ in range(self.options.layers):
            x = _fire(self, x)
        return x


class ContinuousTime(_Tiny):
    def __init__(self, options: schemas.ContinuousTimeOptions) -> None:
        super().__init__(options)
        self.fc = nn.Linear(options.feature_dim, options.num_classes)
        self.odesolve = nn.ModuleDict({"odefunc": nn.Module()})
        _add_core(self.odesolve["odefunc"], options)
        self.odesolve["odefunc"].norm = nn.InstanceNorm2d(options.dim, affine=True)

    def evolve(self, x: Tensor) -> Tensor:
        core = self.odesolve["odefunc"]
        return _solve(lambda y: _fire(core, y).to(y.dtype), x, self.options.freeze_step_sizes)


_TABLEAU = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_FOURTH_ORDER = (1951 / 21600, 0, 22642 / 50085, 451 / 720, -12231 / 42400, 649 / 6300, 1 / 60)
_HALFWAY = (
    6025192743 / 30085553152,
    0,
    51252292925 / 65400821598,
    -2691868925 / 45128329728,
    187940372067 / 1594534317056,
    -1776094331 / 19743644256,
    11237099 / 235043384,
)


def _solve(field: Callable[[Tensor], Tensor], x: Tensor, frozen: bool) -> Tensor:
    """Dormand–Prince with a rectified state. It leaves out the guards against a zero field."""

    def size(values: Tensor, scale: Tensor) -> Tensor:
        rms = (values / (1e-3 * (1 + scale))).square().mean().sqrt()
        return rms.detach() if frozen else rms

    def mix(weights: Sequence[float], slopes: Sequence[Tensor]) -> Any:
        return sum(weight * slope for weight, slope in zip(weights, slopes, strict=True))

    y = x.relu()
    first = field(y)
    trial = 0.01 * size(y, y) / size(first, y)
    bend = size(field(y + trial * first) - first, y) / trial
    h = torch.minimum(100 * trial, (0.01 / torch.maximum(size(first, y), bend)) ** 0.2)
    t = torch.zeros_like(h)
    while h.isfinite():
        slopes = [first]
        for row in _TABLEAU:
            end = y + h * mix(row, slopes)
            slopes.append(field(end))
        weights = [a - b for a, b in zip((*_TABLEAU[-1], 0), _FOURTH_ORDER, strict=True)]
        error = size(h * mix(weights, slopes), torch.maximum(y, end := end.relu()))
        if error <= 1 and t + h >= 1:
            middle, k0, k1 = y + h * mix(_HALFWAY, slopes) / 2, h * first, h * slopes[-1]
            powers = (
                y,
                k0,
                k1 - 4 * k0 - 11 * y - 5 * end + 16 * middle,
                5 * k0 - 3 * k1 + 18 * y + 14 * end - 32 * middle,
                2 * (k1 - k0) - 8 * (y + end) + 16 * middle,
            )
            return mix([((1 - t) / h) ** n for n in range(5)], powers)  # type: ignore[misc]
        if error <= 1:
            t, y, first = t + h, end, slopes[-1]
        h = h * (0.9 * error**-0.2).clamp(1 if error < 1 else 0.2, 10)
    return y * torch.nan


class _Separable(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _depthwise(inputs, stride), nn.BatchNorm2d(inputs)
        self.conv2, self.bn2 = nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()


class MobileNet(nn.Module):
    def __init__(self, options: schemas.MobileNetOptions) -> None:
        super().__init__()
        full = (32, 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024)
        widths = [int(width * options.width_mult) for width in full]
        self.conv1 = nn.Conv2d(options.in_chans, widths[0], 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(widths[0])
        blocks = enumerate(pairwise(widths))
        self.layers = nn.Sequential(
            *(_Separable(a, b, 2 if index in (1, 3, 5, 11) else 1) for index, (a, b) in blocks)
        )
        self.linear = nn.Linear(widths[-1], options.num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.linear(self.layers(self.bn1(self.conv1(images)).relu()).mean((2, 3)))


class _GraphBlock(nn.Module):
    def __init__(self, widths: Sequence[int], stride: int, options: Any) -> None:
        super().__init__()
        self.widths, sources, targets = widths, sum(widths[:-1]), sum(widths[1:])
        budget = (1 - options.prune_rate) ** 2 * sum(a * b for a, b in pairwise(widths))
        self.downsample = nn.Sequential(_depthwise(widths[0], stride))
        if len(widths) > 2:
            self.conv = _depthwise(sum(widths[1:-1]))
        self.norm = nn.ModuleList(nn.BatchNorm2d(width) for width in widths[:-1])
        rate = 1 - budget / (sources * targets)
        self.graph = Graph(sources, targets, options, rate, (widths[0], widths[-1]))

    def forward(self, x: Tensor) -> Tensor:
        edges, inputs = self.graph.edges(), self.widths[0]
        z = functional.conv2d(self.downsample(self.norm[0](x).relu()), edges[:, :inputs])
        for index, (start, stop) in enumerate(pairwise(accumulate(self.widths[1:-1], initial=0))):
            fired = _some_filters(self.conv, self.norm[index + 1](z[:, start:stop]).relu(), start)
            weights = edges[stop:, inputs + start : inputs + stop]
            z = _add_from(z, stop, functional.conv2d(fired, weights))
        return z[:, -self.widths[-1] :]


class _GraphClassifier(nn.Module):
    def __init__(self, inputs: int, options: Any) -> None:
        super().__init__()
        self.graph = Graph(inputs, options.num_classes, options, options.prune_rate)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.graph.edges().flatten(1).T


class MobileNetLike(nn.Module):
    def __init__(self, options: schemas.MobileNetLikeOptions) -> None:
        super().__init__()
        inputs, outputs = options.widths[0][0], options.widths[-1][-1]
        stride = 2 if options.img_size > 64 else 1
        self.conv1 = nn.Conv2d(options.in_chans, inputs, 3, stride, 1, bias=False)
        blocks = enumerate(options.widths)
        self.layers = nn.Sequential(*(_GraphBlock(w, 2 if i else 1, options) for i, w in blocks))
        self.linear = (
            _GraphClassifier(outputs, options)
            if options.small
            else nn.Linear(outputs, options.num_classes)
        )
        self.bn = nn.BatchNorm2d(outputs)

    def forward(self, images: Tensor) -> Tensor:
        return self.linear(self.bn(self.layers(self.conv1(images))).relu().mean((2, 3)))


_MODELS: dict[type, Callable[[Any], nn.Module]] = {
    schemas.StaticOptions: Static,
    schemas.DiscreteTimeOptions: DiscreteTime,
    schemas.ContinuousTimeOptions: ContinuousTime,
    schemas.MobileNetOptions: MobileNet,
    schemas.MobileNetLikeOptions: MobileNetLike,
}


def create_model(options: schemas.ImageOptions) -> nn.Module:
    """Initialised as PyTorch 1.0 would."""
    model = _MODELS[type(options)](options)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.InstanceNorm2d):
            nn.init.uniform_(layer.weight)
    return model
