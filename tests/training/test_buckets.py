"""Workdirs, data and caches under gs://, on an emulator."""

import json
import shutil

import pytest
from etils import epath

from tests.support import (
    assert_same_images_and_labels,
    assert_same_run,
    download,
    interrupt_at,
    load_domains,
    read_predictions,
    upload,
)
from uda_jax import InputError, train_and_evaluate
from uda_jax.data import _pixels
from uda_jax.main import main
from uda_jax.training import _lock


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
    monkeypatch.setattr(_pixels, "decode", lambda *arguments: pytest.fail("decoded an image again"))
    result = train_and_evaluate(config, f"{bucket}/run")
    copy = download(f"{bucket}/run", tmp_path / "copy")
    assert result == json.loads((copy / "result.json").read_text())
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["8", "9"]
    assert not list(copy.glob(".*"))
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
    with _lock.locked(workdir):
        with pytest.raises(InputError, match=f"Another run is using {workdir} .*another --workdir"):
            train_and_evaluate(make_config(), workdir)
        last_words = (workdir / ".lease").read_text()
    (workdir / ".lease").write_text(last_words)
    assert train_and_evaluate(make_config(), workdir)["steps"] == 6
