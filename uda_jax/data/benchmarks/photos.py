"""What the benchmarks of image files share: their facts, their lists, and the way through tfds."""

import collections
import dataclasses
import functools
import logging
import os
from collections.abc import Mapping, Sequence

from uda_jax.data.benchmarks.copies import Copy
from uda_jax.data.list_format import Line
from uda_jax.data.listing import Listing, Reader, unreadable
from uda_jax.data.settings import DataSettings
from uda_jax.errors import InputError

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PhotoBenchmark:
    name: str  # As in `data.dataset`.
    title: str
    sizes: Mapping[str, Mapping[str, int]]  # The official number of images, by domain and split.
    num_classes: int
    file_names: str  # A pattern for the plain names of its folder or archive.
    how_to_get: str
    description: str
    citation: str

    def copy_in(self, root: str) -> Copy:
        return Copy(root, self.file_names, self.sizes, self.how_to_get)

    def checked(self, listing: Listing, domain: str, split: str, settings: DataSettings) -> Listing:
        """The listing, to be read through the benchmark's builder, after a comparison with the official counts."""
        if listing.missing and not settings.skip_unreadable:
            raise unreadable(listing.missing)
        found = len(listing.files), len(set(listing.classes or listing.labels))
        if found != (official := (self.sizes[domain][split], self.num_classes)):
            _log.warning(
                "%s has %d images in %d classes, where %s's %s has %d in %d. Do not compare with published results.",
                *(listing.store.location, *found, self.title, listing.name, *official),
            )
        return dataclasses.replace(listing, open_reader=functools.partial(self._through_tfds, domain, split))

    def _through_tfds(self, domain: str, split: str, listing: Listing, hashes: Sequence[str | None]) -> Reader:
        # tfds is slow to import, and a run whose pixels are cached does without it.
        from uda_jax.data.benchmarks.photo_builders import prepared_reader

        return prepared_reader(self, domain, split, listing, hashes)


def listed_in(images: Listing, list_path: str, lines: Sequence[Line]) -> Listing:
    """The images of one domain that its list names, with the list's labels.

    Copies differ in all that comes before the class folder, so a line is matched by that and its file name, or, where
    the images lie in one folder, by the name alone.
    """
    depth = 2 if len({os.path.dirname(file) for file in images.files}) > 1 else 1

    def ending(path: str) -> str:
        return "/".join(path.casefold().split("/")[-depth:])

    by_ending = collections.defaultdict(list)
    for file in images.files:
        by_ending[ending(file)].append(file)
    files, labels, missing = [], [], []
    for line in lines:
        if line.label is None:
            raise InputError(f"{list_path}, line {line.number}: there is no label. Get the list again.")
        matches = by_ending.get(ending(line.path), [])
        if len(matches) == 1:
            files.append(matches[0])
            labels.append(line.label)
        else:
            problem = "several files named" if matches else "no file"
            missing.append(
                f"{list_path}, line {line.number}: {images.store.location} has {problem} {ending(line.path)}"
            )
    if not files:
        raise InputError(
            f"{missing[0]}, nor any other of that list. Keep the list and the images of one copy together."
        )
    return dataclasses.replace(images, files=files, labels=labels, missing=missing)
