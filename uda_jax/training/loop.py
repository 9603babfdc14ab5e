"""The host's side of training: which steps to dispatch, and when to log, score, save and stop.

Every host runs this loop, and takes the same turns in it.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax
from tqdm import tqdm

from uda_jax.errors import Preempted
from uda_jax.methods.base import RoundSummary, Stage
from uda_jax.progress import progress_bar
from uda_jax.training import hosts
from uda_jax.training.dispatch import Dispatcher
from uda_jax.training.feed import Call
from uda_jax.training.recorder import Recorder
from uda_jax.training.scorer import Scorer
from uda_jax.training.selection import Judge
from uda_jax.training.state import TrainState
from uda_jax.training.stopping import Reason, StopRequests
from uda_jax.training.tally import Tally, merge
from uda_jax.training.trainer import Trainer

TARGET_ACCURACY = "target_accuracy"


def rounds_of(stages: Sequence[Stage], steps: int, extra_steps: int = 0) -> Iterator[tuple[Stage, list[range]]]:
    """Each stage, with the steps of each of its rounds. In a very short run some have none. The last has the extra."""
    shares = [0.0, *itertools.accumulate(stage.share for stage in stages)]
    edges = [round(steps * share / shares[-1]) for share in shares]
    for stage, (start, stop) in zip(stages, itertools.pairwise(edges), strict=True):
        cuts = [start + (stop - start) * number // stage.rounds for number in range(stage.rounds + 1)]
        cuts[-1] += extra_steps if stage is stages[-1] else 0
        yield stage, list(itertools.starmap(range, itertools.pairwise(cuts)))


class Loop:
    def __init__(self, trainer: Trainer, recorder: Recorder, judge: Judge, scorer: Scorer) -> None:
        self._trainer, self._recorder, self._judge, self._scorer = trainer, recorder, judge, scorer
        self._settings, self._total = trainer.settings.train, trainer.settings.total_steps
        self._requests, self._reason = StopRequests(trainer.layout, recorder.has_failed), Reason.NONE
        self._seconds, self._timed_steps = 0.0, 0

    def run(self, state: TrainState) -> TrainState:
        """Trains from `state` to the last step, and returns once that is saved."""
        step, settings = int(state.step), self._trainer.settings
        with self._requests.collecting():
            for stage, rounds in rounds_of(self._trainer.stages, settings.recipe.steps, settings.train.extra_steps):
                if step < rounds[-1].stop:
                    state, step = self._run_stage(state, step, stage, rounds), rounds[-1].stop
            hosts.together(self._recorder.wait)
            if reason := self._requests.agreed():
                self._stop(state, step, reason)
        return state

    def _run_stage(self, state: TrainState, step: int, stage: Stage, rounds: list[range]) -> TrainState:
        dispatcher, begin_round = self._trainer.dispatcher(stage, state), self._trainer.round_starter(stage)
        # Hosts may differ by minutes in compiling, and the first collective would not wait that long.
        if reason := self._requests.agreed():
            self._stop(state, step, reason)
        method = self._trainer.settings.run.method
        with progress_bar(method, self._total, "step", initial=step, disable=not hosts.is_leader()) as bar:
            for number, steps in enumerate(rounds):
                if not steps or steps.stop <= step:
                    continue
                if step <= steps.start:
                    state = begin_round(state, number)
                this_round = self._trainer.describe_round(stage, state)
                figures = self._figures(this_round) | ({"round": number + 1} if stage.begin_round else {})
                remaining = range(max(step, steps.start), steps.stop)
                stretches = itertools.chain.from_iterable(map(self._stretches, self._between_events(remaining)))
                with contextlib.closing(self._trainer.feed.calls(stretches, this_round.target_pool)) as calls:
                    state = self._run_round(dispatcher, calls, state, remaining, figures, bar)
        return state

    def _run_round(
        self,
        dispatch: Dispatcher,
        calls: Iterator[Call],
        state: TrainState,
        steps: range,
        figures: dict[str, float],
        bar: tqdm,
    ) -> TrainState:
        unlogged = None
        for interval in self._between_events(steps):
            state, step, tally = self._advance(dispatch, calls, state, interval, bar.update)
            unlogged = merge(unlogged, tally)
            if failure := tally.first_failure():
                hosts.together(functools.partial(self._recorder.report_divergence, *failure))
            evaluate = self._due(step, self._settings.eval_every)
            if evaluate or self._due(step, self._settings.log_every) or step == steps.stop:
                values = unlogged.means() | figures
                self._log(state, step, values, evaluate=evaluate)
                bar.set_postfix_str(f"loss {values['loss']:.3f}", refresh=False)
                unlogged = None
            if self._reason:
                self._stop(state, step, self._reason)
            if self._due(step, self._settings.checkpoint_every) or self._recorder.is_overdue():
                self._recorder.save(step, state)
        return state

    def _advance(
        self,
        dispatch: Dispatcher,
        calls: Iterator[Call],
        state: TrainState,
        steps: range,
        on_done: Callable[[int], object],
    ) -> tuple[TrainState, int, Tally]:
        """Runs `steps`, or fewer if there is a reason to stop. Also returns the step that it reached."""
        started, step = time.perf_counter(), steps.start
        tally: Any = None
        running = 0
        while step < steps.stop and not self._reason:
            call = next(calls)
            self._recorder.before_call(state)
            state, latest = dispatch(state, call)
            # Waiting for the call before this one keeps the bar truthful, and the devices never run out of work.
            jax.block_until_ready(tally)
            on_done(running)
            tally = latest if tally is None else merge(tally, latest)
            step, running, self._reason = call.steps.stop, len(call.steps), self._requests.poll()
            if step < steps.stop and self._recorder.is_overdue():  # At the last of `steps`, the log is written first.
                self._recorder.save(step, state)
        jax.block_until_ready(tally)
        on_done(running)
        self._seconds += time.perf_counter() - started
        self._timed_steps += step - steps.start
        return state, step, tally

    def _figures(self, this_round: RoundSummary) -> dict[str, float]:
        figures = {name: value.item() for name, value in this_round.figures.items()}
        if (accuracy := self._scorer.pseudo_label_accuracy(this_round.pseudo_labels)) is not None:
            figures["pseudo_label_accuracy"] = accuracy
        return figures

    def _log(self, state: TrainState, step: int, values: dict[str, float], *, evaluate: bool) -> None:
        values = values | {"steps_per_second": self._timed_steps / self._seconds}
        self._seconds, self._timed_steps = 0.0, 0
        if evaluate:
            score, figures = self._judge.evaluate(state)
            self._recorder.offer(step, score, state)
            values |= figures
            if (accuracy := self._scorer.accuracy(state)) is not None:
                values[TARGET_ACCURACY] = accuracy
        self._recorder.log(step, values)

    def _stop(self, state: TrainState, step: int, reason: Reason) -> NoReturn:
        self._recorder.save(step, state)
        hosts.together(self._recorder.wait)  # If a write has failed, this raises.
        raise (KeyboardInterrupt if reason == Reason.INTERRUPTED else Preempted)(f"Saved at step {step}.")

    def _due(self, step: int, every: int) -> bool:
        return step == self._total or (every > 0 and step % every == 0)

    def _between_events(self, steps: range) -> Iterator[range]:
        """Cuts `steps` wherever it is time to log, score or save."""
        periods = self._settings.log_every, self._settings.eval_every, self._settings.checkpoint_every
        step = steps.start
        while step < steps.stop:
            stop = min([steps.stop, *((step // every + 1) * every for every in periods if every)])
            yield range(step, stop)
            step = stop

    def _stretches(self, steps: range) -> Iterator[range]:
        """Cuts `steps` into those of each call."""
        length = self._trainer.feed.max_steps
        return (steps[start : start + length] for start in range(0, len(steps), length))
