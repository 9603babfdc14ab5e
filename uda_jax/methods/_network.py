"""The backbone, the host and the regularisers as one Flax module."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from uda_jax.methods._interface import Batch, Host, Outputs, Phase, Record, Sizes, Term
from uda_jax.methods._registry import METHODS
from uda_jax.models._layers import Backbone, Encoding


class Network(nn.Module):
    backbone: Backbone | None  # None if it is frozen: the inputs are then its features.
    methods: tuple[tuple[str, Any], ...]  # Each method's name and settings, the host first.
    sizes: Sizes
    gather: Callable[[Any], Any]  # From this device's rows to the global batch.

    def setup(self) -> None:
        for name, settings in self.methods:
            setattr(self, name, METHODS[name](settings, self.sizes))

    def __call__(self, inputs: jax.Array) -> Outputs:
        """Predicts, with batch norm's running statistics."""
        return self._host().predict(self._encode(inputs, train=False), train=False)

    def terms(self, phase: Phase, batch: Batch, progress: jax.Array) -> dict[str, Term]:
        """The terms of one phase's loss, named `<method>/<term>`."""
        host_name, *regularisers = (name for name, _ in self.methods)
        regularisers = regularisers if phase.regularised else []
        record = self._record(batch, progress, uses_target=phase.uses_target or bool(regularisers))
        by_method = {host_name: phase.loss(self._host(), record)}
        by_method |= {name: getattr(self, name)(record) for name in regularisers}
        return {f"{method}/{name}": term for method, terms in by_method.items() for name, term in terms.items()}

    def on_host(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self._host(), *arguments)

    def _record(self, batch: Batch, progress: jax.Array, *, uses_target: bool) -> Record:
        # Both domains take one pass, so that batch norm sees both. They are interleaved, because joining them end to
        # end would move images between devices.
        domains = jnp.stack([batch.source, batch.target] if uses_target else [batch.source], axis=1)
        encoding = self.gather(self._encode(jax.lax.collapse(domains, 0, 2), train=True))
        outputs = self._host().predict(encoding, train=True)
        source_rows, target_rows = (slice(0, None, 2), slice(1, None, 2)) if uses_target else (slice(None), slice(0))
        return Record(
            source=jax.tree.map(lambda rows: rows[source_rows], outputs),
            target=jax.tree.map(lambda rows: rows[target_rows], outputs),
            source_labels=batch.source_labels,
            target_index=batch.target_index,
            head=self._host().head,
            progress=progress,
        )

    def _encode(self, inputs: jax.Array, *, train: bool) -> Encoding:
        return Encoding(inputs, None) if self.backbone is None else self.backbone(inputs, train=train)

    def _host(self) -> Host:
        return getattr(self, self.methods[0][0])
