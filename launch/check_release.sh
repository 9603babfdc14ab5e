#!/usr/bin/env bash
# Installs the last commit as users would, and trains with it. Each way of installing gets a clean environment outside
# the checkout.
#
#   launch/check_release.sh [wheel] [git] [lowest]    (default: all three)
#
# `lowest` takes the oldest direct dependencies that setup.cfg allows. PYTHON chooses the interpreter.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

python="${PYTHON:-$(find_python)}" || fail "found no Python 3.11 or 3.12. Set PYTHON to the path of one."
[[ $# -gt 0 ]] || set -- wheel git lowest
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
git clone --quiet "$repository" "$scratch/clone"

install() {
  case "$1" in
    wheel)
      pip wheel --quiet --no-deps --wheel-dir=dist "$scratch/clone"
      pip install --quiet dist/*.whl
      ;;
    git) pip install --quiet "git+file://$scratch/clone" ;;
    lowest)
      pip install --quiet uv
      uv pip install --quiet --python venv --resolution lowest-direct -r "$scratch/clone/setup.cfg"
      pip install --quiet --no-deps "$scratch/clone"
      ;;
    *) fail "$1 is not a known way to install. Choose from wheel, git and lowest." ;;
  esac
}

write_photos() {
  python - <<'PYTHON'
from pathlib import Path

import numpy as np
from PIL import Image

random = np.random.default_rng(0)
for domain, light in (("studio", 0), ("field", 40)):
    for channel, name in enumerate(("red", "green", "blue")):
        Path(domain, name).mkdir(parents=True)
        for number in range(8):
            pixels = random.integers(0, 100, (40, 40, 3)) + light + 100 * (np.arange(3) == channel)
            Image.fromarray(pixels.astype(np.uint8)).save(f"{domain}/{name}/{number}.jpg")
PYTHON
}

for way in "$@"; do
  (
    mkdir "$scratch/$way"
    cd "$scratch/$way"
    "$python" -m venv venv
    export PATH="$PWD/venv/bin:$PATH" UDA_JAX_CACHE="$PWD/cache"
    install "$way"
    write_photos
    uda-jax --config=quickstart
    uda-jax --config=custom --config.data.source=studio --config.data.target=field --workdir=own
    test -s own/label.html
    uda-jax predict --workdir=own --input=field --output=labels.csv
    uda-jax export --workdir=own
    uda-jax sweep --config=scda_table3 --table_only >/dev/null
    echo "Passed: $way"
  )
done
