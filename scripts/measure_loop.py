"""What the real loop adds to the bare step, how soon a restart trains, and whether memory grows.

    python scripts/measure_loop.py

It trains the benchmark's `topomoe_tiny_2s` on the digits, and the default recipe for the memory.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jaxtrain.backends.cuda import driver
from parity.speed.cases import UPDATES
from parity.speed.sides import Side

CASE, STEPS = "topomoe_tiny_2s", 40


def train(
    config: str, run: Path, *flags: str, rival: Side | None = None
) -> tuple[list[tuple[float, dict]], str]:
    """Each training row with the seconds from the command to when it appeared, and the log.

    After each row the run and its clock stop for a turn of `rival`, so both meet the same noise.
    """
    command = [sys.executable, "-m", "jaxtrain.main", f"--config={config}", f"--workdir={run}"]
    environment = os.environ | {"XDG_CACHE_HOME": str(run.parent), "JAX_LOG_COMPILES": "1"}
    start, times, lines = time.perf_counter(), [], []
    with subprocess.Popen(
        [*command, *flags], env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        for line in process.stderr or ():
            lines.append(line)
            if not line.startswith("train step"):
                continue
            times.append(time.perf_counter() - start)
            if rival:
                process.send_signal(signal.SIGSTOP)
                try:
                    rival.take_turn()
                finally:
                    process.send_signal(signal.SIGCONT)
                start = time.perf_counter() - times[-1]
    if process.returncode:
        sys.exit("".join(lines[-20:]))
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    trained = [row for row in rows if row["split"] == "train"]
    return list(zip(times, trained[-len(times) :], strict=True)), "".join(lines)


def main() -> None:
    driver.skip_idle_plugin()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = {"steps": STEPS, "log_every": 1, "checkpoint_every": STEPS // 2, "figures": ()}
        config = folder / "config.json"
        config.write_text(json.dumps(UPDATES[CASE] | settings | {"data": {"val_split": None}}))

        bare = Side("parity.speed.jax_update:JaxUpdate", CASE, folder)
        rows, log = train(str(config), folder / "run", rival=bare)
        bare.close()
        seconds = (rows[-1][0] - rows[2][0]) / (len(rows) - 3)
        share = statistics.mean(bare.times) / seconds
        print(f"With a row each update and a checkpoint, the loop keeps {share:.0%} of the rate.")
        print(f"The step was compiled {log.count('Compiling jit(__call__)')} time(s).")

        (folder / "run/checkpoints" / str(STEPS)).rename(folder / "aside")
        rows, _ = train(str(config), folder / "run", "--config.checkpoint_every=0")
        print(f"A restart finishes its first update {rows[0][0]:.1f} s after the command.")

        rows, _ = train("configs/topomoe.py", folder / "long", "--config.epochs=50")
        early, late = rows[len(rows) // 10][1], rows[-2][1]
        print(
            f"Peak memory is {early['memory_gib']:.3f} GiB at step {early['step']} and "
            f"{late['memory_gib']:.3f} GiB at step {late['step']}."
        )


if __name__ == "__main__":
    main()
