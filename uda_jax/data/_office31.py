"""Office-31 (Saenko et al., ECCV 2010), from a copy that the user has."""

import functools
import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from uda_jax._errors import InputError
from uda_jax._files import local_path
from uda_jax.data._domain import Domain, ImageFile, decoded_domain
from uda_jax.data._folders import find_images, label_by_class_folder

SIZES = {"amazon": 2817, "dslr": 498, "webcam": 795}
_NUM_CLASSES = 31
_REMEDY = "Set data.root to the folder of an unpacked copy of Office-31, which holds amazon, dslr and webcam."

_log = logging.getLogger(__name__)


def load_office31(root: str, domain: str, side: int) -> Domain:
    """One domain, from `<root>/<domain>/<class>/` or `<root>/<domain>/images/<class>/`."""
    folder = _domain_folder(root, domain)
    files = label_by_class_folder("data.root", folder, find_images("data.root", folder))
    found = len(files), len({file.label for file in files})
    if found != (SIZES[domain], _NUM_CLASSES):
        _log.warning(
            "%s has %d images in %d classes, where Office-31's %s has %d in %d. Do not compare with published results.",
            *(folder, *found, domain, SIZES[domain], _NUM_CLASSES),
        )
    return decoded_domain(folder, files, side, lambda: _read_through_tfds(domain, folder, files))


def _domain_folder(root: str, domain: str) -> Path:
    if not root:
        raise InputError(f"data.root is not set. {_REMEDY}")
    path = local_path("data.root", root)
    if not path.is_dir():
        raise InputError(f"data.root: there is no folder {path}. {_REMEDY}")
    for folder in sorted(path.iterdir()):
        if folder.name.lower() == domain and folder.is_dir():
            return folder
    raise InputError(f"data.root: {path} has no folder named {domain}. {_REMEDY}")


def _read_through_tfds(domain: str, folder: Path, files: Sequence[ImageFile]) -> Callable[[ImageFile], bytes]:
    # tfds is slow to import, and a run whose pixels are cached does without it.
    from uda_jax.data._office31_builder import Office31, encoded_examples
    from uda_jax.data._tfds import prepared

    make_builder = functools.partial(Office31, config=domain, folder=folder, files=files)
    examples = encoded_examples(prepared(make_builder, Office31.name, str(Office31.VERSION), domain, files))
    position = {file: index for index, file in enumerate(files)}
    lock = threading.Lock()

    def read(file: ImageFile) -> bytes:
        with lock:  # A data source opens its shards on first use, and is not safe to share between threads.
            return examples[position[file]]["image"]

    return read
