"""The third column of the PFAN paper's Table 4: its ablations on svhn→mnist."""

from uda_jax.configs import pfan_digits
from uda_jax.configs.sweeps import pfan_table4_office31

get_config = pfan_digits.get_config


def get_sweep() -> dict[str, object]:
    return pfan_table4_office31.get_sweep() | {"tasks": ["svhn:mnist"]}
