"""One step of a method on a few rows of features, outside a run."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from uda_jax import create_train_state
from uda_jax.methods.base import Batch
from uda_jax.training.data_loader import TrainingData
from uda_jax.training.rounds import begin_round
from uda_jax.training.sharding import Parallelism
from uda_jax.training.step import loss_terms, make_step

LABELS = np.arange(24, dtype=np.int32) % 3


class Bench:
    """24 rows a domain in 3 classes, as one batch. With no bottleneck, the features are these rows themselves."""

    def __init__(self, method, at_step=50, *, images=False, **changes):
        given = {"method": method, "model.freeze_backbone": True, "model.bottleneck": 0, "model.discriminator": 8}
        given |= {"train.steps": 100, "train.batch_size": 24, "train.weight_decay": 0.0}
        if images:
            given |= {"model.freeze_backbone": False, "model.backbone": "small_cnn", "data.image_size": 8}
            given |= {"data.crop": "none"}
        given |= {key.replace("__", "."): value for key, value in changes.items()}
        noise = np.random.default_rng(0).normal(size=(2, 24, 5)) * [[[0.5]], [[1.0]]]
        self.source, self.target = (2 * np.eye(5)[LABELS] + noise + [[[0]], [[0.3]]]).astype(np.float32)
        if images:
            self.source, self.target = np.random.default_rng(0).integers(0, 256, (2, 24, 8, 8, 3), np.uint8)
        state = create_train_state(given, self.source, 3, num_targets=24)
        self.settings, self.stage, self.state = state.settings, state.stages[-1], state.replace(step=jnp.int32(at_step))
        self._step = jax.jit(make_step(self.stage, Parallelism(())))

    def begin_round(self, number=0):
        data = TrainingData(self.source, LABELS, self.target)
        self.state = jax.jit(begin_round, static_argnums=(3, 4))(self.state, data, number, self.stage, Parallelism(()))
        return self.kept

    def step(self, rows=slice(None)):
        """Takes a step on `rows` of each domain, and returns its metrics without the method's name."""
        index = np.arange(24)[rows]
        self.state, metrics = self._step(
            self.state, Batch(self.source[rows], self.target[rows], index, LABELS[rows], index)
        )
        return {name.split("/")[-1]: float(value) for name, value in metrics.items()}

    def terms(self, phase, params):
        """Those of the whole batch, for `params` by path. Dropout is the same in every call."""
        index, scale = np.arange(24), np.float32(255 if self.source.dtype == np.uint8 else 1)
        terms, _ = self.state.apply_fn(
            self.state.variables | {"params": traverse_util.unflatten_dict(params, sep="/")},
            phase,
            Batch(self.source / scale, self.target / scale, index, LABELS, index),
            self.state.step / 100,
            method=loss_terms,
            mutable=True,
            rngs={"dropout": jax.random.key(0)},
        )
        return {name.split("/")[-1]: term for name, term in terms.items()}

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
