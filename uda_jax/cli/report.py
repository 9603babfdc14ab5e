"""`uda-jax report` writes the report on a run, or compares several."""

import argparse

from uda_jax.cli.start import start_alone
from uda_jax.cli.terminal import show
from uda_jax.errors import InputError
from uda_jax.evaluation.finished_run import open_finished
from uda_jax.report.page import write_report
from uda_jax.storage.files import output_file, output_folder


def run(arguments: argparse.Namespace, overrides: dict[str, str]) -> None:
    if arguments.input == "":
        raise InputError("--input is empty. Give a folder, an archive, a list or one image, or leave it out.")
    start_alone(arguments)
    runs = list(map(open_finished, arguments.workdir))
    default = runs[0].folder / "report.html" if len(runs) == 1 else "comparison.html"
    path = output_file("--output", arguments.output or default, ".html")
    pdf_folder = output_folder("--figures", arguments.figures) if arguments.figures else None
    write_report(runs, path, pdf_folder, arguments.input)
    show(f"The report is {path}")
