"""The failures that end a command with a message instead of a traceback."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ReportedError(Exception):
    """A failure whose message says all that the user needs."""

    exit_status = 1


class UsageError(ReportedError, ValueError):
    """A user's mistake. The message names the file or key, the cause and the remedy."""

    exit_status = 2


class DivergedError(ReportedError, FloatingPointError):
    """The loss, the gradients or the weights stopped being finite."""

    exit_status = 3


class SaveError(ReportedError):
    """A checkpoint could not be written, or the disk is full. Earlier checkpoints are intact."""

    exit_status = 4


class StoppedError(ReportedError):
    """A signal asked for a stop, and the run was saved."""

    exit_status = 75  # EX_TEMPFAIL: try again


@contextmanager
def reporting_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        place = f" while writing '{error.filename}'" if error.filename else ""
        raise SaveError(
            f"The disk is full{place}: {error.strerror}. Free some space, and repeat the command. "
            "A run resumes from its last checkpoint."
        ) from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest of `choices`, or lists them when none is close."""
    choices = list(choices)
    if close := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(choices)}."


def abridge(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, and how many more there are."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + rest


def headline(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]]).rstrip(".")


def is_out_of_memory(error: BaseException) -> bool:
    """XLA has no type for it, and words it differently on each kind of device."""
    text = str(error).lower()
    said = "out of memory" in text or ("resource_exhausted" in text and "alloc" in text)
    return isinstance(error, MemoryError) or (said and not isinstance(error, ReportedError))
