from pathlib import Path

import pytest

import jaxtrain
from jaxtrain import commands
from jaxtrain.config.tasks import create_task, find_task, list_tasks


def settings(*flags, recipe="configs/topomoe.py"):
    arguments = commands.parse(["train", f"--config={recipe}", *flags])
    return create_task(jaxtrain.load_config(recipe, arguments.overrides).to_dict()).settings


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        (["--config.steps=1e3"], "steps", 1000),
        (["--config.steps", "7"], "steps", 7),
        (["--config.optimizer.lr=1"], "optimizer.lr", 1.0),
        (["--config.optimizer.clip_grad=None"], "optimizer.clip_grad", None),
        (["--config.data.scale=0.1,1"], "data.scale", (0.1, 1.0)),
        (["--config.data.val_split=none"], "data.val_split", None),
        (["--config.desc=one, two"], "desc", "one, two"),
        (["--config.name=007"], "name", "007"),
        (["--config.figures=image_grid,pool_maps"], "figures", ("image_grid", "pool_maps")),
        (["--config.figures=[pool_maps]"], "figures", ("pool_maps",)),
        (["--config.figures="], "figures", ()),
        (["--config.debug"], "debug", True),
        (["--noconfig.tensorboard"], "tensorboard", False),
        (["--config.model.depths=(1,2,3)"], "model.depths", (1, 2, 3)),
        (["--config.model.stage_pools=true,false"], "model.stage_pools", (True, False)),
        (["--config.model.drop_rate=0.1"], "model.drop_rate", 0.1),
        (["--config.steps=5", "--config.epochs=2"], "steps", None),
        (["--config.epochs=2", "--config.steps=5"], "steps", 5),
    ],
)
def test_overrides(flags, key, value):
    found = settings(*flags)
    for name in key.split("."):
        found = getattr(found, name)
    assert found == value


def test_a_named_model_brings_its_own_size_and_a_family_keeps_the_recipes():
    named = settings("--config.model.name=vit_tiny_patch16_128", "--config.model.num_heads=3")
    options = named.model.resolved()
    assert (options["embed_dim"], options["depths"], options["num_heads"]) == (384, (6,), 3)
    assert settings("--config.model.name=softmoe").model.resolved()["embed_dim"] == 64


def test_the_hash_follows_results_only():
    digest = settings().digest()
    idle = ["log_every=3", "sharding=fsdp", "data.workers=2", "desc=x", "figures=", "seed=42"]
    assert settings(*(f"--config.{flag}" for flag in idle)).digest() == digest
    for flag in ("seed=1", "optimizer.beta2=0.9", "model.drop_rate=0.1", "data.hflip=0.5"):
        assert settings(f"--config.{flag}").digest() != digest


@pytest.mark.parametrize("variant", ["fashion_mnist", "imagenet100", "imagenet1k"])
def test_variants_are_valid(variant):
    assert settings(recipe=f"configs/topomoe.py:{variant}").digest() != settings().digest()


def test_a_config_is_locked_but_for_the_models_options():
    config = jaxtrain.load_config("configs/topomoe.py")
    config.model.drop_rate = 0.1
    with pytest.raises(AttributeError, match="batch_size"):
        config.bach_size = 4


def test_a_users_recipe_may_set_steps_and_lose_to_epochs():
    Path("mine.py").write_text(
        "def get_config():\n    return {'task': 'classification', 'steps': 9}"
    )
    assert (settings(recipe="mine.py").steps, settings(recipe="mine.py").name) == (9, "mine")
    assert settings("--config.epochs=2", recipe="mine.py").steps is None


def test_a_fault_in_a_recipe_names_its_line():
    Path("mine.py").write_text("def get_config():\n    return missing\n")
    with pytest.raises(jaxtrain.UsageError, match=r"'mine.py', line 2: NameError"):
        jaxtrain.load_config("mine.py")


def test_a_choice_among_numbers_is_read_as_a_number():
    config = jaxtrain.load_config("configs/wgan_gp.py", {"data.channels": "3"})
    assert create_task(config.to_dict()).settings.data.channels == 3


@pytest.mark.parametrize("task", list_tasks())
def test_a_group_that_is_given_in_part_keeps_the_tasks_defaults(task):
    schema = find_task(task).Settings
    given = {"task": task, "evaluate_only": True, "init_from": "run"}
    partial = schema.parse(given | {"optimizer": {"lr": 0.5}, "model": {}, "data": {}})
    whole = jaxtrain.default_config(task)
    whole.update(given)
    whole.optimizer.lr = 0.5
    assert partial.to_json() == schema.parse(whole.to_dict()).to_json()
