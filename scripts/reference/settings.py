"""The page of settings, from the schemas of the tasks."""

from collections.abc import Iterator
from itertools import groupby

from jaxtrain.config.tasks import find_task, list_tasks
from jaxtrain.optim.settings import OptimizerSettings
from jaxtrain.schema import Options, defaults_of, flatten
from jaxtrain.settings import Settings
from scripts.reference.tables import listed, option_row, table

Row = tuple[str, str, str]

_INTRODUCTION = """\
# Settings

You set a key with `--config.KEY=VALUE`, as [Configs](configs.md) explains. The defaults below apply
unless the recipe changes them. A key marked † does not affect the trained weights, so you can
change it when you resume a run. [Models](models.md) lists the options under `model.`."""


class _Shared(Settings):
    optimizer: OptimizerSettings = OptimizerSettings()


def blocks() -> Iterator[str]:
    yield _INTRODUCTION
    yield "## Every task"
    shared = _rows(_Shared)
    yield from _by_group(shared)

    tasks: dict[type[Options], list[str]] = {}
    for name in list_tasks():
        tasks.setdefault(find_task(name).Settings, []).append(f"`{name}`")
    first: dict[str, Row] = {}
    for schema, names in tasks.items():
        yield f"## The {listed(names)} task{'s' * (len(names) > 1)}"
        rows = {key: row for key, row in _rows(schema).items() if shared.get(key) != row}
        if shared.keys() & rows.keys():
            yield "A key that every task has is repeated here if its default or meaning differs."
        if same := [f"`{key}`" for key, row in rows.items() if first.get(key) == row]:
            yield f"These keys are the same as in classification: {listed(same)}."
        if any(key.startswith("discriminator_optimizer.") for key in rows):
            yield "The group `discriminator_optimizer` has the same keys as `optimizer`."
        yield from _by_group(
            {
                key: row
                for key, row in rows.items()
                if first.get(key) != row and not key.startswith("discriminator_optimizer.")
            }
        )
        first = first or rows


def _rows(schema: type[Options]) -> dict[str, Row]:
    defaults, free = flatten(defaults_of(schema)), schema.operational_keys()
    return {
        key: option_row(f"`{key}`{' †' * (key in free)}", field, defaults.get(key, {}))
        for key, field in schema.walk()
    }


def _by_group(rows: dict[str, Row]) -> Iterator[str]:
    def group(key: str) -> str:
        return key.partition(".")[0] if "." in key else ""

    for name, keys in groupby(sorted(rows, key=group), group):
        yield f"### `{name}`" if name else ""
        yield table(("key", "default", "meaning"), [rows[key] for key in keys])
