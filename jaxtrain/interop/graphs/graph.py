"""A module's forward pass as plain data. Nothing in it is code."""

from dataclasses import dataclass
from typing import Any

import numpy as np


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
