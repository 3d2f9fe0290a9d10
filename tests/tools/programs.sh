# What the tests of the programs share. Each is called as SCRIPT BIN_DIR [LAUNCHER], and runs the
# programs under that launcher, or without one simulated.
set -euo pipefail
export LC_ALL=C MPIEXEC_TIMEOUT=120

here=$(dirname "$(readlink -f "$0")")
data=$here/../models/data
bin=$(readlink -f "$1")
launcher=${2-}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
# The flight records of the jobs that fail go with it.
export TMPDIR=$scratch

fail() {
  printf 'FAILED: %s\n' "$*" >&2
  exit 1
}

# on_two PROGRAM ARGS...: as two processes under the launcher, or as it stands without one.
on_two() {
  if [[ $launcher ]]; then
    "$here/../support/mpirun" "$launcher" 2 "$bin/$1" "${@:2}" </dev/null
  else
    timeout $MPIEXEC_TIMEOUT "$bin/$1" "${@:2}"
  fi
}

# copy_model NAME [SED_SCRIPT]: makes ./model, with the script applied to its config.
copy_model() {
  rm -rf model
  cp -r "$data/$1" model
  chmod -R u+w model
  sed -i -e "${2-}" model/config.json
}

# stored_ids FILE NAME: the elements of an int64 tensor in a safetensors file.
stored_ids() {
  local header first end
  header=$(($(od -An -N8 -td8 "$1")))
  read -r first end < <(head -c $((8 + header)) "$1" | tail -c +9 |
    sed -E 's/.*"'"$2"'":\{[^}]*"data_offsets":\[([0-9]+),([0-9]+)\].*/\1 \2\n/')
  od -An -v -td8 -j $((8 + header + first)) -N $((end - first)) "$1" | xargs
}
