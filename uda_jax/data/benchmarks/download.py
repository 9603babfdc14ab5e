"""Downloads a dataset's file into the cache, once. An interrupted download continues from where it stopped."""

import contextlib
import hashlib
import http.client
import logging
import ssl
import time
import urllib.error
import urllib.request
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from uda_jax.data.cache import built, cache_entry, shared_entry
from uda_jax.errors import InputError
from uda_jax.progress import progress_bar
from uda_jax.storage.files import Location, is_complete

# This does not include every OSError, because a full disk raises one too and retrying would not help.
_NETWORK_ERRORS = (urllib.error.URLError, http.client.HTTPException, ssl.SSLError, ConnectionError, TimeoutError)
PAUSES = (1, 2, 4, 8, 16)  # The seconds to wait before each retry of a download that is making no progress.

_log = logging.getLogger(__name__)


class Download(NamedTuple):
    url: str
    sha256: str

    @property
    def path(self) -> Path:
        """The file's path on this host once it is complete and checked. It keeps its original name."""
        return cache_entry("downloads", self.sha256) / PurePosixPath(self.url).name

    @property
    def shared_path(self) -> Location:
        """The file's path in the cache that all hosts share."""
        return shared_entry(self.path.parent) / self.path.name

    @property
    def is_cached(self) -> bool:
        return self.path.exists() or is_complete(self.shared_path.parent)

    @property
    def bytes_received(self) -> int:
        return next((path.stat().st_size for path in (self.path, self._partial) if path.exists()), 0)

    @property
    def _partial(self) -> Path:
        return self.path.parent.with_suffix(".partial")

    def fetch(self) -> Path:
        built(self.path.parent, self._fetch_into)
        return self.path

    def _fetch_into(self, folder: Path) -> None:
        _log.info("Downloading %s.", self.url)
        remedy = "Try again, or get that file in another way and set data.root to its folder."
        pauses = iter(PAUSES)
        while True:
            before = self.bytes_received
            try:
                self._receive_the_rest()
                break
            except _NETWORK_ERRORS as error:
                if self.bytes_received > before:
                    pauses = iter(PAUSES)
                elif _may_pass(error) and (pause := next(pauses, None)) is not None:
                    _log.info("The download failed (%s). Trying again in %g s.", error, pause)
                    time.sleep(pause)
                else:
                    raise InputError(f"Could not download {self.url} ({error}). {remedy}") from error
        with self._partial.open("rb") as file:
            official = hashlib.file_digest(file, "sha256").hexdigest() == self.sha256
        if not official:
            self._partial.unlink()
            raise InputError(f"The download of {self.url} does not have the official file's checksum. {remedy}")
        self._partial.rename(folder / self.path.name)

    def _receive_the_rest(self) -> None:
        start = self.bytes_received
        request = urllib.request.Request(self.url, headers={"Range": f"bytes={start}-"} if start else {})
        try:
            response = urllib.request.urlopen(request, timeout=30)
        except urllib.error.HTTPError as error:
            if start and error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # Already complete.
                return
            raise
        start *= response.status == http.HTTPStatus.PARTIAL_CONTENT  # Some servers send the whole file again.
        total = start + (response.length or 0)
        with (
            contextlib.closing(response),
            self._partial.open("ab" if start else "wb") as file,
            progress_bar(self.path.name, total // 1000, "kB", initial=start // 1000) as bar,
        ):
            while block := response.read1(1_000_000):
                file.write(block)
                bar.update(file.tell() // 1000 - bar.n)
            if file.tell() < total:
                raise ConnectionError("the connection was closed early")


def _may_pass(error: Exception) -> bool:
    """Whether a retry may succeed. A server that lacks the file, or refuses to send it, would answer the same again."""
    if not isinstance(error, urllib.error.HTTPError):
        return True
    return error.code >= 500 or error.code in (http.HTTPStatus.REQUEST_TIMEOUT, http.HTTPStatus.TOO_MANY_REQUESTS)
