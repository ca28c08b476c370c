"""Count a run's edges, export them, or remove its dead nodes. The last line is JSON.

examples:
  jaxtrain wiring runs/dnw
  jaxtrain wiring runs/dnw --output=edges.csv --step=best
  jaxtrain wiring runs/mobilenet --shrink=runs/mobilenet-live
"""

import argparse
from pathlib import Path

from jaxtrain.commands.arguments import add_run
from jaxtrain.commands.run_arguments import add_overwrite, guarded, open_stored, protect_data


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add = parser.add_argument
    add("--output", type=Path, metavar="FILE", help="for the edge list: .csv, .tsv or .jsonl")
    add("--shrink", type=Path, metavar="RUN", help="a new run, of the model without dead nodes")
    add_overwrite(parser)


@guarded
def run(arguments: argparse.Namespace) -> None:
    from jaxtrain.console import log
    from jaxtrain.results.tables import as_json, print_table, write_table
    from jaxtrain.systems.dnw.wiring import Wiring

    stored = open_stored(arguments)
    if arguments.output:
        protect_data(arguments.output, stored)
    wiring = Wiring(stored)
    if arguments.output:
        count = write_table(arguments.output.expanduser(), wiring.edge_list())
        log.info(f"Wrote {count:,} edges to '{arguments.output}'.")
    if arguments.shrink:  # last, since a command that failed after it could not be repeated
        wiring.shrink(arguments.shrink.expanduser())
    print_table(wiring.table())
    print(as_json(wiring.counts()))
