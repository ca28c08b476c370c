"""What is timed."""

from typing import Any

_PLAIN = {"schedule": "constant", "warmup_fraction": 0.0, "no_decay": (), "decay_vectors": True}
_ADAMW = _PLAIN | {"name": "adamw", "lr": 1e-4, "beta2": 0.999, "weight_decay": 0.01}
_SGD = _PLAIN | {"name": "sgd", "lr": 0.01, "momentum": 0.9, "weight_decay": 1e-4}


def _classifier(batch_size: int, optimizer: dict[str, Any], **model: Any) -> dict[str, Any]:
    return {
        "task": "classification",
        "batch_size": batch_size,
        "metrics": (),
        "optimizer": optimizer,
        "model": {"num_classes": 100} | model,
    }


def _upscaler(batch_size: int, patch_size: int, **model: Any) -> dict[str, Any]:
    return {
        "task": "superres",
        "scale": 4,
        "batch_size": batch_size,
        "clamp": False,
        "data": {"patch_size": patch_size},
        "loss": {"pixel": {"weight": 1.0}},
        "optimizer": _ADAMW,
        "model": model,
    }


_TOPOMOE = {"mlp_conserve": True, "wiring_lambd": 0.01}

UPDATES: dict[str, dict[str, Any]] = {
    "topomoe_tiny_2s": _classifier(64, _ADAMW, name="topomoe_tiny_2s_patch16_128", **_TOPOMOE),
    "topomoe_tiny_3s": _classifier(64, _ADAMW, name="topomoe_tiny_3s_patch16_128", **_TOPOMOE),
    "topomoe_small_3s": _classifier(
        32, _ADAMW, name="topomoe_small_3s_patch16_224", static_pool=True, **_TOPOMOE
    ),
    "dnw_mobilenet": _classifier(
        128, _SGD, name="mobilenet_v1_like", img_size=32, prune_rate=0.775, num_classes=10
    ),
    "span": _upscaler(8, 64, name="span"),
    "resnet18": _classifier(32, _SGD, name="resnet18", img_size=128),
    "resnet50": _classifier(32, _SGD, name="resnet50", img_size=224),
    "torch_model": _classifier(32, _ADAMW, name="timm/convnext_atto", img_size=128),
    "torch_efficientnet": _classifier(32, _ADAMW, name="timm/efficientnet_b0", img_size=128),
    "torch_swin": _classifier(
        8, _ADAMW, name="timm/swin_tiny_patch4_window7_224", img_size=224, drop_path_rate=0.0
    ),
    "swinir_small": _upscaler(4, 32, name="swinir_small", drop_path_rate=0.0),
}
"""The config of each case that times whole updates. All clip the gradient's norm at 1."""

PIPELINES: dict[str, tuple[int, int | None]] = {
    "input_pipeline": (128, None),
    "packed_pipeline": (128, 160),
    "packed_pipeline_224": (224, 256),
}
"""The side of each case's crops, and the short side of its pack. timm always reads the folder."""

IN_A_BUCKET = ("bucket_pack", "bucket_shards")
PIPELINES |= {"bucket_pack": (128, 160), "bucket_shards": (128, None)}
LATENCY = 0.05
"""Of the bucket, in seconds. These cases are compared with the same files on the local disk."""

CASES = [*UPDATES, *PIPELINES]
ONLY_BY_NAME = ("topomoe_small_3s", "resnet50")
"""Too slow on a CPU to run unasked."""

GPU_BATCH_FACTOR = 4
GPU_UPDATES = 20
"""In a turn. A GPU is only kept busy if updates are queued without waiting for each."""

TRANSFORM: dict[str, Any] = {
    "scale": (0.08, 1.0),
    "hflip": 0.5,
    "color_jitter": 0.4,
    "interpolation": "bicubic",
}
"""ImageNet's usual training transform, for the pipelines."""
BATCH_SIZE, FILES = 64, 2048
