"""A run's folder: what is in it, and whether a command may use it."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxtrain.errors import UsageError, abridge
from jaxtrain.files import replacing, write_json
from jaxtrain.settings import Settings
from jaxtrain.training.checkpoint import RECORD, Checkpoint
from jaxtrain.training.claim import LOCK_FILES

# What a run writes, and so all that starting over may delete.
_PRODUCTS = (
    "checkpoints",
    "evaluations",
    "figures",
    "metrics.jsonl",
    "outputs",
    "retrievals",
    "summary.json",
    "tensorboard",
    "wandb-id.txt",
    "train.log",
    "train.*.log",
    "config.json",
)


_MEMBER = re.compile(r"(fold|bag)-([1-9]\d*)")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.checkpoints = self.path / "checkpoints"
        self.figures = self.path / "figures"
        self.outputs = self.path / "outputs"

    @classmethod
    def default(cls, settings: Settings) -> "RunFolder":
        name = settings.name or settings.task.rpartition(":")[2].lower()
        return cls(Path(settings.out_dir) / f"{name}-{settings.digest()}")

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in ascending order."""
        return sorted(int(p.name) for p in self.checkpoints.glob("*") if p.name.isdecimal())

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(self.checkpoints / str(step))

    def member(self, kind: str, number: int) -> "RunFolder":
        """The run of one `fold` or `bag`."""
        return RunFolder(self.path / f"{kind}-{number}")

    def members(self) -> list["RunFolder"]:
        """The folds or bags in here that have begun, in order."""
        found = filter(None, (_MEMBER.fullmatch(path.name) for path in self.path.glob("*-*")))
        runs = (self.member(m[1], int(m[2])) for m in sorted(found, key=lambda m: int(m[2])))
        return [run for run in runs if run.stored_config()]

    def rows(self) -> list[dict[str, Any]]:
        """The rows of metrics, without one that a crash tore."""
        rows = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else ():
            with suppress(ValueError):
                rows.append(json.loads(line))
        return rows

    def forget_scores(self, step: int) -> None:
        """Before a validation is repeated. A crash may have come between its rows and its save."""
        kept = [row for row in self.rows() if row["step"] != step or row["split"] == "train"]
        with replacing(self.metrics) as temporary:
            temporary.write_text("".join(json.dumps(row) + "\n" for row in kept))

    def log(self, process: int) -> Path:
        return self.path / (f"train.{process}.log" if process else "train.log")

    def check(self, settings: Settings, *, overwrite: bool, allow_changes: bool) -> None:
        """Refuse a folder whose content this run would spoil. Nothing is written."""
        stored = self.stored_config()
        if stored is None:
            if products := self._products():
                raise UsageError(
                    f"'{self.path}' is not a jaxtrain run, but has files that a run would replace: "
                    f"{abridge(path.name for path in products)}. Choose another --workdir."
                )
        elif not (overwrite or allow_changes) and (changes := _changes(stored, settings)):
            raise UsageError(
                f"'{self.path}' holds a run with other settings:\n"
                + "".join(f"  {change}\n" for change in changes)
                + "Choose another --workdir, continue that run with --allow_changes, "
                "or delete it with --overwrite."
            )

    def clear(self, in_use: Path | None = None) -> None:
        """Delete what an earlier run wrote, and its folds or bags. The user's other files stay.

        The folder `in_use` keeps its lock.
        """
        for member in self.members():
            member.clear(in_use)
            is_empty = {path.name for path in member.path.iterdir()} <= set(LOCK_FILES)
            if is_empty and not (in_use and in_use.is_relative_to(member.path)):
                shutil.rmtree(member.path)
        for path in self._products():
            _remove(path)

    def begin(self, settings: Settings) -> None:
        for leftover in self.checkpoints.glob(".*.partial"):
            _remove(leftover)
        write_json(self.config, settings.to_json())

    def _products(self) -> list[Path]:
        return [path for pattern in _PRODUCTS for path in self.path.glob(pattern)]

    def stored_config(self) -> dict[str, Any] | None:
        try:
            stored = json.loads(self.config.read_bytes())
        except (OSError, ValueError):
            return None
        return stored if isinstance(stored, dict) and {"task", "sharding"} <= set(stored) else None


def find_checkpoint(path: str | Path, step: str | int = "last") -> Checkpoint:
    """A checkpoint of the run at `path`: "last", "best", a step or "epoch=E".

    `path` may be one itself.
    """
    folder = RunFolder(path)
    if (folder.path / RECORD).is_file():
        return Checkpoint(folder.path)
    steps = folder.steps()
    if not steps and (members := folder.members()):
        raise UsageError(
            f"'{path}' holds several runs: {abridge(m.path.name for m in members)}. Give one, "
            f"such as '{Path(path, members[0].path.name)}'."
        )
    if not steps:
        cause = "has no checkpoint" if folder.path.exists() else "does not exist"
        raise UsageError(f"'{path}' {cause}. Give the folder of a run that has saved one.")
    last = folder.checkpoint(steps[-1])
    if step == "last":
        return last
    if step == "best":
        if not last.record.best:
            raise UsageError(f"'{path}' has not been validated, so it has no best. Use 'last'.")
        step = last.record.best["step"]
    if str(step).startswith("epoch="):
        step = _step_of_epoch(folder, last, int(str(step).removeprefix("epoch=")))
    if not str(step).isdecimal() or int(step) not in steps:
        raise UsageError(
            f"'{path}' has no checkpoint '{step}'. Choose from: last, best, {abridge(steps, 20)}."
        )
    return folder.checkpoint(int(step))


def _step_of_epoch(folder: RunFolder, last: Checkpoint, epoch: int) -> int:
    length = last.record.steps_per_epoch
    saved = {step // length: step for step in folder.steps() if length and not step % length}
    if epoch not in saved:
        raise UsageError(
            f"'{folder.path}' has no checkpoint of epoch {epoch}. It has the epochs: "
            f"{abridge(saved, 20) or 'none'}. A run keeps them all with 'keep_checkpoints' 0, "
            "and epoch 0 with 'keep_initial'."
        )
    return saved[epoch]


def _changes(stored: dict[str, Any], settings: Settings) -> list[str]:
    if stored["task"] != settings.task:
        return [f"task: {stored['task']!r} there, {settings.task!r} here"]
    # Parsing fills in the keys that were added since the run began.
    before, now = type(settings).parse(stored).decisive(), settings.decisive()
    return [
        f"{key}: {before.get(key)!r} there, {now.get(key)!r} here"
        for key in before | now
        if before.get(key) != now.get(key)
    ]


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
