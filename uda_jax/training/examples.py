"""All that a host needs to know of the data. It holds no target label and no path of the user's."""

import math
from typing import Any, NamedTuple

import numpy as np

from uda_jax.data.cache import entry_name, entry_named, require_space, synchronise
from uda_jax.data.rows import StoredRows
from uda_jax.errors import InputError


class Examples(NamedTuple):
    """The rows are pixels, or a frozen backbone's features."""

    source: StoredRows
    source_labels: np.ndarray
    target: StoredRows
    test: StoredRows | None
    num_classes: int
    held_out: StoredRows | None = None  # Source images that only the validators see.
    held_out_labels: np.ndarray = np.zeros(0, np.int32)
    class_prior: np.ndarray = np.zeros(0)  # What the user says of the target, if anything.

    def holding_out(self, share: float, seed: int) -> "Examples":
        """Moves that share of each class out of the source. A class keeps at least one image."""
        if not share:
            return self
        order, held = np.random.default_rng(seed).permutation(len(self.source)), np.zeros(len(self.source), bool)
        for label in range(self.num_classes):
            members = order[self.source_labels[order] == label]
            held[members[: min(math.ceil(share * len(members)), len(members) - 1)]] = True
        if not held.any():
            raise InputError("train.holdout: no class has an image to spare. Choose a validator that needs none.")
        return self._replace(
            source=self.source.selection(~held),
            source_labels=self.source_labels[~held],
            held_out=self.source.selection(held),
            held_out_labels=self.source_labels[held],
        )

    def described(self) -> dict[str, Any]:
        """As plain values, with which another host finds the same rows in its own copy of the cache."""
        return {name: _described(it) if isinstance(it, StoredRows) else it for name, it in self._asdict().items()}

    @classmethod
    def on_this_host(cls, described: dict[str, Any]) -> "Examples":
        """Copies from the shared cache the shards that this host lacks."""
        fields: dict[str, Any] = {name: _rows(it) if isinstance(it, dict) else it for name, it in described.items()}
        parts = [rows for rows in fields.values() if isinstance(rows, StoredRows)]
        missing = [sum(not entry.exists() for entry in rows.entries) / len(rows.entries) for rows in parts]
        require_space(sum(round(share * rows.nbytes) for share, rows in zip(missing, parts, strict=True)))
        synchronise(entry for rows in parts for entry in rows.entries)
        return cls(**fields)


def _described(rows: StoredRows) -> dict[str, Any]:
    entries = [entry_name(entry) for entry in rows.entries]
    return {"entries": entries, "places": rows.places, "row_shape": list(rows.row_shape), "dtype": rows.dtype.name}


def _rows(described: dict[str, Any]) -> StoredRows:
    entries = tuple(map(entry_named, described["entries"]))
    return StoredRows(entries, described["places"], tuple(described["row_shape"]), np.dtype(described["dtype"]))
