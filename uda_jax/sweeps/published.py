"""The accuracy tables of the PFAN paper (Chen et al., CVPR 2019) and the SCDA paper (Li et al., ICCV 2021).

`published.csv` holds their accuracies in percent, under this package's names for the methods. The `mean` rows are
copied from the papers, not computed.
"""

import csv
import importlib.resources
from typing import NamedTuple

from uda_jax.errors import unknown
from uda_jax.sweeps.definition import Task

MEAN = Task("mean", "mean")


class Published(NamedTuple):
    title: str
    cells: dict[str, dict[Task, str]]  # The text of each cell, by method and then by task.


def published(table: str, dataset: str, backbone: str) -> Published:
    """Returns the published accuracies of `table` for `dataset`.

    If `table` is empty, a table that uses `backbone` is chosen. If there is none, a table that uses a ResNet is
    preferred.
    """
    with importlib.resources.files(__package__).joinpath("published.csv").open(encoding="utf-8") as file:
        records = list(csv.DictReader(file))
    if table and table not in (tables := dict.fromkeys(record["table"] for record in records)):
        raise unknown("published table", table, tables)
    fitting = [record for record in records if record["dataset"] == dataset and table in ("", record["table"])]
    if not fitting:
        return Published("", {})
    first = min(fitting, key=lambda record: (record["backbone"] != backbone, record["backbone"] == "alexnet"))
    cells: dict[str, dict[Task, str]] = {}
    for record in fitting:
        if record["table"] == first["table"]:
            figure = " ± ".join(filter(None, (record["accuracy"], record["spread"])))
            cells.setdefault(record["method"], {})[Task(record["source"], record["target"])] = figure
    paper, number = first["table"].split("_table")
    return Published(
        f"Table {number} of the {paper.upper()} paper, which trains all layers of {first['backbone']}", cells
    )
