#!/usr/bin/env bash
# scenes.sh PROGRAM [MPIRUN...]: the choice of a GPU; with a launcher, NCCL's faults too.
set -u
program=$1
mpirun=("${@:2}")
failures=0
# The flight records of the jobs that fail go with it.
TMPDIR=$(mktemp -d)
export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT

# expect STATUS WORDS... -- COMMAND...
expect() {
  local wanted=$1 words=() word output status
  shift
  while [[ $1 != -- ]]; do
    words+=("$1")
    shift
  done
  output=$("${@:2}" 2>&1)
  status=$?
  for word in "${words[@]}"; do
    [[ $output == *"$word"* ]] || status="without \"$word\""
  done
  # A job that fails must not have gone on with garbage.
  [[ $wanted != 0 && $output == *"the result is"* ]] && status="with a result"
  [[ $status == "$wanted" ]] && return
  printf 'FAILED (%s): %s\n%s\n' "$status" "${*:2}" "$output"
  failures=$((failures + 1))
}

expect 0 "GPU 0" -- "$program" choice
expect 0 "GPU 5" -- env LOCAL_RANK=2 "$program" chosen
expect 0 "GPU 2" -- env LOCAL_RANK=2 SLURM_LOCALID=1 "$program" choice
expect 0 "GPU 1" -- env SLURM_LOCALID=3 EMULATED_GPUS=2 "$program" choice
expect 0 "GPU 0" -- env LOCAL_RANK=3 EMULATED_GPUS=1 "$program" choice
expect 0 "GPU 3" "guesses GPU 3 of 8" -- env PMI_RANK=11 "$program" choice
expect 1 "no GPU" 'CUDA_VISIBLE_DEVICES is "9"' -- \
  env EMULATED_GPUS=0 CUDA_VISIBLE_DEVICES=9 "$program" choice
expect 0 "the result is 1" "fused attention for bfloat16 at depth 64 fails its check" -- \
  "$program" wrong-tensor-cores

if ((${#mpirun[@]})); then
  expect 0 "GPU 5" -- "${mpirun[@]}" 2 "$program" chosen
  expect 1 "gave up after 4 s" "all_reduce(float32[7]" "on NCCL" "rank 1 never arrived" \
    "is aborted" -- env TESSERA_TIMEOUT=4 "${mpirun[@]}" 3 "$program" absent
  expect 1 "gave up after 3 s" "on NCCL" "rank 1 gave no answer" "is aborted" -- \
    env TESSERA_TIMEOUT=3 "${mpirun[@]}" 2 "$program" stopped
  expect 1 "gave up after 3 s" "did not answer" -- \
    env TESSERA_TIMEOUT=3 "${mpirun[@]}" 2 "$program" locked
  expect 0 "the result is 2" -- env EMULATED_MIG=1 "${mpirun[@]}" 2 "$program" sums
  expect 0 "the result is 2" "ranks 0 and 1 have picked the same GPU" "they see 8 GPUs" -- \
    "${mpirun[@]}" 2 "$program" first-gpu
  expect 0 "the result is 2" -- "${mpirun[@]}" 2 "$program" crowded
  expect 1 "gave up after 2 s" "all_reduce(float32[7]" -- \
    env TESSERA_TIMEOUT=2 "${mpirun[@]}" 2 "$program" stuck-in-call
  expect 0 "the result is 1" -- env TESSERA_TIMEOUT=2 "${mpirun[@]}" 2 "$program" early-receive
  expect 1 "gave up after 2 s" "rank 1" -- env TESSERA_TIMEOUT=2 "${mpirun[@]}" 2 "$program" unanswered
  expect 1 "NCCL failed in all_reduce(float32[7]" -- "${mpirun[@]}" 2 "$program" network
  expect 1 "NCCL failed in all_reduce(float32[7]" -- \
    env TESSERA_TIMEOUT=20 "${mpirun[@]}" 2 "$program" network-then-wait
  expect 1 "gave up after 4 s (TESSERA_TIMEOUT) in all_reduce(float32[7]" "rank 1 never arrived" -- \
    env TESSERA_TIMEOUT=4 "${mpirun[@]}" 2 "$program" absent-then-wait
  expect 1 "rank 1: out of memory" -- "${mpirun[@]}" 2 "$program" memory
  expect 1 "rank 1 passes NaN" -- "${mpirun[@]}" 2 "$program" nan
  checked=(env TESSERA_CHECK_NCCL=1 "${mpirun[@]}" 2 "$program")
  expect 1 "disagree" "int32[7]" "float32[7]" -- "${checked[@]}" dtype
  expect 1 "disagree" "rank 0 sends 2 elements where rank 1 expects 3" -- "${checked[@]}" rows
  expect 1 "disagree" "send(float32[4000]" "receive(float32[3000]" -- "${checked[@]}" message
  # The term and the result, and for a sum in order the members' terms too.
  expect 0 "3 buffers" "the result is 3" -- env TESSERA_NCCL_SUMS=0 "${mpirun[@]}" 3 "$program" sums
  expect 0 "2 buffers" "the result is 3" -- "${mpirun[@]}" 3 "$program" sums
fi
((failures == 0))
