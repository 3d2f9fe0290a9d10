#!/usr/bin/env bash
# tessera-train on JSONL: adapters, micro-batches, evaluation, metrics, and resuming on another mesh.
source "$(dirname "$0")/programs.sh"

for n in {1..30}; do echo "{\"prompt\": \"$n is \", \"completion\": \"$((n % 2)) $(seq -s '' $((n % 7)))\"}"; done >rows.jsonl
"$bin/tessera-train" --steps 1 --layers 1 --width 16 --hidden 24 --heads 4 --length 24 --export base >/dev/null
flags=(--init base --data rows.jsonl --eval rows.jsonl --eval-every 3 --lora 2 --steps 6 --batch 3 --length 24
  --lr 0.02 --warmup 1)
losses() { sed -nE 's/^(step [0-9]+|eval after step [0-9]+:) loss ([0-9.]+).*/\2/p' "$@"; }
agree() { paste <(echo "$1") <(echo "$2") | awk -v most="${3-1e-4}" 'NF != 2 || ($1 - $2) ^ 2 > most ^ 2 { exit 1 }'; }

"$bin/tessera-train" "${flags[@]}" --export merged --export-adapter adapter >alone
cat alone
[[ $(losses alone | wc -l) -eq 9 ]] || fail "there are not six steps and three evaluations"
losses alone | awk 'NR == 1 { first = $1 } END { exit !($1 < first - 0.02) }' || fail "the adapters learn nothing"
grep -aq '^the loss from step 1 to 6:' alone && [[ $(grep -ac '|.*\*' alone) -gt 1 ]] || fail "there is no plot"
[[ -s adapter/adapter_config.json && -s adapter/adapter_model.safetensors ]] || fail "there is no adapter"

on_two tessera-train "${flags[@]}" --mesh tp=2 --micro-batches 2 --save run --stop-after 4 --metrics metrics >first
echo '{"step":5,"loss":9.0}' >>metrics
on_two tessera-train --resume run --mesh fsdp=2 --eval rows.jsonl --metrics metrics >second 2>/dev/null
agree "$(losses alone)" "$(losses first second)" || fail "the losses differ: $(cat first second)"
agree "$(losses alone)" "$(sed -E 's/.*loss":([0-9.]+).*/\1/' metrics)" || fail "the metrics are: $(<metrics)"

last=$(losses alone | tail -1)
agree "$last" "$(on_two tessera-train --init merged --eval rows.jsonl --length 24 | losses)" ||
  fail "the merged export has another loss"
agree "$last" "$(on_two tessera-train --init merged --eval rows.jsonl --length 24 --mesh tp=2 --int8 | losses)" 0.01 ||
  fail "int8 weights have another loss"

"$bin/tessera-train" --init base --text rows.jsonl --steps 1 --length 8 2>&1 | grep -a 'data is probably meant' ||
  fail "--text on JSONL gives no hint"

refused() { ! "$bin/tessera-train" "${@:2}" >said 2>&1 && grep -aq -e "$1" said || fail "${*:2}: $(<said)"; }
refused 'same folder' "${flags[@]}" --export both --export-adapter ./both/
refused 'holds an adapter' "${flags[@]}" --export adapter
refused 'holds a model' "${flags[@]}" --export-adapter merged
refused 'merge_and_unload' --init adapter --eval rows.jsonl
refused 'must stay' --resume run --lora-alpha 300
echo '[{"text": "abc"}]' >array.json
refused 'jq -c' --init base --eval array.json

"$bin/tessera-train" --init base --eval rows.jsonl --length 4 2>&1 | grep -a 'needs a --length of' ||
  fail "a cut example gives no warning"
"$bin/tessera-train" --init base --data rows.jsonl --steps 1 --warmup 1 --metrics new/metrics >/dev/null
grep -q '"lr":2e-05' new/metrics || fail "fine-tuning does not start gently: $(<new/metrics)"
"$bin/tessera-train" --resume run --steps 0 --export resumed >/dev/null
[[ -s resumed/model.safetensors ]] || fail "a checkpoint is not exported"
