"""A contender's side of `speed.py`. It needs only the standard library, so that both environments can use it."""

import json
import sys
import time
from collections.abc import Callable
from typing import NamedTuple


class Stretch(NamedTuple):
    """Some work to time again and again."""

    run: Callable[[], object]  # Returns once the device has finished.
    images: int
    clock: Callable[[], float] = time.perf_counter


def serve(makers: dict[str, Callable[..., Stretch]], device_peak: Callable[[], int]) -> None:
    """Makes the stretch that the command line describes, and times it for each line of standard input.

    The first run is not counted. What it takes beyond a later one, with the making, is the time to compile and warm up.
    """
    options = json.loads(sys.argv[1])
    started = time.perf_counter()
    stretch = makers[options.pop("make")](**options)
    stretch.run()
    print(json.dumps({"until_warm": time.perf_counter() - started}), flush=True)
    for _ in sys.stdin:
        stretch.run()  # Untimed. After a wait, a virtual machine is slow to hand back the memory that it took.
        started, on_its_clock = time.perf_counter(), stretch.clock()
        stretch.run()
        rate, seconds = stretch.images / (stretch.clock() - on_its_clock), time.perf_counter() - started
        print(json.dumps({"rate": rate, "seconds": seconds, "device_peak": device_peak()}), flush=True)
