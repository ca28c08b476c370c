"""The page of commands, from their parsers."""

import argparse
import re
import textwrap
from collections.abc import Iterator

from jaxtrain.commands import build_parser
from scripts.reference.tables import table

_INTRODUCTION = """\
# Commands

Each command is run as `jaxtrain COMMAND`, and prints its part of this page with `--help`.
`python -m jaxtrain.main` is the same as `jaxtrain train`. Most commands also take
[settings](settings.md), written as `--config.KEY=VALUE`."""


def blocks() -> Iterator[str]:
    _, parsers = build_parser()
    yield _INTRODUCTION
    summaries = [(f"[`{name}`](#{name})", p.description or "") for name, p in parsers.items()]
    yield table(("command", "what it does"), summaries)
    for name, parser in parsers.items():
        yield f"## {name}"
        yield parser.description or ""
        examples = (parser.epilog or "").removeprefix("examples:\n")
        yield f"```sh\n{textwrap.dedent(examples).strip()}\n```"
        yield table(("argument", "meaning"), [_row(a) for a in parser._actions if a.dest != "help"])


def _row(action: argparse.Action) -> tuple[str, str]:
    if not action.help:
        raise ValueError(f"The argument {action.dest} needs a help text.")
    meaning = re.sub(r"--[\w.=]*\w|\*", r"`\g<0>`", action.help)
    values = list(action.choices or str(action.metavar or action.dest.upper()).split("|"))
    flag = "".join(action.option_strings[:1])
    if flag and action.nargs == 0:
        return f"`{flag}`", meaning
    first, *others = values
    label = ", ".join(f"`{v}`" for v in [f"{flag}={first}" if flag else first, *others])
    return label, meaning + " It is required." * bool(flag and action.required)
