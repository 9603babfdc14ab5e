"""The scripts in docs/examples, for a few steps."""

import re
import runpy
import sys

import numpy as np
import pytest

from tests.support import REPOSITORY, SHARED_DATA

EXAMPLES = REPOSITORY / "docs" / "examples"
BLOOD = SHARED_DATA / "blood-masks"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a script as a command, and returns the percentages that it prints."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return [float(number) for number in re.findall(r"\d+\.\d", capsys.readouterr().out)]

    return run


def coloured_squares(path, seed, side=8):
    """Each class has its own colour, and the top row of pixels is ignored."""
    random = np.random.default_rng(seed)
    masks = random.integers(3, size=(6, 2, 2), dtype=np.uint8).repeat(side // 2, axis=1).repeat(side // 2, axis=2)
    images = (150 * np.eye(3)[masks] + random.integers(50, size=(*masks.shape, 3)) + 20 * seed).astype(np.uint8)
    masks[:, 0] = 255
    np.savez(path, images=images, masks=masks)
    return path


@pytest.mark.parametrize(
    "method", ["scda", *(pytest.param(name, marks=pytest.mark.full) for name in ("pfan", "source_only"))]
)
def test_the_u_net_learns_coloured_squares(run, tmp_path, method):
    files = [coloured_squares(tmp_path / f"{seed}.npz", seed) for seed in (0, 1)]
    on_source, on_target = run("segmentation.py", *files, f"--method={method}", "--steps=60")
    assert min(on_source, on_target) > 60  # Guessing gives 20.


def test_images_of_two_sizes_are_refused(run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("segmentation.py", coloured_squares(tmp_path / "a.npz", 0), coloured_squares(tmp_path / "b.npz", 1, side=6))
    assert "Resize the images" in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.skipif(not BLOOD.exists(), reason="needs the blood cells and their masks in ../shared/data")
def test_the_u_net_learns_the_source_stain(run):
    on_source, _ = run("segmentation.py", BLOOD / "rapid_stain.npz", BLOOD / "standard_stain.npz", "--steps=60")
    assert on_source > 50


def test_the_sequence_model_learns(run):
    at_the_first_round, at_the_end = run("sequences.py", 100)
    assert at_the_end > max(at_the_first_round, 60)  # Guessing gives 33.


@pytest.mark.full
def test_pfans_state_moves_on_inside_an_nnx_variable(tmp_path):
    data, train = (
        np.load(coloured_squares(tmp_path / "a.npz", 0)),
        runpy.run_path(EXAMPLES / "segmentation.py")["train"],
    )
    state = train(data["images"], data["masks"], data["images"], "pfan", steps=100, seed=0).pfan.get_value()
    assert state.round == 20
    assert state.source.counts.max() == 5  # The last round begins at step 95.
