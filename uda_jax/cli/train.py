"""`uda-jax train` begins or resumes a run, and prints its result."""

import argparse
from pathlib import Path

from uda_jax.cli.start import start_on_all_hosts
from uda_jax.cli.terminal import show
from uda_jax.errors import InputError
from uda_jax.evaluation.summary import lines_of, missed_in_words, task_in_words
from uda_jax.report.next_command import Flags
from uda_jax.run import run_with_flags
from uda_jax.runtime import distributed
from uda_jax.runtime.default_workdir import default_workdir
from uda_jax.runtime.workdir import Workdir
from uda_jax.settings.config_files import load_config, parsed_overrides
from uda_jax.settings.keys import Config
from uda_jax.storage.files import located


def run(arguments: argparse.Namespace, overrides: dict[str, str]) -> None:
    def read_config() -> Config:
        if arguments.config:
            return load_config(arguments.config, overrides)
        if not (arguments.workdir and Workdir(arguments.workdir[-1]).stored_values):
            raise InputError("train needs --config, such as --config=quickstart, or the --workdir of a run to resume.")
        return parsed_overrides(overrides)

    config = start_on_all_hosts(arguments, read_config)
    flags = Flags(arguments.config, overrides) if arguments.config else None
    train_and_show(config, workdir_of(arguments, config), flags)


def workdir_of(arguments: argparse.Namespace, config: Config) -> str | Path:
    return (arguments.workdir or [""])[-1] or default_workdir(Path(arguments.config).stem, config)


def train_and_show(config: Config, workdir: str | Path, flags: Flags | None = None) -> None:
    result = run_with_flags(config, workdir, flags)
    if distributed.is_primary_host():
        show("\n".join([task_in_words(result), *lines_of(result), *missed_in_words(result)]))
        report = ", report.html" if (located("--workdir", workdir) / "report.html").exists() else ""
        show(f"Predictions, metrics{report} and the model are in {workdir}")
        if (page := located("--workdir", workdir) / "label.html").exists():
            show(f"To improve the model and measure it, label a few images in {page}")
