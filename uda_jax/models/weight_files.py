"""Reads the arrays of a pretrained model from safetensors files, or from PyTorch's files with PyTorch's safe loader."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors

from uda_jax.errors import InputError, first_few
from uda_jax.models.repositories import (
    PICKLE_SUFFIXES,
    WEIGHT_FILES,
    choose_file,
    fetch,
    is_local,
    read_json,
    remote_shapes,
)


class StoredArray(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


@contextlib.contextmanager
def opened_weights(source: str) -> Iterator[dict[str, StoredArray]]:
    """Yields all arrays of the source by their stored names. An array is read only when it is asked for."""
    with contextlib.ExitStack() as stack:
        yield {name: array for path in _paths(source) for name, array in _arrays(path, stack).items()}


def stored_shapes(source: str) -> dict[str, tuple[int, ...]]:
    if shapes := remote_shapes(source):
        return shapes
    with opened_weights(source) as arrays:
        return {name: array.shape for name, array in arrays.items()}


def _paths(source: str) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_file() and not source.endswith(".index.json"):
        return [path]
    if is_local(source) and not path.exists():
        raise InputError(f"There is no file or folder {path}. Check the path.")
    name = path.name if path.is_file() else choose_file(source, WEIGHT_FILES) or _only_file(source)
    if ".bin" in name:
        _require_torch(source)
    names = sorted(set(read_json(source, name).get("weight_map", {}).values())) if name.endswith(".json") else [name]
    if not names or any(Path(each).name != each for each in names):
        raise InputError(f"{name} of {source} does not list files that lie beside it. Download it again.")
    return [fetch(source, each) for each in names]


def _only_file(source: str) -> str:
    """The weights of a folder, if they have a name of the user's choice."""
    names = sorted(path.name for path in Path(source).expanduser().glob("*"))
    found = [name for name in names if name.endswith(".safetensors")]
    found = found or [name for name in names if name.lower().endswith(PICKLE_SUFFIXES)]
    if len(found) > 1:
        raise InputError(f"{source} holds {first_few(found)}. Give the path of one of them as model.weights.")
    if not found:
        raise InputError(f"{source} holds no weights, such as {WEIGHT_FILES[0]}. Give them as model.weights.")
    return found[0]


def _arrays(path: Path, stack: contextlib.ExitStack) -> dict[str, StoredArray]:
    try:
        file = stack.enter_context(safetensors.safe_open(path, "numpy"))
    except (safetensors.SafetensorError, OSError) as error:
        if path.name.lower().endswith(PICKLE_SUFFIXES):
            return _arrays_of_torch(path)
        raise InputError(f"{path} is not a readable safetensors file ({error}). Download it again.") from error
    names = file.keys()
    return {
        name: StoredArray(tuple(file.get_slice(name).get_shape()), functools.partial(file.get_tensor, name))
        for name in names
    }


def _arrays_of_torch(path: Path) -> dict[str, StoredArray]:
    """A training checkpoint nests the weights in dictionaries, whose keys become a prefix."""
    _require_torch(str(path))
    import torch

    def tensors(prefix: str, value: object) -> Iterator[tuple[str, StoredArray]]:
        if isinstance(value, torch.Tensor):
            yield prefix[:-1], StoredArray(tuple(value.shape), lambda: value.detach().float().numpy())
        for key, inner in value.items() if isinstance(value, Mapping) else ():
            yield from tensors(f"{prefix}{key}.", inner)

    try:
        return dict(tensors("", torch.load(path, map_location="cpu", weights_only=True)))
    except Exception as error:  # A damaged file raises many types.
        raise InputError(
            f"PyTorch's safe loader cannot read {path} ({type(error).__name__}). It is damaged, or it holds Python "
            "objects, which could run code. If you trust it, save its state dict with safetensors.torch.save_file."
        ) from error


def _require_torch(source: str) -> None:
    # Before 2.6, a file could run code in spite of `weights_only` (CVE-2025-32434).
    if not importlib.util.find_spec("torch") or importlib.import_module("torch").__version__ < "2.6":
        raise InputError(
            f"{source} has weights only in PyTorch's format. To read those safely, install PyTorch 2.6 or newer "
            "(pip install torch). Or, on a machine that has it, save the state dict with safetensors.torch.save_file."
        )
