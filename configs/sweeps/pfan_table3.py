"""Table 3 of the PFAN paper: digits, with LeNet."""

from uda_jax.configs import pfan_digits

get_config = pfan_digits.get_config


def get_sweep() -> dict[str, object]:
    return {
        "tasks": ["mnist:svhn", "svhn:mnist", "mnist:usps"],
        "methods": ["source_only", "dann", "adda", "att", "mstn", "pfan"],
        "published": "pfan_table3",
    }
