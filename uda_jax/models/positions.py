"""How a vision transformer knows where a patch lies: by learned embeddings, or by rotating queries and keys."""

import jax
import jax.numpy as jnp
import numpy as np


def resized_positions(maps: jax.Array, grid: int, *, antialias: bool) -> jax.Array:
    """Resizes embeddings `[1, side, side, width]` to the side `grid`, exactly as PyTorch's bicubic resizing does."""
    if maps.shape[1] == grid:
        return maps
    resizing = (_antialiased if antialias else _plain)(maps.shape[1], grid).astype(np.float32)
    return jnp.einsum("yi,bijc,xj->byxc", resizing, maps, resizing)


def rotated(tokens: jax.Array, *, heads: int, prefix: int, grid: int, base: float) -> jax.Array:
    """DINOv3's rotary positions (Siméoni et al., 2025). The `prefix` tokens before the patches are not rotated.

    In each head, channel `i` is paired with channel `i + depth / 2`. Half of the pairs turn with the patch's row, and
    half with its column, both of which run from -1 to 1.
    """
    batch, count, width = tokens.shape
    centres = 2 * (np.indices((grid, grid)).reshape(2, -1).T + 0.5) / grid - 1
    frequencies = 2 * np.pi * base ** -np.linspace(0, 1, width // heads // 4, endpoint=False)
    angles = np.pad((centres[:, :, None] * frequencies).reshape(grid**2, -1), ((prefix, 0), (0, 0)))[:count]
    cos, sin = (function(angles).astype(np.float32)[None, :, None] for function in (np.cos, np.sin))
    first, second = jnp.split(tokens.reshape(batch, count, heads, -1), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).reshape(tokens.shape)


def _plain(old: int, new: int) -> np.ndarray:
    """Returns `[new, old]`. Unlike `jax.image`, this has a kernel with a = -0.75 and repeats the edges."""
    places = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(places).astype(int) + np.arange(-1, 3)
    return np.einsum("nt,nto->no", _cubic(taps - places, -0.75), np.eye(old)[taps.clip(0, old - 1)])


def _antialiased(old: int, new: int) -> np.ndarray:
    places = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    weights = _cubic((np.arange(old) - places) / max(old / new, 1), -0.5)
    return weights / weights.sum(axis=1, keepdims=True)


def _cubic(offsets: np.ndarray, a: float) -> np.ndarray:
    """The kernel of Keys (1981)."""
    gaps = np.abs(offsets).clip(max=2)
    return np.where(gaps <= 1, np.polyval([a + 2, -a - 3, 0, 1], gaps), a * np.polyval([1, -5, 8, -4], gaps))
