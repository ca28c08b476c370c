"""The three small classifiers: a stem, one graph, and a linear layer on its last nodes."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import ClassVar

import jax
import jax.numpy as jnp
from einops import rearrange, repeat
from flax import nnx
from jaxtyping import Array, Bool, Float

from jaxtrain.errors import UsageError
from jaxtrain.interop.mapping import TorchNames
from jaxtrain.layers.faults import fail_if
from jaxtrain.layers.probe import NO_PROBE, Probe
from jaxtrain.layers.standard import check_images, conv, linear
from jaxtrain.systems.dnw.models.cost import Adjacencies, Cost, live_sources, total
from jaxtrain.systems.dnw.models.graph import Edges, Graph, Stage, send
from jaxtrain.systems.dnw.models.nodes import Filters, Maps, batch_norm, instance_norm
from jaxtrain.systems.dnw.models.options import (
    ContinuousTimeOptions,
    DiscreteTimeOptions,
    StaticOptions,
    TinyOptions,
)
from jaxtrain.systems.dnw.models.solver import solve

Logits = Float[Array, "batch classes"]


class Padding(nnx.Variable):
    """The initial state of the nodes that the stem does not feed."""


class TinyGraph(nnx.Module):
    """What surrounds the graph. Each subclass assigns its layers in the original's order."""

    torch_layout: ClassVar[TorchNames] = {"zeros": ("zeros", (0, 3, 1, 2))}
    fc: nnx.Linear

    def __init__(self, options: TinyOptions, rngs: nnx.Rngs) -> None:
        inputs, half = options.downsample_dim, options.downsample_dim // 2
        side = options.img_size // 4
        self.zeros = Padding(jnp.zeros((1, side, side, options.dim - inputs)))
        self.downsample = nnx.Sequential(
            conv(options.in_chans, half, 3, stride=2, rngs=rngs),
            batch_norm(half, rngs=rngs),
            jax.nn.relu,
            conv(half, half, 3, stride=2, groups=half, rngs=rngs),
            conv(half, inputs, 1, rngs=rngs),
            batch_norm(inputs, rngs=rngs),
        )
        self.options = options
        self.passes = 1  # how often an image goes through each edge

    def live_cost(self, adjacencies: Adjacencies) -> Cost:
        (adjacency,), options = adjacencies.values(), self.options
        half, pixels = options.downsample_dim // 2, (options.img_size // 4) ** 2
        return total(
            (9 * options.in_chans * half, 4 * pixels),
            (half * (9 + options.downsample_dim), pixels),
            (adjacency.sum() + 9 * live_sources(adjacency).sum(), self.passes * pixels),
            (options.feature_dim * options.num_classes, 1),
        )

    def _stem(self, images: Maps) -> Maps:
        size = self.options.img_size
        check_images(images, self.options.in_chans)
        if images.shape[1:3] != (size, size):
            raise UsageError(
                f"The images have shape {images.shape}, but this model takes {size} × {size} "
                "pixels. Resize them, or change 'img_size'."
            )
        padding = repeat(self.zeros[...], "1 h w c -> b h w c", b=len(images))
        return jnp.concatenate([self.downsample(images), padding], axis=-1)

    def _head(self, x: Maps, probe: Probe) -> Logits:
        outputs = x[..., -self.options.feature_dim :]
        probe.record("features", lambda: rearrange(outputs, "b h w c -> b (h w) c"), "outputs")
        centre = x.shape[1] // 2
        # The original's four pixels lie above and to the left of the centre.
        return self.fc(outputs[:, centre - 2 : centre, centre - 2 : centre].mean(axis=(1, 2)))


class StaticNeuralGraph(TinyGraph):
    """Groups of nodes fire once each, in order, at all later nodes."""

    def __init__(self, options: StaticOptions, *, rngs: nnx.Rngs) -> None:
        super().__init__(options, rngs)
        groups = list(pairwise(options.boundaries))
        # Outputs that lie in the last group also feed each other.
        first_output = options.dim - options.feature_dim
        stages = [Stage(start, stop, min(stop, first_output)) for start, stop in groups]
        self.conv = Filters(options.dim, rngs=rngs)
        self.graph = _graph(options, rngs, stages[: options.layers])
        self.fc = linear(options.feature_dim, options.num_classes, rngs=rngs)
        self.norm = nnx.List(instance_norm(stop - start, rngs=rngs) for start, stop in groups)

    def __call__(self, images: Maps, probe: Probe = NO_PROBE) -> Logits:
        x, edges = self._stem(images), self.graph()
        for norm, (start, stop, target) in zip(self.norm, self.graph.stages, strict=False):
            # `x` holds the nodes from `start` on.
            fired = self.conv(jax.nn.relu(norm(x[..., : stop - start])), start)
            x = x[..., target - start :] + send(fired, edges[target:, start:stop])
        return self._head(x, probe)


class DiscreteTimeNeuralGraph(TinyGraph):
    """All nodes fire at once, `layers` times."""

    def __init__(self, options: DiscreteTimeOptions, *, rngs: nnx.Rngs) -> None:
        super().__init__(options, rngs)
        self.conv = Filters(options.dim, rngs=rngs)
        self.graph = _graph(options, rngs)
        self.norm = instance_norm(options.dim, rngs=rngs)
        self.fc = linear(options.feature_dim, options.num_classes, rngs=rngs)
        self.passes = options.layers
        self.remat = False

    def __call__(self, images: Maps, probe: Probe = NO_PROBE) -> Logits:
        x, edges = self._stem(images), self.graph.sampler()
        fire = nnx.remat(_fire) if self.remat else _fire
        for count in range(self.passes):
            x = fire(self.conv, self.norm, x, edges(count))
        return self._head(x, probe)


class Dynamics(nnx.Module):
    """The discrete model's step, as the right-hand side of a differential equation."""

    def __init__(self, options: TinyOptions, rngs: nnx.Rngs) -> None:
        self.conv = Filters(options.dim, rngs=rngs)
        self.graph = _graph(options, rngs)
        self.norm = instance_norm(options.dim, rngs=rngs)

    def field(self) -> Callable[..., Maps]:
        edges = self.graph.sampler()
        return lambda x, count: _fire(self.conv, self.norm, x, edges(count))


class ContinuousTimeNeuralGraph(TinyGraph):
    """The nodes evolve for one unit of time. A `Probe` can ask for the "solver" and its steps."""

    options: ContinuousTimeOptions

    def __init__(self, options: ContinuousTimeOptions, *, rngs: nnx.Rngs) -> None:
        super().__init__(options, rngs)
        self.fc = linear(options.feature_dim, options.num_classes, rngs=rngs)
        self.odesolve = nnx.Dict(odefunc=Dynamics(options, rngs))

    def __call__(
        self, images: Maps, probe: Probe = NO_PROBE, mask: Bool[Array, " batch"] | None = None
    ) -> Logits:
        """The images share the solver's steps. `mask` is false for those that are padding."""
        bound = self.options.max_solver_steps
        solution = solve(
            self.odesolve["odefunc"].field(),
            self._stem(images),
            max_steps=bound,
            freeze_steps=self.options.freeze_step_sizes,
            mask=mask,
        )
        fail_if(
            solution.out_of_steps,
            f"The solver did not reach t = 1 in {bound} steps. Raise 'model.max_solver_steps'.",
        )
        probe.record("solver", lambda: solution.step_sizes, "step_sizes")
        probe.record("solver", lambda: solution.accepted, "step_accepted")
        return self._head(solution.state, probe)


def _graph(options: TinyOptions, rngs: nnx.Rngs, stages: Sequence[Stage] = ()) -> Graph:
    layered = options.downsample_dim, options.feature_dim
    return Graph(options.dim, options.dim, options, stages=stages, layered=layered, rngs=rngs)


def _fire(filters: Filters, norm: nnx.InstanceNorm, x: Maps, edges: Edges) -> Maps:
    return norm(send(filters(jax.nn.relu(x)), edges))
