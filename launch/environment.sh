# shellcheck shell=bash
# Sourced by the other scripts. It makes the environment if need be, and puts it first on the PATH.
#
#   PYTHON          the interpreter to make it from (default: the first of python3, python3.12, python3.11 that will do)
#   UDA_JAX_VENV    where it lies (default: .venv in the repository)
#   UDA_JAX_EXTRA   cuda, tpu or cpu (default: whichever this machine has)

repository="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

fail() {
  echo "Error: $*" >&2
  exit 2
}

find_python() {
  local candidates=(python3 python3.12 python3.11) candidate
  [[ -z "${PYTHON:-}" ]] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  fail "found no Python 3.11 or newer among: ${candidates[*]}. Install one, or set PYTHON to its path."
}

find_accelerator() {
  if nvidia-smi -L >/dev/null 2>&1; then
    echo cuda
  # The TPU chips on the PCI bus, by Google's vendor number and the device numbers that JAX looks for.
  elif grep -qsiE '^PCI_ID=1AE0:00(27|56|5E|62|63|6F|76)$' /sys/bus/pci/devices/*/uevent; then
    echo tpu
  else
    echo cpu
  fi
}

# Takes the extras to install besides the accelerator's.
use_environment() {
  local venv="${UDA_JAX_VENV:-$repository/.venv}" accelerator="${UDA_JAX_EXTRA:-$(find_accelerator)}" extras="${1:-}"
  case "$accelerator" in
    cuda | tpu) extras="$accelerator${extras:+,$extras}" ;;
    cpu) ;;
    *) fail "UDA_JAX_EXTRA is $accelerator. Set it to cuda, tpu or cpu." ;;
  esac

  if [[ ! -x "$venv/bin/pip" ]]; then
    local python
    python="$(find_python)" || exit
    "$python" -m venv "$venv" || fail "could not make $venv. On Debian or Ubuntu, install python3-venv."
  fi
  # The stamp is written last, so an install that was cut short is done again.
  local stamp="$venv/.installed-$extras" constraints="$repository/launch/constraints.txt" wanted
  wanted="$repository $(cat "$repository/setup.cfg" "$constraints" | cksum)"
  if [[ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]]; then
    echo "Installing uda-jax into $venv. The first time, this takes a few minutes." >&2
    "$venv/bin/python" -m pip install --quiet --constraint "$constraints" --editable "$repository${extras:+[$extras]}" >&2
    echo "$wanted" >"$stamp"
  fi
  PATH="$(cd "$venv/bin" && pwd):$PATH"
}
