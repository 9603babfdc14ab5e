"""Prints how many more operations SCDA's whole step has than its backbone. The compiler counts them, and nothing runs.

python benchmarks/operations.py --devices=v5litepod-4    # Needs the `tpu` extra. Without it: cpu-4
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp

from uda_jax.cli.compile import AbstractRun, absent_devices, abstract_run, programs
from uda_jax.models.architectures import BACKBONES
from uda_jax.models.backbones import variable_shapes
from uda_jax.settings.config_files import load_config
from uda_jax.settings.defaults import settings_of
from uda_jax.training.precision import computing


def bare_backbone(run: AbstractRun) -> Any:
    """Compiles only the backbone's forward and backward pass, for the same devices and batch as `run`."""
    settings, parallelism, side = run.state.settings, run.parallelism, run.state.settings.data.image_size
    network = BACKBONES[settings.model.backbone].build(dtype=settings.train.precision)
    variables = parallelism.replicate(variable_shapes(settings.model, side))
    images = jax.ShapeDtypeStruct(
        (2 * settings.recipe.batch_size, side, side, 3), jnp.float32, sharding=parallelism.by_rows
    )

    def loss(params: Any, statistics: Any, images: jax.Array) -> jax.Array:
        outputs: Any = network.apply({"params": params, "batch_stats": statistics}, images, train=True, mutable=True)
        return jnp.sum(outputs[0].pooled ** 2)

    return jax.jit(jax.grad(loss)).lower(variables["params"], variables["batch_stats"], images).compile()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", required=True)
    parser.add_argument("--configs", nargs="+", default=["scda_office31", "scda_domainnet"])
    arguments = parser.parse_args()
    devices, memory = absent_devices(arguments.devices)
    for name in arguments.configs:
        settings = settings_of(load_config(name, {"train.precision": "bfloat16"}))
        with computing(settings):
            run = abstract_run(settings, devices, memory)
            _, step = next(programs(run))
            whole, bare = ((each.cost_analysis() or {})["flops"] / 1e9 for each in (step, bare_backbone(run)))
        print(f"{name}: {whole:.1f} GFLOP on each device, {whole / bare - 1:.1%} more than the backbone's {bare:.1f}")


if __name__ == "__main__":
    main()
