#!/usr/bin/env bash
# A run that stops and resumes goes on with the same losses, and its export generates.
source "$(dirname "$0")/programs.sh"

for i in {1..40}; do echo "line $i: the quick brown fox jumps over the lazy dog."; done >text
flags=(--text text --steps 20 --warmup 5 --dropout 0.1 --width 36 --heads 9 --kv-heads 3 --batch 2 --length 31)
mesh=fsdp=2,cp=2,tp=2 other=dp=3,tp=2
[[ -z $launcher ]] || mesh=fsdp=2 other=tp=2
losses() { sed -nE 's/^step [0-9]+ loss ([0-9]+\.[0-9]{6})$/\1/p' "$@"; }

on_two tessera-train "${flags[@]}" --mesh $mesh --export unbroken >whole
on_two tessera-train "${flags[@]}" --mesh $mesh --save saved --save-every 3 --stop-after 10 >first
[[ $(losses first | wc -l) -eq 10 ]] || fail "it did not stop after ten steps: $(<first)"

on_two tessera-train --resume saved --mesh $mesh --export resumed >same
[[ $(losses first same) == "$(losses whole)" ]] || fail "the losses differ on the same mesh"
cmp unbroken/model.safetensors resumed/model.safetensors || fail "the weights differ on the same mesh"

on_two tessera-train "${flags[@]}" --resume saved --mesh $other >moved
grep -q '^step 11 ' moved || fail "it did not go on at step 11: $(<moved)"
paste <(losses first moved) <(losses whole) | awk 'NF != 2 || ($1 - $2) ^ 2 > 1e-8 { exit 1 }' ||
  fail "the losses on $other do not continue those on $mesh"

[[ $(on_two tessera-generate resumed --ids --prompt "108 105" --max-new-tokens 4 --top-k 5 | wc -w) -eq 4 ]] ||
  fail "the export does not generate"

{ printf '\xef\xbb\xbf' && sed 's/$/\r/' text; } >windows
on_two tessera-train "${flags[@]:2}" --text windows --mesh $mesh --save other --stop-after 2 >converted
[[ $(losses converted) == "$(losses whole | sed -n 1,2p)" ]] || fail "a byte-order mark or CRLF changes the losses"

if on_two tessera-train --resume saved --mesh $mesh --hidden 50 >wrong 2>&1; then
  fail "a checkpoint of other sizes was accepted"
fi
grep -q 'mlp.*50' wrong || fail "the message does not name the tensor: $(<wrong)"
