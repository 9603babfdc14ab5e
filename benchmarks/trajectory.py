"""Fine-tunes ResNet-50 with SCDA, here and in PyTorch, from the same weights and batches, and compares the two.

    python benchmarks/trajectory.py --peer-python=peer/bin/python --data=data

Training amplifies rounding errors, so the two never match exactly. Two control runs show how large a difference is
acceptable. The first is PyTorch with other kernels, which differs only by rounding. The second is our step without PDD,
which shows the effect of a real mistake. The limit is three times the first control's distance from PyTorch. The script
exits with 1 unless our losses, weights and batch means are within that limit, and the second control is outside it.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from uda_jax import create_train_state, make_train_step
from uda_jax.evaluation.scores import positions
from uda_jax.settings.config_files import load_config
from uda_jax.settings.defaults import settings_of
from uda_jax.settings.sections import Settings
from uda_jax.tasks.inputs import Inputs, load_inputs
from uda_jax.training.state import TrainState

Arrays = dict[str, np.ndarray]  # Named and laid out as in PyTorch.

# The batches come from a few classes, so that PDD finds confident pairs across the domains within 20 steps.
_CLASSES_DRAWN = 4
_MOST_TIMES_ROUNDING = 3
_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
_LAYERS = {
    "source_only.bottleneck.dense": "bottleneck.0",
    "source_only.bottleneck.norm": "bottleneck.1",
    "source_only.classifier": "head",
}


def config_with(flags: dict[str, str]) -> ConfigDict:
    """The recipe of `scda_office31`, with no random crop or flip, which the two libraries would draw differently."""
    fixed = {"data.crop": "none", "data.flip": "False", "train.precision": "float32"}
    return load_config("scda_office31", fixed | flags)


def draw_batches(inputs: Inputs, settings: Settings) -> Arrays:
    random, batches = np.random.default_rng(settings.run.seed), {}
    for role, domain in {"target": inputs.domains.target, "source": inputs.domains.source}.items():
        labels = positions(domain.labels, inputs.domains.classes)
        drawn = random.choice(
            np.flatnonzero(labels < _CLASSES_DRAWN), (settings.recipe.steps, settings.recipe.batch_size)
        )
        batches[role] = domain.pixels[drawn]
    return batches | {"labels": labels[drawn]}


def as_in_pytorch(state: TrainState) -> Arrays:
    arrays = {}
    for (_, *layers, leaf), array in traverse_util.flatten_dict(jax.device_get(state.variables)).items():
        layer = ".".join(layers)
        if leaf == "kernel":
            array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
        arrays[f"{_LAYERS.get(layer, layer)}.{_LEAVES[leaf]}"] = np.array(array)
    return arrays


def ours(config: ConfigDict, inputs: Inputs, batches: Arrays) -> tuple[Arrays, Arrays]:
    """Trains with our step. Returns the arrays before and after, the latter with each step's loss and `pdd_inter`."""
    state = create_train_state(config, batches["source"][0], len(inputs.domains.classes))
    step = jax.jit(make_train_step(state))
    start, logged = as_in_pytorch(state), []
    for source, labels, target in zip(batches["source"], batches["labels"], batches["target"], strict=True):
        state, metrics = step(state, {"source": source, "source_labels": labels, "target": target})
        logged.append((metrics["loss"], metrics.get("scda/pdd_inter", 0)))
    losses, inter = np.array(logged).T
    return start, as_in_pytorch(state) | {"losses": losses, "pdd_inter": inter}


def distances(run: Arrays, reference: Arrays, start: Arrays) -> dict[str, float]:
    """Returns how far `run` is from `reference`. Arrays' distances are relative to how far the reference moved."""

    def apart(*endings: str) -> float:
        names = [name for name in start if name.endswith(endings)]
        gap, moved = (sum(np.sum((arrays[name] - reference[name]) ** 2) for name in names) for arrays in (run, start))
        return float(np.sqrt(gap / moved))

    gaps = np.abs(run["losses"] - reference["losses"])
    return {
        "Loss, first 2 steps": gaps[:2].max(),
        "Loss, any step": gaps.max(),
        "Weights": apart("weight", "bias"),
        "Batch means": apart("running_mean"),
        "Batch variances": apart("running_var"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--data", required=True, help="a folder that holds office31")
    for flag, default in {"--steps": 20, "--batch-size": 32, "--image-size": 224, "--seed": 0}.items():
        parser.add_argument(flag, type=int, default=default)
    given = parser.parse_args()
    flags = {"data.root": f"{given.data}/office31", "data.image_size": str(given.image_size), "seed": str(given.seed)}
    flags |= {"train.steps": str(given.steps), "train.batch_size": str(given.batch_size)}
    jax.config.update("jax_default_matmul_precision", "highest")

    inputs = load_inputs(settings := settings_of(config_with(flags)), will_train=False)
    batches = draw_batches(inputs, settings)
    start, our_run = ours(config_with(flags), inputs, batches)
    with tempfile.TemporaryDirectory() as folder:
        for name, arrays in {"start": start, "batches": batches}.items():
            np.savez(Path(folder, name), allow_pickle=False, **arrays)

        def pytorch(*, channels_last: bool) -> Arrays:
            peer = Path(__file__).parent / "peers" / "torch_trajectory.py"
            subprocess.run([given.peer_python, peer, folder, "end.npz", str(channels_last)], check=True)
            return dict(np.load(Path(folder, "end.npz")))

        reference, rounded = pytorch(channels_last=False), pytorch(channels_last=True)
    _, without_pdd = ours(config_with(flags | {"scda.pdd_weight": "0"}), inputs, batches)

    runs = {"uda-jax": our_run, "PyTorch, with other kernels": rounded, "uda-jax, without PDD": without_pdd}
    rows = {name: distances(run, reference, start) for name, run in runs.items()}
    print(f"PyTorch's loss goes from {reference['losses'][0]:.3f} to {reference['losses'][-1]:.3f}.")
    print(f"PDD has pairs across the domains in {np.count_nonzero(our_run['pdd_inter'])} steps.\n")
    print(f"| Distance from PyTorch | {' | '.join(rows['uda-jax'])} |\n{'|---' * 6}|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{value:.1e}' for value in row.values())} |")
    our_row, rounding, mistake = rows.values()

    def is_within_rounding(row: dict[str, float]) -> bool:
        # The variances are left out, because PyTorch keeps the unbiased estimate and Flax keeps the biased one.
        return all(
            row[name] <= _MOST_TIMES_ROUNDING * rounding[name] for name in ("Loss, any step", "Weights", "Batch means")
        )

    if not is_within_rounding(our_row) or is_within_rounding(mistake):
        sys.exit("We are further from PyTorch than rounding explains, or a mistake would not show.")


if __name__ == "__main__":
    main()
