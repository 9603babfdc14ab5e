#!/usr/bin/env bash
# Makes the environment and trains on this machine. The arguments are those of `uda-jax`; with none, the quickstart runs.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

use_environment
# On a CPU, each step allocates new memory from the system. Huge pages make fine-tuning about a third faster.
export GLIBC_TUNABLES="glibc.malloc.hugetlb=1${GLIBC_TUNABLES:+:$GLIBC_TUNABLES}"
[[ $# -gt 0 ]] || set -- --config="$repository/configs/quickstart.py"
exec python -m uda_jax.main "$@"
