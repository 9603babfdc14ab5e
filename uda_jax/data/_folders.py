"""Finding the images in a folder, and their classes. Folders are only read."""

import itertools
import logging
import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from uda_jax._errors import InputError, first_few
from uda_jax.data._decode import EXTENSIONS
from uda_jax.data._domain import Domain, ImageFile, content_hash, decoded_domain, unreadable

_log = logging.getLogger(__name__)


def find_images(key: str, folder: Path) -> list[ImageFile]:
    """Every image below `folder`, without a label. `key` is the setting that named the folder."""
    if not folder.is_dir():
        problem = "is a file, not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{key}: {folder} {problem}. Set {key} to a folder of images.")

    def identify(path: Path) -> ImageFile | str:
        try:
            return ImageFile(path.relative_to(folder).as_posix(), None, content_hash(path.read_bytes()))
        except OSError as error:
            return f"{path}: {error.strerror}"

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(identify, _image_paths(key, folder, frozenset())))
    if problems := [result for result in results if isinstance(result, str)]:
        raise unreadable(problems)
    if not results:
        raise InputError(
            f"{key}: found no images in {folder} or below it. "
            f"Set {key} to a folder with files that end in {', '.join(sorted(EXTENSIONS))}."
        )
    return [result for result in results if isinstance(result, ImageFile)]


def label_by_class_folder(key: str, folder: Path, files: Sequence[ImageFile]) -> list[ImageFile]:
    """Labels each image with its class folder, looking through folders such as `images/` that only wrap the rest."""
    parents, depth = _parents(files)
    layout = "Give a folder that holds one folder of images for each class, with at least two classes."
    loose = [str(folder / file.path) for file, parts in zip(files, parents, strict=True) if len(parts) == depth]
    if len(loose) == len(files):
        raise InputError(f"{key}: found only one class, as every image is in {folder.joinpath(*parents[0])}. {layout}")
    if loose:
        raise InputError(f"{key}: these images are in no class folder: {first_few(loose, limit=3)}. {layout}")
    _warn_if_classes_lie_deeper(key, {tuple(parts[depth : depth + 2]) for parts in parents})
    return [file._replace(label=parts[depth]) for file, parts in zip(files, parents, strict=True)]


def label_by_known_classes(folder: Path, files: Sequence[ImageFile], classes: Sequence[str]) -> list[ImageFile]:
    """Labels the images that lie in a folder named after one of `classes`, in any letter case, and no others."""
    by_name = {_folded(name): name for name in classes} | {name: name for name in classes}
    parents, depth = _parents(files)

    def class_among(names: list[str]) -> str | None:
        return next(filter(None, (by_name.get(name) or by_name.get(_folded(name)) for name in names)), None)

    labels = [class_among(parts[depth:]) for parts in parents]
    if not any(labels):  # Only then can a folder that holds all the images be their class.
        labels = [class_among(parents[0][:depth])] * len(files)
    files = [file._replace(label=label) for file, label in zip(files, labels, strict=True)]
    strangers = sorted({os.path.dirname(file.path) or "." for file in files if file.label is None})
    if strangers and any(file.label for file in files):
        _log.warning(
            "These folders of %s match no source class, so their images get a prediction but no score: %s",
            folder,
            first_few(strangers),
        )
    return files


def load_folders(source: Path, target: Path, side: int) -> tuple[Domain, Domain]:
    """A folder of class folders as the source, and any folder of images as the target."""
    source_files = label_by_class_folder("data.source", source, find_images("data.source", source))
    classes = sorted({file.label for file in source_files if file.label})
    target_files = label_by_known_classes(target, find_images("data.target", target), classes)

    def reader(folder: Path) -> Callable[[ImageFile], bytes]:
        return lambda file: (folder / file.path).read_bytes()

    return (
        decoded_domain(source, source_files, side, lambda: reader(source)),
        decoded_domain(target, target_files, side, lambda: reader(target)),
    )


def _image_paths(key: str, folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    if folder.resolve() in ancestors:  # A link back up the tree.
        return
    try:
        children = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{key}: cannot list {folder} ({error.strerror}). Make it readable.") from error
    for child in children:
        if child.name.startswith(".") or child.name in ("__MACOSX", "@eaDir"):  # Left by systems and editors.
            continue
        if child.is_dir():
            yield from _image_paths(key, child, ancestors | {folder.resolve()})
        elif child.suffix.lower() in EXTENSIONS:
            yield child


def _warn_if_classes_lie_deeper(key: str, folders: set[tuple[str, ...]]) -> None:
    """`train/cat`, `train/dog`, `test/cat` and `test/dog` are most likely not the classes train and test."""
    outer, inner = sorted({names[0] for names in folders}), sorted({names[-1] for names in folders})
    if len(inner) > 1 and folders == set(itertools.product(outer, inner)):
        _log.warning(
            "%s: the classes are taken to be %s, but each holds the folders %s. If those are the classes, "
            "give the folder just above them.",
            *(key, first_few(outer), first_few(inner)),
        )


def _parents(files: Sequence[ImageFile]) -> tuple[list[list[str]], int]:
    """The folders on each file's path, and how many of them, from the top, hold all the files."""
    parents = [file.path.split("/")[:-1] for file in files]
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*parents, strict=False))
    return parents, len(list(shared))


def _folded(name: str) -> str:
    # macOS stores accented letters in two parts, where other systems store them in one.
    return unicodedata.normalize("NFC", name).casefold()
