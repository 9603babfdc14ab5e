"""Makes an image square, in each of the ways that `data.resize` names."""

from typing import NamedTuple

from PIL import Image, ImageOps

MODES = ("squash", "crop", "pad", "shorter_side", "torchvision")
INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_LONGEST = 32  # An image that is more than this many times as long as it is wide is not resized as a whole.


class Resizing(NamedTuple):
    side: int
    mode: str = "squash"
    interpolation: str = "bilinear"
    margin: int = 0  # Evaluation leaves out so many pixels along each axis, half at either end.


def squared(image: Image.Image, resizing: Resizing) -> Image.Image:
    side, mode, interpolation, margin = resizing
    resample = Image.Resampling[interpolation.upper()]
    if mode == "squash":
        return image.resize((side, side), resample)
    if mode == "pad":
        width, height = (max(1, round(length * side / max(image.size))) for length in image.size)
        square = Image.new("RGB", (side, side))
        square.paste(image.resize((width, height), resample), ((side - width) // 2, (side - height) // 2))
        return square
    if mode == "crop" or max(image.size) > _LONGEST * min(image.size):
        return ImageOps.fit(image, (side, side), resample)
    # To get the very pixels that transformers and torchvision get, this rounds as each of them does.
    width, height = (int(side * length / min(image.size)) for length in image.size)
    rounded = round if mode == "torchvision" else int
    left, top = (rounded((length - side + margin) / 2) - margin // 2 for length in (width, height))
    return image.resize((width, height), resample).crop((left, top, left + side, top + side))
