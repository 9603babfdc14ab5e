"""Runs a stage's steps on the devices, many to a call."""

from typing import Any

import jax

from uda_jax.training.feed import Call, Common, Feed, Share
from uda_jax.training.sharding import Layout
from uda_jax.training.state import TrainState
from uda_jax.training.step import Step
from uda_jax.training.tally import Tally, merge


def make_program(step: Step, max_steps: int, layout: Layout) -> Any:
    """`(state, share, common) -> (state, tally)`. How many steps it runs is an argument, not a shape."""
    step = jax.jit(step)  # So that it is traced once, though it is called twice below.

    def run(state: TrainState, share: Share, common: Common) -> tuple[TrainState, Tally]:
        def advance(number: Any, carry: tuple[TrainState, Tally | None]) -> tuple[TrainState, Tally]:
            state, metrics = step(carry[0], common.batch(number, share))
            return state, merge(carry[1], Tally.of_step(metrics, state.step))

        if max_steps == 1:
            return advance(0, (state, None))
        _, tally = jax.eval_shape(advance, 0, (state, None))
        return jax.lax.fori_loop(0, common.num_steps, advance, (state, Tally.empty(tally.averages)))

    return layout.parallelise(run)


class Dispatcher:
    """Compiles once, when it is made."""

    def __init__(self, step: Step, state: TrainState, feed: Feed, layout: Layout) -> None:
        (example,) = feed.calls(iter([range(1)]), None)
        self.program = make_program(step, feed.max_steps, layout).lower(state, example.share, example.common).compile()

    def __call__(self, state: TrainState, call: Call) -> tuple[TrainState, Tally]:
        """Starts the call's steps, and returns without waiting for them. `state` is donated."""
        return self.program(state, call.share, call.common)
