"""What all of the builders share: their default file format, and where they look for the user's copy."""

import os
from typing import Any

import tensorflow_datasets as tfds

from uda_jax.errors import InputError


def in_tfds_terms(message: str) -> str:
    """The trainer and the builders find a copy with the same code, whose messages name the trainer's setting."""
    return message.replace("data.root", "manual_dir")


class BenchmarkBuilder(tfds.core.dataset_builder.FileReaderBuilder, skip_registration=True):  # type: ignore[call-arg]
    VERSION = tfds.core.Version("1.0.0")

    # These two are set when preparation starts.
    _manual_root: str  # The folder or archive in which to look for the user's copy. It may not exist.
    _manual_root_is_default: bool

    def __init__(self, *, file_format: str | tfds.core.FileFormat | None = None, **options: Any) -> None:
        super().__init__(file_format=file_format, **options)
        is_prepared = (self.data_path / "dataset_info.json").exists()  # `is_prepared()` logs a warning if it is not.
        if file_format is None and not is_prepared:
            # tfds's default format is TFRecord, which needs TensorFlow and which `tfds.data_source` cannot read.
            self.info.set_file_format(tfds.core.FileFormat.ARRAY_RECORD, override=True)

    def _download_and_prepare(
        self, dl_manager: tfds.download.DownloadManager, download_config: tfds.download.DownloadConfig
    ) -> None:
        # `dl_manager.manual_dir` accepts only a folder that is not empty. Here a copy may also be a single archive,
        # and some benchmarks need no copy at all.
        default = dl_manager.download_dir / "manual"
        self._manual_root = os.fspath(download_config.manual_dir or default)
        self._manual_root_is_default = self._manual_root == os.fspath(default)
        try:
            super()._download_and_prepare(dl_manager, download_config)
        except InputError as error:
            raise InputError(in_tfds_terms(str(error))) from error.__cause__
