"""Prepares tfds builders in the cache and reads their records, without TensorFlow or tfds's public bucket.

The benchmarks are read in this way, and so is any dataset that the user names as `tfds:NAME`.
"""

import contextlib
import functools
import io
import itertools
import json
import logging
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2, tf_feature_pb2

from uda_jax.data.cache import built, cache_entry, damaged, require_space
from uda_jax.data.listing import Listing
from uda_jax.data.stores import Archive, file_stamp, folder_on_disk
from uda_jax.errors import InputError, unknown
from uda_jax.progress import progress_bar
from uda_jax.storage.files import Location, located

_log = logging.getLogger(__name__)


def prepared(
    make_builder: Callable[..., tfds.core.DatasetBuilder], *dependencies: object, **download_options: Any
) -> tfds.core.DatasetBuilder:
    """Prepares `make_builder(data_dir=...)` in the cache, unless that is done already, and returns the builder."""
    build = functools.partial(prepare_in, make_builder, **download_options)
    return make_builder(data_dir=built(cache_entry("tfds", *dependencies), build, shared=False))


def prepare_in(make_builder: Callable[..., tfds.core.DatasetBuilder], folder: Path, **download_options: Any) -> None:
    config = tfds.download.DownloadConfig(try_download_gcs=False, **download_options)
    with contextlib.redirect_stdout(io.StringIO()):  # tfds's messages would name a temporary folder.
        make_builder(data_dir=folder).download_and_prepare(download_config=config)


def records(builder: tfds.core.DatasetBuilder, split: str) -> Sequence[bytes]:
    return builder.as_data_source(split=split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)


def stored_values(record: bytes) -> Mapping[str, tf_feature_pb2.Feature]:
    """Maps each feature's name to its `bytes_list` or `int64_list`. An image is not decoded, so it is still a file."""
    return tf_example_pb2.Example.FromString(record).features.feature


def list_dataset(key: str, text: str, root: Location | None) -> Listing:
    """Lists the images of `text`, which is `NAME` or `NAME@SPLIT`. `root` is tfds's data folder, and is only read."""
    name, _, split = text.partition("@")
    root = root or located("TFDS_DATA_DIR", os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    builder = _builder(key, name, root)
    splits = builder.info.splits
    split = split or ("test" if key == "data.target_test" else "train")
    try:
        files = splits[split].file_instructions
    except (KeyError, ValueError, AssertionError):
        raise unknown(f"split of {name} in {key}:", split, splits) from None
    if not files:
        raise InputError(f"{key}: the split {split} of {name} is empty. Choose another.")

    # tfds's default format can only be read from its start, so the images are copied into a zip file, once.
    stamps = [(str(file.filename), file_stamp(file.filename)) for file in files]
    copy_images = functools.partial(_copy_images, key, builder, split)
    entry = built(cache_entry("archives", stamps, split), copy_images, shared=False)
    try:
        labels = json.loads((entry / "labels.json").read_bytes())
    except (OSError, ValueError) as error:
        raise damaged(entry) from error
    store = Archive(entry / "files.zip", location=f"{name}/{split}")
    return Listing(f"{name}@{split}", store, [str(index) for index in range(len(labels))], labels)


def _builder(key: str, name: str, folder: Location) -> tfds.core.DatasetBuilder:
    try:
        builder = tfds.builder(name, data_dir=folder)
        if builder.is_prepared():
            in_bucket = not isinstance(folder, Path)  # The readers of tfds's formats need a disk.
            return tfds.builder_from_directory(folder_on_disk(builder.data_path)) if in_bucket else builder
        _feature_names(key, builder)
        _log.info("%s is not in %s, so tfds keeps it in the cache.", name, folder)
        make_builder = functools.partial(tfds.builder, name, file_format="array_record")
        return prepared(make_builder, "by name", builder.info.full_name, manual_dir=folder / "downloads" / "manual")
    except tfds.core.DatasetNotFoundError:
        known = tfds.list_builders(with_community_datasets=False)
        error = str(unknown(f"tfds dataset in {key}:", name, known)).partition(" Choose from")[0]
        raise InputError(
            f"{error} If it is prepared in a folder other than {folder}, set data.root to that folder."
        ) from None
    except InputError:
        raise
    except Exception as error:  # A builder can raise anything. Many need TensorFlow or a manual download.
        if isinstance(error, ImportError):
            cause, remedy = str(error).splitlines()[-1], "Install what its builder needs, often tensorflow; or prepare"
        else:
            cause, remedy = " ".join(str(error).split())[:500], "Check the name and the network; or prepare"
        raise InputError(
            f"{key}: tfds could not prepare {name} ({type(error).__name__}: {cause}). "
            f"{remedy} it elsewhere with `tfds build`, and set data.root to its data folder."
        ) from error


def _feature_names(key: str, builder: tfds.core.DatasetBuilder) -> tuple[str, str | None]:
    """Returns the name of the image feature, and the name of the label feature or None."""
    features, keys = builder.info.features, builder.info.supervised_keys or ()

    def named(kinds: type, *names: str) -> list[str]:
        found = [name for name, feature in features.items() if isinstance(feature, kinds)]
        return [name for name in names if name in found][:1] or found

    images = named(tfds.features.Image, *keys[:1], "image")
    if len(images) != 1:
        raise InputError(
            f"{key}: cannot tell which of {builder.name}'s features is the image: {', '.join(features.keys())}. "
            "Choose a dataset with one Image feature."
        )
    labels = named(tfds.features.ClassLabel, *keys[1:2], "label")
    if len(labels) != 1:
        labels = ["label"] if "label" in features and features["label"].shape == () else []
    return images[0], next(iter(labels), None)


def _copy_images(key: str, builder: tfds.core.DatasetBuilder, split: str, folder: Path) -> None:
    image_name, label_name = _feature_names(key, builder)
    info, labels = builder.info.splits[split], []
    require_space(sum(os.path.getsize(file.filename) for file in info.file_instructions))
    with (
        zipfile.ZipFile(folder / "files.zip", "w") as output,
        progress_bar(f"Reading {builder.name}", info.num_examples, "image") as bar,
    ):
        for index, record in enumerate(_records(builder, split)):
            values = stored_values(record)
            output.writestr(str(index), values[image_name].bytes_list.value[0])
            labels.append(label_name and _label(values[label_name], builder.info.features[label_name]))
            bar.update()
    (folder / "labels.json").write_text(json.dumps(labels))


def _label(value: tf_feature_pb2.Feature, feature: tfds.features.FeatureConnector) -> str | None:
    if value.bytes_list.value:
        return value.bytes_list.value[0].decode(errors="replace") or None
    number = next(iter(value.int64_list.value), -1)
    if number < 0:  # tfds uses -1 where there is no label, as in a test split whose labels are secret.
        return None
    return feature.int2str(number) if getattr(feature, "num_classes", None) else str(number)


def _records(builder: tfds.core.DatasetBuilder, split: str) -> Iterator[bytes]:
    if builder.info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        yield from records(builder, split)
        return
    import grain  # Slow to import, and only needed here.

    for file in builder.info.splits[split].file_instructions:  # tfds itself would need TensorFlow for these.
        whole = grain.experimental.TFRecordIterDataset(str(file.filename))
        yield from itertools.islice(whole, file.skip, None if file.take < 0 else file.skip + file.take)
