"""A run that has no source data, and takes its classes from a finished model."""

import numpy as np
import pytest

from tests.support import write_class_folders
from uda_jax import InputError
from uda_jax.data.settings import DataSettings
from uda_jax.tasks.domains import locate_domains

KNOWN = ("Red", "absent", "Blue", "Green")  # Not sorted, and not spelt as the target spells them.


@pytest.fixture(params=["custom", "features", "office31"])
def settings(request, tmp_path):
    """Settings with no source, whose target has two images in each of the classes blue, green and red."""
    if request.param == "features":
        np.savez(tmp_path / "target.npz", features=np.eye(6), labels=["blue", "green", "red"] * 2)
        return DataSettings("features", target=str(tmp_path / "target.npz"))
    folder = write_class_folders(tmp_path / "office" / "webcam", per_class=2, seed=0)
    if request.param == "custom":
        return DataSettings(target=str(folder), image_size=8)
    return DataSettings("office31", root=str(folder.parent), target="webcam", image_size=8)


def test_the_known_classes_take_the_place_of_the_sources(settings):
    domains = locate_domains(settings, 0, KNOWN)()
    assert (domains.sources, domains.classes, list(domains.by_role)) == ([], list(KNOWN), ["target"])
    assert sorted(domains.target.labels) == sorted(["Blue", "Green", "Red"] * 2)
    assert not domains.source.paths
    for nothing in ([], slice(None), np.empty(0, int)):
        rows = domains.source.pixels[nothing]
        assert (rows.shape, rows.dtype) == ((0, *domains.target.pixels.shape[1:]), domains.target.pixels.dtype)


def test_without_known_classes_a_source_is_still_needed(settings):
    with pytest.raises(InputError, match=r"data\.source"):
        locate_domains(settings)


def test_a_source_decides_the_classes_even_if_some_are_known(folders):
    settings = DataSettings(source=str(folders[0]), target=str(folders[1]), image_size=8)
    assert locate_domains(settings, 0, KNOWN)().classes == ["blue", "green", "red"]
