"""Write a run's checkpoint for PyTorch, its weights, or an ONNX model.

examples:
  jaxtrain export runs/moved --output=ckpt.pt
  jaxtrain export runs/moved --output=model.safetensors --step=best --ema --dtype=bfloat16
  jaxtrain export runs/x4 --output=4x.onnx --dtype=float16
"""

import argparse
from pathlib import Path

from jaxtrain.commands.arguments import add_run
from jaxtrain.commands.run_arguments import open_stored, positive
from jaxtrain.errors import UsageError

_FOR_ONNX = "opset", "batch_size", "size"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument(
        "--output",
        required=True,
        metavar="FILE",
        help=".pt or .pth for the original's checkpoint, .pth.tar for timm's, "
        ".safetensors for the weights, or .onnx",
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
    onnx = parser.add_argument_group("ONNX")
    onnx.add_argument("--opset", type=int, metavar="N", help="from 13 to 21 (default: 17)")
    onnx.add_argument("--batch_size", type=positive, metavar="N", help="fix the batch size")
    onnx.add_argument("--size", type=size, metavar="HxW", help="fix an upscaler's input size")
    parser.set_defaults(overrides={})


def size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().partition("x")
    return positive(height), positive(width or height)


def run(arguments: argparse.Namespace) -> None:
    from jaxtrain.runs.deploying import Request, export_onnx
    from jaxtrain.runs.exporting import check_output, export_run

    output = Path(arguments.output).expanduser()
    check_output(output, arguments.overwrite)
    chosen = {key: v for key in _FOR_ONNX if (v := getattr(arguments, key)) is not None}
    if output.suffix.lower() == ".onnx":
        if arguments.legacy:
            raise UsageError("--legacy is a format of .pt and .pth files. Leave it out.")
        request = Request(arguments.dtype, **chosen)
        export_onnx(open_stored(arguments), output, request, ema=arguments.ema)
        return
    if chosen:
        raise UsageError(f"--{min(chosen)} is for ONNX. Leave it out, or end --output with .onnx.")
    export_run(
        open_stored(arguments),
        output,
        ema=arguments.ema,
        weights_only=arguments.weights_only,
        dtype=arguments.dtype,
        legacy=arguments.legacy,
        overwrite=arguments.overwrite,
    )
