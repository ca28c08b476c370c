"""Time the same work in jaxtrain and in PyTorch. It needs Linux, and the `parity` extra.

    python scripts/benchmark.py [CASE ...] [--runs=N] [--json] [--profile]

docs/reference/performance.md describes the method.
"""

import argparse
import json
import os
import statistics
import tempfile
from typing import Any

from jaxtrain.backends.cuda import driver
from jaxtrain.errors import UsageError
from parity.speed.cases import CASES, ONLY_BY_NAME
from parity.speed.comparison import compare


def describe(result: dict[str, Any]) -> str:
    low, high = result["speedup_range"]
    lines = [
        f"{result['case']} on {result['device']} {result.get('precision', '')}",
        f"  {result['speedup']:.2f} × the speed of '{result['baseline']}' ({low:.2f} to {high:.2f} "
        f"by round), in {result['memory_ratio']:.2f} × its memory",
    ]
    for name, side in result["sides"].items():
        seconds = side["seconds"]
        line = (
            f"  {name:<9}{side['images_per_second']:8.1f} images/s  {seconds['median']:.3f} s "
            f"({seconds['min']:.3f} to {seconds['max']:.3f})  {side['peak_memory_gib']:.2f} GiB"
        )
        if "matmul_share" in side:
            line += (
                f"  start {side['compile_seconds']:.0f} s  first loss {side['first_loss']:.5f}  "
                f"{side['matmul_share']:.0%} of {result['matmul_gflops']:.0f} GFLOP/s"
            )
        lines.append(line)
    lines += [f"  {op['share']:6.1%}  {op['operation']}" for op in result.get("costliest", ())]
    return "\n".join(lines)


def measure(case: str, arguments: argparse.Namespace) -> None:
    options = {"profile": arguments.profile, "torch_compile": not arguments.no_compile}
    speedups = []
    for _ in range(arguments.runs):
        result = compare(case, arguments.rounds, **options)
        print(json.dumps(result) if arguments.json else describe(result), flush=True)
        speedups.append(result["speedup"])
    if len(speedups) > 1 and not arguments.json:
        spread = f"{min(speedups):.2f} to {max(speedups):.2f}"
        print(f"{case}: the median of the runs is {statistics.median(speedups):.2f} × ({spread})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"Any of {', '.join(CASES)}.")
    add("--json", action="store_true", help="Print a line of JSON for each run of a case.")
    add("--profile", action="store_true", help="List jaxtrain's costliest operations.")
    add("--rounds", type=int, default=7, help="Timed turns of each side. The default is 7.")
    add("--runs", type=int, default=1, help="Repeat each case this often, in new processes.")
    add("--no_compile", action="store_true", help="Leave out torch.compile, which takes minutes.")
    arguments = parser.parse_args()
    if unknown := [case for case in arguments.cases if case not in CASES]:
        parser.error(f"unknown case '{unknown[0]}'. Choose from: {', '.join(CASES)}.")
    if min(arguments.rounds, arguments.runs) < 1:
        parser.error("--rounds and --runs must be at least 1.")
    driver.skip_idle_plugin()
    with tempfile.TemporaryDirectory() as cache:
        # torch.compile takes minutes, so later runs of a case reuse the kernels of the first.
        for case in arguments.cases or [case for case in CASES if case not in ONLY_BY_NAME]:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{cache}/{case}"
            try:
                measure(case, arguments)
            except UsageError as error:
                parser.exit(error.exit_status, f"error: {error}\n")


if __name__ == "__main__":
    main()
