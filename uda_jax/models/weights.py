"""Loads pretrained weights from a safetensors file in PyTorch's layout. Pickle files are never loaded."""

import functools
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
from flax import traverse_util

from uda_jax.errors import InputError, first_few

_WEIGHTS_FILE = "model.safetensors"
_PYTORCH_NAMES = dict.fromkeys(("kernel", "scale", "embedding"), "weight") | {
    "mean": "running_mean",
    "var": "running_var",
}
# Arrays that a file may have but that we do not need: layers used only in pretraining, and batch norm's step counter.
_UNUSED = re.compile(r"(fc|classifier(\.6)?|pooler\.dense)\.(weight|bias)|mask_token|.*batches_tracked")

_log = logging.getLogger(__name__)


def load_weights(
    weights: str, shapes: dict[str, Any], backbone: str, renames: Mapping[str, str], remedy: str
) -> dict[str, Any]:
    """Reads pretrained variables, and returns them in a tree with the structure of `shapes`.

    `weights` is a Hugging Face name or a file. It must hold exactly the arrays of this backbone, apart from the unused
    ones. The regular expressions in `renames`, applied in order, turn the file's array names into ours. An array whose
    name becomes empty is not read. `remedy` is added to the error message if the weights cannot be found or read.
    """

    def own_name(stored: str) -> str:
        return functools.reduce(lambda name, rename: re.sub(rename[0], rename[1], name), renames.items(), stored)

    path = locate(weights, remedy)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            stored = {own_name(name): file.get_tensor(name) for name in filter(own_name, file.keys())}
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"model.weights: {path} is not a readable safetensors file ({error}). Download it again. {remedy}"
        ) from error

    variables, problems = {}, []
    for key, expected in traverse_util.flatten_dict(shapes).items():
        name = ".".join((*key[1:-1], _PYTORCH_NAMES.get(key[-1], key[-1])))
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
            "or torchvision's for a convolutional network, and the transformers library's for a transformer."
        )
    return traverse_util.unflatten_dict(variables)


def locate(weights: str, remedy: str, file: str = _WEIGHTS_FILE) -> str:
    """Returns the path of the weights on the disk, or that of another `file` that lies beside them."""
    path = os.path.expanduser(weights)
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
