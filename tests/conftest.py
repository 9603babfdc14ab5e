"""Tests run on the CPU, with 8 simulated devices. Set JAX_PLATFORMS=cuda to run them on a GPU."""

import contextlib
import functools
import importlib.metadata
import logging
import os
import socket
import sys
import uuid
from unittest import mock

# With the platform named, JAX never starts libtpu, which would ask a cloud's metadata server about the machine.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# Nor does Cloud Storage's client look for credentials there, or ask Google what kind a bucket is.
os.environ.update(NO_GCE_CHECK="true", FSSPEC_GCS='{"token": "anon"}', GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")
# Orbax and TensorStore would look for credentials too. One finds a missing file at once, and the other a token.
os.environ.update(GOOGLE_APPLICATION_CREDENTIALS=os.devnull + "/none", GOOGLE_AUTH_TOKEN_FOR_TESTING="none")
os.environ.pop("UDA_JAX_LOCAL_CACHE", None)
os.environ.pop("SLURM_STEP_NUM_TASKS", None)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Simulated devices call LAPACK at the same time. On a busy machine, OpenBLAS's threads then spin for many minutes.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A GPU's kernels are not bit-for-bit repeatable unless they are asked to be.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_deterministic_ops=true"
if os.environ["JAX_PLATFORMS"] == "cpu":
    # Most tests run a few steps, so quick compiling beats quick code. Commands in test_main.py compile as users do.
    os.environ["XLA_FLAGS"] += " --xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    if importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it no longer has.
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

import shutil

import jax
import pytest

from tests import processes, support
from uda_jax.data.benchmarks import download
from uda_jax.methods import own
from uda_jax.run import train_and_evaluate
from uda_jax.runtime import lease
from uda_jax.storage import buckets
from uda_jax.training import sharding

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(scope="session", autouse=True)
def _compile_each_program_once(tmp_path_factory):
    """Many tests run the same few programs, and compiling them is most of the suite's time."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@functools.cache
def _emulator_port():
    """All tests of a process share it, because TensorStore reads the address only once."""
    return support.free_port()


@pytest.fixture(scope="session", autouse=True)
def _no_real_buckets():
    """gs:// leads to a port on this machine. Outside the `bucket` fixture, nothing answers there."""
    os.environ["STORAGE_EMULATOR_HOST"] = os.environ["TENSORSTORE_GCS_HTTP_URL"] = (
        f"http://127.0.0.1:{_emulator_port()}"
    )


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    """Each test has its own cache and tfds folder, trains on one device, and starts with the default log settings."""
    monkeypatch.setenv("UDA_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tensorflow_datasets"))
    if tfds_constants := sys.modules.get("tensorflow_datasets.core.constants"):
        # tfds reads that variable only once, when it is imported.
        monkeypatch.setattr(tfds_constants, "DATA_DIR", os.environ["TFDS_DATA_DIR"])
    monkeypatch.setenv("no_proxy", ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"])))
    monkeypatch.setattr(sharding, "_all_devices", lambda: jax.devices()[:1])
    monkeypatch.setattr(buckets, "SECONDS_BETWEEN_WRITES", 0)  # The emulator has no such limit.
    monkeypatch.setattr(download, "PAUSES", [0] * len(download.PAUSES))
    log = logging.getLogger("uda_jax")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)
    logging.getLogger("asyncio").setLevel(logging.NOTSET)  # The command line silences it.


@pytest.fixture(autouse=True)
def _forget_registered_methods():
    """A method that a test adds with `register` is removed when the test ends."""
    with mock.patch.dict(own.OWN_METHODS), mock.patch.dict(own._fingerprints):
        yield


@pytest.fixture
def no_network(monkeypatch, request):
    if "bucket" in request.fixturenames:  # Its emulator is reached through a socket.
        return

    def refuse(*arguments, **options):
        pytest.fail("The code tried to use the network.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """The address of an empty bucket, on an emulator of Cloud Storage."""
    from gcp_storage_emulator.handlers import objects
    from gcp_storage_emulator.server import create_server

    def download_with_generation(request, response, storage, download=objects.download):
        """Cloud Storage sends this header. Without it, TensorStore fails if it reads a manifest while saving."""
        download(request, response, storage)
        if response.status < 300:
            found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
            response["x-goog-generation"] = found["generation"]

    monkeypatch.setattr(objects, "download", download_with_generation)
    # The client asks for an object and a folder at once, and hangs up on whichever is slower.
    monkeypatch.setattr("socketserver.BaseServer.handle_error", lambda *arguments: None)
    monkeypatch.setattr("socketserver.TCPServer.request_queue_size", 256)  # TensorStore sends many requests at once.
    port, name = _emulator_port(), f"bucket-{uuid.uuid4().hex[:8]}"
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket=name)
    server.start()
    monkeypatch.setenv("UDA_JAX_LOCAL_CACHE", str(tmp_path / "local_cache"))
    yield f"gs://{name}"
    server.stop()


@pytest.fixture
def quick_leases(monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1.5)


@pytest.fixture
def eight_devices():
    if jax.device_count() != 8:
        pytest.skip("needs 8 devices")
    return jax.devices()


@pytest.fixture
def use_eight_devices(monkeypatch, eight_devices):
    """A function after which runs use all 8 devices."""
    return lambda: monkeypatch.setattr(sharding, "_all_devices", lambda: eight_devices)


@pytest.fixture
def folders(tmp_path):
    """A source and a labelled target, whose sizes no batch size divides."""
    return (
        support.write_class_folders(tmp_path / "source", per_class=7, seed=0),
        support.write_class_folders(tmp_path / "target", per_class=13, seed=1),
    )


@pytest.fixture
def make_config(folders):
    """Makes a config for a run of a few steps on `folders`. `train__steps=3` sets `train.steps`."""
    return lambda **changes: support.tiny_config(*folders, **changes)


@pytest.fixture
def launch(tmp_path):
    """Starts real processes, and kills those that outlive the test."""
    with contextlib.closing(processes.Launcher(tmp_path)) as launcher:
        yield launcher


@pytest.fixture
def full_precision():
    """Accelerators otherwise round the operands of a matrix product."""
    with jax.default_matmul_precision("highest"):
        yield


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
