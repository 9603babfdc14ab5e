"""Adapts a Linen model that labels every token of padded sequences, with PFAN's state in a `TrainState`.

    python docs/examples/sequences.py [steps]

The data is synthetic: noisy signals that switch between three levels. The target's sensor has an offset.
"""

import sys

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training import train_state

from uda_jax import losses

CLASSES, WIDTH = 3, 16


def draw(random: np.random.Generator, count: int, length: int, offset: float) -> tuple[np.ndarray, ...]:
    """Returns signals `[count, length, 3]`, their labels, and a mask that is false after the end of each sequence."""
    labels = random.integers(CLASSES, size=(count, length // 8)).repeat(8, axis=1)
    mask = np.arange(length) < random.integers(length // 2, length + 1, size=(count, 1))
    signals = np.eye(CLASSES)[labels] + 0.3 * random.normal(size=(count, length, CLASSES)) + [offset, 0, 0]
    return signals * mask[..., None], labels, mask


class TrainState(train_state.TrainState):
    pfan: losses.PfanState


encoder = nn.Sequential([nn.Conv(WIDTH, (5,)), nn.relu, nn.Conv(WIDTH, (5,)), nn.relu])
head, discriminator = nn.Dense(CLASSES), nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(1)])


@jax.jit
def train_step(state: TrainState, batch: dict, masks: dict, progress: float) -> TrainState:
    def loss_fn(params: dict) -> tuple[jax.Array, tuple]:
        source, target = (encoder.bind(params["encoder"])(batch[name]) for name in ("source", "target"))
        logits, scores = head.bind(params["head"])(source), discriminator.bind(params["discriminator"])
        return losses.pfan_loss(state.pfan, scores, logits, source, batch["labels"], target, progress, **masks)

    gradients, (pfan, _) = jax.grad(loss_fn, has_aux=True)(state.params)
    return state.apply_gradients(grads=gradients, pfan=pfan)


@jax.jit
def begin_round(state: TrainState, batch: dict, masks: dict) -> TrainState:
    source, target = (encoder.bind(state.params["encoder"])(batch[name]) for name in ("source", "target"))
    return state.replace(pfan=losses.pfan_round(state.pfan, source, batch["labels"], target, **masks)[0])


def main(steps: int = 600) -> None:
    random, keys = np.random.default_rng(0), jax.random.split(jax.random.key(0), 3)
    signals, true, real = draw(random, 200, 48, offset=1.0)  # These labels only score the model.
    features, of_encoder = encoder.init_with_output(keys[0], signals)
    params = {"head": head.init(keys[1], features), "discriminator": discriminator.init(keys[2], features)}
    pfan = losses.pfan_state(CLASSES, WIDTH)
    state = TrainState.create(apply_fn=None, params=params | {"encoder": of_encoder}, tx=optax.adam(3e-3), pfan=pfan)
    round_starts = np.linspace(0.15 * steps, steps, 20, endpoint=False).astype(int)
    for step in range(steps):
        (source, labels, source_mask), (target, _, target_mask) = draw(random, 16, 32, 0.0), draw(random, 16, 48, 1.0)
        batch = {"source": source, "labels": labels, "target": target}
        masks = {"source_mask": source_mask, "target_mask": target_mask}
        if step in round_starts:
            state = begin_round(state, batch, masks)
        state = train_step(state, batch, masks, step / steps)
        if step in (round_starts[0], steps - 1):
            logits = head.bind(state.params["head"])(encoder.bind(state.params["encoder"])(signals))
            print(f"Step {step + 1}: {np.mean((logits.argmax(axis=-1) == true)[real]):.1%} right on the target")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
