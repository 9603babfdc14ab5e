"""Use `register` to add a backbone of your own. docs/backbones.md has an example."""

from uda_jax.models.own import register

__all__ = ["register"]
