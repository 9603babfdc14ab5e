"""The `uda-jax` commands in the docs. Those on own data run, shrunk; those that need a benchmark are only checked."""

import re
import shlex
import shutil
import string

import numpy as np
import pytest

from tests.support import REPOSITORY, write_class_folders
from uda_jax.cli.flags import parse
from uda_jax.main import main
from uda_jax.settings.config_files import load_config
from uda_jax.settings.defaults import resolve
from uda_jax.settings.keys import flatten

SHRUNK = ["--config.model.backbone=small_cnn", "--config.data.image_size=16", "--config.train.steps=4"]
SHRUNK += ["--config.train.report=False"]
# What comes before the arguments: the program, or a launcher that passes them on.
COMMAND = re.compile(r"^ *(?:\w+=\S+ |sbatch .*)?(?:uda-jax|launch/(?:local|slurm)\.sh|launch/tpu\.sh run .* --) +(.*)")


def documented():
    for page in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text().replace("\\\n", ""), re.DOTALL):
            variables = dict(re.findall(r'^(\w+)="(.*?)"', block, re.DOTALL | re.MULTILINE))
            for found in filter(None, map(COMMAND.match, block.splitlines())):
                words = shlex.split(string.Template(found[1]).substitute(variables), comments=True)
                if words and words[0][0] not in "[(" and "--output=FOLDER" not in words:  # Not the synopsis.
                    yield words


def is_on_own_data(words):
    names_a_benchmark = any(word.startswith("--config.data.dataset") for word in words)
    return words[0] in ("predict", "adapt", "report", "export") or (
        "--config=custom" in words and not names_a_benchmark
    )


# The file of the page on own methods has its own tests.
COMMANDS = [words for words in documented() if "--config=my_config.py" not in words]


@pytest.mark.parametrize("words", [words for words in COMMANDS if not is_on_own_data(words)], ids=" ".join)
def test_a_command_on_a_benchmark_has_valid_flags_and_settings(words, tmp_path):
    arguments, overrides = parse(words)
    if arguments.command == "sweep":
        assert main([*words, "--table_only", f"--workdir={tmp_path}"]) == 0
    elif arguments.config:
        values = resolve(flatten(load_config(arguments.config, overrides)), {})
        assert values["data.source"] != values["data.target"]


@pytest.mark.full
def test_the_commands_on_own_data_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["photos/studio", "photos/field", "new_photos"]):
        write_class_folders(tmp_path / name, per_class=5, seed=seed)
    for seed, name in enumerate(["studio", "field"]):
        np.savez(name, features=np.random.default_rng(seed).normal(size=(12, 4)), labels=np.arange(12) % 3)

    labels = "".join(
        f"{file.resolve()},{file.parent.name}\n" for file in sorted(tmp_path.glob("photos/field/*/*"))[::4]
    )
    (tmp_path / "runs" / "NAME").mkdir(parents=True)
    (tmp_path / "runs" / "NAME" / "to_label.csv").write_text(f"path,label\n{labels}")
    shutil.copytree("new_photos", "photos/april")
    shutil.copytree("new_photos", "photos/web")
    rows = [f"{file},{file.parent.name},{file.parts[-3]}" for file in tmp_path.glob("photos/*/*/*")]
    (tmp_path / "metadata.csv").write_text("\n".join(["image_id,dx,site", *rows]))

    training = [words for words in COMMANDS if is_on_own_data(words) and "--config=custom" in words]
    for words in training:
        assert main([*words, *SHRUNK]) == 0, words
    for name in ("NAME", "a2w", "scda", "pfan", "march", "cells"):
        shutil.copytree("runs/custom-auto-studio-field-seed0", f"runs/{name}", dirs_exist_ok=True)
    afterwards = [words for words in COMMANDS if is_on_own_data(words) and words not in training]
    assert {words[0] for words in afterwards} == {"predict", "adapt", "report", "export"}
    for words in afterwards:
        words = [word.replace("--recall=defective", "--recall=red") for word in words]
        assert main([*words, *SHRUNK[2:] * (words[0] == "adapt")]) == 0, words
    assert all((tmp_path / name).exists() for name in ("labels.csv", "exported", "figures", "comparison.html"))
