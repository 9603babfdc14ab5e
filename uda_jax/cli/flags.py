"""Which flags each command takes. Nothing here loads JAX, so `--help` is quick."""

import argparse
import functools
import re
from collections.abc import Callable, Sequence
from typing import NoReturn

import uda_jax
from uda_jax.errors import InputError, unknown

_OVERRIDE = "--config."
_EPILOG = """\
--config.KEY=VALUE sets any key of the config, such as --config.train.steps=3000.
The same command again resumes the run, or prints its result if it is finished.

examples:
  uda-jax --config=quickstart
  uda-jax --config=custom --config.data.source=photos/studio --config.data.target=photos/field
  uda-jax compile --config=scda_domainnet --devices=v5litepod-4
  uda-jax sweep --config=pfan_digits --methods source_only pfan --vary=pfan.temperature=1,1.8
  uda-jax predict --workdir=runs/a2w --input=new_photos --output=labels.csv
  uda-jax report runs/scda runs/pfan --output=comparison.html

"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{self.prog}: {message}. See --help.")


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, dict[str, str]]:
    """Returns the flags and the config overrides. `workdir` is a list."""
    parser, commands = _parsers()
    if argv and argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version"):
        argv = ["train", *argv]
    if argv and not argv[0].startswith("-") and argv[0] not in commands:
        raise unknown("command", argv[0], commands)
    # Which keys exist is known only once JAX is loaded, so each one on the command line becomes a flag as it is.
    keys = dict.fromkeys(argument.partition("=")[0] for argument in argv if argument.startswith(_OVERRIDE))
    for flag in keys if argv[0:1] and argv[0] in commands else ():
        commands[argv[0]].add_argument(flag, dest=flag, nargs="?", const="True", help=argparse.SUPPRESS)
    arguments, others = parser.parse_known_args(argv)
    name, workdirs = arguments.command, [*arguments.workdir, *vars(arguments).get("folders", ())]
    if others:
        raise _not_taken(others[0].partition("=")[0], name, commands)
    if keys and name in ("check", "report", "export"):
        raise InputError(f"{name} takes no settings. Leave out {next(iter(keys))}.")
    if "folders" in arguments and name != "check" and not workdirs:
        raise InputError(f"{name} needs --workdir, such as --workdir=runs/NAME. See --help.")
    if "folders" in arguments and name != "report" and len(workdirs) > 1:
        raise InputError(f"{name} takes one workdir, but got {' and '.join(workdirs[:2])}.")
    arguments.workdir = workdirs
    return arguments, {flag.removeprefix(_OVERRIDE): getattr(arguments, flag) for flag in keys}


def _not_taken(word: str, name: str, commands: dict[str, _Parser]) -> InputError:
    if not word.startswith("-"):
        return InputError(f"{name} does not take {word!r}. Put the command first, and write flags as --NAME=VALUE.")
    flags = {command: re.findall(r"--\w+", parser.format_usage()) for command, parser in commands.items()}
    if owners := [command for command in commands if word in flags[command]]:
        return InputError(f"{name} does not take {word}, which is for: {', '.join(owners)}.")
    return unknown("flag", word, [*flags[name], _OVERRIDE + (word.lstrip("-") if "." in word else "KEY")])


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    purpose = "Adapts an image classifier from a labelled source domain to an unlabelled target domain."
    parser = _Parser("uda-jax", description=purpose, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"uda-jax {uda_jax.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, *, config: str = "", hosts: bool = False) -> Callable[..., object]:
        """`config` is "required", "optional", or else only the file that registers a run's own methods."""
        own = subparsers.add_parser(name, help=purpose, description=f"{name} {purpose}.", allow_abbrev=False)
        about = "a config file, or the name of a shipped config" if config else "a file that registers your own method"
        own.add_argument("--config", required=config == "required", help=about)
        own.add_argument("--workdir", action="append", default=[], help="the run's folder, on a disk or gs://")
        if not config:
            own.add_argument("folders", nargs="*", help=argparse.SUPPRESS)
        if hosts:
            flag = own.add_argument_group("several hosts", "TPU pods and Slurm need none of these.").add_argument
            flag("--coordinator_address", metavar="HOST:PORT", help="a free port on the host of process 0")
            flag("--num_processes", type=int, metavar="N", help="how many processes take part")
            flag("--process_id", type=int, metavar="I", help="this process's number, from 0")
        return own.add_argument

    command("train", "trains, scores and reports. It is the default", config="optional", hosts=True)
    command("data", "fetches, prepares and checks all that a run needs", config="required", hosts=True)
    command("check", "tests this machine's devices and hosts in a few minutes, with no download", hosts=True)

    flag = command("compile", "shows what memory and work a run would need on a TPU", config="required", hosts=True)
    flag("--devices", required=True, help="a TPU such as v5litepod-4, or simulated devices such as cpu-8")

    flag = command("sweep", "trains tasks x methods x seeds x settings, and prints their table", config="required")
    several = functools.partial(flag, nargs="+", action="extend")
    several("--tasks", metavar="SOURCE:TARGET", help="or for a benchmark, all (default: the config's)")
    several("--methods", metavar="METHOD", help="or rows of the sweep (default: the config's)")
    several("--seeds", metavar="SEED", help="(default: 0 1 2)")
    several("--vary", metavar="KEY=VALUE,VALUE", help="settings, of which every combination is tried")
    flag("--choose", metavar="VALIDATOR", help="what picks a setting without target labels (default: class_ami)")
    flag("--checkpoint", default="selected", metavar="selected|last")
    flag("--index", type=int, metavar="I", help="this machine's number, from 0")
    flag("--count", type=int, metavar="N", help="how many machines share the runs")
    flag("--jobs", type=int, metavar="N", help="how many runs train at once (default: one on each accelerator)")
    flag("--table_only", "--table-only", action="store_true", help="count and tabulate, but do not train")

    recall = {"action": "append", "metavar": "CLASS:SHARE", "help": "find so much of a class, such as defective:0.95"}
    flag = command("predict", "labels new images with a run or an export, and scores them if they have labels")
    flag("--input", required=True, help="a folder, an archive, a list or one image")
    flag("--output", metavar="FILE.csv", help="(default: print the table)")
    flag("--checkpoint", default="selected", metavar="selected|last")
    flag("--top_k", "--top-k", type=int, default=1, metavar="K", help="how many classes to list")
    flag("--min_confidence", "--min-confidence", type=float, default=0.0, metavar="P", help="no label below this")
    flag("--recall", **recall)
    flag("--features", nargs="?", const="features.npz", metavar="FILE.npz", help="also save the features")
    flag("--scores", metavar="FILE.json", help="save the test for drift, and any scores")
    flag("--skip_unreadable", "--skip-unreadable", action="store_true", help="go on without damaged images")

    flag = command("adapt", "adapts a finished or exported model to new images, without its source", hosts=True)
    flag("--input", required=True, help="a folder, an archive or a list")
    flag("--output", required=True, metavar="FOLDER", help="the new run's workdir")

    flag = command("report", "writes a run's report, or compares several")
    flag("--output", metavar="FILE.html", help="(default: in the workdir)")
    flag("--figures", metavar="FOLDER", help="also save each figure as a PDF")
    flag("--input", help="images for which to draw activation maps: a folder, an archive, a list or one image")

    flag = command("export", "writes a model that runs without uda-jax")
    flag("--output", metavar="FOLDER", help="(default: in the workdir)")
    flag("--checkpoint", default="selected", metavar="selected|last")
    flag("--recall", **recall)
    flag("--onnx", action="store_true", help="also write ONNX, which needs the onnx extra")
    flag("--adaptable", action="store_true", help="also store the class statistics for adapt")

    overview = _EPILOG + "".join(each.format_usage() for each in (parser, *subparsers.choices.values()))
    for each in (parser, *subparsers.choices.values()):
        each.epilog, each.formatter_class = overview, argparse.RawDescriptionHelpFormatter
    return parser, subparsers.choices
