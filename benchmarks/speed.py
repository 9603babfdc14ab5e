"""Runs uda-jax and its peers in turn on the same work, on the hardware that is present, and prints the ratios.

    python -m venv peer && peer/bin/pip install -r benchmarks/peers/requirements.txt
    python benchmarks/speed.py --peer-python=peer/bin/python --data=data

The `--data` folder holds `office31/<domain>/images` and `pairs/fruit`. docs/performance.md describes each
workload and each peer (a PyTorch implementation of the same work).
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent
OURS = "uda-jax"
# Our `model.backbone`, and then the peer's names for its parts.
_FROM_FILES = {
    "files-default": ("auto", "facebook/dinov2-small", "google/siglip2-base-patch16-224"),
    "files-fast": ("dinov2_small", "facebook/dinov2-small"),
}


class Contender:
    """One implementation to time. `turn` does the work once, and appends its speed to `speeds` (higher is faster)."""

    def __init__(self, command: list[str]) -> None:
        self.command, self.peak_bytes = command, 0
        self.speeds: list[float] = []

    def turn(self) -> None:
        raise NotImplementedError

    def finish(self) -> list[str]:
        """Returns two table cells: the median speed or time (with the accuracy, if any), and the start-up time."""
        raise NotImplementedError

    def start(self, *flags: str, cache: str = "") -> subprocess.Popen[str]:
        environment = {"PYTHONPATH": str(HERE), "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "UDA_JAX_CACHE": cache}
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        return subprocess.Popen([*self.command, *flags], env=os.environ | environment, text=True, **pipes)

    def wait(self, process: Any) -> str:
        process.stdin.close()
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            self.log.seek(0)
            sys.exit(f"{' '.join(self.command)} failed:\n{self.log.read()[-3000:]}")
        self.peak_bytes = max(self.peak_bytes, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
        return output


class Steady(Contender):
    """A process that warms up once, and then does the work each time it is asked. See `stopwatch.py`."""

    process: Any = None

    def turn(self) -> None:
        if self.process is None:
            self.process = self.start()
            self.until_warm = self._answer()["until_warm"]
        print(file=self.process.stdin, flush=True)
        self.latest = self._answer()
        self.speeds.append(self.latest["rate"])

    def finish(self) -> list[str]:
        self.wait(self.process)
        self.peak_bytes = self.latest["device_peak"] or self.peak_bytes
        start_up = max(0, self.until_warm - self.latest["seconds"])
        return [f"{statistics.median(self.speeds):,.1f} img/s", f"{start_up:.0f} s"]

    def _answer(self) -> dict[str, Any]:
        return json.loads(self.process.stdout.readline() or self.wait(self.process))


class Whole(Contender):
    """A command that is timed from its start to its end. A peer's training command prints its accuracy."""

    accuracy = ""

    def turn(self) -> None:
        output = self.timed()
        self.accuracy = f"{float(output):.1%} right" if output.startswith(("0.", "1.")) else ""

    def timed(self, *flags: str, cache: str = "") -> str:
        started = time.perf_counter()
        output = self.wait(self.start(*flags, cache=cache))
        self.speeds.append(1 / (time.perf_counter() - started))
        return output

    def finish(self) -> list[str]:
        return [f"{1 / statistics.median(self.speeds):.2f} s, {self.accuracy}".rstrip(", "), ""]


class OurRun(Whole):
    """A uda-jax run. It starts with an empty cache, or reuses the data and compiled programs of the run it follows."""

    def __init__(self, flags: list[str], follows: "OurRun | None" = None) -> None:
        quiet = "--config.train.report=False --config.train.eval_every=0 --config.train.checkpoint_every=0"
        super().__init__([sys.executable, "-m", "uda_jax.main", *flags, *quiet.split()])
        self.follows = follows

    def turn(self) -> None:
        self.folder: Any = self.follows.folder if self.follows else tempfile.TemporaryDirectory()
        workdir = Path(self.folder.name, f"seed{int(bool(self.follows))}")
        self.timed(
            f"--workdir={workdir}", f"--config.seed={int(bool(self.follows))}", cache=f"{self.folder.name}/cache"
        )
        self.accuracy = f"{json.loads((workdir / 'result.json').read_text())['accuracy']['last']:.1%} right"


class OurSteps(Whole):
    """The steps of the shipped command on cached features, with its evaluations, log and checkpoints.

    The time of a short run is subtracted from that of a long one, which leaves out the start and the end.
    """

    STEPS = 3000, 15_000

    def __init__(self) -> None:
        super().__init__([sys.executable, "-m", "uda_jax.main", "--config=custom", "--config.method=scda"])

    def turn(self) -> None:
        if not self.speeds:
            self.folder = tempfile.TemporaryDirectory()
            random = np.random.default_rng(0)
            for role in ("source", "target"):
                path = f"{self.folder.name}/{role}.npz"
                np.savez(path, features=random.random((2048, 2048), np.float32), labels=random.integers(31, size=2048))
                self.command.append(f"--config.data.{role}={path}")
            for steps in self.STEPS:
                self._seconds(steps)  # This fills the cache, with the features and the compiled programs.
        short, long = map(self._seconds, self.STEPS)
        self.speeds.append(64 * (self.STEPS[1] - self.STEPS[0]) / (long - short))

    def finish(self) -> list[str]:
        return [f"{statistics.median(self.speeds):,.1f} img/s", ""]

    def _seconds(self, steps: int) -> float:
        with tempfile.TemporaryDirectory() as workdir:
            flags = f"--workdir={workdir}", f"--config.train.steps={steps}", "--config.train.report=False"
            self.timed(*flags, cache=f"{self.folder.name}/cache")
        return 1 / self.speeds.pop()


def works(peer_python: str, data: str, *, gpu: bool, steps: int) -> dict[str, dict[str, Contender]]:
    """Returns the implementations of each workload, ours first. `steps` is the length of the whole training runs."""

    def ours(make: str, **options: Any) -> Contender:
        return Steady([sys.executable, str(HERE / "our_steps.py"), json.dumps({"make": make, **options})])

    def theirs(make: str, **options: Any) -> Contender:
        return Steady([peer_python, str(HERE / "peers" / "torch_steps.py"), json.dumps({"make": make, **options})])

    def from_files(flags: str, root: str, script: str, **peers: str) -> dict[str, Contender]:
        all_flags = [*flags.split(), f"--config.data.root={root}", f"--config.train.steps={steps}"]
        first = OurRun(all_flags)
        command = [peer_python, str(HERE / "peers" / script), data, str(steps)]
        others = {f"PyTorch, {name}": Whole([*command, *words.split()]) for name, words in peers.items()}
        return {OURS: first, f"{OURS}, another seed": OurRun(all_flags, first), **others}

    found = {}
    for method, peer in (("scda", "PyTorch, vectorised"), ("mcc", "pytorch-adapt")):
        found[f"{method}-on-features"] = {
            name: make("on_features", method=method, steps=300) for name, make in ((OURS, ours), (peer, theirs))
        }
    found["scda-command"] = {
        OURS: OurSteps(),
        "PyTorch, vectorised": theirs("on_features", method="scda", steps=3000),
        "Our bare bottleneck": ours("bare_bottleneck", steps=3000),
    }
    for batch, count in ((32, 1000), (256, 20)):
        found[f"pdd-{batch}"] = {
            OURS: ours("pdd", batch=batch, steps=count),
            "PyTorch, per pair": theirs("pdd", batch=batch, steps=count // 20, per_pair=True),
            "PyTorch, vectorised": theirs("pdd", batch=batch, steps=count // 2, per_pair=False),
        }
    loops, images = {"PyTorch, plain": False, "PyTorch, tuned": True}, 4096 if gpu else 32
    found["extraction"] = {OURS: ours("extraction", images=images)}
    found["extraction"] |= {name: theirs("extraction", images=images, tuned=tuned) for name, tuned in loops.items()}
    for backbone, precision in itertools.product(("dinov2_small", "siglip2_base"), ("float32", "bfloat16")):
        count = 4096 if gpu else 32 if backbone == "dinov2_small" else 16
        # ONNX Runtime's counterpart of our fast form is int8.
        peers = {"PyTorch, tuned": ("torch", precision)}
        its_precision = "int8" if precision == "bfloat16" else precision
        peers |= {} if gpu else {f"ONNX Runtime, {its_precision}": ("onnx", its_precision)}
        found[f"{backbone}-{precision}"] = {
            OURS: ours("extraction", images=count, **{"model.backbone": backbone, "train.precision": precision})
        }
        for name, (runtime, its_precision) in peers.items():
            options = {"make": f"with_{runtime}", "backbone": backbone, "precision": its_precision, "images": count}
            script = str(HERE / "peers" / "transformer_steps.py")
            found[f"{backbone}-{precision}"][name] = Steady([peer_python, script, json.dumps(options)])
    folders = [f"{data}/pairs/fruit/{domain}" for domain in ("studio", "shop")]
    for (work, (backbone, *names)), precision in itertools.product(_FROM_FILES.items(), ("float32", "bfloat16")):
        own = {
            "data.source": folders[0],
            "data.target": folders[1],
            "model.backbone": backbone,
            "train.precision": precision,
        }
        found[f"{work}-{precision}"] = {
            OURS: OurRun(["--config=custom", *(f"--config.{key}={value}" for key, value in own.items())]),
            "A script": Whole([peer_python, str(HERE / "peers" / "torch_script.py"), *folders, precision, *names]),
        }
    for backbone, on_cpu in (("resnet18", 16), ("resnet50", 8)):
        size = {"backbone": backbone, "batch": 32 if gpu else on_cpu, "steps": 60 if gpu else 1}
        found[backbone] = {OURS: ours("fine_tuning", **size), "Our bare backbone": ours("bare_backbone", **size)}
        found[backbone] |= {name: theirs("fine_tuning", **size, data=data, tuned=on) for name, on in loops.items()}
    found["streaming"] = {OURS: ours("streaming", steps=100)}
    found["help"] = {
        OURS: Whole([sys.executable, "-m", "uda_jax.main", "--help"]),
        "`import jax`": Whole([sys.executable, "-c", "import jax"]),
    }
    batch = 32 if gpu else 2
    flags = f"--config=scda_office31 --config.train.batch_size={batch}"
    flags += " --config.model.weights=timm/resnet50.a1_in1k"
    found["office31"] = from_files(
        flags, f"{data}/office31", "torch_office.py", plain=f"{batch} plain", tuned=f"{batch} tuned"
    )
    return found


def compare(work: str, contenders: dict[str, Contender], repeats: int) -> None:
    for _ in range(repeats):
        for contender in contenders.values():
            contender.turn()
    for name, contender in contenders.items():
        ratios = [ours / theirs for ours, theirs in zip(contenders[OURS].speeds, contender.speeds, strict=True)]
        ratio = f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"
        median, until_warm = contender.finish()
        cells = f"`{work}`" * (name == OURS), name, median, ratio * (name != OURS), until_warm
        print("|", " | ".join(cells), f"| {contender.peak_bytes / 1e9:.1f} GB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--data", required=True)
    names = list(works("", "", gpu=False, steps=1))
    parser.add_argument("--works", nargs="+", choices=names, help="default: all, but office31 only on a GPU")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3000, help="of a run from the files")
    arguments = parser.parse_args()

    # A separate process finds out the backend, so that this process does not hold the device.
    gpu = subprocess.check_output([sys.executable, "-c", "import jax; print(jax.default_backend())"]).strip() == b"gpu"
    chosen = works(arguments.peer_python, arguments.data, gpu=gpu, steps=arguments.steps)
    print("| Work | Contender | Median | Our speed over theirs | Start-up | Peak memory |\n" + "|---" * 6 + "|")
    for work in arguments.works or [name for name in names if gpu or name != "office31"]:
        compare(work, chosen[work], arguments.repeats)


if __name__ == "__main__":
    main()
