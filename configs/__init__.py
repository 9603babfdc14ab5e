"""The shipped configs. Each module has a `get_config()`, which starts from `base_config()`."""

from uda_jax.settings.defaults import base_config

__all__ = ["base_config"]
