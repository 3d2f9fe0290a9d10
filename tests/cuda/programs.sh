#!/usr/bin/env bash
# programs.sh BIN [SUFFIX]: the example programs give on cuda what they give on the CPU.
set -euo pipefail
bin=$1 suffix=${2-}
data=$(dirname "$(readlink -f "$0")")/../models/data
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

for model in gpt2 llama-split; do
  flags=("$data/$model" --ids --prompt "1 5 2" --ranks 2 --max-new-tokens 6 --ignore-eos)
  for sampling in "--temperature 0" "--top-k 9 --top-p 0.9 --seed 3"; do
    # shellcheck disable=SC2086
    diff <("$bin/tessera-generate" "${flags[@]}" $sampling || echo "failed on the CPU") \
      <("$bin/tessera-generate$suffix" "${flags[@]}" $sampling --device cuda)
  done
done

# Stopped on cuda and resumed there on another mesh, a run ends as it does on the CPU.
flags=(--steps 6 --batch 3 --length 17 --layers 1 --width 16 --heads 4 --hidden 19)
last_loss() { grep -E '^step +6\b' | grep -oE 'loss +[0-9.]+' | grep -oE '[0-9.]+'; }
wanted=$("$bin/tessera-train" "${flags[@]}" | last_loss)
"$bin/tessera-train$suffix" "${flags[@]}" --device cuda --mesh fsdp=2 --save "$folder" --stop-after 3
found=$("$bin/tessera-train$suffix" --resume "$folder" --device cuda --mesh cp=2,tp=2 | last_loss)
echo "the last loss is $found on cuda and $wanted on the CPU"
awk -v a="$found" -v b="$wanted" 'BEGIN { exit !(a - b < 0.001 && b - a < 0.001) }'
