"""Workdirs, data and caches under gs://, on an emulator."""

import collections
import contextlib
import http.client
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import time
import types

import fsspec
import jax
import numpy as np
import pytest
import tensorstore
from etils import epath
from etils.epath.backend import fsspec_backend
from jax._src import compiler

from tests.support import (
    assert_same_images_and_labels,
    assert_same_run,
    download,
    interrupt_at,
    load_domains,
    read_predictions,
    serving,
    upload,
)
from uda_jax import InputError, train_and_evaluate
from uda_jax.data import pixels
from uda_jax.main import main
from uda_jax.runtime import lease
from uda_jax.runtime.backend import keep_compiled_programs
from uda_jax.storage.files import located


def test_the_emulator_gives_a_download_the_generation_of_its_upload(bucket):
    store = tensorstore.KvStore.open(f"{bucket}/").result()
    uploaded = store.write("manifest", b"first").result()
    assert store.read("manifest").result().stamp.generation == uploaded.generation


@pytest.mark.full
def test_a_run_with_everything_in_a_bucket_resumes_on_an_empty_disk(
    make_config, folders, tmp_path, bucket, monkeypatch
):
    periods = {"train__steps": 9, "train__checkpoint_every": 2}
    train_and_evaluate(make_config(**periods), tmp_path / "on_disk")
    monkeypatch.setenv("UDA_JAX_CACHE", f"{bucket}/cache")
    monkeypatch.setenv("UDA_JAX_LOCAL_CACHE", str(tmp_path / "first_machine"))
    source, target = (upload(folder, f"{bucket}/data/{folder.name}") for folder in folders)
    config = make_config(data__source=source, data__target=target, **periods)
    with interrupt_at(7):
        train_and_evaluate(config, f"{bucket}/run")
    # One that was cut off while it was uploaded, and one that is damaged.
    epath.Path(bucket, "run/checkpoints/8/manifest.json").write_text("{}")
    epath.Path(bucket, "run/checkpoints/6/default/_METADATA").write_text("{}")

    monkeypatch.setenv("UDA_JAX_LOCAL_CACHE", str(tmp_path / "second_machine"))
    monkeypatch.setattr(pixels, "decode", lambda *arguments: pytest.fail("decoded an image again"))
    result = train_and_evaluate(config, f"{bucket}/run")
    copy = download(f"{bucket}/run", tmp_path / "copy")
    assert result == json.loads((copy / "result.json").read_text())
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["8", "9"]
    assert [path.name for path in copy.glob(".*")] == [".uda-jax-checksums.json"]
    assert read_predictions(copy)[0]["path"].startswith(f"{bucket}/data/target/blue/")
    predictions = (copy / "predictions.csv").read_text()
    (copy / "predictions.csv").write_text(predictions.replace(f"{bucket}/data", str(tmp_path)))
    assert_same_run(copy, tmp_path / "on_disk")
    assert train_and_evaluate(config, copy) == result


@pytest.mark.parametrize("form", ["folder", "folder/", "zip", "gztar", "list", "list of addresses"])
def test_own_data_in_a_bucket_equals_that_on_a_disk(folders, tmp_path, bucket, form):
    expected, target = load_domains(*folders), upload(folders[1], f"{bucket}/my data/target")
    upload(folders[0], f"{bucket}/my data/target2")  # Its objects' names start alike.
    if form in ("zip", "gztar"):
        archive = tmp_path / shutil.make_archive(tmp_path / "packed", form, folders[1])
        target = upload(archive, f"{bucket}/{archive.name}")
    elif form.startswith("list"):
        start = "target" if form == "list" else target
        lines = [f"{start}/{path.parent.name}/{path.name} {path.parent.name}\n" for path in folders[1].glob("*/*")]
        epath.Path(target := f"{bucket}/my data/list.txt").write_text("".join(lines))
    found = load_domains(folders[0], target + "/" * form.endswith("/"))
    assert_same_images_and_labels(found.target, expected.target)


def test_an_image_that_is_replaced_in_a_bucket_is_noticed(folders, bucket):
    target = upload(folders[1], f"{bucket}/target")
    before = load_domains(folders[0], target)
    image = shutil.copy(next(folders[0].glob("red/*")), next(folders[1].glob("red/*")))
    upload(image, f"{target}/red/{image.name}")
    after = load_domains(folders[0], target)
    assert before.target.fingerprint != after.target.fingerprint == load_domains(*folders).target.fingerprint


@pytest.mark.parametrize("packed", [False, True])
def test_a_benchmarks_root_may_be_in_a_bucket(folders, tmp_path, bucket, packed):
    for folder, domain in zip(folders, ("amazon", "webcam"), strict=True):
        shutil.copytree(folder, tmp_path / "office" / domain / "images")
    copy = tmp_path / (shutil.make_archive(tmp_path / "office", "gztar", tmp_path / "office") if packed else "office")
    found = load_domains("amazon", "webcam", "office31", upload(copy, f"{bucket}/{copy.name}"))
    assert_same_images_and_labels(found.target, load_domains(*folders).target)


@pytest.mark.full
def test_the_data_command_writes_its_report_to_a_bucket(folders, bucket):
    flags = [f"--config.data.source={folders[0]}", f"--config.data.target={folders[1]}", f"--workdir={bucket}/run"]
    assert main(["data", "--config=custom", "--config.model.backbone=small_cnn", *flags]) == 0
    assert epath.Path(bucket, "run/data_check/contact_sheet.png").read_bytes().startswith(b"\x89PNG")


def test_a_bucket_or_folder_that_is_not_there_is_named(make_config, tmp_path, bucket):
    with pytest.raises(InputError, match=r"The workdir: found no bucket gs://elsewhere\."):
        train_and_evaluate(make_config(), "gs://elsewhere/run")
    with pytest.raises(InputError, match=f"data.target.*{bucket}/nowhere.*does not exist"):
        train_and_evaluate(make_config(data__target=f"{bucket}/nowhere"), tmp_path / "run")


@pytest.mark.full
@pytest.mark.usefixtures("quick_leases")
def test_a_live_run_keeps_its_workdir_and_a_dead_one_does_not(make_config, bucket):
    workdir = epath.Path(bucket, "run")
    with lease.locked(workdir):
        with pytest.raises(InputError, match=f"Another run is using {workdir} .*another --workdir"):
            train_and_evaluate(make_config(), workdir)
        last_words = (workdir / ".lease").read_text()
    (workdir / ".lease").write_text(last_words)
    assert train_and_evaluate(make_config(), workdir)["steps"] == 6


@pytest.fixture
def object_admin(bucket, monkeypatch):
    """Stands before the emulator, and allows what roles/storage.objectAdmin does: no request about a bucket itself."""
    emulator, seen = os.environ["STORAGE_EMULATOR_HOST"], types.SimpleNamespace(refused=[], writes=[])

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if not re.search(r"/b/[^/?]+/o\b|^/batch", self.path):
                seen.refused.append(f"{self.command} {self.path}")
                status, content = 403, b'{"error": {"code": 403, "message": "Permission denied on the bucket."}}'
            else:
                if self.path.startswith("/upload") and (name := re.search(rb'"name": ?"(.*?)"', body)):
                    seen.writes.append((name[1].decode(), time.monotonic()))
                with contextlib.closing(http.client.HTTPConnection(emulator.removeprefix("http://"))) as connection:
                    connection.request(self.command, self.path, body, dict(self.headers))
                    response = connection.getresponse()
                    status, content = response.status, response.read()
                    headers = [pair for pair in response.getheaders() if pair[0].lower() != "content-length"]
            self.send_response(status)
            for pair in [("Content-Length", len(content)), *(headers if status != 403 else [])]:
                self.send_header(*pair)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

        def log_message(self, *arguments):
            pass

    with serving(Handler) as url:
        for name in ("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"):
            monkeypatch.setenv(name, url.rstrip("/"))
        yield seen


@pytest.mark.full
def test_a_run_in_an_empty_bucket_keeps_to_the_object_admin_role_and_one_write_a_second(
    make_config, launch, bucket, object_admin
):
    # As on an accelerator, the compiled programs go to the bucket too.
    in_bucket = {"UDA_JAX_CACHE": f"{bucket}/cache", "JAX_COMPILATION_CACHE_DIR": f"{bucket}/compiled"}
    output = launch.one(make_config(train__checkpoint_every=2), f"{bucket}/run", **in_bucket).ends_with(0)
    assert "compilation cache" not in output
    assert not [request for request in object_admin.refused if not request.startswith("GET")]
    assert list(epath.Path(bucket, "compiled").glob("jit_run*"))
    times = collections.defaultdict(list)
    for name, when in object_admin.writes:
        times[name].append(when)
    assert len(times["run/metrics.jsonl"]) > 2
    too_often = {name.rpartition("/")[2] for name, each in times.items() if min(np.diff(each), default=1) < 1}
    assert too_often <= {"_CHECKPOINT_METADATA"}  # Orbax writes this one twice. The client retries if that is refused.


def test_an_empty_bucket_is_found_under_the_object_admin_role(bucket, object_admin):
    assert located("--workdir", f"{bucket}/run") == epath.Path(bucket, "run")
    assert not object_admin.refused


@pytest.mark.full
def test_the_bucket_client_that_users_get_is_the_one_that_is_tested():
    program = (
        "import orbax.checkpoint, uda_jax.storage.files, fsspec; print(fsspec.get_filesystem_class('gcs').__name__)"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GCSFS_")}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.strip() == fsspec.get_filesystem_class("gcs").__name__ == "GCSFileSystem"


@pytest.mark.parametrize("users_own", [False, True])
def test_a_gpu_is_not_given_a_bucket_for_xlas_own_caches(bucket, monkeypatch, users_own):
    def folders_given_to_xla():
        owner = compiler.get_compile_options(1, 1)  # It must outlive its options.
        options = owner.executable_build_options.debug_options
        return options.xla_gpu_per_fusion_autotune_cache_dir + options.xla_gpu_kernel_cache_file

    assert jax.config.jax_compilation_cache_dir in folders_given_to_xla()
    monkeypatch.setenv("UDA_JAX_CACHE", f"{bucket}/cache")
    monkeypatch.setattr("uda_jax.runtime.backend._backend", lambda: "gpu")
    before = {name: value for name, value in jax.config.values.items() if re.match("jax_(compil|persis).*cache", name)}
    try:
        jax.config.update("jax_compilation_cache_dir", f"{bucket}/mine" if users_own else None)
        keep_compiled_programs()
        assert jax.config.jax_compilation_cache_dir.startswith(bucket)
        assert not folders_given_to_xla()
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def test_a_client_that_the_user_made_first_gives_no_stale_listing(bucket):
    fsspec_backend.fs(bucket).dircache.use_listings_cache = True
    epath.Path(bucket, "run", "first").write_text("")
    folder = located("--workdir", f"{bucket}/run")
    assert [path.name for path in folder.iterdir()] == ["first"]
    fsspec.filesystem("gcs", skip_instance_cache=True).pipe(f"{bucket}/run/second", b"From another machine.")
    assert (folder / "second").exists()
