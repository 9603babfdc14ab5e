"""`to_label.csv` lists the target images whose labels would help most."""

import numpy as np

from uda_jax.data.domain import Domains
from uda_jax.data.labelled import row_checksum
from uda_jax.feature_space.suggestions import choose
from uda_jax.results.calibration import Calibrated
from uda_jax.storage.spreadsheets import as_csv


def to_label_csv(domains: Domains, model: Calibrated) -> bytes:
    features, logits = model.outputs.features.target, model.outputs.logits
    _, distinct = np.unique(domains.target.hashes[: len(features)], return_index=True)
    candidates = distinct[domains.is_unlabelled(domains.target)[distinct]]
    confidence = model.head.probabilities(features[candidates], logits[candidates]).max(axis=1)
    target, chosen = domains.target.selection(candidates), choose(model.head.rows(features[candidates]), confidence)
    header, rows = ["path", "label", "reason"], [[target.paths[row], "", reason] for row, reason in chosen]
    # A number names another row once the user's file is written in another order.
    if any(path.rpartition("/")[2].isdecimal() for path, *_ in rows):
        header.append("checksum")
        rows = [[*cells, row_checksum(target.hashes[row])] for cells, (row, _) in zip(rows, chosen, strict=True)]
    return as_csv(header, rows)
