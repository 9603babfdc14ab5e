"""Table 3 of the SCDA paper: Office-31, with ResNet-50."""

from uda_jax.configs import scda_office31

get_config = scda_office31.get_config


def get_sweep() -> dict[str, object]:
    return {
        "tasks": ["amazon:webcam", "dslr:webcam", "webcam:dslr", "amazon:dslr", "dslr:amazon", "webcam:amazon"],
        "methods": [
            *("source_only", "dann", "jan", "cat", "mcd", "etd", "symnets", "tada", "gvb", "scda"),
            *("cdan", "cdan+scda", "mdd", "mdd+scda", "mcc", "mcc+scda", "dcan", "dcan+scda"),
        ],
        "published": "scda_table3",
    }
