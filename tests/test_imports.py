"""Which modules may import which. Imports inside functions count too."""

import ast
import functools
import graphlib

import pytest

from tests.support import REPOSITORY

# Each module or package may import only those on later lines.
LAYERS = [
    {"main"},
    {"cli"},
    {"sweeps", "estimator"},
    {"run"},
    {"runtime", "report"},
    {"results"},
    {"tasks"},
    {"inference", "datasets"},
    {"training"},
    {"settings"},
    {"evaluation"},
    {"methods", "migrations"},
    {"analysis", "data", "feature_space", "models", "prototypes", "validators"},
    {"losses", "storage"},
    {"fields", "imagenet", "progress"},
    {"errors"},
]


def imported_names(node, package):
    """The full name of everything that the code imports when it runs. `from a import b` gives `a.b`."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        start = package[: len(package) + 1 - node.level] if node.level else ()
        yield from (".".join(filter(None, [*start, node.module, alias.name])) for alias in node.names)
    only_for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if only_for_types else ast.iter_child_nodes(node):
        yield from imported_names(child, package)


@functools.cache
def import_graph(root=REPOSITORY):
    """For each module of `uda_jax`, the other modules of `uda_jax` that it imports."""
    files = [path.relative_to(root) for path in (root / "uda_jax").rglob("*.py")]
    modules = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): path for path in files}
    graph = {}
    for module, path in modules.items():
        names = imported_names(ast.parse((root / path).read_text()), path.parent.parts)
        graph[module] = {name if name in modules else name.rpartition(".")[0] for name in names} & set(modules)
        graph[module].discard(module)
    return graph


def package_of(module):
    return module.removeprefix("uda_jax.").partition(".")[0]


def test_imports_point_one_way():
    depth = {name: number for number, names in enumerate(LAYERS) for name in names}
    graph = {module: others - {"uda_jax"} for module, others in import_graph().items() if module != "uda_jax"}
    assert set(depth) == set(map(package_of, graph))
    pairs = {(package_of(module), package_of(other)) for module, others in graph.items() for other in others}
    assert not [(first, second) for first, second in pairs if first != second and depth[first] >= depth[second]]


def test_no_modules_import_each_other_in_a_circle():
    graphlib.TopologicalSorter(import_graph()).prepare()  # Its error names the modules of the circle.


def test_a_circle_through_a_function_in_a_subpackage_is_noticed(tmp_path):
    (tmp_path / "uda_jax" / "inner").mkdir(parents=True)
    (tmp_path / "uda_jax" / "first.py").write_text("from uda_jax.inner import second")
    (tmp_path / "uda_jax" / "inner" / "second.py").write_text("def later():\n    from ..first import name")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(tmp_path)).prepare()
