"""Measures how many images a second the input pipeline reads, from decoded pixels and from a builder's records.

python benchmarks/input_pipeline.py --data=FOLDER

FOLDER holds `office31`. Its amazon has JPEG files of 300 × 300 pixels, and its dslr of 1000 × 1000.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

from uda_jax.data.rows import Rows
from uda_jax.data.settings import DataSettings
from uda_jax.storage.files import folder_size
from uda_jax.tasks import benchmarks
from uda_jax.tasks.domains import locate_domains
from uda_jax.training.data_loader import read_ahead

_BATCH, _BATCHES, _REPEATS = 64, 24, 3


def images_per_second(rows: Rows, seed: int) -> float:
    """Reads random batches as a run that streams does."""
    batches = np.random.default_rng(seed).integers(len(rows), size=(_BATCHES, _BATCH))
    started = time.perf_counter()
    return sum(map(len, read_ahead(rows.__getitem__, iter(batches)))) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    settings = DataSettings("office31", f"{parser.parse_args().data}/office31", "amazon", "dslr")
    print("| Read from | Cache | amazon, images a second | dslr, images a second |\n|---|---|---|---|")
    for name, limit in {"Decoded pixels": benchmarks.MOST_DECODED_BYTES, "Records": 0}.items():
        with tempfile.TemporaryDirectory() as cache, mock.patch.object(benchmarks, "MOST_DECODED_BYTES", limit):
            os.environ["UDA_JAX_CACHE"] = cache
            domains, cells = locate_domains(settings)(), []
            for rows in (domains.source.pixels, domains.target.pixels):
                rates = [images_per_second(rows, seed) for seed in range(1 + _REPEATS)][1:]
                cells.append(f"{statistics.mean(rates):.0f} ± {statistics.stdev(rates):.0f}")
            print(f"| {name} | {folder_size(Path(cache)) / 1e6:.0f} MB | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
