"""Times a workload for `speed.py`. It needs only the standard library, so the peers' environment can run it too."""

import json
import sys
import time
from collections.abc import Callable
from typing import NamedTuple


class Stretch(NamedTuple):
    """A piece of work that is timed repeatedly."""

    run: Callable[[], object]  # Returns once the device has finished.
    images: int
    clock: Callable[[], float] = time.perf_counter


def serve(makers: dict[str, Callable[..., Stretch]], device_peak: Callable[[], int]) -> None:
    """Builds the work that the command line describes, and times it once for each line of standard input.

    The first run is not counted in the speed. The start-up time is the time to build the work and run it once, minus
    the time of a later run.
    """
    options = json.loads(sys.argv[1])
    started = time.perf_counter()
    stretch = makers[options.pop("make")](**options)
    stretch.run()
    print(json.dumps({"until_warm": time.perf_counter() - started}), flush=True)
    for _ in sys.stdin:
        stretch.run()  # Not timed, because after a pause a virtual machine is slow to give the process its memory back.
        started, on_its_clock = time.perf_counter(), stretch.clock()
        stretch.run()
        rate, seconds = stretch.images / (stretch.clock() - on_its_clock), time.perf_counter() - started
        print(json.dumps({"rate": rate, "seconds": seconds, "device_peak": device_peak()}), flush=True)
