"""Table 1 of the SCDA paper: DomainNet, with ResNet-101."""

from uda_jax.configs import scda_domainnet

get_config = scda_domainnet.get_config


def get_sweep() -> dict[str, object]:
    return {
        "tasks": ["all"],
        "methods": ["source_only", "adda", "dann", "scda", "cdan", "cdan+scda", "mdd", "mdd+scda"],
        "published": "scda_table1",
    }
