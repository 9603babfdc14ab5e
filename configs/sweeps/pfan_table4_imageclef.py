"""The second column of the PFAN paper's Table 4: its ablations on i→p."""

from uda_jax.configs import pfan_imageclef
from uda_jax.configs.sweeps import pfan_table4_office31

get_config = pfan_imageclef.get_config


def get_sweep() -> dict[str, object]:
    return pfan_table4_office31.get_sweep() | {"tasks": ["i:p"]}
