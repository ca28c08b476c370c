"""Measure the time and memory that a run needs to reach its first step, as its files multiply.

    python scripts/measure_data_scale.py [COUNT ...] [--sources folder table pack]

The images are tiny files in a temporary folder, in 1,000 classes. Each figure is the median of
three runs.
"""

import argparse
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

CLASSES = 1000
SOURCES = {"folder": "images", "table": "labels.csv", "pack": "pack"}
TINY = {"img_size": 8, "patch_size": 4, "depths": 1, "embed_dim": 16}


def grow(root: Path, start: int, stop: int) -> None:
    """Add images to the class folders, and rows to the table."""
    picture = io.BytesIO()
    Image.new("RGB", (8, 8)).save(picture, "png")
    with (root / "labels.csv").open("a") as table:
        table.write("" if start else "file,label\n")
        for index in range(start, stop):
            number, label = divmod(index, CLASSES)
            folder = root / "images" / f"class{label}"
            if not number:
                folder.mkdir(parents=True)
            # The ending makes each file unique, since a run scores no copy of a training image.
            (folder / f"photo{number}.png").write_bytes(picture.getvalue() + b"%d" % index)
            table.write(f"images/{folder.name}/photo{number}.png,{folder.name}\n")


def first_step(source: Path, workdir: Path) -> tuple[float, float, float]:
    """From the start of a real training command to its first log line of a step."""
    # With a fixed length, all sizes share one compiled step.
    flags = {"data.source": source, "steps": 10_000, "log_every": 1}
    flags |= {f"model.{key}": value for key, value in TINY.items()}
    command = [sys.executable, "-m", "jaxtrain.main", "--config=configs/topomoe.py"]
    command += [f"--workdir={workdir}", "--overwrite"]
    command += [f"--config.{key}={value}" for key, value in flags.items()]
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        lines = []
        for line in process.stderr or ():
            if line.startswith("train step"):
                break
            lines.append(line)
        else:
            sys.exit("".join(lines))
        wall = time.perf_counter() - start
        process.kill()
        usage = os.wait4(process.pid, 0)[2]
    return wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("counts", nargs="*", type=int, default=[2000, 100_000, 1_000_000])
    parser.add_argument("--sources", nargs="+", choices=list(SOURCES), default=list(SOURCES))
    arguments = parser.parse_args()
    counts = sorted(arguments.counts)
    print("| source | files | wall s | CPU s | peak MiB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for start, stop in zip([0, *counts], counts, strict=False):
            grow(root, start, stop)
            if not start:
                first_step(root / "images", root / "run")  # fills the compilation cache
            if "pack" in arguments.sources:
                pack = ["pack", str(root / "images"), f"--output={root / 'pack'}", "--overwrite"]
                subprocess.run([sys.executable, "-m", "jaxtrain", *pack], check=True)
            for kind in arguments.sources:
                runs = [first_step(root / SOURCES[kind], root / "run") for _ in range(3)]
                wall, cpu, peak = map(statistics.median, zip(*runs, strict=True))
                print(f"| {kind} | {stop:,} | {wall:.1f} | {cpu:.1f} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
