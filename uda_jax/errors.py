"""The errors that a user can act on. The command line prints them without a traceback."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Sequence


class InputError(ValueError):
    """A setting, file or folder is wrong. Raised before training starts."""


class TrainingError(RuntimeError):
    """A run could not continue: its loss was not finite, or memory or disk space ran out."""


class Preempted(SystemExit):
    """A run was interrupted from outside, for example by a preemption. Repeat the same call to resume it.

    If nothing catches it, the program ends with the exit code 75. `except Exception` does not catch it.
    """

    def __init__(self, message: str = "") -> None:
        super().__init__(message)
        self.code = 75  # EX_TEMPFAIL in sysexits.h.


@contextlib.contextmanager
def under_key(key: str) -> Iterator[None]:
    """Begins the message of any `InputError` with the setting that caused it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from error


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Returns the error for a name that is not in `known`. The message suggests the most similar known name."""
    known = list(known)
    nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    choices = f" Choose from: {', '.join(known)}." if len(known) <= 12 or not nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint}{choices}")


def first_few(items: Sequence[str], separator: str = ", ", limit: int = 8) -> str:
    """Joins the first `limit` items for use in a message, and says how many more there are."""
    rest = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return separator.join([*items[:limit], *rest])
