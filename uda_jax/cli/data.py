"""`uda-jax data`: all that a run does before its first step, and a report on the data."""

import argparse
import dataclasses
from pathlib import Path

from ml_collections import ConfigDict

from uda_jax.cli.start import start_on_all_hosts
from uda_jax.cli.terminal import show
from uda_jax.cli.train import workdir_of
from uda_jax.data.listing import unreadable
from uda_jax.report.contact_sheet import write_contact_sheet
from uda_jax.report.data_report import write_data_report
from uda_jax.runtime import distributed
from uda_jax.runtime.backend import check_backend
from uda_jax.runtime.workdir import Workdir
from uda_jax.settings.config_files import load_config
from uda_jax.settings.defaults import resolve
from uda_jax.settings.keys import custom_optimiser, flatten, to_settings
from uda_jax.storage.outputs import OutputFolder
from uda_jax.tasks.inputs import load_inputs, load_task
from uda_jax.training.precision import computing
from uda_jax.training.sharding import make_parallelism


def run(arguments: argparse.Namespace, overrides: dict[str, str]) -> None:
    config = start_on_all_hosts(arguments, lambda: load_config(arguments.config, overrides))
    check_backend()
    distributed.on_primary(lambda: _prepare_and_check(config, workdir_of(arguments, config)))


def _prepare_and_check(config: ConfigDict, workdir: str | Path) -> None:
    """If there are unreadable images, it raises the error that the run would, but only after writing the report."""
    folder = Workdir(workdir)
    settings = to_settings(resolve(flatten(config), folder.stored_values), custom_optimiser(config))
    make_parallelism(settings.run.parallel, settings.recipe.batch_size)  # This checks the batch size.
    lenient = dataclasses.replace(settings, data=dataclasses.replace(settings.data, skip_unreadable=True))
    checks, tables = folder.folder / "data_check", ["counts.csv", "duplicates.csv", "unreadable.csv"]
    is_ours = all((checks / name).exists() for name in tables)
    OutputFolder("--workdir", checks, is_ours).check([*tables, "contact_sheet.png"])
    with computing(settings):
        inputs = load_inputs(lenient, will_train=False)
        show(write_data_report(checks, inputs.domains))
        if has_images := settings.data.has_images:
            frozen = settings.model.freeze_backbone
            write_contact_sheet(checks / "contact_sheet.png", inputs.domains, settings.data, frozen)
        show(f"The full tables{' and a contact sheet' if has_images else ''} are in {checks}")
        if inputs.domains.unreadable and not settings.data.skip_unreadable:
            raise unreadable(inputs.domains.unreadable)
        load_task(inputs)
    show("The data and the weights are ready: the run needs no network.")
