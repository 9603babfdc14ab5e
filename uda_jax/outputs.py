"""The one rule for every command's output: it replaces only files that uda-jax wrote, and never an input."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from uda_jax.errors import InputError
from uda_jax.files import Location, remove_abandoned

SIGNATURE = "Written by uda-jax"

# Each of these is found near the start or the end of one kind of file that we write.
SIGNED = SIGNATURE.encode()
PREDICTIONS = rb"\Apath,label,confidence[\w,]*\r\n"
SCORES = rb'(?s)\A\{\n  "format_version".*"per_class"'
ANALYSIS = rb"format_version\.npy"
MODEL = rb'"uda_jax"'
EXPORT = {
    "model.json": rb'(?s)\A\{\n  "format_version".*"centre_crop_to"',
    "model.jax": rb"one_image",
    "model.onnx": SIGNED + rb"|jax2onnx",
    "weights.safetensors": rb"centre_crop_to",
    "MODEL_CARD.md": rb"It was trained by uda-jax",
}

_BYTES_SEARCHED = 2**20


def require_replaceable(key: str, path: Location, mark: bytes, inputs: Iterable[str] = ()) -> None:
    """Raises `InputError` if `path` is one of `inputs`, or is a file without `mark`. `key` is the flag that chose it.

    It also removes what a killed command left of an earlier attempt to write `path`.
    """
    if path.exists():
        if any(is_same_file(path, name) for name in inputs if name):
            raise InputError(f"{key} would replace {path}, which is an input. Move that file, or change {key}.")
        if not is_ours(path, mark):
            raise InputError(
                f"{key} would replace {path}, which is not as uda-jax writes it. Move that file, or change {key}."
            )
    if isinstance(path, Path):
        remove_abandoned(path.parent, path.name)


def require_all_replaceable(key: str, folder: Location, marks: Mapping[str, bytes], inputs: Iterable[str] = ()) -> None:
    for name, mark in marks.items():
        require_replaceable(key, folder / name, mark, inputs)


def marks_beside(folder: Location, name: str, mark: bytes, others: Iterable[str]) -> dict[str, bytes]:
    """The marks for files that are always written together. `others` have none, and are ours if `name` is."""
    is_vouched_for = (folder / name).exists() and is_ours(folder / name, mark)
    return {name: mark} | dict.fromkeys(others, b"" if is_vouched_for else SIGNED)


def is_ours(path: Location, mark: bytes) -> bool:
    """An empty file counts as ours, because replacing it loses nothing."""
    if path.is_dir():
        return False
    with path.open("rb") as file:
        content = file.read(_BYTES_SEARCHED)
        file.seek(max(file.seek(0, os.SEEK_END) - _BYTES_SEARCHED, len(content)))
        content += file.read()
    return not content or re.search(mark, content) is not None


def is_same_file(path: Location, name: str) -> bool:
    name = os.path.expanduser(name.strip())
    if isinstance(path, Path) and os.path.exists(name):
        return path.exists() and path.samefile(name)
    return str(path) == name
