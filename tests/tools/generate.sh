#!/usr/bin/env bash
# tessera-generate prints transformers' tokens, once, and stops where it should.
source "$(dirname "$0")/programs.sh"

# expect OUTPUT ARGS...
expect() {
  local output
  output=$(on_two tessera-generate --ranks 2 "${@:2}" 2>notes) || fail "${*:2}: $(<notes)"
  [[ $output == "$1" ]] || fail "${*:2}: it printed '$output', not '$1'"
}

for name in llama-split gpt2; do
  prompt=$(stored_ids "$data/$name/reference.safetensors" input_ids)
  read -ra greedy <<<"$(stored_ids "$data/$name/reference.safetensors" greedy)"
  expect "${greedy[*]}" "$data/$name" --ids --prompt "$prompt" --max-new-tokens 016 --dump-logits dump
  expect "${greedy[*]}" "$data/$name" --ids --prompt "$prompt" --max-new-tokens 16 --mesh pp=2
  [[ $(stored_ids dump input_ids) == "$prompt" ]] || fail "$name: the dump has another prompt"
done
grep -aEq '"logits":\{[^}]*"shape":\[7,37\]' dump || fail "the dump lacks a row of logits per token"

expect "$(stored_ids "$data/granitemoe/reference.safetensors" greedy)" "$data/granitemoe" --mesh ep=2 --ids \
  --max-new-tokens 16 --prompt "$(stored_ids "$data/granitemoe/reference.safetensors" input_ids)"

# It stops after the token that ends a text, unless it is told to go on.
copy_model gpt2 "s/\"eos_token_id\": null/\"eos_token_id\": [${greedy[0]}]/"
expect "${greedy[0]}" model --ids --prompt "$prompt"
expect "${greedy[*]:0:3}" model --ids --prompt "$prompt" --max-new-tokens 3 --ignore-eos

# It says so when the context is full.
copy_model llama-tied 's/"max_position_embeddings": 24/"max_position_embeddings": 9/'
read -ra greedy <<<"$(stored_ids model/reference.safetensors greedy)"
prompt=$(stored_ids model/reference.safetensors input_ids)
expect "${greedy[*]:0:3}" model --ids --prompt "$prompt"
grep -q 'stopped after 3 new tokens' notes || fail "it did not say that the context is full"

# With a tokenizer whose tokens are single letters, the text spells those same ids.
letters=({a..z} {A..E})
spell() { for id in "$@"; do printf %s "${letters[id]}"; done; }
vocabulary=$(for id in "${!letters[@]}"; do printf '"%s": %d,' "${letters[id]}" "$id"; done)
copy_model llama-tied
cat >model/tokenizer.json <<END
{"model": {"type": "BPE", "vocab": {${vocabulary%,}}, "merges": []},
 "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
 "decoder": {"type": "ByteLevel"}}
END
expect "$(spell "${greedy[@]}")" model --prompt "$(spell $prompt)" --max-new-tokens 16

# Several prompts give what each gives alone, from a file or the standard input.
printf '%s\r\n\nab\n' "$(spell $prompt)" >prompts
short=$(on_two tessera-generate model --prompt ab --max-new-tokens 16)
both="{\"prompt\": \"$(spell $prompt)\", \"completion\": \"$(spell "${greedy[@]}")\"}
{\"prompt\": \"ab\", \"completion\": \"$short\"}"
expect "$both" model --prompts prompts --max-new-tokens 16
[[ $launcher || $("$bin/tessera-generate" model --prompts - --batch 1 --max-new-tokens 16 <<<"$both") == "$both" ]] ||
  fail "prompts in JSON lines on the standard input"

# The model's own penalty applies, and what does not apply is said.
echo '{"repetition_penalty": 1.5, "no_repeat_ngram_size": 3}' >model/generation_config.json
expect "$(stored_ids model/reference.safetensors penalised)" model --ids --prompt "$prompt" --max-new-tokens 16
grep -q 'no_repeat_ngram_size .*not applied' notes || fail "it did not name the setting: $(<notes)"
expect "${greedy[0]}" model --ids --prompt "$prompt" --max-new-tokens 1 --int8 --repetition-penalty 1

echo "{\"eos_token_id\": ${greedy[0]}}" >model/generation_config.json
touch model/chat_template.jinja
expect "" model --prompt "$(spell $prompt)"
grep -q 'needs its chat template' notes || fail "it did not say why a chat model ended: $(<notes)"
