"""Images with more than 8 bits in a channel. Their files do not say which values mean black and white."""

import math
import re

import numpy as np

from uda_jax.errors import InputError

KEY = "data.intensity_range"
Range = tuple[float, float] | None

_DARK = 0.25  # Images that stay below this share of their type's range use only some of its bits.


def parse_range(text: str) -> Range:
    if not text.strip():
        return None
    try:
        low, high = map(float, re.split(r"\s*[,;\s]\s*", text.strip("()[] ")))
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(f"{KEY} is {text!r}. Give the values for black and white, the lower first, such as 0,4095.")
    return low, high


def in_eight_bits(values: np.ndarray, shown: Range) -> np.ndarray:
    """Without `shown`, integers have 16 bits, and floating-point values go from 0 to 1. NaN becomes black."""
    if not shown and not _fits(*_extremes(values), values.dtype):
        raise ValueError(f"its values are not all between 0 and {_white(values.dtype)}, and {KEY} is not set")
    if not shown and values.dtype.kind != "f":
        return (values >> 8).astype(np.uint8)
    low, high = shown or (0, 1)
    scaled = (values.astype(np.promote_types(values.dtype, np.float32)) - low) / (high - low)
    return np.rint(np.nan_to_num(scaled).clip(0, 1) * 255).astype(np.uint8)


def require_usual_range(name: str, extremes: list[tuple[float, float, np.dtype]]) -> None:
    """Raises an error if the usual range would clip some images, or turn them all dark. See `extremes_of`."""
    for dtype in {dtype for _, _, dtype in extremes}:
        low, high = (
            min(low for low, _, kind in extremes if kind == dtype),
            max(high for _, high, kind in extremes if kind == dtype),
        )
        if not _fits(low, high, dtype) or 0 < high < _DARK * _white(dtype):
            top = 2 ** math.ceil(math.log2(high + 1)) - 1 if dtype.kind != "f" and low >= 0 else high
            raise InputError(
                f"{name} holds {dtype.name} images with values from {low:g} to {high:g}, which would be misread on "
                f"the usual scale from 0 to {_white(dtype)}. Set {KEY} to the values that mean black and white, "
                f"such as {min(low, 0):.9g},{top:.9g}."
            )


def extremes_of(values: np.ndarray) -> tuple[float, float, np.dtype]:
    return *_extremes(values), values.dtype


def _extremes(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def _fits(low: float, high: float, dtype: np.dtype) -> bool:
    return 0 <= low <= high <= _white(dtype)


def _white(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "f" else 2**16 - 1
