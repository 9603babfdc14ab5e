"""The command line: `python -m uda_jax.main`, also installed as `uda-jax`."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import uda_jax
from uda_jax._errors import InputError, TrainingError, unknown

__all__ = ["main"]

_OVERRIDE = "--config."
_COMMANDS = "train (the default); or data, which fetches, prepares and checks all that the run needs, without training"
_EPILOG = """\
overrides:
  --config.KEY=VALUE  sets any key of the config, such as --config.train.steps=3000

examples:
  uda-jax --config=quickstart
  uda-jax --config=custom --config.data.source=photos/studio --config.data.target=photos/field
  uda-jax data --config=scda_domainnet
  uda-jax --config=pfan_digits --config.data.source=svhn --config.data.target=mnist
  uda-jax --config=scda_office31 --config.data.root=data/office31 --config.model.freeze_backbone=True

The same command again resumes the run, or prints its result if it is finished."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns the exit code: 0, 1 if the run failed, 2 for bad input, or 130 if interrupted."""
    _show_log()
    try:
        _run_command(*_parse(sys.argv[1:] if argv is None else argv))
    except (InputError, TrainingError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except OSError as error:
        print(
            f"Error: {error}. Checkpoints and prepared data are kept: once that is fixed, run the same command.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        print(
            "Interrupted. The same command goes on from the last checkpoint, or the last prepared shard.",
            file=sys.stderr,
        )
        return 130
    return 0


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, dict[str, str]]:
    parser = argparse.ArgumentParser(
        prog="uda-jax",
        description="Adapts an image classifier from a labelled source domain to an unlabelled target domain.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("command", nargs="?", default="train", choices=["train", "data"], help=_COMMANDS)
    parser.add_argument("--config", required=True, help="a config file, or the name of a shipped config")
    parser.add_argument("--workdir", help="where the run's files go (default: a folder under runs/)")
    parser.add_argument("--version", action="version", version=f"uda-jax {uda_jax.__version__}")
    # Which keys exist is known only once JAX is loaded, so each one on the command line becomes a flag as it is.
    for flag in {argument.partition("=")[0] for argument in argv if argument.startswith(_OVERRIDE)}:
        parser.add_argument(flag, dest=flag, nargs="?", const="True", help=argparse.SUPPRESS)
    arguments, others = parser.parse_known_args(argv)
    if others:
        flag = others[0].partition("=")[0]
        as_override = _OVERRIDE + (flag.lstrip("-") if "." in flag else "KEY")
        raise unknown("flag", flag, ["--config", "--workdir", as_override])
    overrides = {
        flag.removeprefix(_OVERRIDE): text for flag, text in vars(arguments).items() if flag.startswith(_OVERRIDE)
    }
    return arguments, overrides


def _run_command(arguments: argparse.Namespace, overrides: dict[str, str]) -> None:
    # These load JAX, which `--help` does without.
    from uda_jax._config_files import load_config
    from uda_jax.training._data_check import prepare_and_check
    from uda_jax.training._workdir import default_workdir

    config = load_config(arguments.config, overrides)
    workdir = arguments.workdir or default_workdir(Path(arguments.config).stem, config)
    if arguments.command == "data":
        prepare_and_check(config, workdir, _show)
    else:
        _show(_summary(uda_jax.train_and_evaluate(config, workdir)))
        _show(f"Predictions, metrics and checkpoints are in {workdir}")


def _show(text: str) -> None:
    """Prints `text`, though a file or class name in it may be more than the terminal can show."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _summary(result: dict[str, Any]) -> str:
    accuracy, baseline = result["accuracy"], result.get("baseline_accuracy")
    lines = [f"{result['source']} -> {result['target']}, seed {result['seed']}, {result['steps']} steps"]
    if accuracy is None:
        lines.append("The target has no labels, so there is no accuracy.")
    elif baseline:
        lines.append(f"Target accuracy before adaptation (source_only): {baseline['last']:.1%}")
        lines.append(f"Target accuracy after adaptation ({result['method']}): {accuracy['last']:.1%}")
    else:
        lines.append(f"Target accuracy ({result['method']}): {accuracy['last']:.1%}")
    return "\n".join(lines)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def _show_log() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # Or each of the hub's retries prints four lines.
    logging.getLogger("absl").setLevel(logging.ERROR)  # tfds warns of each folder in which it looks in vain.
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log = logging.getLogger("uda_jax")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


if __name__ == "__main__":
    sys.exit(main())
