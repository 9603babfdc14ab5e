"""Methods in a user's own file. They are those of docs/own-methods.md."""

import dataclasses
import re
import sys

import pytest

from tests.support import REPOSITORY, read_metrics
from uda_jax import InputError
from uda_jax.main import main
from uda_jax.methods import Regulariser, register
from uda_jax.sweeps.definition import Task
from uda_jax.sweeps.runs import Row, Run

METHOD, CONFIG, *_ = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/own-methods.md").read_text(), re.DOTALL)


@pytest.fixture
def run(tmp_path, folders, monkeypatch):
    """Runs the config as a new process would."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "my_methods.py").write_text(METHOD)
    (tmp_path / "my_config.py").write_text(CONFIG)
    settings = {"data.dataset": "custom", "data.source": folders[0], "data.target": folders[1], "train.steps": 2}
    settings |= {"train.log_every": 1, "train.baseline": False, "train.report": False, "model.freeze_backbone": True}

    def run(*flags):
        overrides = [f"--config.{key}={value}" for key, value in settings.items()]
        command, flags = (flags[:1], flags[1:]) if flags[:1] == ("sweep",) else ((), flags)
        try:
            return main(
                [*command, f"--config={tmp_path}/my_config.py", f"--workdir={tmp_path}/run", *overrides, *flags]
            )
        finally:
            sys.modules.pop("my_methods", None)

    return run


def test_it_composes_takes_overrides_and_is_not_resumed_after_an_edit(run, tmp_path, capsys):
    flags = "--config.mine.weight=0.5", "--config.scda.pdd_weight=0"
    assert run(*flags) == 0
    line = read_metrics(tmp_path / "run")[-1]
    others = line["source_only/cross_entropy"] - 0.1 * line["scda/mutual_information"]
    assert line["loss"] == pytest.approx(others + 0.5 * 0.5 * line["mine/entropy"])

    (tmp_path / "my_methods.py").write_text(f"# A remark.\n\n{METHOD}")
    assert run(*flags) == 0
    (tmp_path / "my_methods.py").write_text(METHOD.replace("record.target.logits", "record.source.logits"))
    assert run(*flags) == 2
    assert "holds another run: the definitions of mine differ" in capsys.readouterr().err


def test_a_sweep_refuses_its_runs_after_an_edit_of_the_method_its_imports_or_the_data(run, folders, tmp_path, capsys):
    (tmp_path / "my_methods.py").write_text(f"{METHOD}\n\ndef later():\n    from my_parts import numbers\n")
    (tmp_path / "my_parts").mkdir()
    (tmp_path / "my_parts" / "numbers.py").write_text("from . import inner")
    (tmp_path / "my_parts" / "inner.py").write_text("WEIGHT = 1")
    assert run("sweep", "--seeds=0", "--table_only") == 0
    folder = tmp_path / "run" / Run(Row("scda+mine", ()), Task(*map(str, folders)), 0).folder
    assert run(f"--workdir={folder}") == 0
    image = next(folders[1].glob("*/*"))
    for path, content, message in [
        (tmp_path / "my_methods.py", METHOD.replace("record.target", "record.source").encode(), "definitions of mine"),
        (tmp_path / "my_parts" / "inner.py", b"WEIGHT = 2", "imports of mine"),
        (image, next(folders[0].glob("*/*")).read_bytes(), "target images"),
    ]:
        assert run("sweep", "--seeds=0") == 0
        assert "Finished: 1." in capsys.readouterr().out
        before = path.read_bytes()
        path.write_bytes(content)
        assert run("sweep", "--seeds=0") == 2
        assert f"the {message} differ" in capsys.readouterr().err
        path.write_bytes(before)


@pytest.mark.full
def test_a_sweep_refuses_its_runs_after_the_model_that_they_start_from_has_changed(run, tmp_path, capsys):
    first, start = f"--workdir={tmp_path / 'first'}", f"--config.train.start_from={tmp_path / 'first'}"
    assert run(first) == 0
    assert run("sweep", "--seeds=0", start) == run("sweep", "--seeds=0", start) == 0
    (tmp_path / "first" / "model.safetensors").write_bytes(b"Trained again.")
    assert run("sweep", "--seeds=0", start) == 2
    assert "the content of train.start_from has changed" in capsys.readouterr().err


@pytest.mark.full
def test_a_classifier_may_be_defined_in_the_config_file_itself(run, tmp_path, capsys):
    text = METHOD + CONFIG.replace("import my_methods", "")
    for version, exit_code in [(text, 0), (text.replace("= 0.2", "= 2 / 10"), 0), (text.replace("(5 *", "(6 *"), 2)]:
        (tmp_path / "my_config.py").write_text(version)
        assert run("--config.method=mine+linear_dann") == exit_code
    assert {"linear_dann/domain", "mine/entropy"} <= set(read_metrics(tmp_path / "run")[-1])
    assert "the definitions of linear_dann differ" in capsys.readouterr().err


def test_a_mistake_in_the_file_or_in_a_setting_is_named(run, tmp_path, capsys):
    assert run("--config.mine.wieght=1") == 2
    assert "Did you mean 'mine.weight'" in capsys.readouterr().err
    (tmp_path / "my_methods.py").write_text(METHOD.replace("float = 0.1", "float = 1"))
    assert run() == 2
    assert re.search(r"my_methods.py, line \d+.*mine.weight must be .*float = 1.0", capsys.readouterr().err)


@pytest.mark.parametrize("name", ["Mine", "a+b", "a.b", "train", "backbone", "setup", "source_only", Regulariser])
def test_a_name_that_would_not_work_is_refused(name):
    with pytest.raises(InputError, match="cannot be named"):
        register(name)


def test_a_class_that_would_not_work_is_refused():
    class Thawed(Regulariser):
        Settings = dataclasses.make_dataclass("Settings", [])

    for method, message in [(dict, "subclass of Regulariser or Classifier"), (Thawed, "frozen=True")]:
        with pytest.raises(InputError, match=message):
            register("mine")(method)
