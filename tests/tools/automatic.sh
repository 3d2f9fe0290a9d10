#!/usr/bin/env bash
# tessera-train and tessera-plan with searched plans.
source "$(dirname "$0")/programs.sh"

small=(--steps 3 --layers 3 --width 32 --hidden 64 --heads 4 --batch 6 --length 24 --dropout 0.1)
losses() { sed -nE 's/^step +[0-9]+.* loss ([0-9]+\.[0-9]{4}).*/\1/p' "$1" | xargs; }
"$bin/tessera-train" "${small[@]}" >alone
[[ $(losses alone) ]] || fail "no losses in $(cat alone)"
same_losses() { [[ $(losses out) == "$(losses alone)" ]] || fail "$1: $(cat out), but alone $(losses alone)"; }
refused() {
  local words=$1 status=0
  "${@:2}" >out 2>errors || status=$?
  [[ $status != 0 ]] && grep -qF -- "$words" errors || fail "${*:2}: status $status, $(cat errors)"
}

on_two tessera-train "${small[@]}" --mesh auto=2 --memory 7e5 --plan "a plan.json" >out
same_losses "a searched plan"
grep -q '^block  *recomputes' out || fail "the limit changed nothing: $(cat out)"
cp "a plan.json" kept.json
on_two tessera-train "${small[@]}" --plan "a plan.json" >out
same_losses "a kept plan"
cmp "a plan.json" kept.json
refused 'lacks the model'"'"'s parameter "model.layers.3' on_two tessera-train --plan kept.json --layers 4 --width 32 --hidden 64 --heads 4
[[ -z $launcher ]] || exit 0

refused "no plan fits in 1.00 kB" "$bin/tessera-train" "${small[@]}" --mesh dp=2 --memory 1000
refused "more than --memory" "$bin/tessera-train" "${small[@]}" --plan kept.json --memory 1000
refused "more than --memory" "$bin/tessera-train" --layers 3 --width 32 --hidden 64 --heads 4 --batch 60 --plan kept.json --memory 7e5
TESSERA_DRY_RUN=2 refused "a dry run has no others" "$bin/tessera-train" "${small[@]}" --plan kept.json
grep -q '^One step' out || fail "a dry run ends before its step: $(cat out)"
refused "there are 3 ranks" "$bin/tessera-train" "${small[@]}" --plan kept.json --mesh auto=3
refused "--recompute cannot go with" "$bin/tessera-train" --mesh auto --recompute
refused "tessera-plan --auto" "$bin/tessera-train" --mesh pp=2,x=2 --memory 1e9
refused "add --auto" "$bin/tessera-plan" "$data/llama3" --ranks 2 --plan p.json

# A run goes on under a hand plan from what it saved under a searched one.
"$bin/tessera-train" "${small[@]}" --plan kept.json --save saved --stop-after 2 >first
"$bin/tessera-train" --resume saved --mesh tp=2 >second
cat first second >out
same_losses "a resumed run"

# The flags that tessera-plan prints run as they are, with and without stages.
"$bin/tessera-train" --steps 1 --layers 4 --width 16 --hidden 24 --heads 4 --length 8 --export base >/dev/null
model=(--init base --steps 2 --batch 8 --length 8 --lr 1e-4)
"$bin/tessera-train" "${model[@]}" >alone 2>/dev/null
for mesh in "" pp=2,x=2; do
  "$bin/tessera-plan" base --ranks 4 --hardware cpu --batch 8 --length 8 --float32 --auto \
    ${mesh:+--mesh $mesh} --plan "it's.json" >ranking 2>/dev/null
  grep -q '^Plan for the mesh' ranking || fail "no plan is shown: $(cat ranking)"
  eval "flags=($(sed -n 's/.*\(--mesh .* --plan .*\)/\1/p' ranking))"
  "$bin/tessera-train" "${model[@]}" "${flags[@]}" >out 2>/dev/null
  same_losses "${flags[*]}"
done

# More micro-batches of one size need no more memory, whatever the first two add.
peak() {
  "$bin/tessera-plan" "$data/llama3" --ranks 4 --hardware cpu --length 8 --mesh "$2" "${@:3}" \
    --batch $((4 * $1)) --micro-batches "$1" --json 2>/dev/null | sed -n 's/.*"peak_bytes": *\([0-9]*\).*/\1/p'
}
for flags in "fsdp=2,tp=2" "x=2,y=2 --auto"; do
  few=$(peak 4 $flags) many=$(peak 64 $flags)
  ((few > 0 && many * 10 < few * 11)) || fail "$flags: $few bytes with 4 micro-batches, $many with 64"
done

# A run that only evaluates can use a kept plan under a limit.
echo '{"prompt": "1 is ", "completion": "odd"}' >rows.jsonl
for run in searches keeps; do
  "$bin/tessera-train" --init base --eval rows.jsonl --length 8 --mesh auto=2 --memory 1e9 --plan eval.json >$run
done
[[ $(grep loss keeps) && $(grep loss keeps) == "$(grep loss searches)" ]] || fail "evaluation: $(cat searches keeps)"
