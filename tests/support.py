"""Small datasets, and readers of a workdir."""

import contextlib
import csv
import http.server
import json
import re
import socket
import threading
import time
from pathlib import Path
from unittest import mock

import fsspec
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from flax import traverse_util
from PIL import Image
from tensorboardX.proto.event_pb2 import Event
from uda_jax.configs import base_config, custom

import uda_jax
from uda_jax.data.settings import DataSettings
from uda_jax.tasks.domains import locate_domains
from uda_jax.training import loop

REPOSITORY = Path(__file__).resolve().parents[1]
SHARED_DATA = REPOSITORY.parent / "shared" / "data"
OFFICE31 = SHARED_DATA / "office31"
CLASSES = ("blue", "green", "red")
AWKWARD_CLASSES = ("<script>", "=cmd", "$a^$ & 猫")
# Each method has a section in the config, except for those named here. `zero_shot` is left out, as it trains nothing.
_SECTIONS = [name for name, value in base_config().to_dict().items() if isinstance(value, dict)]
METHOD_NAMES = ("source_only", "auto", *(name for name in _SECTIONS if name not in ("data", "model", "train")))

needs_office31 = pytest.mark.skipif(not OFFICE31.is_dir(), reason=f"needs a copy of Office-31 in {OFFICE31}")
needs_digits = pytest.mark.skipif(
    not (SHARED_DATA / "mnist").is_dir(), reason=f"needs copies of MNIST, USPS and SVHN in {SHARED_DATA}"
)


def hub_weights_or_skip(name):
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    except OSError:
        pytest.skip(f"cannot download {name}")
    return name


def write_class_folders(folder, *, per_class, seed, classes=CLASSES, suffix=".png"):
    """Noisy images, in which one colour channel tells the class. File names are unique and random."""
    random = np.random.default_rng(seed)
    for index, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for _ in range(per_class):
            pixels = random.integers(0, 128, (20, 24, 3), dtype=np.uint8)
            pixels[..., 2 - index % 3] += 100
            Image.fromarray(pixels).save(folder / name / f"{random.integers(10**9)}{suffix}")
    return folder


def load_domains(source, target, dataset="custom", root="", *, seed=0, image_size=8, crop="none", **settings):
    names = dataset, str(root), str(source), str(target)
    return locate_domains(DataSettings(*names, image_size, crop, **settings), seed)()


def assert_same_images_and_labels(domain, expected):
    np.testing.assert_array_equal(domain.pixels[:], expected.pixels[:])
    assert list(domain.labels) == list(expected.labels)


@contextlib.contextmanager
def serving(handler):
    """The address of a server on this machine."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def upload(path, address):
    """Copies a file or a folder to a bucket."""
    for file in [path] if path.is_file() else contents(path):
        epath.Path(address, file.relative_to(path)).write_bytes(file.read_bytes())
    return address


def download(address, folder):
    fsspec.filesystem("gcs").get(f"{address}/", str(folder), recursive=True)
    return folder


@contextlib.contextmanager
def before_each_call(action):
    """Calls `action(batches)` whenever a run is about to start some steps."""
    compile_train_steps = loop.compile_train_steps

    def compile_and_watch(*arguments):
        train_steps = compile_train_steps(*arguments)

        def watched(state, batches):
            action(batches)
            return train_steps(state, batches)

        return watched

    with mock.patch.object(loop, "compile_train_steps", compile_and_watch):
        yield


@contextlib.contextmanager
def when_step_begins(step, action):
    """Calls `action` once, just before a run starts `step`, which counts from 0."""
    pending = [action]
    with before_each_call(lambda batches: step in batches.steps and pending and pending.pop()()):
        yield
    assert not pending


@contextlib.contextmanager
def interrupt_at(step):
    """Ends a run before `step`, with no chance to save."""
    with when_step_begins(step, mock.Mock(side_effect=KeyboardInterrupt)), pytest.raises(KeyboardInterrupt):
        yield


def small_cnn_weights(seed):
    """Random weights for `small_cnn`, named and shaped as PyTorch would save them."""
    random = np.random.default_rng(seed)
    weights = {"fc.bias": np.zeros(10), "bn1.num_batches_tracked": np.zeros(1)}
    for number, shape in ((1, (16, 3, 3, 3)), (2, (32, 16, 3, 3))):
        weights[f"conv{number}.weight"] = random.normal(size=shape) / 10
        for name in ("weight", "bias", "running_mean", "running_var"):
            weights[f"bn{number}.{name}"] = random.uniform(0.5, 1, shape[0])
    return weights


def tiny_config(source, target, **changes):
    config = custom.get_config()
    defaults = {
        "method": "scda",
        "data__source": str(source),
        "data__target": str(target),
        "data__image_size": 16,
        "model__backbone": "small_cnn",
        "train__steps": 6,
        "train__batch_size": 8,
        "train__log_every": 1,
        "train__report": False,
        "model__bottleneck": 16,
        "model__discriminator": 16,
        "pfan__rounds": 2,
        "consensus__rounds": 2,
        "fixmatch__threshold": 0.5,
        "consensus__gated": False,  # The test domains are so alike that the gate would turn adaptation off.
        "att__rounds": 2,
        "att__threshold": 0.3,
        "mada__width": 8,
        "tada__width": 8,
        "mcd__encoder_steps": 2,
        "scda__threshold": 0.4,  # Low enough for an untrained network to have pairs across the domains.
    }
    config.update_from_flattened_dict({key.replace("__", "."): value for key, value in (defaults | changes).items()})
    return config


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_events(workdir):
    (path,) = workdir.glob("events.*")
    data = path.read_bytes()
    while data:  # A record is its length in 8 bytes, a checksum in 4, its content, and another checksum.
        length = int.from_bytes(data[:8], "little")
        yield Event.FromString(data[12 : 12 + length])
        data = data[16 + length :]


def read_metrics(workdir):
    """The log without its timings."""
    records = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in record.items() if name != "steps_per_second"} for record in records]


def read_predictions(workdir):
    with (workdir / "predictions.csv").open(newline="", encoding="utf-8", errors="surrogateescape") as file:
        return list(csv.DictReader(file))


def assert_reproduces(workdir, rows, tolerance=1e-4):
    """`rows` holds each image's path, label and confidence. The images may have moved."""

    def from_cell(cell):
        """Removes the apostrophe that our CSV files put before text that looks like a spreadsheet formula."""
        return re.sub(r"^'(?=\s*[=+\-@])", "", cell)

    def by_file(rows):
        return sorted((Path(path).name, from_cell(label), float(confidence)) for path, label, confidence in rows)

    found, expected = by_file(rows), by_file(row.values() for row in read_predictions(workdir))
    assert [row[:2] for row in found] == [row[:2] for row in expected]
    assert [row[2] for row in found] == pytest.approx([row[2] for row in expected], abs=tolerance)


def checkpoint_steps(workdir):
    return sorted(int(path.name) for path in (workdir / "checkpoints").iterdir() if path.name.isdigit())


def read_checkpoint(workdir, step=None):
    """Every array of a checkpoint by its path, read with Orbax alone."""
    step = step or checkpoint_steps(workdir)[-1]
    folder, reader = workdir / "checkpoints" / str(step) / "default", ocp.PyTreeCheckpointer()
    as_numpy = jax.tree.map(
        lambda _: ocp.RestoreArgs(restore_type=np.ndarray), reader.metadata(folder).item_metadata.tree
    )
    return traverse_util.flatten_dict(reader.restore(folder, restore_args=as_numpy), sep="/")


def assert_same_run(workdir, expected):
    """The checkpoints, the metrics and the predictions must be exactly equal."""
    assert_same_bits(read_checkpoint(workdir), read_checkpoint(expected))
    assert read_metrics(workdir) == read_metrics(expected)
    assert read_predictions(workdir) == read_predictions(expected)
    steps = [event.step for event in read_events(workdir) if event.summary.value]
    assert steps == [line["step"] for line in read_metrics(expected)]


def assert_same_run_but_for_rounding(workdir, expected):
    for line, expected_line in zip(read_metrics(workdir), read_metrics(expected), strict=True):
        assert line == pytest.approx(expected_line, rel=1e-4, abs=1e-5)
    arrays = read_checkpoint(expected)
    for path, array in read_checkpoint(workdir).items():
        assert array.shape == arrays[path].shape
        # Rounding follows the largest values. Keys and counters get no such allowance.
        scale = np.abs(arrays[path]).max(initial=1) if array.dtype.kind == "f" else 1
        np.testing.assert_allclose(array, arrays[path], rtol=1e-3, atol=1e-4 * scale, err_msg=path)
    first, second = (
        [(row["path"], row["label"]) for row in read_predictions(folder)] for folder in (workdir, expected)
    )
    assert first == second


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for path in first:
        np.testing.assert_array_equal(first[path], second[path], err_msg=path)


def train_in_own_loop(config, source, labels, target):
    """Trains with the public step alone. It returns the last state, and each metric at every step."""
    state = uda_jax.create_train_state(config, source, labels.max() + 1, num_targets=len(target))
    train_step, domains = uda_jax.make_train_step(state), {"source": source, "source_labels": labels, "target": target}
    shape, random = (config["train.steps"], config["train.batch_size"]), np.random.default_rng(0)
    chosen, index = random.integers(len(source), size=shape), random.integers(len(target), size=shape)
    batches = {
        "source": source[chosen],
        "source_labels": labels[chosen],
        "target": target[index],
        "target_index": index,
    }
    return jax.lax.scan(lambda state, batch: train_step(state, batch, domains), state, batches)
