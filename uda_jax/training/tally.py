"""Metrics that add up on the device between two lines of the log."""

from collections.abc import Iterable
from typing import Any

import clu.metrics
import flax.struct
import jax
import jax.numpy as jnp

_NEVER = 2**31 - 1


@flax.struct.dataclass
class _FirstNonFinite(clu.metrics.Metric):
    """The first step at which a value was NaN or infinite."""

    step: jax.Array

    @classmethod
    def empty(cls) -> "_FirstNonFinite":
        return cls(jnp.array(_NEVER, jnp.int32))

    @classmethod
    def from_model_output(cls, value: jax.Array, step: jax.Array, **_: Any) -> "_FirstNonFinite":
        return cls(jnp.where(jnp.isfinite(value), _NEVER, step))

    def merge(self, other: "_FirstNonFinite") -> "_FirstNonFinite":
        return type(self)(jnp.minimum(self.step, other.step))

    def compute(self) -> jax.Array:
        return self.step


class Tally(flax.struct.PyTreeNode):
    averages: dict[str, clu.metrics.Average]
    failures: dict[str, _FirstNonFinite]

    @classmethod
    def empty(cls, names: Iterable[str]) -> "Tally":
        averages = {name: clu.metrics.Average.empty() for name in names}
        return cls(averages, {name: _FirstNonFinite.empty() for name in averages})

    @classmethod
    def of_step(cls, metrics: dict[str, jax.Array], step: jax.Array) -> "Tally":
        return cls(
            {name: clu.metrics.Average.from_model_output(value) for name, value in metrics.items()},
            {name: _FirstNonFinite.from_model_output(value, step) for name, value in metrics.items()},
        )

    def means(self) -> dict[str, float]:
        return {name: float(average.compute()) for name, average in self.averages.items()}

    def first_failure(self) -> tuple[int, list[str]] | None:
        """The first step with a non-finite value, and the terms at fault there."""
        steps = {name: int(failure.compute()) for name, failure in self.failures.items()}
        first = min(steps.values())
        if first == _NEVER:
            return None
        return first, [name for name, step in steps.items() if step == first and name != "loss"] or ["loss"]


@jax.jit
def merge(earlier: Tally | None, later: Tally) -> Tally:
    if earlier is None:
        return later
    return jax.tree.map(lambda a, b: a.merge(b), earlier, later, is_leaf=lambda x: isinstance(x, clu.metrics.Metric))
