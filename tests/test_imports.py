import re

import pytest

from tests.support import REPOSITORY

MAY_IMPORT = {
    "losses": set(),
    "models": set(),
    "data": set(),
    "methods": {"losses", "models"},
    "evaluation": {"data", "losses", "methods", "models", "validators"},
    "sweeps": {"data", "evaluation", "methods", "training"},
    "training": {"data", "evaluation", "losses", "methods", "models"},
}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_point_one_way(package):
    source = "".join(path.read_text() for path in (REPOSITORY / "uda_jax" / package).glob("*.py"))
    imported = set(re.findall(r"from uda_jax(?:\.| import )([a-z]+)", source))
    assert imported
    assert imported <= MAY_IMPORT[package] | {package}
