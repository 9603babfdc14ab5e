"""Matches the classes of different domains by their names, never by their positions in a list."""

import collections
import dataclasses
import logging
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from uda_jax.data.domain import UNKNOWN, Domain, Domains
from uda_jax.errors import InputError, first_few

_log = logging.getLogger(__name__)


def is_number(name: str) -> bool:
    return re.fullmatch(r"[0-9]{1,18}", name) is not None


def caseless(name: str) -> str:
    """A form of `name` that ignores letter case, and the different ways in which Unicode can store an accent."""
    return unicodedata.normalize("NFC", name).casefold()


def folded(name: str) -> str:
    """A form of `name` in which `Alarm_Clock` equals `alarm clock`, and `007` equals `7`."""
    if is_number(name):
        return str(int(name))
    return re.sub(r"[\s_-]+", " ", caseless(name))


def matcher(classes: Iterable[str]) -> Callable[[str], str | None]:
    """Returns a function that finds the class with a given name, or None.

    If no class has exactly that name, it accepts a class with the same `folded` name, provided that there is only one.
    """
    exact = {name: name for name in classes}
    alike = {key: names[0] for key, names in _by_folded_name(exact).items() if len(names) == 1}
    return lambda name: exact.get(name) or alike.get(folded(name))


def in_order(names: Iterable[str]) -> list[str]:
    """Sorts the distinct names alphabetically, or by value if all of them are numbers."""
    ordered = sorted(set(names))
    return sorted(ordered, key=int) if all(map(is_number, ordered)) else ordered


def aligned(
    sources: Sequence[Domain], target: Domain, test: Domain | None, known_classes: Sequence[str], has_unknown: bool
) -> Domains:
    """Gives all the domains the same classes, with the same spelling.

    The sources decide which classes there are, and the first source that has a class decides how it is spelt. If there
    are no sources, the classes are `known_classes`. With `has_unknown`, the target's other labels become `UNKNOWN`.
    """
    classes = [] if sources else list(known_classes)
    spelt = []
    for source in sources:
        spelt.append(_respelt(source, classes))
        own = spelt[-1].classes or in_order(filter(None, set(spelt[-1].labels)))
        if classes and set(classes).isdisjoint(own):
            _log.warning("%s shares no class with the sources before it. Classes match by name.", source.name)
        classes = list(own) if classes in ([], list(own)) else in_order([*classes, *own])
    if sources and len(classes) < 2:
        raise InputError(f"data.source: found only one class, {classes[0]}. Give images of at least two classes.")
    for names in _by_folded_name(classes).values():
        if len(names) > 1:
            _log.warning(
                "%s are taken to be different classes. If they are the same class, give them the same spelling.",
                " and ".join(names),
            )

    if has_unknown and (name := matcher(classes)(UNKNOWN)):
        raise InputError(
            f"data.unknown_classes labels images of no class as {UNKNOWN}, but the source has a class named {name}. "
            "Rename that class, or unset data.unknown_classes."
        )
    other = UNKNOWN if has_unknown else None
    target, test = _respelt(target, classes, other), test and _respelt(test, classes, other)
    domains = Domains(spelt, target, test, classes, has_unknown)
    for domain in filter(None, (domains.target, domains.test)):
        if unmatched := set(filter(None, domain.labels)) - set(domains.predicted_classes):
            _log.warning(
                "These classes of %s match no source class, so their %d images get no score: %s",
                domain.name,
                sum(label in unmatched for label in domain.labels),
                first_few(in_order(unmatched), limit=50),
            )
    return domains


def _respelt(domain: Domain, classes: Sequence[str], other: str | None = None) -> Domain:
    match = matcher(classes)
    names = {*filter(None, domain.labels), *domain.classes}
    spelling: dict[str | None, str] = {name: match(name) or other or name for name in names}
    labels = tuple(spelling.get(label) for label in domain.labels)
    return dataclasses.replace(domain, labels=labels, classes=[spelling[name] for name in domain.classes])


def _by_folded_name(names: Iterable[str]) -> dict[str, list[str]]:
    groups = collections.defaultdict(list)
    for name in names:
        groups[folded(name)].append(name)
    return groups
