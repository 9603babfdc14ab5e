"""Prepared images, and the domains that a run is made of."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Mapping, Sequence

import numpy as np

from uda_jax.data.cache import digest
from uda_jax.data.rows import Rows, concatenated

UNKNOWN = "unknown"  # With `data.unknown_classes`, the label of an image that belongs to no source class.


@dataclasses.dataclass(frozen=True)
class Domain:
    name: str
    pixels: Rows  # The images as uint8 `[images, side, side, 3]`, or the features that the user gave.
    paths: Sequence[str]
    labels: Sequence[str | None]  # Class names.
    hashes: Sequence[str]  # The hash of each image's content.
    classes: Sequence[str] = ()  # Set if the dataset has a fixed list of classes. Some of them may have no image.
    unreadable: Sequence[str] = ()  # One line for each image that was left out, with the reason.
    columns: Sequence[str] = ()  # The names of the features, if the user's table has any.

    @property
    def fingerprint(self) -> str:
        """A hash of the images' content. It does not depend on their names or labels."""
        return digest(list(self.hashes))

    def selection(self, indices: Sequence[int] | np.ndarray) -> "Domain":
        return dataclasses.replace(
            self,
            pixels=self.pixels.selection(indices),
            paths=tuple(self.paths[index] for index in indices),
            labels=tuple(self.labels[index] for index in indices),
            hashes=tuple(self.hashes[index] for index in indices),
        )

    def in_content_order(self) -> "Domain":
        """Sorts the images by their content hashes.

        The order of the folders, or of a list's lines, often follows the labels. Keeping it would leak the target's
        labels into the batches.
        """

        def key(index: int) -> tuple[str, ...]:
            path = self.paths[index]
            return self.hashes[index], os.path.basename(path), path, self.labels[index] or ""

        return self.selection(sorted(range(len(self.paths)), key=key))


@dataclasses.dataclass(frozen=True)
class Domains:
    sources: Sequence[Domain]  # Every image has one of `classes` as its label.
    target: Domain  # An image may have no label, or one that is not among `classes`.
    test: Domain | None
    classes: Sequence[str]
    has_unknown: bool = False  # If set, every label that is not among `classes` is `UNKNOWN`.
    labelled: Domain | None = None  # The target images whose labels may train. They have none in `target` and `test`.
    random: frozenset[str] = frozenset()  # The hashes of those that were drawn at random.
    # If there are several targets, the path and the hash of each one's scored images.
    scored_apart: Mapping[str, frozenset[tuple[str, str]]] = dataclasses.field(default_factory=dict)
    columns: Sequence[str] = ()  # The names of the features, in the order that every domain has them in.

    @property
    def predicted_classes(self) -> list[str]:
        """The labels that the model can give."""
        return [*self.classes, UNKNOWN] if self.has_unknown else list(self.classes)

    @functools.cached_property
    def source(self) -> Domain:
        """All the sources joined into one domain. In a run without sources, it has no rows."""
        if not self.sources:
            return Domain("no source", self.target.pixels.selection(np.empty(0, int)), (), (), ())
        return joined(self.sources) if len(self.sources) > 1 else self.sources[0]

    @property
    def scored(self) -> Domain:
        return self.test or self.target

    def is_unlabelled(self, domain: Domain) -> np.ndarray:
        """Marks the images of `domain` that are not among those of `data.target_labelled`."""
        labelled = set(self.labelled.hashes if self.labelled else ())
        return np.array([text not in labelled for text in domain.hashes])

    @property
    def by_role(self) -> dict[str, Domain]:
        """Each separate source, the target and any test set, keyed by a short name for its role."""
        numbered = {f"source {number}": source for number, source in enumerate(self.sources, 1)}
        sources = {"source": self.source} if len(numbered) == 1 else numbered
        return sources | {"target": self.target} | ({"target test": self.test} if self.test else {})

    @property
    def unreadable(self) -> list[str]:
        parts = filter(None, [*self.by_role.values(), self.labelled])
        return sorted({problem for domain in parts for problem in domain.unreadable})


def joined(parts: Sequence[Domain]) -> Domain:
    return Domain(
        name=", ".join(part.name for part in parts),
        pixels=concatenated([part.pixels for part in parts]),
        paths=[path for part in parts for path in part.paths],
        labels=[label for part in parts for label in part.labels],
        hashes=[text for part in parts for text in part.hashes],
        unreadable=[problem for part in parts for problem in part.unreadable],
    ).in_content_order()


def content_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
