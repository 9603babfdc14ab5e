"""Table 2 of the PFAN paper: ImageCLEF-DA, with AlexNet. You must provide its pretrained weights."""

from uda_jax.configs import pfan_imageclef

get_config = pfan_imageclef.get_config


def get_sweep() -> dict[str, object]:
    return {
        "tasks": ["i:p", "p:i", "i:c", "c:i", "c:p", "p:c"],
        "methods": ["source_only", "dan", "dann", "jan", "mada", "mstn", "pfan"],
        "published": "pfan_table2",
    }
