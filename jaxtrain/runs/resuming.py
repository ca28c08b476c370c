"""Finding the checkpoint that a run continues from, and taking it up."""

import secrets
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxtrain.cluster import job
from jaxtrain.console import log
from jaxtrain.errors import UsageError
from jaxtrain.runs.checkpoint import Checkpoint, DamagedCheckpointError
from jaxtrain.runs.folder import RunFolder, find_checkpoint
from jaxtrain.settings import Settings
from jaxtrain.training.outputs import Record
from jaxtrain.training.plan import Plan
from jaxtrain.training.sharding import place
from jaxtrain.training.splits import History
from jaxtrain.training.state import TrainState


def latest_intact(folder: RunFolder) -> Checkpoint | None:
    """Process 0 reads and verifies, and the others follow its choice."""
    step = job.exchange(_choose(folder) if job.is_primary() else None)[0]
    return None if step is None else replace(folder.checkpoint(step), verified=True)


def find_history(
    settings: Settings, latest: Checkpoint | None = None, allow_changes: bool = False
) -> History:
    """That of the checkpoint to resume, or else of the runs that the first weights come from."""
    if latest:
        records = [latest.data] if latest.data else []
        return History(
            records, None if allow_changes else latest.path, latest.record.steps_per_epoch
        )
    sources = filter(None, (settings.init_from, settings.finetune.rewind_to))
    runs = [source for source in sources if Path(source).expanduser().is_dir()]
    return History([record for run in runs if (record := find_checkpoint(run).data)])


def check_nothing_is_lost(plan: Plan, folder: RunFolder) -> None:
    """Before a run without a checkpoint starts at step 0, which empties its metrics.

    That is right after a crash before the first save, which must end before the second begins.
    """
    reached = max((row["step"] for row in folder.rows()), default=0)
    if folder.summary.exists() or 0 < 2 * plan.checkpoints.period < reached:
        raise UsageError(
            f"The run in '{folder.path}' has results, but its checkpoints are gone, so it cannot "
            f"resume. Put them back in '{folder.checkpoints}', choose another --workdir, or "
            "delete the run with --overwrite."
        )


def resume(plan: Plan, checkpoint: Checkpoint) -> tuple[TrainState, Record]:
    state = checkpoint.restore(plan.program)
    # --allow_changes may have brought other settings.
    seed = place(np.array(plan.settings.seed, np.uint32), plan.program.model.partitioner.replicated)
    config, epoch = plan.settings.to_json(), plan.length.steps_per_epoch
    record = replace(checkpoint.record, config=config, steps_per_epoch=epoch)
    return state._replace(seed=seed), record


def check_description(plan: Plan, checkpoint: Checkpoint) -> None:
    """The data may have changed under the same settings: a class folder was renamed, say."""
    now = plan.task.describe()
    stored = type(plan.task)(plan.settings, checkpoint.record.description).describe()
    if changed := [key for key, value in stored.items() if now.get(key) != value]:
        raise UsageError(
            f"This run and '{checkpoint.path}' differ in their {' and '.join(changed)}. Restore "
            "the data and settings that it was made with, or start a new run with 'init_from'. "
            "If it was imported without its data, import it again with them."
        )
    ours = plan.length.steps_per_epoch
    if (theirs := checkpoint.record.last.get("source_epoch_length", ours)) != ours:
        raise UsageError(
            f"'{checkpoint.path}' was imported without its data. An epoch had {theirs:,} updates "
            f"in the original run and has {ours:,} with these data, so the imported step is wrong. "
            "Import it again with the data."
        )


def _choose(folder: RunFolder) -> int | None:
    """The latest step that is whole. Later ones are set aside, never deleted."""
    damaged: dict[int, DamagedCheckpointError] = {}
    for step in reversed(folder.steps()):
        try:
            _ = folder.checkpoint(step).record
        except DamagedCheckpointError as error:
            damaged[step] = error
            continue
        for later, reason in damaged.items():
            aside = folder.checkpoints / f"{later}.damaged-{secrets.token_hex(2)}"
            folder.checkpoint(later).path.rename(aside)
            log.warning(
                f"{reason.finding} It was renamed to '{aside.name}', and the run resumes from step "
                f"{step}."
            )
        return step
    if damaged:
        raise UsageError(
            f"{damaged[max(damaged)].finding} The run has no intact checkpoint. Restore one from a "
            "backup, or start from scratch with --overwrite."
        )
    return None
