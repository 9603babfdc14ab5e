"""Turns some of a domain's images into pictures for a page. It uses the original files where it can find them."""

import base64
import contextlib
import functools
import io
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from uda_jax.data import own_data, tiff
from uda_jax.data.columns import Reading
from uda_jax.data.decode import _header, _opened, in_rgb, turn_upright
from uda_jax.data.domain import Domain, content_hash
from uda_jax.data.pixels import pillow_silenced
from uda_jax.data.settings import DataSettings
from uda_jax.errors import InputError
from uda_jax.storage.files import located

_THREADS = 2  # A huge image takes gigabytes while it is decoded.
_LOSSLESS_SIDE = 64  # JPEG would blur an image this small, and would save almost nothing.
_BYTES_PER_PIXEL = 0.3  # Of a square with the largest allowed side. A noisy picture gets a lower quality to fit.


def pictures_of(domain: Domain, rows: Sequence[int], key: str, settings: DataSettings, side: int) -> list[str]:
    """Returns a data URL for each of the `rows`, with no side longer than `side`. `key` is the domain's setting.

    The stored pixels are square and may be small, so they serve only if the original cannot be read.
    """
    read = _files_of(domain, rows, key, settings)

    def picture(row: int) -> str:
        with contextlib.suppress(OSError, InputError):
            if content_hash(file := read(row)) == domain.hashes[row]:
                return as_url(_whole_image(file, settings, side), side)
        return as_url(Image.fromarray(domain.pixels[row]), side)

    with pillow_silenced(), ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(picture, rows))


def as_url(image: Image.Image, side: int) -> str:
    """Returns the image as a data URL, without its metadata. It is shrunk if a side is longer than `side`."""
    image.thumbnail((side, side), Image.Resampling.BICUBIC)
    image.info.clear()
    if max(image.size) <= _LOSSLESS_SIDE:
        image.save(file := io.BytesIO(), "PNG")
        return data_url("png", file.getvalue())
    for quality in (85, 65, 40):
        image.save(file := io.BytesIO(), "JPEG", quality=quality)
        if file.tell() <= _BYTES_PER_PIXEL * side**2:
            break
    return data_url("jpeg", file.getvalue())


def data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _files_of(domain: Domain, rows: Sequence[int], key: str, settings: DataSettings) -> Callable[[int], bytes]:
    """Returns a function that reads the file of one of the `rows`.

    An image inside an archive, a table or an array is no file of its own, so such an input is listed again.
    """
    paths = {domain.paths[row] for row in rows}
    inside: dict[str, Callable[[], bytes]] = {}
    names = own_data.split_names(getattr(settings, key.removeprefix("data."))) if settings.dataset == "custom" else []
    # The images of one input are all files or none is. In a bucket, each question takes a request.
    asked = paths if len(names) > 1 else sorted(paths)[:1]
    for name in () if all(map(_is_file, asked)) else names:
        with contextlib.suppress(OSError, InputError):
            listing, _ = own_data.listing_of(Reading(key, settings), name)
            places = ((listing.path(place), place) for place in range(len(listing.files)))
            inside |= {path: functools.partial(listing.read, place) for path, place in places if path in paths}

    def read(row: int) -> bytes:
        path = domain.paths[row]
        return inside[path]() if path in inside else located(key, path).read_bytes()

    return read


def _is_file(path: str) -> bool:
    with contextlib.suppress(OSError, InputError):
        return located("An image", path).is_file()
    return False


def _whole_image(file: bytes, settings: DataSettings, side: int) -> Image.Image:
    """Decodes an image with the run's bands and intensities, but keeps its shape."""
    _, shown, bands = settings.decoding
    header = None if file.startswith(tiff.SIGNATURES) else _header(file)
    if header is not None:
        header.draft(None, (side, side))  # A large JPEG decodes faster at a fraction of its size.
    turn_upright(image := _opened(file, header, shown, bands))
    return in_rgb(image, shown)
