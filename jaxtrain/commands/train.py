"""Train a recipe, or resume it if its folder has a checkpoint.

examples:
  python -m jaxtrain.main --config=configs/topomoe.py
  python -m jaxtrain.main --config=configs/topomoe.py --workdir=runs/soft \\
      --config.model.name=softmoe --config.optimizer.lr=1e-3 --config.epochs=5
  python -m jaxtrain.main --config=configs/topomoe.py --dry_run --target=h100:8
  srun python -m jaxtrain.main --config=configs/topomoe.py:imagenet1k \\
      --config.data.source=/data/imagenet --config.sharding=fsdp
"""

import argparse
import json
import os
from contextlib import ExitStack

from jaxtrain.backends.cuda import driver
from jaxtrain.cluster import preemption
from jaxtrain.cluster.launch import Launch, detect
from jaxtrain.commands.arguments import add_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--workdir", metavar="RUN", help="default: runs/RECIPE-HASH")
    parser.add_argument(
        "--dry_run",
        action="store_true",
        help="check the config and the data, and print the steps, parameters and memory",
    )
    parser.add_argument(
        "--target",
        metavar="GPU[:N]",
        help="make the dry run for N GPUs that this machine need not have: a100, h100 or h200",
    )
    parser.add_argument(
        "--hlo", metavar="FILE", help="in a dry run, write the compiled step's text to this file"
    )
    used = parser.add_argument_group("in a used folder").add_mutually_exclusive_group()
    used.add_argument("--overwrite", action="store_true", help="delete its run and start anew")
    used.add_argument(
        "--allow_changes",
        action="store_true",
        help="continue its run although settings that affect results differ",
    )
    job = parser.add_argument_group(
        "several processes", "Slurm, Open MPI and torchrun need none of these."
    )
    job.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    job.add_argument("--num_processes", type=int, metavar="N")
    job.add_argument("--process_id", type=int, metavar="I", help="from 0")
    job.add_argument("--local_device_ids", type=numbers, metavar="I,J", help="this process's GPUs")
    job.add_argument(
        "--startup_timeout",
        type=int,
        metavar="SECONDS",
        help=f"how long to wait for the others (default: {Launch.startup_timeout})",
    )


def numbers(text: str) -> tuple[int, ...]:
    return tuple(int(word) for word in text.split(","))


@preemption.recording()  # starting takes seconds, in which a signal must not kill the process
def run(arguments: argparse.Namespace) -> None:
    launch = detect(
        os.environ,
        coordinator=arguments.coordinator,
        num_processes=arguments.num_processes,
        process_id=arguments.process_id,
        local_device_ids=arguments.local_device_ids,
        startup_timeout=arguments.startup_timeout,
    )
    if arguments.target:
        driver.keep_to_cpu()  # a plan takes no real GPU from others

    from jaxtrain import load_config
    from jaxtrain.api import train_in_job
    from jaxtrain.backends.cpu import heap
    from jaxtrain.cluster import job
    from jaxtrain.runs.stored_models import models_to_train

    with ExitStack() as stack:
        stack.enter_context(models_to_train(None if arguments.overwrite else arguments.workdir))
        config = load_config(arguments.config, arguments.overrides, trust_code=arguments.trust_code)
        if arguments.owns_process and config.get("cpu_tuning", True):
            stack.enter_context(heap.keeping_freed_memory())
        job.join(launch)
        summary = train_in_job(
            config.to_dict(),
            arguments.workdir,
            arguments.dry_run,
            target=arguments.target,
            hlo=arguments.hlo,
            overwrite=arguments.overwrite,
            allow_changes=arguments.allow_changes,
        )
    if arguments.target:
        print(json.dumps(summary))
