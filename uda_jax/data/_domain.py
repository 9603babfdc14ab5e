"""A domain's images, decoded once into the cache."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import UnidentifiedImageError

from uda_jax._errors import InputError, first_few
from uda_jax._files import atomically
from uda_jax._progress import progress_bar
from uda_jax.data._cache import cache_entry, damaged, digest
from uda_jax.data._decode import decode


class ImageFile(NamedTuple):
    path: str  # Relative to the domain's folder, with forward slashes.
    label: str | None
    content_hash: str


@dataclasses.dataclass(frozen=True)
class Domain:
    """Images in an order that says nothing about their labels."""

    pixels: np.ndarray  # [images, side, side, 3], in uint8.
    paths: tuple[str, ...]
    labels: tuple[str | None, ...]  # Class names.
    fingerprint: str  # Of the images' content, without their names or labels.

    def subset(self, indices: np.ndarray) -> "Domain":
        paths, labels = tuple(self.paths[i] for i in indices), tuple(self.labels[i] for i in indices)
        return Domain(self.pixels[indices], paths, labels, digest([self.fingerprint, indices.tolist()]))


def content_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def in_content_order(files: Sequence[ImageFile]) -> list[ImageFile]:
    """Any order that followed the folders would carry the target's labels into the batches."""
    return sorted(files, key=lambda file: (file.content_hash, PurePosixPath(file.path).name, file.path))


def decoded_domain(
    folder: Path, files: Sequence[ImageFile], side: int, open_reader: Callable[[], Callable[[ImageFile], bytes]]
) -> Domain:
    """The domain of `files`, which lie in `folder`. `open_reader` is called only if they are not in the cache yet."""
    files = in_content_order(files)
    fingerprint = digest([file.content_hash for file in files])
    entry = cache_entry("pixels", fingerprint, side).with_suffix(".npy")
    if not entry.exists():
        with atomically(entry) as scratch:
            _decode_into(scratch, folder, files, side, open_reader())
    paths = tuple(str(folder / file.path) for file in files)
    return Domain(load_array(entry), paths, tuple(file.label for file in files), fingerprint)


def load_array(entry: Path) -> np.ndarray:
    try:
        return np.load(entry, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise damaged(entry) from error


def unreadable(problems: Sequence[str]) -> InputError:
    listing = first_few(problems, separator="\n  ", limit=20)
    return InputError(f"Cannot read {len(problems)} of the images. Replace them or move them away:\n  {listing}")


def _decode_into(
    path: Path, folder: Path, files: Sequence[ImageFile], side: int, read: Callable[[ImageFile], bytes]
) -> None:
    def pixels_or_problem(file: ImageFile) -> bytes | str:
        try:
            return decode(read(file), side).tobytes()
        except UnidentifiedImageError:
            return f"{folder / file.path}: not an image"
        except Exception as error:  # Pillow's decoders raise many types, from SyntaxError to struct.error.
            return f"{folder / file.path}: {error}"

    problems = []
    # The rows are written one by one, since a full disk kills a process that writes through a memory map.
    with (
        path.open("wb") as output,
        ThreadPoolExecutor(os.cpu_count()) as pool,
        progress_bar(f"Decoding {folder.name}", len(files), "image") as bar,
    ):
        header = {"descr": "|u1", "fortran_order": False, "shape": (len(files), side, side, 3)}
        np.lib.format.write_array_header_1_0(output, header)
        for result in pool.map(pixels_or_problem, files):
            if isinstance(result, str):
                problems.append(result)
            else:
                output.write(result)
            bar.update()
    if problems:
        raise unreadable(sorted(problems))
