"""Draws a few images from each domain, as the network will see them."""

import io
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageDraw

from uda_jax.data.augment import as_pixels, evaluation_view, training_view
from uda_jax.data.domain import Domain, Domains
from uda_jax.data.settings import DataSettings
from uda_jax.storage.files import Location
from uda_jax.storage.outputs import OutputFolder

COLUMNS, TILE, GAP, CAPTION = 12, 128, 4, 16


def write_contact_sheet(path: Location, domains: Domains, settings: DataSettings, frozen: bool) -> None:
    """Writes a picture with up to two rows of images for each domain.

    The first row shows the images as they are prepared for evaluation. The second shows the same images with the
    training augmentation. It is left out for a test set and for a frozen backbone, which use no augmentation.
    """
    rows = []
    for number, (role, domain) in enumerate(domains.by_role.items()):
        if not len(domain.paths):  # A run without source data has an empty source.
            continue
        indices = _indices_across_classes(domain)
        pixels, labels = jnp.asarray(domain.pixels[indices]), [domain.labels[index] or "" for index in indices]
        rows.append((f"{role}, in evaluation", evaluation_view(pixels, settings), labels))
        if not (frozen or domain is domains.test):
            keys = jax.random.split(jax.random.key(number), len(pixels))
            rows.append((f"{role}, in training", jax.vmap(training_view, (0, 0, None))(pixels, keys, settings), labels))

    height = TILE + 2 * CAPTION + GAP
    sheet = Image.new("RGB", (GAP + COLUMNS * (TILE + GAP), len(rows) * height), "gainsboro")
    pen = ImageDraw.Draw(sheet)
    for number, (title, views, labels) in enumerate(rows):
        pen.text((GAP, number * height + 2), title, "black")
        for column, (view, label) in enumerate(zip(np.asarray(as_pixels(views)), labels, strict=True)):
            left, top = GAP + column * (TILE + GAP), number * height + CAPTION
            filtering = Image.Resampling.NEAREST if len(view) < TILE else Image.Resampling.BILINEAR
            sheet.paste(Image.fromarray(view).resize((TILE, TILE), filtering), (left, top))
            pen.text((left, top + TILE + 2), label[:22].encode(errors="replace").decode(), "dimgray")
    sheet.save(file := io.BytesIO(), "PNG")
    OutputFolder("--workdir", path.parent).write({path.name: file.getvalue()})


def _indices_across_classes(domain: Domain) -> list[int]:
    """Picks the images of one row by taking one from each class in turn.

    No shuffling is needed, because the images are already sorted by their hashes.
    """
    by_label: dict[str | None, list[int]] = {}
    for index, label in enumerate(domain.labels):
        by_label.setdefault(label, []).append(index)
    turns = itertools.chain.from_iterable(itertools.zip_longest(*by_label.values()))
    return list(itertools.islice((index for index in turns if index is not None), COLUMNS))
