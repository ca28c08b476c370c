"""Read every image of a data set, and list its class counts and all its problems.

examples:
  jaxtrain check-data photos
  jaxtrain check-data scans/labels.csv --config.task=multilabel
  jaxtrain check-data --config=configs/topomoe.py:imagenet1k --config.data.source=/data/imagenet
"""

import argparse

from jaxtrain.commands.arguments import add_trust
from jaxtrain.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="PATH", help="default: the recipe's source")
    parser.add_argument("--data", metavar="PATH", help="the same as PATH")
    parser.add_argument(
        "--config",
        metavar="FILE[:VARIANT]",
        help="a recipe; with or without one, change settings with --config.KEY=VALUE",
    )
    add_trust(parser)
    parser.set_defaults(overrides={})


def run(arguments: argparse.Namespace) -> None:
    overrides = dict(arguments.overrides)
    if source := arguments.source or arguments.data:
        overrides["data.source"] = source
    if not (arguments.config or "data.source" in overrides):
        raise UsageError("Give the PATH of the data, or a recipe with --config. See --help.")

    from jaxtrain import default_config, load_config
    from jaxtrain.config.overrides import apply_overrides
    from jaxtrain.config.tasks import create_task
    from jaxtrain.results.tables import print_table, printable
    from jaxtrain.training.capabilities import ChecksData

    if arguments.config:
        config = load_config(arguments.config, overrides, trust_code=arguments.trust_code).to_dict()
    else:
        defaults = default_config(overrides.get("task", "classification")).to_dict()
        config = apply_overrides(defaults, overrides)
    task = create_task(config)
    if not isinstance(task, ChecksData):
        raise UsageError(
            f"The task '{config['task']}' checks no data: it is no jaxtrain.ChecksData."
        )

    findings = task.check_data()
    print_table(findings.table)
    for kind, lines in (("note", findings.notes), ("problem", findings.problems)):
        for line in lines:
            print(f"{kind}: {printable(line)}", flush=True)
    if count := len(findings.problems):
        raise UsageError(f"The data have {count:,} problem{'s' * (count > 1)}, listed above.")
    print("No problems.")
