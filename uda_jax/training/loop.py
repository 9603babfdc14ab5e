"""The training loop. It writes no file and knows of no other host: `Hooks` stand for all that."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from uda_jax.data.task import Task
from uda_jax.errors import TrainingError, first_few
from uda_jax.evaluation.health import Record, ends_badly
from uda_jax.evaluation.validation import AUTO, LAST, metric_of
from uda_jax.methods.base import RoundSummary, Stage
from uda_jax.models.layers import Variables
from uda_jax.progress import elapsed_shown, progress_bar
from uda_jax.settings.sections import Settings
from uda_jax.training.closed_form import fit_in_closed_form
from uda_jax.training.data_loader import Batches, DataLoader, fits_on_devices, place_data
from uda_jax.training.hooks import Best, Hooks
from uda_jax.training.metrics import Metrics
from uda_jax.training.rounds import make_begin_round, rounds_of, summarise_round
from uda_jax.training.sharding import Parallelism, make_parallelism
from uda_jax.training.snapshot import Fitted, Snapshot, features_and_logits, validation_figures
from uda_jax.training.state import TrainState, initial_state
from uda_jax.training.step import make_steps

_log = logging.getLogger(__name__)


class DivergenceError(TrainingError):
    def __init__(self, step: int, names: list[str], settings: Settings) -> None:
        super().__init__(
            f"Training stopped at step {step}: {first_few(names, limit=4)} became non-finite. Lower "
            f"train.learning_rate (now {settings.recipe.learning_rate}) or a term's weight."
        )


def fit(settings: Settings, task: Task, hooks: Hooks) -> Fitted:
    """Trains the method of `settings` on `task`, and selects a checkpoint without target labels."""
    if settings.is_closed_form:
        return fit_in_closed_form(settings, task, hooks)
    parallelism = make_parallelism(settings.run.parallel, settings.recipe.batch_size)
    loader = _data_loader(settings, task, parallelism, hooks)
    with elapsed_shown("Preparing the network"):
        state, best = hooks.start(*initial_state(settings, task, parallelism), parallelism)
    options, predict = settings.train, features_and_logits(state, parallelism)
    step, stage, evaluated = int(state.step), None, None

    def is_due(period: int) -> bool:
        return step == settings.total_steps or (period > 0 and step % period == 0)

    def snapshot(step: int, variables: Variables) -> Snapshot:
        return Snapshot(settings, task, step, parallelism.unshard(variables), predict)

    with contextlib.ExitStack() as stack:
        stack.enter_context(hooks.training(step))
        bar = stack.enter_context(progress_bar(settings.run.method, settings.total_steps, "step", initial=step))
        for this_round in (each for each in rounds_of(state) if each.steps.stop > step):
            if this_round.stage is not stage:
                stage = this_round.stage
                train_steps = compile_train_steps(stage, state, loader, parallelism, hooks)
                begin_round = make_begin_round(stage, state, loader.data, parallelism)
            if step == this_round.steps.start:
                with elapsed_shown(f"Beginning round {this_round.number + 1}"):
                    state = jax.block_until_ready(begin_round(state, this_round.number))
            summary, of_the_round = summarise_round(state, this_round)
            metrics: Metrics | None = None
            logged_step, logged_at = step, time.perf_counter()

            remaining = loader.load(range(step, this_round.steps.stop), summary.target_pool)
            for batches in stack.enter_context(contextlib.closing(remaining)):
                # Train. Python waits only for the call before this one, so the devices always have work.
                hooks.before_steps(state)
                state, latest = train_steps(state, batches)
                jax.block_until_ready(metrics)
                bar.update(step - bar.n)
                step, metrics = batches.steps.stop, latest.merged_into(metrics)

                evaluated = snapshot(step, state.variables) if is_due(options.eval_every) else None
                logs = evaluated or is_due(options.log_every) or step == this_round.steps.stop
                saves = hooks.wants_checkpoint(is_due(options.checkpoint_every))
                if (logs or saves) and (failure := metrics.first_failure()):
                    raise DivergenceError(*failure, settings)

                # Evaluate, and log.
                if logs:
                    speed = (step - logged_step) / (time.perf_counter() - logged_at)
                    record = {"step": step, **metrics.means(), **of_the_round, "steps_per_second": speed}
                    with elapsed_shown("Evaluating"):
                        if evaluated:
                            score, figures = _validate(evaluated, hooks)
                            record |= figures
                            if best is None or score >= best.score:
                                best = Best(step, score, _copy(state.variables))
                        hooks.log(record, evaluated, _pseudo_labels(summary, task))
                    bar.set_postfix_str(f"loss {record['loss']:.3f}", refresh=False)
                    metrics, logged_step, logged_at = None, step, time.perf_counter()

                # Save. An update can break the weights one step before any loss shows it.
                if (saves or step == settings.total_steps) and not _is_finite(state):
                    raise DivergenceError(step, ["the weights"], settings)
                if saves:
                    hooks.save(state, best)
        bar.update(step - bar.n)

    last = evaluated or snapshot(step, state.variables)
    if best is None or best.step == step or hooks.from_primary(lambda: _keeps_the_last(settings, task, hooks.records)):
        return Fitted(last, last)
    return Fitted(snapshot(best.step, best.variables), last)


def compile_train_steps(
    stage: Stage, state: TrainState, loader: DataLoader, parallelism: Parallelism, hooks: Hooks
) -> Callable[[TrainState, Batches], tuple[TrainState, Metrics]]:
    """Returns a function that starts the steps of some batches. It donates the state."""
    (example,) = loader.load(range(1))
    with elapsed_shown("Compiling"):
        steps = make_steps(stage, state, loader.max_steps, parallelism)
        # Hosts may differ by minutes in compiling, and the first collective would not wait that long.
        program = hooks.on_all_hosts(steps.lower(state, example.sharded, example.replicated).compile)
    return lambda state, batches: program(state, batches.sharded, batches.replicated)


def _data_loader(settings: Settings, task: Task, parallelism: Parallelism, hooks: Hooks) -> DataLoader:
    fits = fits_on_devices(task.source.rows, task.target, parallelism.memory_limit())
    if stream := settings.data.stream or not hooks.all_agree(fits):
        _log.info("The data is streamed from the cache.")
    with elapsed_shown("Loading the data"):
        data = hooks.on_all_hosts(lambda: place_data(*task.source, task.target, parallelism, stream=stream))
    return DataLoader(data, settings, parallelism, task.source_pool)


def _validate(model: Snapshot, hooks: Hooks) -> tuple[float, dict[str, float]]:
    """Returns the score by which checkpoints are ranked, and figures for the log."""
    sample, validator = model.sample, model.settings.train.validator
    figures = hooks.from_primary(lambda: validation_figures(model.settings, sample))
    return 0.0 if validator == LAST else figures.get(metric_of(validator), -math.inf), figures


def _pseudo_labels(summary: RoundSummary, task: Task) -> np.ndarray | None:
    """One for each of the target's ids, or -1."""
    if summary.pseudo_labels is None:
        return None
    labels = np.full(task.target_ids.max() + 1, -1)
    labels[task.target_ids] = summary.pseudo_labels
    return labels


def _keeps_the_last(settings: Settings, task: Task, records: Sequence[Record]) -> bool:
    sampled = min(len(task.target), settings.train.validation_images)
    return settings.train.validator == AUTO and not ends_badly(records, task.num_classes, sampled)


@jax.jit
def _is_finite(state: TrainState) -> jax.Array:
    return jnp.all(jnp.array([jnp.isfinite(array).all() for array in jax.tree.leaves(state)]))


@jax.jit
def _copy(variables: Variables) -> Variables:
    """The next step donates the state, so variables that are to be kept need buffers of their own."""
    return jax.tree.map(jnp.copy, variables)
