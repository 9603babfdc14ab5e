"""Fetching a dataset's file into the cache, once."""

import hashlib
import http.client
import logging
import urllib.request
from pathlib import Path, PurePosixPath

from uda_jax._errors import InputError
from uda_jax._files import atomically
from uda_jax._progress import progress_bar
from uda_jax.data._cache import cache_entry

_log = logging.getLogger(__name__)


def download(url: str, sha256: str) -> Path:
    """The path of the file, which keeps its name. Nothing is kept of a download that fails or has other content."""
    name = PurePosixPath(url).name
    entry = cache_entry("downloads", sha256)
    remedy = "Try again, or get a copy in another way and set data.root to its folder."
    if not entry.exists():
        _log.info("Downloading %s.", url)
        with atomically(entry) as scratch:
            try:
                content = _fetch(url, name)
            except (OSError, http.client.HTTPException) as error:
                raise InputError(f"Could not download {url} ({error}). {remedy}") from error
            if hashlib.sha256(content).hexdigest() != sha256:
                raise InputError(f"The download of {url} does not have the official file's checksum. {remedy}")
            scratch.mkdir()
            (scratch / name).write_bytes(content)
    return entry / name


def _fetch(url: str, name: str) -> bytearray:
    content = bytearray()
    with (
        urllib.request.urlopen(url, timeout=30) as response,
        progress_bar(name, (response.length or 0) // 1000, "kB") as bar,
    ):
        while block := response.read(100_000):
            content += block
            bar.update(len(block) // 1000)
    return content
