"""Table 4 of the SCDA paper: its ablations on Office-31."""

from uda_jax.configs import scda_office31

get_config = scda_office31.get_config


def get_sweep() -> dict[str, object]:
    return {
        "tasks": ["amazon:webcam", "dslr:webcam", "webcam:dslr", "amazon:dslr", "dslr:amazon", "webcam:amazon"],
        "methods": {
            "source_only": {"method": "source_only"},
            "no_pdd": {"scda.pdd_weight": 0},
            "no_inter": {"scda.inter": False},
            "no_intra": {"scda.intra": False},
            "no_mi": {"scda.mi_weight": 0},
            "scda": {},
        },
        "published": "scda_table4",
    }
