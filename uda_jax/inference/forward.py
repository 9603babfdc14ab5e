"""The forward pass of a stored model, from pixels to calibrated probabilities."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from uda_jax import migrations
from uda_jax.analysis import activation_maps
from uda_jax.data.augment import evaluation_view
from uda_jax.data.settings import DataSettings
from uda_jax.errors import InputError
from uda_jax.feature_space.head import Head
from uda_jax.inference.model_file import HEAD, StoredModel
from uda_jax.methods.base import STATE, Outputs, Sizes
from uda_jax.methods.network import Network
from uda_jax.methods.registry import METHODS, section_of
from uda_jax.models.architectures import BACKBONES
from uda_jax.models.backbones import ModelSettings, architecture_of, build_backbone, is_repository
from uda_jax.models.layers import NO_ATTENTION, Backbone, Variables
from uda_jax.training.row_mapping import ROWS_PER_DEVICE, for_inference, map_on_cores


class Forward:
    """The forward pass of a stored model, as pure functions of `weights` and pixels `[images, side, side, 3]`.

    It always includes the backbone, even if the run kept the backbone frozen and trained on its features. With
    `runs_here`, the backbone may use operations that suit only this machine's CPU.
    """

    def __init__(self, stored: StoredModel, precision: str | None = None, *, runs_here: bool = False) -> None:
        backbones = stored.config["model.backbone"].split("+")
        for kind, name, is_known in (
            ("classifier is your own method", stored.classifier, stored.classifier in METHODS),
            *(("backbone is your own", name, name in BACKBONES or is_repository(name)) for name in backbones),
        ):
            if not is_known:
                raise InputError(
                    f"The run's {kind}, {name}. Pass the --config file that defines it. "
                    "In Python, import the module that defines it first."
                )
        self.stored, self.data = stored, stored.section(DataSettings, "data")
        self._precision = precision or stored.config["train.precision"]
        model = stored.section(ModelSettings, "model")
        self._on_cores = runs_here and jax.default_backend() == "cpu" and architecture_of(model).runs_by_core
        self._backbone = build_backbone(model, dtype=self._precision, on_one_cpu=self._on_cores)
        classifier: tuple[str, object] = (
            stored.classifier,
            stored.section(METHODS[stored.classifier].Settings, section_of(stored.classifier)),
        )
        sizes = Sizes(len(stored.classes), stored.num_targets, model.bottleneck, model.discriminator)
        self._is_frozen = model.freeze_backbone
        self._network = Network(None if self._is_frozen else self._backbone, (classifier,), sizes)

    @property
    def weights(self) -> Variables:
        """All of the model's Flax variables. A frozen backbone's are merged in under `backbone`, and so is the head."""
        frozen, head = self.stored.frozen_backbone, self.stored.head
        trained = self.stored.variables | ({HEAD: head.as_arrays()} if head else {})
        return trained | {name: trained.get(name, {}) | {"backbone": held} for name, held in frozen.items()}

    def on_batches(self, function: Callable[..., Any]) -> Callable[[np.ndarray], Any]:
        """Compiles `function(weights, rows)`, and returns it as a function of the rows alone, with NumPy outputs."""
        weights, program = self.weights, jax.jit(function)
        if self._on_cores:
            backbone = for_inference(weights["params"]["backbone"], self._precision)
            weights = weights | {"params": weights["params"] | {"backbone": backbone}}
            return functools.partial(map_on_cores, program, jax.device_put(weights))
        weights = jax.device_put(weights)

        def on_padded(rows: np.ndarray) -> Any:
            # Every new batch size is compiled again, so a batch is padded to a power of two.
            # Features are cheap, and at one size a row is rounded alike whether or not it comes alone.
            size = max(1 << (len(rows) - 1).bit_length(), ROWS_PER_DEVICE if rows.ndim == 2 else 1)
            outputs = program(weights, rows.take(range(size), axis=0, mode="clip"))
            return jax.tree.map(lambda padded: np.array(padded)[: len(rows)], outputs)

        return on_padded

    def __call__(self, weights: Variables, pixels: jax.Array, *, for_drift: bool = False) -> dict[str, jax.Array]:
        """With `for_drift`, a head with a summary of its target also gives each image's `coordinates` in that."""
        outputs, for_head = self._outputs(weights, evaluation_view(pixels, self.data))
        if HEAD not in weights:
            return {"probabilities": jax.nn.softmax(outputs.logits), "features": outputs.features}
        with jax.default_matmul_precision("highest"):
            head = migrations.head(jax.tree.map(jnp.asarray, weights[HEAD]))
            found = {"probabilities": head.probabilities(for_head, outputs.logits), "features": outputs.features}
            return found | (head.for_drift(for_head) if for_drift and isinstance(head, Head) else {})

    def logits(self, weights: Variables, inputs: jax.Array) -> jax.Array:
        return self._outputs(weights, evaluation_view(inputs, self.data))[0].logits

    def explained(self, weights: Variables, views: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the uncalibrated probabilities, and each image's activation map for its predicted class.

        `views` are normalised images. The maps are those of `analysis.activation_maps`, at the backbone's last layer.
        """

        def logits_and_maps(replacement: jax.Array | None) -> tuple[jax.Array, jax.Array]:
            """With a `replacement`, the network goes on from those feature maps in place of its own."""
            seen = []

            def with_replaced_maps(call: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
                is_whole = isinstance(context.module, Backbone) and not isinstance(context.module.parent, Backbone)
                if not (is_whole and context.method_name == "__call__"):
                    return call(*arguments, **options)
                if replacement is not None:
                    own = options.get("attention", NO_ATTENTION)
                    replace = own._replace(
                        before_pooling=lambda maps: own.before_pooling(replacement.astype(maps.dtype))
                    )
                    options = options | {"attention": replace}
                seen.append(call(*arguments, **options))
                return seen[0]

            with nn.intercept_methods(with_replaced_maps):
                return self._outputs(weights, views)[0].logits, seen[0].maps

        # Both passes have the same layers below the maps, which the compiler computes only once.
        logits, maps = logits_and_maps(None)
        return jax.nn.softmax(logits), activation_maps(lambda maps: logits_and_maps(maps)[0], maps)

    def _outputs(self, weights: Variables, inputs: jax.Array) -> tuple[Outputs, jax.Array]:
        """Also returns the features that the head takes."""
        with jax.default_matmul_precision("highest" if self._precision == "float32" else "default"):
            if self._is_frozen:
                frozen = {name: weights[name]["backbone"] for name in self.stored.frozen_backbone}
                encoding: Any = self._backbone.apply(frozen, inputs, train=False)
                inputs = encoding.pooled
            if self.stored.is_closed_form:
                with jax.default_matmul_precision("highest"):
                    head = Head.from_arrays(jax.tree.map(jnp.asarray, weights[HEAD]))
                    return Outputs(head.rows(inputs), head.logits(inputs)), inputs
            # An export lacks the state that only training reads.
            outputs: Any = self._network.apply(weights, inputs, mutable=STATE)[0]
        return outputs, inputs if self._is_frozen else outputs.features
