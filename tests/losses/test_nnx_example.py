"""The manual's NNX example. It is fenced as `py`, apart from the others, because it needs a working `flax.nnx`."""

import re

import pytest

from tests.support import REPOSITORY


def test_the_nnx_example_takes_a_step(capsys):
    pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax 0.12.12 imports a name that JAX 0.12.2 lacks.
    [example] = re.findall(r"```py\n(.*?)```", (REPOSITORY / "docs" / "python.md").read_text(), re.DOTALL)
    exec(example, {})
    assert float(capsys.readouterr().out) > 0
