import shutil

import pytest


@pytest.fixture
def submit(world):
    """Runs a copy of the script, as sbatch does, with an srun that runs one task."""
    world.stand_in("srun", 'while [[ "$1" == -* ]]; do echo "$1" >>"$WORLD/srun"; shift; done; exec "$@"')
    world.stand_in("scontrol", 'echo "$*" >>"$WORLD/scontrol"')
    world.stand_in("pip", "exit 1", folder=world.checkout / ".venv/bin")
    world.stand_in(
        "python",
        """[[ "$2" != pip ]] || { echo "${*: -1}" >>"$WORLD/installs"; exit; }
        printf '%s\\0' "$@" >"$WORLD/arguments"; source "$WORLD/program" """,
        folder=world.checkout / ".venv/bin",
    )
    script = shutil.copy(world.checkout / "launch/slurm.sh", world.root / "tmp/slurm_script")

    def submit(*arguments, **variables):
        world.environment |= {"SLURM_JOB_ID": "7", "SLURM_SUBMIT_DIR": str(world.checkout), **variables}
        return world.run(script, *arguments)

    return submit


def test_the_tasks_get_the_arguments_unchanged_and_the_environment_is_made_once(world, submit, awkward_arguments):
    for _ in range(2):
        result = submit(*awkward_arguments, SLURM_GPUS_ON_NODE="4", SLURM_NTASKS_PER_NODE="4", SLURM_CPUS_PER_TASK="6")
        assert result.returncode == 0, result.stderr
    assert world.words("arguments") == ["-m", "uda_jax.main", *awkward_arguments]
    assert world.lines("installs") == [".[cuda]"]
    assert "--cpus-per-task=6" in world.lines("srun")
    assert not [flag for flag in world.lines("srun") if "gpu" in flag]
    assert world.lines("scontrol") == []


@pytest.mark.parametrize(
    ("program", "variables", "code", "requeued"),
    [
        ("exit 75", {}, 75, ["requeue 7"]),
        ("exit 75", {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}, 75, ["requeue 7_3"]),
        ("exit 75", {"SLURM_RESTART_COUNT": "20"}, 1, []),
        ('kill -TERM "$PPID"; exit 75', {}, 75, []),  # scancel signals the script too.
        ("exit 1", {}, 1, []),
        ("exit 2", {}, 2, []),
    ],
)
def test_only_a_run_that_saved_and_was_not_cancelled_is_requeued(world, submit, program, variables, code, requeued):
    world.write("program", program)
    assert (submit("--config=quickstart", **variables).returncode, world.lines("scontrol")) == (code, requeued)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"SLURM_JOB_ID": ""}, "submit this with sbatch"),
        ({"SLURM_SUBMIT_DIR": "elsewhere"}, "UDA_JAX_REPOSITORY"),
        ({"SLURM_GPUS_ON_NODE": "4", "SLURM_NTASKS_PER_NODE": "1"}, "4 GPUs and 1 tasks"),
    ],
)
def test_a_job_that_cannot_work_is_refused(world, submit, variables, message):
    result = submit("--config=quickstart", **variables)
    assert (result.returncode, world.lines("srun")) == (2, [])
    assert message in result.stderr


@pytest.mark.parametrize(("command", "wait"), [("train", "--wait=300"), ("sweep", "--wait=0")])
def test_only_a_sweeps_tasks_may_outlive_each_other(world, submit, command, wait):
    assert submit(command, "--config=quickstart").returncode == 0
    assert wait in world.lines("srun")


def test_the_repository_may_be_named(world, submit):
    result = submit("--config=quickstart", SLURM_SUBMIT_DIR="elsewhere", UDA_JAX_REPOSITORY=str(world.checkout))
    assert result.returncode == 0, result.stderr


def test_sbatch_is_asked_to_warn_the_tasks_and_to_allow_a_requeue(world):
    header = (world.checkout / "launch/slurm.sh").read_text().partition("\nset ")[0]  # sbatch reads no further.
    assert {"#SBATCH --requeue", "#SBATCH --signal=TERM@300", "#SBATCH --open-mode=append"} <= set(header.splitlines())
