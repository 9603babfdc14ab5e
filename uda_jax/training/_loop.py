"""The host's side of training: which steps to dispatch, and when to log, score and save."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from uda_jax._errors import TrainingError, first_few
from uda_jax._progress import progress_bar
from uda_jax.methods._interface import Stage
from uda_jax.training._checkpoints import Checkpoints, is_finite
from uda_jax.training._dispatch import Dispatcher
from uda_jax.training._journal import Journal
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
    """`score` maps the target's logits to an accuracy, which is only logged. It is None without labels."""

    def __init__(
        self,
        trainer: Trainer,
        checkpoints: Checkpoints,
        journal: Journal,
        score: Callable[[np.ndarray], float | None] | None,
    ) -> None:
        self._trainer, self._checkpoints, self._journal, self._score = trainer, checkpoints, journal, score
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
        dispatcher = self._trainer.dispatcher(stage, state)
        unlogged = None
        with progress_bar(self._trainer.settings.run.method, self._total, "step", initial=step) as bar:
            for number, steps in enumerate(rounds):
                if steps and step == steps.start:
                    state = self._trainer.begin_round(stage, number, state)
                while step < steps.stop:
                    stop = min(steps.stop, self._next_event(step))
                    state, tally = self._advance(dispatcher, state, range(step, stop), bar.update)
                    step, unlogged = stop, merge(unlogged, tally)
                    if failure := tally.first_failure():
                        raise self._diverged(*failure)
                    evaluate = self._due(step, self._settings.eval_every)
                    if evaluate or self._due(step, self._settings.log_every) or step == rounds[-1].stop:
                        bar.set_postfix_str(self._log(state, step, unlogged, evaluate=evaluate), refresh=False)
                        unlogged = None
                    if self._due(step, self._settings.checkpoint_every):
                        self._save(state, step)
        return state

    def _advance(
        self, dispatcher: Dispatcher, state: TrainState, steps: range, on_done: Callable[[int], object]
    ) -> tuple[TrainState, Tally]:
        started = time.perf_counter()
        first, *chunks = (steps[at : at + dispatcher.max_steps] for at in range(0, len(steps), dispatcher.max_steps))
        (state, tally), running = dispatcher(state, first), len(first)
        for chunk in chunks:
            state, latest = dispatcher(state, chunk)
            # Waiting for the call before this one keeps the bar truthful, and the devices never run out of work.
            jax.block_until_ready(tally)
            on_done(running)
            tally, running = merge(tally, latest), len(chunk)
        jax.block_until_ready(tally)
        on_done(running)
        self._seconds += time.perf_counter() - started
        self._timed_steps += len(steps)
        return state, tally

    def _log(self, state: TrainState, step: int, tally: Tally, *, evaluate: bool) -> str:
        values = tally.means() | {"steps_per_second": self._timed_steps / self._seconds}
        self._seconds, self._timed_steps = 0.0, 0
        if evaluate and self._score and (accuracy := self._score(self._trainer.target_logits(state))) is not None:
            values[TARGET_ACCURACY] = accuracy
        self._journal.write(step, values)
        return f"loss {values['loss']:.3f}"

    def _save(self, state: TrainState, step: int) -> None:
        # An update can break the weights one step before any loss shows it.
        if not is_finite(state):
            raise self._diverged(step, ["the weights"])
        self._checkpoints.save(state)

    def _due(self, step: int, every: int) -> bool:
        return step == self._total or (every > 0 and step % every == 0)

    def _next_event(self, step: int) -> int:
        periods = self._settings.log_every, self._settings.eval_every, self._settings.checkpoint_every
        return min(((step // every + 1) * every for every in periods if every), default=self._total)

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
