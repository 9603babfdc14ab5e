"""One run, from its config to its files. Every host runs this file."""

import contextlib
import logging
import os

from uda_jax.data.cache import shared_folder
from uda_jax.data.eviction import claims_released_afterwards
from uda_jax.errors import InputError
from uda_jax.evaluation.analysis import Analysis
from uda_jax.evaluation.finished_run import open_finished
from uda_jax.evaluation.result_types import Result
from uda_jax.methods.registry import BASELINE
from uda_jax.progress import elapsed_shown
from uda_jax.report.label_page import label_page
from uda_jax.report.next_command import Flags
from uda_jax.results.calibration import calibrate, outputs_of
from uda_jax.results.products import Products, products_of
from uda_jax.runtime import distributed
from uda_jax.runtime.backend import check_backend
from uda_jax.runtime.baseline import baseline_values, compare_with_baseline, reuse_baseline
from uda_jax.runtime.cluster import lost_host_as_preemption
from uda_jax.runtime.distributed import from_primary, on_primary
from uda_jax.runtime.hooks import WorkdirHooks
from uda_jax.runtime.sharing import extract_on_all_hosts, shared_tasks
from uda_jax.runtime.workdir import Workdir
from uda_jax.settings.keys import PATHS, Config, OwnOptimiser, Values, custom_optimiser, flatten, to_settings, values_of
from uda_jax.settings.sections import Settings
from uda_jax.storage.buckets import failures_as_os_errors
from uda_jax.storage.files import Location, located
from uda_jax.tasks.inputs import Inputs, describe_run, load_inputs, load_task
from uda_jax.tasks.transform import transform
from uda_jax.training.loop import fit
from uda_jax.training.precision import computing
from uda_jax.training.sharding import make_parallelism

_log = logging.getLogger(__name__)


def train_and_evaluate(config: Config, workdir: str | os.PathLike[str]) -> Result:
    """Trains the model that `config` describes, scores it on the target, and writes everything to `workdir`.

    The same call again resumes from the newest checkpoint, or returns the result if the run is finished. With several
    hosts, each calls `jax.distributed.initialize()` and then this, and each gets the result or the error.

    Args:
        config: A config from `uda_jax.configs`, or one that starts from its `base_config()`. It is not changed.
            An empty dictionary resumes the run in `workdir` with its own stored config.
        workdir: The run's folder, on a disk or under `gs://`. It is created if need be.

    Returns:
        The content of `result.json`.

    Raises:
        InputError: Before training, if a setting, the data, the weights or the workdir cannot be used.
        TrainingError: If a loss becomes non-finite or memory or disk space runs out. Checkpoints are kept.
        Preempted: If SIGTERM arrived during training, once the state is saved; or if another host was lost.
    """
    return run_with_flags(config, workdir, None)


def run_with_flags(config: Config, workdir: str | os.PathLike[str], flags: Flags | None) -> Result:
    """Does what `train_and_evaluate` says. The `flags` that made the config go into the command on the label page."""
    given, optimiser, folder = flatten(config), custom_optimiser(config), os.fspath(workdir)
    check_backend()
    with lost_host_as_preemption(), failures_as_os_errors(), claims_released_afterwards():
        distributed.require_same_config(given, but_for=PATHS)  # Only the primary host opens the paths.
        settings, result = _run_in(folder, given, optimiser, flags)
        if settings.train.baseline and settings.adapts:
            on_primary(lambda: reuse_baseline(folder))
            _run_in(os.path.join(folder, BASELINE), baseline_values(values_of(settings)), optimiser, None)
            result = from_primary(lambda: compare_with_baseline(folder))
        if settings.train.report:
            on_primary(lambda: complete_with_report(folder))
    for warning in result["warnings"] if distributed.is_primary_host() else ():
        _log.warning("%s", warning["message"])
    return result


def _run(settings: Settings, folder: Location, workdir: Workdir, flags: Flags | None) -> None:
    """The five steps. Only the primary host has `workdir` and `inputs`, so the others never see a target label."""
    # 1. Load the task.
    inputs = on_primary(lambda: _checked_inputs(settings, workdir))
    extract_on_all_hosts(settings, inputs)
    loaded = on_primary(lambda: load_task(inputs))

    # 2. Transform it.
    task, training_task = shared_tasks(lambda: transform(inputs, loaded, workdir.remember))

    # 3. Fit the model.
    hooks = WorkdirHooks(settings, folder, workdir, inputs)
    fitted = fit(settings, training_task, hooks)

    with elapsed_shown("Predicting, and writing the results"):
        # 4. Calibrate it.
        outputs = outputs_of(settings, task, fitted)
        calibration = on_primary(lambda: calibrate(inputs, task, outputs))

        # 5. Write the results.
        products = on_primary(lambda: products_of(inputs, task, calibration, hooks.records))
        on_primary(lambda: _write(workdir, inputs, products, flags))


def _write(workdir: Workdir, inputs: Inputs, products: Products, flags: Flags | None) -> None:
    to_label = workdir.to_label.read_bytes() if workdir.to_label.exists() else products.to_label_csv
    page = label_page(workdir.folder, inputs, to_label, products.suggestions, products.analysis.predicted, flags)
    workdir.write_products(products, page)


def _run_in(name: str, given: Values, optimiser: OwnOptimiser, flags: Flags | None) -> tuple[Settings, Result]:
    """Begins, resumes or only reads the run in a workdir. What `given` leaves open is taken from there."""
    with contextlib.ExitStack() as stack:
        workdir = on_primary(lambda: Workdir(name))
        values, is_finished = from_primary(lambda: stack.enter_context(workdir.opened_for(given)))
        settings = to_settings(values, optimiser)
        stack.enter_context(computing(settings))
        if is_finished:
            on_primary(lambda: _check_finished(settings, workdir, flags))
        else:
            if not settings.is_closed_form:
                make_parallelism(settings.run.parallel, settings.recipe.batch_size)  # This checks the batch size.
            distributed.require_shared_folder("workdir", "--workdir", lambda: located("The workdir", name))
            distributed.require_shared_folder("cache", "UDA_JAX_CACHE", shared_folder)
            _run(settings, located("The workdir", name), workdir, flags)
        return settings, from_primary(lambda: open_finished(name).result)


def _checked_inputs(settings: Settings, workdir: Workdir) -> Inputs:
    inputs = load_inputs(settings, will_train=True)
    workdir.require_inputs(inputs.fingerprints)
    workdir.mend_predictions(inputs.domains, will_write=True)
    workdir.warn_of_other_surroundings()
    describe_run(settings, inputs.domains)
    return inputs


def _check_finished(settings: Settings, workdir: Workdir, flags: Flags | None) -> None:
    inputs = load_inputs(settings, will_train=False)
    workdir.require_inputs(inputs.fingerprints)
    workdir.require_names(inputs.fingerprints)
    workdir.mend_predictions(inputs.domains, will_write=False)
    _log.info("The run in %s is finished.", workdir.folder)
    if settings.data.has_images and workdir.to_label.exists() and not workdir.label_page.exists():
        try:
            to_label, predicted = workdir.to_label.read_bytes(), Analysis.read(workdir.folder).predicted
            if page := label_page(workdir.folder, inputs, to_label, (), predicted, flags):
                workdir.outputs.write({workdir.label_page.name: page})
        except OSError as error:  # The run itself is complete. Its disk may be read-only.
            _log.warning("There is no label.html, because it cannot be written: %s.", error.strerror or error)


def complete_with_report(folder: str) -> None:
    """Writes the report if it is missing. Whatever changes the result also removes the report."""
    if (path := Workdir(folder).report).exists():
        return
    from uda_jax.report.page import write_report  # Matplotlib is slow to import.

    try:
        write_report([open_finished(folder)], path)
    except (InputError, OSError) as error:  # The run itself is complete. Its disk may be read-only.
        _log.warning("There is no report: %s. `uda-jax report` writes one, anywhere.", str(error).rstrip("."))
