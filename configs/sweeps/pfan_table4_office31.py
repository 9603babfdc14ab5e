"""The first column of the PFAN paper's Table 4: its ablations on amazon→webcam."""

from uda_jax.configs import pfan_office31

get_config = pfan_office31.get_config


def get_sweep() -> dict[str, object]:
    return {
        "tasks": ["amazon:webcam"],
        "methods": {
            "source_only": {"method": "source_only"},
            "pfan_random": {"pfan.selection": "random"},
            "pfan_full": {"pfan.selection": "all"},
            "pfan_no_apa": {"pfan.alignment_weight": 0},
            "pfan_no_a": {"pfan.adaptive": False},
            "pfan_no_t": {"pfan.temperature": 1},
            "pfan": {},
        },
        "published": "pfan_table4",
    }
