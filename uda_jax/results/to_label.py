"""`to_label.csv` lists the target images whose labels would help most."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uda_jax.data.domain import Domains
from uda_jax.data.labelled import row_checksum
from uda_jax.feature_space.suggestions import choose
from uda_jax.results.calibration import Calibrated


class Suggestion(NamedTuple):
    row: int  # In `domains.target`.
    reason: str
    probabilities: np.ndarray  # The model's, for `domains.predicted_classes`.


def suggestions_of(domains: Domains, model: Calibrated) -> list[Suggestion]:
    features, logits = model.outputs.features.target, model.outputs.logits
    _, distinct = np.unique(domains.target.hashes[: len(features)], return_index=True)
    is_unlabelled, rows = domains.is_unlabelled(domains.target)[distinct], model.head.rows(features)
    candidates = distinct[is_unlabelled]
    probabilities = model.head.probabilities(features[candidates], logits[candidates])
    chosen = choose(rows[candidates], probabilities.max(axis=1), rows[distinct[~is_unlabelled]])
    return [Suggestion(int(candidates[row]), reason, probabilities[row]) for row, reason in chosen]


def to_label_table(domains: Domains, suggestions: Sequence[Suggestion]) -> tuple[list[str], list[list[str]]]:
    """Returns the file's header and its rows."""
    target = domains.target
    header, rows = ["path", "label", "reason"], [[target.paths[each.row], "", each.reason] for each in suggestions]
    # A number names another row once the user's file is written in another order.
    if any(path.rpartition("/")[2].isdecimal() for path, *_ in rows):
        header.append("checksum")
        rows = [[*cells, row_checksum(target.hashes[each.row])] for cells, each in zip(rows, suggestions, strict=True)]
    return header, rows
