"""The version of each stored format, and the one place where a file's version is read."""

import contextlib
import zipfile
from collections.abc import Iterator

import safetensors

from uda_jax.errors import InputError
from uda_jax.storage.files import Location

# To change a format, raise its number here, and convert the earlier version in `uda_jax/migrations.py`.
VERSIONS = {"workdir": 1, "checkpoint": 3, "model": 3, "export": 2, "analysis": 1, "checksums": 1, "scores": 1}

_DAMAGE = ValueError, KeyError, TypeError, AttributeError, EOFError, zipfile.BadZipFile, safetensors.SafetensorError


def checked_version(version: int, kind: str, path: Location) -> int:
    """Returns the `format_version` that the file at `path` states, unless that is newer than this release knows."""
    if version > VERSIONS[kind]:
        raise InputError(f"{path} was written by a newer uda-jax. Upgrade uda-jax to open it.")
    return version


@contextlib.contextmanager
def reading(path: Location, remedy: str = "Restore it from a copy.") -> Iterator[None]:
    """Turns the errors that a damaged file causes in its reader into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing. {remedy}") from error
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged, or is not from uda-jax. {remedy}") from error
