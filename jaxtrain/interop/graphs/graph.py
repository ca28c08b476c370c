"""A module's forward pass as plain data. Nothing in it is code."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

RANDOM = ("bernoulli", "rand", "native_dropout")
"""How the names of the operators start that draw random numbers."""


@dataclass(frozen=True)
class Ref:
    """An argument that is an input of the graph, or the result of an earlier node."""

    name: str


@dataclass(frozen=True)
class Node:
    name: str
    operator: str
    """An ATen overload such as `add.Tensor`, or arithmetic on sizes such as `python.mul`."""
    arguments: list[Any]
    """Numbers, text, None, `Ref`s and lists of those. A type is given by its name."""
    keywords: dict[str, Any]
    layer: str
    """The module that it comes from, for messages."""


@dataclass(frozen=True)
class Graph:
    """It holds for one mode and one shape of an example."""

    input: str
    tensors: dict[str, str]
    """For each further input, the entry of the state dict that it is."""
    constants: dict[str, np.ndarray]
    """The inputs that the state dict lacks."""
    nodes: list[Node]
    output: str
    mutations: dict[str, str]
    """For each buffer that changes, the node with its new value."""
    takes_any_batch: bool
    """If false it takes one example, and is mapped over a batch."""

    @property
    def draws(self) -> bool:
        """Whether it uses random numbers."""
        return any(node.operator.startswith(RANDOM) for node in self.nodes)


@dataclass(frozen=True)
class Entry:
    """One tensor of the module's state dict."""

    name: str
    first: str
    """The first entry that it is tied to, or its own name."""
    shape: tuple[int, ...]
    dtype: str
    kind: Literal["trained", "fixed", "buffer"]
    """A `fixed` parameter does not require gradients."""


Shape = tuple[int, ...]
"""That of one example, in PyTorch's order."""
