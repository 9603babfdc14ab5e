"""Reads a command's config, and starts JAX."""

import argparse
import logging
from collections.abc import Callable
from typing import TypeVar

from uda_jax.runtime import cluster, distributed, preemption
from uda_jax.runtime.backend import check_backend, keep_compiled_programs
from uda_jax.settings.config_files import load_config

_Read = TypeVar("_Read")


def start_alone(arguments: argparse.Namespace) -> None:
    """For a command that uses a finished run."""
    register_own_code(arguments)
    check_backend()


def register_own_code(arguments: argparse.Namespace) -> None:
    if arguments.config:
        load_config(arguments.config, {})


def start_on_all_hosts(arguments: argparse.Namespace, read_config: Callable[[], _Read]) -> _Read:
    """Joins the other hosts, reads the config, starts JAX, and returns the config. Only the primary host then logs."""

    def start() -> _Read:
        config = read_config()  # This comes first, because a config file may set JAX's options.
        keep_compiled_programs()
        return config

    cluster.join(arguments.coordinator_address, arguments.num_processes, arguments.process_id)
    config = distributed.on_all_hosts(start)
    preemption.pass_sigterm_on_to_python()
    if not distributed.is_primary_host():
        logging.getLogger("uda_jax").setLevel(logging.ERROR)
    return config
