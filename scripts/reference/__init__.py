"""The pages of the reference that are written from the code: `python -m scripts.reference`."""

from collections.abc import Iterator
from pathlib import Path

from scripts.reference import commands, models, python, settings

FOLDER = Path(__file__).parents[2] / "docs" / "reference"

_NOTICE = "<!-- Do not edit this page. `python -m scripts.reference` writes it from the code. -->"


def pages() -> Iterator[tuple[Path, str]]:
    """Each page's path, and the text that it should have."""
    for module in (commands, models, python, settings):
        name = module.__name__.rpartition(".")[2]
        yield FOLDER / f"{name}.md", "\n\n".join([_NOTICE, *filter(None, module.blocks())]) + "\n"
