"""The command line: `python -m uda_jax.main`, also installed as `uda-jax`."""

import argparse
import contextlib
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import uda_jax
from uda_jax._errors import InputError, Preempted, TrainingError, unknown

__all__ = ["main"]

_OVERRIDE = "--config."
_COMMANDS = (
    "train (the default); data, which fetches, prepares and checks all that the run needs, without training; "
    "or compile, which reports what the run would take of a TPU, without one"
)
_CLUSTER_FLAGS = "--coordinator_address", "--num_processes", "--process_id"
_GOING_ON = "The same command goes on from the last checkpoint, or the last prepared shard."
_EPILOG = """\
overrides:
  --config.KEY=VALUE  sets any key of the config, such as --config.train.steps=3000

examples:
  uda-jax --config=quickstart
  uda-jax --config=custom --config.data.source=photos/studio --config.data.target=photos/field
  uda-jax data --config=scda_domainnet
  uda-jax compile --config=scda_domainnet --devices=v5litepod-8
  uda-jax --config=pfan_digits --config.data.source=svhn --config.data.target=mnist
  uda-jax --config=scda_office31 --config.data.root=data/office31 --config.model.freeze_backbone=True

The same command again resumes the run, or prints its result if it is finished."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns the exit code.

    That is 0, 1 if the run failed, 2 for bad input, 75 if it was preempted, or 130 if it was interrupted.
    """
    _show_log()
    with _preempted_by_sigterm():
        try:
            exit_code = _attempt(sys.argv[1:] if argv is None else argv)
        except Exception:
            if not _has_other_hosts():
                raise
            traceback.print_exc()  # A fault of ours, after which the other hosts must not be kept waiting.
            exit_code = 1
        if _has_other_hosts():
            from uda_jax.training._cluster import leave

            leave(exit_code)
    return exit_code


def _has_other_hosts() -> bool:
    return "uda_jax.training._cluster" in sys.modules and sys.modules["jax"].distributed.is_initialized()


@contextlib.contextmanager
def _preempted_by_sigterm() -> Iterator[None]:
    """Outside the training loop, which saves first, there is nothing to finish."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def stop(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise Preempted

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _attempt(argv: Sequence[str]) -> int:
    try:
        _run_command(*_parse(argv))
    except (InputError, TrainingError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except OSError as error:
        print(
            f"Error: {error}. Checkpoints and prepared data are kept: once that is fixed, run the same command.",
            file=sys.stderr,
        )
        return 1
    except (Preempted, KeyboardInterrupt) as stop:
        preempted = isinstance(stop, Preempted)
        print(*filter(None, ["Preempted." if preempted else "Interrupted.", str(stop), _GOING_ON]), file=sys.stderr)
        return 75 if preempted else 130
    return 0


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, dict[str, str]]:
    parser = argparse.ArgumentParser(
        prog="uda-jax",
        description="Adapts an image classifier from a labelled source domain to an unlabelled target domain.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("command", nargs="?", default="train", choices=["train", "data", "compile"], help=_COMMANDS)
    parser.add_argument("--config", required=True, help="a config file, or the name of a shipped config")
    parser.add_argument("--workdir", help="where the run's files go, on a disk or gs:// (default: under runs/)")
    parser.add_argument("--devices", help="for compile: a TPU such as v5litepod-8, or simulated devices such as cpu-8")
    hosts = parser.add_argument_group("several hosts", "TPU pods and Slurm need none of these.")
    hosts.add_argument("--coordinator_address", metavar="HOST:PORT", help="a free port on the host of process 0")
    hosts.add_argument("--num_processes", type=int, metavar="N", help="how many processes take part")
    hosts.add_argument("--process_id", type=int, metavar="I", help="this one's number, from 0")
    parser.add_argument("--version", action="version", version=f"uda-jax {uda_jax.__version__}")
    # Which keys exist is known only once JAX is loaded, so each one on the command line becomes a flag as it is.
    for flag in {argument.partition("=")[0] for argument in argv if argument.startswith(_OVERRIDE)}:
        parser.add_argument(flag, dest=flag, nargs="?", const="True", help=argparse.SUPPRESS)
    arguments, others = parser.parse_known_args(argv)
    if others:
        flag = others[0].partition("=")[0]
        as_override = _OVERRIDE + (flag.lstrip("-") if "." in flag else "KEY")
        raise unknown("flag", flag, ["--config", "--workdir", "--devices", *_CLUSTER_FLAGS, as_override])
    if (arguments.devices is None) == (arguments.command == "compile"):
        raise InputError("compile needs --devices, such as --devices=v5litepod-8, and no other command takes it.")
    overrides = {
        flag.removeprefix(_OVERRIDE): text for flag, text in vars(arguments).items() if flag.startswith(_OVERRIDE)
    }
    return arguments, overrides


def _run_command(arguments: argparse.Namespace, overrides: dict[str, str]) -> None:
    # These load JAX, which `--help` does without.
    from uda_jax._config_files import load_config
    from uda_jax.training import _cluster, _hardware, _hosts
    from uda_jax.training._compile_check import compile_and_report
    from uda_jax.training._data_check import prepare_and_check
    from uda_jax.training._workdir import default_workdir

    if arguments.command == "compile":
        compile_and_report(load_config(arguments.config, overrides), arguments.devices, _show)
        return
    _cluster.join(arguments.coordinator_address, arguments.num_processes, arguments.process_id)
    config = _hosts.together(lambda: load_config(arguments.config, overrides))
    _hosts.together(_hardware.keep_compiled_programs)
    workdir = arguments.workdir or default_workdir(Path(arguments.config).stem, config)
    if arguments.command == "data":
        prepare_and_check(config, workdir, _show)
        return
    result = uda_jax.train_and_evaluate(config, workdir)
    if _hosts.is_leader():
        _show(_summary(result))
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


def _unless_an_abandoned_write(unraisable: Any) -> None:
    """After one of a checkpoint's writes has failed, and been reported, each of the others would print a traceback."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _show_log() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # Or each of the hub's retries prints four lines.
    logging.getLogger("absl").setLevel(logging.ERROR)  # tfds warns of each folder in which it looks in vain.
    sys.unraisablehook = _unless_an_abandoned_write
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log = logging.getLogger("uda_jax")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


if __name__ == "__main__":
    sys.exit(main())
