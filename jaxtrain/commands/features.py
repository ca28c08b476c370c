"""Write the features of chosen layers to HDF5, and find the images that excite each position.

examples:
  jaxtrain features runs/pets --output=val.h5 --pool=avg
  jaxtrain features runs/pets --output=new.h5 --pool=avg --images=new_photos
  jaxtrain features runs/topo --output=val.h5 --layers='stages.1.*' --top_images=4
"""

import argparse
from typing import Any

from jaxtrain.commands.run_arguments import (
    add_overwrite,
    add_split,
    add_weights,
    guarded,
    open_stored,
    open_with_split,
    positive,
    user_path,
)
from jaxtrain.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights(parser)
    add_split(parser)
    add = parser.add_argument
    add("--images", type=user_path, metavar="PATH", help="unlabelled images, instead of a split")
    add("--output", type=user_path, required=True, metavar="FILE", help="an .h5 or .hdf5 file")
    add("--layers", metavar="A,B", help="names, or patterns with *; default: the last block")
    add("--pool", choices=("avg", "max"), help="over the positions; default: keep them all")
    add("--top_images", type=positive, metavar="K", help="each position's K strongest images")
    add("--channel", type=int, metavar="N", help="rank those by one channel, not by the norm")
    add_overwrite(parser)


@guarded
def run(arguments: argparse.Namespace) -> None:
    from jaxtrain.console import log
    from jaxtrain.data.images import find_images
    from jaxtrain.results.features import Request, write_features
    from jaxtrain.training.capabilities import HasFeatures

    output = arguments.output
    if output.suffix.lower() not in (".h5", ".hdf5"):
        raise UsageError(f"'{output}' would be an HDF5 file. End it in .h5 or .hdf5.")
    if arguments.images and (arguments.data or arguments.split):
        raise UsageError("--images takes the place of --data and --split. Give one or the other.")
    if arguments.channel is not None and not arguments.top_images:
        raise UsageError("--channel ranks the images of --top_images. Give that too.")
    if arguments.images:
        stored, split = open_stored(arguments), ""
    else:
        stored, split = open_with_split(arguments)
    task = stored.task
    if not isinstance(task, HasFeatures):
        raise UsageError(
            f"The task '{task.settings.task}' offers no features: it is no jaxtrain.HasFeatures."
        )

    examples: Any
    if arguments.images:
        examples = task.unlabelled(list(find_images(arguments.images).values()))
    else:
        examples = task.examples(split, training=False)
    patterns = (arguments.layers or "").replace(",", " ").split()
    request = Request(patterns, arguments.pool, arguments.top_images, arguments.channel)
    with stored.loaded("Features", ema=arguments.ema) as model:
        classes = task.describe().get("classes", ())
        for line in write_features(output, model, task, examples, request, classes):
            log.info(line)
