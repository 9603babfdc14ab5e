"""What is in a run's data: counts, classes on one side only, unreadable files and duplicates."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from uda_jax.data.classes import in_order
from uda_jax.data.domain import Domains
from uda_jax.errors import first_few
from uda_jax.files import Location
from uda_jax.spreadsheets import write_csv

_IMBALANCE = 10  # The ratio of the largest source class to the smallest that is worth a word.


class _Copy(NamedTuple):
    role: str
    path: str
    label: str | None


def write_data_report(folder: Location, domains: Domains) -> str:
    """Writes the tables as CSV files, and returns the report as text."""
    counts = {role: collections.Counter(domain.labels) for role, domain in domains.by_role.items()}
    names: list[str | None] = [*domains.classes]
    names += in_order({name for count in counts.values() for name in count if name} - set(names))
    names += [None] * any(None in count for count in counts.values())
    rows = [[name or "(no label)", *(count[name] for count in counts.values())] for name in names]
    write_csv(folder / "counts.csv", ["class", *counts], rows)
    duplicates = _duplicates(domains)
    copies = (
        (number, role, path, label or "") for number, group in enumerate(duplicates, 1) for role, path, label in group
    )
    write_csv(folder / "duplicates.csv", ["group", "domain", "path", "label"], copies)
    write_csv(folder / "unreadable.csv", ["problem"], ([problem] for problem in domains.unreadable))

    totals = ["(all)", *(count.total() for count in counts.values())]
    lines = [f"{role.capitalize()}: {domain.name}" for role, domain in domains.by_role.items()]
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
    for role, domain in {"target": domains.target, "target test": domains.test}.items():
        if domain and (labels := set(filter(None, domain.labels))):
            for side, names in {f"source, not in the {role}": set(source) - labels, role: labels - set(source)}.items():
                lines.append(f"Classes only in the {side}: {first_few(in_order(names), limit=50) or 'none'}")
    (largest, most), (smallest, fewest) = source.most_common()[0], source.most_common()[-1]
    if most >= _IMBALANCE * fewest:
        lines.append(
            f"The source is imbalanced: {most} images of {largest}, {fewest} of {smallest}. "
            "With data.balanced=True, every class is drawn equally often."
        )
    return lines


def _duplicates(domains: Domains) -> list[list[_Copy]]:
    """The groups of files that have the same bytes."""
    counts = collections.Counter(text for domain in domains.by_role.values() for text in domain.hashes)
    groups = collections.defaultdict(list)
    for role, domain in domains.by_role.items():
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
