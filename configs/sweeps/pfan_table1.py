"""Table 1 of the PFAN paper: Office-31, with AlexNet. You must provide its pretrained weights."""

from uda_jax.configs import pfan_office31

get_config = pfan_office31.get_config


def get_sweep() -> dict[str, object]:
    return {
        "tasks": ["amazon:webcam", "dslr:webcam", "webcam:dslr", "amazon:dslr", "dslr:amazon", "webcam:amazon"],
        "methods": ["source_only", "ddc", "dan", "rtn", "dann", "jan", "mada", "mstn", "pfan"],
        "published": "pfan_table1",
    }
