#!/usr/bin/env bash
# Twenty steps of tessera-train give the losses of one rank on a mesh too, and the loss falls.
source "$(dirname "$0")/programs.sh"

# A text that is learnt quickly, where differences in rounding grow fastest.
for _ in {1..40}; do echo "the quick brown fox jumps over the lazy dog."; done >text
flags=(--text text --steps 20)
mesh=dp=2,tp=3
[[ -z $launcher ]] || mesh=tp=2

"$bin/tessera-train" "${flags[@]}" >alone
on_two tessera-train "${flags[@]}" --mesh $mesh >sharded
cat sharded

losses() { sed -nE 's/^step [0-9]+ loss ([0-9]+\.[0-9]{6})$/\1/p' "$1"; }
for output in alone sharded; do
  [[ $(losses $output | wc -l) -eq 20 ]] || fail "$output: there are not twenty lines of losses"
  grep -aEq 'tokens/s, .* left' $output || fail "$output: the pace is not shown"
  [[ $(grep -acx 'sample:' $output) -eq 1 ]] || fail "$output: there is not exactly one sample"
done
paste <(losses alone) <(losses sharded) |
  awk '$1 - $2 > 1e-4 || $2 - $1 > 1e-4 { print "step", NR, $0; bad = 1 } END { exit bad }' ||
  fail "the losses on $mesh are not those of one rank"
losses sharded | awk 'NR == 1 { first = $1 } END { exit !($1 < first - 1) }' ||
  fail "the loss does not fall"

on_two tessera-train --text text --steps 1 --mesh $mesh --seed 1 --length 20 --compare >reseeded
on_two tessera-train --text text --steps 1 --mesh $mesh --seed 2 --length 20 --compare >>reseeded
sed -nE 's/^step 1 loss ([0-9.]+) +\(one rank: ([0-9.]+)\)$/\1 \2/p' reseeded | xargs |
  awk '{ exit !(NF == 4 && ($1 - $2) ^ 2 < 1e-8 && ($3 - $4) ^ 2 < 1e-8 && ($1 - $3) ^ 2 > 1e-6) }' ||
  fail "--seed does not change the loss, or --compare shows another: $(<reseeded)"

# A pipeline has them too, with dropout, and so it draws the same sample.
flags=(--text text --steps 3 --layers 3 --length 12 --dropout 0.1)
"$bin/tessera-train" "${flags[@]}" >alone
on_two tessera-train "${flags[@]}" --mesh pp=2 --schedule zero-bubble --stages-per-rank 2 --recompute-cheap-ops >staged
paste <(losses alone) <(losses staged) | awk '($1 - $2) ^ 2 < 1e-8 { ++near } END { exit near != 3 }' ||
  fail "the losses of a pipeline are not those of one rank"
cmp <(sed -n '/^sample:/,$p' alone) <(sed -n '/^sample:/,$p' staged) || fail "a pipeline draws another sample"

# So have experts. The load is shown, and the export opens.
flags=(--text text --steps 3 --length 12 --experts 3 --hidden 9 --z-loss 0.01)
"$bin/tessera-train" "${flags[@]}" >alone
on_two tessera-train "${flags[@]}" --mesh ep=2 --micro-batches 2 --metrics log --export mixtral >routed
loads() { sed -nE 's/^step [0-9]+ loss ([0-9.]+)  busiest expert ([0-9.]+)x$/\1 \2/p' "$1"; }
paste <(loads alone) <(loads routed) |
  awk '($1 - $3) ^ 2 < 1e-8 && $2 == $4 && $2 > 1 && $2 <= 1.5 { ++near } END { exit near != 3 }' ||
  fail "the losses or loads with experts are not those of one rank: $(cat alone routed)"
[[ $(grep -c '"imbalance":1\.' log) -eq 3 ]] || fail "the metrics lack the load: $(<log)"
cmp <("$bin/tessera-generate" mixtral --ids --prompt 116 --max-new-tokens 9) \
  <(on_two tessera-generate mixtral --ids --prompt 116 --max-new-tokens 9 --mesh ep=2 || echo failed) ||
  fail "the export generates other tokens on ep=2"

# Any width goes with any heads, and the default text is built in.
on_two tessera-train --steps 2 --mesh $mesh --width 13 --heads 4 --batch 1 --length 5 >odd
[[ $(losses odd | wc -l) -eq 2 ]] || fail "it does not train at odd sizes: $(<odd)"
