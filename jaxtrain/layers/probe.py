"""Side results of a forward pass: auxiliary losses, statistics and maps."""

import copy
from collections.abc import Callable
from typing import Self

from jax import Array


class Probe:
    """Collects the kinds of side result that its maker asks for. The others are never computed.

    >>> probe = Probe("losses", "attention")
    >>> logits = model(images, probe)
    >>> probe["attention"]["stages.0.blocks.1.attn"]  # (batch, heads, queries, keys)

    Values under "losses" have one entry per example. Training adds their means to the loss.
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
        """The probe to hand to the submodule called `name`."""
        child = copy.copy(self)
        child._path = (*self._path, name)
        return child

    def record(self, kind: str, compute: Callable[[], Array], name: str | None = None) -> None:
        """Store `compute()` under this layer's name, if `kind` was asked for."""
        if kind in self.found:
            path = self._path if name is None else (*self._path, name)
            self.found[kind][".".join(path)] = compute()

    def absorb(self, found: dict[str, dict[str, Array]]) -> None:
        """Adopt the records of a probe that ran inside a JAX transformation."""
        for kind, values in found.items():
            for name, value in values.items():
                self.found[kind][".".join((*self._path, name) if name else self._path)] = value


NO_PROBE = Probe()
