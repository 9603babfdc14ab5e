"""Office-31 and Office-Home: class folders, from a copy that the user has. Neither has a direct download."""

import functools
from collections.abc import Callable, Sequence

from uda_jax.data.benchmarks.photos import PhotoBenchmark
from uda_jax.data.domain import Domain
from uda_jax.data.folders import label_by_class_folder, list_images
from uda_jax.data.pixels import prepare
from uda_jax.data.settings import DataSettings

OFFICE31 = PhotoBenchmark(
    name="office31",
    title="Office-31",
    sizes={"amazon": {"train": 2817}, "dslr": {"train": 498}, "webcam": {"train": 795}},
    num_classes=31,
    file_names=r"^office(31.*)?$|domainadaptationimages|originalimages",
    how_to_get="Fetch domain_adaptation_images.tar.gz from https://faculty.cc.gatech.edu/~judy/domainadapt/ in a "
    "browser. Set data.root to that file, or to a folder that holds it or amazon, dslr and webcam.",
    description="Photos of 31 kinds of office object, from a shop's pages, a DSLR camera and a webcam.",
    citation='Saenko, Kulis, Fritz and Darrell, "Adapting Visual Category Models to New Domains", ECCV 2010.',
)
OFFICE_HOME = PhotoBenchmark(
    name="officehome",
    title="Office-Home",
    sizes={
        "art": {"train": 2427},
        "clipart": {"train": 4365},
        "product": {"train": 4439},
        "real_world": {"train": 4357},
    },
    num_classes=65,
    file_names=r"officehome",
    how_to_get="Accept the terms at https://www.hemanthdv.org/officeHomeDataset.html and fetch "
    "OfficeHomeDataset_10072016.zip. Set data.root to that file, or to a folder that holds it or Art, Clipart, "
    "Product and Real World.",
    description="65 kinds of everyday object, as art, clip art, product images and photos.",
    citation='Venkateswara, Eusebio, Chakraborty and Panchanathan, "Deep Hashing Network for Unsupervised Domain '
    'Adaptation", CVPR 2017.',
)


def locate(
    benchmark: PhotoBenchmark, settings: DataSettings, wanted: Sequence[tuple[str, str]], seed: int
) -> Callable[[], list[Domain]]:
    copy, listings = benchmark.copy_in(settings.root), []
    for domain, split in wanted:
        listing = label_by_class_folder("data.root", list_images("data.root", copy.domain(domain), domain))
        listings.append(benchmark.checked(listing, domain, split, settings))
    return functools.partial(prepare, listings, settings)
