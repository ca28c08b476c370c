"""The architecture and preprocessing that a hub model brings to a config."""

from collections.abc import Mapping
from typing import Any

from jaxtrain.config.overrides import read_literal
from jaxtrain.config.tasks import find_task
from jaxtrain.console import log
from jaxtrain.models import hub
from jaxtrain.models.registry import find_architecture
from jaxtrain.schema import defaults_of


def follow_pretrained(
    recipe: dict[str, Any], overrides: Mapping[str, Any], written: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The recipe, with what a hub model in `init_from` says where the user has not chosen.

    A recipe's own choices stay, unless they were made for another model. They are the keys in
    `written`, or for a Python recipe the values that differ from the defaults.
    """
    source = overrides.get("init_from", recipe.get("init_from"))
    defaults = defaults_of(find_task(overrides.get("task", recipe["task"])).Settings)
    if not (isinstance(source, str) and hub.is_hub_name(source) and "model" in defaults):
        return recipe
    pretrained = hub.fetch(source)
    own_model, own_data = recipe.get("model", {}), recipe.get("data", {})
    published = _adapted(pretrained.model, own_model.get("name"))
    name = published["name"]
    is_meant = recipe.get("init_from") == source or own_model.get("name") == name

    data = {key: value for key, value in pretrained.data.items() if key in defaults["data"]}
    # The number of outputs follows the classes.
    model = {key: value for key, value in published.items() if key != "num_classes"}
    if is_meant:
        chosen = written or {key: _changed(recipe, defaults, key) for key in ("data", "model")}
        data |= chosen.get("data", {})
        options = chosen.get("model", {})
        model = model | options if options.get("name", name) == name else dict(own_model)
    if "img_size" in model:  # one size, in one place: the data follow the model
        size = overrides.get("data.image_size") or data.get("image_size")
        if size and ("data.image_size" in overrides or size != pretrained.data.get("image_size")):
            model["img_size"] = read_literal(str(size))
        data["image_size"] = None

    used = {k: v for k, v in pretrained.data.items() if data.get(k) == v}
    settings = [f"{key} {value}" for key, value in used.items() if f"data.{key}" not in overrides]
    if settings:
        log.info(f"Using the preprocessing of '{source}': {', '.join(settings)}.")
    return recipe | {"model": model, "data": own_data | data}


def _adapted(published: dict[str, Any], own_name: str | None) -> dict[str, Any]:
    """The hub's model, under the recipe's name if that is a subclass of its architecture."""
    theirs = find_architecture(published["name"])
    ours = find_architecture(own_name).build if own_name else None
    if theirs.build not in getattr(ours, "__bases__", ()):
        return published
    options = {key: value for key, value in published.items() if key != "name"}
    return dict(theirs.parse(options)) | {"name": own_name}


def _changed(recipe: Mapping[str, Any], defaults: Mapping[str, Any], group: str) -> dict[str, Any]:
    return {k: v for k, v in recipe.get(group, {}).items() if v != defaults[group].get(k)}
