#!/usr/bin/env bash
# The part of tpu.sh that runs on each worker. gcloud runs a command again when its connection drops, so each command
# here is safe to repeat. An attempt is one start of uda-jax, with a folder for its log and its exit status.
set -euo pipefail

base="$HOME/uda-jax"
code="$HOME/uda-jax-code.tar.gz"
latest="$base/attempts/latest"
mkdir -p "$base/attempts"

# This checks a lock and not a process ID, because after a reboot the ID may belong to another process.
running() {
  [[ -e "$latest/lock" && ! -e "$latest/status" ]] && ! flock --shared --nonblock "$latest/lock" true
}

require_idle() {
  if running; then
    echo "uda-jax is running on $HOSTNAME." >&2
    exit 3
  fi
}

install() {
  local wanted
  exec 8>"$base/install.lock"
  flock 8
  wanted="$(cksum <"$code")"
  [[ "$(cat "$base/installed" 2>/dev/null)" != "$wanted" ]] || return 0
  require_idle
  rm -rf "$base/installed" "$base/code"
  mkdir "$base/code"
  tar -xzf "$code" -C "$base/code" --warning=no-unknown-keyword
  # shellcheck source=launch/environment.sh
  source "$base/code/launch/environment.sh"
  UDA_JAX_VENV="$base/venv" UDA_JAX_EXTRA=tpu use_environment
  echo "$wanted" >"$base/installed"
}

# Starts an attempt. The arguments are the attempt's name, the cache, and then the arguments of uda-jax.
start() {
  local attempt="$base/attempts/$1"
  [[ ! -e "$attempt" ]] || return 0
  require_idle
  # Without lingering, systemd removes the user's shared memory when the last connection closes, even if processes are
  # still using it.
  sudo -n loginctl enable-linger "$(id -un)" 2>/dev/null || true
  mkdir "$attempt"
  exec 9>"$attempt/lock"
  flock 9
  : >"$attempt/log"
  ln -sfn "$attempt" "$latest"
  # A shutdown sends SIGHUP along with SIGTERM, which would end the run before it has saved.
  trap '' HUP
  UDA_JAX_CACHE="$2" setsid bash "$0" supervise "$attempt" "${@:3}" </dev/null >>"$attempt/log" 2>&1 &
  echo "$!" >"$attempt/group"
}

supervise() {
  local attempt="$1" status=0
  # A shutdown signals every process. This one stays to record how python ends.
  trap : TERM
  (
    echo "$BASHPID" >"$attempt/pid"
    cd "$base/code" && PYTHONUNBUFFERED=1 exec "$base/venv/bin/python" -m uda_jax.main "${@:2}"
  ) || status=$?
  echo "$status" >"$attempt/status.new"
  mv "$attempt/status.new" "$attempt/status"
  flock --unlock 9 # A child process that python left behind may also hold the lock.
  exit # Without this, bash would continue to read this file, which a newer copy may have overwritten.
}

# Prints the log from line $1 on, for up to $2 seconds (0 for no limit). Each line is numbered, so that
# tpu.sh can drop the lines that it has already shown.
follow() {
  local number="$1" line
  [[ -e "$latest/log" ]] || return 0
  if running; then
    timeout "$2" flock --shared "$latest/lock" true >/dev/null 2>&1 &
    tail -n "+$1" -f -s 0.1 --pid="$!" "$latest/log"
  else
    tail -n "+$1" "$latest/log"
  fi | while IFS= read -r line; do
    printf '%s %s\n' "$((number++))" "$line"
  done
}

# Prints one short line, since gcloud mixes the output of all workers. The address at which ssh reached this worker tells
# the launcher whose line it is.
status() {
  local address outcome
  read -r _ _ address _ <<<"$SSH_CONNECTION"
  if running; then
    outcome=running
  elif [[ -e "$latest/stopped" ]]; then
    outcome=130
  else
    outcome="$(cat "$latest/status" 2>/dev/null || echo lost)"
  fi
  echo "uda-jax-status $address $outcome $(grep -cs '' "$latest/log")"
}

last_lines() { tail -n 20 "$latest/log" 2>/dev/null | sed 's/^/  /' || true; }

# Gives the run 3 minutes to save, or to notice that another host is gone. Then it kills the run, to free the chips.
finish() {
  if running && ! timeout 180 flock --shared "$latest/lock" true && running; then
    kill -KILL -- "-$(<"$latest/group")"
    flock --shared --wait 30 "$latest/lock" true
  fi
}

stop() {
  running || return 0
  # This file keeps tpu.sh from mistaking the stop for a preemption.
  : >"$latest/stopped"
  kill -TERM "$(<"$latest/pid")" || true
  finish
}

"$@"
