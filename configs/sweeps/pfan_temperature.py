"""PFAN's sensitivity to the temperature of its source loss. We chose the task and the values."""

from uda_jax.configs import pfan_office31

get_config = pfan_office31.get_config


def get_sweep() -> dict[str, object]:
    return {
        "tasks": ["amazon:webcam"],
        "vary": {"pfan.temperature": [1.0, 1.4, 1.8, 2.2, 3.0]},
    }
