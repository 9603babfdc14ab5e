"""The host's side of training: which steps to dispatch, and when to log, score and save."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence

import jax
from tqdm import tqdm

from uda_jax._errors import TrainingError, first_few
from uda_jax._progress import progress_bar
from uda_jax.methods._interface import Round, Stage
from uda_jax.training._checkpoints import Checkpoints, is_finite
from uda_jax.training._dispatch import Dispatcher
from uda_jax.training._feed import Call
from uda_jax.training._journal import Journal
from uda_jax.training._scorer import Scorer
from uda_jax.training._state import TrainState
from uda_jax.training._tally import Tally, merge
from uda_jax.training._trainer import Trainer

TARGET_ACCURACY = "target_accuracy"


def rounds_of(stages: Sequence[Stage], total_steps: int) -> Iterator[tuple[Stage, list[range]]]:
    """Each stage, with the steps of each of its rounds. In a very short run some have no steps."""
    shares = [0.0, *itertools.accumulate(stage.share for stage in stages)]
    edges = [round(total_steps * share / shares[-1]) for share in shares]
    for stage, (start, stop) in zip(stages, itertools.pairwise(edges), strict=True):
        cuts = [start + (stop - start) * number // stage.rounds for number in range(stage.rounds + 1)]
        yield stage, list(itertools.starmap(range, itertools.pairwise(cuts)))


class Loop:
    def __init__(self, trainer: Trainer, checkpoints: Checkpoints, journal: Journal, scorer: Scorer) -> None:
        self._trainer, self._checkpoints, self._journal, self._scorer = trainer, checkpoints, journal, scorer
        self._settings = trainer.settings.train
        self._total = trainer.settings.recipe.steps
        self._seconds, self._timed_steps = 0.0, 0

    def run(self, state: TrainState) -> TrainState:
        """Trains from `state` to the last step."""
        step = int(state.step)
        for stage, rounds in rounds_of(self._trainer.stages, self._total):
            if step < rounds[-1].stop:
                state, step = self._run_stage(state, step, stage, rounds), rounds[-1].stop
        return state

    def _run_stage(self, state: TrainState, step: int, stage: Stage, rounds: list[range]) -> TrainState:
        dispatcher, begin_round = self._trainer.dispatcher(stage, state), self._trainer.round_starter(stage)
        with progress_bar(self._trainer.settings.run.method, self._total, "step", initial=step) as bar:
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
            state, tally = self._advance(dispatch, calls, state, interval, bar.update)
            step, unlogged = interval.stop, merge(unlogged, tally)
            if failure := tally.first_failure():
                raise self._diverged(*failure)
            evaluate = self._due(step, self._settings.eval_every)
            if evaluate or self._due(step, self._settings.log_every) or step == steps.stop:
                values = unlogged.means() | figures
                self._log(state, step, values, evaluate=evaluate)
                bar.set_postfix_str(f"loss {values['loss']:.3f}", refresh=False)
                unlogged = None
            if self._due(step, self._settings.checkpoint_every):
                self._save(state, step)
        return state

    def _advance(
        self,
        dispatch: Dispatcher,
        calls: Iterator[Call],
        state: TrainState,
        steps: range,
        on_done: Callable[[int], object],
    ) -> tuple[TrainState, Tally]:
        started, call = time.perf_counter(), next(calls)
        state, tally = dispatch(state, call)
        while call.steps.stop < steps.stop:
            running, call = len(call.steps), next(calls)
            state, latest = dispatch(state, call)
            # Waiting for the call before this one keeps the bar truthful, and the devices never run out of work.
            jax.block_until_ready(tally)
            on_done(running)
            tally = merge(tally, latest)
        jax.block_until_ready(tally)
        on_done(len(call.steps))
        self._seconds += time.perf_counter() - started
        self._timed_steps += len(steps)
        return state, tally

    def _figures(self, this_round: Round) -> dict[str, float]:
        figures = {name: value.item() for name, value in this_round.figures.items()}
        if (accuracy := self._scorer.pseudo_label_accuracy(this_round.pseudo_labels)) is not None:
            figures["pseudo_label_accuracy"] = accuracy
        return figures

    def _log(self, state: TrainState, step: int, values: dict[str, float], *, evaluate: bool) -> None:
        values = values | {"steps_per_second": self._timed_steps / self._seconds}
        self._seconds, self._timed_steps = 0.0, 0
        if evaluate and (accuracy := self._scorer.accuracy(state)) is not None:
            values[TARGET_ACCURACY] = accuracy
        self._journal.write(step, values)

    def _save(self, state: TrainState, step: int) -> None:
        # An update can break the weights one step before any loss shows it.
        if not is_finite(state):
            raise self._diverged(step, ["the weights"])
        self._checkpoints.save(state)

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

    def _diverged(self, step: int, names: list[str]) -> TrainingError:
        latest = self._checkpoints.latest_step
        kept = (
            "No checkpoint had been saved yet."
            if latest is None
            else f"The last good checkpoint is kept in {self._checkpoints.folder / str(latest)}."
        )
        return TrainingError(
            f"Training stopped at step {step}: {first_few(names, limit=4)} became non-finite. {kept} "
            f"Lower train.learning_rate (now {self._trainer.settings.recipe.learning_rate}) or a term's weight, "
            "and start again in a new workdir."
        )
