"""The MLP of a block. It is here that the families differ most."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange, reduce
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.errors import UsageError
from jaxtrain.layers.probe import Probe
from jaxtrain.layers.standard import ACTIVATIONS, dense, dropout, small_normal, unit
from jaxtrain.systems.topomoe.linear import ExpertLinear, MixedLinear, SquareLinear
from jaxtrain.systems.topomoe.options import Family, StagePlan, TopoMoEOptions

Tokens = Float[Array, "batch tokens dim"]
Maps = Float[Array, "tokens experts"]


class Mlp(nnx.Module):
    """Two layers made by `linear`. Further arguments of a call go to both."""

    def __init__(
        self, linear: Callable[..., Any], options: TopoMoEOptions, hidden: int, *, rngs: nnx.Rngs
    ) -> None:
        self.fc1 = linear(options.embed_dim, hidden, rngs=rngs)
        self.fc2 = linear(hidden, options.embed_dim, rngs=rngs)
        self.drop = dropout(options.proj_drop_rate, rngs=rngs)
        self.activation = options.act_layer

    def feed_forward(self, x: Array, *args: Array) -> Array:
        x = self.drop(ACTIVATIONS[self.activation](self.fc1(x, *args)))
        return self.drop(self.fc2(x, *args))

    def __call__(self, x: Tokens, maps: Maps | None, probe: Probe) -> Tokens:
        return self.feed_forward(x) if maps is None else self.feed_forward(x, maps)


class ExpertChoiceMlp(nnx.Module):
    """TopoMoE v2: each expert takes the positions where its map is highest."""

    def __init__(self, options: TopoMoEOptions, stage: StagePlan, *, rngs: nnx.Rngs) -> None:
        self.capacity = 2 * stage.side**2 // stage.experts
        if self.capacity < 4:
            raise UsageError(
                f"Stage {stage.number} has {stage.side**2} positions for {stage.experts} experts, "
                "but topomoev2 needs at least two positions for each expert. Lower num_experts, or "
                "use a larger grid."
            )
        linear = partial(ExpertLinear, experts=stage.experts)
        self.experts = Mlp(linear, options, stage.hidden, rngs=rngs)

    def __call__(self, x: Tokens, maps: Maps, probe: Probe) -> Tokens:
        weights, positions = jax.lax.top_k(maps.T, self.capacity)
        outputs = self.experts.feed_forward(x[:, positions]) * weights[..., None]
        return jnp.zeros(x.shape, outputs.dtype).at[:, positions].add(outputs)


class Router(nnx.Module):
    """The scaled cosine between each slot and each token."""

    def __init__(self, slots: int, dim: int, *, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(small_normal(rngs.params(), (slots, dim)))
        self.scale = nnx.Param(jnp.ones(()))

    def __call__(self, x: Tokens) -> Float[Array, "batch slots tokens"]:
        return self.scale[...] * jnp.einsum("sd,bnd->bsn", unit(self.weight[...]), unit(x))


class SoftMoE(nnx.Module):
    """Experts work on slots, which are weighted means of all tokens."""

    def __init__(self, options: TopoMoEOptions, stage: StagePlan, *, rngs: nnx.Rngs) -> None:
        self.slots_per_expert = int(stage.slots_per_token * stage.side**2) // stage.experts
        if not self.slots_per_expert:
            raise UsageError(
                f"Stage {stage.number} has fewer slots than its {stage.experts} experts. "
                "Lower num_experts or raise slots_per_token."
            )
        self.router = Router(stage.experts * self.slots_per_expert, options.embed_dim, rngs=rngs)
        linear = partial(ExpertLinear, experts=stage.experts)
        self.experts = Mlp(linear, options, stage.hidden, rngs=rngs)

    def __call__(self, x: Tokens, maps: None, probe: Probe) -> Tokens:
        logits = self.router(x)
        dispatch, combine = jax.nn.softmax(logits, axis=2), jax.nn.softmax(logits, axis=1)
        share = self.slots_per_expert
        probe.record("experts", lambda: reduce(combine, "b (e s) n -> b n e", "sum", s=share))
        slots = rearrange(dispatch @ x, "b (e s) d -> b e s d", s=share)
        outputs = rearrange(self.experts.feed_forward(slots), "b e s d -> b (e s) d")
        return jnp.einsum("bsn,bsd->bnd", combine.astype(outputs.dtype), outputs)


def create_mlp(family: Family, options: TopoMoEOptions, stage: StagePlan, rngs: nnx.Rngs) -> Any:
    if stage.hidden < 1:
        raise UsageError(
            f"The MLP of stage {stage.number} has no hidden units. Raise mlp_ratio or embed_dim."
        )
    if stage.experts == 1:
        return Mlp(dense, options, stage.hidden, rngs=rngs)
    if family == "topomoev2":
        return ExpertChoiceMlp(options, stage, rngs=rngs)
    if family == "softmoe":
        return SoftMoE(options, stage, rngs=rngs)
    linear = SquareLinear if family == "quadmoe" else MixedLinear
    return Mlp(partial(linear, experts=stage.experts), options, stage.hidden, rngs=rngs)
