"""Pretrained models from the Hugging Face hub, named `hf://OWNER/NAME[@REVISION]`."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from jaxtrain.errors import UsageError
from jaxtrain.interop import hub_transformers
from jaxtrain.interop.files import read_file
from jaxtrain.interop.layout import Tensors
from jaxtrain.models.registry import find_architecture

PREFIX = "hf://"
_SHARD_LIST = "model.safetensors.index.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_NAME = rf"{PREFIX}(\w[\w.-]*/\w[\w.-]*(?:@\w[\w.-]*)?)"


@dataclass(frozen=True)
class Pretrained:
    """A repository's model in our terms. Only reading `tensors` downloads the weights."""

    repository: str
    model: dict[str, Any]
    """`name` and the options, as in a config's `model` group."""
    data: dict[str, Any]
    """Its preprocessing, as keys of a config's `data` group."""
    classes: tuple[str, ...] | None = None
    """The name of each output, where the repository has them."""
    library: Literal["timm", "transformers"] = "timm"

    @cached_property
    def tensors(self) -> Tensors:
        """The state dict, under our model's PyTorch names."""
        files = [_download(self.repository, *WEIGHT_FILES, _SHARD_LIST)]
        if files[0].name == _SHARD_LIST:
            shards = set(_read_json(self.repository, _SHARD_LIST).get("weight_map", {}).values())
            files = [_download(self.repository, shard) for shard in sorted(shards)]
        tensors = {name: array for file in files for name, array in read_file(file).items()}
        return tensors if self.library == "timm" else hub_transformers.convert(tensors)


def is_hub_name(name: str) -> bool:
    return name.startswith(PREFIX)


def fetch(name: str) -> Pretrained:
    """The model that timm or transformers published as `hf://OWNER/NAME`."""
    if not re.fullmatch(_NAME, name):
        raise UsageError(
            f"'{name}' is not the name of a hub model. Write it as hf://OWNER/NAME, such as "
            "hf://timm/resnet18.a1_in1k."
        )
    repository = name.removeprefix(PREFIX)
    config = _read_json(repository, "config.json")
    try:
        read = _from_timm if "architecture" in config else _from_transformers
        return read(repository, config)
    except (NotImplementedError, KeyError) as error:
        cause = f"its settings lack {error}" if isinstance(error, KeyError) else error
        raise UsageError(
            f"jaxtrain cannot build '{name}': {cause}. Choose a model of timm, or a ViT or DINOv2 "
            "from transformers."
        ) from None


def download_weights(name: str) -> Path:
    """The weights of any model at `hf://OWNER/NAME`, or the file at `hf://OWNER/NAME/FILE`."""
    match = re.fullmatch(rf"{_NAME}((?:/\w[\w.-]*)*)", name)
    if not match:
        raise UsageError(
            f"'{name}' is not a name on the hub. Write hf://OWNER/NAME or hf://OWNER/NAME/FILE."
        )
    repository, file = match.groups()
    return _download(repository, *([file.removeprefix("/")] if file else WEIGHT_FILES))


def _from_timm(repository: str, config: dict[str, Any]) -> Pretrained:
    if not re.fullmatch(r"\w+", str(config["architecture"])):  # which could name code to import
        raise NotImplementedError(f"timm has no architecture {config['architecture']!r}")
    # Our plain `vit_*_patch16_*` have no class token.
    name = re.sub(r"^(?=vit_\w+_patch16_)", "cls_", config["architecture"])
    published = config["pretrained_cfg"]
    channels, height, width = published["input_size"]
    crop_mode = published.get("crop_mode", "center")
    if height != width or crop_mode not in ("center", "squash"):
        raise NotImplementedError(f"it takes a '{crop_mode}' crop of {height} × {width} pixels")

    options = {"img_size": height, "in_chans": channels, "num_classes": config["num_classes"]}
    options |= {key: config[key] for key in ("global_pool",) if key in config}
    options |= config.get("model_args", {})
    try:
        find_architecture(name).parse(options)
    except UsageError:  # we have no port, or one without these options
        name = f"timm/{config['architecture']}"
        find_architecture(name).parse(options)
    data = {
        "image_size": height,
        "crop_pct": published["crop_pct"],
        "crop_mode": crop_mode,
        "interpolation": published["interpolation"],
        "mean": tuple(published["mean"]),
        "std": tuple(published["std"]),
    }
    names = config.get("label_names")
    classes = tuple(map(str, names)) if isinstance(names, list) else None
    return Pretrained(repository, {"name": name, **options}, data, classes)


def _from_transformers(repository: str, config: dict[str, Any]) -> Pretrained:
    model = hub_transformers.read_model(config)
    data = hub_transformers.read_processor(_read_json(repository, "preprocessor_config.json"))
    model = hub_transformers.at_size(model, data["image_size"])
    labels = config.get("id2label", {}) if model["num_classes"] else {}
    classes = tuple(labels[index] for index in sorted(labels, key=int)) or None
    return Pretrained(repository, model, data, classes, "transformers")


def _read_json(repository: str, file: str) -> dict[str, Any]:
    path = _download(repository, file)
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise UsageError(
            f"'{file}' of '{PREFIX}{repository}' is not a JSON object. If the download is "
            f"damaged, delete '{path}' and try again."
        ) from None


def _download(repository: str, file: str, *others: str, missing: tuple[str, ...] = ()) -> Path:
    """`file`, or else one of `others`, in the hub's cache. That also serves when offline."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache  # slow to import

    name, (plain, _, revision) = f"'{PREFIX}{repository}'", repository.partition("@")
    pinned: dict[str, Any] = {"revision": revision} if revision else {}
    try:
        return Path(hf_hub_download(plain, file, **pinned))
    except errors.RevisionNotFoundError:
        problem = f"'{PREFIX}{plain}' has no revision '{revision}'. Give a branch, tag or commit."
    except errors.GatedRepoError:
        problem = f"{name} is gated. Accept its terms on the hub, then run `hf auth login`."
    except errors.RepositoryNotFoundError:
        problem = (
            f"The hub has no model {name}. Check the name; if it is private, run `hf auth login`."
        )
    except errors.RemoteEntryNotFoundError:
        if others:
            return _download(repository, *others, missing=(*missing, file))
        files = " or ".join(f"'{each}'" for each in (*missing, file))
        problem = f"{name} has no {files}. Choose a model that timm or transformers saved."
    # A proxy's refusal and a broken transfer are no OSErrors. Xet's failures are RuntimeErrors.
    except (OSError, RuntimeError, errors.HTTPError, errors.HFValidationError) as error:
        for candidate in (file, *others):
            if isinstance(cached := try_to_load_from_cache(plain, candidate, **pinned), str):
                return Path(cached)
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        problem = (
            f"Cannot download '{file}' of {name}, and the cache lacks it ({cause}). Check the "
            f"name, the connection and HF_HUB_OFFLINE, or fill the cache with "
            f"`hf download {plain}{f' --revision {revision}' * bool(revision)}`."
        )
    raise UsageError(problem)
