"""The code blocks of the manual, and a reader who types them in."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.conftest import ROOT

DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]

_BLOCK = re.compile(
    r"(?:`(?P<file>\w+\.(?:py|yaml))`:\n\n|(?P<exempt><!-- not tested: .* -->)\n)?"
    r"^```(?P<language>\w*)\n(?P<code>(?s:.*?))^```",
    re.MULTILINE,
)


class Block(NamedTuple):
    file: str | None
    exempt: str | None
    language: str
    code: str


def blocks(page):
    return [Block(**found.groupdict()) for found in _BLOCK.finditer(Path(page).read_text())]


def shell(code):
    """In a real shell, with one device and the compiler's own options, as a reader has them."""
    hidden = "JAX_NUM_CPU_DEVICES", "XLA_FLAGS"
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    options = {"env": environment, "text": True, "stdout": subprocess.PIPE, "timeout": 1800}
    result = subprocess.run(["bash", "-ec", code], stderr=subprocess.STDOUT, **options)
    assert result.returncode == 0, f"{code}\n{result.stdout}"
    return result.stdout


def follow(page, languages=("sh", "python")):
    """Returns what its commands printed, and the variables that its Python left."""
    printed, exports, variables = "", "", {}
    for block in blocks(DOCS / page):
        if block.file:
            Path(block.file).write_text(block.code)
        elif block.exempt or block.language not in languages:
            continue
        elif block.language == "python":
            exec(block.code, variables)
        else:
            printed += shell(exports + block.code)
            exports += "".join(re.findall(r"(?m)^export .*\n", block.code))
    return printed, variables
