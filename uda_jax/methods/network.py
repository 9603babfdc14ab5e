"""The backbone, the host and the regularisers as one Flax module."""

from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from uda_jax.methods.base import Batch, Classifier, Outputs, Phase, Record, Sizes, Term
from uda_jax.methods.registry import METHODS
from uda_jax.models.layers import Backbone, Encoding


class Network(nn.Module):
    backbone: Backbone | None  # None if it is frozen: the inputs are then its features.
    methods: tuple[tuple[str, Any], ...]  # Each method's name and settings, the host first.
    sizes: Sizes
    gather: Callable[[Any], Any]  # From this device's rows to the global batch.

    def setup(self) -> None:
        for name, settings in self.methods:
            setattr(self, name, METHODS[name](settings, self.sizes))

    def __call__(self, inputs: jax.Array) -> Outputs:
        """Predicts, with batch norm's running statistics, as for target images."""
        is_target = jnp.ones(inputs.shape[0], bool)
        return self._host().predict(
            self._encode(inputs, is_target, train=False)._replace(is_target=is_target), train=False
        )

    def terms(self, phase: Phase, batch: Batch, progress: jax.Array) -> dict[str, Term]:
        """The terms of one phase's loss, named `<method>/<term>`."""
        host_name, *regularisers = (name for name, _ in self.methods)
        regularisers = regularisers if phase.regularised else []
        used = [phase.uses_source or bool(regularisers), phase.uses_target or bool(regularisers)]
        record = self._record(batch, progress, np.flatnonzero(used).tolist())
        by_method = {host_name: phase.loss(self._host(), record)}
        by_method |= {name: getattr(self, name)(record) for name in regularisers}
        return {f"{method}/{name}": term for method, terms in by_method.items() for name, term in terms.items()}

    def on_host(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self._host(), *arguments)

    def _record(self, batch: Batch, progress: jax.Array, domains: list[int]) -> Record:
        """`domains` has 0 for the source and 1 for the target."""

        def is_target(rows: jax.Array) -> jax.Array:
            return jnp.tile(jnp.array(domains, bool), len(rows))

        def rows_of(domain: int) -> Outputs:
            own = slice(domains.index(domain), None, len(domains)) if domain in domains else slice(0)
            return jax.tree.map(lambda rows: rows[own], outputs)

        def encode_source(variables: dict[str, Any]) -> Encoding:
            if self.backbone is None:
                return self.gather(Encoding(batch.source, None))
            return self.gather(self.backbone.apply(variables, batch.source, train=False))

        # Both domains take one pass, so that batch norm sees both. They are interleaved, because joining them end to
        # end would move images between devices.
        inputs = jax.lax.collapse(jnp.stack([(batch.source, batch.target)[each] for each in domains], axis=1), 0, 2)
        encoding = self.gather(self._encode(inputs, is_target(batch.source), train=True))
        host = self._host()
        outputs = host.predict(encoding._replace(is_target=is_target(batch.source_labels)), train=True)
        return Record(
            source=rows_of(0),
            target=rows_of(1),
            source_labels=batch.source_labels,
            target_index=batch.target_index,
            head=host.head,
            target_head=host.target_head,
            progress=progress,
            backbone=backbone_variables(self.variables),
            encode_source=encode_source,
        )

    def _encode(self, inputs: jax.Array, is_target: jax.Array, *, train: bool) -> Encoding:
        if self.backbone is None:
            return Encoding(inputs, None)
        return self._host().encode(self.backbone, inputs, is_target, train=train)

    def _host(self) -> Classifier:
        return getattr(self, self.methods[0][0])


def backbone_variables(variables: Mapping[str, Any]) -> dict[str, Any]:
    return {name: held["backbone"] for name, held in variables.items() if "backbone" in held}
