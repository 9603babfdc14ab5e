"""Plants one fault at a time in a copy of the code, and checks that the tests which CI runs then fail.

python benchmarks/planted_faults.py
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).resolve().parents[1]


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    tests: str  # Selects the tests in test_adaptation.py that should notice. Running only those saves time.


FAULTS = {
    "The reversal's sign is flipped": Fault(
        "losses/reversal.py", "(-cotangent * scale)", "(cotangent * scale)", "scda_adapts"
    ),
    "PDD is zeroed": Fault("losses/scda.py", "weight = -progress *", "weight = -0 * progress *", "scda_adapts"),
    "APA is zeroed": Fault("losses/pfan.py", "Term(alignment, ", "Term(0 * alignment, ", "pfan_adapts"),
    "A target label reaches the step": Fault(
        "tasks/inputs.py",
        'rows("target", domains.target)',
        'rows("target", domains.target).selection(positions(domains.target.labels, domains.classes).argsort())',
        "target_labels",
    ),
    "A resumed run forgets its momentum": Fault(
        "runtime/checkpoints.py",
        "        return state, selected and",
        "        return state.replace(opt_state=jax.tree.map(lambda it: 0 * it, state.opt_state)), selected and",
        "resumed",
    ),
}


def failing_test(fault: Fault) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        for name, place in {"uda_jax": "uda_jax", "configs": "uda_jax/configs", "tests": "tests"}.items():
            shutil.copytree(
                REPOSITORY / name, Path(folder, place), ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
            )
        shutil.copy(REPOSITORY / "setup.cfg", folder)
        path = Path(folder, "uda_jax", fault.file)
        if path.read_text().count(fault.right) != 1:
            sys.exit(f"{fault.file} has changed, so the fault cannot be planted. Update it in {__file__}.")
        path.write_text(path.read_text().replace(fault.right, fault.wrong))
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-x",
            "-m",
            "not full",
            "-k",
            fault.tests,
            "tests/test_adaptation.py",
        ]
        done = subprocess.run(
            command, cwd=folder, env=os.environ | {"PYTHONPATH": folder}, capture_output=True, text=True
        )
    # Only a failed assertion counts. Any other error would mean that the fault merely broke the program.
    found = re.search(r"^FAILED \S+::(\S+)", done.stdout, re.MULTILINE)
    return found[1] if found and re.search(r"^E +(assert|AssertionError)", done.stdout, re.MULTILINE) else None


def main() -> None:
    print("| Fault | The test that fails |\n|---|---|")
    missed = 0
    for name, fault in FAULTS.items():
        test = failing_test(fault)
        missed += test is None
        print(f"| {name} | {f'`{test}`' if test else 'None'} |", flush=True)
    sys.exit(f"The tests missed {missed} of the faults." if missed else 0)


if __name__ == "__main__":
    main()
