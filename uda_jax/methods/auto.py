"""`auto` labels the target with the fitted rule of `uda_jax.feature_space`.

Alone on a frozen backbone, it trains nothing: the run takes that package's head as its model. Otherwise it trains as
Consensus does, and labels the target with the same rule in each round.
"""

import jax
import jax.numpy as jnp

from uda_jax.feature_space.adaptation import label_target
from uda_jax.feature_space.features import Features
from uda_jax.methods.consensus import TARGET_WEIGHT, Consensus


class Auto(Consensus):
    section = "consensus"
    has_closed_form = True

    def labelled(self, features: Features) -> tuple[jax.Array, dict[str, jax.Array]]:
        # The rule estimates the class shares itself, and would follow a mere guess of them too closely.
        guess, names = label_target(features if self.sizes.prior_is_given else features._replace(prior=None))
        return guess, {TARGET_WEIGHT: jnp.ones(()), "names_weight": names.weight if names else jnp.zeros(())}
