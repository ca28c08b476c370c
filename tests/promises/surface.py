"""All that a user's program may rely on, a line for each.

`python -m tests.promises.surface` adds what is new to surface.txt. Nothing is ever taken out.
"""

import argparse
import inspect
import re
import runpy
from pathlib import Path
from unittest import mock

import jaxtrain
import parity
from jaxtrain import commands
from jaxtrain.config.tasks import find_task, list_tasks
from jaxtrain.models.registry import find_architecture
from jaxtrain.schema import Options, defaults_of, flatten

RELEASED = Path(__file__).with_name("surface.txt")
_GIVEN = ("Progress", "Run", "Runner")  # the trainer makes these, so their constructors are private
_SCRIPTS = ("parity/__main__.py", "scripts/benchmark.py", "scripts/launch_local.py")
ROOT = Path(jaxtrain.__file__).parents[1]


def released():
    return set(RELEASED.read_text().splitlines())


def current():
    return {*_api(), *_commands(), *_scripts(), *_keys(), *_models(), *_recipes()}


def _api():
    for package in (jaxtrain, parity):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            yield f"api {path}"
            if not inspect.isclass(value):
                yield from _arguments(path, value)
            elif not issubclass(value, Exception | Options):
                fields = getattr(value, "__dataclass_fields__", ())
                yield from (f"api {path}.{field}" for field in fields if field[0] != "_")
                for member, function in vars(value).items():
                    is_public = member[0] != "_" or (member == "__init__" and name not in _GIVEN)
                    if is_public and (inspect.isfunction(function) or type(function) is property):
                        yield f"api {path}.{member}"
                    if is_public and inspect.isfunction(function):
                        yield from _arguments(f"{path}.{member}", function)


def _arguments(path, function):
    for position, argument in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if argument.kind >= argument.KEYWORD_ONLY else position
        if argument.name != "self":
            yield f"api {path}({argument.name}) {place}"


def _commands():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse_args:
        commands.parse([])
    for action in parse_args.call_args.args[0]._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, parser in action.choices.items():
                for argument in parser._actions:
                    for flag in argument.option_strings or [argument.metavar]:
                        yield f"command {name} {flag}"


def _scripts():
    for name in _SCRIPTS:
        flags = re.findall(r'\(\s*"(--\w+)"', (ROOT / name).read_text())
        yield from (f"script {name} {flag}" for flag in flags)


def _keys():
    def keys(schema):
        return {key for key, _ in schema.walk()} | set(flatten(defaults_of(schema)))

    shared = keys(jaxtrain.Settings)
    yield from (f"key * {key}" for key in shared)
    for task in list_tasks():
        yield from (f"key {task} {key}" for key in keys(find_task(task).Settings) - shared)


def _models():
    """With the defaults of their options, since a stored config has only those that were set."""
    seen = set()
    for name in jaxtrain.list_models():
        yield f"model {name}"
        options = find_architecture(name).options
        if options not in seen:
            seen.add(options)
            family = options.__name__.removesuffix("Options")
            yield from (f"option {family} {k} = {v!r}" for k, v in defaults_of(options).items())


def _recipes():
    for path in (ROOT / "configs").glob("*.py"):
        yield from (
            f"recipe {path.name}:{name}" for name in runpy.run_path(str(path)).get("VARIANTS", [""])
        )


if __name__ == "__main__":
    RELEASED.touch()
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(released() | current())))
