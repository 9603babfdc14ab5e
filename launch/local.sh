#!/usr/bin/env bash
# Makes the environment and trains on this machine. The arguments are those of `uda-jax`; with none, the quickstart runs.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

use_environment
[[ $# -gt 0 ]] || set -- --config="$repository/configs/quickstart.py"
exec python -m uda_jax.main "$@"
