"""Write docs/settings.md from the schemas, which are where a setting is described."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxtrain.config.tasks import find_task, list_tasks
from jaxtrain.optim.settings import OptimizerSettings
from jaxtrain.schema import Options, defaults_of, flatten
from jaxtrain.settings import Settings

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"

INTRODUCTION = """\
# Settings

Set a key with `--config.KEY=VALUE`. These are the defaults before a recipe changes them. A key
marked † leaves the trained weights alone, so it may change when a run resumes. A task's
table repeats a shared key only if its default differs. `discriminator_optimizer` has the keys of
`optimizer`.
`scripts/document_settings.py` writes this page.
"""


class _WithOptimizer(Options):
    optimizer: OptimizerSettings = OptimizerSettings()


def table(schema: type[Options], without: Iterable[str] = ()) -> str:
    defaults, free, skipped = flatten(defaults_of(schema)), schema.operational_keys(), set(without)
    lines = ["| key | default | meaning |", "|---|---|---|"]
    for key, field in schema.walk():
        if key not in skipped:
            meaning = " ".join((field.description or "").split())
            default = (
                "" if field.is_required() and not defaults[key] else _show(defaults.get(key, {}))
            )
            lines.append(f"| `{key}`{' †' * (key in free)} | {default} | {meaning} |")
    return "\n".join(lines)


def _show(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_show, value))
    return f"`{value:g}`" if isinstance(value, float) else f"`{value}`"


def render() -> str:
    sections = {
        "Every task": table(Settings),
        "Optimizers": table(_WithOptimizer),
    }
    shared = flatten(defaults_of(Settings) | defaults_of(_WithOptimizer))
    names: dict[type[Options], list[str]] = {}
    for name in list_tasks():
        names.setdefault(find_task(name).Settings, []).append(f"`{name}`")
    for schema, tasks in names.items():
        title = f"The {' and '.join(tasks)} task{'s' * (len(tasks) > 1)}"
        own = flatten(defaults_of(schema))
        repeated = [
            key
            for key, _ in schema.walk()
            if key.startswith("discriminator_optimizer.")
            or (key in shared and own[key] == shared[key])
            or (key.startswith("optimizer.") and key not in own)
        ]
        sections[title] = table(schema, without=repeated)
    return INTRODUCTION + "".join(f"\n## {title}\n\n{body}\n" for title, body in sections.items())


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
