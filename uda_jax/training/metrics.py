"""Metrics that add up on the devices."""

from collections.abc import Iterable

import clu.metrics
import flax.struct
import jax
import jax.numpy as jnp

_NEVER = 2**31 - 1


class Metrics(flax.struct.PyTreeNode):
    """The mean of each value over some steps, and the first of those steps at which it was NaN or infinite."""

    averages: dict[str, clu.metrics.Average]
    first_failures: dict[str, jax.Array]

    @classmethod
    def empty(cls, names: Iterable[str]) -> "Metrics":
        averages = {name: clu.metrics.Average.empty() for name in names}
        return cls(averages, {name: jnp.array(_NEVER, jnp.int32) for name in averages})

    @classmethod
    def of_step(cls, values: dict[str, jax.Array], step: jax.Array) -> "Metrics":
        return cls(
            {name: clu.metrics.Average.from_model_output(value) for name, value in values.items()},
            {name: jnp.where(jnp.isfinite(value), _NEVER, step) for name, value in values.items()},
        )

    def merged_into(self, earlier: "Metrics | None") -> "Metrics":
        return self if earlier is None else _merge(earlier, self)

    def means(self) -> dict[str, float]:
        return {name: float(average.total / average.count) for name, average in jax.device_get(self.averages).items()}

    def first_failure(self) -> tuple[int, list[str]] | None:
        """The first step with a value that is not finite, and the terms that were at fault there."""
        steps = jax.device_get(self.first_failures)
        if (first := int(min(steps.values()))) == _NEVER:
            return None
        return first, [name for name, step in steps.items() if step == first and name != "loss"] or ["loss"]


@jax.jit
def _merge(earlier: Metrics, later: Metrics) -> Metrics:
    averages = {name: average.merge(later.averages[name]) for name, average in earlier.averages.items()}
    return Metrics(averages, jax.tree.map(jnp.minimum, earlier.first_failures, later.first_failures))
