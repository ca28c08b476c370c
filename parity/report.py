"""Comparisons, and the table that shows them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# The relative errors that float32 may show. docs/reference/parity.md explains them.
OUTPUT_BOUND = 1e-5
GRADIENT_BOUND = 1e-4


@dataclass(frozen=True)
class Check:
    """One comparison, which passes if its error is within its bound."""

    name: str
    error: float
    bound: float
    note: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.bound  # false for NaN

    def to_json(self) -> dict[str, Any]:
        error = self.error if math.isfinite(self.error) else None
        return vars(self) | {"error": error, "passed": self.passed}


@dataclass
class Report:
    """The results of all comparisons for one model. It prints as a table."""

    name: str
    """The name of the model or of the recorded case."""
    checks: list[Check] = field(default_factory=list)
    """The comparisons that decide whether the report passes."""
    layers: list[Check] = field(default_factory=list)
    """One comparison for each call of a layer, in the order in which PyTorch finished them."""
    curves: dict[str, list[float]] = field(default_factory=dict)
    """The loss at each update, under "jaxtrain" and "pytorch"."""
    obstacle: str | None = None
    """The reason why nothing could be compared, or None if the comparison ran."""

    @property
    def passed(self) -> bool:
        """Whether there is at least one check, and every check is within its bound."""
        return bool(self.checks) and all(check.passed for check in self.checks)

    @property
    def first_divergence(self) -> str | None:
        """The name of the first layer whose error exceeds its bound, or None."""
        return next((layer.name for layer in self.layers if not layer.passed), None)

    def to_json(self) -> dict[str, Any]:
        """Return the report as a dict for JSON, with None for numbers that are not finite."""
        return {
            "model": self.name,
            "passed": self.passed,
            "obstacle": self.obstacle,
            "first_divergence": self.first_divergence,
            "checks": [check.to_json() for check in self.checks],
            "layers": [layer.to_json() for layer in self.layers],
            "curves": {
                side: [loss if math.isfinite(loss) else None for loss in losses]
                for side, losses in self.curves.items()
            },
        }

    def __str__(self) -> str:
        lines = [self.name, self.obstacle or format_checks(self.checks)]
        if name := self.first_divergence:
            index = [layer.name for layer in self.layers].index(name)
            before = f"'{self.layers[index - 1].name}' still agrees" if index else "check its input"
            lines.append(f"  The first layer that diverges is '{name}'; {before}.")
        return "\n".join(lines)


def relative_error(ours: ArrayLike, expected: ArrayLike, least_norm: float = 0.0) -> float:
    """‖ours − expected‖ / max(‖expected‖, `least_norm`), and infinity for another shape."""
    ours, expected = np.asarray(ours, np.float64), np.asarray(expected, np.float64)
    if ours.shape != expected.shape:
        return math.inf
    norm = max(float(np.linalg.norm(expected)), least_norm)
    return float(np.linalg.norm(ours - expected) / (norm or 1))


def above_noise(bound: float, noise: float) -> float:
    """`bound`, unless PyTorch's own float32 error is more than a tenth of it."""
    return max(bound, 10 * noise) if math.isfinite(noise) else bound


def check_tensors(
    name: str, ours: Mapping[str, ArrayLike], expected: Mapping[str, np.ndarray], bound: float
) -> Check:
    """The worst of several tensors.

    One that is zero but for rounding, such as the gradient of a key's bias, has no relative
    error. So each tensor counts as at least a tenth as large as the typical one.
    """
    squares = sum(np.sum(np.square(array, dtype=np.float64)) for array in expected.values())
    least = 0.1 * math.sqrt(squares / sum(array.size for array in expected.values()))
    errors = {
        key: relative_error(ours[key], array, least * math.sqrt(array.size))
        for key, array in expected.items()
    }
    return worst(name, [Check(key, error, bound) for key, error in errors.items()])


def worst(name: str, checks: Iterable[Check]) -> Check:
    """One check for many. It passes if all do, and its note names the one nearest to failing."""
    checks = list(checks)
    found = max(checks, key=lambda c: (not c.passed, c.error / c.bound if c.bound else c.error))
    note = f"worst of {len(checks)}: {found.name}" if len(checks) > 1 and found.error else ""
    return replace(found, name=name, note=note)


def format_checks(checks: Iterable[Check]) -> str:
    checks = list(checks)
    width = max([30, *(len(check.name) + 2 for check in checks)])
    rows = [
        f"  {'ok' if c.passed else 'FAIL':<5}{c.name:<{width}}"
        f"{c.error:8.1e}{c.bound:9.1e}  {c.note}"
        for c in checks
    ]
    return "\n".join([f"{'error':>{width + 15}}{'bound':>9}", *map(str.rstrip, rows)])
