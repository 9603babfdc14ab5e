"""Compares the estimator with skada's methods on Office-31's cached features, and prints a Markdown table.

    python benchmarks/beside_skada.py --workdir=runs/skada --data=data --peer-python=peer/bin/python

Each fit is a new process with an empty cache. Its time covers any compilation, the fit and the prediction.
skada's methods keep their defaults, and end in a logistic regression.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from all_methods import mean_and_spread
from real_shifts import OFFICE, name_of
from shift_features import Bench

OURS = """\
from uda_jax import DomainAdaptationClassifier
model = DomainAdaptationClassifier(random_state={seed}).fit(source, labels, X_target=target)
predicted = model.predict(target)
"""
THEIRS = """\
import skada
from sklearn.linear_model import LogisticRegression
X, y, domains = skada.utils.source_target_merge(source, target, labels, None, sample_domain=None)
model = skada.{method}.fit(X, y, sample_domain=domains)
predicted = model.predict(target)
"""
PROBE = "LogisticRegression(max_iter=1000)"
METHODS = {
    name: f"{name}(base_estimator={PROBE})" for name in ("CORAL", "SubspaceAlignment", "LinearOTMapping", "OTMapping")
}
AROUND = """\
import sys, time
import numpy as np
source, labels, target, truth = np.load(sys.argv[1]).values()
{imports}
began = time.perf_counter()
{code}print(100 * np.mean(predicted == truth), time.perf_counter() - began)
"""


def measured(python: str, code: str, file: Path) -> list[float]:
    """Returns the accuracy and the seconds."""
    imports = "\n".join(line for line in code.splitlines() if "import " in line)
    with tempfile.TemporaryDirectory() as cache:
        command = [python, "-W", "ignore", "-c", AROUND.format(imports=imports, code=code), str(file)]
        output = subprocess.check_output(command, env=os.environ | {"UDA_JAX_CACHE": cache}, text=True)
    return [float(number) for number in output.split()[-2:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--backbone", default="dinov2_small")
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="ours; skada's fits are not random")
    arguments = parser.parse_args()
    bench, files = Bench(arguments.workdir, arguments.data, arguments.backbone), []
    for task in OFFICE:
        source, target = bench.domains(task)
        labels, truth = (np.searchsorted(np.unique(source.labels), rows.labels) for rows in (source, target))
        files.append(arguments.workdir / f"{name_of(task).replace(':', '-')}.npz")
        np.savez(files[-1], source.features, labels, target.features, truth)

    rows = {"uda-jax, `auto`": (sys.executable, [OURS.format(seed=seed) for seed in arguments.seeds])}
    rows |= {
        f"skada, `{method}`": (arguments.peer_python, [THEIRS.format(method=METHODS[method])])
        for method in arguments.methods
    }
    columns = [*(name_of(task).replace(":", "→") for task in OFFICE), "Mean", "Seconds, first task", "Lines"]
    print("| | " + " | ".join(columns) + " |\n" + "|---" * (len(columns) + 1) + "|")
    for title, (python, programs) in rows.items():
        found = np.array([[measured(python, code, file) for code in programs] for file in files])
        cells = [*found[..., 0], found[..., 0].mean(axis=0), found[0, :, 1]]
        shown = " | ".join(mean_and_spread(list(cell)) for cell in cells)
        print(f"| {title} | {shown} | {len(programs[0].splitlines())} |", flush=True)


if __name__ == "__main__":
    main()
