"""SCDA's sensitivity to its temperature and its threshold. We chose the tasks and the values."""

from uda_jax.configs import scda_office31

get_config = scda_office31.get_config


def get_sweep() -> dict[str, object]:
    return {
        "tasks": ["amazon:dslr", "amazon:webcam"],
        "vary": {"scda.temperature": [1, 5, 10, 15, 20], "scda.threshold": [0.5, 0.7, 0.8, 0.9]},
    }
