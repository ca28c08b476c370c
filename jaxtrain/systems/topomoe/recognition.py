"""Which of the named TopoMoE models a state dict belongs to."""

import math
from collections.abc import Iterator

from jaxtrain.interop.layout import Tensors
from jaxtrain.models.recognition import Guess, count_numbered, first_fitting
from jaxtrain.systems.topomoe.options import named_models


def recognise(tensors: Tensors) -> Guess | None:
    return first_fitting(_guesses(tensors), tensors)


def _guesses(tensors: Tensors) -> Iterator[Guess]:
    dim, channels, patch, _ = tensors["patch_embed.proj.weight"].shape
    stages = range(count_numbered(tensors, "stages"))
    depths = tuple(count_numbered(tensors, f"stages.{stage}.blocks") for stage in stages)
    options = {
        "patch_size": patch,
        "img_size": patch * math.isqrt(tensors["pos_embed"].shape[-2]),
        "in_chans": channels,
        "num_classes": len(tensors.get("head.weight", ())),
        "static_pool": any(name.endswith("pool.in_grid_embed") for name in tensors),
    }
    trunk = {"embed_dim": dim, "depths": depths}
    names = [name for name, _, preset in named_models() if trunk.items() <= preset.items()]
    # With one stage, several families have the tensors of the plain ViT.
    for name in sorted(names, key=lambda name: not name.startswith("vit")):
        yield from ((name, options | {"mlp_conserve": value}) for value in (False, True))
