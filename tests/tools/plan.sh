#!/usr/bin/env bash
# tessera-plan, and a dry run of an unchanged program.
source "$(dirname "$0")/programs.sh"

cat >large.json <<'END'
{"model_type": "llama", "vocab_size": 128256, "num_hidden_layers": 126, "hidden_size": 16384,
 "intermediate_size": 53248, "num_attention_heads": 128, "num_key_value_heads": 8,
 "max_position_embeddings": 131072, "rope_scaling": {"rope_type": "llama3", "factor": 8.0}}
END
"$bin/tessera-plan" large.json --ranks 16384 --mesh dp=-1,fsdp=256,tp=8 --recompute >out
grep -q '^405853388800 weights on 16384 ranks' out || fail "the model's size: $(cat out)"
grep -q '^--mesh dp=8,fsdp=256,tp=8 ' out || fail "the mesh: $(cat out)"

# The best mesh's flags are those of tessera-train.
"$bin/tessera-plan" "$data/llama-tied" --ranks 4 --hardware cpu --length 8 >out 2>progress
grep -q '^\[1/' progress || fail "no progress is shown"
flags=$(sed -n 's/.* \(--mesh .*\)/\1/p' out | head -1)
"$bin/tessera-train" $flags --steps 1 --length 8 >/dev/null || fail "tessera-train refuses $flags"
"$bin/tessera-plan" "$data/llama-tied" --ranks 4 --mesh tp=4 --sequence-parallel --bfloat16 |
  grep -x -- '--mesh tp=4 --sequence-parallel --bfloat16' || fail "its own flags are refused"
sed -n 's/^ *\([0-9][^ ]*\) .* --mesh.*/\1/p' out | sort -gc || fail "the meshes are not ranked"

"$bin/tessera-plan" "$data/llama-tied" --ranks 2 --mesh pp=2 --batch 6 --length 8 --schedule interleaved >out
flags=$(grep -- '^--mesh pp=2 --micro-batches 6 --schedule interleaved --stages-per-rank 2 ' out) || fail "a pipeline: $(cat out)"
"$bin/tessera-train" $flags --steps 1 --length 8 >/dev/null || fail "tessera-train refuses $flags"

"$bin/tessera-plan" "$data/qwen3-moe" --ranks 4 --hardware cpu --length 8 --top 100 >out 2>progress
grep -q 'equally many tokens' out || fail "the even load is not named: $(cat out)"
flags=$(sed -n 's/.* \(--mesh .*ep=.*\)/\1/p' out | head -1)
"$bin/tessera-train" ${flags:?ep is not searched} --experts 5 --steps 1 --length 8 >/dev/null ||
  fail "tessera-train refuses $flags"

refused() {
  local words=$1 status=0
  "${@:2}" >out 2>errors || status=$?
  [[ $status == 1 ]] && grep -qF -- "$words" errors || fail "${*:2}: status $status, $(cat errors)"
}
"$bin/tessera-plan" --print-hardware --hardware cpu | sed 's/"memory_bytes": [0-9]*/"memory_bytes": 1000/' >tiny.json
refused "no mesh fits" "$bin/tessera-plan" "$data/gpt2" --ranks 2 --hardware tiny.json
refused "--ranks 64" "$bin/tessera-plan" large.json
refused '--ranks is "0"' "$bin/tessera-plan" large.json --ranks 0
refused "absent.json" "$bin/tessera-plan" absent.json --ranks 2
refused "needs 6 ranks" "$bin/tessera-plan" large.json --ranks 8 --mesh dp=2,tp=3
refused 'no dim "xp"' "$bin/tessera-plan" large.json --ranks 8 --mesh xp=8
refused 'no schedule "zb"' "$bin/tessera-plan" large.json --ranks 8 --mesh pp=8 --schedule zb
refused "raise --batch" "$bin/tessera-plan" large.json --ranks 4096 --batch 1
refused "at most --experts 2" "$bin/tessera-train" --experts 2 --top-experts 3
refused "need a model with experts" "$bin/tessera-train" --balance-loss 0.1
refused "nor a preset" "$bin/tessera-plan" large.json --ranks 8 --hardware tpu

export TESSERA_DRY_RUN=8192 TESSERA_DRY_RANK=5 TESSERA_HARDWARE=a100
refused "a dry run has no others" "$bin/tessera-train" --mesh fsdp=-1,tp=2 --batch 4096
grep -q '^Dry run of rank 5 of 8192 on a100' out || fail "no report before the error: $(cat out)"
TESSERA_DRY_RANK=0 refused "a dry run has no others" "$bin/tessera-train" --save saved --export tuned
[[ ! -e saved && ! -e tuned ]] || fail "a dry run has written files"
TESSERA_DRY_RANK=8192 refused TESSERA_DRY_RANK "$bin/tessera-train"
TESSERA_HARDWARE=tpu refused TESSERA_HARDWARE "$bin/tessera-train"
