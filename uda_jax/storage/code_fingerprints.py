"""Fingerprints of source code, which detect that a user has edited their own method or backbone."""

import ast
import contextlib
import hashlib
import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path


def code_fingerprint(classes: Iterable[type], *more: str) -> str:
    """Returns a hash of the files that define `classes`, and of the strings in `more`.

    The files are read immediately, because the user may edit them while a run waits for its data.
    """
    return hashlib.sha256("\n".join([*sorted(set(map(_definitions, classes))), *more]).encode()).hexdigest()[:32]


def imports_fingerprint(classes: Iterable[type]) -> str:
    """Returns a hash of the user's own files that the files of `classes` import, directly or through each other."""
    found: dict[Path, ast.Module] = {}

    def follow(code: ast.Module, path: Path, root: Path, within: Path) -> None:
        for file in _imported_files(code, path, root):
            if file.is_relative_to(within) and file not in found:
                with contextlib.suppress(OSError, SyntaxError, ValueError):
                    found[file] = _without_settings(file.read_bytes())
                    follow(found[file], file, root, within)

    for module in filter(None, map(inspect.getmodule, classes)):
        with contextlib.suppress(OSError, TypeError):  # A notebook's classes have no file.
            path, packages = Path(inspect.getfile(module)), (module.__package__ or "").split(".")
            root = path.parents[len(list(filter(None, packages)))]
            # Beside an installed package lie other people's packages, so only its own files count.
            if (within := root / packages[0]).name not in ("site-packages", "dist-packages"):
                follow(_without_settings(inspect.getsource(module)), path, root, within)
    return hashlib.sha256("\n".join(sorted(map(ast.unparse, found.values()))).encode()).hexdigest()[:32]


def _imported_files(code: ast.Module, path: Path, root: Path) -> Iterator[Path]:
    """The files that the imports of the file at `path` may mean. Absolute imports start at `root`."""
    for node in ast.walk(code):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
        for alias in node.names:
            folder, parts = path.parents[level - 1] if level else root, f"{module}.{alias.name}".strip(".").split(".")
            for part in parts if parts[0] != "uda_jax" else ():
                yield from (folder / f"{part}.py", (folder := folder / part) / "__init__.py")


def _definitions(defined: type) -> str:
    """Returns the code of the file that defines the class, without comments or formatting."""
    try:
        module = _without_settings(inspect.getsource(inspect.getmodule(defined)))  # type: ignore[arg-type]
    except (OSError, TypeError):  # A notebook's classes have no file.
        return ""
    return "\n".join(map(ast.unparse, module.body))


def _without_settings(source: str | bytes) -> ast.Module:
    """`get_config` and `get_sweep` are left out, because settings are compared separately, by their values."""
    kept = [node for node in ast.parse(source).body if getattr(node, "name", None) not in ("get_config", "get_sweep")]
    return ast.Module(kept, [])
