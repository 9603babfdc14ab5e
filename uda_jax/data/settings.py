"""The settings that choose the data and say how to prepare it."""

import dataclasses

from uda_jax.data.bands import parse_bands
from uda_jax.data.intensities import parse_range
from uda_jax.data.resizing import INTERPOLATIONS, MODES, Resizing
from uda_jax.fields import bounded, one_of

FEATURES = "features"  # The value of `data.dataset` for a run on files of features.
DATASETS = ("custom", FEATURES, "office31", "officehome", "imageclef", "domainnet", "digits", "tinted_digits")


Decoding = tuple[Resizing, tuple[float, float] | None, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class DataSettings:
    dataset: str = one_of("custom", DATASETS)
    root: str = ""
    source: str = ""
    target: str = ""
    image_size: int = bounded(224, at_least=8, at_most=2048)
    crop: str = one_of("random_resized", ("random_resized", "center", "none"))
    min_crop_area: float = bounded(0.08, above=0, at_most=1)
    flip: bool = True
    warp: float = bounded(0.0, at_least=0, at_most=3)
    shift: int = bounded(0, at_least=0, at_most=256)
    resize: str = one_of("squash", MODES)
    interpolation: str = one_of("bilinear", INTERPOLATIONS)
    crop_fraction: float = bounded(0.875, at_least=0.25, at_most=1)
    target_test: str = ""
    subsample: bool = True
    balanced: bool = False
    class_prior: str = ""
    class_descriptions: str = ""
    skip_unreadable: bool = False
    stream: bool = False
    unknown_classes: bool = False
    target_labelled: str = ""
    path_column: str = ""
    label_column: str = ""
    source_rows: str = ""
    target_rows: str = ""
    source_root: str = ""
    target_root: str = ""
    class_aliases: str = ""
    intensity_range: str = ""
    bands: str = ""

    @property
    def decoding(self) -> Decoding:
        """The arguments of `decode` after the file's content. They are also part of a cache entry's name."""
        resizing = Resizing(self.stored_side, self.resize, self.interpolation, self.stored_side - self.image_size)
        return resizing, parse_range(self.intensity_range), parse_bands(self.bands)

    @property
    def has_images(self) -> bool:
        return self.dataset != FEATURES

    @property
    def stored_side(self) -> int:
        """The side length to which images are resized before they are cropped."""
        return self.image_size if self.crop == "none" else round(self.image_size / self.crop_fraction)

    @property
    def stored_bytes(self) -> int:
        """The number of bytes that one image takes in the cache."""
        return 3 * self.stored_side**2
