"""Matches the classes of different domains by their names, never by their positions in a list."""

import collections
import dataclasses
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from uda_jax.data.domain import UNKNOWN, Domain, Domains
from uda_jax.errors import InputError, first_few

NO_LABEL = "-1"

_ALIASES = "data.class_aliases"
_AGREEMENT = 0.9  # The share of a list's lines that must agree with the folders. The rest may be corrections.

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
    Failing that, it tries the names without their separators, so that `backpack` finds `back_pack`.
    """
    exact = {name: name for name in classes}
    alike = {key: names[0] for key, names in _by_folded_name(exact).items() if len(names) == 1}
    joined = {key: names[0] for key, names in _by_folded_name(exact, _joined).items() if len(names) == 1}
    return lambda name: exact.get(name) or alike.get(folded(name)) or joined.get(_joined(name))


def aliases_in(text: str) -> dict[str, str]:
    """Parses `data.class_aliases`. An old name may hold commas. An empty new name means that there is no label."""
    entries = list(re.finditer(r"([^=,\s][^=]*?)\s*=\s*([^=,]*?)\s*(?:,\s*|$)", text.strip()))
    if "".join(entry[0] for entry in entries) != text.strip():
        raise InputError(f"{_ALIASES} is {text!r}. Write old=new, and separate several with commas.")
    return {entry[1]: entry[2] for entry in entries}


def spelt_as(classes: Iterable[str], labels: Sequence[str | None], aliases: str = "") -> list[str | None]:
    """Applies the `aliases` to the labels, and then gives those that name one of `classes` its spelling."""
    given = aliases_in(aliases)
    alias, match = matcher(given), matcher(classes)
    renamed = {name: given.get(alias(name) or "", name) for name in set(filter(None, labels))}
    spelling: dict[str | None, str] = {name: match(new) or new for name, new in renamed.items() if new}
    return list(map(spelling.get, labels))


def one_spelling_each(labels: Iterable[str | None], aliases: str = "") -> dict[str, str]:
    """Maps each label to the most common spelling of its class. The new names in `aliases` stay as they are."""
    counts, kept = collections.Counter(filter(None, labels)), set(aliases_in(aliases).values())
    spelling: dict[str, str] = {}
    for names in _by_folded_name(counts, _joined).values():
        usual = max(names, key=lambda name: (name in kept, counts[name], name))
        spelling |= {name: name if name in kept else usual for name in names}
    return spelling


def folders_behind_numbers(files: Sequence[str], labels: Sequence[str | None]) -> dict[str, str]:
    """Maps each numeric label to the name of the folder that holds its images.

    The result is empty unless all the labels are numbers, and the numbers and the folders correspond one to one.
    """
    if not _are_numbers(labels):
        return {}
    pairs: collections.Counter[tuple[str, str]] = collections.Counter()
    counted = collections.Counter(zip(labels, (file.rpartition("/")[0] for file in files), strict=True))
    for (label, folder), count in counted.items():
        if label and label != NO_LABEL:
            pairs[folded(label), os.path.basename(folder)] += count
    names = dict(sorted(pairs, key=lambda pair: (pairs[pair], pair)))  # Each number gets its most common folder.
    agreeing = sum(pairs[pair] for pair in names.items())
    return names if len(names) == len(set(names.values())) and agreeing >= _AGREEMENT * pairs.total() else {}


def with_names(labels: Sequence[str | None], names: Mapping[str, str]) -> list[str | None]:
    """Replaces the labels by `names`, if all of them are numbers."""
    if not _are_numbers(labels):
        return list(labels)
    name_of: dict[str | None, str] = {label: names.get(folded(label), label) for label in set(filter(None, labels))}
    return [name_of.get(label) for label in labels]


def without_placeholder(name: str, labels: Sequence[str | None], aliases: str) -> Sequence[str | None]:
    """Other libraries demand a label for each target image, so people write 0 on every line."""
    if len(labels) < 2 or set(labels) != {"0"} or "0" in aliases_in(aliases):
        return labels
    _log.warning(
        "Every label of %s is 0, which is taken for a placeholder, so its images get no score. If they really are all "
        "of that class, set %s=0=CLASS.",
        *(name, _ALIASES),
    )
    return [None] * len(labels)


def in_order(names: Iterable[str]) -> list[str]:
    """Sorts the distinct names alphabetically, or by value if all of them are numbers."""
    ordered = sorted(set(names))
    return sorted(ordered, key=int) if all(map(is_number, ordered)) else ordered


def aligned(
    sources: Sequence[Domain],
    target: Domain,
    test: Domain | None,
    known_classes: Sequence[str],
    has_unknown: bool,
    aliases: str = "",
) -> Domains:
    """Gives all the domains the same classes, with the same spelling.

    The sources decide which classes there are, and the first source that has a class decides how it is spelt. If there
    are no sources, the classes are `known_classes`. With `has_unknown`, the target's other labels become `UNKNOWN`.
    """
    classes = [] if sources else list(known_classes)
    spelt = []
    for source in sources:
        spelt.append(_respelt(_with_one_spelling(_labelled_part(source, aliases), aliases), classes))
        own = spelt[-1].classes or in_order(filter(None, set(spelt[-1].labels)))
        if classes and set(classes).isdisjoint(own):
            _log.warning("%s shares no class with the sources before it. Classes match by name.", source.name)
        classes = list(own) if classes in ([], list(own)) else in_order([*classes, *own])
    if sources and len(classes) < 2:
        raise InputError(f"data.source: found only one class, {classes[0]}. Give images of at least two classes.")

    if has_unknown and (name := matcher(classes)(UNKNOWN)):
        raise InputError(
            f"data.unknown_classes labels images of no class as {UNKNOWN}, but the source has a class named {name}. "
            "Rename that class, or unset data.unknown_classes."
        )
    other = UNKNOWN if has_unknown else None
    if strangers := [name for name in aliases_in(aliases).values() if name and not matcher([*classes, UNKNOWN])(name)]:
        raise InputError(f"{_ALIASES}: the source has no class named {strangers[0]}. It has {first_few(classes)}.")

    def as_target(domain: Domain) -> Domain:
        labels = spelt_as(classes, domain.labels, aliases)
        labels = [None if label == NO_LABEL and NO_LABEL not in classes else label for label in labels]
        return _respelt(dataclasses.replace(domain, labels=labels), classes, other)

    target, test = as_target(target), test and as_target(test)
    domains = Domains(spelt, target, test, classes, has_unknown)
    for domain in filter(None, (domains.target, domains.test)):
        if unmatched := set(filter(None, domain.labels)) - set(domains.predicted_classes):
            _log.warning(
                "These classes of %s match no source class, so their %d images get no score: %s. "
                "To match them, set data.class_aliases.",
                domain.name,
                sum(label in unmatched for label in domain.labels),
                first_few(in_order(unmatched), limit=50),
            )
    return domains


def _labelled_part(source: Domain, aliases: str) -> Domain:
    """Applies the aliases, and leaves out the images that are marked -1, unless the classes are -1 and 1."""
    labels, own = spelt_as((), source.labels, aliases), list(dict.fromkeys(spelt_as((), source.classes, aliases)))
    found: Collection[str | None] = set(labels)
    if NO_LABEL not in aliases_in(aliases) and NO_LABEL in found and found != {NO_LABEL, "1"}:
        if found == {NO_LABEL, "0", "1"}:
            raise InputError(
                f"{source.name} has the labels -1, 0 and 1. If -1 is a class, set {_ALIASES}=-1=-1. If it marks images "
                f"without a label, set {_ALIASES}=-1= to leave them out."
            )
        _log.warning(
            "Leaving out the %d images of %s that are labelled -1. If that is a class, set %s=-1=-1.",
            *(labels.count(NO_LABEL), source.name, _ALIASES),
        )
        labels = [None if label == NO_LABEL else label for label in labels]
    if not any(labels):
        raise InputError(f"data.source: no image of {source.name} has a label. Give a source with labels.")
    source = dataclasses.replace(source, labels=labels, classes=list(filter(None, own)))
    return source.selection([row for row, label in enumerate(labels) if label]) if None in labels else source


def _with_one_spelling(source: Domain, aliases: str) -> Domain:
    """Joins classes such as `cat` and `CAT`. A dataset with a fixed list of classes keeps them."""
    spelling = {} if source.classes else one_spelling_each(source.labels, aliases)
    if not (changed := {name: usual for name, usual in sorted(spelling.items()) if name != usual}):
        return source
    letters = [(name, usual) for name, usual in changed.items() if len(name) == 1 and name.swapcase() == usual]
    if letters and any(usual not in aliases_in(aliases).values() for _, usual in letters):
        apart = ",".join(f"{letter}={letter}" for pair in letters for letter in pair)
        raise InputError(
            f"{source.name} has the labels {' and '.join(letters[0])}. If capital and small letters are different "
            f"classes, set {_ALIASES}={apart}. If not, set {_ALIASES}={','.join(map('='.join, letters))}."
        )
    name, usual = next(iter(changed.items()))
    _log.warning(
        "%s spells a class in several ways: %s. If those are different classes, set aliases such as %s=%s=%s,%s=%s.",
        *(source.name, first_few([f"{old} is taken for {new}" for old, new in changed.items()]), _ALIASES),
        *(name, name, usual, usual),
    )
    return dataclasses.replace(source, labels=[spelling[str(label)] for label in source.labels])


def _are_numbers(labels: Sequence[str | None]) -> bool:
    return all(map(is_number, set(filter(None, labels)) - {NO_LABEL}))


def _joined(name: str) -> str:
    """Numbers keep their separators, so that 1-2 is not 12. So do a name's ends, so that A- is not A."""
    return re.sub(r"(?<=[^\W\d]) (?=.)|(?<=.) (?=[^\W\d])", "", folded(name))


def _respelt(domain: Domain, classes: Sequence[str], other: str | None = None) -> Domain:
    match = matcher(classes)
    names = {*filter(None, domain.labels), *domain.classes}
    spelling: dict[str | None, str] = {name: match(name) or other or name for name in names}
    labels = tuple(spelling.get(label) for label in domain.labels)
    return dataclasses.replace(domain, labels=labels, classes=[spelling[name] for name in domain.classes])


def _by_folded_name(names: Iterable[str], fold: Callable[[str], str] = folded) -> dict[str, list[str]]:
    groups = collections.defaultdict(list)
    for name in names:
        groups[fold(name)].append(name)
    return groups
