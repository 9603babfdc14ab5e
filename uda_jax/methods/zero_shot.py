"""Zero-shot classification (Radford et al., ICML 2021): an image gets the class whose text it is most similar to.

Nothing is trained. It is the baseline for a backbone with a text tower, because it needs no image of either domain.
"""

import jax
import jax.numpy as jnp

from uda_jax.losses.rows import directions
from uda_jax.methods.base import STATE, Classifier, NoSettings, Outputs, Phase, Stage
from uda_jax.methods.recipe import Recipe
from uda_jax.models.layers import Encoding


class ZeroShot(Classifier):
    needs = frozenset({"texts"})
    provides = frozenset()  # A regulariser would have nothing to train.
    recipe = Recipe(steps=1)

    @classmethod
    def stages(cls, settings: NoSettings, recipe: Recipe) -> tuple[Stage, ...]:
        return (Stage((Phase(cls.loss, optimisers=(), uses_target=False),)),)

    def predict(self, encoding: Encoding, *, train: bool) -> Outputs:
        features, given = directions(encoding.pooled), self.sizes.class_texts
        # The embeddings are a variable so that the stored model has them, and predicts without the text tower.
        if self.is_initializing():
            shape = self.sizes.num_classes, features.shape[1]
            self.put_variable(STATE, "texts", jnp.asarray(given.embeddings) if given else jnp.zeros(shape))
        return Outputs(features, self.head(features), encoding.maps)

    def head(self, features: jax.Array) -> jax.Array:
        return features @ self.get_variable(STATE, "texts").T
