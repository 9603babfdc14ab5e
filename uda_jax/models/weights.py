"""Loads pretrained weights from a safetensors file in PyTorch's layout. Pickle files are never loaded."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import safetensors
from flax import traverse_util

from uda_jax.errors import InputError, first_few
from uda_jax.models.layers import Variables

_WEIGHTS_FILE = "model.safetensors"
_PYTORCH_NAMES = dict.fromkeys(("kernel", "scale", "embedding"), "weight") | {
    "mean": "running_mean",
    "var": "running_var",
}
# Arrays that a file may have but that we do not need: a head in any form, and batch norm's step counter.
_HEADS = "fc|heads?|classifier|pooler|bottleneck|proj|projection|projector|linear|last_linear|logits|pre_logits|output"
_UNUSED = re.compile(rf"(\w+_)?({_HEADS})(_\w+|\d)?\..*|mask_token|.*batches_tracked")
_PICKLES = (".pt", ".pth", ".ckpt", ".bin", ".pkl")
_NO_PICKLES = (
    "Pickle files are never loaded, because they can run code. Save the state with safetensors.torch.save_file."
)

_log = logging.getLogger(__name__)


def load_weights(weights: str, shapes: Variables, backbone: str, renames: Mapping[str, Any], remedy: str) -> Variables:
    """Reads pretrained variables, and returns them in a tree with the structure of `shapes`.

    `weights` is a Hugging Face name, a file or a folder. It must hold exactly the arrays of this backbone, apart from a
    head, and they may be inside a wrapper. The regular expressions in `renames`, applied in order, turn the file's
    array names into ours. An array whose name becomes empty is not read. `remedy` is added to the error message if the
    weights cannot be found or read.
    """

    def own_name(stored: str) -> str:
        return functools.reduce(lambda name, rename: re.sub(rename[0], rename[1], name), renames.items(), stored)

    def under(prefix: str, names: Iterable[str]) -> dict[str, str]:
        renamed = {own_name(name.removeprefix(prefix)): name for name in names if name.startswith(prefix)}
        return {own: name for own, name in renamed.items() if own}

    path, wanted = locate(weights, remedy), set(map(_stored_name, traverse_util.flatten_dict(shapes)))
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            prefixes = {
                ".".join([*name.split(".")[:depth], ""]) for name in names for depth in range(name.count(".") + 1)
            }
            prefixes = {
                prefix for prefix in prefixes if sum(name.startswith(prefix) for name in names) >= len(wanted)
            } | {""}
            fitting = sorted(prefix for prefix in prefixes if wanted <= set(under(prefix, names)))
            if others := [prefix for prefix in fitting if not prefix.startswith(fitting[0])]:
                raise InputError(
                    f"model.weights: {weights} holds several such networks, under {first_few([fitting[0], *others])}. "
                    "Save the one that you want in a file of its own."
                )
            prefix = max(sorted(prefixes), key=lambda prefix: len(wanted & set(under(prefix, names))))
            stored = {own: file.get_tensor(name) for own, name in under(prefix, names).items()}
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"model.weights: {path} is not a readable safetensors file ({error}). Download it again. {remedy}"
        ) from error

    variables, problems = {}, []
    for key, expected in traverse_util.flatten_dict(shapes).items():
        name = _stored_name(key)
        if name not in stored:
            problems.append(f"{name} is missing")
            continue
        array = stored.pop(name)
        if key[-1] == "kernel":  # PyTorch stores a kernel as [out, in, y, x], or as [out, in].
            array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
        if array.shape != expected.shape:
            problems.append(f"{name} has another shape")
        variables[key] = np.ascontiguousarray(array, np.float32)
    problems += [f"{name} is left over" for name in stored if not _UNUSED.fullmatch(name)]
    if problems:
        raise InputError(
            f"model.weights: {weights} does not fit model.backbone={backbone} ({first_few(problems, limit=2)}). "
            "Name the backbone that these weights are for, or give weights in the layout of its default ones: timm's "
            "or torchvision's for a convolutional network, or the transformers library's."
        )
    return traverse_util.unflatten_dict(variables)


def _stored_name(key: tuple[str, ...]) -> str:
    return ".".join((*key[1:-1], _PYTORCH_NAMES.get(key[-1], key[-1])))


def locate(weights: str, remedy: str, file: str = _WEIGHTS_FILE) -> str:
    """Returns the path of the weights on the disk, or that of another `file` that lies beside them."""
    path = os.path.expanduser(weights)
    inside = os.listdir(path) if os.path.isdir(path) else []
    if files := sorted(name for name in inside if name.endswith(".safetensors")):
        if len(files) > 1 and _WEIGHTS_FILE not in files:
            raise InputError(f"model.weights: {path} holds {first_few(files)}. Give the path of one of them.")
        path = os.path.join(path, files[0] if len(files) == 1 else _WEIGHTS_FILE)
    elif any(name.lower().endswith(_PICKLES) for name in inside) or (
        path.endswith(_PICKLES) and _is_no_safetensors(path)
    ):
        raise InputError(f"model.weights: {path} has no weights in safetensors. {_NO_PICKLES}")
    if os.path.isfile(path) or weights.endswith(".safetensors") or os.path.isabs(path):
        path = path if file == _WEIGHTS_FILE else os.path.join(os.path.dirname(path), file)
        if not os.path.isfile(path):
            raise InputError(f"model.weights: there is no file {path}. Check the path. {remedy}")
        return path

    import huggingface_hub  # Slow to import, and only needed here.

    try:
        # A cached copy is used without checking for updates, so that a prepared run needs no network.
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(weights, file), str):
            return cached
        _log.info("Downloading %s of %s from the Hugging Face hub.", file, weights)
        return huggingface_hub.hf_hub_download(weights, file)
    except Exception as error:  # The hub's client raises the errors of whichever HTTP library it uses.
        raise InputError(
            f"model.weights: could not fetch {file} of {weights!r} from the Hugging Face hub "
            f"({type(error).__name__}). Check the name and the network. {remedy}"
        ) from error


def is_from_hub(weights: str) -> bool:
    """A relative path can look like a name on the hub, so only a name that was downloaded here counts."""
    import huggingface_hub

    with contextlib.suppress(ValueError):  # It is no valid name.
        return isinstance(huggingface_hub.try_to_load_from_cache(weights, _WEIGHTS_FILE), str)
    return False


def _is_no_safetensors(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(9)[8:] != b"{"
    return False
