"""The losses, installed without the package's dependencies, beside nothing but JAX."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.losses.cases import OBJECTIVE_NAMES
from tests.support import REPOSITORY
from uda_jax import losses

JAX_AND_ITS_DEPENDENCIES = ("jax", "jaxlib", "ml_dtypes", "numpy", "opt_einsum", "scipy")
SCRIPT = """
import importlib.util, runpy, sys

site, table = sys.argv[1:]
assert importlib.util.find_spec("flax") is None

import jax, numpy
from uda_jax import losses, reverse_gradient

assert losses.__file__.startswith(site), losses.__file__
assert jax.grad(reverse_gradient)(1.0) == -1
cases = runpy.run_path(table)
for case in [*cases["LOSSES"], cases["PROTOTYPES"], *cases["OBJECTIVES"]]:
    results = case.value_and_gradients(cases["batch"]())
    assert all(numpy.isfinite(values).all() for values in results.values()), case.id
    print(case.name)
"""


@pytest.mark.full
def test_every_loss_runs_with_only_jax_and_its_dependencies(tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    for folder in ("uda_jax", "configs"):  # A copy, because pip builds inside the folder that it is given.
        shutil.copytree(REPOSITORY / folder, checkout / folder)
    for file in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / file, checkout)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*install, f"--target={site}", checkout], check=True)
    for package in JAX_AND_ITS_DEPENDENCIES:
        (site / package).symlink_to(Path(importlib.util.find_spec(package).origin).parent)

    # With -S, Python sees only its standard library and `site`.
    command = [sys.executable, "-S", "-c", SCRIPT, site, REPOSITORY / "tests" / "losses" / "cases.py"]
    ran = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, text=True)
    assert set(ran.split()) >= set(losses.__all__) - OBJECTIVE_NAMES | {"scda", "pfan"}
