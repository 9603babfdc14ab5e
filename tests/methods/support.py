"""One step of a host on a few rows of features, outside a run."""

import jax
import jax.numpy as jnp
import numpy as np

from uda_jax.methods._interface import Batch
from uda_jax.training import _config
from uda_jax.training._feed import TrainingData
from uda_jax.training._sharding import Layout
from uda_jax.training._step import make_step
from uda_jax.training._trainer import Trainer

LABELS = np.arange(24, dtype=np.int32) % 3


class Bench:
    """24 rows a domain in 3 classes, as one batch. With no bottleneck, the features are these rows themselves."""

    def __init__(self, method, at_step=50, **changes):
        given = {"method": method, "model.freeze_backbone": True, "model.bottleneck": 0, "model.discriminator": 8}
        given |= {"train.steps": 100, "train.batch_size": 24, "train.weight_decay": 0.0}
        given |= {key.replace("__", "."): value for key, value in changes.items()}
        self.settings = _config.to_settings(_config.resolve(given, {}))
        noise = np.random.default_rng(0).normal(size=(2, 24, 5)) * [[[0.5]], [[1.0]]]
        self.source, self.target = (2 * np.eye(5)[LABELS] + noise + [[[0]], [[0.3]]]).astype(np.float32)
        layout = Layout(jax.devices()[:1])
        self.trainer = Trainer(
            self.settings, TrainingData(*layout.replicate((self.source, LABELS, self.target))), 3, layout
        )
        self.stage = self.trainer.stages[-1]
        self.state = self.trainer.initial_state({}).replace(step=jnp.int32(at_step))
        self._step = jax.jit(make_step(self.stage, self.settings, layout))

    def begin_round(self, number=0):
        self.state = self.trainer.round_starter(self.stage)(self.state, number)
        return self.kept

    def step(self, rows=slice(None)):
        """Takes a step on `rows` of each domain, and returns its metrics without the method's name."""
        index = np.arange(24)[rows]
        self.state, metrics = self._step(
            self.state, Batch(self.source[rows], self.target[rows], index, LABELS[rows], index)
        )
        return {name.split("/")[-1]: float(value) for name, value in metrics.items()}

    @property
    def kept(self):
        (state,) = jax.device_get(self.state.method_state).values()
        return state

    @property
    def params(self):
        (params,) = jax.device_get(self.state.params).values()
        return params


def class_means(features, labels):
    return np.stack([features[labels == label].mean(axis=0) for label in range(3)])
