"""The tfds builder of Office-31."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from uda_jax.data._domain import ImageFile
from uda_jax.data._office31 import SIZES


class Office31(tfds.core.GeneratorBasedBuilder):
    """One config for each domain. Its one split, `train`, holds `files` in their order, with their bytes unchanged."""

    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=domain) for domain in SIZES)

    def __init__(self, *, folder: Path, files: Sequence[ImageFile], **options: Any) -> None:
        self._folder, self._files = folder, files
        super().__init__(file_format="array_record", **options)

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(names=sorted({str(file.label) for file in self._files})),
            "path": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description="Photos of 31 kinds of office object, from a shop's pages, a DSLR camera and a webcam.",
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            citation='Saenko, Kulis, Fritz and Darrell, "Adapting Visual Category Models to New Domains", ECCV 2010.',
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        return {"train": self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for index, file in enumerate(self._files):
            encoded = (self._folder / file.path).read_bytes()
            yield index, {"image": encoded, "label": file.label, "path": os.fsencode(file.path)}


def encoded_examples(builder: Office31) -> Sequence[dict[str, Any]]:
    """The prepared examples, with each image left as its file's bytes."""
    return builder.as_data_source(split="train", decoders={"image": tfds.decode.SkipDecoding()})
