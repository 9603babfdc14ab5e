"""Finds the files of a pretrained model, in a folder or on the Hugging Face hub.

A source is a folder, a file in one, or `ORG/NAME`, perhaps with `@revision`. Files in the hub's cache are used without
checking for updates, so that a prepared run needs no network.
"""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from uda_jax.errors import InputError

SAFETENSORS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pkl")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
WEIGHT_FILES = (SAFETENSORS, SHARD_INDEX, *_PICKLES)

_log = logging.getLogger(__name__)


def is_local(source: str) -> bool:
    path = os.path.expanduser(source)
    looks_local = (
        os.path.isabs(path) or path.startswith(".") or path.endswith((".safetensors", ".onnx", *PICKLE_SUFFIXES))
    )
    return looks_local or os.path.exists(path)


def choose_file(source: str, names: Sequence[str]) -> str | None:
    """The first of `names` that the source has. It downloads nothing."""
    if is_local(source):
        return next((name for name in names if (_folder(source) / name).is_file()), None)
    if cached := next((name for name in names if _cached(source, name)), None):
        return cached
    with _hub(source) as (_, repository, revision):
        return next((name for name in names if _is_on_the_hub(repository, name, revision)), None)


def fetch(source: str, name: str) -> Path:
    """The path of one of the source's files, which is downloaded if need be."""
    if is_local(source):
        return _folder(source) / name
    if path := _cached(source, name):
        return path
    _log.info("Downloading %s of %s from the Hugging Face hub.", name, source)
    with _hub(source) as (api, repository, revision):
        return Path(api.hf_hub_download(repository, name, revision=revision))


def read_json(source: str, *names: str) -> dict[str, Any]:
    """The content of the first of `names` that the source has. Without any of them, it is empty."""
    if not (name := choose_file(source, names)):
        return {}
    try:
        return dict(json.loads((path := fetch(source, name)).read_bytes()))
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object ({error}). Download it again.") from error


def remote_shapes(source: str) -> dict[str, tuple[int, ...]] | None:
    """The shapes of the weights, if they can be read from their headers on the hub in place of downloading them."""
    if is_local(source) or commit_of(source) or not choose_file(source, (SAFETENSORS, SHARD_INDEX)):
        return None
    with _hub(source) as (api, repository, revision):
        files = api.get_safetensors_metadata(repository, revision=revision).files_metadata.values()
    return {name: tuple(tensor.shape) for file in files for name, tensor in file.tensors.items()}


def commit_of(source: str) -> str | None:
    """The commit of weights that have been downloaded from the hub. It is None for any other source."""
    paths = () if is_local(source) else (_cached(source, name) for name in WEIGHT_FILES)
    return next((path.parent.name for path in paths if path), None)


def _folder(source: str) -> Path:
    path = Path(source).expanduser()
    return path if path.is_dir() else path.parent


def _cached(source: str, name: str) -> Path | None:
    import huggingface_hub  # It is slow to import, and only pretrained backbones need it.

    repository, _, revision = source.partition("@")
    with contextlib.suppress(ValueError):  # It is no valid name.
        if isinstance(path := huggingface_hub.try_to_load_from_cache(repository, name, revision=revision or None), str):
            return Path(path)
    return None


def _is_on_the_hub(repository: str, name: str, revision: str | None) -> bool:
    """The client's `file_exists` would also answer no for a wrong name or revision."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(repository, name, revision=revision))
    except errors.HfHubHTTPError as error:
        if error.response.status_code != 404 or isinstance(
            error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError
        ):
            raise
        return False
    return True


@contextlib.contextmanager
def _hub(source: str) -> Iterator[tuple[Any, str, str | None]]:
    """Yields a client, the repository and the revision. Each way in which a request can fail gets its own remedy."""
    import huggingface_hub

    repository, _, revision = source.partition("@")
    try:
        yield huggingface_hub.HfApi(), repository, revision or None
    except Exception as error:  # The client raises the errors of whichever HTTP library it uses.
        raise InputError(_remedy(error, repository, revision)) from error


def _remedy(error: Exception, repository: str, revision: str) -> str:
    from huggingface_hub import errors

    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    status = next((response.status_code for response in responses if response is not None), None)
    if isinstance(error, errors.GatedRepoError) or status == 403:
        return (
            f"The Hugging Face hub refuses access to {repository}, as it does for a gated model. Accept its terms at "
            f"https://huggingface.co/{repository}, and then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no revision {revision!r}. Give one of its branches, tags or commits after the @."
    if isinstance(error, errors.HFValidationError) or status in (401, 404):
        return (
            f"{repository}{'@' * bool(revision)}{revision} is neither a folder nor a model on the Hugging Face hub. "
            "Check the name. For a private model, run `hf auth login` or set HF_TOKEN."
        )
    return (
        f"Could not fetch {repository} from the Hugging Face hub ({type(error).__name__}). Check the network, "
        f"the disk's free space and HF_HUB_OFFLINE. Or run `hf download {repository} --local-dir FOLDER` on another "
        "machine, and give a copy of that folder in place of the name."
    )
