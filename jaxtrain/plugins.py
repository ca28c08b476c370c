"""Objects from outside the package, named as `module:attribute`.

A run stores the name, so a later command finds the same task or model again.
"""

import pkgutil
from typing import Any

from jaxtrain.errors import UsageError


def is_plugin(name: str) -> bool:
    return ":" in name


def import_plugin(name: str) -> Any:
    try:
        if not is_plugin(name):  # `trust` knows code by its colon
            raise ValueError("it has no colon")
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"Cannot import '{name}': {error}. Write it as module:attribute, and install the "
            "module or put its folder on PYTHONPATH."
        ) from error
