"""Self-training in the style of FixMatch (Sohn et al., NeurIPS 2020), with labels from a mean teacher.

The teacher is an exponential moving average of the network (Tarvainen and Valpola, NeurIPS 2017). This file uses public
names alone, so you can copy it as the start of a method of your own.
"""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.typing import VariableDict

from uda_jax import InputError
from uda_jax.methods import Record, Regulariser, Term, View


@dataclasses.dataclass(frozen=True)
class FixMatchSettings:
    weight: float = 1.0
    threshold: float = 0.95  # The teacher labels an image only if it is at least this confident.
    decay: float = 0.99  # The share of the teacher that each step keeps.
    strength: float = 1.0  # How much the strong view is changed. 0 leaves it as the weak view is.

    def __post_init__(self) -> None:
        for name, highest in {"weight": 1000, "threshold": 1, "decay": 1, "strength": 1}.items():
            if not 0 <= getattr(self, name) <= highest:
                raise InputError(f"fixmatch.{name} is {getattr(self, name)}. Set it to a number from 0 to {highest}.")


class FixMatch(Regulariser):
    """The teacher labels the usual view of each target image, and the network learns that label on a strong view."""

    Settings = FixMatchSettings
    uses_source = False

    @classmethod
    def views(cls, settings: FixMatchSettings) -> dict[str, View]:
        return {"strong": View(functools.partial(strongly_augmented, strength=settings.strength))}

    @nn.compact
    def __call__(self, record: Record) -> dict[str, Term]:
        probabilities = jax.nn.softmax(record.predict(self._updated_teacher(record), "target").logits)
        confident = probabilities.max(axis=1) >= self.settings.threshold
        logits = record.views["strong"].logits
        errors = optax.softmax_cross_entropy_with_integer_labels(logits, probabilities.argmax(axis=1))
        return {
            "consistency": Term(jnp.mean(confident * errors), self.settings.weight),  # FixMatch's Eq. 4.
            "confident_share": Term(jnp.mean(confident), weight=0.0),  # This is only logged.
        }

    def _updated_teacher(self, record: Record) -> dict[str, VariableDict]:
        student = record.variables()
        teacher = self.variable("state", "teacher", lambda: student)
        updates = self.variable("state", "updates", lambda: jnp.zeros((), jnp.int32))
        if not self.is_initializing():
            # The decay starts at 0, so the teacher begins as a copy of the weights that training starts from.
            decay = jnp.minimum(self.settings.decay, updates.value / (updates.value + 9))
            teacher.value = optax.incremental_update(student, teacher.value, 1 - decay)
            updates.value += 1
        return teacher.value


def strongly_augmented(key: jax.Array, example: jax.Array, *, strength: float) -> jax.Array:
    """Changes an image's colours and contrast, and covers a square of it. A row of features gets dropout instead."""
    if example.ndim == 1:
        kept = 1 - strength / 2
        return example * jax.random.bernoulli(key, kept, example.shape) / kept
    colour_key, factor_key, place_key = jax.random.split(key, 3)
    image = example * (1 + 0.5 * strength * jax.random.uniform(colour_key, (1, 1, 3), minval=-1))
    saturation, contrast = 1 + 0.8 * strength * jax.random.uniform(factor_key, (2,), minval=-1)
    grey = image.mean(axis=-1, keepdims=True)
    image = grey + saturation * (image - grey)
    image = image.mean() + contrast * (image - image.mean())
    rows, columns = jnp.abs(jnp.linspace(0, 1, len(image))[None] - jax.random.uniform(place_key, (2, 1))) < strength / 5
    return jnp.where(rows[:, None, None] & columns[None, :, None], 0.5, image.clip(0, 1))
