"""The public `extract_features`."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from uda_jax.configs import custom
from uda_jax.data.eviction import claims_released_afterwards
from uda_jax.data.given import Images, are_images, list_given
from uda_jax.data.listing import unreadable
from uda_jax.data.pixels import prepare
from uda_jax.errors import InputError
from uda_jax.models.checks import check_backbone
from uda_jax.settings.defaults import settings_of
from uda_jax.settings.keys import Config, by_dotted_key
from uda_jax.storage.buckets import failures_as_os_errors
from uda_jax.tasks.backbone_weights import load_backbone
from uda_jax.tasks.features import FrozenFeatures
from uda_jax.training.precision import computing


def extract_features(images: Images, backbone: str = "dinov2_small", *, config: Config | None = None) -> np.ndarray:
    """Returns a frozen backbone's features of some images, as a run of the config `custom` computes them.

    The pixels and the features are cached, and the cache is shared with such runs.

    Args:
        images: An array of uint8 images, a sequence of such arrays, Pillow images or paths, or the path of anything
            that `data.target` takes.
        backbone: As for `model.backbone`.
        config: Further config keys, such as `{"data.image_size": 112}` or `{"model.weights": "own.safetensors"}`.

    Returns:
        float32 `[images, width]`, in the order given. The images of a folder are sorted by their paths.

    Raises:
        InputError: If a setting is wrong, or an image cannot be read.
    """
    images = [images] if isinstance(images, Image.Image) else list(images) if isinstance(images, Iterator) else images
    if not are_images(images):
        raise InputError("extract_features found no images. Give several images, such as a list of them, or a folder.")
    given = by_dotted_key(custom.get_config()) | {"model.backbone": backbone} | by_dotted_key(config or {})
    settings = settings_of(given | {"model.freeze_backbone": True})
    model, side = settings.model, settings.data.image_size
    check_backbone(model, side)
    with failures_as_os_errors(), claims_released_afterwards(), computing(settings):
        listing, weights = list_given("images", images, settings.data), load_backbone(settings)
        (domain,) = prepare([listing], settings.data)
        if domain.unreadable:
            raise unreadable(domain.unreadable)
        features = FrozenFeatures(*weights, model, settings)
        features.announce([domain])
        rows = features.of_images("images", domain)
        row_of = {path: row for row, path in enumerate(domain.paths)}
        return rows[[row_of[listing.path(index)] for index in range(len(listing.files))]]
