"""Preparing a tfds builder in the cache and reading its records, without TensorFlow or tfds's public bucket."""

import contextlib
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

from uda_jax.data.cache import built, cache_entry


def prepared(
    make_builder: Callable[..., tfds.core.DatasetBuilder], *dependencies: Any, **download_options: Any
) -> tfds.core.DatasetBuilder:
    """The builder that `make_builder(data_dir=...)` returns, ready to be read."""

    def build(folder: Path) -> None:
        config = tfds.download.DownloadConfig(try_download_gcs=False, **download_options)
        with contextlib.redirect_stdout(io.StringIO()):  # tfds's messages name the scratch folder.
            make_builder(data_dir=folder).download_and_prepare(download_config=config)

    return make_builder(data_dir=built(cache_entry("tfds", *dependencies), build, shared=False))


def records(builder: tfds.core.DatasetBuilder, split: str) -> Sequence[bytes]:
    return builder.as_data_source(split=split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)


def stored_values(record: bytes) -> Any:
    """Each feature's `bytes_list` or `int64_list`, by its name. Nothing is decoded, so an image is its file's bytes."""
    return tf_example_pb2.Example.FromString(record).features.feature
