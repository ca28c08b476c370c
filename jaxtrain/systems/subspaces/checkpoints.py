"""The `state_dict.pt` of visual-semantic subspaces."""

from collections import OrderedDict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.interop.layout import CheckpointLayout, Snapshot, Tensors

_PREFIX = "_backbone."


class SubspacesLayout(CheckpointLayout):
    """A bare state dict of the encoder, under `_backbone.`. It has no optimizer and no minterms."""

    def __init__(self, is_dinov2: bool = False) -> None:
        self._is_dinov2 = is_dinov2

    def interpret(self, content: Any, path: Path) -> Snapshot:
        snapshot = super().interpret(content, path)
        weights = {name.removeprefix(_PREFIX): a for name, a in snapshot.weights.items()}
        is_metas = {"cls_token", "pos_embed", "register_tokens"} <= weights.keys()
        return replace(snapshot, weights=_from_meta(weights) if is_metas else weights)

    def write(self, snapshot: Snapshot, path: Path) -> dict[Path, Any]:
        return {path: self.alone(snapshot.evaluated or snapshot.weights)}

    def alone(self, tensors: Tensors) -> Tensors:
        if self._is_dinov2 and "reg_token" in tensors:
            tensors = _to_meta(tensors)
        return OrderedDict((_PREFIX + name, array) for name, array in tensors.items())


def _from_meta(tensors: Tensors) -> Tensors:
    """Meta's DINOv2 gives the class token a position, which ours has added into the token."""
    ours = {name: a for name, a in tensors.items() if name not in ("mask_token", "register_tokens")}
    return ours | {
        "cls_token": tensors["cls_token"] + tensors["pos_embed"][:, :1],
        "pos_embed": tensors["pos_embed"][:, 1:],
        "reg_token": tensors["register_tokens"],
    }


def _to_meta(tensors: Tensors) -> Tensors:
    """The mask token serves only in DINOv2's own training."""
    theirs, zeros = dict(tensors), np.zeros_like(tensors["cls_token"])
    theirs["register_tokens"] = theirs.pop("reg_token")
    positions = np.concatenate([zeros, tensors["pos_embed"]], axis=1)
    return theirs | {"pos_embed": positions, "mask_token": zeros[0]}
