"""The tfds builder of MNIST, USPS and SVHN.

tfds has no USPS, and its own MNIST and SVHN builders cannot read a copy that the user has.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from uda_jax.data.benchmarks.digit_files import DATASETS
from uda_jax.data.benchmarks.digit_formats import Split

_CITATIONS = {
    "mnist": 'LeCun, Bottou, Bengio and Haffner, "Gradient-Based Learning Applied to Document Recognition", 1998.',
    "usps": 'Hull, "A Database for Handwritten Text Recognition Research", IEEE TPAMI 1994.',
    "svhn": 'Netzer et al., "Reading Digits in Natural Images with Unsupervised Feature Learning", 2011.',
}


class Digits(tfds.core.GeneratorBasedBuilder):
    """One config for each dataset. It holds the examples of `split` in their files' order, with pixels unchanged."""

    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=domain) for domain in DATASETS)

    def __init__(self, *, split: str, examples: Split, **options: Any) -> None:
        self._split, self._examples = split, examples
        super().__init__(file_format="array_record", **options)

    def _info(self) -> tfds.core.DatasetInfo:
        domain = self.builder_config.name
        features = {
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

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        return {self._split: self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for index, (image, label) in enumerate(zip(*self._examples, strict=True)):
            yield index, {"image": image, "label": label}
