"""The TopoMoE families of Connor Lane's columnformers in PyTorch, written from their equations.

The state dict has the original's names, order, tied copies and buffers. The tests hold these
models to what the original computed.

    model = create_model("topomoe", depths=(2, 2), wiring_lambd=0.01)
    logits, wiring_costs = model(images)  # NCHW; the loss adds `sum(wiring_costs.values())`
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from einops import einsum, rearrange, reduce, repeat
from torch import Tensor, nn
from torch.nn.functional import normalize

from jaxtrain.systems.topomoe.options import Family, StagePlan, TopoMoEOptions, named_models

Costs = dict[str, Tensor]

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, approximate="tanh"),
    "leaky_relu": nn.LeakyReLU,
    "mish": nn.Mish,
    "relu": nn.ReLU,
    "silu": nn.SiLU,
}


def _normal(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(shape))


def _cosines(a: Tensor, b: Tensor) -> Tensor:
    return normalize(a, dim=-1) @ normalize(b, dim=-1).mT


def _dense(in_dim: int, out_dim: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(in_dim, out_dim, bias)
    nn.init.normal_(layer.weight, std=0.02)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class WiringCost(nn.Module):
    weight: Tensor

    def __init__(self, side: int, key_side: int, options: TopoMoEOptions) -> None:
        super().__init__()
        ticks = (torch.linspace(-n / 2, n / 2, n, dtype=torch.float64) for n in (side, key_side))
        queries, keys = (torch.cartesian_prod(t, t) for t in ticks)
        logits = -(queries[:, None] - keys).square().sum(-1) / (2 * options.wiring_sigma**2)
        self.register_buffer("weight", -logits.log_softmax(-1).float())
        self.strength = options.wiring_lambd

    def forward(self, connections: Tensor) -> Tensor:
        return self.strength * (self.weight * connections).sum(-1).mean()


class SoftPool(nn.Module):
    def __init__(self, grid: nn.Parameter, in_grid: nn.Parameter | None) -> None:
        super().__init__()
        self.grid_embed, self.in_grid_embed = grid, in_grid
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        keys = x if self.in_grid_embed is None else self.in_grid_embed
        return (self.scale * _cosines(self.grid_embed, keys)).softmax(-1)


class ExpertMaps(nn.Module):
    def __init__(self, grid: nn.Parameter, experts: int) -> None:
        super().__init__()
        self.grid_embed = grid
        self.expert_embed = _normal(experts, grid.shape[-1])
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self) -> Tensor:
        return (self.scale * _cosines(self.grid_embed, self.expert_embed)).softmax(-1)


class MixedLinear(nn.Module):
    def __init__(self, maps: ExpertMaps, in_dim: int, out_dim: int) -> None:
        super().__init__()
        experts = len(maps.expert_embed)
        self.weight = _normal(out_dim, in_dim, experts)
        self.bias = nn.Parameter(torch.zeros(out_dim, experts))
        self.maps = maps

    def forward(self, x: Tensor) -> Tensor:
        maps = self.maps()
        weight = einsum(maps, self.weight, "n e, o i e -> n o i")
        return einsum(x, weight, "b n i, n o i -> b n o") + maps @ self.bias.T


class ExpertLinear(nn.Module):
    def __init__(self, experts: int, in_dim: int, out_dim: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = _normal(experts, out_dim, in_dim)
        self.bias = nn.Parameter(torch.zeros(experts, out_dim)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = einsum(x, self.weight, "b e s i, e o i -> b e s o")
        return y if self.bias is None else y + self.bias[:, None]


class SquareLinear(ExpertLinear):
    def forward(self, x: Tensor) -> Tensor:
        squares = round(len(self.weight) ** 0.5)
        sizes = {"r": squares, "c": squares, "h": round(x.shape[1] ** 0.5) // squares}
        y = super().forward(rearrange(x, "b (r h c w) d -> b (r c) (h w) d", **sizes))
        return rearrange(y, "b (r c) (h w) d -> b (r h c w) d", **sizes)


class Mlp(nn.Sequential):
    def __init__(self, linear: Callable[..., nn.Module], options: TopoMoEOptions, hidden: int):
        super().__init__()
        self.fc1 = linear(options.embed_dim, hidden)
        self.act = _ACTIVATIONS[options.act_layer]()
        self.drop1 = nn.Dropout(options.proj_drop_rate)
        self.fc2 = linear(hidden, options.embed_dim)
        self.drop2 = nn.Dropout(options.proj_drop_rate)


class ExpertChoiceMlp(nn.Module):
    def __init__(self, maps: ExpertMaps, options: TopoMoEOptions, plan: StagePlan) -> None:
        super().__init__()
        self.maps = maps
        self.experts = Mlp(partial(ExpertLinear, plan.experts), options, plan.hidden)

    def forward(self, x: Tensor) -> Tensor:
        maps = self.maps().T
        weights, positions = maps.topk(2 * x.shape[1] // len(maps))
        outputs = self.experts(x[:, positions]) * weights[..., None]
        return outputs.new_zeros(x.shape).index_add(1, positions.flatten(), outputs.flatten(1, 2))


class Router(nn.Module):
    def __init__(self, slots: int, dim: int) -> None:
        super().__init__()
        self.weight = _normal(slots, dim)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        return self.scale * _cosines(self.weight, x)


class SoftMoE(nn.Module):
    def __init__(self, options: TopoMoEOptions, plan: StagePlan) -> None:
        super().__init__()
        self.share = int(plan.slots_per_token * plan.side**2) // plan.experts
        self.router = Router(plan.experts * self.share, options.embed_dim)
        self.experts = Mlp(partial(ExpertLinear, plan.experts), options, plan.hidden)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.router(x)
        slots = (logits.softmax(2) @ x).unflatten(1, (-1, self.share))
        return logits.softmax(1).mT @ self.experts(slots).flatten(1, 2)


class Attention(nn.Module):
    def __init__(self, options: TopoMoEOptions, squares: int) -> None:
        super().__init__()
        dim, biases = options.embed_dim, (options.qkv_bias * 3)[:3]
        self.q = (partial(SquareLinear, squares) if squares > 1 else _dense)(dim, dim, biases[0])
        self.k, self.v = _dense(dim, dim, biases[1]), _dense(dim, dim, biases[2])
        self.attn_drop = nn.Dropout(options.attn_drop_rate)
        self.proj = _dense(dim, dim)
        self.proj_drop = nn.Dropout(options.proj_drop_rate)
        self.heads = options.num_heads

    def forward(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        split = partial(rearrange, pattern="b n (h d) -> b h n d", h=self.heads)
        q, k, v = split(self.q(x)), split(self.k(context)), split(self.v(context))
        weights = self.attn_drop((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1))
        return self.proj_drop(self.proj(rearrange(weights @ v, "b h n d -> b n (h d)"))), weights


class Block(nn.Module):
    def __init__(
        self, family: Family, options: TopoMoEOptions, plan: StagePlan, maps: ExpertMaps | None
    ) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(options.embed_dim)
        self.attn = Attention(options, plan.experts if family == "quadmoe" else 1)
        self.norm2 = nn.LayerNorm(options.embed_dim)
        self.mlp: nn.Module
        if plan.experts == 1:
            self.mlp = Mlp(_dense, options, plan.hidden)
        elif family == "softmoe":
            self.mlp = SoftMoE(options, plan)
        elif maps is None:
            self.mlp = Mlp(partial(SquareLinear, plan.experts), options, plan.hidden)
        elif family == "topomoev2":
            self.mlp = ExpertChoiceMlp(maps, options, plan)
        else:
            self.mlp = Mlp(partial(MixedLinear, maps), options, plan.hidden)

    def forward(self, x: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor]:
        queries = self.norm1(x)
        mixed, weights = self.attn(queries, queries if context is None else self.norm1(context))
        x = x + mixed
        return x + self.mlp(self.norm2(x)), weights


class Stage(nn.Module):
    def __init__(
        self, family: Family, options: TopoMoEOptions, plan: StagePlan, in_grid: nn.Parameter
    ) -> None:
        super().__init__()
        self.grid_embed, self.pool, self.maps = None, None, None
        if topographic := family in ("topomoe", "topomoev2"):
            self.grid_embed = _normal(plan.side**2, options.embed_dim) if plan.pooled else in_grid
            if plan.pooled:
                self.pool = SoftPool(self.grid_embed, in_grid if options.static_pool else None)
            if plan.experts > 1:
                self.maps = ExpertMaps(self.grid_embed, plan.experts)
        self.blocks = nn.ModuleList(
            Block(family, options, plan, self.maps) for _ in range(plan.depth)
        )
        wired, cost = topographic and options.wiring_lambd > 0, partial(WiringCost, plan.side)
        self.in_wiring_cost = cost(plan.in_side, options) if wired and plan.number else None
        self.wiring_cost = cost(plan.side, options) if wired else None
        self.in_squares = 2 ** (plan.number - 1) if family == "quadmoe" and plan.number else 0

    def forward(self, x: Tensor) -> tuple[Tensor, Costs]:
        costs, context = {}, None
        if self.pool is not None:
            weights = self.pool(x)
            x, context = weights @ x, x
            if self.in_wiring_cost is not None:
                costs["pool.wiring_cost"] = self.in_wiring_cost(weights)
        elif squares := self.in_squares:
            half = round(x.shape[1] ** 0.5) // squares // 2
            sizes = {"r": squares, "c": squares, "h": half, "i": 2, "j": 2}
            halved = reduce(x, "b (r h i c w j) d -> b r h c w d", "mean", **sizes)
            x, context = repeat(halved, "b r h c w d -> b (r i h c j w) d", **sizes), x
        for index, block in enumerate(self.blocks):
            x, weights = block(x, None if index else context)
            if (cost := self.wiring_cost if index else self.in_wiring_cost) is not None:
                costs[f"blocks.{index}.attn.wiring_cost"] = cost(weights)
        return x, costs


class TopoMoE(nn.Module):
    def __init__(self, family: Family, options: TopoMoEOptions) -> None:
        super().__init__()
        dim, patch = options.embed_dim, options.patch_size
        self.pos_embed = grid = _normal(*[1] * (family == "quadmoe"), options.side**2, dim)
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(options.in_chans, dim, patch, patch)})
        self.stages = nn.ModuleList()
        for plan in options.stages(family):
            self.stages.append(stage := Stage(family, options, plan, grid))
            grid = grid if stage.grid_embed is None else stage.grid_embed
        self.norm = nn.LayerNorm(dim)
        self.head_drop = nn.Dropout(options.drop_rate)
        self.head = _dense(dim, options.num_classes) if options.num_classes else nn.Identity()
        self.average_tokens = options.global_pool == "avg"

    def forward(self, images: Tensor) -> tuple[Tensor, Costs]:
        x = self.patch_embed["proj"](images).flatten(2).mT + self.pos_embed
        costs: Costs = {}
        for index, stage in enumerate(self.stages):
            x, found = stage(x)
            costs |= {f"stages.{index}.{name}": cost for name, cost in found.items()}
        x = self.norm(x)
        return self.head(self.head_drop(x.mean(1) if self.average_tokens else x)), costs


def create_model(name: str, **options: Any) -> TopoMoE:
    """The counterpart of `jaxtrain.create_model`."""
    family, preset = {known: (f, p) for known, f, p in named_models()}[name]
    return TopoMoE(family, TopoMoEOptions.parse(preset | options))


def create_optimizer(
    model: nn.Module,
    lr: float = 6e-4,
    weight_decay: float = 0.05,
    betas: tuple[float, float] = (0.9, 0.95),
) -> torch.optim.AdamW:
    """The original's AdamW: group 0 holds the parameters that decay, and group 1 the rest."""
    decayed: list[Tensor] = []
    rest: list[Tensor] = []
    for name, parameter in model.named_parameters():
        exempt = parameter.ndim <= 1 or name.endswith((".bias", "embed", "token", "router.weight"))
        (rest if exempt else decayed).append(parameter)
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": rest, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=lr, betas=betas, weight_decay=weight_decay)
