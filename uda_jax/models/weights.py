"""Fits the arrays of a pretrained model, in PyTorch's layout, to a backbone's Flax variables."""

import re
from collections.abc import Collection, Set

import numpy as np
from flax import traverse_util

from uda_jax.errors import InputError, first_few
from uda_jax.models.layers import Variables
from uda_jax.models.layouts import Renames, regrouped, renamed
from uda_jax.models.weight_files import opened_weights

_PYTORCH_NAMES = dict.fromkeys(("kernel", "scale", "embedding"), "weight") | {
    "mean": "running_mean",
    "var": "running_var",
}
# Arrays that a file may have but that we do not need: a head in any form, and batch norm's step counter.
_HEADS = "fc|heads?|classifier|pooler|bottleneck|proj|projection|projector|linear|last_linear|logits|pre_logits|output"
_UNUSED = re.compile(rf"(\w+_)?({_HEADS})(_\w+|\d)?\..*|mask_token|.*batches_tracked")


def load_weights(source: str, shapes: Variables, backbone: str, renames: Renames) -> Variables:
    """Reads pretrained variables, and returns them in a tree with the structure of `shapes`.

    `source` is a Hugging Face name, a file or a folder. It must hold exactly the arrays of this backbone, apart from a
    head, and they may be inside a wrapper.
    """
    expected = traverse_util.flatten_dict(shapes)
    wanted = set(map(_stored_name, expected))
    with opened_weights(source) as arrays:
        names = _names_in_the_wrapper(source, arrays, wanted, renames)
        stored = regrouped({own: arrays[name].read() for own, name in names.items()}, wanted)

    variables, problems = {}, []
    for key, its in expected.items():
        if (name := _stored_name(key)) not in stored:
            problems.append(f"{name} is missing")
        elif (array := _fitted(stored.pop(name), its.shape, is_kernel=key[-1] == "kernel")) is None:
            problems.append(f"{name} has another shape")
        else:
            variables[key] = array
    problems += [f"{name} is left over" for name in stored if not _UNUSED.fullmatch(name)]
    if problems:
        raise InputError(
            f"{source} does not fit model.backbone={backbone} ({first_few(problems, limit=2)}). Name the backbone that "
            "these weights are for. They must have the layout of timm, torchvision or the transformers library."
        )
    return traverse_util.unflatten_dict(variables)


def _names_in_the_wrapper(source: str, names: Collection[str], wanted: Set[str], renames: Renames) -> dict[str, str]:
    """Finds the prefix under which the network lies. Returns the stored name for each of our names."""

    def under(prefix: str) -> dict[str, str]:
        pairs = ((renamed(name.removeprefix(prefix), renames), name) for name in names if name.startswith(prefix))
        return {own: name for own, name in pairs if own}

    prefixes = {".".join([*name.split(".")[:depth], ""]) for name in names for depth in range(name.count(".") + 1)}
    # A fused layer stands for up to three of ours, so a network has more than half as many arrays as are wanted.
    large = sorted(prefix for prefix in prefixes if 2 * sum(name.startswith(prefix) for name in names) > len(wanted))
    found = {prefix: under(prefix) for prefix in large or [""]}
    matches = {prefix: len(wanted & set(its)) for prefix, its in found.items()}
    best, *equals = (prefix for prefix in found if matches[prefix] == max(matches.values()))
    if 2 * matches[best] > len(wanted) and (others := [prefix for prefix in equals if not prefix.startswith(best)]):
        raise InputError(
            f"{source} holds several such networks, under {first_few([best, *others])}. "
            "Save the one that you want in a file of its own."
        )
    return found[best]


def _fitted(array: np.ndarray, shape: tuple[int, ...], *, is_kernel: bool) -> np.ndarray | None:
    """Axes of length 1 may differ. The result is None if anything else does."""
    if is_kernel:  # PyTorch stores a kernel as [out, in, y, x], or as [out, in].
        array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
    if array.squeeze().shape != tuple(length for length in shape if length != 1):
        return None
    return np.ascontiguousarray(array, np.float32).reshape(shape)


def _stored_name(key: tuple[str, ...]) -> str:
    return ".".join((*key[1:-1], _PYTORCH_NAMES.get(key[-1], key[-1])))
