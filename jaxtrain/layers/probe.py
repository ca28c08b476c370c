"""Side results of a forward pass: auxiliary losses, statistics and maps."""

import copy
from collections.abc import Callable
from typing import Self

from jax import Array


class Probe:
    """Collects intermediate results of a forward pass, such as features or attention weights.

    `Probe(*kinds)` takes the kinds of result that you want, and the model computes only those.
    After the forward pass, `probe[kind]` is a dict of arrays by layer name. The dict is empty if
    the model does not record that kind.

    ```python
    probe = jaxtrain.Probe("features", "attention")
    logits = model(images, probe)
    weights = probe["attention"]["stages.0.blocks.1.attn"]
    ```

    The built-in classifiers record these kinds:

    - `features` is the output of each block or stage, as (batch, positions, channels).
    - `attention` is the attention weights of a transformer, as (batch, heads, queries, keys). In a
      ViT with a class token, the features and the attention cover only the patches, so a row of the
      attention sums to less than one.
    - `losses` is auxiliary losses such as TopoMoE's wiring costs, with one value for each example.
      The classification tasks add their means to the loss.
    - `attn_entropy` is the entropy of TopoMoE's attention, with one value for each example.
    - `pool` is TopoMoE's pooling weights, as (batch, positions, inputs).
    - `experts` is the weight of each of TopoMoE's experts at each position, as (positions,
      experts). For `softmoe`, a batch axis comes first.
    - `solver` is the step sizes of `dnw_continuous_time`, and whether each step was accepted.
    """

    def __init__(self, *kinds: str) -> None:
        self.found: dict[str, dict[str, Array]] = {kind: {} for kind in kinds}
        self._path: tuple[str, ...] = ()

    def __getitem__(self, kind: str) -> dict[str, Array]:
        """What was recorded of one kind, by the name of the layer."""
        return self.found[kind]

    def __contains__(self, kind: str) -> bool:
        """Whether that kind was asked for."""
        return kind in self.found

    def at(self, name: str) -> Self:
        """Makes the probe that a model passes to one of its submodules.

        Args:
            name: The name of the submodule.

        Returns:
            A probe that records into this one, with `name` added to the front of each layer name.
        """
        child = copy.copy(self)
        child._path = (*self._path, name)
        return child

    def record(self, kind: str, compute: Callable[[], Array], name: str | None = None) -> None:
        """Records a result from inside a model, if the probe asks for its kind.

        Args:
            kind: The kind of result, such as `features`.
            compute: A function that returns the array. It is called only if the probe asks for
                `kind`.
            name: A name to append to the current layer's name. By default, the result is stored
                under the layer's name alone.
        """
        if kind in self.found:
            path = self._path if name is None else (*self._path, name)
            self.found[kind][".".join(path)] = compute()

    def absorb(self, found: dict[str, dict[str, Array]]) -> None:
        """Adds the results of another probe, under the current layer's name.

        Use it when a layer runs inside a JAX transformation such as `nnx.remat`. Create a new probe
        inside the transformed function, and return its `found` attribute.

        Args:
            found: The other probe's results, by kind and layer name.
        """
        for kind, values in found.items():
            for name, value in values.items():
                self.found[kind][".".join((*self._path, name) if name else self._path)] = value


NO_PROBE = Probe()
