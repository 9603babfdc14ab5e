import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import affine_transform

from uda_jax.data.augment import evaluation_view, random_box, random_warp, resized_crop, training_view, warped
from uda_jax.data.settings import DataSettings

PIXELS = np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)
KEYS = jax.random.split(jax.random.key(0), 4000)


@pytest.mark.parametrize("box", [(0, 0, 32, 32), (3, 9, 12, 20), (10.5, 1.25, 21.5, 9)])
def test_a_resized_crop_equals_pillows(box):
    top, left, height, width = box
    expected = Image.fromarray(PIXELS).resize((28, 28), Image.BILINEAR, box=(left, top, left + width, top + height))
    np.testing.assert_allclose(resized_crop(jnp.asarray(PIXELS), jnp.array(box, float), 28), expected, atol=1.5)


def test_random_boxes_are_distributed_as_by_rejection_sampling():
    top, left, height, width = np.asarray(jax.vmap(random_box, (0, None))(KEYS, 0.08)).T
    assert min(top.min(), left.min()) >= 0
    assert max((top + height).max(), (left + width).max()) <= 1 + 1e-6

    random = np.random.default_rng(0)
    area, ratio = random.uniform(0.08, 1, 50_000), np.exp(random.uniform(np.log(3 / 4), np.log(4 / 3), 50_000))
    fits = (area * ratio <= 1) & (area / ratio <= 1)
    quantiles = [0.01, 0.25, 0.5, 0.75, 0.99]
    np.testing.assert_allclose(np.quantile(height * width, quantiles), np.quantile(area[fits], quantiles), atol=0.02)
    np.testing.assert_allclose(np.quantile(width / height, quantiles), np.quantile(ratio[fits], quantiles), atol=0.02)


def test_the_evaluation_view_is_the_normalised_centre():
    expected = (PIXELS[2:30, 2:30] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(evaluation_view(jnp.asarray(PIXELS), DataSettings(image_size=28)), expected, atol=1e-5)


def test_a_shift_moves_the_image_by_every_offset_within_its_limit_and_repeats_the_edges():
    settings = DataSettings(image_size=32, crop="none", flip=False, shift=2)
    views = jax.vmap(lambda key: training_view(jnp.asarray(PIXELS), key, settings))(KEYS[:200])
    padded = np.pad(evaluation_view(jnp.asarray(PIXELS), settings), [(2, 2), (2, 2), (0, 0)], mode="edge")
    moved = [padded[y : y + 32, x : x + 32] for y in range(5) for x in range(5)]
    matches = np.array([np.isclose(views, image, atol=1e-5).all((1, 2, 3)) for image in moved])
    assert matches.any(axis=0).all()
    assert matches.any(axis=1).all()


@pytest.mark.parametrize(("flip", "share"), [(True, 0.5), (False, 0)])
def test_flipping_mirrors_half_of_the_images_left_to_right(flip, share):
    settings = DataSettings(image_size=28, crop="center", flip=flip)
    views = jax.vmap(lambda key: training_view(jnp.asarray(PIXELS), key, settings))(KEYS[:400])
    plain = evaluation_view(jnp.asarray(PIXELS), settings)
    mirrored, unchanged = (np.isclose(views, image, atol=1e-5).all((1, 2, 3)) for image in (plain[:, ::-1], plain))
    assert np.all(mirrored | unchanged)
    assert mirrored.mean() == pytest.approx(share, abs=0.08)


@pytest.mark.parametrize("as_on_a_tpu", [False, True])
def test_a_warp_equals_scipys_affine_transform(as_on_a_tpu, monkeypatch, full_precision):
    if as_on_a_tpu:
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arguments, tpu, default: tpu(*arguments))
    matrix, shift = map(np.asarray, random_warp(KEYS[0], 2.0))
    offset = 15.5 - matrix @ [15.5, 15.5] + 32 * shift
    planes = [affine_transform(p, matrix, offset, order=1, mode="grid-constant") for p in PIXELS.transpose(2, 0, 1) / 1]
    np.testing.assert_allclose(warped(PIXELS.astype(np.float32), matrix, shift), np.stack(planes, -1), atol=0.01)


@pytest.mark.parametrize("strength", [0, 0.5, 1])
def test_a_warps_zoom_and_move_grow_with_its_strength(strength):
    matrices, shifts = map(np.asarray, jax.vmap(random_warp, (0, None))(KEYS, strength))
    zooms = np.log(np.linalg.det(matrices)) / 2
    np.testing.assert_allclose([zooms.min(), zooms.max()], [-0.45 * strength, 0.45 * strength], atol=0.005)
    np.testing.assert_allclose(np.abs(shifts).max(axis=0), 0.06 * strength, atol=0.001)
