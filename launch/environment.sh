# shellcheck shell=bash
# The other scripts source this file. It creates the Python environment if needed, and puts it first on the PATH.
#
#   PYTHON          the interpreter to make it from (default: a Python 3.11 or 3.12 on the PATH, or else one from uv)
#   UDA_JAX_VENV    the environment's folder (default: .venv in the repository)
#   UDA_JAX_EXTRA   cuda, tpu or cpu (default: whichever this machine has)

repository="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
constraints="$repository/launch/constraints.txt"

fail() {
  echo "Error: $*" >&2
  exit 2
}

# Debian and Ubuntu leave ensurepip out of their Python, which then cannot make an environment.
find_python() {
  local candidate
  for candidate in python3 python3.12 python3.11; do
    if "$candidate" -c 'import ensurepip, sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  return 1
}

# Prints the path of uv. If it is not on the PATH, it is installed for this user, with the system's Python.
find_uv() {
  local folder="${XDG_CACHE_HOME:-$HOME/.cache}/uda_jax/uv"
  command -v uv && return
  [[ -x "$folder/bin/uv" ]] ||
    python3 -m pip install --quiet --upgrade --target "$folder" "$(grep '^uv==' "$constraints")" >&2 ||
    fail "found no Python 3.11 or 3.12, and could not install uv, which would fetch one." \
      "Install uv (https://docs.astral.sh/uv) or Python 3.12, or set PYTHON to the path of a Python."
  echo "$folder/bin/uv"
}

make_venv() {
  local python uv
  if [[ -n "${PYTHON:-}" ]]; then
    "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
      fail "PYTHON is $PYTHON, which is not a Python 3.11 or newer. Correct it, or unset it."
  fi
  if python="${PYTHON:-$(find_python)}"; then
    "$python" -m venv "$1" || fail "could not make $1. On Debian or Ubuntu, install python3-venv."
  else
    echo "Found no Python 3.11 or 3.12 that can make an environment, so uv is fetching Python 3.12." >&2
    uv="$(find_uv)" || exit
    "$uv" venv --quiet --no-project --allow-existing --python 3.12 "$1" ||
      fail "uv could not fetch Python 3.12. Check the network, or install it and set PYTHON to its path."
  fi
}

made_by_uv() { grep -qs '^uv = ' "$1/pyvenv.cfg"; }

# Installs packages. The first argument is the environment's folder, and the others go to `pip install`.
install_into() {
  local uv
  if made_by_uv "$1"; then
    uv="$(find_uv)" || exit
    "$uv" pip install --quiet --python "$1" "${@:2}"
  else
    # Most of the installed files are never imported, and compiling them all takes longer than the rest of the install.
    "$1/bin/python" -m pip install --quiet --no-compile "${@:2}"
  fi
}

find_accelerator() {
  if nvidia-smi -L >/dev/null 2>&1; then
    echo cuda
  # Looks for TPU chips on the PCI bus, by Google's vendor ID and the device IDs that JAX looks for.
  elif grep -qsiE '^PCI_ID=1AE0:00(27|56|5E|62|63|6F|76)$' /sys/bus/pci/devices/*/uevent; then
    echo tpu
  else
    echo cpu
  fi
}

# Creates and activates the environment. The argument names the extras to install, besides the accelerator's.
use_environment() {
  local venv="${UDA_JAX_VENV:-$repository/.venv}" accelerator="${UDA_JAX_EXTRA:-$(find_accelerator)}" extras="${1:-}"
  case "$accelerator" in
    cuda | tpu) extras="$accelerator${extras:+,$extras}" ;;
    cpu) ;;
    *) fail "UDA_JAX_EXTRA is $accelerator. Set it to cuda, tpu or cpu." ;;
  esac

  [[ -x "$venv/bin/pip" ]] || made_by_uv "$venv" || make_venv "$venv"
  venv="$(cd "$venv" && pwd)"
  # The stamp file is written last, so an interrupted install is repeated.
  local stamp="$venv/.installed-$extras" wanted
  wanted="$repository $(cat "$repository/setup.cfg" "$constraints" | cksum)"
  if [[ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]]; then
    echo "Installing uda-jax into $venv. The first time, this takes a few minutes." >&2
    # The paths are relative because uv cuts the path of a constraints file at a space.
    (cd "$repository" && install_into "$venv" --constraint launch/constraints.txt --editable ".${extras:+[$extras]}" >&2) ||
      fail "could not install uda-jax into $venv, as shown above."
    echo "$wanted" >"$stamp"
  fi
  PATH="$venv/bin:$PATH"
  # The install compiles nothing, so Python must be able to keep what it compiles. Otherwise every start is slow.
  unset PYTHONDONTWRITEBYTECODE
}
