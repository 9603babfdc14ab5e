"""The name of a run's folder, if the user gives none."""

import os
import re
from pathlib import Path

from uda_jax.data.cache import digest
from uda_jax.data.domain import content_hash
from uda_jax.data.own_data import split_names
from uda_jax.settings.defaults import base_config
from uda_jax.settings.keys import Config, flatten


def default_workdir(config_name: str, config: Config) -> Path:
    """A folder under `runs/`, named after the config, the method, the task and the seed."""
    values = flatten(base_config()) | flatten(config)
    source, target = (
        "+".join(os.path.basename(os.path.abspath(name.strip())) for name in values[key].split(","))
        for key in ("data.source", "data.target")
    )

    rows = "".join(f"-{values[key][:30]}" for key in ("data.source_rows", "data.target_rows") if values[key])
    suffix = (
        rows + ("-unknown" if values["data.unknown_classes"] else "") + _labels_in_name(values["data.target_labelled"])
    )
    name = f"{config_name}-{values['method']}-{source[:40]}-{target[:40]}-seed{values['seed']}{suffix}"
    return Path("runs", re.sub(r"[^\w+.-]", "_", name))


def _labels_in_name(setting: str) -> str:
    """More labels in the same file make another run, so the files' content counts."""
    paths = [Path(name).expanduser() for name in split_names(setting)]
    contents = [content_hash(path.read_bytes()) if path.is_file() else str(path) for path in paths]
    return f"-labelled-{digest(contents)[:6]}" if paths else ""
