"""A summary of a model's target. It shows whether new images, or a single one, are of another kind."""

from typing import NamedTuple, TypedDict

import numpy as np
from scipy import stats

from uda_jax.feature_space.arrays import Array, mean_row, namespace

FALSE_ALARMS = 0.01  # Drift is detected at a lower p-value.

_FEWEST_IMAGES, _MOST_IMAGES = 8, 2000
_MOST_AXES, _MOST_TESTED = 64, 8
_LEAST_FAMILIAR = 0.02  # It is above 0, so that the order of the classes stays.


class Drift(TypedDict):
    detected: bool
    p_value: float


class TargetSummary(NamedTuple):
    """Half of the target gives principal axes. The other half shows where images lie that the axes have not seen.

    An image's coordinates are its positions along the first few axes, and last the logarithm of its distance from the
    space of all the axes.
    """

    centre: Array  # [1, width]
    axes: Array  # [width, axes]
    count: Array  # A scalar, the number of images in the second half.
    mean: Array  # [1, coordinates], of that half.
    scatter: Array  # [coordinates, coordinates], its sums of squares and products about the mean.
    limits: Array  # [3]: the last coordinate at which familiarity begins to fall, its slope, and its least value.

    def coordinates(self, rows: Array) -> Array:
        positions, distance = _placed(rows, self.centre, self.axes)
        return namespace(positions).concat([positions[:, : self.mean.shape[1] - 1], distance], axis=1)

    def familiarity(self, rows: Array) -> Array:
        """`[rows, 1]`. It is 1 for nearly all images like the target's, and nearly 0 for one far from them all."""
        distance = _placed(rows, self.centre, self.axes)[1]
        falling = (1 - self.limits[1] * (distance - self.limits[0])).clip(max=1)
        return namespace(falling).maximum(falling, self.limits[2])

    def drift(self, coordinates: np.ndarray) -> Drift:
        """Combines two tests of two samples by Bonferroni's rule.

        Hotelling's T² tests whether the new images lie elsewhere along the axes. Student's t tests whether they lie
        farther from them. That test is one-sided, because the images that gave the axes lie nearer.
        """
        new, count = coordinates.astype(float), float(self.count)
        scatter = self.scatter + (new - mean_row(new)).T @ (new - mean_row(new)) + 1e-6 * np.eye(new.shape[1])
        change = (mean_row(new) - self.mean)[0] * np.sqrt(count * len(new) / (count + len(new)))
        tested, freedom = new.shape[1] - 1, count + len(new) - 2
        along = change[:-1] @ np.linalg.solve(scatter[:-1, :-1], change[:-1])
        elsewhere = stats.f.sf(along * (freedom - tested + 1) / tested, tested, freedom - tested + 1)
        farther = stats.t.sf(change[-1] * np.sqrt(freedom / scatter[-1, -1]), freedom)
        p_value = float(min(2 * elsewhere, 2 * farther, 1))
        return {"detected": p_value < FALSE_ALARMS, "p_value": p_value}


def summarise(rows: np.ndarray) -> TargetSummary | None:
    """Returns None for a handful of rows. There are far fewer axes than rows, so that they show no single image."""
    # The halves do not depend on the order of the rows, and share no copies of a row.
    random = np.random.default_rng(0)
    distinct = np.unique((rows * random.standard_normal(rows.shape[1])).sum(axis=1), return_index=True)[1]
    if len(distinct) < _FEWEST_IMAGES:
        return None
    first, second = np.array_split(rows[random.permutation(distinct)[:_MOST_IMAGES]], 2)
    centre = mean_row(first)
    centred, rank = first - centre, max(min(_MOST_AXES, len(first) // 4, rows.shape[1] // 2), 1)
    mixtures = np.linalg.eigh(centred @ centred.T)[1][:, ::-1][:, :rank]
    axes = np.linalg.qr(centred.T @ mixtures)[0]
    positions, distance = _placed(second, centre, axes)
    placed = np.concat([positions[:, : np.clip(len(second) // 8, 1, _MOST_TESTED)], distance], axis=1)
    high, highest = np.quantile(distance, [0.9, 0.98])
    spread = distance.std() + 1e-2
    # A small sample has not seen how far the target's own images can lie.
    limits = [highest + 5 * spread / len(second), 1 / max(highest - high, spread / 4), _LEAST_FAMILIAR]
    deviations = placed - mean_row(placed)
    return TargetSummary(centre, axes, len(second), mean_row(placed), deviations.T @ deviations, np.array(limits))


def _placed(rows: Array, centre: Array, axes: Array) -> tuple[Array, Array]:
    positions = (rows - centre) @ axes
    rest = rows - centre - positions @ axes.T
    return positions, namespace(rest).log((rest * rest).sum(axis=1, keepdims=True) + 1e-6) / 2
