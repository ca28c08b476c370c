"""A label table with a JSON object in each line, such as Hugging Face's `metadata.jsonl`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxtrain.data.sources.sheet import Sheet
from jaxtrain.data.text import clean, read_text
from jaxtrain.errors import UsageError


class JsonLines(Sheet):
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        lines = enumerate(read_text(path, encoding).split("\n"), start=1)
        self._objects = [(line, self._load(line, text)) for line, text in lines if text.strip()]
        if not self._objects:
            raise UsageError(f"'{path}' is empty. It needs a line for each image.")
        self.header = list(dict.fromkeys(key for _, row in self._objects for key in row))

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        for line, row in self._objects:
            yield line, [_cell(row.get(name)) for name in self.header]

    def _load(self, line: int, text: str) -> dict[str, Any]:
        try:
            row = json.loads(text)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise UsageError(
                f"'{self.path}', line {line}: it is not a JSON object. Write one on each line, "
                'as in {"file_name": "1.png", "label": "cat"}.'
            )
        return row


def _cell(value: Any) -> str:
    """As a CSV file would have it."""
    if isinstance(value, list):
        return f"[{', '.join(map(_cell, value))}]"
    return "" if value is None else clean(str(value))
