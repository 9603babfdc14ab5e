"""Times the reading of long lists, up to the point at which every line has its file and its class.

    python benchmarks/long_lists.py

The files are hard links to a few empty ones, in 345 class folders.
"""

import os
import tempfile
import time
from pathlib import Path

from uda_jax.data.columns import Reading
from uda_jax.data.own_data import list_target

SIZES, CLASSES = (100_000, 1_000_000), [f"class_{number}" for number in range(345)]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        paths = [f"{CLASSES[number % 345]}/{number}.jpg" for number in range(max(SIZES))]
        for number, path in enumerate(paths):
            if number < len(CLASSES):
                Path(path).parent.mkdir()
                Path(path).touch()
            else:
                os.link(paths[number % 345], path)
        print("| Lines | A list | A CSV file |\n|---|---|---|")
        for size in SIZES:
            cells = []
            for header, separator in (("", " "), ("path,label\n", ",")):
                lines = (f"{path}{separator}{number % 345}\n" for number, path in enumerate(paths[:size]))
                Path("list.txt").write_text(header + "".join(lines))
                began = time.perf_counter()
                listing = list_target(Reading("data.target", classes=CLASSES), "list.txt", {})
                cells.append(f"{time.perf_counter() - began:.1f} s")
                assert listing.labels[-1] == CLASSES[(size - 1) % 345]
            print(f"| {size:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
