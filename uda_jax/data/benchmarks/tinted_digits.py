"""The quickstart's two domains, made from the digits and the two photos that come with scikit-learn.

The digits are the test set of the UCI "Optical Recognition of Handwritten Digits" data, by Alpaydin and Kaynak.
"""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from uda_jax.data.domain import Domain, content_hash
from uda_jax.data.rows import rows_in_memory
from uda_jax.data.settings import DataSettings

DOMAINS = ("plain", "tinted")


def locate(settings: DataSettings, wanted: Sequence[tuple[str, str]], seed: int) -> Callable[[], list[Domain]]:
    return lambda: [_load(domain, settings.stored_side) for domain, _ in wanted]


def _load(domain: str, side: int) -> Domain:
    """`plain` is half of the digits, white on black. `tinted` is the other half, in colour over darkened photos."""
    from sklearn import datasets  # Slow to import, and only needed here.

    digits = datasets.load_digits()
    # The data must not depend on the run's seed. `RandomState` gives the same numbers in every version of NumPy.
    random = np.random.RandomState(0)
    chosen = random.permutation(len(digits.images))[DOMAINS.index(domain) :: 2]
    ink = (
        np.stack([_resized((image * 255 / 16).astype(np.uint8), side) for image in digits.images[chosen]])[..., None]
        / 255
    )
    colours, backgrounds = np.full(3, 255.0), np.zeros(3)
    if domain == "tinted":
        photos = datasets.load_sample_images().images
        colours = random.uniform(100, 255, (len(ink), 1, 1, 3))
        backgrounds = 0.6 * np.stack([_patch(photos[index % 2], side, random) for index in range(len(ink))])
    pixels = np.round(ink * colours + (1 - ink) * backgrounds).astype(np.uint8)

    hashes = [content_hash(image.tobytes()) for image in pixels]
    order = np.argsort(hashes, kind="stable")
    return Domain(
        name=domain,
        pixels=rows_in_memory(pixels[order]),
        paths=tuple(f"{domain}/train/{index}" for index in order),
        labels=tuple(str(label) for label in digits.target[chosen][order]),
        hashes=sorted(hashes),
    )


def _patch(photo: np.ndarray, side: int, random: np.random.RandomState) -> np.ndarray:
    top, left = (random.randint(length - 16) for length in photo.shape[:2])
    return _resized(photo[top : top + 16, left : left + 16], side)


def _resized(pixels: np.ndarray, side: int) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR))
