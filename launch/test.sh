#!/usr/bin/env bash
# Makes the environment, then runs ruff, mypy and the tests. --all adds the full matrix. Other arguments go to pytest.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

selection="not full"
arguments=()
for argument in "$@"; do
  if [[ "$argument" == --all ]]; then selection=""; else arguments+=("$argument"); fi
done

use_environment test
cd "$repository"
ruff check .
ruff format --check .
# mypy uses only one core, so the tests start beside it.
mypy &
types=$! status=0
python -m pytest -m "$selection" --numprocesses=auto --maxprocesses=4 ${arguments[@]+"${arguments[@]}"} || status=$?
wait "$types" || fail "mypy found errors, as shown above."
exit "$status"
