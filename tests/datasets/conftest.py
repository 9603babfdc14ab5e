import pytest


@pytest.fixture(autouse=True)
def _own_tfds_folder(monkeypatch, tmp_path):
    """tfds reads TFDS_DATA_DIR only when it is imported, so setting that variable does not isolate a test."""
    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path / "tensorflow_datasets"))
