"""Table 2 of the SCDA paper: Office-Home, with ResNet-50."""

from uda_jax.configs import scda_officehome

get_config = scda_officehome.get_config


def get_sweep() -> dict[str, object]:
    return {
        "tasks": ["all"],
        "methods": [
            *("source_only", "dann", "jan", "mcd", "etd", "symnets", "tada", "gvb", "scda"),
            *("cdan", "cdan+scda", "mdd", "mdd+scda", "mcc", "mcc+scda", "dcan", "dcan+scda"),
        ],
        "published": "scda_table2",
    }
