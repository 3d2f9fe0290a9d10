#!/usr/bin/env bash
# Bad input gives one message that names the cause, and status 1. A hang gives another status.
source "$(dirname "$0")/programs.sh"

# Open MPI would wait a second for processes that have ended already.
export OMPI_MCA_odls_base_sigkill_timeout=0

# refused PATTERN PROGRAM ARGS...
refused() {
  local status=0
  on_two "${@:2}" >output 2>errors || status=$?
  grep "^$2: " errors || true
  [[ $status -eq 1 ]] || fail "${*:2}: the status is $status, not 1: $(<errors)"
  [[ ! -s output ]] || fail "${*:2}: it printed $(<output)"
  [[ $(grep -c "^$2: " errors) -eq 1 ]] || fail "${*:2}: there is not one message: $(<errors)"
  # After its first collective, a job leaves records and says where.
  local records hint=
  records=$(find "$TMPDIR" -maxdepth 1 -name 'tessera-flight-*')
  [[ ! $records || $2 != tessera-generate ]] || fail "${*:2}: it left flight records"
  [[ ! $records ]] || hint="  the flight records are in $records, for tessera-diagnose"
  [[ ! $records ]] || rm -r "$records"
  [[ $(grep 'flight records' errors || true) == "$hint" ]] ||
    fail "${*:2}: the records are in '$records', but it says: $(<errors)"
  # A launcher adds words of its own.
  [[ $launcher || $(tail -n +2 errors) == "$hint" ]] || fail "${*:2}: there is more: $(<errors)"
  grep -Eq -- "^$2: .*$1" errors || fail "${*:2}: the message does not match: $1"
}

model_refused() { refused "$1" tessera-generate model --ranks 2 --ids --prompt "1 2"; }

model_refused 'model: there is no such folder'
copy_model gpt2 && rm model/config.json
model_refused 'config.json: .*No such file'
copy_model gpt2 && truncate -s 100 model/config.json
model_refused 'config.json: .*JSON'
copy_model gpt2 && rm model/model.safetensors
model_refused 'model.safetensors'
copy_model gpt2 && truncate -s -1 model/model.safetensors
model_refused 'model.safetensors: .*cut off'
copy_model llama-split && rm model/model-00002-*
model_refused 'model-00002-of-00003.safetensors'
copy_model gpt2 's/"gpt2"/"mamba"/'
model_refused '"model_type" is "mamba".*"gpt2" or "llama"'
copy_model gpt2 's/GPT2LMHeadModel/GPT2ForTokenClassification/'
model_refused '"architectures" .*not implemented'
copy_model llama-tied 's/"default"/"dynamic"/'
model_refused 'rope_type" is "dynamic".*not implemented'
copy_model llama-tied '1s/{/{"rope_scaling": {"type": "longrope", "factor": 2},/'
model_refused '"rope_scaling.type" is "longrope".*not implemented'
copy_model llama-tied 's/"intermediate_size": 11/"intermediate_size": 12/'
model_refused 'gate_proj.weight" has the shape \[11, 18\], but the model needs \[12, 18\]'
copy_model llama-split 's/"tie_word_embeddings": false/"tie_word_embeddings": true/'
model_refused '"lm_head.weight" differ'

generate=(tessera-generate "$data/gpt2" --ranks 2)
refused 'tokenizer.json' "${generate[@]}" --prompt text
refused '25 tokens.*context holds 24' "${generate[@]}" --ids --prompt "$(seq -s ' ' 25)"
refused 'id 37 is not in.*0 to 36' "${generate[@]}" --ids --prompt "1 37"
refused '"2x" is not a token id' "${generate[@]}" --ids --prompt "1 2x"
refused 'no tokens' "${generate[@]}" --ids --prompt " "
refused 'absent/logits' "${generate[@]}" --ids --prompt 1 --dump-logits absent/logits
refused '--temperature is ""' "${generate[@]}" --ids --prompt 1 --temperature ""
refused '--top-p is "1x"' "${generate[@]}" --ids --prompt 1 --top-p 1x
refused '--prompt is required' "${generate[@]}"
printf '1 2\n\n3 x\n' >prompts
refused 'prompts, line 3: "x" is not' "${generate[@]}" --ids --prompts prompts

seq 100 >text
echo '{"messages": []}' >chat.jsonl
status=0
on_two tessera-train --data chat.jsonl 2>errors || status=$?
[[ $status -eq 1 ]] && grep -q 'chat.jsonl, line 1: .*chat' errors && grep -q apply_chat_template errors ||
  fail "chat messages give: $(<errors)"
train=(tessera-train --text text)
refused 'absent: No such file' tessera-train --text absent
refused '292 bytes.*--length 292' "${train[@]}" --length 292
refused 'no dim "xp"' "${train[@]}" --mesh xp=2
refused '--lora needs.*--init' "${train[@]}" --lora 4
refused 'text: it holds something other than metrics' "${train[@]}" --metrics text
refused '--fast' "${train[@]}" --fast
refused '--steps is "0".*from 1' "${train[@]}" --steps 0
refused '--seed is "-1"' "${train[@]}" --seed -1
refused '--text is empty' tessera-train --text ""
refused 'text/run.*writable folder' "${train[@]}" --save text/run
refused 'add --save' "${train[@]}" --stop-after 1
refused 'absent' "${train[@]}" --resume absent
refused '--lr -1' "${train[@]}" --lr -1
for flag in lr clip dropout steps; do refused "--$flag is \"\"" "${train[@]}" "--$flag" ""; done
refused 'text/model.*--export a writable folder' "${train[@]}" --export text/model
refused '--heads 10 .*--kv-heads 3' "${train[@]}" --kv-heads 3

if [[ $launcher ]]; then
  refused 'dp=2, tp=3.* 2' "${train[@]}" --mesh dp=2,tp=3
  refused '--ranks is 3.*started 2' tessera-generate "$data/gpt2" --ranks 3 --ids --prompt 1
else
  refused '10000 ranks' "${train[@]}" --mesh dp=100,tp=100
fi
