#!/usr/bin/env bash
# flags.sh BIN_DIR [LAUNCHER...]: every flag of the four programs, with what it must do. LAUNCHER is
# a command that starts two ranks. The script makes all its own input.
set -euo pipefail
export LC_ALL=C

bin=$(readlink -f "$1")
launcher=("${@:2}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export TMPDIR=$scratch

fail() {
  printf 'not as released: %s\n' "$*" >&2
  exit 1
}
train() { "${launcher[@]}" "$bin/tessera-train" "$@" </dev/null; }
generate() { "${launcher[@]}" "$bin/tessera-generate" "$@" </dev/null; }
plan() { "$bin/tessera-plan" "$@"; }
losses() { sed -nE 's/^step [0-9]+ loss ([0-9.]+).*/\1/p' "$@"; }
# agree TOLERANCE LIST LIST
agree() {
  paste <(echo "$2") <(echo "$3") | awk -v most="$1" 'NF != 2 || ($1 - $2) ^ 2 > most ^ 2 { exit 1 }'
}

for _ in {1..20}; do echo "thequickbrownfoxjumpsoverthelazydog"; done | tr -d '\n' >text
sizes=(--layers 1 --width 16 --hidden 24 --heads 4 --kv-heads 2)
run=(--text text --device cpu --steps 4 --seed 3 --lr 0.01 --warmup 2 --clip 0.5 --dropout 0.1
  --batch 2 --length 16 --in-order "${sizes[@]}")

train "${run[@]}" --mesh tp=2 --sequence-parallel --recompute --compare --export model >whole
[[ $(losses whole | wc -l) == 4 ]] || fail "--steps: $(<whole)"
agree 1e-4 "$(losses whole)" "$(sed -nE 's/.*one rank: ([0-9.]+).*/\1/p' whole)" || fail "--compare"
for field in 'num_hidden_layers": 1' 'hidden_size": 16' 'intermediate_size": 24' \
  'num_attention_heads": 4' 'num_key_value_heads": 2'; do
  grep -Eq "\"$field(,|\$)" model/config.json || fail "--export: the config lacks $field"
done
train "${run[@]}" --mesh dp=1,fsdp=-1,cp=2,tp=1 --save saved --save-every 1 --stop-after 2 >first
[[ $(losses first | wc -l) == 2 ]] || fail "--stop-after: $(<first)"
train --resume saved --mesh fsdp=2 >second
agree 1e-4 "$(losses whole)" "$(losses first second)" || fail "--resume: $(<second)"

ids=(model --ids --prompt "116 104 101" --max-new-tokens 6 --ignore-eos)
greedy=$(generate "${ids[@]}" --ranks 2 --device cpu --temperature 0 --dump-logits logits)
[[ $(wc -w <<<"$greedy") == 6 ]] || fail "--max-new-tokens: $greedy"
grep -aq '"shape":\[3,256\]' logits || fail "--dump-logits"

# The rest does not depend on the launcher.
[[ ${#launcher[@]} == 0 ]] || exit 0

for program in train generate plan diagnose; do
  [[ $("$bin/tessera-$program" --help) && $("$bin/tessera-$program" -h) ]] || fail "$program --help"
done

train "${run[@]}" --mesh dp=2 --bfloat16 >half
agree 0.1 "$(losses whole)" "$(losses half)" || fail "--bfloat16: $(<half)"
[[ $(losses whole) != "$(losses half)" ]] || fail "--bfloat16 changes nothing"
small=(--text text --steps 3 --length 8 "${sizes[@]}")
plain=$(train "${small[@]}" | losses)
for flag in --seed=9 --lr=0.05 --warmup=1 --clip=1e-9 --dropout=0.5 --batch=3 --in-order; do
  changed=$(train "${small[@]}" $flag | losses)
  [[ $changed && $changed != "$plain" ]] || fail "$flag changes nothing"
done

[[ $(generate "${ids[@]}" --top-k 1 --seed 5) == "$greedy" ]] || fail "--top-k 1"
[[ $(generate "${ids[@]}" --top-p 1e-6 --temperature 2) == "$greedy" ]] || fail "a small --top-p"
drawn=$(generate "${ids[@]}" --temperature 5 --seed 1)
[[ $drawn != "$greedy" && $drawn == "$(generate "${ids[@]}" --temperature 5 --seed 1 --ranks 3)" &&
  $drawn != "$(generate "${ids[@]}" --temperature 5 --seed 2)" ]] || fail "--temperature and --seed"

# A tokenizer in which a letter's id is its byte, as in the training above.
vocabulary=$(for letter in {a..z}; do printf '"%s": %d,' "$letter" "'$letter"; done)
rm -f model/tokenizer.json
cat >model/tokenizer.json <<END
{"model": {"type": "BPE", "vocab": {${vocabulary%,}}, "merges": []},
 "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
 "decoder": {"type": "ByteLevel"}}
END
generate model --prompt the --max-new-tokens 0 --dump-logits of-text >/dev/null
generate model --ids --prompt "116 104 101" --max-new-tokens 0 --dump-logits of-ids >/dev/null
cmp of-text of-ids || fail "--prompt as text"
train --init model --text text --steps 1 --batch 2 --length 16 --in-order --mesh tp=2 >tuned
awk -v before="$(losses whole | sed -n 1p)" -v after="$(losses tuned)" \
  'BEGIN { exit !(after > 0 && after < before - 0.05) }' || fail "--init: $(<tuned)"

plan --print-hardware --hardware cpu >hardware.json
grep -q memory_bytes hardware.json || fail "--print-hardware"
plan model --ranks 4 --batch 8 --length 12 --hardware hardware.json --float32 --top 2 >ranked 2>/dev/null
grep -q '4 ranks.* 8x12' ranked || fail "--ranks, --batch and --length: $(<ranked)"
[[ $(grep -c -- --mesh ranked) == 2 ]] || fail "--top: $(<ranked)"
if grep -q -- --bfloat16 ranked; then fail "--float32: $(<ranked)"; fi
for hardware in h100 h200 a100; do
  plan model/config.json --ranks 4 --mesh fsdp=2,tp=2 --hardware $hardware --recompute --bfloat16 \
    --sequence-parallel >report
  grep -q -- '--mesh fsdp=2,tp=2 .*--recompute' report || fail "--mesh: $(<report)"
done

TESSERA_FLIGHT_DIR=records train "${small[@]}" --mesh dp=2 >/dev/null
short=$("$bin/tessera-diagnose" records)
long=$("$bin/tessera-diagnose" records --entries 3)
[[ $short && ${#long} -gt ${#short} ]] || fail "--entries: $long"
[[ $("$bin/tessera-diagnose" --entries=3 records | wc -l) == "$(wc -l <<<"$long")" ]] || fail "--entries="
