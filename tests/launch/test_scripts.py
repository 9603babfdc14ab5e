import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]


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
def test_the_stand_in_accepts_only_flags_that_gcloud_has():
    """Reads the installed gcloud's table of commands, and never runs it."""
    sdk = Path(shutil.which("gcloud") or "gcloud").resolve().parent.parent
    table = sdk / "data/cli/gcloud_completions.py"
    if not table.exists():
        pytest.skip("needs an installed gcloud, for its reference")
    root = ast.literal_eval(table.read_text().partition("STATIC_COMPLETION_CLI_TREE = ")[2])
    for line in (REPOSITORY / "tests/launch/stand_ins/gcloud_flags.txt").read_text().splitlines():
        words, flags = line.split(":")
        command = root
        for word in words.split():
            command = command["commands"][word]
        # The table lists a flag that the root has too, such as create's --version, at the root alone.
        assert set(flags.split()) <= {*command["flags"], *root["flags"]}, words
