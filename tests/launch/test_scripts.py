import json
import platform
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
_UNNEEDED = re.compile(r"site-packages|__pycache__|/test/|/share/|/bin/(?!python)")


def test_the_scripts_pass_shellcheck():
    scripts = [*REPOSITORY.glob("launch/*.sh"), REPOSITORY / ".ci/run"]
    shellcheck = Path(sys.executable).with_name("shellcheck")
    result = subprocess.run([shellcheck, "-x", *scripts], cwd=REPOSITORY, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_the_stand_in_rejects_a_flag_that_the_command_lacks(world):
    result = world.run("gcloud", "compute", "tpus", "tpu-vm", "delete", "uda", "--worker=all")
    assert (result.returncode, "unrecognized arguments: --worker" in result.stderr) == (1, True)
    (world.root / "rejected").unlink()


@pytest.mark.full
def test_with_only_an_old_python_uv_makes_the_environment_and_installs_the_pinned_versions(world):
    """The real uv, offline. It downloads this test's own Python, and packages from a folder."""
    version = dict(zip(("major", "minor", "patch"), sys.version_info, strict=False))
    with tarfile.open(world.root / "python.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(sys.base_prefix, "python", filter=lambda file: None if _UNNEEDED.search(file.name) else file)
    download = {
        "name": "cpython",
        "arch": {"family": platform.machine(), "variant": None},
        "os": "linux",
        "libc": "gnu",
    }
    download |= version | {"prerelease": "", "url": (world.root / "python.tar.gz").as_uri(), "variant": None}
    world.write("downloads.json", json.dumps({"only": download}))
    script = world.checkout / "launch/environment.sh"
    script.write_text(script.read_text().replace("--python 3.12", "--python {major}.{minor}".format(**version)))
    world.stand_in("uv_itself", f'exec "{Path(sys.executable).with_name("uv")}" "$@"')

    for number in ["1.0", "2.0"]:
        _write_wheel(world.root / "wheels", "jax", number)
    wheel = _write_wheel(world.checkout, "uda_jax", "0", requires="jax")
    backend = f"import shutil\nbuild_editable = lambda to, *_, **__: shutil.copy('{wheel}', to) and '{wheel}'"
    world.write(world.checkout / "backend.py", backend)
    build_system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    world.write(world.checkout / "pyproject.toml", build_system)
    world.environment |= {
        "UV_PYTHON_DOWNLOADS_JSON_URL": str(world.root / "downloads.json"),
        "UV_FIND_LINKS": str(world.root / "wheels"),
        "UV_DEFAULT_INDEX": (world.root / "wheels").as_uri(),
        "UDA_JAX_EXTRA": "cpu",
    }
    program = "import importlib.metadata, sys; print(importlib.metadata.version('jax'), sys.base_prefix)"
    result = world.run("bash", "-c", f'source launch/environment.sh && use_environment && python -c "{program}"')
    assert result.stdout.startswith(f"1.0 {world.root}/home/"), result.stderr


def _write_wheel(folder, name, version, requires=None):
    folder.mkdir(exist_ok=True)
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        "METADATA": metadata + (f"Requires-Dist: {requires}\n" if requires else ""),
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for file, text in files.items():
            wheel.writestr(f"{name}-{version}.dist-info/{file}", text)
    return path.name


def test_a_python_that_is_too_old_is_refused_when_it_is_named(world):
    world.environment["PYTHON"] = "python3"
    result = world.run("launch/local.sh")
    assert (result.returncode, "PYTHON is python3, which is not a Python 3.11" in result.stderr) == (2, True)
