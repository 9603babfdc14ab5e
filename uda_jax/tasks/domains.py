"""Turns the data settings into a run's domains, for any of the datasets that they can name."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from uda_jax.data import feature_files, own_data
from uda_jax.data.bands import parse_bands
from uda_jax.data.benchmarks import digits, tinted_digits
from uda_jax.data.benchmarks.copies import plain_name
from uda_jax.data.benchmarks.domainnet import DOMAINNET
from uda_jax.data.benchmarks.photos import IMAGECLEF, OFFICE31, OFFICE_HOME, list_imageclef, list_office
from uda_jax.data.classes import aliases_in, aligned
from uda_jax.data.domain import Domain, Domains, joined
from uda_jax.data.intensities import parse_range
from uda_jax.data.labelled import locate_labelled
from uda_jax.data.listing import unreadable
from uda_jax.data.settings import DataSettings
from uda_jax.errors import InputError, first_few, unknown
from uda_jax.storage.buckets import SCHEME
from uda_jax.tasks.benchmarks import Splits, locate_digits, locate_domainnet, locate_photos

_FOR_OWN_DATA = ("source_rows", "target_rows", "source_root", "target_root")

_log = logging.getLogger(__name__)


class _Benchmark(NamedTuple):
    domains: Collection[str]
    # Takes the settings, the (domain, split) pairs and the seed. Returns a function that prepares those domains.
    locate: Callable[[DataSettings, Splits, int], Callable[[], list[Domain]]]
    has_test_split: bool = False  # If there is no test split, the target's training images are scored.


_BENCHMARKS = {
    "office31": _Benchmark(OFFICE31.sizes, functools.partial(locate_photos, OFFICE31, list_office)),
    "officehome": _Benchmark(OFFICE_HOME.sizes, functools.partial(locate_photos, OFFICE_HOME, list_office)),
    "imageclef": _Benchmark(IMAGECLEF.sizes, functools.partial(locate_photos, IMAGECLEF, list_imageclef)),
    "domainnet": _Benchmark(DOMAINNET.sizes, locate_domainnet, has_test_split=True),
    "digits": _Benchmark(digits.DATASETS, locate_digits, has_test_split=True),
    "tinted_digits": _Benchmark(tinted_digits.DOMAINS, tinted_digits.locate),
}


def locate_domains(
    settings: DataSettings, seed: int = 0, known_classes: Sequence[str] = (), columns: Sequence[str] = ()
) -> Callable[[], Domains]:
    """Makes the quick checks and logs what must be downloaded. Returns a function that does the slow work.

    A run normally takes its classes from its sources. If `settings.source` is empty and `known_classes` is given, the
    run has no sources, and the target's labels are matched to `known_classes` instead. `columns` are the names of the
    features, if an earlier model has fixed their order.
    """
    aliases_in(settings.class_aliases)  # A mistake in these should show before any slow work.
    parse_range(settings.intensity_range)
    parse_bands(settings.bands)
    if settings.source.strip():
        known_classes = ()
    if settings.dataset not in _BENCHMARKS:
        sources = _once_each(own_data.split_names(settings.source))
        targets = _once_each(own_data.split_names(settings.target), "target")
        if settings.has_images:
            prepare = own_data.locate(settings, sources, targets, known_classes)
        else:
            prepare = feature_files.locate(settings, sources, targets, known_classes, columns)
    else:
        benchmark = _BENCHMARKS[settings.dataset]
        if settings.target_test:
            raise InputError(
                f"data.target_test is for your own data, but {settings.dataset} has its own evaluation set. Unset it."
            )
        sources = [] if known_classes else _once_each(_benchmark_sources(settings))
        if unused := next((key for key in _FOR_OWN_DATA if getattr(settings, key)), None):
            raise InputError(f"data.{unused} is for your own data, but data.dataset is {settings.dataset}. Unset it.")
        targets = _once_each(_benchmark_targets(settings), "target")
        wanted = [(name, "train") for name in (*sources, *targets)]
        wanted += [(name, "test") for name in targets if benchmark.has_test_split]
        prepare = benchmark.locate(settings, wanted, seed)

    with_labelled = locate_labelled(settings)

    def finish() -> Domains:
        parts = prepare()
        problems = sorted({problem for part in parts for problem in part.unreadable})
        if problems and not settings.skip_unreadable:
            raise unreadable(problems)
        unlabelled, tests = parts[len(sources) :][: len(targets)], parts[len(sources) + len(targets) :]
        target, test = (joined(each) if len(each) > 1 else next(iter(each), None) for each in (unlabelled, tests))
        assert target
        roles = parts[: len(sources)], target, test
        domains = aligned(*roles, known_classes, settings.unknown_classes, settings.class_aliases)
        names = next(filter(None, [columns, *(part.columns for part in parts)]), ())
        domains = dataclasses.replace(domains, columns=names)
        if len(scored := tests or unlabelled) > 1:
            members = (frozenset(zip(part.paths, part.hashes, strict=True)) for part in scored)
            domains = dataclasses.replace(domains, scored_apart=dict(zip(targets, members, strict=True)))
        return with_labelled(domains)

    return finish


def downloads_when_located(settings: DataSettings) -> bool:
    """Whether `locate_domains` may be slow. To list a tfds dataset or an archive in a bucket, it must download it."""
    names = settings.root, *settings.source.split(","), *settings.target.split(","), settings.target_test
    return any(name.strip().lower().startswith((own_data.TFDS, SCHEME)) for name in names)


def nominal_sizes(settings: DataSettings) -> tuple[int, int, int]:
    """The official numbers of source images, target images and classes. For other data, it returns large guesses."""
    photos = OFFICE31, OFFICE_HOME, IMAGECLEF, DOMAINNET
    if benchmark := next((each for each in photos if each.name == settings.dataset), None):
        sizes, num_classes = benchmark.sizes, benchmark.num_classes
    elif settings.dataset == "digits":
        sizes, num_classes = {name: dataset.sizes for name, dataset in digits.DATASETS.items()}, 10
    else:
        return 50_000, 50_000, 345
    sources = _benchmark_sources(settings) if settings.source.strip() else []
    num_sources, num_targets = (
        sum(sizes[domain]["train"] for domain in each) for each in (sources, _benchmark_targets(settings))
    )
    return num_sources, num_targets, num_classes


def overlap_warnings(domains: Domains) -> list[dict[str, str]]:
    """Returns the `overlap` warning, or nothing. A source that also serves as an unlabelled target gives none."""
    scored, in_source = domains.scored, set(domains.source.hashes)
    count = sum(text in in_source for text in scored.hashes)
    if not count or (scored.name == domains.source.name and not any(scored.labels)):
        return []
    message = (
        f"{count} of the {len(scored.hashes)} scored images ({count / len(scored.hashes):.1%}) are also in the source, "
        "so the accuracy is too high. Remove them, or choose a table's rows with data.source_rows and "
        "data.target_rows. `uda-jax data` lists them."
    )
    return [{"kind": "overlap", "message": message}]


def warn_of_skipped_images(domains: Domains) -> None:
    if problems := domains.unreadable:
        _log.warning("Skipping %d unreadable images:\n  %s", len(problems), first_few(problems, "\n  ", limit=20))


def domains_of(dataset: str) -> list[str]:
    """The names of a benchmark's domains. The list is empty for the user's own data."""
    return list(_BENCHMARKS[dataset].domains) if dataset in _BENCHMARKS else []


def domain_name(dataset: str, key: str, name: str) -> str:
    domains = domains_of(dataset)
    if found := next((domain for domain in domains if plain_name(domain) == plain_name(name)), None):
        return found
    raise unknown(f"{dataset} domain in {key}:", name, domains)


def _benchmark_sources(settings: DataSettings) -> list[str]:
    return [domain_name(settings.dataset, "data.source", name) for name in settings.source.split(",")]


def _benchmark_targets(settings: DataSettings) -> list[str]:
    return [domain_name(settings.dataset, "data.target", name) for name in settings.target.split(",")]


def _once_each(names: list[str], role: str = "source") -> list[str]:
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"data.{role} names {repeated} twice. Name each {role} once.")
    return names
