#!/usr/bin/env bash
# Trains on the GPU nodes of a Slurm cluster, with one task for each GPU. The arguments are those of `uda-jax`:
#
#   sbatch --nodes=2 --gpus-per-node=4 --ntasks-per-node=4 launch/slurm.sh --config=scda_domainnet --workdir=runs/first
#
# For `sweep`, each task trains its own share of the runs. The repository, the workdir and the cache must be on a
# file system that all nodes share.
#
#   UDA_JAX_REPOSITORY    the repository (default: the folder that sbatch was run in)
#   UDA_JAX_MAX_RESTARTS  how many times the job may be requeued (default: 20)
#
#SBATCH --job-name=uda-jax
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --signal=TERM@300
#SBATCH --open-mode=append
set -euo pipefail

# sbatch runs a copy of this file, so the repository cannot be found from the file's own path.
environment="${UDA_JAX_REPOSITORY:-${SLURM_SUBMIT_DIR:-}}/launch/environment.sh"
if [[ -z "${SLURM_JOB_ID:-}" || ! -f "$environment" ]]; then
  echo "Error: submit this with sbatch, from the repository or with UDA_JAX_REPOSITORY set to it." >&2
  exit 2
fi
# shellcheck source=launch/environment.sh
source "$environment"

[[ $# -gt 0 ]] || fail "found no arguments. Give those of uda-jax after the script, such as --config=quickstart."
tasks="${SLURM_NTASKS_PER_NODE:-1}"
gpus="${SLURM_GPUS_ON_NODE:-$tasks}"
[[ "$gpus" == "$tasks" ]] ||
  fail "a node has $gpus GPUs and $tasks tasks. Give sbatch the same number for --gpus-per-node and --ntasks-per-node."
max_restarts="${UDA_JAX_MAX_RESTARTS:-20}"
[[ "$max_restarts" =~ ^(0|[1-9][0-9]*)$ ]] || fail "UDA_JAX_MAX_RESTARTS is $max_restarts. Set it to a whole number."

UDA_JAX_EXTRA="${UDA_JAX_EXTRA:-cuda}" use_environment

# Slurm sends the warning before the time limit only to the tasks. So a SIGTERM to this script means that Slurm is
# ending the job, and the script must not requeue it: Slurm requeues a preempted job itself, and a cancelled job must
# stay cancelled. The trap keeps this script alive while the tasks save their checkpoint.
ending=""
trap 'ending=yes' TERM

# Tasks are not bound to GPUs, because each task picks its own by SLURM_LOCALID. When one task exits, srun must wait for
# the others, which may still be saving. Some versions of srun do not inherit --cpus-per-task.
status=0 patience=300
for argument in "$@"; do
  [[ "$argument" != sweep ]] || patience=0 # Wait without a limit, because a sweep's tasks end at different times.
done
PYTHONUNBUFFERED=1 srun --kill-on-bad-exit=0 --wait="$patience" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  python -m uda_jax.main "$@" || status=$?

if [[ $status -eq 75 && -z "$ending" ]]; then
  # srun reports the highest exit code, so the status can be 75 even if one task failed. The restarts are therefore
  # limited.
  if ((${SLURM_RESTART_COUNT:-0} >= max_restarts)); then
    echo "Error: the job has been restarted $max_restarts times. Look for errors above, then submit it again." >&2
    exit 1
  fi
  # In a job array, one task's SLURM_JOB_ID is also the ID of the whole array, so the task is named explicitly.
  job="${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}"
  scontrol requeue "${job:-$SLURM_JOB_ID}"
fi
exit "$status"
