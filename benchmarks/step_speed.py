"""Times SCDA's fine-tuning step on amazon→webcam, ours and then PyTorch's, on whatever hardware is present.

    python benchmarks/step_speed.py --peer-python=/path/to/env-with-timm/bin/python --root=data/office31

Each figure is the median of `--repeats` stretches of `--steps` steps, after one more that warms up. Weights are random.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path


def our_rates(arguments: argparse.Namespace, parallel: str) -> list[float]:
    settings = {
        "parallel": parallel,
        "data.root": arguments.root,
        "data.image_size": arguments.image_size,
        "model.backbone": arguments.backbone,
        "model.weights": "none",
        "train.batch_size": arguments.batch_size,
        "train.steps": arguments.steps * (arguments.repeats + 1),
        "train.log_every": arguments.steps,
        "train.eval_every": 0,
        "train.checkpoint_every": 0,
    }
    with tempfile.TemporaryDirectory() as workdir:
        command = [sys.executable, "-m", "uda_jax.main", "--config=scda_office31", f"--workdir={workdir}"]
        flags = [f"--config.{key}={value}" for key, value in settings.items()]
        subprocess.run(command + flags, check=True, stdout=sys.stderr)
        lines = Path(workdir, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["steps_per_second"] for line in lines[1:]]


def peer_rates(arguments: argparse.Namespace) -> dict[str, list[float]]:
    names = ("root", "backbone", "batch_size", "image_size", "steps", "repeats")
    flags = [f"--{name.replace('_', '-')}={getattr(arguments, name)}" for name in names]
    peer = Path(__file__).parent / "peers" / "torch_scda.py"
    return json.loads(subprocess.check_output([arguments.peer_python, str(peer), *flags]).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--root", required=True)
    parser.add_argument("--backbone", default="resnet50")
    for name, default in {"--batch-size": 32, "--image-size": 224, "--steps": 60, "--repeats": 5}.items():
        parser.add_argument(name, type=int, default=default)
    arguments = parser.parse_args()

    def print_row(name: str, steps_per_second: list[float]) -> None:
        rates = [2 * arguments.batch_size * rate for rate in steps_per_second]
        print(f"| {name} | {statistics.median(rates):.0f} | {min(rates):.0f} to {max(rates):.0f} |", flush=True)

    print("| | Images per second | Range |\n|---|---|---|")
    for parallel in ("jit", "pmap"):
        print_row(f"uda-jax, `{parallel}`", our_rates(arguments, parallel))
    for name, rates in peer_rates(arguments).items():
        print_row(f"PyTorch, `{name}`", rates)


if __name__ == "__main__":
    main()
