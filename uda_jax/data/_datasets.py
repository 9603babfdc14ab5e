"""The datasets by name, and the settings that choose and prepare one."""

import dataclasses
from collections.abc import Callable, Collection
from typing import NamedTuple

from uda_jax._errors import InputError, unknown
from uda_jax._fields import bounded, one_of
from uda_jax._files import local_path
from uda_jax.data import _office31, _tinted_digits
from uda_jax.data._domain import Domain
from uda_jax.data._folders import load_folders


class _Benchmark(NamedTuple):
    domains: Collection[str]
    load: Callable[[str, str, int], Domain]  # From `data.root`, a domain's name and the stored side.


_BENCHMARKS = {
    "office31": _Benchmark(_office31.SIZES, _office31.load_office31),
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

    @property
    def stored_side(self) -> int:
        """The side to which images are squashed before cropping: 256 for an input of 224."""
        return self.image_size if self.crop == "none" else round(self.image_size * 256 / 224)


def load_domains(settings: DataSettings) -> tuple[Domain, Domain]:
    """The source, whose images all have labels, and the target."""
    names = {"data.source": settings.source, "data.target": settings.target}
    if settings.dataset == "custom":
        for key, contents in zip(names, ("one folder of images for each class", "the images to adapt to"), strict=True):
            if not names[key]:
                raise InputError(f"{key} is not set. Pass --config.{key}=FOLDER, a folder that holds {contents}.")
        source, target = (local_path(key, name) for key, name in names.items())
        return load_folders(source, target, settings.stored_side)

    benchmark = _BENCHMARKS[settings.dataset]
    for key, name in names.items():
        if name.lower() not in benchmark.domains:
            raise unknown(f"{settings.dataset} domain in {key}:", name, benchmark.domains)
    return (
        benchmark.load(settings.root, settings.source.lower(), settings.stored_side),
        benchmark.load(settings.root, settings.target.lower(), settings.stored_side),
    )
