"""ImageCLEF-DA, from a copy that the user has: labelled by its lists, or without them by class folders."""

import collections
import functools
import logging
import os
from collections.abc import Callable, Sequence

from uda_jax.data.benchmarks.photos import PhotoBenchmark, listed_in
from uda_jax.data.domain import Domain
from uda_jax.data.folders import label_by_class_folder, list_images
from uda_jax.data.list_format import Line, read_list
from uda_jax.data.listing import Listing
from uda_jax.data.lists import with_names
from uda_jax.data.pixels import prepare
from uda_jax.data.settings import DataSettings
from uda_jax.errors import InputError

IMAGECLEF = PhotoBenchmark(
    name="imageclef",
    title="ImageCLEF-DA",
    sizes={domain: {"train": 600} for domain in "cip"},
    num_classes=12,
    file_names=r"clef",
    how_to_get="Register at https://www.imageclef.org/2014/adaptation to get the data. Set data.root to an archive "
    "or a folder that holds c, i and p, with the lists cList.txt, iList.txt and pList.txt or in class folders.",
    description="12 classes that Caltech-256 (c), ImageNet (i) and Pascal VOC 2012 (p) share.",
    citation='Caputo et al., "ImageCLEF 2014: Overview and Analysis of the Results", CLEF 2014.',
)
_CLASSES = "aeroplane bike bird boat bottle bus car dog horse monitor motorbike people"
_NAMES = {str(number): name for number, name in enumerate(_CLASSES.split())}

_log = logging.getLogger(__name__)


def locate(settings: DataSettings, wanted: Sequence[tuple[str, str]], seed: int) -> Callable[[], list[Domain]]:
    copy, listings = IMAGECLEF.copy_in(settings.root), []
    for domain, split in wanted:
        listing = list_images("data.root", copy.domain(domain), domain)
        has_folders = len({os.path.dirname(file) for file in listing.files}) > 1
        found = copy.list_file(listing.store, f"{domain}list.txt", f"{domain}.txt")
        lines = _bound_to_files(read_list(*found), listing) if found else []
        if found and (not has_folders or {line.path for line in lines} & set(listing.files)):
            # Every line is an example, as in the papers, though p lists some files under two classes.
            listing = listed_in(listing, os.path.join(found[0].location, found[1]), lines)
        elif has_folders:
            if found:
                _log.warning(
                    "%s names no image of %s, so its folders give the labels.", found[1], listing.store.location
                )
            listing = label_by_class_folder("data.root", listing)
        else:
            raise InputError(f"data.root: found no {domain}List.txt in {copy.root}. {IMAGECLEF.how_to_get}")
        if set(listing.labels) <= set(_NAMES):
            listing = with_names(listing, _NAMES)
        listings.append(IMAGECLEF.checked(listing, domain, split, settings))
    return functools.partial(prepare, listings, settings)


def _bound_to_files(lines: Sequence[Line], images: Listing) -> list[Line]:
    """The lists were written for flat folders. A line means the image of its name, whichever folder now holds it."""
    by_name = collections.defaultdict(list)
    for file in images.files:
        by_name[os.path.basename(file).casefold()].append(file)

    def bound(line: Line) -> Line:
        files = by_name[os.path.basename(line.path).casefold()]
        in_its_folder = [file for file in files if f"/{line.path}".casefold().endswith(f"/{file}".casefold())]
        files = in_its_folder or files
        is_one_image = len(files) == 1 or len(set(map(images.store.read, files))) == 1
        return line._replace(path=files[0]) if is_one_image else line

    return list(map(bound, lines))
