"""Preparing a tfds builder in the cache, with neither TensorFlow nor the network."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import tensorflow_datasets as tfds

from uda_jax._files import atomically
from uda_jax.data._cache import cache_entry


def prepared(make_builder: Callable[..., tfds.core.DatasetBuilder], *dependencies: Any) -> tfds.core.DatasetBuilder:
    """The builder that `make_builder(data_dir=...)` returns, ready to be read."""
    entry = cache_entry("tfds", *dependencies)
    if not entry.exists():
        # tfds's messages speak of a download, and name the scratch folder.
        with (
            atomically(entry) as scratch,
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            download_config = tfds.download.DownloadConfig(try_download_gcs=False)
            make_builder(data_dir=scratch).download_and_prepare(download_config=download_config)
    return make_builder(data_dir=entry)
