"""SCDA's sensitivity to the weights of its two loss terms. We chose the tasks and the values."""

from uda_jax.configs import scda_office31

get_config = scda_office31.get_config


def get_sweep() -> dict[str, object]:
    return {
        "tasks": ["amazon:dslr", "amazon:webcam"],
        "vary": {"scda.pdd_weight": [0.5, 0.75, 1.0], "scda.mi_weight": [0.05, 0.1, 0.15]},
    }
