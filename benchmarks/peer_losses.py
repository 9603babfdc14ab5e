"""Trains the methods that do not beat `source_only` in PyTorch, with another library's losses, to check our results.

    python benchmarks/peer_losses.py --peer-python=peer/bin/python --data=data

The network, the recipe and the features are those of the frozen runs of `all_methods.py`.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from all_methods import OFFICE31

from uda_jax.evaluation.scores import positions
from uda_jax.settings.config_files import load_config
from uda_jax.settings.defaults import settings_of
from uda_jax.tasks.inputs import load_inputs, load_task

METHODS = ("source_only", "both_domains", "ddc", "coral", "bsp", "adda")


def save_features(path: Path, data: str, task: str) -> None:
    flags = dict(zip(("data.source", "data.target"), task.split(":"), strict=True))
    flags |= {"data.root": f"{data}/office31", "model.weights": "timm/resnet50.a1_in1k"}
    config = load_config("scda_office31", flags | {"model.freeze_backbone": "True"})
    settings = settings_of(config)
    inputs = load_inputs(settings, will_train=False)
    loaded, domains = load_task(inputs), inputs.domains
    answers = positions(domains.target.labels, domains.classes)
    np.savez(path, loaded.source.rows[:], loaded.source.labels, loaded.target[:], answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments = parser.parse_args()

    script = Path(__file__).parent / "peers" / "torch_baselines.py"
    print("| | " + " | ".join(OFFICE31) + " | Mean |\n" + "|---" * (len(OFFICE31) + 2) + "|")
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.npz") for number in range(len(OFFICE31))]
        for file, task in zip(files, OFFICE31, strict=True):
            save_features(file, arguments.data, task)
        for method in arguments.methods:
            printed = subprocess.check_output([arguments.peer_python, script, method, *files], text=True)
            figures = 100 * np.array(printed.split(), float)
            print(
                f"| `{method}` |", " | ".join(f"{figure:.1f}" for figure in (*figures, figures.mean())), "|", flush=True
            )


if __name__ == "__main__":
    main()
