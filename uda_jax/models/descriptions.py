"""What a repository says of its network, in our own words. A run stores this, so that its model needs no repository."""

from typing import Any, Literal, NotRequired, TypedDict

from PIL import Image

Fields = dict[str, Any]  # Those of a Flax module, with those of its `BlockForm` under "form".


class Preprocessing(TypedDict):
    """The defaults of these `data.` keys."""

    image_size: int
    resize: str
    crop_fraction: float
    interpolation: str


class Description(TypedDict):
    family: Literal["transformer", "convnext", "resnet", "onnx"]
    network: Fields
    preprocessing: Preprocessing
    texts: NotRequired[Fields]


class UnsupportedError(Exception):
    """Its message names the architecture, or the part of it, that no backbone here can be."""


def preprocessing(side: int, resized_to: int, resize: str, interpolation: str) -> Preprocessing:
    if resized_to < side or interpolation.upper() not in Image.Resampling.__members__:
        raise UnsupportedError(f"images that are resized to {resized_to} ({interpolation}) and cropped to {side}")
    return Preprocessing(image_size=side, resize=resize, crop_fraction=side / resized_to, interpolation=interpolation)


def square_side(size: int | list[int]) -> int:
    """Repositories give a size as one number, or as a height and a width."""
    sides = {size} if isinstance(size, int) else set(size)
    if len(sides) > 1:
        raise UnsupportedError(f"images or patches that are not square, but {size}")
    return sides.pop()


def activation(name: str) -> str:
    """Our name for an activation function of transformers or timm."""
    names = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "swish": "silu"}
    if (own := names.get(name, name)) not in ("gelu", "gelu_tanh", "quick_gelu", "silu"):
        raise UnsupportedError(f"the activation {name}")
    return own
