"""What the commands print."""

import logging
import os
import sys


def show(text: str) -> None:
    """Prints `text`. Characters that the terminal cannot show are escaped."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def show_log() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # Otherwise each of the hub's retries prints four lines.
    # tfds warns of every folder in which it finds nothing, and Orbax logs the traceback of errors that it raises too.
    # tifffile complains of tags that we do not read, without naming the file.
    for name in ("absl", "asyncio", "tifffile"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log = logging.getLogger("uda_jax")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
