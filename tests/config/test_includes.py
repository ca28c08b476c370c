"""Option files that draw on other files."""

import json
from pathlib import Path

import pytest

import jaxtrain

BASE = "model: a:MobileNetV1Like\ngraph: dnw\nnum_epochs: 7\nlr: 0.3\ntopk: [1, 3]\n"


def load(files, **overrides):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return jaxtrain.load_config(next(iter(files)), {"name": "run"} | overrides).to_dict()


@pytest.mark.parametrize(
    "line",
    [
        "base: common/base.yml",
        "base: common/base",
        "base: apps/common/base.yml",
        "base: common/middle.yml",
        "base: !include common/base.yml",
        "<<: !include common/base.yml",
    ],
)
def test_a_file_with_a_base_is_the_whole_file(line):
    files = {
        "apps/job.yml": f"lr: 0.01\n{line}",
        "apps/common/base.yml": BASE.replace("[1, 3]", "!include k.yml"),
        "apps/common/middle.yml": "base: base.yml\nlr: 0.2",
        "apps/common/k.yml": "[1, 3]",
    }
    config = load(files, momentum="0.5")
    assert config == load({"whole.yml": BASE + "lr: 0.01\nmomentum: 0.5"})
    assert (config["epochs"], config["optimizer"]["lr"], config["top_k"]) == (7, 0.01, (1, 3))


def test_our_own_files_include_too():
    job = "task: classification\nepochs: &n !include n.yml\nlog_every: *n"
    assert load({"job.yml": job, "n.yml": "3"})["log_every"] == 3


def fan(template):
    """Each file uses the next nine times."""
    return {f"{n}.yaml": template.replace("NEXT", str(n + 1)) for n in range(12)}


LARGE = "lr: 1\n# " + "x" * 600_000
MANY = f"a: &a [{'1,' * 300}]\nb: [{'*a,' * 200}]\n"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.yml": "base: a.yml"}, "'base' leads back to"),
        ({"a.yml": "base: b.yml", "b.yml": "base: ./a.yml"}, "In 'b.yml': 'base' leads back"),
        ({"a.yml": "lr: !include b.yml", "b.yml": "!include a.yml"}, "'!include' leads back"),
        ({"a.yml": "base: b.yml", "b.yml": "<<: !include a.yml"}, "leads back"),
        ({"a.yml": "base: b.yml"}, "names 'b.yml', which does not exist"),
        ({"a.yml": "lr: !include b.yml"}, "names 'b.yml', which does not exist"),
        ({"a.yml": "base: [b.yml]"}, "name exactly one other"),
        ({"a.yml": "base: !include b.yml", "b.yml": "base: c.yml"}, "Leave out '!include'"),
        ({"x/a.yml": "base: b.yml", "x/b.yml": BASE, "b.yml": BASE}, "could be 'x/b.yml' or"),
        ({"a.yml": "<<: !include b.json", "b.json": "{}"}, "Name a .yaml or .yml file"),
        ({"a.json": '{"base": "b.yml"}', "b.yml": BASE}, "works only in a YAML file"),
        ({"a.json": '{"defaults": ["b"]}', "b.yaml": "train: {}"}, "'defaults' cannot be"),
        ({"a.yml": "lr: !include b.yml", "b.yml": "\n\n]"}, "'b.yml': line 3"),
        ({"a.yml": f"base: b.yml\n{LARGE}", "b.yml": LARGE}, "larger than 1 MiB"),
        ({"a.yml": "lr: [!include b.yml, !include b.yml]", "b.yml": LARGE}, "larger than 1 MiB"),
        ({"a.yml": f"base: b.yml\n{MANY}", "b.yml": MANY}, "over 100,000 values"),
        ({"a.yml": "lr: [!include b.yml, !include b.yml]", "b.yml": MANY}, "over 100,000 values"),
        (fan("a: [[!include NEXT.yaml]]") | {"12.yaml": "1"}, "over 32 levels"),
        (fan(f"[{'!include NEXT.yaml, ' * 9}]") | {"12.yaml": "1"}, "over 100 files"),
        (fan(f"defaults: [{'NEXT, ' * 9}]") | {"12.yaml": "val: {}"}, "over 100 files"),
    ],
)
def test_what_cannot_be_included_is_refused(files, message):
    with pytest.raises(jaxtrain.UsageError, match=message):
        load(files)


def test_a_stored_run_includes_nothing():
    others = {"run/train.log": "", "run/base.yml": BASE}
    with pytest.raises(jaxtrain.UsageError, match="has no 'task'"):
        load({"run/config.json": json.dumps({"base": "base.yml"})} | others)
    stored = {"task": "classification", "desc": "!include base.yml"}
    assert load({"run/config.json": json.dumps(stored)})["desc"] == "!include base.yml"
