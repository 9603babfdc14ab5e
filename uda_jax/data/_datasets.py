"""The datasets by name, and the settings that choose and prepare one."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from uda_jax._errors import InputError, unknown
from uda_jax._fields import bounded, one_of
from uda_jax._files import local_path
from uda_jax.data import _digits, _office31, _tinted_digits
from uda_jax.data._domain import Domain
from uda_jax.data._folders import load_folders
from uda_jax.data._sampling import SOURCE, TARGET, sample_indices

_Loader = Callable[[str, str, int], Domain]  # From `data.root`, a domain's name and the stored side.


class _Benchmark(NamedTuple):
    domains: Collection[str]
    load: _Loader
    load_test: _Loader | None = None  # Without a test split, the target's training images are scored.
    sample_sizes: Mapping[str, int] = {}  # How many images the protocol trains on, if both domains are named here.


_BENCHMARKS = {
    "office31": _Benchmark(_office31.SIZES, _office31.load_office31),
    "digits": _Benchmark(
        _digits.DATASETS,
        _digits.load_digits,
        functools.partial(_digits.load_digits, split="test"),
        _digits.SAMPLE_SIZES,
    ),
    "tinted_digits": _Benchmark(_tinted_digits.DOMAINS, _tinted_digits.load_tinted_digits),
}


@dataclasses.dataclass(frozen=True)
class DataSettings:
    dataset: str = one_of("custom", ("custom", *_BENCHMARKS))
    root: str = ""
    source: str = ""
    target: str = ""
    image_size: int = bounded(224, at_least=8, at_most=2048)
    crop: str = one_of("random_resized", ("random_resized", "center", "none"))
    min_crop_area: float = bounded(0.08, above=0, at_most=1)
    flip: bool = True
    warp: float = bounded(0.0, at_least=0, at_most=3)
    subsample: bool = True

    @property
    def stored_side(self) -> int:
        """The side to which images are squashed before cropping: 256 for an input of 224."""
        return self.image_size if self.crop == "none" else round(self.image_size * 256 / 224)


class Domains(NamedTuple):
    source: Domain  # Every image has a label.
    target: Domain
    scored: Domain  # The target's test split, or else `target` itself.


def load_domains(settings: DataSettings, seed: int = 0) -> Domains:
    names = {"data.source": settings.source, "data.target": settings.target}
    if settings.dataset == "custom":
        for key, contents in zip(names, ("one folder of images for each class", "the images to adapt to"), strict=True):
            if not names[key]:
                raise InputError(f"{key} is not set. Pass --config.{key}=FOLDER, a folder that holds {contents}.")
        source_folder, target_folder = (local_path(key, name) for key, name in names.items())
        source, target = load_folders(source_folder, target_folder, settings.stored_side)
        return Domains(source, target, target)

    benchmark = _BENCHMARKS[settings.dataset]
    for key, name in names.items():
        if name.lower() not in benchmark.domains:
            raise unknown(f"{settings.dataset} domain in {key}:", name, benchmark.domains)
    pair = settings.source.lower(), settings.target.lower()

    def training_images(role: int) -> Domain:
        domain = benchmark.load(settings.root, pair[role], settings.stored_side)
        if not (settings.subsample and set(pair) == set(benchmark.sample_sizes)):
            return domain
        return domain.subset(sample_indices(seed, role, len(domain.paths), benchmark.sample_sizes[pair[role]]))

    source, target = training_images(SOURCE), training_images(TARGET)
    if benchmark.load_test is None:
        return Domains(source, target, target)
    return Domains(source, target, benchmark.load_test(settings.root, pair[TARGET], settings.stored_side))
