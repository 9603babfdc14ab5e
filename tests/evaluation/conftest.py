import shutil

import jax
import pytest

from tests import support
from uda_jax import train_and_evaluate
from uda_jax.training import sharding


@pytest.fixture(scope="session")
def _finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    source, target = (
        support.write_class_folders(root / name, per_class=13, seed=seed, classes=support.AWKWARD_CLASSES)
        for seed, name in enumerate(["source", "target"])
    )
    recipe = {"train__steps": 30, "train__eval_every": 10, "train__log_every": 5, "train__baseline": True}
    config = support.tiny_config(source, target, method="pfan", model__freeze_backbone=True, **recipe)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UDA_JAX_CACHE", str(root / "cache"))
        patch.setattr(sharding, "_all_devices", lambda: jax.devices()[:1])
        train_and_evaluate(config, root / "run")
    target.rename(root / "photos")
    for folder in ("source", "cache", "run/checkpoints"):
        shutil.rmtree(root / folder)
    return root


@pytest.fixture
def moved(_finished, tmp_path, monkeypatch):
    """A finished run with a frozen backbone and a baseline, whose source and cache have been deleted.

    Its target images have been moved to `./photos`.
    """
    for name in ("run", "photos"):
        shutil.copytree(_finished / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "run"
