"""Describes a run's data: image counts, classes that only one domain has, unreadable files and duplicates."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from uda_jax.data.classes import in_order
from uda_jax.data.domain import Domain, Domains
from uda_jax.errors import first_few
from uda_jax.storage.files import Location
from uda_jax.storage.outputs import OutputFolder
from uda_jax.storage.spreadsheets import as_csv

_IMBALANCE = 10  # The source is called imbalanced if its largest class is this many times the size of its smallest.


class _Copy(NamedTuple):
    role: str
    path: str
    label: str | None


def write_data_report(folder: Location, domains: Domains) -> str:
    """Writes the tables as CSV files, and returns the report as text."""
    # A run without source data has an empty source, which gets no column.
    by_role = {role: domain for role, domain in domains.by_role.items() if len(domain.paths)}
    counts = {role: collections.Counter(domain.labels) for role, domain in by_role.items()}
    names: list[str | None] = [*domains.classes]
    names += in_order({name for count in counts.values() for name in count if name} - set(names))
    names += [None] * any(None in count for count in counts.values())
    rows = [[name or "(no label)", *(count[name] for count in counts.values())] for name in names]
    duplicates = _duplicates(by_role)
    copies = (
        (number, role, path, label or "") for number, group in enumerate(duplicates, 1) for role, path, label in group
    )
    files = {
        "counts.csv": as_csv(["class", *counts], rows),
        "duplicates.csv": as_csv(["group", "domain", "path", "label"], copies),
        "unreadable.csv": as_csv(["problem"], ([problem] for problem in domains.unreadable)),
    }
    OutputFolder("--workdir", folder).write(files)

    totals = ["(all)", *(count.total() for count in counts.values())]
    lines = [f"{role.capitalize()}: {domain.name}" for role, domain in by_role.items()]
    lines += ["", *_table([["class", *counts], *rows, totals]), ""]
    lines += [*_about_classes(domains), *_about_duplicates(duplicates), f"Unreadable images: {len(domains.unreadable)}"]
    return "\n".join(lines)


def _table(rows: Sequence[Sequence[object]]) -> list[str]:
    first, *others = (max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True))
    return [
        "  ".join([f"{name!s:{first}}", *(f"{cell!s:>{width}}" for cell, width in zip(cells, others, strict=True))])
        for name, *cells in rows
    ]


def _about_classes(domains: Domains) -> list[str]:
    source, lines = collections.Counter(filter(None, domains.source.labels)), []
    # Without source data, the classes are those of the model that the run starts from.
    origin, known = ("source", set(source)) if source else ("model", set(domains.classes))
    for role, domain in {"target": domains.target, "target test": domains.test}.items():
        if domain and (labels := set(filter(None, domain.labels))):
            for side, names in {f"{origin}, not in the {role}": known - labels, role: labels - known}.items():
                lines.append(f"Classes only in the {side}: {first_few(in_order(names), limit=50) or 'none'}")
    if not source:
        return lines
    (largest, most), (smallest, fewest) = source.most_common()[0], source.most_common()[-1]
    if most >= _IMBALANCE * fewest:
        lines.append(
            f"The source is imbalanced: it has {most} images of {largest}, but only {fewest} of {smallest}. "
            "Set data.balanced=True to sample every class equally often."
        )
    return lines


def _duplicates(by_role: Mapping[str, Domain]) -> list[list[_Copy]]:
    """Returns the groups of files that have identical content."""
    counts = collections.Counter(text for domain in by_role.values() for text in domain.hashes)
    groups = collections.defaultdict(list)
    for role, domain in by_role.items():
        for text, path, label in zip(domain.hashes, domain.paths, domain.labels, strict=True):
            if counts[text] > 1:
                groups[text].append(_Copy(role, path, label))
    return list(groups.values())


def _about_duplicates(groups: Sequence[Sequence[_Copy]]) -> list[str]:
    kinds: dict[str, list[tuple[_Copy, ...]]] = collections.defaultdict(list)
    for group in groups:
        by_role = collections.defaultdict(list)
        for copy in group:
            by_role[copy.role].append(copy)
        for role, (first, *repeats) in by_role.items():
            kinds[f"within the {role}"] += [(first, repeat) for repeat in repeats]
        if len(by_role) > 1:
            kinds[f"across the {' and the '.join(by_role)}"].append(tuple(copies[0] for copies in by_role.values()))
        if len(by_label := {copy.label: copy for copy in group if copy.label}) > 1:
            kinds["under different labels"].append(tuple(by_label.values()))
    return [
        f"Duplicates {kind}: {len(cases)}, such as {' = '.join(copy.path for copy in cases[0])}"
        for kind, cases in sorted(kinds.items())
        if cases
    ] or ["Duplicates: none"]
