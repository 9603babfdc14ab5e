"""`uda-jax export` writes a model that runs without uda-jax."""

import argparse

from uda_jax.cli.start import start_alone
from uda_jax.cli.terminal import show
from uda_jax.evaluation.finished_run import open_finished
from uda_jax.inference.export import export
from uda_jax.progress import elapsed_shown
from uda_jax.storage.files import output_folder


def run(arguments: argparse.Namespace, overrides: dict[str, str]) -> None:
    start_alone(arguments)
    finished = open_finished(arguments.workdir[0])
    folder = output_folder("--output", arguments.output or finished.folder / "export")
    with elapsed_shown("Exporting"):
        names = export(
            finished,
            folder,
            arguments.checkpoint,
            onnx=arguments.onnx,
            adaptable=arguments.adaptable,
            recall=arguments.recall,
        )
    show(f"{', '.join(names)} are in {folder}")
