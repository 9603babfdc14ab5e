"""Where prepared data lies. An entry's name is a digest of all that it depends on, so entries never go stale."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from uda_jax._errors import InputError
from uda_jax._files import local_path

# Raise it when an entry's layout or the way in which it is computed changes.
FORMAT_VERSION = 1


def digest(value: Any) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def cache_entry(kind: str, *dependencies: Any) -> Path:
    """The path of an entry, which exists only once the entry is complete."""
    root = local_path("UDA_JAX_CACHE", os.environ.get("UDA_JAX_CACHE") or "~/.cache/uda_jax")
    entry = root / f"v{FORMAT_VERSION}" / kind / digest(dependencies)
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write the cache in {root} ({error.strerror}). Set UDA_JAX_CACHE to a folder that you can write to."
        ) from error
    return entry


def damaged(entry: Path) -> InputError:
    return InputError(f"The cache entry {entry} is damaged. Delete it, and the next run will prepare it again.")
