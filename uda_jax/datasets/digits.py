"""The tfds builder of MNIST, USPS and SVHN.

tfds has no USPS, and its own builders of MNIST and SVHN need TensorFlow.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from uda_jax.data.benchmarks.copies import MissingCopyError
from uda_jax.data.benchmarks.digits import DATASETS, Split, split_files, warn_if_count_differs
from uda_jax.datasets.base import BenchmarkBuilder

_CITATIONS = {
    "mnist": 'LeCun, Bottou, Bengio and Haffner, "Gradient-Based Learning Applied to Document Recognition", 1998.',
    "usps": 'Hull, "A Database for Handwritten Text Recognition Research", IEEE TPAMI 1994.',
    "svhn": 'Netzer et al., "Reading Digits in Natural Images with Unsupervised Feature Learning", 2011.',
}


class Digits(BenchmarkBuilder, tfds.core.GeneratorBasedBuilder):
    """MNIST, USPS and SVHN, with their pixels unchanged and in the order of the original files.

    Besides tfds's usual arguments it takes `examples`, through which the trainer gives the splits that it has already
    read. Only those splits are then stored.
    """

    name = "digits"
    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=domain) for domain in DATASETS)
    MANUAL_DOWNLOAD_INSTRUCTIONS = (
        "This is optional, because files that are not found are downloaded. To use your own copy, put MNIST's four IDX "
        "files, usps.bz2 and usps.t.bz2 (or usps.h5), or train_32x32.mat and test_32x32.mat into manual_dir, or into a "
        "folder there named mnist, usps or svhn."
    )

    def __init__(self, *, examples: Mapping[str, Split] | None = None, **options: Any) -> None:
        self._given_examples = examples
        super().__init__(**options)

    def _info(self) -> tfds.core.DatasetInfo:
        domain = self.builder_config.name
        features = {
            # Raw bytes are much quicker to write and read than tens of thousands of tiny PNG files.
            "image": tfds.features.Tensor(shape=DATASETS[domain].shape, dtype=np.uint8, encoding="bytes"),
            "label": tfds.features.ClassLabel(num_classes=10),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=f"The digits of {domain.upper()}.",
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            citation=_CITATIONS[domain],
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, object]:
        splits = self._given_examples or {split: self._read(split) for split in ("train", "test")}
        return {split: self._generate_examples(*examples) for split, examples in splits.items()}

    def _generate_examples(self, images: np.ndarray, labels: np.ndarray) -> Iterator[tuple[int, dict[str, object]]]:
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            yield index, {"image": image, "label": label}

    def _read(self, split: str) -> Split:
        try:
            files = split_files(self._manual_root, self.builder_config.name, split)
        except MissingCopyError:
            files = split_files("", self.builder_config.name, split)
        images, labels = files.read()
        warn_if_count_differs(files, len(labels))
        return images, labels
