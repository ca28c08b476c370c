"""Dividing the GPUs among the processes of a job."""

from collections import Counter
from collections.abc import Sequence

from jaxtrain.errors import UsageError, abridge


def divide(visible: Sequence[Sequence[str]]) -> list[range]:
    """Each process's share, as positions among the GPUs that it sees.

    Processes that see the same GPUs take equal parts. One to which its launcher shows GPUs of its
    own keeps them all. So no launcher's variables need to be understood.
    """
    sharers: dict[frozenset[str], list[int]] = {}
    for process, gpus in enumerate(visible):
        sharers.setdefault(frozenset(gpus), []).append(process)
    shares = []
    for process, gpus in enumerate(visible):
        group = sharers[frozenset(gpus)]
        each, place = len(gpus) // len(group), group.index(process)
        if gpus and not each:
            raise UsageError(
                f"The {len(group)} processes {abridge(group, 8)} have only {len(gpus)} "
                f"GPU{'s' * (len(gpus) > 1)} between them. Start at most one process for each GPU."
            )
        shares.append(range(place * each, (place + 1) * each))

    taken = [[gpus[i] for i in share] for gpus, share in zip(visible, shares, strict=True)]
    for gpu, count in Counter(gpu for gpus in taken for gpu in gpus).items():
        if count > 1:
            users = [process for process, gpus in enumerate(taken) if gpu in gpus]
            raise UsageError(
                f"The processes {abridge(users)} would share {gpu}. Let the processes of a host "
                "all see the same GPUs, or give each process its own GPUs with --local_device_ids."
            )
    return shares
