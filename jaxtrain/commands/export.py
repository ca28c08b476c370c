"""Write a run's checkpoint for PyTorch.

examples:
  jaxtrain export runs/moved --output=ckpt.pt
  jaxtrain export runs/moved --output=model.safetensors --step=best --ema --dtype=bfloat16
"""

import argparse
from pathlib import Path

from jaxtrain.commands.arguments import add_run
from jaxtrain.commands.run_arguments import open_stored


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument(
        "--output",
        required=True,
        metavar="FILE",
        help=".pt or .pth for the original's checkpoint, .pth.tar for timm's, "
        ".safetensors for the weights",
    )
    parser.add_argument("--weights_only", action="store_true", help="write a bare state dict")
    parser.add_argument("--ema", action="store_true", help="write only the moving average")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="of the weights (default: float32)",
    )
    parser.add_argument("--legacy", action="store_true", help="the format of PyTorch before 1.6")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")


def run(arguments: argparse.Namespace) -> None:
    from jaxtrain.runs.exporting import check_output, export_run

    output = Path(arguments.output).expanduser()
    check_output(output, arguments.overwrite)
    export_run(
        open_stored(arguments),
        output,
        ema=arguments.ema,
        weights_only=arguments.weights_only,
        dtype=arguments.dtype,
        legacy=arguments.legacy,
        overwrite=arguments.overwrite,
    )
