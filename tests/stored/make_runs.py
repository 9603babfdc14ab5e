"""Stores a few small runs of a release in an archive, with what that release predicted and how it went on training.

    python -m tests.stored.make_runs COMMIT tests/stored/NAME.tar.xz

The images are random noise, and the networks have trained on them for six steps.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FROZEN, UNKNOWN = {"model.freeze_backbone": True}, {"data.unknown_classes": True}
COMMON = {"data.source": "source", "data.target": "target", "data.image_size": 8, "model.backbone": "small_cnn"}
COMMON |= {"model.freeze_backbone": False, "model.bottleneck": 8, "model.discriminator": 8, "train.report": False}
COMMON |= {"train.steps": 6, "train.batch_size": 8, "train.log_every": 1, "train.validator": "entropy"}
COMMON |= {"train.eval_every": 2, "train.checkpoint_every": 3}
RUNS = {
    "scda": {"method": "scda"},
    "adda": {"method": "adda", **FROZEN},
    "pfan": {"method": "pfan", "pfan.rounds": 2, **FROZEN},
    "consensus": {"method": "consensus", "consensus.rounds": 1, **FROZEN},
    "etd": {"method": "etd", **FROZEN},
    "unknown": {"method": "mcc", **FROZEN, **UNKNOWN},
    "auto": {"method": "auto", "consensus.rounds": 1, **FROZEN, **UNKNOWN},
}
IN_VERSION_1 = ("scda", "adda", "pfan", "consensus")


def flags_of(name):
    """The command that began a run, without its workdir."""
    return ["--config=custom", *(f"--config.{key}={value}" for key, value in (COMMON | RUNS[name]).items())]


def train_with_this_release():
    from uda_jax.configs import base_config

    import uda_jax
    from uda_jax.main import main

    expected = {}
    for name in RUNS if "etd" in base_config() else IN_VERSION_1:
        assert main([*flags_of(name), f"--workdir={name}"]) == 0
        assert main(["export", f"--workdir={name}"]) == 0
        assert (
            main([*flags_of(name), f"--workdir={shutil.copytree(name, 'longer')}", "--config.train.extra_steps=4"]) == 0
        )
        expected[name] = {
            "probabilities": uda_jax.load(name).predict("target").probabilities.tolist(),
            "losses": [json.loads(line)["loss"] for line in Path("longer/metrics.jsonl").read_text().splitlines()],
        }
        shutil.rmtree("longer")
        for path in [*Path(name).glob("export/[!w]*"), *Path(name).glob("events.*")]:
            path.unlink()
    Path("expected.json").write_text(json.dumps(expected))


def store(commit, archive):
    from tests.support import CLASSES, write_class_folders

    with tempfile.TemporaryDirectory(prefix="runs-") as runs, tempfile.TemporaryDirectory() as code:
        files = subprocess.check_output(["git", "archive", commit, "uda_jax", "configs"])
        subprocess.run(["tar", "-x", "-C", code], input=files, check=True)
        shutil.move(f"{code}/configs", f"{code}/uda_jax")
        write_class_folders(Path(runs, "source"), per_class=7, seed=0, classes=CLASSES[:2])
        write_class_folders(Path(runs, "target"), per_class=7, seed=1)
        environment = os.environ | {"PYTHONPATH": code, "UDA_JAX_CACHE": f"{code}/cache"}
        subprocess.run([sys.executable, Path(__file__).resolve()], cwd=runs, env=environment, check=True)
        shutil.make_archive(archive.removesuffix(".tar.xz"), "xztar", runs)


if __name__ == "__main__":
    store(*sys.argv[1:]) if sys.argv[1:] else train_with_this_release()
