import re

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import traverse_util
from uda_jax.configs import base_config

from tests.support import METHOD_NAMES, REPOSITORY
from uda_jax import create_train_state, make_train_step
from uda_jax.settings.config_files import load_config
from uda_jax.settings.keys import flatten
from uda_jax.sweeps.definition import load_sweep
from uda_jax.sweeps.runs import make_plan

PAGES = {path.name: path.read_text() for path in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]}


def examples(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.mark.parametrize(
    ("page", "number"),
    [
        (page, number)
        for page in ("python.md", "losses.md", "analysis.md", "estimator.md")
        for number in range(len(examples(page)))
    ],
)
def test_the_python_examples_run(page, number, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(examples(page)[number], {})
    assert capsys.readouterr().out


def test_the_readmes_loss_has_a_gradient():
    names = {"model": nn.Dense(3), "optax": optax}
    exec(examples("README.md")[0], names)
    batch = {"source": np.eye(4), "target": np.ones((4, 4)), "labels": np.arange(4) % 3}
    gradients = jax.grad(names["loss_fn"])(names["model"].init(jax.random.key(0), batch["source"]), batch)
    assert np.abs(gradients["params"]["kernel"]).sum() > 0


def test_the_further_examples_of_own_methods_take_a_step():
    batch = {"target": np.random.default_rng(0).normal(size=(8, 4))}
    for example in examples("own-methods.md")[2:]:
        exec(example, {"__name__": __name__})
    for method, source in {
        "target_only": {},
        "noise_consistency": {"source": batch["target"], "source_labels": np.zeros(8, int)},
    }.items():
        state = create_train_state({"method": method}, batch["target"], 3)
        _, metrics = jax.eval_shape(make_train_step(state), state, batch | source)
        assert any(name.startswith(method) for name in metrics)


def test_the_example_config_file_loads(tmp_path):
    (tmp_path / "mine.py").write_text(examples("usage.md")[0])
    assert flatten(load_config(str(tmp_path / "mine.py"), {}))["model.freeze_backbone"]


def test_the_example_sweep_is_valid(tmp_path):
    (tmp_path / "mine.py").write_text(examples("sweeps.md")[0])
    assert len(make_plan(load_sweep(str(tmp_path / "mine.py"), {}, {}), tmp_path).runs) == 2 * 3 * 2 * 2


def test_the_docs_name_every_config_key_and_no_others():
    keys = set(traverse_util.flatten_dict(base_config().to_dict(), sep="."))
    text = "\n".join(PAGES.values())
    assert not {key for key in keys if f"`{key}`" not in text}
    files = {f"model.{ending}" for ending in ("safetensors", "jax", "onnx", "json")}
    sections = "|".join(["data", "model", "train", *METHOD_NAMES])
    assert set(re.findall(rf"(?:`|--config\.)((?:{sections})\.\w+)", text)) <= keys | files


def test_every_link_between_the_pages_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / name if name else page
            assert linked.exists(), (page.name, name)
            assert not anchor or anchor in anchors(linked), (page.name, name, anchor)
