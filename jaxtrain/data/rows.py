"""Images that a library, or a user's function, gives as a sequence of rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxtrain.data.decoding import Stored


@dataclass(frozen=True)
class Rows:
    rows: Any
    image_of: Callable[[Any], Stored]
    """From a row to its image. Workers get a pickled copy, so it cannot be a lambda."""
    origin: str

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Stored:
        return self.image_of(self.rows[index])

    def name(self, index: int) -> str:
        return f"{self.origin}#{index}"
