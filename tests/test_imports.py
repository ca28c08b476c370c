"""Imports point one way, and the product needs neither PyTorch nor TensorFlow."""

import ast

import pytest

from tests.conftest import ROOT

# A module may import from its own row's entry, and from the rows above it.
ROWS = [
    ["errors"],
    ["ownership"],
    ["console", "files", "plugins", "schema", "trust"],
    ["backends", "migration"],
    ["settings", "layers"],
    ["cluster", "interop.mapping", "interop.unpickling"],
    ["interop.state_dict", "interop.optimizer_state"],
    ["data", "models", "optim"],
    ["interop"],
    ["task"],
    ["abilities"],
    ["results", "training"],
    ["tasks"],
    ["config"],
    ["stored"],
    ["experiments"],
    ["api"],
    ["commands"],
    ["main", "__main__", "__init__"],
]
RANKS = {entry: rank for rank, row in enumerate(ROWS) for entry in row}
MODULES = {
    ".".join(path.relative_to(ROOT / "jaxtrain").with_suffix("").parts): path
    for path in sorted((ROOT / "jaxtrain").rglob("*.py"))
}


def entry(module):
    return max((e for e in RANKS if f"{module}.".startswith(f"{e}.")), key=len, default=None)


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    wrong = []
    for module, path in MODULES.items():
        own = entry(module)
        assert own, f"Give {module} a row."
        for name in imported(path):
            if name.startswith("jaxtrain.") and name != "jaxtrain.__version__":
                other = entry(name.removeprefix("jaxtrain.")) or "api"
                if other != own and RANKS[other] >= RANKS[own] and "console" not in (own, other):
                    wrong.append(f"{module} imports {name}")
    assert not wrong


@pytest.mark.parametrize(
    ("package", "names", "exceptions"),
    [
        ("", ("torch", "torchvision", "timm", "spandrel", "parity"), []),
        ("", ("tensorflow",), ["data.sources.tfds"]),  # to prepare a data set, with that extra
        ("data.", ("jax",), []),  # so that workers start quickly
        ("models.", ("optax",), []),
        ("training.", ("jaxtrain.models",), []),
    ],
)
def test_what_a_package_does_without(package, names, exceptions):
    prefixes = tuple(f"{name}." for name in names)
    users = [
        module
        for module, path in MODULES.items()
        if module.startswith(package) and any(f"{n}.".startswith(prefixes) for n in imported(path))
    ]
    assert users == exceptions


@pytest.mark.parametrize("name", ["loop", "step"])
def test_the_loop_and_the_step_name_no_system(name):
    text = MODULES[f"training.{name}"].read_text().lower()
    words = "topomoe", "dnw", "wiring", "superres", "neosr", "subspace", "minterm", "wgan", "lenet"
    assert not [word for word in words if word in text]
